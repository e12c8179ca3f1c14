"""The rows of the table: each method, and the settings that it may try on a task."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from statistics import geometric_mean

from .adam_on_log_weight import AdamOnLogWeight
from .judge import TOLERANCE, Verdict, judge
from .methods import Setpoint, watched_run
from .peers import MDMM, CooperNuPI, HumanCompatible, PDLossBalancing
from .results import Outcome
from .swept import SEEDS, load_swept
from .task import Method, Task, train

UNITS = (0.001, 1.0, 1000.0)
EVERY_UNIT = list(product(SEEDS, UNITS))
ONE_UNIT_EACH = list(zip(SEEDS, UNITS, strict=True))  # for a method that has no unit of its own
HOPELESS = 4 * TOLERANCE  # a setting this far off on one seed is not tried on the next

RELEASED = "0.3.0"  # with this version on the path, setpoint's runs are stored as "released"

Setting = dict[str, float]


@dataclass(frozen=True)
class Contender:
    """A label, and how to get its outcomes on one task."""

    label: str
    outcomes: Callable[[Task], list[Outcome]]


def _untuned(method: Callable[..., Method], task: Task, runs: list = EVERY_UNIT) -> list[Outcome]:
    outcomes = []
    for seed, unit in runs:
        score, warned, met = watched_run(task, method, seed=seed, unit=unit)
        verdict = judge(task, score, seed=seed)
        outcomes.append(Outcome(task.name, seed, unit, verdict, warned=warned, met=met))
    return outcomes


def _tuned(
    method: Callable[..., Method], grid: Callable[[Task], list[Setting]], task: Task
) -> list[Outcome]:
    """Try settings in order until one lands on every seed; failing that, keep the best."""
    trials: list[tuple[Setting, list[Verdict]]] = []
    for setting in grid(task):
        verdicts: list[Verdict] = []
        trials.append((setting, verdicts))
        for seed in SEEDS:
            verdicts.append(_verdict(task, partial(method, **setting), seed))
            if verdicts[-1].shortfall > HOPELESS:
                break
        if all(verdict.landed for verdict in verdicts):
            break
    runs = sum(len(verdicts) for _, verdicts in trials)
    setting, verdicts = max(
        trials, key=lambda t: (sum(v.landed for v in t[1]), -max(v.shortfall for v in t[1]))
    )
    verdicts += [_verdict(task, partial(method, **setting), s) for s in SEEDS[len(verdicts) :]]
    described = " ".join(f"{name}={value:g}" for name, value in setting.items())
    return [
        Outcome(task.name, seed, 1.0, verdict, runs, described)
        for seed, verdict in zip(SEEDS, verdicts, strict=True)
    ]


def _constant(task: Task) -> list[Outcome]:
    swept = load_swept(task)
    return [
        Outcome(task.name, seed, 1.0, judge(task, score, seed=seed), swept.runs)
        for seed, score in zip(SEEDS, swept.scores, strict=True)
    ]


def _verdict(task: Task, make: Callable[..., Method], seed: int) -> Verdict:
    return judge(task, train(task, make, seed=seed), seed=seed)


def _cooper_grid(exponents: list[int]) -> list[Setting]:
    return [{"lr": 10.0**exponent, "Kp": Kp} for exponent in exponents for Kp in (0.0, 100.0)]


def _cooper_fixed_grid(task: Task) -> list[Setting]:
    return _cooper_grid([-2, -3, -1, -4, -5, -6])


def _cooper_scaled_grid(task: Task) -> list[Setting]:
    """Five decades around the rate at which a full miss builds the swept weight in 100 steps."""
    swept = load_swept(task)
    rate = geometric_mean(
        abs(swept.weights[name] / (goal.scale or goal.target(swept.scores[0].reached))) / 100
        for name, goal in task.goals.items()
    )
    return _cooper_grid([round(math.log10(rate)) + offset for offset in (0, 1, -1, 2, -2)])


def _pd_grid(task: Task) -> list[Setting]:
    upward = {"upward": True} if next(iter(load_swept(task).weights.values())) < 0 else {}
    return [{"kp": kp, "kd": 20 * kp, **upward} for kp in (1e-3, 1e-4, 1e-2, 1e-5)]


def _ialm_grid(task: Task) -> list[Setting]:
    """`gamma` limits a multiplier's step, and `beta` is both its rate and the penalty."""
    gammas = [10.0**exponent for exponent in (-2, -3, -1, -4, -5, 0)]
    return [{"gamma": gamma, "beta": ratio * gamma} for ratio in (100, 10_000) for gamma in gammas]


_setpoint = partial(_untuned, Setpoint, runs=ONE_UNIT_EACH)
_unlimited_ialm = partial(HumanCompatible, dual_range=(-math.inf, math.inf))

CONTENDERS = {
    "setpoint": Contender("setpoint, no options", _setpoint),
    "released": Contender(f"setpoint {RELEASED}", _setpoint),
    "adam": Contender(
        "Adam on the log of the weight", partial(_untuned, AdamOnLogWeight, runs=ONE_UNIT_EACH)
    ),
    "cooper": Contender("Cooper nuPI, defaults", partial(_untuned, CooperNuPI)),
    "pd": Contender("PD-loss-balancing, defaults", partial(_untuned, PDLossBalancing)),
    "mdmm": Contender("mdmm, defaults", partial(_untuned, MDMM)),
    "ialm": Contender("humancompatible-train iALM, defaults", partial(_untuned, HumanCompatible)),
    "cooper_tuned": Contender(
        "Cooper nuPI, tuned per task", partial(_tuned, CooperNuPI, _cooper_fixed_grid)
    ),
    "pd_tuned": Contender(
        "PD-loss-balancing, tuned per task", partial(_tuned, PDLossBalancing, _pd_grid)
    ),
    "ialm_tuned": Contender(
        "humancompatible-train iALM, tuned per task", partial(_tuned, _unlimited_ialm, _ialm_grid)
    ),
    "cooper_informed": Contender(
        "Cooper nuPI, tuned per task, knowing the swept weight",
        partial(_tuned, CooperNuPI, _cooper_scaled_grid),
    ),
    "constant": Contender("Constant weights, by sweep", _constant),
}
