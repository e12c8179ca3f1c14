"""Records the gradient norms that the goals and the other rules ask for."""

import math
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from setpoint import _torch
from setpoint.objective._means import NORMS, SKETCHES
from setpoint.objective._steering import Steering
from setpoint.objective.measure._accumulator import Accumulator
from setpoint.objective.measure._at_argument import At, ModelOutputs, tensors_in
from setpoint.objective.measure._backward import WeightedSum, joint_norm, norm
from setpoint.objective.measure._batch import Batch, put
from setpoint.objective.measure._count_sketch import summary
from setpoint.objective.measure._element_norms import Directions
from setpoint.objective.measure._goal_norms import Comparison
from setpoint.objective.measure._gradients import BLOCK, SHORT, Place
from setpoint.objective.measure._validation import REMEDY, Validation, summaries
from setpoint.objective.rules._rule import GradientRule

UNREACHED = (
    "No gradient of {} reaches `at`, so the weight cannot move. Pass tensors of this forward pass "
    "that all these terms depend on, such as the model's output or its parameters."
)
NO_PLACE = (
    f"Its gradient and the fixed terms' do not meet in front of {BLOCK}, so its weight stays."
)
FAILED = "Measuring its gradient raised an error ({!r}). An initial_weight can stand in for it."


def record_gradients(
    run: Steering, accumulator: Accumulator, batch: Batch, at: At, validation: Validation | None
) -> None:
    """Record the gradient norms that are due at this call."""
    if any(batch.losses[i] is not None for _, slots in run.layout.gradient_entries for i in slots):
        # The error for fullgraph=True quotes the next line, comment and all.
        at = _for_rules(run, accumulator, batch, at, validation)  # for this rule, compile the model
    if torch.compiler.is_compiling() or not run.requests.standing:
        return
    if batch.summed.is_cuda and torch.cuda.is_current_stream_capturing():
        return  # a CUDA graph would repeat the measurement at every replay
    if goals := run.requests.take(batch.losses):
        # After a graph break this runs eagerly, but the compiler would take up what it calls.
        record = _torch.never_compiled(_for_goals) if _torch.is_compiler_loaded() else _for_goals
        record(run, accumulator, batch, goals, None if isinstance(at, ModelOutputs) else at)


def _main_loss(run: Steering, batch: Batch) -> WeightedSum:
    terms = ((batch.losses[i], run.weights.item(i)) for i in run.layout.main_slots)
    return [(x, weight) for x, weight in terms if weight and x is not None and x.requires_grad]


def _for_goals(
    run: Steering, accumulator: Accumulator, batch: Batch, goals: dict[int, Tensor], at: At
) -> None:
    """Compare each of `goals` with the main loss, wherever that can be done. It never raises."""
    layout, tensors = run.layout, []
    with suppress(TypeError, ValueError):  # goals can do without `at`
        tensors = tensors_in(at)
    comparison = cache(lambda: Comparison(_main_loss(run, batch), tensors))
    has_samples = None if batch.counts is None else batch.counts > 0
    channels = accumulator.tally.new_full((NORMS, layout.columns), math.nan)

    def measure(slot: int, weight: Tensor | float, cells: Tensor) -> None:
        numbers, is_short = comparison().measure(goals[slot], weight)
        for row, number in enumerate(numbers):
            put(cells, row, number)
        remark = SHORT if is_short else ""
        if layout.rules[slot].needs_gradients and not isinstance(numbers[0], Tensor):
            remark = NO_PLACE if math.isnan(numbers[0]) else remark
        run.requests.remark(slot, layout.names[slot], remark)

    for slot, loss in goals.items():
        span = layout.spans[slot]
        try:
            with torch.no_grad(), _torch.without_modes():
                if slot < layout.scalars:
                    measure(slot, 1.0, channels[:, span])
                    continue
                weights, targets = accumulator.weights[span], run.final_targets[span]
                present = None if has_samples is None else has_samples[span]
                directions = Directions(weights, targets, present, run.steps)
                found = channels.new_empty(len(directions.seeds), NORMS)
                for seed, cells in zip(directions.seeds, found, strict=True):
                    measure(slot, seed.view(loss.shape), cells)
                channels[:, span] = directions.by_element(found.T)
        except Exception as error:  # such as a lack of memory, which need not end the run
            run.requests.remark(slot, layout.names[slot], FAILED.format(error))
    if has_samples is not None:
        has_samples[layout.scalars :].fill_(True)  # an absent element gets a ratio too
    accumulator.record_norms(channels, has_samples)


