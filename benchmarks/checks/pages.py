"""Writing results into the page of evidence."""

from benchmarks.pages import write_block


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def write(name, *paragraphs):
    """Replace what stands between the page's two markers for `name`."""
    text = "\n\n".join(paragraphs)
    write_block("checker-evidence.md", name, text)
    print(text)
