"""Differences between neighbouring pixels."""

from collections.abc import Iterator

from torch import Tensor

from setpoint.losses._selection import Selection

Index = tuple[object, ...]
_ALL, _BUT_LAST, _BUT_FIRST = slice(None), slice(None, -1), slice(1, None)
NEIGHBOURS = (
    (-1, (..., _BUT_LAST), (..., _BUT_FIRST)),
    (-2, (..., _BUT_LAST, _ALL), (..., _BUT_FIRST, _ALL)),
)


def pairs(selection: Selection) -> Iterator[tuple[int, Selection]]:
    """Each image axis, with the pairs along it that have two valid pixels."""
    valid = selection.valid
    for dim, first, second in NEIGHBOURS:
        yield dim, selection.at(first, None if valid is None else valid[first] * valid[second])


def steps(values: Tensor, dim: int, pair: Selection) -> Tensor:
    sizes = values.diff(dim=dim).abs()
    return sizes if pair.valid is None else sizes * pair.valid
