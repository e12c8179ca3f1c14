"""What the printable tables share."""

import html
from collections.abc import Iterator, Mapping
from typing import TypeVar

Row = TypeVar("Row")


class Table(Mapping[str, Row]):
    """Maps each term's name to its row. A notebook shows it as it prints."""

    _rows: dict[str, Row]

    def __getitem__(self, name: str) -> Row:
        if name not in self._rows:
            raise KeyError(f"There is no term {name!r}. Use one of {list(self._rows)}.")
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def printable(name: str) -> str:
    """`name`, with line breaks and terminal codes spelled out."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in name)
