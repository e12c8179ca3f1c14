"""Each page's Python blocks run in order, in one namespace and an empty folder."""

import re
import runpy
from pathlib import Path

import pytest

import setpoint
from scripts import reference

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_reference_is_current(page):
    text = (ROOT / "docs" / "api" / f"{page}.md").read_text("utf-8")
    is_current = f"start -->\n\n{reference.render(page)}\n\n<!--" in text
    assert is_current, "Run `make reference`."


def test_the_reference_has_every_public_name():
    listed = {name.split(".")[-1] for page in reference.PAGES for name in reference.names(page)}
    assert set(setpoint.__all__) - listed == {"depth", "losses"}


def test_every_page_reads_whole_in_a_clone():
    includes = re.compile(r"^(--8<--|:::)", re.MULTILINE)
    assert not [page.name for page in PAGES if includes.search(page.read_text("utf-8"))]
