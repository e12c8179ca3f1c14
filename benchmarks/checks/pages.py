"""Writing results into the page of evidence."""

from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "checker-evidence.md"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def write(name, *paragraphs):
    """Replace what stands between the page's two markers for `name`."""
    text, start, end = "\n\n".join(paragraphs), f"<!-- {name}: start -->", f"<!-- {name}: end -->"
    before, rest = PAGE.read_text("utf-8").split(start)
    PAGE.write_text(f"{before}{start}\n{text}\n{end}{rest.split(end)[1]}", "utf-8")
    print(text)
