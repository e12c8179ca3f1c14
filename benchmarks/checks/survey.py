"""`check` on the losses of kornia and MONAI."""

from collections import Counter
from importlib.metadata import version

from benchmarks.checks.libraries import LIBRARIES, REPRODUCTIONS
from benchmarks.checks.pages import table, write


def main():
    totals, errors = [], []
    for library, examples in LIBRARIES.items():
        release = f"{library} {version(library)}"
        reports = {example.name: example.check() for example in examples}
        warned = Counter(code for r in reports.values() for code in {f.code for f in r.warnings})
        summary = ", ".join(f"`{code}` {count}" for code, count in sorted(warned.items()))
        each = f"{sum(len(r.warnings) for r in reports.values()) / len(reports):.2f}"
        failed = sum(not r.ok for r in reports.values())
        totals.append([release, len(reports), failed, each, summary])
        for name, report in reports.items():
            for error in report.errors:
                reproduce = REPRODUCTIONS[library, name, error.code]
                shown_by = error.input.partition(";")[0]
                outcome = reproduce.__doc__ if reproduce() else "Not reproduced"
                errors.append([release, f"`{name}`", f"`{error.code}` at {shown_by}", outcome])
    write(
        "survey",
        table(
            [
                "Library",
                "Losses",
                "With an error",
                "Warnings per loss",
                "Losses with a warning, by code",
            ],
            totals,
        ),
        table(["Library", "Loss", "Error", "Without the checker"], errors),
    )


if __name__ == "__main__":
    main()
