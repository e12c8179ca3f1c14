"""Write `results.md`: `python -m benchmarks.checks`."""

from benchmarks.checks import survey, timing

if __name__ == "__main__":
    survey.main()
    timing.main()
