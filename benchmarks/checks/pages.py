"""Writing tables into `results.md`."""

from pathlib import Path

from benchmarks.pages import write_block

RESULTS = Path(__file__).with_name("results.md")


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def write(name, *paragraphs):
    """Replace what stands between the page's two markers for `name`."""
    text = "\n\n".join(paragraphs)
    write_block(RESULTS, name, text)
    print(text)
