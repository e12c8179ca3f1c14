"""Records the gradient norms that the goals and the other rules ask for."""

import math
import warnings

import numpy as np
import torch
from torch import Tensor

from setpoint import _torch
from setpoint._messages import SetpointWarning
from setpoint.objective._steering import Steering
from setpoint.objective.measure import _count_sketch
from setpoint.objective.measure._accumulator import Accumulator
from setpoint.objective.measure._at_argument import At, tensors_for_goals, tensors_for_rules
from setpoint.objective.measure._backward import WeightedSum
from setpoint.objective.measure._batch import Batch
from setpoint.objective.measure._element_norms import PASSES, Directions
from setpoint.objective.measure._extra_passes import ExtraPasses
from setpoint.objective.measure._goal_norms import goal_gradients
from setpoint.objective.measure._norm_channels import NORMS, PARAMETER_SUM, SKETCHES, TERM_SQUARE


def record_gradients(steering: Steering, accumulator: Accumulator, batch: Batch, at: At) -> None:
    """Record the gradient norms that are due at this call."""
    if steering.layout.measures_gradients:
        arguments = steering, accumulator, batch, at
        # The error for fullgraph=True quotes the next line, comment and all.
        at = _for_rules(*arguments)  # for Share and GradNorm, compile the model
    if torch.compiler.is_compiling() or not steering.requests.standing:
        return
    if batch.summed.is_cuda and torch.cuda.is_current_stream_capturing():
        return  # a CUDA graph would repeat the measurement at every replay
    if goals := steering.requests.take(batch.losses, batch.counted):
        # After a graph break this runs eagerly, but the compiler would take up what it calls.
        record = _torch.never_compiled(_for_goals) if _torch.is_compiler_loaded() else _for_goals
        record(steering, accumulator, batch, goals, at)


def _main_loss(steering: Steering, batch: Batch) -> WeightedSum:
    terms = ((batch.losses[i], steering.weights.item(i)) for i in steering.layout.main_slots)
    return [(x, weight) for x, weight in terms if weight and x is not None and x.requires_grad]


def _for_goals(
    steering: Steering, accumulator: Accumulator, batch: Batch, goals: dict[int, Tensor], at: At
) -> None:
    tensors = tensors_for_goals(at)
    layout, has_samples = steering.layout, None if batch.counts is None else batch.counts > 0
    passes: list[Tensor | tuple[Tensor, Tensor]] = []
    directions = {}
    for slot, loss in goals.items():
        if slot < layout.scalars:
            passes.append(loss)
        else:
            span = layout.spans[slot]
            present = None if has_samples is None else has_samples[span]
            directions[slot] = Directions(accumulator.weights[span], present, steering.steps)
            passes += [(loss, seed.view(loss.shape)) for seed in directions[slot].seeds]
    found = goal_gradients(_main_loss(steering, batch), passes, tensors, accumulator.tally.dtype)
    channels = accumulator.tally.new_full((NORMS, layout.columns), math.nan)
    sizes = [PASSES if slot in directions else 1 for slot in goals]
    for slot, own in zip(goals, found.split(sizes, 1), strict=True):
        is_vector = slot in directions
        channels[:, layout.spans[slot]] = (
            directions[slot].by_element(own) if is_vector else own[:, 0]
        )
    channels[:PARAMETER_SUM].square_()
    if has_samples is not None:
        has_samples[layout.scalars :].fill_(True)  # an absent element gets a ratio too
    accumulator.record_norms(channels, has_samples)


@_torch.never_compiled
def _for_rules(steering: Steering, accumulator: Accumulator, batch: Batch, at: At) -> list[Tensor]:
    """Returns the tensors of `at`, since a generator can be read only once."""
    layout, step = steering.layout, steering.steps
    tensors = tensors_for_rules(at)
    losses = {i: x for i, x in enumerate(batch.losses) if x is not None and x.requires_grad}
    due: dict[int, bool] = {}  # whether each needs the fixed terms' gradient too
    inspected: set[int] = set()
    for rule, slots in layout.gradient_entries:
        present = [slot for slot in slots if slot in losses]
        wanted = np.broadcast_to(rule.is_due(step, steering.states[slots]), len(slots))
        is_due = any(wanted[slot - slots.start] for slot in present)
        if is_due:
            due |= dict.fromkeys(present, rule.needs_reference)
        if is_due or step == 0:  # what would be refused at the rule's `start` is refused at once
            inspected.update(present, layout.main_slots if rule.needs_reference else ())
    if inspected:
        passes = ExtraPasses(tensors, [losses[i] for i in inspected & losses.keys()], step)
        main = _main_loss(steering, batch) if any(due.values()) else []
        reference = passes.measure(main) if main else None
        if main and reference is None:
            _warn_if_stuck(steering, next(filter(due.get, due)), "the fixed terms")
        summaries = {}
        for slot, needs_reference in due.items():
            if needs_reference and reference is None:
                continue
            if (own := passes.measure([(losses[slot], 1.0)])) is None:
                _warn_if_stuck(steering, slot, "the term")
            else:
                summaries[slot] = (
                    [own, reference] if needs_reference and reference is not None else [own]
                )
        if summaries:
            _record_summaries(accumulator, summaries, layout.scalars)
    return tensors


def _record_summaries(
    accumulator: Accumulator, summaries: dict[int, list[Tensor]], scalars: int
) -> None:
    """By slot, what the passes found for the term and perhaps for the main loss."""
    channels = accumulator.tally.new_full((NORMS, len(accumulator.weights)), math.nan)
    sketches = accumulator.tally.new_full((SKETCHES, scalars), math.nan)
    for slot, summary in summaries.items():
        found = torch.stack(summary).to(channels)
        found += 0 * found.sum()  # 0 * inf is NaN, so one bad number drops the whole measurement
        channels[TERM_SQUARE : len(found), slot] = found[:, 0].square()
        if found.shape[1] > 1:
            own = _count_sketch.to_channels(found[:, 1:]).flatten()
            sketches[: len(own), slot] = own
    accumulator.record_norms(channels, None)
    accumulator.record_sketches(sketches)


def _warn_if_stuck(steering: Steering, slot: int, subject: str) -> None:
    slots = next(slots for slots in steering.states if slot in slots)
    measured_at = steering.states[slots].get("measured_at")
    if measured_at is None or np.isnan(measured_at[slot - slots.start]):
        warnings.warn(
            f"No gradient of {subject} reaches `at`, so {steering.layout.rules[slot]!r} cannot "
            f"move the weight of {steering.layout.names[slot]!r}. Pass tensors that all these "
            "terms depend on, such as the model's parameters, and that are not inside FSDP or a "
            "reentrant checkpoint.",
            SetpointWarning,
            stacklevel=2,
        )
