"""Write `results.md` and the corpus's figures in the manual: `python -m benchmarks.checks`."""

from benchmarks.checks import accuracy, survey, timing

if __name__ == "__main__":
    accuracy.main()
    survey.main()
    timing.main()
