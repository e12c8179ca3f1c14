"""Faulty and sound losses. A model wrote and labelled them, from kinds of fault that people report.

Importing a module registers its losses.
"""

from benchmarks.checks.corpus import (  # noqa: F401
    gradients,
    meaning,
    numerics,
    pitfalls,
    plain,
    research_faulty,
    research_sound,
    structure,
    unusual,
)
from benchmarks.checks.corpus._example import EXAMPLES

FAULTY = [example for example in EXAMPLES if example.code]
SOUND = [example for example in EXAMPLES if not example.code]

__all__ = ["FAULTY", "SOUND"]
