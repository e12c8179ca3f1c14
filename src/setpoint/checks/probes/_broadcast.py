"""`broadcast`: tensors are silently expanded against each other."""

import dataclasses
import math
import warnings
from collections.abc import Iterator

from setpoint.checks._case import Case
from setpoint.checks._report import Finding, Severity, finding
from setpoint.checks.inputs._resize import tile
from setpoint.checks.inputs._values import is_whole, squeezed
from setpoint.checks.running._tensors import Inputs
from setpoint.checks.running._trace import Call, Trace, Value, ancestors

CODE = "broadcast"
_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss"}
_ELEMENTWISE = _LOSSES | {
    *("add", "sub", "rsub", "subtract", "mul", "multiply", "div", "true_divide", "pow", "where"),
    *("maximum", "minimum", "max", "min", "eq", "ne", "gt", "ge", "lt", "le", "and", "or"),
    *("logical_and", "masked_fill", "lerp", "xlogy", "atan2", "hypot", "log_prob"),
    *("broadcast_tensors", "cosine_similarity", "pairwise_distance", "gaussian_nll_loss"),
}
_RESHAPES = {"unsqueeze", "getitem", "view", "reshape", "t", "T", "mT", "transpose", "permute"}
# A loss that means to compare all pairs goes on to choose among them, or meets another such table.
_CHOICES = {"min", "max", "amin", "amax", "argmin", "argmax", "topk", "sort", "logsumexp"}
_PAIRWISE = {
    *("softmax", "log_softmax", "cross_entropy", "triu", "tril", "diag", "diagonal", "getitem"),
    *("fill_diagonal", "matmul", "mm", "bmm", "addmm", "einsum", "cdist", "eye"),
}
_REDUCTIONS = {"sum", "mean", "norm", "linalg_norm", "linalg_vector_norm", "std", "var", "amax"}
_MATCH = (
    "Make the shapes equal with `squeeze` or `unsqueeze`, and refuse unequal ones, as the losses "
    "of `sp.losses` and `@sp.losses.pointwise` do."
)
_REFUSE = (
    "Start with `assert {}.shape == {}.shape`. The losses of `sp.losses` and "
    "`@sp.losses.pointwise` make that check."
)


def probe_broadcast(case: Case) -> Iterator[Finding]:
    if fault := _first_fault(case, case.traced()):
        yield fault
        return
    if not case.has_batch or not case.roles.predictions:
        return
    inputs = case.small.inputs
    if len(inputs[case.lead]) == 1:
        inputs = tile(inputs, case.lead, 0, 2)
        if fault := _first_fault(case, case.sample(inputs, backward=False).trace):
            where = "a batch of two; a batch of one hides it"
            yield dataclasses.replace(fault, severity="note", input=where)
            return
    yield from _near_miss(case, inputs)


def _near_miss(case: Case, inputs: Inputs) -> Iterator[Finding]:
    """The target without the prediction's axis of length 1, or a vector's target as a column."""
    role = case.roles.predictions[0]
    name, shape = role.target, inputs[role.name].shape
    if name is None or inputs[name].shape != shape:
        return
    axis = next((axis for axis in (1, len(shape) - 1) if shape[axis : axis + 1] == (1,)), None)
    if axis is None and len(shape) > 1:
        return
    near = inputs[name][:, None] if axis is None else inputs[name].squeeze(axis)
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always", UserWarning)
        miss = case.sample({**inputs, name: near}, backward=False)
    if miss.outcome.error is None and (fault := _first_fault(case, miss.trace)):
        announced = any("broadcast" in str(warning.message) for warning in raised)
        treatment = "only draws a warning" if announced else "is accepted in silence"
        yield dataclasses.replace(
            fault,
            severity="note",
            message=f"A near miss in shape {treatment}: {fault.message}",
            fix=_REFUSE.format(role.name, name),
            input=f"`{name}` of shape {tuple(near.shape)}",
        )


def _first_fault(case: Case, trace: Trace) -> Finding | None:
    found = []
    for call in trace.calls:
        data = [value for value in call.operands if value.sources and math.prod(value.shape) > 1]
        if call.name in _ELEMENTWISE and len({value.shape for value in data}) > 1:
            first = data[0]
            second = next(value for value in data if value.shape != first.shape)
            if verdict := _judge(case, trace, call, first, second):
                severity, consequence = verdict
                message = f"`{call.name}` expands {_label(first)} against {_label(second)}"
                message += f" to {_joint(first, second)}, {consequence}."
                found.append(finding(CODE, severity, message, _MATCH, call.place))
    return min(found, key=lambda fault: fault.severity != "error", default=None)


