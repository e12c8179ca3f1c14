"""`wrong-optimum`: the loss is worse at a perfect prediction than away from it."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import Finding, finding
from setpoint.checks.inputs._targets import Prediction
from setpoint.checks.inputs._values import class_axes, is_whole
from setpoint.checks.inputs._variations import PERFECT
from setpoint.checks.running._tensors import Inputs
from setpoint.checks.running._trace import Call, Trace

_NEGATE = "A similarity or a likelihood is highest at its target: use `1 - x` or `-x`."
_MEANT = " If it is meant to repel, pass that input through `sp.checks.as_data`."
_PERMUTE = "Move the axis with `permute` or `transpose` first. `reshape` keeps the order in memory."


def probe(case: Case) -> Iterator[Finding]:
    (inputs, given, trace), masks = case.comparable(), case.roles.masks
    paired = [role for role in case.roles.predictions if role.target]
    for role in (role for role in paired if role.class_axis and role.pull < 1):
        if call := _scrambling(trace, inputs, role):
            message = f"`{call.name}` turns `{role.name}` into {call.outputs[0].shape}, which "
            message += "mixes classes with positions, so correct scores are not the optimum."
            yield finding("error", message, _PERMUTE, call.place)
            return
    known = {*case.subject.predictions, *case.roles.targets, *(mask.name for mask in masks)}
    # Another input may ask for it, as a negative advantage or the label of a pair does.
    others = [inputs[name] for term in trace.terms for name in term.sources - known]
    others = [tensor for tensor in others if tensor.numel() > 1]
    for role in sorted(paired, key=lambda role: role.pull)[:1]:
        perfect = {**inputs, role.name: role.perfect(inputs, masks)}
        if role.pull >= 0:
            yield from _added_similarity(case, role, perfect)
        elif not any(role.link or role.class_axis or tensor.min() <= 0 for tensor in others):
            best = case.run(perfect, backward=False)
            if best.total >= given.total and not _is_inverted(trace, role.target):
                message = f"Training drives `{role.name}` away from `{role.target}`: the loss is "
                message += f"{best.value:.4g} where they agree, and {given.value:.4g} as given."
                is_sure = not (others or len(given.terms) > 1 or _may_repel(case, role, best.value))
                fix, place = _NEGATE + _MEANT, case.last_line
                yield finding("error" if is_sure else "warning", message, fix, place, PERFECT)
    if not case.roles.targets:
        raise CannotProbe("no input acts as a target")


def _is_inverted(trace: Trace, name: str) -> bool:
    """Whether the loss takes only the complement of the input `name` for its target."""
    uses = {c.name for c in trace.calls if any(value.name == name for value in c.operands)}
    return bool(uses) and uses <= {"rsub", "invert", "logical_not"}


def _may_repel(case: Case, role: Prediction, best: float) -> bool:
    """Whether it is no overlap, likelihood or similarity of signals, whose sign is beyond doubt."""
    inputs, given, trace = case.working
    names = {call.name for call in trace.calls}
    numbers = [*case.subject.arguments.values(), *(t.item() for t in inputs.values() if not t.ndim)]
    if any(isinstance(number, int | float) and number < 0 for number in numbers):
        return True
    if is_whole(inputs[role.target]):
        divisors = (value for call in trace.calls if call.name == "div" for value in call.live[1:])
        is_overlap = any(role.target in v.sources for v in divisors) and "rsub" not in names
        return not (is_overlap or (given.value < 0 and any(n.startswith("log") for n in names)))
    # Embeddings are pushed apart on purpose.
    is_map = inputs[role.name].ndim > 2 and names.isdisjoint(("cosine_similarity", "normalize"))
    return not ("log10" in names or (is_map and 0.5 < best < 1.01))


def _scrambling(trace: Trace, inputs: Inputs, role: Prediction) -> Call | None:
    """A reshape that stands in for a transpose: the classes' length turns up on another axis."""

    def spans(shape: tuple[int, ...]) -> list[tuple[int, int]]:
        return list(itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)))

    pred = inputs[role.name]
    classes = {spans(pred.shape)[axis] for axis in class_axes(pred, inputs[role.target])}
    sizes, edges = {end // start for start, end in classes}, {*itertools.chain(*spans(pred.shape))}
    for call in trace.reading(role.name) if pred.ndim > 2 else ():
        if call.name in ("view", "reshape") and call.live and call.live[0].shape == pred.shape:
            after = spans(call.outputs[0].shape)
            moved = (end // start in sizes and {start, end} - edges for start, end in after)
            if len(after) <= pred.ndim and classes.isdisjoint(after) and any(moved):
                return call
    return None


def _added_similarity(case: Case, role: Prediction, perfect: Inputs) -> Iterator[Finding]:
    """One term of several rises to 1 at a perfect prediction, and is added to the loss."""
    trace, pair = case.small.trace, {role.name, role.target}
    terms = [v.call for v in trace.summands(scalars=True) if v.call and not v.shape]
    sites = {trace.calls.index(call): call for call in terms if call and pair <= call.sources}
    if len(terms) < 2 or not sites:
        return
    before, after = (_terms(case, inputs, sites) for inputs in (case.small.inputs, perfect))
    for i in sorted(before.keys() & after.keys())[::-1]:
        (low, _), (high, weight) = before[i], after[i]
        if weight > 0 and abs(high - 1) < 0.01 and low < 0.97:
            message = f"One term is 1 where `{role.name}` is right, and {low:.3g} as given."
            yield finding("warning", message, _NEGATE, sites[i].place, PERFECT)
            return


def _terms(case: Case, inputs: Inputs, sites: dict[int, Call]) -> dict[int, tuple[float, float]]:
    """The result of each call in `sites`, by position, and its weight in the loss."""
    found: dict[int, tuple[float, float]] = {}

    def watch(call: Call, result: Any) -> Any:
        i = len(trace.calls) - 1
        is_scalar = i in sites and call.live and getattr(result, "shape", None) == ()
        if is_scalar and sites[i].place == call.place and result.requires_grad:
            value = result.item()
            result.register_hook(lambda weight: found.update({i: (value, weight.item())}))
        return result

    case.run(inputs, trace=(trace := Trace(watch)))
    return found
