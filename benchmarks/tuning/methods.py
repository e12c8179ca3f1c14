"""The ways of choosing weights that are compared. Each returns the runs that it needs."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product

import setpoint as sp

from .task import Task, train

Build = Callable[[], Task]
COARSE = (-1.5, -0.5, 0.5, 1.5)


def best(runs: list[dict]) -> dict:
    """The run that the validation loss chooses. One that diverged is the worst."""
    return min(runs, key=lambda run: (math.isnan(run["validation"]), run["validation"]))


def at_offsets(build: Build, offsets: tuple[float, ...]) -> dict:
    """A run with constant weights, each so many decades from the middle of its range."""
    task = build()
    pairs = zip(task.centre.items(), offsets, strict=True)
    weights = {name: 10 ** (centre + offset) for (name, centre), offset in pairs}
    return train(task, {"main": 1.0} | weights) | {"offsets": offsets}


def sweep(build: Build) -> list[dict]:
    """Three decades: a grid for one weight or two, and one weight at a time for more."""
    size = len(build().centre)
    if size == 1:
        return [at_offsets(build, (i / 2,)) for i in range(-3, 4)]
    if size == 2:
        return [at_offsets(build, offsets) for offsets in product(COARSE, repeat=2)]
    runs = [at_offsets(build, (0,) * size)]
    for k in reversed(range(size)):
        kept = best(runs)["offsets"]
        tried = COARSE + (-1,) * (size == 3)
        runs += [at_offsets(build, (*kept[:k], x, *kept[k + 1 :])) for x in tried]
    return runs


def two_runs(build: Build) -> list[dict]:
    """All weights half a decade below the middle of the sweep's range, and all as far above."""
    return [at_offsets(build, (offset,) * len(build().centre)) for offset in (-0.5, 0.5)]


def each_under(rule: Callable[[], object], build: Build) -> list[dict]:
    task = build()
    return [train(task, {"main": 1.0} | {name: rule() for name in task.centre})]


def group_under(rule: Callable[[], sp.Rule], build: Build) -> list[dict]:
    task = build()
    return [train(task, {("main", *task.centre): rule()})]


ZERO, SWEEP, TUNE = "Weight 0", "Sweep", "Tune"
METHODS: dict[str, Callable[[Build], list[dict]]] = {
    ZERO: partial(each_under, lambda: 0.0),
    SWEEP: sweep,
    TUNE: partial(each_under, sp.Tune),
    "Two-run sweep": two_runs,
    "Equal weights": partial(each_under, lambda: 1.0),
    "Share(0.3)": partial(each_under, partial(sp.Share, 0.3, every=5)),
    "Uncertainty": partial(group_under, sp.Uncertainty),
    "GradNorm": partial(group_under, partial(sp.GradNorm, every=5)),
    "FAMO": partial(group_under, sp.FAMO),
    "DWA": partial(group_under, sp.DWA),
    "SoftAdapt": partial(group_under, sp.SoftAdapt),
    "ReLoBRaLo": partial(group_under, sp.ReLoBRaLo),
}
