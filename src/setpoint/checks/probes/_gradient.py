"""`no-gradient` and `wrong-gradient`: the gradient is missing, or is not that of the loss.

Both look for cuts: places where a prediction's gradient stops. Disturbing the value at a cut tells
its uses apart. A threshold or a weight changes the gradient, and a lost term only the loss.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import NO_FIX, Finding, Findings, Severity, finding, rank
from setpoint.checks.inputs._values import in_unit_range, magnitude, noise, off_kinks
from setpoint.checks.running._blame import USER, author, where_defined
from setpoint.checks.running._kernels import cast, float64
from setpoint.checks.running._subject import TOTAL, Outcome
from setpoint.checks.running._tensors import Inputs, distance, map_tensors
from setpoint.checks.running._trace import HOST_READS, RESHAPES, Call, Trace

_STEPS = {"round", "floor", "ceil", "trunc", "sign", "sgn", "floordiv", "floor_divide", "to_int"}
# Torch's own operations whose gradient is, by design, not the derivative of their value.
_SURROGATES = ("ctc_loss", "gumbel_softmax", "fake_quantize")
_MOST_CUTS = 12
ADD_GRAPH = "Pass `create_graph=True` to `torch.autograd.grad`, so that the derivative is trained."
_KEEP = "Keep it a tensor throughout, and join terms with `torch.stack` or `sum`."
_ATTACH = "Detach only the target or the teacher, and keep to torch operations."
_SMOOTH = "Use `softmax` or `sigmoid`, or `sp.losses.safe.straight_through(hard, soft)`."
_FREEZE = "To freeze a network that the prediction passes through, use `requires_grad_(False)`."
_CONSTANT = "For a threshold, a weight or a normaliser, `.detach()` says so. Else keep it attached."
_DERIVE = "Derive it again, with its constant factors and `grad_output`, or leave it to autograd."
_USE = "Check that its term is in the total: look for `=` in place of `+=`, or a wrong variable."
_FIXES = dict.fromkeys((*HOST_READS, "tensor"), _KEEP)
_FIXES |= {"detach": _ATTACH, "data": _ATTACH, "grad": ADD_GRAPH}


class _Cut(NamedTuple):
    call: Call
    what: str
    fix: str
    deliberate: bool  # Whether the user asked for no gradient, by `detach` or `no_grad`.
    matters: bool  # Whether the loss depends on its result.
    is_lost: bool  # Whether the gradient does not.
    is_term: bool  # Whether it meets the rest of the graph only once that is reduced.


def _is_flat(call: Call) -> bool:
    return call.name in _STEPS or any(not value.dtype.is_floating_point for value in call.outputs)


def _stops_gradient(call: Call) -> bool:
    if not call.live or call.in_function or call.name in ("isnan", "isinf", "isfinite", "to_bool"):
        return False
    if call.name == "grad":  # The attribute of that name has one input.
        return len(call.inputs) > 1 and not call.arguments.get("create_graph")
    stopped = (value for value in call.outputs if not value.requires_grad)
    loses = any(live.sources <= value.sources for value in stopped for live in call.live)
    return loses or call.name in {*_FIXES, *_STEPS}


def _disturb(result: Any) -> Any:
    if isinstance(result, list):
        return [_disturb(item) for item in result]
    if isinstance(result, tuple):
        return map_tensors(lambda _, t: t if t.requires_grad else _disturb(t), result)
    if not isinstance(result, Tensor):
        return result * 0.7 if isinstance(result, float) or hasattr(result, "dtype") else result
    if result.is_floating_point():
        shift = result.detach() * (noise(result) * 0.4 - 0.5)
        return result + (shift if result.any() else noise(result))
    if result.dtype == torch.bool:
        # A single flag usually picks a branch, and the other branch is another loss.
        return result ^ (noise(result) < 0.3) if result.numel() > 1 else result
    return result.flatten().roll(1).view_as(result)


def _cuts(case: Case, of: str | None = None) -> list[_Cut]:
    """One for each line and operation. Those that matter come first."""
    inputs, _, trace = case.small
    stops = (call for call in trace.calls if _stops_gradient(call) and of in (None, *call.sources))
    sites = {(call.place, call.name): call for call in stops}
    # A detached term may be meant to train what the loss holds, or an input like a codebook.
    also = {name for name, tensor in case.subject.state.tensors.items() if tensor.requires_grad}
    also |= {name for c in trace.calls if c.name in ("detach", "data") for name in c.sources}
    base, found = case.run(inputs, also=also) if sites else case.small.outcome, []
    for site, cut in list(sites.items())[:_MOST_CUTS]:

        def observe(call: Call, result: Any, site: Any = site) -> Any:
            return _disturb(result) if call.live and (call.place, call.name) == site else result

        other = case.run(inputs, trace=Trace(observe), also=also)
        change = 0 if other.error else distance(base.terms, other.terms)
        is_lost = distance(base.gradients, other.gradients) < min(1e-6, change / 1e3)
        del other  # A model's gradients are large.
        after = trace.descendants(cut)
        joined = (v.shape for call in after for v in call.live if v.call not in (cut, *after))
        is_term = math.prod(next(joined, ())) == 1
        fix = _SMOOTH if _is_flat(cut) else _FIXES.get(cut.name, _FREEZE)
        what = f"`{cut.name.removeprefix('to_')}`" + " under `no_grad`" * (fix is _FREEZE)
        steps = [call.name for call in (after if fix is ADD_GRAPH else [cut])]
        deliberate = fix is _FREEZE or "detach" in steps
        found.append(_Cut(cut, what, fix, deliberate, change > 1e-6, is_lost, is_term))
    return sorted(found, key=lambda cut: not cut.matters)


def missing(case: Case) -> Findings:
    inputs, outcome, trace = case.small
    is_number = not outcome.terms or issubclass(outcome.returned, int | float)
    if is_number or not outcome.connected:
        # A critic's loss detaches its inputs, and trains the network that it holds.
        held = [n for n, t in case.subject.state.tensors.items() if t.requires_grad and t.ndim > 1]
        severity: Severity = "warning" if case.run(inputs, also=held).connected else "error"
        message = f"The loss returns a {outcome.returned.__name__}. " * is_number
        message += f"No gradient reaches `{case.lead}`"
        if cut := next(iter(_cuts(case)), None):
            yield finding(severity, f"{message}: {cut.what} cuts it off.", cut.fix, cut.call.place)
        else:
            yield finding(severity, f"{message}.", f"{_USE} {_KEEP}")
    elif outcome.healthy and not _has_slope(inputs, outcome):
        yield _flat(case)
    else:
        case.comparable()
        lost = outcome.gradients.keys() - outcome.connected
        names = (name for name in case.subject.originals if name in lost and inputs[name].numel())
        yield from sorted((_unreached(case, name) for name in names), key=rank)[:1]
        # A dict of terms with no total is there to be added up.
        is_sum = issubclass(outcome.returned, dict) and not any(map(TOTAL.search, outcome.terms))
        for name, value in trace.results.items() if is_sum else ():
            if "loss" in name and not value.requires_grad and value.sources & trace.predictions:
                message = f"`{name}` has no gradient, so adding it to the loss trains nothing."
                yield finding("warning", message, "Detach it only if it is just logged.")


def _has_slope(inputs: Inputs, outcome: Outcome) -> bool:
    """Whether the gradient is more than the rounding error of a constant."""
    reach = sum(float(g.norm(1)) * magnitude(inputs[n]) for n, g in outcome.gradients.items())
    return outcome.healthy and reach > 1e-6 * abs(outcome.total)


def _flat(case: Case) -> Finding:
    """The gradient is zero as given. Other predictions, under full masks, tell why."""
    inputs, is_idle = case.small.inputs, abs(case.small.outcome.total) < 1e-6
    for mask in case.masks:
        inputs = mask.replaced(inputs, True)
    for scale, shift in ((1, 0.1), (0.01, 0), (0, 1), (-1, 0), (10, 3)):
        own = ((n, inputs[n], seed) for seed, n in enumerate(case.subject.predictions))
        other = inputs | {n: noise(x, seed).mul_(shift).add_(x, alpha=scale) for n, x, seed in own}
        if _has_slope(other, case.run(other)):
            fix = "At a minimum, check again off it. Past a clamp, use `softplus` in its place."
            return finding("note" if is_idle else "warning", "The gradient is zero as given.", fix)
    for cut in _cuts(case)[:1]:
        severity: Severity = "warning" if is_idle and not cut.matters else "error"
        return finding(severity, f"{cut.what} makes the loss flat.", cut.fix, cut.call.place)
    fix = "Look for what cancels it, such as a softmax over one element."
    return finding("error", f"The gradient is zero for every `{case.lead}` that was tried.", fix)


def _unreached(case: Case, name: str) -> Finding:
    """One of several predictions has no gradient. That is right for a teacher."""
    trace, cut = case.small.trace, next(iter(_cuts(case, name)), None)
    uses = [call for call in trace.reading(name) if call.name not in RESHAPES]
    if cut and cut.matters:
        # Of two predictions that are compared with each other, either may be the teacher.
        partners = [role.target for role in case.roles if role.name == name]
        is_teacher = name in case.targets or not trace.predictions.isdisjoint(partners)
        is_meant = (cut.deliberate or cut.fix is _SMOOTH or is_teacher) and not cut.is_lost
        severity: Severity = "error" if not is_meant else "note" if is_teacher else "warning"
        message = f"No gradient reaches `{name}`: {cut.what} cuts it off."
        return finding(severity, message, cut.fix, cut.call.place)
    # A model's output holds more than any one loss reads, but a list holds things of one kind.
    is_expected = uses or name in case.subject.arguments or name[-2:-1].isdigit()
    is_logged = cut or any(name in value.sources for value in trace.results.values())
    is_dropped = trace.is_complete and any(call.sources - {name} for call in uses)
    severity = "note" if is_logged or not is_expected else "error" if is_dropped else "warning"
    message = f"`{name}` requires grad, and the loss does not depend on it."
    return finding(severity, message, _USE, uses[-1].place if uses else None)


def wrong(case: Case) -> Findings:
    """A disagreement is an error only once its cause is found, because some causes are meant."""
    _, outcome, trace = case.comparable()
    if not outcome.connected:
        raise CannotProbe("there is no gradient to test. Fix that first")
    gap, found = _disagreement(case), list[Finding]()
    for cut in (cut for cut in _cuts(case) if cut.matters):
        at, constant = cut.call.place, f"The result of {cut.what} counts as a constant: {gap}."
        if cut.is_lost and (cut.is_term or gap) and not (cut.fix is _SMOOTH and trace.custom):
            # Inside an elementwise formula, it may be a straight-through estimator.
            message = f"One term is in the loss but not in its gradient: {cut.what} cuts it off."
            found.append(finding("error" if cut.is_term else "warning", message, cut.fix, at))
        elif gap and cut.deliberate:
            found.append(finding("note", constant, NO_FIX, at))
        elif gap and cut.fix is ADD_GRAPH:
            found.append(finding("error", constant, ADD_GRAPH, at))
        elif gap and cut.fix is not _SMOOTH:
            found.append(finding("warning", constant, _CONSTANT, at))
    if gap and not any(call.name.startswith(_SURROGATES) for call in trace.calls):
        found += _custom_backwards(trace, gap, has_other_cause=bool(found))
        fix = "Look for a gradient hook, a write to `.data`, or a tensor that is rewrapped."
        found = found or [finding("warning", f"The gradient is not that of the loss: {gap}.", fix)]
    yield from sorted(found, key=rank)[:1]


def _custom_backwards(trace: Trace, gap: str, *, has_other_cause: bool) -> Iterator[Finding]:
    for value, function in trace.custom.items():
        name, at = function.__name__, where_defined(function.backward)
        inner = value.history(lambda call: call.in_function)
        smooth = value.history(lambda call: not _is_flat(call))
        is_smooth = any(v.name and v.requires_grad for call in smooth for v in call.operands)
        is_own = at is not None and author(at.file) == USER
        if not is_smooth and any(map(_is_flat, value.history())):
            yield finding("note", f"`{name}` is a step with a surrogate gradient.", NO_FIX, at)
        elif is_own and inner and all(call.name in RESHAPES and call.sources for call in inner):
            message = f"`{name}` passes values through and alters their gradient: {gap}."
            yield finding("warning", message, "Only reversal, scaling or clipping should.", at)
        elif is_own:
            message = f"`{name}.backward` is not the derivative of its `forward`: {gap}."
            yield finding("warning" if has_other_cause else "error", message, _DERIVE, at)


def _disagreement(case: Case) -> str | None:
    """Compare autograd with finite differences: in float64, or else loosely in float32."""
    if case.subject.has_float64:
        with contextlib.suppress(CannotProbe), float64():
            return _slopes(case, cast(case.small.inputs, torch.float64), fine=True)
    return _slopes(case, case.small.inputs, fine=False)


def _slopes(case: Case, inputs: Inputs, *, fine: bool) -> str | None:
    steps, tolerance, rounding = ((1e-6, 1e-4), 1e-4, 1e-14) if fine else ((1e-2, 1e-3), 0.05, 1e-6)
    point = inputs | {name: off_kinks(inputs[name]) for name in case.subject.predictions}
    if not (base := case.run(point)).healthy:
        raise CannotProbe("the loss is not finite next to the given inputs. Pass other values")
    names = sorted(base.connected)  # The other predictions have a finding of their own.

    def total(seed: int, offset: float) -> float:
        moved = {n: _direction(point[n], seed).mul_(offset).add_(point[n]) for n in names}
        return case.run(point | moved, backward=False).total

    def slope(seed: int, step: float) -> float:
        return (total(seed, step) - total(seed, -step)) / (2 * step)

    agreed = False
    for seed in range(1, 4):
        products = (_direction(point[name], seed).mul_(base.gradients[name]) for name in names)
        sums, sizes = zip(*((float(p.sum()), float(p.norm())) for p in products), strict=True)
        autograd, allowed, jitter = sum(sums), tolerance * max(sizes), rounding * abs(base.total)
        agrees = any(abs(slope(seed, step) - autograd) <= allowed + jitter / step for step in steps)
        for step in () if agrees else steps:
            # A kink or a jump within the step makes the estimate depend on the step.
            if abs((seen := slope(seed, step)) - slope(seed, step / 3)) < abs(seen - autograd) / 20:
                return f"autograd gives a slope of {autograd:.5g}, finite differences {seen:.5g}"
        agreed |= agrees
    if not agreed:
        raise CannotProbe("the loss is too rough for finite differences. Pass a smaller input")
    return None


def _direction(tensor: Tensor, seed: int) -> Tensor:
    """Steps in proportion to each element keep its sign, and keep a probability below 1."""
    room = tensor.nan_to_num(0, 0, 0).abs_()
    room = torch.minimum(room, 1 - room) if in_unit_range(tensor) else room
    return room.mul_(noise(tensor, seed).mul_(2).sub_(1))
