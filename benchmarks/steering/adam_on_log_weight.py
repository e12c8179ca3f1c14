"""The controller that an expert would write in an afternoon. Like setpoint, it has no unit.

`python -m benchmarks.steering.adam_on_log_weight` is the search that chose its two constants.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import product

import torch
from torch import Tensor

from .judge import judge
from .peers import Violations
from .task import Goal, Terms, differentiable, train
from .tasks import DEVELOPMENT

PERIOD = 20  # steps between two measurements of the gradient ratio
SEARCH_SEED = 3  # the benchmark judges on the seeds below it


class AdamOnLogWeight:
    """Each weight starts at the gradient ratio, and stays under `cap` times its running mean.

    A held term has a weight for each side, and the one that is not needed fades.
    """

    def __init__(self, goals: dict[str, Goal], lr: float = 0.03, cap: float = 10.0) -> None:
        self.goals, self.cap, self.violation = goals, cap, Violations(goals)
        self.logs = {name: torch.zeros(2, dtype=torch.float64) for name in goals}
        self.log_ratios: dict[str, float] = {}
        self.optimizer = torch.optim.Adam(self.logs.values(), lr, eps=1e-30, maximize=True)

    def combine(self, terms: Terms) -> Tensor:
        loss = terms["main"]
        for name, goal in self.goals.items():
            term = goal.sign * differentiable(terms[name])
            if name not in self.log_ratios or self.violation.steps_done % PERIOD == 0:
                self._measure(name, terms["main"], term)
            if name in self.log_ratios:
                sides = torch.tensor([1.0, -1.0 * (goal.kind == "hold")], dtype=torch.float64)
                self.logs[name].grad = sides * self.violation(name, terms).item()
                loss = loss + (sides @ self.logs[name].exp()).item() * term
        return loss

    def step(self) -> None:
        self.optimizer.step()
        self.violation.steps_done += 1
        for name, log_ratio in self.log_ratios.items():
            self.logs[name].clamp_(max=log_ratio + math.log(self.cap))

    def _measure(self, name: str, main: Tensor, term: Tensor) -> None:
        parameters = _leaves(term)
        main_norm, term_norm = _gradient_norm(main, parameters), _gradient_norm(term, parameters)
        if not 0 < main_norm * term_norm < math.inf:
            return
        log_ratio = math.log(main_norm / term_norm)
        if name not in self.log_ratios:
            self.logs[name].fill_(log_ratio)
        self.log_ratios[name] = 0.8 * self.log_ratios.get(name, log_ratio) + 0.2 * log_ratio


def _leaves(loss: Tensor) -> list[Tensor]:
    nodes, seen = [loss.grad_fn], {}
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen[node] = getattr(node, "variable", None)
            nodes += [following for following, _ in node.next_functions]
    return [leaf for leaf in seen.values() if leaf is not None]


def _gradient_norm(loss: Tensor, parameters: list[Tensor]) -> float:
    if not parameters or not loss.requires_grad:
        return 0.0
    found = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    return torch.nn.utils.get_total_norm(found).item()


def main() -> None:
    torch.set_num_threads(1)
    tasks = [task for task in DEVELOPMENT if task.steps <= 1000][::2]
    for lr, cap in product((0.01, 0.03, 0.1), (3.0, 10.0)):
        make = partial(AdamOnLogWeight, lr=lr, cap=cap)
        scores = [train(task, make, seed=SEARCH_SEED) for task in tasks]
        verdicts = map(partial(judge, seed=SEARCH_SEED), tasks, scores)
        print(f"lr {lr}, cap {cap}: {sum(v.landed for v in verdicts)} of {len(tasks)} landed")


if __name__ == "__main__":
    main()
