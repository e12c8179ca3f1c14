"""Train every method on every problem, and write the tables: python -m benchmarks.balancing"""

import json
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import torch

from benchmarks.pages import write_block
from benchmarks.steering.tables import markdown

from .methods import EQUAL, METHODS, train
from .problems import PROBLEMS, Problem

RESULTS = Path(__file__).parent / "results"
SEEDS, SWEEP_SEED = (0, 1, 2), 3
UNITS = {"as given": 1.0, "× 1000": 1000.0}
GRID = (0.001, 0.01, 0.1, 1.0, 10.0, 100.0)
SWEEP = f"Tuned sweep ({len(GRID) ** 2} runs)"


def sweep(problem: Problem) -> dict[str, float]:
    """The fixed weights on the grid that do best on the validation data, with a seed of its own."""
    candidates = [
        dict(zip(problem.terms, (1.0, *others), strict=True))
        for others in product(GRID, repeat=len(problem.terms) - 1)
    ]
    return min(
        candidates,
        key=lambda weights: geometric_mean(train(problem, weights, SWEEP_SEED)["validation"]),
    )


def compare(problem: Problem) -> dict:
    """The swept weights, and the test errors by method, units and seed."""

    def test_errors(rules: dict, unit: float) -> list[list[float]]:
        return [train(problem, rules, seed, unit)["test"] for seed in SEEDS]

    errors = {
        method: {label: test_errors(rules(problem.terms), unit) for label, unit in UNITS.items()}
        for method, rules in METHODS.items()
    }
    best, last = sweep(problem), problem.terms[-1]
    errors[SWEEP] = {
        label: test_errors(best | {last: best[last] / unit}, unit) for label, unit in UNITS.items()
    }
    return {"swept": best, "errors": errors}


def error_ratios(result: dict, method: str, units: str) -> list[float]:
    """For each seed, the errors as a multiple of those of equal weights in the given units."""
    errors = result["errors"]
    return [
        geometric_mean(own) / geometric_mean(equal)
        for own, equal in zip(errors[method][units], errors[EQUAL]["as given"], strict=True)
    ]


def headline(results: dict) -> str:
    """The manual's table: the rules at their defaults, with the second units in brackets."""

    def cell(result: dict, method: str) -> str:
        given, scaled = (geometric_mean(error_ratios(result, method, units)) for units in UNITS)
        return f"{given:.2g} ({scaled:.2g})"

    methods = [method for method in (*METHODS, SWEEP) if "=" not in method]
    rows = [[method, *(cell(result, method) for result in results.values())] for method in methods]
    return markdown(["Rule", *results], rows)


def summary(results: dict) -> str:
    """Every method in each of the units, with the range over the seeds."""

    def cell(problem: str, method: str, units: str) -> str:
        ratios = error_ratios(results[problem], method, units)
        return f"{geometric_mean(ratios):.3g} ({min(ratios):.3g} to {max(ratios):.3g})"

    return "\n".join(
        markdown(
            [f"Units {units}", *results],
            [
                [method, *(cell(name, method, units) for name in results)]
                for method in (*METHODS, SWEEP)
            ],
        )
        for units in UNITS
    )


def details(results: dict) -> str:
    sections = []
    for problem in PROBLEMS:
        result = results[problem.name]
        header = [f"{error}, {units}" for units in UNITS for error in problem.errors]
        rows = [
            [method]
            + [f"{geometric_mean(x):.3g}" for runs in own.values() for x in zip(*runs, strict=True)]
            for method, own in result["errors"].items()
        ]
        swept = ", ".join(f"`{name}` {weight:g}" for name, weight in result["swept"].items())
        table = markdown(["Method", *header], rows)
        sections.append(f"### {problem.name}\n\nThe sweep chose {swept}.\n\n{table}")
    return "\n".join(sections)


def main() -> None:
    torch.set_num_threads(1)
    results = {problem.name: compare(problem) for problem in PROBLEMS}
    (RESULTS / "errors.json").write_text(json.dumps(results) + "\n")
    (RESULTS / "summary.md").write_text(summary(results), "utf-8")
    (RESULTS / "problems.md").write_text(details(results), "utf-8")
    write_block("balancing.md", "balancing", headline(results))
    print(summary(results))


if __name__ == "__main__":
    main()
