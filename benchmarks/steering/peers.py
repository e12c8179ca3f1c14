"""Published controllers behind the `Method` protocol, each through its own package.

Needs PD-loss-balancing, cooper-optim, mdmm and humancompatible-train.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .task import Goal, Proxy, Terms, measurement

PBM_EPOCH = 50  # it anneals by epochs, which the tasks do not have


class Violations:
    """Turns terms into each goal's violation, which is positive while the goal is missed."""

    def __init__(self, goals: dict[str, Goal]) -> None:
        self.goals = goals
        self.steps_done = 0

    def __call__(self, name: str, terms: Terms) -> Tensor:
        goal, term = self.goals[name], terms[name]
        if isinstance(term, Proxy):
            # Cooper's `strict_violation`: the controller sees the measurement, and the model
            # gets the proxy's gradient.
            term = term.measured + (term.loss - term.loss.detach())
        reference = (
            {goal.relative_to: measurement(terms[goal.relative_to])} if goal.relative_to else {}
        )
        return goal.sign * (term - goal.target(reference, self.steps_done))


class PDLossBalancing:
    """One goal only: with more, the first is steered and the others are left out.

    Its weight has one sign, so it must be told when a held term needs pulling `upward`.
    """

    def __init__(self, goals: dict[str, Goal], upward: bool = False, **gains: float) -> None:
        from PD_loss_balancing import ConstantTarget, PDLossWeighter

        self.name = next(iter(goals))
        self.violation = Violations(goals)
        self.direction = -1.0 if upward else 1.0
        self.weighter = PDLossWeighter(ConstantTarget(0.0), **gains)

    def combine(self, terms: Terms) -> Tensor:
        violation = self.direction * self.violation(self.name, terms)
        alpha, _ = self.weighter.get_balance_param(violation.item())
        return self.weighter.get_combined_loss(violation, terms["main"], float(alpha))

    def step(self) -> None:
        self.violation.steps_done += 1


class CooperNuPI:
    """With Kp=0, Cooper's default, this is plain gradient ascent on the multipliers."""

    def __init__(self, goals: dict[str, Goal], lr: float = 0.01, Kp: float = 0.0) -> None:
        from cooper.optim import nuPI

        self.violation = Violations(goals)
        self.multipliers = torch.zeros(len(goals), requires_grad=True)
        self.floor = torch.tensor([-torch.inf if g.kind == "hold" else 0.0 for g in goals.values()])
        self.dual = nuPI([self.multipliers], lr=lr, Kp=Kp, ema_nu=0.9 if Kp else 0.0, maximize=True)

    def combine(self, terms: Terms) -> Tensor:
        violations = torch.stack([self.violation(name, terms) for name in self.violation.goals])
        return terms["main"] + (self.multipliers * violations).sum()

    def step(self) -> None:
        self.dual.step()
        self.dual.zero_grad()
        self.multipliers.data.clamp_(min=self.floor)
        self.violation.steps_done += 1


class MDMM:
    """The modified differential method of multipliers."""

    def __init__(self, goals: dict[str, Goal], lr: float = 2e-3, damping: float = 1.0) -> None:
        import mdmm

        self.terms: Terms = {}
        self.violation = Violations(goals)
        self.module = mdmm.MDMM(
            (mdmm.EqConstraint if goal.kind == "hold" else mdmm.MaxConstraint)(
                lambda name=name: self.violation(name, self.terms), 0.0, damping=damping
            )
            for name, goal in goals.items()
        )
        self.dual = self.module.make_optimizer([], lr=lr)

    def combine(self, terms: Terms) -> Tensor:
        self.terms = terms
        return self.module(terms["main"]).value

    def step(self) -> None:
        self.dual.step()
        self.dual.zero_grad()
        self.violation.steps_done += 1


class HumanCompatible:
    """A dual optimizer of humancompatible-train, by its class name, with one for each goal.

    `humancompatible.py` finds `iALM` the best. `PBM` takes only inequalities, so there a held
    term is two of them.
    """

    def __init__(self, goals: dict[str, Goal], method: str = "iALM", **settings: float) -> None:
        from humancompatible.train import dual_optim

        self.violation = Violations(goals)
        self.duals = []
        for name, goal in goals.items():
            is_bound = goal.kind != "hold"
            if method == "PBM":
                signs, options = [1.0] if is_bound else [1.0, -1.0], {"epoch_length": PBM_EPOCH}
            else:
                signs, options = [1.0], {"is_ineq": is_bound}
            dual = getattr(dual_optim, method)(m=len(signs), **options | settings)
            self.duals.append((name, torch.tensor(signs), dual))

    def combine(self, terms: Terms) -> Tensor:
        loss = terms["main"]
        for name, signs, dual in self.duals:
            loss = dual.forward_update(loss, signs * self.violation(name, terms).float())
        return loss

    def step(self) -> None:
        self.violation.steps_done += 1
