"""Writing results into the page of evidence, and the long tables into `results.md`."""

from pathlib import Path

from benchmarks.pages import write_block

RESULTS, EVIDENCE = Path(__file__).with_name("results.md"), "checker-evidence.md"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def write(name, *paragraphs, page=RESULTS):
    """Replace what stands between the page's two markers for `name`."""
    text = "\n\n".join(paragraphs)
    write_block(page, name, text)
    print(text)
