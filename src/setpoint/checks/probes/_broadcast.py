"""`broadcast`: shapes such as (N, 1) and (N,) are silently expanded into a table of all pairs."""

import math

from setpoint.checks._case import Case
from setpoint.checks._report import GIVEN, Findings, Severity, finding
from setpoint.checks.inputs._values import is_whole, squeezed, tile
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
    trace, inputs, where = case.traced(), case.given.inputs, GIVEN
    if case.has_batch and len(inputs[case.lead]) == 1:  # Which hides the fault.
        (inputs, _, trace), where = (
            case.sample(tile(case.small.inputs, case.lead, 0, 2)),
            "a batch of two",
        )
    for call in (call for call in trace.calls if call.name in _ELEMENTWISE):
        data = {v.shape: v for v in call.operands if v.sources and math.prod(v.shape) > 1}
        if len(pair := list(data.values())[:2]) < 2:
            continue
        axes = max(len(value.shape) for value in pair)
        joint = tuple(map(max, *((1,) * (axes - len(v.shape)) + v.shape for v in pair)))
        is_given = any(joint == tensor.shape for tensor in inputs.values())
        if (call.name in _LOSSES or not is_given) and (
            severity := _judge(case, call, joint, *pair)
        ):
            a, b = (f"`{v.name}` {v.shape}" if v.name else str(v.shape) for v in pair)
            message = (
                f"`{call.name}` expands {a} against {b} to {joint}, pairing unrelated elements."
            )
            yield finding(
                severity if where is GIVEN else "warning", message, _MATCH, call.place, where
            )
            return


def _judge(case: Case, call: Call, joint: tuple[int, ...], a: Value, b: Value) -> Severity | None:
    shapers = [_shaped_by(a), _shaped_by(b)]
    if call.name in _LOSSES and math.prod(joint) > min(math.prod(a.shape), math.prod(b.shape)):
        return "error" if squeezed(a.shape) == squeezed(b.shape) or not any(shapers) else "warning"
    is_misaligned = len(a.shape) != len(b.shape) and a.shape[0] == b.shape[0] > 1
    is_transposed = (
        squeezed(a.shape) == squeezed(b.shape) and not any(shapers) and a.sources != b.sources
    )
    if math.prod(joint) == max(math.prod(a.shape), math.prod(b.shape)) or not (
        is_misaligned or is_transposed
    ):
        return None
    pairs = [{role.name, role.target} for role in case.roles if role.target]
    of_errors = any(pair <= value.sources for pair in pairs for value in (a, b))
    if not any(
        shaper
        and shaper.name in RESHAPES
        and len(shaper.outputs[0].shape) > len(shaper.operands[0].shape)
        for shaper in shapers
    ):
        return (
            "error"
            if of_errors or not all(shapers)
            else "warning"
            if a.sources != b.sources
            else None
        )
    # The loss added the axis itself, so it may want a table. But not one of maps, labels or errors.
    of_labels = call.sources in pairs and any(is_whole(case.given.inputs[n]) for n in call.sources)
    if a.sources != b.sources and (of_errors or of_labels or len(joint) > 3):
        return "error"
    return (
        "warning" if call.sources in pairs and a.sources != b.sources and len(joint) == 2 else None
    )


def _shaped_by(value: Value) -> Call | None:
    """The call that gave `value` its shape, or `None` if an input had it already."""
    # The column that `gather` returns is a by-product of the shape that its index needs.
    while (call := value.call) and call.name not in ("gather", "take_along_dim"):
        if not (parents := [v for v in call.operands if v.shape == value.shape]):
            break
        value = parents[0]
    return call
