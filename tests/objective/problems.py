"""Tiny problems, and a loop that trains them."""

import pytest
import torch

import setpoint as sp


class Run:
    """Trains the parameter `x` on `terms(x, step)`, and logs the term `"goal"` and its weight."""

    def __init__(self, rules, terms, start=0.0, optimizer=torch.optim.SGD, lr=0.05, **options):
        self.x = torch.nn.Parameter(torch.tensor(start, dtype=torch.float64))
        self.objective = sp.Objective(rules)
        self.optimizer = optimizer([self.x], lr=lr, **options)
        self.terms = terms
        self.values, self.weights = [], []

    def train(self, steps):
        for _ in range(steps):
            terms = self.terms(self.x, len(self.values))
            loss = self.objective(terms)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.objective.step()
            self.values.append(_value_of(terms["goal"]))
            self.weights.append(self.objective.weights["goal"])
        return self

    @property
    def row(self):
        return self.objective.report()["goal"]


def _value_of(term):
    if isinstance(term, sp.Term):
        term = term.loss if term.measured is None else term.measured
    return term.item() if isinstance(term, torch.Tensor) else term


class Counting(sp.Target):
    def __init__(self):
        self.asked = []

    def get_target(self, *, step):
        self.asked.append(step)
        return 1 + 1 / len(self.asked)

    def state_dict(self):
        return {"asked": self.asked}

    def load_state_dict(self, state):
        self.asked = list(state["asked"])


def bowl(x, step):
    """At a weight of w the optimum is x = 2 / (1 + w), so the goal term is 4 / (1 + w)²."""
    return {"main": (x - 2) ** 2, "goal": x**2}


def steered(rule, terms=bowl, **options):
    return Run({"main": 1.0, "goal": rule}, terms, **options)


def slow(*cases):
    """Further cases of a test that trains for long."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def feed(objective, **values):
    """One call and one step on given numbers."""
    objective({name: x if x is None else torch.tensor(x) for name, x in values.items()})
    objective.step()


def assert_same_state(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
