"""Trains many copies of one real task side by side, each under its own law, on the same batches.

The tasks are so small that a step is mostly overhead, which the copies share. The last copy has the
swept weights, so any seed can be judged.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from benchmarks.steering.judge import Verdict, compare
from benchmarks.steering.swept import load_swept
from benchmarks.steering.task import Proxy, Run, Score, Task, Terms, differentiable
from setpoint.objective.law import Constants, Observation

from .loop import Loop

# These differentiate, sample or recur in ways that `torch.vmap` cannot follow.
UNSUPPORTED = {
    *("adversarial_error", "stiff_gradient_penalty", "reinforce_kl"),
    *("firing_rates", "adversarial_debiasing", "sac_temperature"),
    *("ewc_switch", "adversarial_clean", "ponder_budget", "lbfgs_logistic", "heat_equation"),
}
SIDES = {"at_most": 1.0, "at_least": -1.0, "hold": 0.0}


class _Substitute(TorchFunctionMode):
    """Gives every torch function one copy's parameters in place of the task's own."""

    def __init__(self, originals: list[Tensor], copies: list[Tensor]) -> None:
        self.copies = dict(zip(map(id, originals), copies, strict=True))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {name: self._swap(x) for name, x in (kwargs or {}).items()}
        return function(*map(self._swap, args), **kwargs)

    def _swap(self, x):
        return (
            type(x)(map(self._swap, x)) if type(x) in (list, tuple) else self.copies.get(id(x), x)
        )


class Ensemble:
    """A run whose optimizer holds a stack of copies of each parameter."""

    def __init__(self, run: Run, names: list[str], copies: int) -> None:
        self.names, self.originals, self.stacks = names, [], []
        for group in run.optimizer.param_groups:
            stacks = [torch.stack([p.detach()] * copies).requires_grad_() for p in group["params"]]
            for original, stack in zip(group["params"], stacks, strict=True):
                state = run.optimizer.state.pop(original, {}).items()
                run.optimizer.state[stack] = {
                    name: torch.stack([x] * copies) if name != "step" else x for name, x in state
                }
            self.originals += group["params"]
            self.stacks += stacks
            group["params"] = stacks

    def terms(self, compute: Callable[[], Terms]) -> tuple[Tensor, list[Tensor], np.ndarray]:
        """Each copy's main loss, each goal's loss, and the measurements by copy and goal."""

        def one_copy(parameters: list[Tensor]) -> tuple[Tensor, list[Tensor], list[Tensor]]:
            with _Substitute(self.originals, parameters):
                terms = compute()
            goals = [terms[name] for name in self.names]
            values = [term.measured if isinstance(term, Proxy) else term for term in goals]
            values = [torch.tensor(torch.nan) if value is None else value for value in values]
            return terms["main"], list(map(differentiable, goals)), values

        main, losses, values = torch.vmap(one_copy, randomness="same")(self.stacks)
        return main, losses, _array(values)

    def clip(self, max_norm: float | None) -> None:
        """Clip each copy's gradient by its own norm."""
        if max_norm:
            rows = [
                stack.grad.view(len(stack), -1) for stack in self.stacks if stack.grad is not None
            ]
            norms = torch.cat(rows, 1).norm(dim=1, keepdim=True)
            torch._foreach_mul_(rows, [(max_norm / norms).clamp(max=1)] * len(rows))

    def gradient_norms(self, main: Tensor, losses: list[Tensor]) -> np.ndarray:
        """The three gradient fields of an `Observation`, by copy and goal."""

        def squares(loss: Tensor) -> list[Tensor | None]:
            found = torch.autograd.grad(
                loss.sum(), self.stacks, retain_graph=True, allow_unused=True
            )
            return [g if g is None else g.reshape(len(g), -1).square().sum(1) for g in found]

        of_main, norms = squares(main), np.full((3, len(main), len(losses)), np.nan)
        sums = [stack.detach().reshape(len(stack), -1).sum(1) for stack in self.stacks]
        for goal, loss in enumerate(losses):
            of_term = squares(loss)
            reached = [i for i, x in enumerate(of_term) if x is not None and of_main[i] is not None]
            term, other, total = (sum(x[i] for i in reached) for x in (of_term, of_main, sums))
            norms[:, :, goal] = _array([term.sqrt(), other.sqrt(), total]).T
        return norms


@np.errstate(all="ignore")  # some copies diverge
def verdicts(task: Task, constants: Constants, copies: int, seed: int) -> list[Verdict]:
    """Train once. `constants` have an element for each of the `copies` × goals."""
    torch.manual_seed(seed)
    run, goals, swept = task.start(), task.goals, load_swept(task).weights
    ensemble = Ensemble(run, list(goals), copies + 1)
    sides = np.tile([SIDES[goal.kind] for goal in goals.values()], copies)
    constant = [[goal.sign * swept[name] for name, goal in goals.items()]]
    loop, steps = Loop(sides, constants), task.steps + len(task.inserted)
    checkpoints, ends = {steps - 1 - i * (task.steps // 100) for i in range(10)}, []

    def observation(seen: list, gradients: np.ndarray | tuple) -> Observation:
        values, losses, main = np.mean(seen, 0)[:, :-1]
        named = dict(zip(goals, values.T, strict=True), main=main[:, 0])
        targets = [goal.target(named, loop.steps) + 0 * main[:, 0] for goal in goals.values()]
        arrays = values, np.stack(targets, 1), losses, main
        return Observation(*(array.ravel() for array in arrays), *gradients)

    for step in range(steps):
        gradients, seen = (), []
        for update in range(task.updates_per_step):
            main, losses, values = ensemble.terms(run.batch_terms)
            seen.append((values, _array(losses), _array([main] * len(goals))))
            if update == 0:
                if loop.wants_gradients:
                    gradients = ensemble.gradient_norms(main, losses)[:, :-1].reshape(3, -1)
                steered = loop.weights(observation(seen, gradients)).reshape(copies, -1)
                weights = torch.tensor(np.concatenate([steered, constant])).float()
            run.optimizer.zero_grad()
            (main.sum() + (weights * torch.stack(losses, 1)).sum()).backward()
            ensemble.clip(getattr(run.optimizer, "max_norm", None))
            run.optimizer.step()
        loop.step(observation(seen, gradients))
        if run.scheduler is not None and step not in task.inserted:
            run.scheduler.step()
        if step in checkpoints:
            with torch.no_grad():
                main, losses, values = ensemble.terms(run.full_terms)
            ends.append((values, _array(losses), _array([main] * len(goals))))
    *scores, reference = (_score(task, *end) for end in np.mean(ends, 0).swapaxes(0, 1))
    return [compare(task, swept, reference, score) for score in scores]


def _score(task: Task, values: np.ndarray, losses: np.ndarray, main: np.ndarray) -> Score:
    reached = dict(zip(task.goals, values.tolist(), strict=True), main=main[0])
    misses = [abs(goal.error(name, reached)) for name, goal in task.goals.items()]
    return Score(np.max(misses), main[0], reached, dict(zip(task.goals, losses, strict=True)))


def _array(columns: list[Tensor]) -> np.ndarray:
    return torch.stack(columns, 1).detach().double().numpy()
