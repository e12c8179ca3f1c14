"""`broadcast`: shapes such as (N, 1) and (N,) are silently expanded into a table of all pairs."""

import math

from setpoint.checks._case import Case
from setpoint.checks._report import Findings, Severity, finding
from setpoint.checks.inputs._values import is_whole, squeezed
from setpoint.checks.running._trace import RESHAPES, Call, Value

_LOSSES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss"}
_ELEMENTWISE = _LOSSES | {
    *("add", "sub", "rsub", "subtract", "mul", "multiply", "div", "true_divide", "pow", "where"),
    *("maximum", "minimum", "max", "min", "eq", "ne", "gt", "ge", "lt", "le", "and", "or"),
    *("logical_and", "masked_fill", "masked_select", "lerp", "xlogy", "atan2", "hypot"),
    *("broadcast_tensors", "cosine_similarity", "pairwise_distance", "gaussian_nll_loss"),
}
_MATCH = "Make the shapes equal with `squeeze` or `unsqueeze`, and assert that they are."


def probe(case: Case) -> Findings:
    for call in (call for call in case.traced().calls if call.name in _ELEMENTWISE):
        data = {v.shape: v for v in call.operands if v.sources and math.prod(v.shape) > 1}
        if len(pair := list(data.values())[:2]) == 2 and (severity := _judge(case, call, *pair)):
            a, b = (f"`{v.name}` {v.shape}" if v.name else str(v.shape) for v in pair)
            message = f"`{call.name}` expands {a} against {b}, and so pairs unrelated elements."
            yield finding(severity, message, _MATCH, call.place)
            return


def _judge(case: Case, call: Call, a: Value, b: Value) -> Severity | None:
    axes, sizes = max(len(a.shape), len(b.shape)), (math.prod(a.shape), math.prod(b.shape))
    joint = tuple(map(max, *((1,) * (axes - len(v.shape)) + v.shape for v in (a, b))))
    shapers = [shaper for shaper in map(_shaped_by, (a, b)) if shaper]
    is_alike, differ = squeezed(a.shape) == squeezed(b.shape), a.sources != b.sources
    if call.name in _LOSSES and math.prod(joint) > min(sizes):
        return "error" if is_alike or not shapers else "warning"
    is_misaligned = len(a.shape) != len(b.shape) and a.shape[0] == b.shape[0] > 1
    fits = math.prod(joint) == max(sizes) or joint in [t.shape for t in case.given.inputs.values()]
    if fits or not (is_misaligned or (is_alike and differ and not shapers)):
        return None
    pairs = [{role.name, role.target} for role in case.roles if role.target]
    of_errors = any(pair <= value.sources for pair in pairs for value in (a, b))
    reshapes = (c for c in shapers if c.name in RESHAPES and 1 in c.outputs[0].shape)
    if not any(len(c.outputs[0].shape) >= len(c.operands[0].shape) for c in reshapes):
        return "error" if of_errors or len(shapers) < 2 else "warning" if differ else None
    # The loss added the axis itself, so it may want a table. But not one of maps, labels or errors.
    of_labels = call.sources in pairs and any(is_whole(case.given.inputs[n]) for n in call.sources)
    if differ and (of_errors or of_labels or (axes > 3 and call.sources in pairs)):
        return "error"
    return "warning" if differ and axes == 2 else None


def _shaped_by(value: Value) -> Call | None:
    """The call that gave `value` its shape, or `None` if an input had it already."""
    # The column that `gather` returns is a by-product of the shape that its index needs.
    while (call := value.call) and call.name not in ("gather", "take_along_dim"):
        if not (parents := [v for v in call.operands if v.shape == value.shape]):
            break
        value = parents[0]
    return call
