"""`mutation`: an input is changed in place, or the result changes between equal calls."""

from collections.abc import Iterator

from setpoint.checks._case import Case
from setpoint.checks._report import NO_FIX, Finding, describe, finding
from setpoint.checks.running._tensors import distance

CODE = "mutation"
_TWICE = "two equal calls"


def probe_mutation(case: Case) -> Iterator[Finding]:
    for name, changed in case.given.outcome.written.items():
        effect = "changes the caller's tensor" if changed else "can change the caller's tensor"
        yield finding(
            CODE,
            "error" if changed else "warning",
            f"The loss writes to `{name}` in place, which {effect}.",
            "Use the out-of-place form: `x = x - y` for `x -= y`, `clamp` for `clamp_`, "
            "`torch.where` for `x[mask] = y`.",
            case.given.trace.writes.get(name) or case.subject.place,
        )
    for name in case.given.outcome.displaced[:1]:
        message = f"The loss removes or replaces `{name}` in the caller's container."
        fix = "Read with an index in place of `pop`, and assign to a local variable."
        yield finding(CODE, "warning", message, fix, case.subject.place)
    if case.small.outcome.terms:
        yield from _between_calls(case)


def _between_calls(case: Case) -> Iterator[Finding]:
    subject, inputs = case.subject, case.small.inputs
    if not case.repeatable:
        message = "Equal calls give different results, even from the same seed."
        fix = "Draw random numbers from torch's generator, and keep state in the loss's buffers."
        yield finding(CODE, "warning", message, fix, subject.place, _TWICE)
        return
    first = case.run(inputs)
    if subject.random.advanced():
        message = "The loss draws random numbers, so equal calls differ unless they are seeded."
        yield finding(CODE, "note", message, NO_FIX, subject.place, _TWICE)
    second = case.run(inputs, fresh=False)
    holders = subject.state.holding_graph()
    changed = [name for name in subject.state.restore() if name != "self"]
    buffers = {id(b) for module in subject.state.modules.values() for b in module.buffers()}
    # A buffer is state on purpose.
    in_buffers = any(
        key in buffers and n in changed for key, (n, _) in subject.state.tensors.items()
    )
    state = f" It keeps state in `{changed[0]}`." if changed else ""
    if second.error is not None:
        message = f"The first call works and the second raises {describe(second.error)}.{state}"
        fix = "Detach whatever the loss keeps from one call to the next."
        yield finding(CODE, "error", message, fix, subject.place, _TWICE)
    elif second.reuses_graph:
        message = (
            "The second result is attached to the graph of the first call, so a second "
            f"`backward()` fails or trains on stale values.{state}"
        )
        fix = "Start each call from a fresh value, and detach whatever the loss keeps."
        yield finding(CODE, "error", message, fix, subject.place, _TWICE)
    elif distance(first.terms, second.terms) > 1e-5:
        message = f"Equal calls give different results.{state}"
        fix = (
            "That is right for a running statistic or a schedule: keep it in a buffer, and update "
            "it only in training mode. Otherwise, use a local variable."
        )
        yield finding(
            CODE, "note" if in_buffers else "warning", message, fix, subject.place, _TWICE
        )
    elif holders:
        message = f"`{holders[0]}` keeps the graph of every call, so memory grows without bound."
        yield finding(CODE, "warning", message, "Store `value.detach()`.", subject.place, _TWICE)
