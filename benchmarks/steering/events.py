"""Things that happen in real training runs, as functions from a task to a harder one.

An event changes only what the method and the optimizer meet. The judge's terms stay as they were,
and so does the problem at the end of the run, so the swept weights are still the right ones.
An event returns None for a task that it cannot happen to.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .task import Proxy, Run, Task, Terms, differentiable, measurement, scaled

Event = Callable[[Task], Task | None]

LONG = 1000  # steps in a freeze, a pause or a warm-up; at most the task's own length
WILD_STEPS, WILD_FACTOR = 10, 1000.0
OFFSET = 1e4
LOG_SIGMA = 1.0  # the noise's median is 0.61, and its standard deviation 1.3
PERIOD, FEWEST_MEASUREMENTS = 25, 50
STEEPER = 4.0


def calm(task: Task) -> Task:
    """Nothing happens."""
    return task


def freeze(task: Task) -> Task | None:
    """At first, the parameters that the goals reach are frozen; if that is all, the first half."""
    reached = _reached_by_goals(task)
    if len(reached) == 1 or not _has_plain_steps(task):
        return None
    frozen = [i < len(reached) / 2 for i in range(len(reached))] if all(reached) else reached
    stretch = range(min(LONG, task.steps))

    def disturb(run: Run, step: int) -> Terms:
        for parameter in itertools.compress(_parameters(run), frozen):
            parameter.requires_grad_(step not in stretch)
        return run.batch_terms()

    return _with_batches(replace(task, inserted=stretch), disturb)


def pause(task: Task) -> Task | None:
    """The learning rate is 0 for a long stretch, from so early that the goals are not yet met."""
    begin = task.steps // 20
    stretch = range(begin, begin + min(LONG, task.steps))
    return _with_rate(replace(task, inserted=stretch), lambda step: float(step not in stretch))


def warm_up(task: Task) -> Task | None:
    """The learning rate rises from 0 over a long stretch, which costs half of that stretch."""
    length = min(LONG, task.steps)
    longer = replace(task, inserted=range(length // 2))
    return _with_rate(longer, lambda step: min(step / length, 1.0))


def spike(task: Task) -> Task | None:
    """A few batches have huge terms and gradients.

    From then on, gradients are clipped to the largest norm in the tenth of the run before them.
    """
    if not _has_plain_steps(task):
        return None
    begin = task.steps * 2 // 5
    wild = range(begin, begin + WILD_STEPS)

    def disturb(run: Run, step: int) -> Terms:
        factor = WILD_FACTOR if step in wild else 1.0
        return {name: scaled(term, factor) for name, term in run.batch_terms().items()}

    def start() -> Run:
        (run, clock), norms = _started(task), []

        def clip(*_: object) -> None:
            step = clock()
            if step >= begin:
                torch.nn.utils.clip_grad_norm_(_parameters(run), max(norms))
            elif step >= begin - task.steps // 10:
                gradients = [p.grad for p in _parameters(run) if p.grad is not None]
                norms.append(torch.nn.utils.get_total_norm(gradients).item())

        run.optimizer.register_step_pre_hook(clip)
        return run

    return _with_batches(replace(task, start=start, inserted=wild), disturb)


def offset(task: Task) -> Task | None:
    """The main loss carries a large constant."""
    return _with_main(task, lambda main, step: main + OFFSET)


def skewed_noise(task: Task) -> Task:
    """Each measurement is multiplied by log-normal noise whose mean is 1."""

    def start() -> Run:
        # A generator of its own, so that the run draws the same batches as a calm one.
        generator = torch.Generator().manual_seed(torch.initial_seed() + 1)

        def noisy(measured: Tensor, step: int) -> Tensor:
            log_noise = LOG_SIGMA * torch.randn((), generator=generator) - LOG_SIGMA**2 / 2
            return measured * log_noise.exp()

        return _with_measurements(task, noisy).start()

    return replace(task, start=start)


def rare_measurements(task: Task) -> Task:
    """The goals are measured once in a period, which is shorter for a short run."""
    period = min(PERIOD, task.steps // FEWEST_MEASUREMENTS)
    return _with_measurements(task, lambda measured, step: None if step % period else measured)


def validation(task: Task) -> Task:
    """The goals are measured as rarely, but on all the data, so the loss only roughly agrees."""
    period = min(PERIOD, task.steps // FEWEST_MEASUREMENTS)

    def disturb(run: Run, step: int) -> Terms:
        terms, whole = dict(run.batch_terms()), None
        if step % period == 0:
            with torch.random.fork_rng(devices=[]):
                whole = run.full_terms()
        for name in task.goals:
            terms[name] = Proxy(differentiable(terms[name]), whole and measurement(whole[name]))
        return terms

    return _with_batches(task, disturb)


def shift(task: Task) -> Task | None:
    """Half-way, the main loss grows several times steeper, and the right weight grows with it.

    The first half is flattened, since a second half that was steepened could make SGD unstable.
    """
    half = task.steps // 2
    longer = replace(task, inserted=range(half, half + round(half * (1 - 1 / STEEPER))))
    return _with_main(longer, lambda main, step: main / STEEPER if step < half else main)


EVENTS: dict[str, Event] = {
    event.__name__: event
    for event in (
        calm,
        freeze,
        pause,
        warm_up,
        spike,
        offset,
        skewed_noise,
        rare_measurements,
        validation,
        shift,
    )
}


def _started(task: Task) -> tuple[Run, Callable[[], int]]:
    """A new run, and a clock that gives the step that its present update belongs to."""
    run, updates = task.start(), []
    run.optimizer.register_step_post_hook(lambda *_: updates.append(None))
    return run, lambda: len(updates) // task.updates_per_step


def _has_plain_steps(task: Task) -> bool:
    """L-BFGS chooses its own step, and its line search cannot bear frozen layers or wild values."""
    return not isinstance(task.start().optimizer, torch.optim.LBFGS)


def _parameters(run: Run) -> list[Tensor]:
    return [parameter for group in run.optimizer.param_groups for parameter in group["params"]]


def _reached_by_goals(task: Task) -> list[bool]:
    run = task.start()
    terms = run.batch_terms()
    sum(differentiable(terms[name]) for name in task.goals).backward()
    return [parameter.grad is not None for parameter in _parameters(run)]


def _with_batches(task: Task, disturb: Callable[[Run, int], Terms]) -> Task:
    def start() -> Run:
        run, clock = _started(task)
        return replace(run, batch_terms=lambda: disturb(run, clock()))

    return replace(task, start=start)


def _with_main(task: Task, change: Callable[[Tensor, int], Tensor]) -> Task | None:
    if any(goal.relative_to == "main" for goal in task.goals.values()):
        return None  # the change would move the target

    def disturb(run: Run, step: int) -> Terms:
        terms = run.batch_terms()
        return {**terms, "main": change(terms["main"], step)}

    return _with_batches(task, disturb)


def _with_measurements(task: Task, change: Callable[[Tensor, int], Tensor | None]) -> Task:
    def disturb(run: Run, step: int) -> Terms:
        terms = dict(run.batch_terms())
        for name in task.goals:
            terms[name] = Proxy(differentiable(terms[name]), change(measurement(terms[name]), step))
        return terms

    return _with_batches(task, disturb)


def _with_rate(task: Task, factor: Callable[[int], float]) -> Task | None:
    """Scale the learning rate only inside `optimizer.step`, so that schedulers do not see it."""
    if not _has_plain_steps(task):
        return None

    def start() -> Run:
        run, clock = _started(task)
        groups, rates = run.optimizer.param_groups, []

        def scale(*_: object) -> None:
            rates[:] = [group["lr"] for group in groups]
            now = factor(clock())
            for group in groups:
                group["lr"] = group["lr"] * now

        def restore(*_: object) -> None:
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate

        run.optimizer.register_step_pre_hook(scale)
        run.optimizer.register_step_post_hook(restore)
        return run

    return replace(task, start=start)
