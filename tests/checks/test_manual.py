"""The output printed in the checker's pages is what their examples print."""

import contextlib
import io
import re
from pathlib import Path

import pytest

from setpoint.checks._report import CODES

DOCS = Path(__file__).parents[2] / "docs"
GUIDE, FINDINGS = DOCS / "checker.md", DOCS / "api" / "findings.md"
EXAMPLE = re.compile(
    r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL
)


def outputs(page, folder):
    """For each example, the output on the page and the real one."""
    namespace = {"__name__": "losses"}
    for number, (code, shown) in enumerate(EXAMPLE.findall(page.read_text("utf-8"))):
        file = folder / f"{number}.py"
        file.write_text(code, "utf-8")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, str(file), "exec"), namespace)
        yield shown, printed.getvalue().replace(str(file), "losses.py")


def without_measurements(text):
    return re.sub(r"\d+\.\d+", "#", text).split()


@pytest.mark.parametrize(
    "page", [GUIDE, DOCS / "recipes" / "rewriting.md"], ids=lambda page: page.name
)
def test_outputs_are_current(page, tmp_path):
    for shown, printed in outputs(page, tmp_path):
        assert without_measurements(shown) == without_measurements(printed)


def test_every_code_has_an_example():
    page = FINDINGS.read_text("utf-8")
    assert all(f"## `{code}`" in page and f'("{code}", ' in page for code in CODES)
