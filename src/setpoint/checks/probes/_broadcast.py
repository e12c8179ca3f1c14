"""`broadcast`: tensors are silently expanded against each other."""

import math
from dataclasses import replace

from setpoint.checks._case import Case
from setpoint.checks._report import Finding, Findings, Severity, finding, rank
from setpoint.checks.inputs._resize import tile
from setpoint.checks.inputs._values import is_whole, squeezed
from setpoint.checks.running._trace import RESHAPES, Call, Trace, Value

_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss"}
_ELEMENTWISE = _LOSSES | {
    *("add", "sub", "rsub", "subtract", "mul", "multiply", "div", "true_divide", "pow", "where"),
    *("maximum", "minimum", "max", "min", "eq", "ne", "gt", "ge", "lt", "le", "and", "or"),
    *("logical_and", "masked_fill", "masked_select", "lerp", "xlogy", "atan2", "hypot"),
    *("broadcast_tensors", "cosine_similarity", "pairwise_distance", "gaussian_nll_loss"),
}
# A loss that means to compare all pairs goes on to choose among them, or meets another such table.
_CHOICES = {"min", "max", "amin", "amax", "argmin", "argmax", "topk", "sort", "logsumexp"}
_PAIRWISE = {
    *("softmax", "log_softmax", "cross_entropy", "triu", "tril", "diag", "diagonal", "getitem"),
    *("fill_diagonal", "matmul", "mm", "bmm", "addmm", "einsum", "cdist", "eye"),
}
_MATCH = "Make the shapes equal with `squeeze` or `unsqueeze`, and assert that they are."


def probe(case: Case) -> Findings:
    if fault := _first_fault(case, case.traced()):
        yield fault
    elif case.has_batch and len(case.small.inputs[case.lead]) == 1:
        _, outcome, trace = case.sample(tile(case.small.inputs, case.lead, 0, 2))
        if outcome.error is None and (fault := _first_fault(case, trace)):
            yield replace(fault, severity="warning", input="a batch of two")


def _first_fault(case: Case, trace: Trace) -> Finding | None:
    found = []
    for call in (call for call in trace.calls if call.name in _ELEMENTWISE):
        data = {v.shape: v for v in call.operands if v.sources and math.prod(v.shape) > 1}
        pair = list(data.values())[:2]
        if len(pair) == 2 and (severity := _judge(case, trace, call, *pair)):
            a, b = (f"`{v.name}` {v.shape}" if v.name else str(v.shape) for v in pair)
            message = f"`{call.name}` expands {a} against {b} to {_joint(*pair)}, "
            message += "which pairs elements that do not belong together."
            found.append(finding(severity, message, _MATCH, call.place))
    return min(found, key=rank, default=None)


def _judge(case: Case, trace: Trace, call: Call, a: Value, b: Value) -> Severity | None:
    joint, as_given = _joint(a, b), all(_shaped_by(value) is None for value in (a, b))
    if math.prod(joint) == max(math.prod(a.shape), math.prod(b.shape)):
        # Only one is expanded, which torch's own losses warn of.
        is_uneven = call.name in _LOSSES and math.prod(a.shape) != math.prod(b.shape)
        return None if not is_uneven else "error" if as_given else "warning"
    differ = a.sources != b.sources
    if squeezed(a.shape) == squeezed(b.shape) and (call.name in _LOSSES or (as_given and differ)):
        return "error"
    misaligned = len(a.shape) != len(b.shape) and a.shape[0] == b.shape[0] > 1
    is_given = any(joint == tensor.shape for tensor in case.given.inputs.values())
    if not misaligned or is_given or _is_pairwise(trace, call):
        return None
    if not any(map(_is_reshaped, (a, b))):
        return "error"
    if not differ:
        return None
    # The loss added the axis itself. But nobody wants a table of maps, of labels or of errors.
    is_table = len(joint) < 4
    for role in (role for role in case.roles.predictions if role.target):
        is_table &= not any({role.name, role.target} <= value.sources for value in (a, b))
        are_labels = is_whole(case.given.inputs[role.target])
        is_table &= not (are_labels and call.sources == {role.name, role.target})
    return "warning" if is_table else "error"


def _joint(a: Value, b: Value) -> tuple[int, ...]:
    axes = max(len(a.shape), len(b.shape))
    return tuple(map(max, *((1,) * (axes - len(v.shape)) + v.shape for v in (a, b))))


def _shaped_by(value: Value) -> Call | None:
    """The call that gave `value` its shape, or `None` if an input had it already."""
    # The column that `gather` returns is a by-product of the shape that its index needs.
    while (call := value.call) and call.name not in ("gather", "take_along_dim"):
        if not (parents := [v for v in call.operands if v.shape == value.shape]):
            break
        value = parents[0]
    return call


def _is_reshaped(value: Value) -> bool:
    """Whether the loss itself added an axis to `value`, which suggests that it wants a table."""
    call = _shaped_by(value)
    before = call.operands[0].shape if call and call.name in RESHAPES else (0,)
    grew = len(value.shape) >= len(before) and 1 in value.shape
    return grew and math.prod(value.shape) == math.prod(before)


def _is_pairwise(trace: Trace, call: Call) -> bool:
    for later in trace.descendants(call):
        tables = [value for value in later.operands if value.shape[:2] == call.outputs[0].shape[:2]]
        chooses = later.name in _CHOICES and later.arguments and len(later.operands) == 1
        makers = [maker for maker in map(_shaped_by, tables) if maker and maker is not call]
        meets = any(m.name in _PAIRWISE or any(map(_is_reshaped, m.operands)) for m in makers)
        if meets or (tables and (chooses or later.name in _PAIRWISE)):
            return True
    return False
