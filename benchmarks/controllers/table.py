"""The comparison as Markdown, with a sentence for each way in which setpoint falls short."""

from statistics import mean

from torch import Tensor

from .cases import Case, Log
from .results import Runs

HEADER = "| Example | Seeds | setpoint | Hand-written | Constant |\n|---|---|---|---|---|\n"
DEAD = "dead features"


def table(cases: list[Case], runs: Runs) -> str:
    """Each cell has the worst seed's miss and the mean main objective, over a run's last tenth."""
    rows, remarks = [], []
    for case in cases:
        example = case.example()
        seeds = [seed for name, arm, seed in runs if (name, arm) == (case.name, "setpoint")]
        logs = [[runs[case.name, arm, seed] for seed in seeds] for arm in example.ARMS]
        misses = [_worst_miss(case, example.TARGET, arm) for arm in logs]
        mains = [mean(_end(log[case.main]) for log in arm) for arm in logs]
        cells = (f"{miss:+.1%}, {main:.4g}" for miss, main in zip(misses, mains, strict=True))
        rows.append(f"| `{case.name}` ({case.main}) | {len(seeds)} | {' | '.join(cells)} |\n")

        findings = []
        if not abs(misses[0]) <= case.tolerance:
            findings.append(f"misses the target by over {case.tolerance:.0%}")
        loss = (mains[0] / mains[1] - 1) * (-1 if case.is_maximised else 1)
        if not loss <= 0:
            findings.append(f"trails the hand-written controller by {loss:.1%}")
        if DEAD in logs[0][0]:
            dead = max(_end(log[DEAD]) for log in logs[0])
            findings.append(f"loses {dead:.1%} of the features")
        if findings:
            remarks.append(f"In `{case.name}`, setpoint {' and '.join(findings)}.")
    return f"{HEADER}{''.join(rows)}\n{' '.join(remarks)}"


def _worst_miss(case: Case, target: float, logs: list[Log]) -> float:
    return max((_end(log[case.steered]) / target - 1 for log in logs), key=abs)


def _end(curve: Tensor) -> float:
    """The mean of the last tenth. Of a vector, that of its largest element."""
    return curve[-len(curve) // 10 :].mean(0).max().item()
