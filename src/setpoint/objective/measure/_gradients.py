"""Gradient norms of the terms, for the rules that need them."""

import math
import warnings
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from setpoint._messages import SetpointWarning
from setpoint.objective._steering import Steering
from setpoint.objective.measure import _sketch
from setpoint.objective.measure._batch import Batch
from setpoint.objective.measure._meter import GRADIENTS, Meter
from setpoint.objective.measure._probe import Probe

At = Tensor | Iterable[Tensor] | None
GRADIENT_CHANNELS = 2 * _sketch.CHANNELS  # the term's gradient, and the fixed terms'


def record_gradients(steering: Steering, meter: Meter, batch: Batch, at: At) -> None:
    """Record the gradient norms that are due at this step."""
    # The error for fullgraph=True quotes the next line, comment and all.
    _record(steering, meter, batch, at)  # Share and GradNorm cannot be compiled: compile the model


@torch._disable_dynamo  # unlike torch.compiler.disable, it does not import the compiler
def _record(steering: Steering, meter: Meter, batch: Batch, at: At) -> None:
    roster, step = steering.roster, steering.steps
    tensors = _as_tensors(at)
    losses = {i: x for i, x in enumerate(batch.losses) if x is not None and x.requires_grad}
    due: dict[int, bool] = {}  # whether each needs the fixed terms' gradient too
    inspected: set[int] = set()
    for rule, slots in roster.gradient_entries:
        present = [slot for slot in slots if slot in losses]
        wanted = np.broadcast_to(rule.is_due(step, steering.states[slots]), len(slots))
        is_due = any(wanted[slot - slots.start] for slot in present)
        if is_due:
            due |= dict.fromkeys(present, rule.needs_reference)
        if is_due or step == 0:  # what would be refused at the rule's `start` is refused at once
            inspected.update(present, roster.main_slots if rule.needs_reference else ())
    if not inspected:
        return
    probe = Probe(tensors, [losses[i] for i in inspected & losses.keys()], step)
    if not due:
        return

    reference = None
    main = [slot for slot in roster.main_slots if slot in losses and steering.weights[slot]]
    if main and any(due.values()):
        weighted = [(losses[slot], steering.weights.item(slot)) for slot in main]
        if (reference := probe.measure(weighted)) is None:
            _warn_if_stuck(steering, next(filter(due.get, due)), "the fixed terms")

    channels = meter.tally.new_full((2, _sketch.CHANNELS, len(roster.names)), math.nan)
    for slot, needs_reference in due.items():
        if needs_reference and reference is None:
            continue
        if (own := probe.measure([(losses[slot], 1.0)])) is None:
            _warn_if_stuck(steering, slot, "the term")
            continue
        summaries = [own, reference] if needs_reference and reference is not None else [own]
        found = torch.stack([_sketch.to_channels(summary.to(channels)) for summary in summaries])
        # 0 * inf is NaN, so one bad number drops the whole measurement.
        channels[: len(found), : found.shape[1], slot] = found + 0 * found.sum()
    meter.record(channels.flatten(0, 1), None, slice(GRADIENTS, None))


def _warn_if_stuck(steering: Steering, slot: int, subject: str) -> None:
    slots = next(slots for slots in steering.states if slot in slots)
    measured_at = steering.states[slots].get("measured_at")
    if measured_at is None or np.isnan(measured_at[slot - slots.start]):
        warnings.warn(
            f"No gradient of {subject} reaches `at`, so {steering.roster.rules[slot]!r} cannot "
            f"move the weight of {steering.roster.names[slot]!r}. Pass tensors that all these "
            "terms depend on, such as the model's parameters, and that are not inside FSDP or a "
            "reentrant checkpoint.",
            SetpointWarning,
            stacklevel=2,
        )


def _as_tensors(at: At) -> list[Tensor]:
    """The distinct tensors in `at` that require grad."""
    remedy = "Call objective(terms, at=output) with the model's output, or at=layer.parameters()."
    given = list(at) if isinstance(at, Iterable) and not isinstance(at, Tensor) else [at]
    for item in given:
        if not isinstance(item, Tensor):
            holder = "" if item is at else f"{type(at).__name__} of "
            raise (ValueError if at is None else TypeError)(
                "at must be a tensor or several, where Share and GradNorm measure gradients, got "
                f"{'None' if at is None else holder + type(item).__name__}. {remedy}"
            )
        if hasattr(item, "full_tensor"):
            raise TypeError(
                "at must hold ordinary tensors, got a sharded one (a DTensor). Under FSDP, call "
                "objective(terms, at=output) with the model's output."
            )
    tensors = {id(x): x for x in given if isinstance(x, Tensor) and x.requires_grad}
    if not tensors:
        received = "only detached or frozen ones" if given else "none (a generator works only once)"
        raise ValueError(f"at must hold a tensor that requires grad, got {received}. {remedy}")
    return list(tensors.values())
