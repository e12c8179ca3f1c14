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
    *("logical_and", "masked_fill", "lerp", "xlogy", "atan2", "hypot", "log_prob"),
    *("broadcast_tensors", "cosine_similarity", "pairwise_distance", "gaussian_nll_loss"),
}
# A loss that means to compare all pairs goes on to choose among them, or meets another such table.
_CHOICES = {"min", "max", "amin", "amax", "argmin", "argmax", "topk", "sort", "logsumexp"}
_PAIRWISE = {
    *("softmax", "log_softmax", "cross_entropy", "triu", "tril", "diag", "diagonal", "getitem"),
    *("fill_diagonal", "matmul", "mm", "bmm", "addmm", "einsum", "cdist", "eye"),
}
_REDUCTIONS = _CHOICES | {"sum", "mean", "norm", "linalg_norm", "linalg_vector_norm", "std", "var"}
_MATCH = "Make the shapes equal with `squeeze` or `unsqueeze`, and assert that they are."


def probe(case: Case) -> Findings:
    if fault := _first_fault(case, case.traced()):
        yield fault
    elif case.has_batch and case.roles.predictions:
        inputs, role = case.small.inputs, case.roles.predictions[0]
        tries = {}
        if len(inputs[case.lead]) == 1:
            tries["a batch of two"] = inputs = tile(inputs, case.lead, 0, 2)
        if role.target and (target := inputs[role.target]).shape == inputs[role.name].shape:
            # The target without the prediction's axis of length 1, or a vector as a column.
            axes = [d for d in (1, -1) if target.ndim > 1 and target.shape[d] == 1]
            for near in [target[:, None]] if target.ndim == 1 else map(target.squeeze, axes[:1]):
                name = f"`{role.target}` of shape {tuple(near.shape)}"
                tries[name] = inputs | {role.target: near}
        for name, changed in tries.items():
            _, outcome, trace = case.sample(changed, backward=False)
            if outcome.error is None and (fault := _first_fault(case, trace)):
                start = "A near miss in shape is accepted: " * (changed is not inputs)
                yield replace(fault, severity="note", message=start + fault.message, input=name)
                return


def _first_fault(case: Case, trace: Trace) -> Finding | None:
    found = []
    for call in (call for call in trace.calls if call.name in _ELEMENTWISE):
        data = {v.shape: v for v in call.operands if v.sources and math.prod(v.shape) > 1}
        pair = list(data.values())[:2]
        if len(pair) == 2 and (verdict := _judge(case, trace, call, *pair)):
            a, b = (f"`{v.name}` {v.shape}" if v.name else str(v.shape) for v in pair)
            message = f"`{call.name}` expands {a} against {b} to {_joint(*pair)}, {verdict[1]}."
            found.append(finding(verdict[0], message, _MATCH, call.place))
    return min(found, key=rank, default=None)


def _judge(case: Case, trace: Trace, call: Call, a: Value, b: Value) -> tuple[Severity, str] | None:
    a, b = sorted((a, b), key=lambda value: -len(value.shape))
    joint, raw = _joint(a, b), all(_shaped_by(value) is None for value in (a, b))
    if joint not in (a.shape, (1,) * (len(a.shape) - len(b.shape)) + b.shape):
        mixes, differ = "which pairs every sample with every other", a.sources != b.sources
        if squeezed(a.shape) == squeezed(b.shape) and (call.name in _LOSSES or (raw and differ)):
            return "error", mixes
        misaligned = len(a.shape) != len(b.shape) and a.shape[0] == b.shape[0] > 1
        is_given = any(joint == tensor.shape for tensor in case.given.inputs.values())
        if misaligned and not is_given and not _is_pairwise(trace, call):
            is_plain = not any(map(_is_reshaped, (a, b))) or _weighs(case, call)
            if is_plain or _pair_up(case, trace, a, b):
                return "error", mixes
            return ("warning", mixes) if differ else None
    elif len(a.shape) == len(b.shape) + 1 and _lost_an_axis(a, b):
        return "warning", "which lines up different axes that happen to have the same length"
    elif call.name in _LOSSES and math.prod(a.shape) != math.prod(b.shape):
        return "error" if raw else "warning", "so one target serves several predictions"
    return None


def _weighs(case: Case, call: Call) -> bool:
    """Whether constants multiply each sample's error, which no table of pairs would hold."""
    if call.name != "mul" or len(call.live) != 1:
        return False
    # A product of two vectors of labels marks the pairs of a ranking.
    error, is_map = call.live[0].sources, len(call.outputs[0].shape) > 2
    is_error = any({role.name, role.target} <= error for role in case.roles.predictions)
    return is_error and (is_map or call.sources != error)


def _pair_up(case: Case, trace: Trace, a: Value, b: Value) -> bool:
    """Whether a prediction meets maps or labels that came with its own shape."""
    given = [case.given.inputs[name] for name in a.sources ^ b.sources]
    alike = len(given) == 2 and squeezed(given[0].shape) == squeezed(given[1].shape)
    # A kernel compares an input with itself too.
    own_tables = (c for c in trace.calls if len(c.sources) == 1 and c.name in _ELEMENTWISE)
    is_kernel = any(call.outputs[0].shape == _joint(a, b) for call in own_tables)
    return alike and not is_kernel and (any(map(is_whole, given)) or given[0].ndim > 3)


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


def _lost_an_axis(full: Value, part: Value) -> bool:
    """Whether `part` is `full` without an inner axis, so that its batch meets another axis."""
    if (call := _shaped_by(part)) is None:
        is_map = len(part.shape) > 2 and part.shape[0] > 1
        return is_map and part.shape == (full.shape[0], *full.shape[2:])
    is_inner = call.name in _REDUCTIONS and bool(call.axis)
    is_own = any(full in step.operands for step in part.history())
    return is_inner and is_own and call.operands[0].shape == full.shape


def _is_pairwise(trace: Trace, call: Call) -> bool:
    for later in trace.descendants(call):
        tables = [value for value in later.operands if value.shape[:2] == call.outputs[0].shape[:2]]
        chooses = later.name in _CHOICES and later.arguments and len(later.operands) == 1
        makers = [maker for maker in map(_shaped_by, tables) if maker and maker is not call]
        meets = any(m.name in _PAIRWISE or any(map(_is_reshaped, m.operands)) for m in makers)
        if meets or (tables and (chooses or later.name in _PAIRWISE)):
            return True
    return False
