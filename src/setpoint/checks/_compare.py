"""`compare`: run a loss and its reference on the same variations, and say how they differ."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from setpoint.checks._case import CannotProbe, Case, subjects
from setpoint.checks._report import GIVEN, CheckReport, Finding, Severity, Skipped, describe, rank
from setpoint.checks.inputs._masks import Mask
from setpoint.checks.inputs._values import crop, is_whole, narrow, off_kinks
from setpoint.checks.inputs._variations import LARGE, PERFECT, Variation, variations
from setpoint.checks.probes import _device
from setpoint.checks.running._blame import where_raised
from setpoint.checks.running._kernels import cast, float64
from setpoint.checks.running._subject import Outcome
from setpoint.checks.running._tensors import Inputs, distance, exact, is_finite, norm

_CODE, _AGAIN, _SINGLE = "differs", "a second call", "a batch of one"
_VALUE, _LOOSE, _GRADIENT = 1e-4, 1e-2, 1e-3  # Relative tolerances.
_FIXES = {
    "nothing valid": "Clamp each count to 1, and weigh an empty sample as the reference does.",
    "with holes": "Mask first, count only valid elements, and mask both ends of a pair.",
    _SINGLE: "Look for a `squeeze()` with no axis, or a fixed number of samples or parts.",
    "gradient only": "Look for a `detach`, a custom `backward`, or a division before its mask.",
    "constant factor": "Look for a sum in place of a mean, or a lost constant.",
    "": "Return one term or step at a time from both, to find the first that differs.",
}


class _Difference(NamedTuple):
    text: str
    in_gradient: bool = False  # Whether the values agree.
    is_finite: bool = False  # Whether it lies between finite numbers.
    factor: float = math.nan  # The multiple of the reference's that it is, if it is one.
    severity: Severity = "error"


def compare(
    loss: Callable[..., Any], reference: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> CheckReport:
    """Test that a rewritten loss has the value and the gradient of its reference.

    Both run on the example inputs and on `check`'s variations. Findings have the code `"differs"`.

    Args:
        loss: The new version, as a function or a module.
        reference: The version that is trusted. Variations that it fails on are skipped.
        *args: Example inputs. Use a batch of at least two, with holes if your data has them.
        **kwargs: Passed to both.

    Raises:
        TypeError: As for `check`.
        ValueError: As for `check`, or if the reference has no finite value on the given inputs.
    """
    with subjects({"loss": loss, "reference": reference}, args, kwargs) as (new, old):
        if not (new.predictions and old.predictions):
            raise ValueError("No input is a prediction. Call `.requires_grad_()` on one.")
        ours, theirs, given = Case(new), Case(old), old.inputs
        if fault := _unusable(theirs.given.outcome):
            raise ValueError(f"On the given inputs, {fault}. Pass inputs that it takes.")
        theirs.find_roles(least_batch=64)  # One version may split the batch into parts.
        if not (theirs.masks or _unusable(ours.given.outcome)):
            ours.find_roles()  # The reference may test for the example's holes unseen, on the host.
            theirs.masks = [mask for mask in ours.masks if not mask.valid(given).all()]
        # Most libraries ignore a label of -100 unasked, so it counts only if the example has one.
        defaults = [mask for mask in theirs.masks if getattr(mask, "bound", None) == -100]
        theirs.masks = [m for m in theirs.masks if m not in defaults or not m.valid(given).all()]
        trials, skips = [], {}
        for variation in _variations(ours, theirs):
            mine, other = _outcome(ours, variation), _outcome(theirs, variation)
            if fault := _unusable(other):
                skips[variation.name] = fault
                continue
            if other.defect:
                skips[f"the gradient at {variation.name}"] = "the reference is not finite"
            trials.append((variation, other.total, _judge(ours, theirs, variation, mine, other)))
        if ours.too_long or theirs.too_long:
            skips["the inputs at full size"] = "one version loops, so both ran on a crop"
        if not theirs.given.outcome.connected:
            skips["the gradient"] = "the reference has none. Write it in torch operations"
        masks = [mask for mask in theirs.masks if mask.governs]
        findings = sorted([*_summary(ours, masks, trials), *_on_a_gpu(ours, theirs)], key=rank)
        skipped = [Skipped(_CODE, *skip) for skip in skips.items()]
        return CheckReport(f"{new.name} against {old.name}", findings, skipped, codes=[_CODE])


def _unusable(reference: Outcome) -> str | None:
    if reference.error:
        return f"the reference raises {describe(reference.error)}"
    return None if reference.terms and is_finite(reference.terms) else "the reference is not finite"


def _variations(ours: Case, theirs: Case) -> Iterator[Variation]:
    given, inputs = theirs.subject.inputs, theirs.small.inputs
    if ours.too_long or theirs.too_long:
        inputs = inputs if theirs.too_long else inputs | ours.small.inputs
        given = crop(given, theirs.lead, 2 if given[theirs.lead].ndim > 2 else 16, 32)
    shape = tuple(given[theirs.lead].shape)
    yield Variation(GIVEN + f", cropped to {shape}" * (given is not theirs.subject.inputs), given)
    yield from variations(theirs.roles, theirs.masks, theirs.small._replace(inputs=inputs))
    for role in (r for r in theirs.roles[:1] if r.is_plain and not is_whole(inputs[r.target])):
        yield Variation("ten times the prediction", inputs | {role.name: 10 * inputs[role.name]})
    if theirs.has_batch:
        yield Variation(_SINGLE, narrow(inputs, theirs.lead, 0, 1), extreme=True)
    yield Variation(_AGAIN, inputs)


def _outcome(case: Case, variation: Variation) -> Outcome:
    # Each of the two may train parameters that the other does not hold.
    inputs = {name: variation.inputs.get(name, t) for name, t in case.subject.inputs.items()}
    outcome = case.run(inputs)
    return case.run(inputs, fresh=False) if variation.name == _AGAIN else outcome


def _judge(ours: Case, theirs: Case, variation: Variation, *pair: Outcome) -> _Difference | None:
    # At a kink or a pole, two right versions differ by their small constants and subgradients.
    usual, is_loose = theirs.small.outcome, variation.extreme and not variation.empty
    found = _difference(usual, pair[0], pair[1], is_loose)
    if found and variation.name == _SINGLE and not pair[0].error:
        return found._replace(severity="warning")  # A fixed number of parts may be meant.
    if not (found and found.is_finite) or variation.name in (PERFECT, LARGE):
        return found
    if is_loose:
        return found._replace(severity="note")  # A convention, as is the angle to a zero vector.
    if not (ours.subject.has_float64 and theirs.subject.has_float64):
        return found
    # Rounding and ties go away in float64, a little to one side. A real difference stays.
    inputs = cast(variation.inputs, torch.float64)
    inputs |= {name: off_kinks(inputs[name]) for name in theirs.subject.predictions}
    with float64():
        mine, other = (_outcome(case, variation._replace(inputs=inputs)) for case in (ours, theirs))
    return found if _unusable(other) or _difference(usual, mine, other, False) else None


def _difference(usual: Outcome, ours: Outcome, theirs: Outcome, loose: bool) -> _Difference | None:
    """Sizes count as at least those of the `usual` run, so that 0 is not held to its rounding."""
    if ours.error or not ours.terms:
        fault = f"raises {describe(ours.error)}" if ours.error else "returns no tensor"
        return _Difference(f"the loss {fault}")
    mine, other = ({n: exact(t).flatten() for n, t in o.terms.items()} for o in (ours, theirs))
    if len(mine) != len(other):  # Terms match by name, by order, or else in their sum.
        mine, other = ({"": torch.cat([*x.values()]).sum(0, True)} for x in (mine, other))
    elif mine.keys() != other.keys():
        mine = dict(zip(other, mine.values(), strict=True))
    for name, b in other.items():
        what, a = f"`{name}`" if len(other) > 1 else "the loss", mine[name]
        if a.shape != b.shape:
            return _Difference(f"{what} has {len(a)} elements, and the reference {len(b)}")
        gap = distance({name: a}, {name: b}, norm({name: usual.terms.get(name, b)}))
        if gap > (_LOOSE if loose else _VALUE):
            worst = (a - b).abs().argmax()
            what += f" at element {worst}" * (len(a) > 1)
            text = f"{what} is {a[worst]:.6g}, and the reference {b[worst]:.6g}"
            return _Difference(text, False, is_finite(a), _factor(mine, other))
    for name in (name for name in ours.changed if name not in theirs.changed):
        return _Difference(f"the loss writes to `{name}`, and the reference does not")
    if theirs.defect or not theirs.connected:
        return None
    if ours.defect or not ours.connected:
        return _Difference(ours.defect or "the result is cut off from the graph", in_gradient=True)
    for name in (name for name in theirs.gradients if name in ours.gradients and not loose):
        mine, other, floor = ({name: o.gradients[name]} for o in (ours, theirs, usual))
        if (gap := distance(mine, other, norm(floor) if is_finite(floor) else 0)) > _GRADIENT:
            text = f"the gradient of `{name}` is off by {100 * gap:.3g}%"
            return _Difference(text, True, True, _factor(mine, other))
    return None


def _factor(ours: Inputs, theirs: Inputs) -> float:
    product = sum(float((ours[name] * tensor).sum()) for name, tensor in theirs.items())
    factor = product / (norm(theirs) ** 2 or math.nan)
    scaled = {name: factor * tensor for name, tensor in theirs.items()}
    return factor if distance(ours, scaled) < _GRADIENT else math.nan


def _summary(ours: Case, masks: list[Mask], trials: list[Any]) -> Iterator[Finding]:
    """One finding, which says what the differences have in common."""
    plain = [(v, total, found) for v, total, found in trials if v.empty or not v.extreme]
    differing = [(v, found) for v, _, found in plain if found]
    ways = ["in the gradient only"] * all(found.in_gradient for _, found in differing)
    factors = [found.factor if found else 1 for _, total, found in plain if total]
    holed = {v.name for v, *_ in plain if any(not mask.valid(v.inputs).all() for mask in masks)}
    if not differing:
        differing = sorted(((v, d) for v, _, d in trials if d), key=lambda pair: rank(pair[1]))
        is_single = differing and differing[0][0].name == _SINGLE
        ways = [f"in {_SINGLE}" if is_single else "only at extreme values"]
    elif factors and all(f != 1 and math.isclose(f, factors[0], rel_tol=1e-3) for f in factors):
        ways.append(f"by a constant factor of {factors[0]:.4g}")
    elif all(v.empty for v, _ in differing):
        ways.append("only with nothing valid")
    elif all(v.name in holed for v, _ in differing) and len(holed) < len(plain):
        ways.append("only with holes")
    for first, found in differing[:1]:
        how = f"It differs {', '.join(ways)}".strip()
        _, *others = dict.fromkeys(variation.name for variation, _ in differing)
        where = first.name + f"; also {', '.join(others[:3])}" * bool(others)
        where += " and more" * (len(others) > 3)
        error, fix = _outcome(ours, first).error, next(_FIXES[key] for key in _FIXES if key in how)
        place = (error and where_raised(error)) or ours.subject.place or ()
        yield Finding(_CODE, found.severity, f"{how}: {found.text}.", fix, where, *place)


def _on_a_gpu(ours: Case, theirs: Case) -> Iterator[Finding]:
    """A rewrite often makes a new tensor, such as a range of indices, on the CPU."""
    with contextlib.suppress(CannotProbe):
        for item in () if any(_device.probe(theirs)) else _device.probe(ours):
            message = f"It differs on a GPU. {item.message}"
            yield replace(item, code=_CODE, severity="error", message=message)
