"""Write a benchmark's results into their place in the manual."""

from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def write_block(page: Path | str, name: str, text: str) -> None:
    """Replace what stands between `<!-- name: start -->` and `<!-- name: end -->` in a page.

    A relative `page` is taken from `docs/`.
    """
    path = DOCS / page
    start, end = f"<!-- {name}: start -->", f"<!-- {name}: end -->"
    before, _, rest = path.read_text("utf-8").partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{path} has no block {name!r}. Add the lines {start} and {end}.")
    path.write_text(f"{before}{start}\n\n{text.strip()}\n\n{end}{after}", "utf-8")
