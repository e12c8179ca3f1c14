import pytest

from benchmarks.pages import write_block

START, END = "<!-- speed: start -->", "<!-- speed: end -->"


def test_a_table_replaces_only_what_is_between_its_markers(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"Before.\n\n{START}\nold\n{END}\n\nAfter.\n")
    write_block(page, "speed", "older")
    write_block(page, "speed", "new\n")
    assert page.read_text() == f"Before.\n\n{START}\n\nnew\n\n{END}\n\nAfter.\n"


@pytest.mark.parametrize("text", ["Nothing.", START, END + START])
def test_a_page_without_the_block_is_left_alone(text, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(text)
    with pytest.raises(ValueError, match="no block 'speed'"):
        write_block(page, "speed", "new")
    assert page.read_text() == text
