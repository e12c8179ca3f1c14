"""The operation that first turns finite numbers into NaN or inf, forwards or backwards."""

from typing import Any

from setpoint.checks.running._subject import Outcome, Subject
from setpoint.checks.running._tensors import Inputs, is_finite, named_tensors
from setpoint.checks.running._trace import Call, Trace, Value


def origin(subject: Subject, inputs: Inputs, seen: Outcome) -> Call | None:
    """Run the loss again on `inputs`, which gave `seen`, and return the call to blame."""
    forward: set[Call] = set()
    backward: list[Call] = []
    handles: dict[Any, Any] = {}

    def watch(call: Call, result: Any) -> Any:
        def hook(outgoing: Any, incoming: Any) -> None:
            if is_finite(incoming) and not is_finite(outgoing):
                backward.append(call)

        if not is_finite(result):
            forward.add(call)
        # One call can add several nodes to the graph.
        pending = [t.grad_fn for t in named_tensors(result).values()] if call.live else []
        while pending:
            if (node := pending.pop()) and node not in handles and not hasattr(node, "variable"):
                handles[node] = node.register_hook(hook)
                pending += [parent for parent, _ in node.next_functions]
        return result

    def earliest(values: list[Value]) -> Call | None:
        first = None
        while call := next((value.call for value in values if value.call in forward), None):
            first, values = call, call.operands
        return first

    subject.run(inputs, trace=(trace := Trace(watch)), backward=is_finite(seen.terms))
    for handle in handles.values():
        handle.remove()
    # An infinite value that the loss went on to hide is the cause, rather than its consumer.
    in_backward = (earliest(call.operands) or call for call in backward)
    hidden = (call for call in trace.calls if call in forward)
    return earliest(trace.terms) or next(in_backward, None) or next(hidden, None)
