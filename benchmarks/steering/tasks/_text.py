"""English text that comes with Python. It varies with the version; the sweeps are from 3.11."""

from __future__ import annotations

import codecs
import contextlib
import io
import re
from functools import cache
from pydoc_data.topics import topics

import torch
from torch import Tensor

ALPHABET = " abcdefghijklmnopqrstuvwxyz"


@cache
def manual() -> Tensor:
    """The start of Python's help pages, as indices into the alphabet."""
    return _letters(" ".join(topics[name] for name in sorted(topics))[:40_000])


@cache
def zen() -> Tensor:
    """The Zen of Python (Tim Peters), as indices into the alphabet."""
    with contextlib.redirect_stdout(io.StringIO()):
        import this
    return _letters(codecs.decode(this.s, "rot13"))


def _letters(text: str) -> Tensor:
    return torch.tensor([ALPHABET.index(c) for c in re.sub("[^a-z]+", " ", text.lower())])
