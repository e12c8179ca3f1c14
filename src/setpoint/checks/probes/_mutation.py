"""`mutation`: an input is changed in place, or the result changes between equal calls."""

from setpoint.checks._case import Case
from setpoint.checks._report import Findings, describe, finding
from setpoint.checks.running._tensors import distance

_COPY = "Use the out-of-place form: `x = x - y`, `clamp` for `clamp_`, `where` for `x[mask] = y`."
_DETACH = "Start each call from a fresh value, and detach whatever the loss keeps."
_STATE = "Keep a running statistic or a schedule in a buffer, and anything else in a local."
_TWICE = "two equal calls"


def probe(case: Case) -> Findings:
    _, outcome, trace = case.given
    for name, changed in outcome.written.items():
        message = f"The loss writes to `{name}` in place, which can change the caller's tensor."
        yield finding("error" if changed else "warning", message, _COPY, trace.writes.get(name))
    for name in outcome.displaced[:1]:
        message = f"The loss removes or replaces `{name}` in the caller's container."
        yield finding("warning", message, "Read with an index, not `pop`, and assign to a local.")
    first = case.run(case.small.inputs)
    second = case.run(case.small.inputs, fresh=False)
    if second.error is not None:
        message = f"The second call raises {describe(second.error)}."
        yield finding("error", message, _DETACH, input=_TWICE)
    elif second.reuses_graph:
        message = "The second result is attached to the first call's graph."
        yield finding("error", message, _DETACH, input=_TWICE)
    elif distance(first.terms, second.terms) > 1e-5:
        has_buffers = any([*module.buffers()] for module in case.subject.state.modules.values())
        message = "Equal calls give different results, so the loss keeps state."
        yield finding("note" if has_buffers else "warning", message, _STATE, input=_TWICE)
