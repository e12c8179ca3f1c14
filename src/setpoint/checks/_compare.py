"""`compare`: run a loss and its reference on the same variations, and say how they differ."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from setpoint.checks._case import Case, Refused, subjects
from setpoint.checks._differences import Difference, difference
from setpoint.checks._report import GIVEN, CheckReport, Finding, Severity, Skipped, describe
from setpoint.checks.inputs._masks import Holes
from setpoint.checks.inputs._resize import crop
from setpoint.checks.inputs._roles import Roles
from setpoint.checks.inputs._values import off_kinks
from setpoint.checks.inputs._variations import Variation, poisoned, variations
from setpoint.checks.running._blame import is_refusal, where_raised
from setpoint.checks.running._origin import origin
from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._precision import cast, float64
from setpoint.checks.running._tensors import Inputs, is_finite

_CODE, _AGAIN = "differs", "a second call"
# At a kink or a pole, two right versions differ by their small constants and their subgradients.
_EXTREME_SLACK = 100
_FIXES = {
    "only with nothing valid": "Clamp each count to 1, and give an empty sample the same weight.",
    "only with holes": "Mask before any arithmetic, count valid elements alone, and mask both "
    "ends of a pair.",
    "by a constant factor": "Look for a sum in place of a mean, or a lost constant.",
    "in the gradient only": "Look for a `detach`, a custom `backward`, or a division or a "
    "logarithm that comes before its mask.",
}
_BISECT = "Return one term or step at a time from both, to find the first that differs."


class _Trial(NamedTuple):
    variation: Variation
    has_holes: bool
    is_zero: bool  # Whether the reference is 0, which any factor leaves as it is.
    found: Difference | None


def compare(
    loss: Callable[..., Any], reference: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> CheckReport:
    """Test that a rewritten loss has the value and the gradient of its reference.

    Both run on the example inputs and on the variations that `check` makes of them. A reference
    that loops over a large input runs on a crop. Values may differ by 0.01% and gradients by 0.1%.
    Inputs on which the reference raises or is not finite are skipped.

    Args:
        loss: The new version, as a function or a module.
        reference: The version that is trusted. It takes the same arguments.
        *args: Example inputs. Use a batch of at least two, with holes if your data has them.
        **kwargs: Passed to both.

    Returns:
        A report whose findings have the code `"differs"`.

    Raises:
        TypeError: If either is a class or is not callable, or if there is no input tensor.
        ValueError: If no input is a prediction, or the reference has no finite value on the
            given inputs. Also for the inputs that `check` refuses.
    """
    with subjects({"loss": loss, "reference": reference}, args, kwargs) as (new, old):
        if not new.predictions:
            raise Refused("No input is a prediction. Call `.requires_grad_()` on those that are.")
        theirs = Case(old)
        if fault := _unusable(theirs.given.outcome):
            raise Refused(f"On the given inputs, {fault}. Pass inputs that it takes.")
        findings, skipped = _Comparison(Case(new), theirs).run()
        return CheckReport(f"{new.name} against {old.name}", findings, skipped, codes=[_CODE])


def _unusable(reference: Outcome) -> str | None:
    if reference.error:
        return f"the reference raises {describe(reference.error)}"
    if not reference.terms:
        return f"the reference returns a {reference.returned.__name__}, and no tensor"
    return None if is_finite(reference.terms) else "the reference is not finite"


class _Comparison:
    def __init__(self, ours: Case, theirs: Case) -> None:
        self.ours, self.theirs, self.lead = ours, theirs, theirs.lead
        self.inputs = min(theirs.small.inputs, ours.small.inputs, key=self._size)
        if _unusable(usual := theirs.run(self.inputs)):
            self.inputs, usual, _ = theirs.small
        self.usual = usual
        # A mask that the rewrite has lost shows only in the reference, and a new one only in it.
        masks = {mask.off: mask for mask in (*ours.roles.masks, *theirs.roles.masks)}
        paired = theirs.roles if theirs.roles.targets or not ours.roles.targets else ours.roles
        self.roles = Roles(paired.predictions, list(masks.values()))

    def _size(self, inputs: Inputs) -> float:
        return inputs[self.lead].numel() if self.lead in inputs else math.inf

    def run(self) -> tuple[list[Finding], list[Skipped]]:
        trials, skipped = [], list(self._limits())
        for variation in self._variations():
            mine, other = (self._outcome(case, variation) for case in (self.ours, self.theirs))
            refuses = mine.error and is_refusal(mine.error) and variation.extreme
            if reason := _unusable(other) or (refuses and "the loss refuses it"):
                skipped.append(Skipped(_CODE, variation.name, reason))
                continue
            if other.defect:
                skipped.append(
                    Skipped(_CODE, variation.name, "the reference's gradient is not finite")
                )
            masks = (mask for mask in self.roles.masks if mask.governs)
            has_holes = any(not mask.valid(variation.inputs).all() for mask in masks)
            found = self._difference(variation, mine, other)
            trials.append(_Trial(variation, has_holes, not other.total, found))
        return list(self._findings(trials)), skipped

    def _limits(self) -> Iterator[Skipped]:
        if self.theirs.too_long or self.ours.too_long:
            yield Skipped(
                _CODE, "the inputs at full size", "one version loops, so both ran on a crop"
            )
        if not self.usual.connected:
            reason = "the reference has none. Write it in torch operations"
            yield Skipped(_CODE, "the gradient", reason)

    def _variations(self) -> Iterator[Variation]:
        inputs, given = self.inputs, self.theirs.subject.inputs
        if self.theirs.too_long or self.ours.too_long:
            given = crop(given, self.lead, 2, 32)
            yield Variation(self.theirs.describe(inputs), inputs)
        yield Variation(self.theirs.describe(given), given)
        yield Variation(_AGAIN, inputs)
        for mask in (m for m in self.roles.masks if m.governs and not isinstance(m, Holes)):
            dirty = mask.thinned(inputs)
            for name in (n for n in sorted(mask.governs) if n != mask.name and n in inputs):
                if inputs[name].is_floating_point() and mask.over(inputs, name) is not None:
                    dirty = poisoned(dirty, name, ~mask.valid(dirty))
            yield Variation(f"other values where {mask.off}", dirty)
        yield from variations(self.roles, inputs, self.lead if self.theirs.has_batch else None)

    def _outcome(self, case: Case, variation: Variation) -> Outcome:
        # Each of the two may train parameters that the other does not hold.
        inputs = {name: variation.inputs.get(name, t) for name, t in case.subject.inputs.items()}
        outcome = case.run(inputs)
        return case.run(inputs, fresh=False) if variation.name == _AGAIN else outcome

    def _difference(self, variation: Variation, mine: Outcome, other: Outcome) -> Difference | None:
        is_extreme = variation.extreme and not variation.empty
        slack = _EXTREME_SLACK if is_extreme else 1
        found = difference(mine, other, self.usual, slack)
        if not found or found.part not in ("value", "gradient"):
            return found
        if is_extreme:
            return found if found.part == "value" else None
        if not (self.ours.subject.runs_in_float64 and self.theirs.subject.runs_in_float64):
            return found
        # Rounding and ties go away in float64, a little to one side. A real difference stays.
        inputs = cast(variation.inputs, torch.float64)
        inputs |= {name: off_kinks(inputs[name]) for name in self.theirs.subject.predictions}
        with float64():
            moved = variation._replace(inputs=inputs)
            mine, other = (self._outcome(case, moved) for case in (self.ours, self.theirs))
        return found if _unusable(other) or difference(mine, other, self.usual, slack) else None

    def _findings(self, trials: list[_Trial]) -> Iterator[Finding]:
        differing = [(trial.variation, trial.found) for trial in trials if trial.found]
        if not differing:
            return
        is_guard = {v.name: v.extreme and not v.empty and d.part == "value" for v, d in differing}
        differing.sort(key=lambda pair: is_guard[pair[0].name])
        (first, found), ways = differing[0], _ways(trials)
        lead_in = f"It differs {', and '.join(ways)}" if ways else "It differs"
        others = [variation.name for variation, _ in differing[1:]]
        also = f"; also {', '.join(others[:3])}" * bool(others)
        also += f" and {len(others) - 3} more" * (len(others) > 3)
        fix = next((fix for way, fix in _FIXES.items() if way in lead_in), _BISECT)
        severity: Severity = "warning" if is_guard[first.name] else "error"
        item = Finding(_CODE, severity, f"{lead_in}: {found.text}.", fix, first.name + also)
        mine = self._outcome(self.ours, first)
        call = origin(self.ours.subject, first.inputs, mine) if mine.defect else None
        place = where_raised(mine.error) if mine.error else call and call.place
        file, line = place or self.ours.subject.place or (None, None)
        yield replace(item, file=file, line=line)


def _ways(trials: list[_Trial]) -> list[str]:
    """What the differences have in common."""
    ordinary = [t for t in trials if t.variation.empty or not t.variation.extreme]
    differing = [trial for trial in ordinary if trial.found]
    found = [trial.found for trial in ordinary if trial.found]
    if not found:
        return ["only at extreme values"]
    ways = ["in the gradient only"] * all(item.part.startswith("gradient") for item in found)
    factors = [t.found and t.found.factor for t in ordinary if not t.is_zero]
    if factors and all(f and math.isclose(f, factors[0] or 0, rel_tol=1e-3) for f in factors):
        ways.append(f"by a constant factor of {factors[0]:.4g}")
    elif all(trial.variation.empty for trial in differing):
        ways.append("only with nothing valid")
    elif all(t.has_holes for t in differing) and not all(t.has_holes for t in ordinary):
        ways.append("only with holes")
    return ways
