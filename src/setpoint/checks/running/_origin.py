"""The operation that first turns finite numbers into NaN or inf, forwards or backwards."""

import contextlib
from typing import Any

from torch import Tensor

from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._subject import Subject
from setpoint.checks.running._tensors import Inputs, is_finite, named_tensors
from setpoint.checks.running._trace import Call, Trace, Value


class _Watcher:
    def __init__(self) -> None:
        self.forward: set[Call] = set()
        self.backward: list[Call] = []
        self._hooked: set[Any] = set()
        self.handles: list[Any] = []

    def __call__(self, call: Call, result: Any) -> Any:
        if not is_finite(result):
            self.forward.add(call)

        def hook(outgoing: tuple[Tensor | None, ...], incoming: tuple[Tensor | None, ...]) -> None:
            if is_finite(incoming) and not is_finite(outgoing):
                self.backward.append(call)

        # One call can add several nodes to the graph.
        pending = [t.grad_fn for t in named_tensors(result).values()] if call.live else []
        while pending:
            node = pending.pop()
            if node is not None and node not in self._hooked and not hasattr(node, "variable"):
                self._hooked.add(node)
                self.handles.append(node.register_hook(hook))
                pending += [parent for parent, _ in node.next_functions]
        return result


def origin(
    subject: Subject,
    inputs: Inputs,
    seen: Outcome,
    context: contextlib.AbstractContextManager[Any] | None = None,
) -> Call | None:
    """Run the loss again on `inputs`, which gave `seen`, and return the call to blame."""
    watcher = _Watcher()
    trace = Trace(watcher, limit=10**9)
    try:
        outcome = subject.run(inputs, trace=trace, backward=is_finite(seen.terms), context=context)
    finally:
        for handle in watcher.handles:
            handle.remove()
    broken = (name for name, term in outcome.terms.items() if not is_finite(term))
    if (name := next(broken, None)) is not None:
        return _first_nonfinite(trace.results[name], watcher.forward)
    if watcher.backward:
        blamed = watcher.backward[0]
        # An infinite value that the loss went on to hide is the cause, rather than its consumer.
        earlier = (_first_nonfinite(value, watcher.forward) for value in blamed.operands)
        return next((call for call in earlier if call is not None), blamed)
    return next((call for call in trace.calls if call in watcher.forward), None)


def _first_nonfinite(value: Value, nonfinite: set[Call]) -> Call | None:
    call, first = value.call, None
    while call in nonfinite and call is not None:
        first = call
        call = next((parent.call for parent in call.operands if parent.call in nonfinite), None)
    return first
