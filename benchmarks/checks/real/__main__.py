"""Run the checker on real bugs and their fixes: `python -m benchmarks.checks.real`."""

import argparse
import re
import warnings
from dataclasses import dataclass

import torch

from benchmarks.checks.pages import table
from benchmarks.checks.real import development
from benchmarks.checks.real._bug import Bug
from benchmarks.pages import write_block
from setpoint.checks import CheckReport, check


@dataclass(frozen=True)
class Result:
    bug: Bug
    faulty: CheckReport
    fixed: CheckReport

    @property
    def severity(self):
        """That of the gravest error or warning that names the cause, or `None` for a miss.

        A finding that the fix leaves as it was is about something else, whatever its code.
        """
        left = {_without_numbers(finding) for finding in self.fixed.findings}
        for finding in self.faulty.errors + self.faulty.warnings:
            if finding.code in self.bug.codes and _without_numbers(finding) not in left:
                return finding.severity
        return None

    @property
    def false_errors(self):
        """The errors of the fixed version, but for the faults that it is known to have."""
        left = {"nonfinite": self.bug.still_nonfinite_on, "mutation": self.bug.still_mutates}
        return [finding for finding in self.fixed.errors if not left.get(finding.code)]


def _without_numbers(finding):
    text = re.sub(r"-?\d[\d.,]*(e[-+]?\d+)?", "", f"{finding.message} {finding.input}")
    return finding.code, finding.severity, text


def measure(bugs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [Result(b, b.call(check, fixed=False), b.call(check, fixed=True)) for b in bugs]


def totals(results):
    def share(verdicts):
        count = sum(verdicts)
        return f"{count} ({count / len(results):.0%})"

    def each(counts):
        return f"{sum(counts) / len(results):.2f}"

    return {
        "Bugs": len(results),
        "`check` names the cause": share(r.severity is not None for r in results),
        "... as an error": share(r.severity == "error" for r in results),
        "... as a warning": share(r.severity == "warning" for r in results),
        "Wrong formulas, which no code names": share(not r.bug.codes for r in results),
        "`ok` is false, for any reason": share(not r.faulty.ok for r in results),
        "Fixed versions where `ok` is false": share(not r.fixed.ok for r in results),
        "... with a false error": share(bool(r.false_errors) for r in results),
        "Warnings per fixed version": each(len(r.fixed.warnings) for r in results),
        "`compare` fails the bug": share(not r.bug.compare(fixed=False).ok for r in results),
        "... and the fix": share(not r.bug.compare(fixed=True).ok for r in results),
    }


def print_misses_and_noise(results):
    for result in results:
        name = result.bug.build.__name__
        if result.severity is None:
            expected = " or ".join(result.bug.codes) or "no code"
            got = ", ".join(f"{f.severity} {f.code}" for f in result.faulty.findings) or "nothing"
            print(f"missed {name}: {result.bug.cause}\n  expected {expected}; got {got}")
        for f in result.false_errors + result.fixed.warnings:
            print(f"fixed {name}: {f.severity} [{f.code}] {f.message} ({f.input})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--set-aside",
        action="store_true",
        help="also count the set-aside bugs, and write the table into the documentation",
    )
    with_set_aside = parser.parse_args().set_aside
    results = measure(development.BUGS)
    print_misses_and_noise(results)
    columns = {"Development": totals(results)}
    if with_set_aside:
        from benchmarks.checks.real import set_aside

        if not set_aside.BUGS:
            parser.error("no bug is set aside")
        columns["Set aside"] = totals(measure(set_aside.BUGS))
    rows = [[row, *(c[row] for c in columns.values())] for row in columns["Development"]]
    text = f"{table(['', *columns], rows)}\n\nMeasured with torch {torch.__version__}."
    print(f"\n{text}")
    if with_set_aside:
        write_block("checker-evidence.md", "real bugs", text)


if __name__ == "__main__":
    main()
