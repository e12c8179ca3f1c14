"""`wrong-gradient`: autograd disagrees with finite differences.

A disagreement is an error only once its cause is found, because some causes are deliberate.
"""

import contextlib
import math
from dataclasses import replace

import torch
from torch import Tensor

from setpoint._torch import node_class
from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import NO_FIX, Findings, Severity, finding, rank
from setpoint.checks.inputs._values import in_unit_range, noise, off_kinks
from setpoint.checks.probes._cuts import ADD_GRAPH, find_cuts, is_flat, straight_through
from setpoint.checks.running._blame import USER, author, where_defined
from setpoint.checks.running._precision import cast, float64
from setpoint.checks.running._subject import Subject
from setpoint.checks.running._tensors import Inputs
from setpoint.checks.running._trace import RESHAPES, Trace, Value, custom_functions

# Torch's own operations whose gradient is, by design, not the derivative of their value.
_SURROGATES = ("ctc_loss", "gumbel_softmax", "fake_quantize")
_CONSTANT = "For a threshold, a weight or a normaliser, `.detach()` says so. Else keep it attached."
_DERIVE = "Derive it again, with its constant factors and `grad_output`, or leave it to autograd."


def probe(case: Case) -> Findings:
    inputs, outcome, trace = case.comparable()
    if not outcome.connected:
        raise CannotProbe("there is no gradient to test. Fix that first")
    gap = _disagreement(case.subject, inputs)
    found = list(_of_cuts(case, gap))
    if gap and not any(call.name.startswith(_SURROGATES) for call in trace.calls):
        found += _of_functions(trace, gap, has_other_cause=bool(found))
        fix = "Look for a gradient hook, a write to `.data`, or a tensor that is rewrapped."
        found = found or [finding("warning", f"The gradient is not that of the loss: {gap}.", fix)]
    yield from (replace(item, input=case.describe(inputs)) for item in sorted(found, key=rank)[:1])


def _of_cuts(case: Case, gap: str | None) -> Findings:
    if (estimator := straight_through(case.small.trace)) and gap:
        message = "A straight-through estimator gives the gradient of a smoother loss."
        yield finding("note", message, NO_FIX, estimator.place)
    for cut in find_cuts(case, flat=False):
        if not cut.loss_change or (estimator and cut.call.place == estimator.place):
            continue
        constant = f"The gradient takes the result of {cut.spelling} for a constant: {gap}."
        # A term that passes through float32 or a step function hides from finite differences.
        if cut.is_lost_term and (gap or cut.loss_change > 1e-4):
            message = (
                f"One term is in the loss but not in its gradient: {cut.spelling} cuts it off."
            )
            # Beside an estimator, it can be the exact value that the estimator stands in for.
            yield finding("warning" if estimator else "error", message, cut.fix, cut.call.place)
        elif gap and cut.fix is ADD_GRAPH and not cut.deliberate:
            yield finding("error", constant, ADD_GRAPH, cut.call.place)
        elif gap:
            severity: Severity = "note" if cut.deliberate else "warning"
            yield finding(
                severity, constant, NO_FIX if cut.deliberate else _CONSTANT, cut.call.place
            )


def _of_functions(trace: Trace, gap: str, *, has_other_cause: bool) -> Findings:
    """Each custom `autograd.Function` is a suspect, and the user's own come first."""
    classes = {node_class(function): function for function in custom_functions()}
    suspects = [(v, classes[node]) for v, node in trace.custom.items() if node in classes]
    places = {function: where_defined(function.backward) for _, function in suspects}
    own = [(v, f) for v, f in suspects if (place := places[f]) and author(place.file) == USER]
    has_other_cause |= any(_is_step(value) for value, _ in suspects)
    for value, function in own or ([] if has_other_cause else suspects):
        name, place = function.__name__, places[function]
        inner = value.history(lambda call: call.in_function)
        if _is_step(value):
            yield finding("note", f"`{name}` is a step with a surrogate gradient.", NO_FIX, place)
        elif inner and all(call.name in RESHAPES and call.sources for call in inner):
            message = f"`{name}` passes values through and alters their gradient: {gap}."
            yield finding("warning", message, "Only reversal, scaling or clipping should.", place)
        else:
            message = f"`{name}.backward` is not the derivative of its `forward`: {gap}."
            yield finding("warning" if has_other_cause else "error", message, _DERIVE, place)


def _is_step(value: Value) -> bool:
    """Whether every way from a prediction to `value` passes through a step function."""
    smooth = value.history(lambda call: not is_flat(call))
    reaches = any(v.name and v.requires_grad for call in smooth for v in call.operands)
    return not reaches and any(map(is_flat, value.history()))


def _disagreement(subject: Subject, inputs: Inputs) -> str | None:
    """Test the gradient near `inputs`: in float64, or else loosely in float32."""
    if subject.runs_in_float64:
        with contextlib.suppress(CannotProbe), float64():
            return _compare(subject, cast(inputs, torch.float64), fine=True)
    return _compare(subject, inputs, fine=False)


def _compare(subject: Subject, inputs: Inputs, *, fine: bool) -> str | None:
    steps, tolerance, rounding = ((1e-6, 1e-4), 1e-4, 1e-14) if fine else ((1e-2, 1e-3), 0.05, 1e-6)
    point = inputs | {name: off_kinks(inputs[name]) for name in subject.predictions}
    if not (base := subject.run(point)).healthy:
        raise CannotProbe("the loss is not finite next to the given inputs. Pass other values")
    # A prediction that the graph does not reach at all has a finding of its own.
    names, undecided = [name for name in subject.predictions if name in base.connected], 0

    def total(seed: int, offset: float) -> float:
        moved = {n: _direction(point[n], seed).mul_(offset).add_(point[n]) for n in names}
        return subject.run(point | moved, backward=False).total

    def slope(seed: int, step: float) -> float:
        return (total(seed, step) - total(seed, -step)) / (2 * step)

    expected = {seed: _expected(point, base.gradients, names, seed) for seed in (1, 2, 3)}
    base.gradients.clear()  # A model's are large.
    for seed, (autograd, typical) in expected.items():
        allowed = {step: tolerance * typical + rounding * abs(base.total) / step for step in steps}
        if any(abs(slope(seed, step) - autograd) <= allowed[step] for step in steps):
            continue
        for step in steps:
            # A kink or a jump within the step makes the estimate depend on the step.
            if abs((seen := slope(seed, step)) - slope(seed, step / 3)) < abs(seen - autograd) / 20:
                return f"autograd gives a slope of {autograd:.5g}, finite differences {seen:.5g}"
        undecided += 1
    if undecided == len(expected):
        raise CannotProbe("the loss is too rough for finite differences. Pass a smaller input")
    return None


def _expected(point: Inputs, gradients: Inputs, names: list[str], seed: int) -> tuple[float, float]:
    """Autograd's slope along a random direction, and the typical size of such a slope."""
    products = (_direction(point[name], seed).mul_(gradients[name]) for name in names)
    sums = [(float(product.sum()), float(product.norm())) for product in products]
    return sum(part for part, _ in sums), math.hypot(*(norm for _, norm in sums))


def _direction(tensor: Tensor, seed: int) -> Tensor:
    """Steps in proportion to each element keep its sign, and keep a probability below 1."""
    room = tensor.nan_to_num(0, 0, 0).abs_()
    room = torch.minimum(room, 1 - room) if in_unit_range(tensor) else room
    return room.mul_(noise(tensor, seed).mul_(2).sub_(1))
