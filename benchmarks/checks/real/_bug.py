"""How a real bug is recorded."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from setpoint import compare

# A formula that is not the one that was meant has no code, and always counts as a miss.
FORMULA = ()


@dataclass(frozen=True)
class Bug:
    """A loss before and after a fix.

    Attributes:
        build: Takes `fixed` and returns a fresh loss.
        link: The thread that reports or fixes the bug.
        cause: What was wrong.
        codes: The codes of the findings that would name the cause. They are model-labelled.
        batch: Makes the arguments of an ordinary training step, not ones that show the bug.
        trigger: Takes a loss and that batch, and says without the checker whether the bug shows.
        still_nonfinite_on: An edit of the batch on which even the fixed version is not finite.
            Projects fix one bug at a time, and an error about another is not a false one.
        still_mutates: Whether the fixed version writes into an argument, which is a true error too.
    """

    build: Callable
    link: str
    cause: str
    codes: tuple[str, ...]
    batch: Callable
    trigger: Callable
    still_nonfinite_on: Callable | None = None
    still_mutates: bool = False

    def call(self, function, *, fixed):
        """Call `function(loss, *batch)` on one version, with the same batch every time."""
        torch.manual_seed(0)
        return function(self.build(fixed), *self.batch())

    def compare(self, *, fixed):
        """One version against the fix, which stands as the reference."""
        torch.manual_seed(0)
        reference = self.build(True)
        return self.call(lambda loss, *batch: compare(loss, reference, *batch), fixed=fixed)


def bug(link, cause, codes, *, batch, trigger, **faults_left):
    """Turn a function that builds either version of a loss into a `Bug`."""
    return lambda build: Bug(build, link, cause, tuple(codes), batch, trigger, **faults_left)


def bugs_in(*modules):
    return [item for module in modules for item in vars(module).values() if isinstance(item, Bug)]