def _judge(case: Case, trace: Trace, call: Call, a: Value, b: Value) -> tuple[Severity, str] | None:
    a, b = sorted((a, b), key=lambda value: -len(value.shape))
    joint, raw = _joint(a, b), all(_shaped_by(value) is None for value in (a, b))
    if joint not in (a.shape, (1,) * (len(a.shape) - len(b.shape)) + b.shape):
        same_elements = squeezed(a.shape) == squeezed(b.shape)
        misaligned = len(a.shape) != len(b.shape) and a.shape[0] == b.shape[0] > 1
        mixes = "which pairs every sample with every other"
        if same_elements and (call.name in _LOSSES or (raw and a.sources != b.sources)):
            return "error", mixes
        if misaligned and joint not in _input_shapes(trace) and not _is_pairwise(trace, call):
            if not any(_is_reshaped(value) for value in (a, b)):
                return "error", mixes
            if a.sources != b.sources:
                return "error" if _is_for_each_sample(case, a, b) else "warning", mixes
    elif len(a.shape) == len(b.shape) + 1 and _lost_an_axis(a, b):
        return "warning", "which lines up different axes that happen to have the same length"
    elif call.name in _LOSSES and math.prod(a.shape) != math.prod(b.shape):
        return "error" if raw else "warning", "so one target serves several predictions"
    return None


def _is_for_each_sample(case: Case, a: Value, b: Value) -> bool:
    """Whether a prediction meets maps or labels that came with its own shape, and so pair up."""
    inputs = case.given.inputs
    if len(a.sources) != 1 or len(b.sources) != 1:
        return False
    first, second = (inputs[name] for name in (*a.sources, *b.sources))
    is_label = is_whole(first) or is_whole(second)
    return squeezed(first.shape) == squeezed(second.shape) and (is_label or first.ndim > 3)


def _joint(a: Value, b: Value) -> tuple[int, ...]:
    rank = max(len(a.shape), len(b.shape))
    return tuple(map(max, *((1,) * (rank - len(v.shape)) + v.shape for v in (a, b))))


def _label(value: Value) -> str:
    return f"`{value.name}` {value.shape}" if value.name else str(value.shape)


def _input_shapes(trace: Trace) -> set[tuple[int, ...]]:
    return {value.shape for call in trace.calls for value in call.inputs if value.name}


def _shaped_by(value: Value) -> Call | None:
    """The call that gave `value` its shape, or `None` if an input had it already."""
    while value.call is not None:
        parent = next((v for v in value.call.operands if v.shape == value.shape), None)
        # The column that `gather` returns is a by-product of the shape that its index needs.
        if parent is None or value.call.name in ("gather", "take_along_dim"):
            return value.call
        value = parent
    return None


def _is_reshaped(value: Value) -> bool:
    """Whether the loss itself added an axis to `value`, which suggests that it wants a table."""
    call = _shaped_by(value)
    if call is None or call.name not in _RESHAPES:
        return False
    return (
        len(value.shape) >= len(call.operands[0].shape)
        and value.shape.count(1) > 0
        and (math.prod(value.shape) == math.prod(call.operands[0].shape))
    )


def _lost_an_axis(full: Value, part: Value) -> bool:
    """Whether `part` is `full` without an inner axis, so that its batch meets another axis."""
    call = _shaped_by(part)
    if call is None:
        is_map = len(part.shape) > 2 and part.shape[0] > 1
        return is_map and part.shape == (full.shape[0], *full.shape[2:])
    if call.name not in _REDUCTIONS | _CHOICES or call.operands[0].shape != full.shape:
        return False
    axis = call.arguments.get("dim", call.arguments.get(2 if "norm" in call.name else 1))
    return isinstance(axis, int) and axis % len(full.shape) > 0 and full in ancestors(part)


def _is_pairwise(trace: Trace, call: Call) -> bool:
    table = call.outputs[0].shape[:2]
    for later in trace.descendants(call):
        tables = [value for value in later.operands if value.shape[:2] == table]
        chooses = later.name in _CHOICES and later.arguments and len(later.operands) == 1
        if tables and (chooses or later.name in _PAIRWISE):
            return True
        for maker in filter(None, map(_shaped_by, tables)):
            if maker is not call and (
                maker.name in _PAIRWISE or sum(map(_is_reshaped, maker.operands)) > 0
            ):
                return True
    return False
