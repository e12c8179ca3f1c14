"""`wrong-gradient`: autograd disagrees with finite differences.

A disagreement is an error only once its cause is found, because some causes are deliberate.
"""

import contextlib
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from setpoint._torch import node_class
from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import GIVEN, NO_FIX, Finding, Findings, finding
from setpoint.checks.inputs._values import in_unit_range, magnitude, noise
from setpoint.checks.probes._cuts import find_cuts, straight_through
from setpoint.checks.running._blame import subclasses_running, where_defined
from setpoint.checks.running._precision import cast, float64, has_float64
from setpoint.checks.running._subject import Subject
from setpoint.checks.running._tensors import Inputs, map_tensors, named_tensors

# Torch's own operations whose gradient is, by design, not the derivative of their value.
_SURROGATES = ("ctc_loss", "gumbel_softmax", "fake_quantize")
_TWICE = "Compute `backward` from the saved inputs, or mark it `@once_differentiable`."
_CONSTANT = "For a threshold, a weight or a normaliser, `.detach()` says so. Else keep it attached."


def probe(case: Case) -> Findings:
    inputs, outcome, trace = case.comparable()
    if not outcome.connected:
        raise CannotProbe("there is no gradient to test")
    uses = ((f, args) for code, args in trace.forwards.items() for f in subclasses_running(code))
    functions = {f: args for f, args in uses if node_class(f) in outcome.nodes}
    gap = _disagreement(case.subject, inputs)
    if case.subject.has_large_model and not gap:
        functions = {}  # Testing them alone would copy the parameters many times.
    found = [fault for pair in functions.items() if (fault := _check_backward(*pair))]
    if gap is None:
        # A function can be wrong on its own, yet right in the way that this loss uses it.
        found = [replace(f, severity="warning") for f in found if f.severity != "note"]
    found += _cuts(case, gap)
    if gap and not found and not any(call.name.startswith(_SURROGATES) for call in trace.calls):
        fix = "Look for a gradient hook, a write to `.data`, or a tensor that is rewrapped."
        found.append(finding("warning", f"The gradient is not that of the loss: {gap}.", fix))
    with contextlib.suppress(CannotProbe):
        if functions and not found and (gap := _disagreement(case.subject, inputs, order=2)):
            place = where_defined(next(iter(functions)).backward)
            message = f"The second derivative is wrong: {gap}."
            found.append(finding("warning", message, _TWICE, place))
    yield from (replace(item, input=case.describe(inputs, item.input)) for item in found)


def _cuts(case: Case, gap: str | None) -> Findings:
    if (estimator := straight_through(case.small.trace)) and gap:
        message = "A straight-through estimator gives the gradient of a smoother loss."
        yield finding("note", message, NO_FIX, estimator.place)
    cuts = [cut for cut in find_cuts(case, flat=False) if cut.loss_change]
    cuts = [cut for cut in cuts if not estimator or cut.call.place != estimator.place]
    # A term that passes through float32 or a step function hides from finite differences.
    if cut := next((c for c in cuts if c.is_lost_term and (gap or c.loss_change > 1e-4)), None):
        message = f"One term is in the loss but not in its gradient: {cut.spelling} cuts it off."
        # Beside an estimator, it can be the exact value that the estimator stands in for.
        yield finding("warning" if estimator else "error", message, cut.fix, cut.call.place)
    elif gap and (cut := min(cuts, key=lambda cut: cut.deliberate, default=None)):
        message = f"The gradient takes the result of {cut.spelling} for a constant: {gap}."
        yield finding("note" if cut.deliberate else "warning", message, _CONSTANT, cut.call.place)


def _check_backward(function: Any, args: tuple[Any, ...]) -> Finding | None:
    """Compare `function` with finite differences, on the arguments that the loss gave it."""
    subject = Subject(function.apply, args, {})
    if not subject.declared:
        return None
    first, place, name = subject.declared[0], where_defined(function.backward), function.__name__
    for scale in (1, 10, -1, 0.1):
        inputs = {**subject.inputs, first: subject.inputs[first] * scale}
        with contextlib.suppress(CannotProbe):
            if gap := _disagreement(subject, inputs):
                break
    else:
        return None

    def output(leaf: Tensor) -> Tensor:
        swapped = map_tensors(lambda n, t: (leaf if n == first else t).clone(), args, "args")
        return next(iter(named_tensors(function.apply(*swapped)).values()))

    x = inputs[first].detach().requires_grad_()
    flat = output(x + 1e-4 * magnitude(inputs[first]) * noise(x)) == (y := output(x))
    # The few outputs that moved crossed a step.
    if flat.all() or (flat.float().mean() > 0.95 and len(y.unique()) < flat.sum()):
        return finding("note", f"`{name}` is a step with a surrogate gradient.", NO_FIX, place)
    where = GIVEN + f", with the input of `{name}` times {scale}" * (scale != 1)
    if y.shape == x.shape and (flat | (y == x)).all():
        message = f"`{name}` passes values through and alters their gradient: {gap}."
        fix = "Only reversal, scaling or clipping should."
        return finding("warning", message, fix, place, where)
    totals = ((k * output(x)).sum() for k in (1, 3))
    once, thrice = (torch.autograd.grad(total, x, materialize_grads=True) for total in totals)
    if once[0].any() and torch.equal(once[0], thrice[0]):
        message = f"`{name}.backward` ignores its incoming gradient, and so any weight or scaler."
        return finding("error", message, "Multiply its result by its `grad_output`.", place, where)
    message = f"`{name}.backward` is not the derivative of its `forward`: {gap}."
    fix = "Derive it again, constant factors included, or leave the gradient to autograd."
    return finding("error" if scale == 1 else "warning", message, fix, place, where)


def _disagreement(subject: Subject, inputs: Inputs, order: int = 1) -> str | None:
    """Test a derivative near `inputs`: in float64, or else loosely in float32."""
    if all(map(has_float64, inputs.values())) and not subject.has_large_model:
        with contextlib.suppress(CannotProbe), float64():
            return _compare(subject, cast(inputs, torch.float64), order, fine=True)
    return _compare(subject, inputs, order, fine=False)


def _compare(subject: Subject, inputs: Inputs, order: int, *, fine: bool) -> str | None:
    steps, tolerance, rounding = ((1e-6, 1e-4), 1e-4, 1e-14) if fine else ((1e-2, 1e-3), 0.05, 1e-6)
    point = inputs | {name: _off_kinks(inputs[name]) for name in subject.predictions}
    along = {n: _direction(point[n], 0) for n in subject.predictions} if order == 2 else None
    if not (base := subject.run(point, along=along)).healthy:
        raise CannotProbe("the loss is not finite next to the given inputs")
    # A prediction that the graph does not reach at all has a finding of its own.
    names, undecided = [n for n in subject.predictions if along or n in base.connected], 0

    def total(seed: int, offset: float) -> float:
        moved = {n: _direction(point[n], seed).mul_(offset).add_(point[n]) for n in names}
        return subject.run(point | moved, backward=False, along=along).total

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
    if undecided == 3:
        raise CannotProbe("the loss is too rough for finite differences")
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


def _off_kinks(tensor: Tensor) -> Tensor:
    """Move off exact zeros, ones and ties, where either one-sided slope is a right answer."""
    shift = tensor.nan_to_num(0, 0, 0).masked_fill_(tensor == 0, -magnitude(tensor))
    return shift.mul_(noise(tensor).add_(0.5).mul_(-1e-3)).add_(tensor)