@_torch.never_compiled
def _for_rules(
    run: Steering, accumulator: Accumulator, batch: Batch, at: At, validation: Validation | None
) -> At:
    """Returns `at` anew, since a generator can be read only once."""
    layout = run.layout
    losses = {i: x for i, x in enumerate(batch.losses) if x is not None and x.requires_grad}
    due: dict[int, Tensor] = {}
    inspected: set[int] = set()
    for rule, slots in layout.gradient_entries:
        present = {slot: losses[slot] for slot in slots if slot in losses}
        wanted = np.full(len(slots), rule.is_due(run.steps, run.states[slots]))
        if any(wanted[slot - slots.start] for slot in present):
            due |= present
        elif run.steps == 0 and not rule.needs_validation:  # refuse now, not at the rule's `start`
            inspected.update(present, layout.main_slots if rule.needs_reference else ())
    if layout.validated_slots and not callable(validation):
        raise TypeError(
            f"validation must be a function, since {layout.names[layout.validated_slots[0]]!r} "
            f"follows a validation loss, got {type(validation).__name__}. {REMEDY}"
        )
    if validation and not due.keys().isdisjoint(layout.validated_slots):
        at = at if at is None or isinstance(at, ModelOutputs) else tensors_in(at)
        _against_validation(run, accumulator, batch, at or (), validation)
        due = {slot: x for slot, x in due.items() if slot not in layout.validated_slots}
    if isinstance(at, ModelOutputs):
        if due:
            _for_goals(run, accumulator, batch, due, at)
    elif due or inspected:
        at = tensors_in(at)
        if inspected:
            Place([[(losses[slot], 1.0)] for slot in inspected & losses.keys()], at)
        if due:
            main = (
                _main_loss(run, batch) if any(layout.rules[i].needs_reference for i in due) else []
            )
            place = Place([main, *([(loss, 1.0)] for loss in due.values())], at)
            _record(run, accumulator, due, _summaries(place, run.steps), bool(main), place.is_short)
    return at


def _against_validation(
    run: Steering, accumulator: Accumulator, batch: Batch, at: Iterable, validation: Validation
) -> None:
    """Measure all the terms that follow `validation`, since each needs the whole weighted sum."""
    layout, tuned, others = run.layout, {}, []
    for slot, loss in enumerate(batch.losses):
        if loss is None or not batch.counted[slot] or not loss.requires_grad:
            continue
        if slot in layout.validated_slots:
            tuned[slot] = [(loss, 1.0)]
        else:
            others.append((loss, accumulator.weights[layout.spans[slot]].view_as(loss)))
    parameters = [x for x in at if isinstance(x, nn.Parameter)]
    if others:
        found = summaries([others, *tuned.values()], parameters, validation, run.steps)
        _record(run, accumulator, tuned, found, has_main=True, is_short=False)


def _summaries(place: Place, step: int) -> list[Tensor | None]:
    """Each gradient's norm, then its sketch if all are at parameters; None for no gradient."""
    parameters: dict = {e: x for e, x in place.ends.items() if isinstance(x, nn.Parameter)}
    if len(parameters) == len(place.ends):
        return [summary(loss, parameters, step) for loss in place.losses]
    norms = (list(loss.gradients(place.ends, norm).values()) for loss in place.losses)
    return [joint_norm(x).unsqueeze(0) if x else None for x in norms]


def _record(
    run: Steering,
    accumulator: Accumulator,
    slots: Iterable[int],
    found: list[Tensor | None],
    has_main: bool,
    is_short: bool,
) -> None:
    """Record the main loss's summary, which comes first, with that of each of `slots`."""
    layout = run.layout
    channels = accumulator.tally.new_full((NORMS, layout.columns), math.nan)
    sketches = accumulator.tally.new_full((SKETCHES, layout.scalars), math.nan)
    for slot, own in zip(slots, found[1:], strict=True):
        rule, name = layout.rules[slot], layout.names[slot]
        pair = [own, found[0]] if rule.needs_reference else [own]
        if len(known := [x.to(channels) for x in pair if x is not None]) < len(pair):
            if own is None or has_main:  # and not just because the fixed terms are absent
                remark = UNREACHED.format("the term" if own is None else "the fixed terms")
                was_measured = isinstance(rule, GradientRule) and run.has_gradients(slot)
                run.requests.remark(slot, name, remark, warns=not was_measured)
            continue
        run.requests.remark(slot, name, SHORT if is_short else "")
        both = torch.stack(known)
        both += 0 * both.sum()  # 0 * inf is NaN, so one bad number drops the whole measurement
        channels[: len(both), slot] = both[:, 0]
        if both.shape[1] > 1:  # each sketch's squared norm takes the place of the gradient's norm
            both[:, 0] = both[:, 1 + rule.needs_validation :].square().sum(1)
            sketches[: both.numel(), slot] = both.flatten()
    accumulator.record_norms(channels)
    accumulator.record_sketches(sketches)
