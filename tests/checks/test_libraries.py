"""On kornia and MONAI, `check` reports only errors that show without it."""

import pytest

from benchmarks.checks.libraries import LIBRARIES, MONAI_IMPORTS, REPRODUCTIONS

# Its 33-tap dense windows take most of the survey's time, and it adds no kind of input.
SLOW = "MS_SSIMLoss"


@pytest.mark.skipif(not MONAI_IMPORTS, reason="MONAI needs TorchScript, which this torch lacks")
def test_both_libraries_are_surveyed():
    assert LIBRARIES["kornia"] and LIBRARIES["monai"]


@pytest.mark.parametrize(
    ("library", "example"),
    [
        pytest.param(library, example, id=f"{library}.{example.name}")
        for library, examples in LIBRARIES.items()
        for example in examples
        if example.name != SLOW
    ],
)
def test_every_error_is_real(library, example):
    report = example.check()
    for error in report.errors:
        assert (library, example.name, error.code) in REPRODUCTIONS, report
        assert REPRODUCTIONS[library, example.name, error.code]()
    assert not [item for item in report.skipped if "itself failed" in item.reason], report
