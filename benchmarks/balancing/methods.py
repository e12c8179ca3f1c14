"""The ways of weighting that are compared, and one training run."""

from collections.abc import Callable, Iterator

import torch

import setpoint as sp

from .problems import Problem, Run

Rules = Callable[[tuple[str, ...]], dict]

EQUAL = "Equal weights"
METHODS: dict[str, Rules] = {
    EQUAL: lambda names: dict.fromkeys(names, 1.0),
    "Uncertainty": lambda names: {names: sp.Uncertainty()},
    "Uncertainty(calibrate=False)": lambda names: {names: sp.Uncertainty(calibrate=False)},
    "GradNorm": lambda names: {names: sp.GradNorm()},
    "GradNorm(calibrate=False)": lambda names: {names: sp.GradNorm(calibrate=False)},
    "DWA": lambda names: {names: sp.DWA()},
    "SoftAdapt": lambda names: {names: sp.SoftAdapt()},
    "ReLoBRaLo": lambda names: {names: sp.ReLoBRaLo()},
    "FAMO": lambda names: {names: sp.FAMO()},
    "Share(1)": lambda names: {names[0]: 1.0} | {name: sp.Share(1.0) for name in names[1:]},
}


def training(problem: Problem, run: Run, rules: dict, unit: float = 1.0) -> Iterator[None]:
    """Train with Adam under a cosine schedule, and yield after each step."""
    objective = sp.Objective(rules)
    optimizer = torch.optim.Adam(run.model.parameters(), problem.lr, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, problem.steps)
    for _ in range(problem.steps):
        terms = run.batch_terms()
        terms[problem.terms[-1]] = unit * terms[problem.terms[-1]]
        loss = objective(terms, at=run.shared)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        objective.step()
        yield


def train(problem: Problem, rules: dict, seed: int, unit: float = 1.0) -> dict[str, list[float]]:
    """The errors on the validation and test data after one run."""
    torch.manual_seed(seed)
    run = problem.start()
    for _ in training(problem, run, rules, unit):
        pass
    with torch.no_grad():
        return {split: run.errors(split) for split in ("validation", "test")}
