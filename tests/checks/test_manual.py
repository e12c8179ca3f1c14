"""The output printed in docs/checker.md is what its examples print."""

import contextlib
import io
import re
from pathlib import Path

from setpoint.checks._report import CODES

PAGE = Path(__file__).parents[2] / "docs" / "checker.md"
EXAMPLE = re.compile(
    r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.MULTILINE | re.DOTALL
)


def outputs(folder):
    """For each example, the output on the page and the real one."""
    namespace = {"__name__": "losses"}
    for number, (code, shown) in enumerate(EXAMPLE.findall(PAGE.read_text("utf-8"))):
        file = folder / f"{number}.py"
        file.write_text(code, "utf-8")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(code, str(file), "exec"), namespace)
        yield shown, printed.getvalue().replace(str(file), "losses.py")


def without_measurements(text):
    return re.sub(r"\d+\.\d+", "#", text).split()


def test_outputs_are_current(tmp_path):
    for shown, printed in outputs(tmp_path):
        assert without_measurements(shown) == without_measurements(printed)


def test_every_code_has_an_example():
    page = PAGE.read_text("utf-8")
    assert all(f"### `{code}`" in page and f" [{code}] " in page for code in CODES)
