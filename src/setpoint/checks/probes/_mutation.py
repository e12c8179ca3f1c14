"""`mutation`: an input is changed in place, or the result changes between equal calls."""

from setpoint.checks._case import Case
from setpoint.checks._report import Findings, Severity, describe, finding
from setpoint.checks.running._tensors import distance

_COPY = "Use the out-of-place form: `x = x - y`, `clamp` for `clamp_`, `where` for `x[mask] = y`."
_DETACH = "Start each call from a fresh value, and detach whatever the loss keeps."
_STATE = "Keep a running statistic or a schedule in a buffer, and anything else in a local."


def probe(case: Case) -> Findings:
    _, outcome, trace = case.given
    writes = {call.writes: call.place for call in reversed(trace.calls) if call.writes}
    for name in (name for name in case.subject.originals if name in (*outcome.changed, *writes)):
        message = f"The loss writes to `{name}` in place, which can change the caller's tensor."
        severity: Severity = "error" if name in outcome.changed else "warning"
        yield finding(severity, message, _COPY, writes.get(name))
    first, second = case.run(case.small.inputs), case.run(case.small.inputs, fresh=False)
    if second.error or second.reuses_graph:
        fault = f"raises {describe(second.error)}" if second.error else "reuses the first's graph"
        yield finding("error", f"The second call {fault}.", _DETACH, input="two equal calls")
    elif distance(first.terms, second.terms) > 1e-5:
        has_buffers = any([*module.buffers()] for module in case.subject.state.modules.values())
        severity = "note" if has_buffers else "warning"
        yield finding(severity, "Equal calls differ.", _STATE, input="two equal calls")
