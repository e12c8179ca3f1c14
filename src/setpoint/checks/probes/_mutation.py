"""`mutation`: an input is changed in place, or the result changes between equal calls."""

from collections.abc import Iterator

from setpoint.checks._case import Case
from setpoint.checks._report import NO_FIX, Findings, Severity, describe, finding
from setpoint.checks.running._tensors import distance

_COPY = "Use the out-of-place form: `x = x - y`, `clamp` for `clamp_`, `where` for `x[mask] = y`."
_DETACH = "Start each call from a fresh value, and detach whatever the loss keeps."
_STATE = "Keep a running statistic or a schedule in a buffer, and anything else in a local."


def probe(case: Case) -> Findings:
    _, outcome, trace = case.given
    for name, changed in outcome.written.items():
        message = f"The loss writes to `{name}` in place, which can change the caller's tensor."
        yield finding("error" if changed else "warning", message, _COPY, trace.writes.get(name))
    for name in outcome.displaced[:1]:
        message = f"The loss removes or replaces `{name}` in the caller's container."
        yield finding("warning", message, "Read with an index, not `pop`, and assign to a local.")
    for verdict in _between_calls(case) if outcome.terms else ():
        yield finding(*verdict, input="two equal calls")


def _between_calls(case: Case) -> Iterator[tuple[Severity, str, str]]:
    state, inputs = case.subject.state, case.small.inputs
    if not case.repeatable:
        yield "warning", "Equal calls differ, even from the same seed.", "Use torch's generator."
        return
    first = case.run(inputs)
    if case.subject.random.advanced():
        yield "note", "The loss draws random numbers, so equal calls differ unless seeded.", NO_FIX
    second, holders = case.run(inputs, fresh=False), list(state.holding_graph())
    changed = [name for name in state.restore() if name != "self"]
    kept = f" It keeps state in `{changed[0]}`." if changed else ""
    if second.error is not None:
        yield "error", f"The second call raises {describe(second.error)}.{kept}", _DETACH
    elif second.reuses_graph:
        yield "error", f"The second result is attached to the first call's graph.{kept}", _DETACH
    elif distance(first.terms, second.terms) > 1e-5:
        buffers = {id(buffer) for module in state.modules.values() for buffer in module.buffers()}
        is_meant = any(state.tensors[key][0] in changed for key in buffers & state.tensors.keys())
        message = f"Equal calls give different results.{kept}"
        yield "note" if is_meant else "warning", message, _STATE
    elif holders:
        yield "warning", f"`{holders[0]}` keeps every call's graph, so memory grows.", _DETACH
