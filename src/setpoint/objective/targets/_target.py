"""Targets: the value that a steered loss should have at each step."""

import inspect
import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from setpoint._validate import as_finite, as_float
from setpoint.objective._per_element import Shape, has_elements, per_element


class Target(ABC):
    """The base class of targets. Subclass it and write `get_target`.

    An `Objective` calls `get_target(step=n)` once per `step()`, with `n` counting from 0. A
    two-loss weighter passes on the keywords that it was called with. A subclass that keeps state
    of its own also writes `state_dict` and `load_state_dict`, so that checkpoints include it.

    Example:
        ```python
        class Halving(sp.Target):
            def get_target(self, *, step, **target_input):
                return 0.5 ** (step // 1000)
        ```
    """

    @abstractmethod
    def get_target(self, **target_input: Any) -> float:
        """Return the value to steer to now."""

    def state_dict(self) -> dict[str, Any]:
        """Return what changes during a run, as numbers or tensors. By default, nothing."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        return None

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class ConstantTarget(Target):
    """A target that stays at `value`, kept as `target`. A plain number means the same."""

    def __init__(self, value: float) -> None:
        self.target: Any = as_finite(value, "value")

    def get_target(self, **target_input: Any) -> float:
        return self.target

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.target:g})"


class RelativeTarget(Target):
    """A target that is a multiple of another loss: `ratio * reference`.

    Args:
        ratio: The multiple.
        of: In an `Objective`, the name of the reference term. A two-loss weighter is given the
            reference at each call instead, as `target_reference_values=`.
    """

    def __init__(self, ratio: float = 1, of: str | None = None) -> None:
        if of is not None and not isinstance(of, str):
            raise TypeError(
                f"`of` must be the name of a term, but got {reprlib.repr(of)}. "
                'Pass a name, as in `RelativeTarget(0.5, of="recon")`.'
            )
        self.ratio = as_finite(ratio, "ratio")
        self.of = of

    def get_target(self, **target_input: Any) -> float:
        """Return `ratio` times the keyword `target_reference_values`, a number or a tensor."""
        reference = target_input.get("target_reference_values")
        if reference is None:
            raise ValueError(
                f"{self!r} needs `target_reference_values`, but got none. Pass the other loss, "
                "as in `get_balance_param(loss1, target_reference_values=loss2)`."
            )
        return self.ratio * as_float(reference, "target_reference_values")

    def __repr__(self) -> str:
        of = "" if self.of is None else f", of={self.of!r}"
        return f"{type(self).__name__}({self.ratio:g}{of})"


class LinearTrajectoryTarget(Target):
    """A straight line from `initial` at step 0 to `final` at step `num_steps`, where it stays."""

    def __init__(self, initial: float, final: float, num_steps: int) -> None:
        self.initial = as_finite(initial, "initial")
        self.final = as_finite(final, "final")
        length = as_finite(num_steps, "num_steps")
        if length <= 0:
            raise ValueError(
                f"`num_steps` must be above 0, but got {num_steps!r}. "
                "For a target that does not move, use `ConstantTarget`."
            )
        self.num_steps = int(length) if length.is_integer() else length
        self.step = (self.final - self.initial) / length
        self.cur_step = 0
        self.target = self.initial

    def get_target(self, **target_input: Any) -> float:
        """Return the value at the keyword `step`, changing nothing.

        Without `step`, advance by one step and then return the value, so that the first such
        call gives the value at step 1.
        """
        step = target_input.get("step")
        if step is None:
            self.cur_step += 1
            if self.cur_step <= self.num_steps:
                self.target += self.step
            return self.target
        travelled = min(as_finite(step, "step"), self.num_steps) * self.step
        # Rounding must not leave a ramp to 0 at 1e-17: errors are relative to the target.
        arrived = math.isclose(travelled, self.final - self.initial, rel_tol=1e-14)
        return self.final if arrived else self.initial + travelled

    def state_dict(self) -> dict[str, Any]:
        """Return how far the calls without `step` have advanced."""
        return {"cur_step": self.cur_step, "target": self.target}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.cur_step, self.target = int(state["cur_step"]), float(state["target"])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.initial:g}, {self.final:g}, {self.num_steps})"


class ElementTargets(ConstantTarget):
    """What a tensor stands for: a constant target for each element of a vector goal."""

    def __init__(self, values: NDArray[np.float64]) -> None:
        self.target = values

    def __repr__(self) -> str:
        return f"<{self.target.min():g} to {self.target.max():g}>"


class FunctionTarget(Target):
    """What a function of the step stands for."""

    def __init__(self, function: Callable[[int], Any]) -> None:
        self.function = function

    def get_target(self, **target_input: Any) -> Any:
        return self.function(target_input["step"])

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)


TargetLike = float | Tensor | Target | Callable[[int], float | Tensor]


def as_followed(value: Any, argument: str, shape: Shape = ()) -> Target:
    """What a rule for a term of `shape` follows: a `Target`, numbers or a function of the step."""
    if shape and has_elements(value):
        return ElementTargets(np.asarray(per_element(value, argument, shape)))
    if isinstance(value, Target | type) or not callable(value):
        return as_target(value, argument)
    try:
        inspect.signature(value).bind(0)
    except ValueError:  # a built-in function need not have a signature
        pass
    except TypeError:
        raise TypeError(
            f"`{argument}` must be a function of the step alone, but got one that takes "
            f"{inspect.signature(value)}. Pass, for example, `lambda step: 0.5 ** (step // 1000)`."
        ) from None
    return FunctionTarget(value)


def as_target(value: Any, argument: str) -> Target:
    """Return a `Target` as it is, and a finite number as a `ConstantTarget`."""
    if isinstance(value, Target):
        return value
    try:
        return ConstantTarget(as_finite(value, argument))
    except TypeError:
        raise TypeError(
            f"`{argument}` must be a number or a `Target`, but got {reprlib.repr(value)}. "
            "Pass a number such as 0.5, or an instance of a subclass of `Target`."
        ) from None
