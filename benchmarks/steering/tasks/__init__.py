"""Small real training problems with a stated target. Needs scikit-learn and scikit-image.

The control law is developed on `ORIGINAL` and `DEVELOPMENT`. `HELD_OUT` only judges a finished
law: after tuning on those tasks, write new ones.
"""

from ..task import Task
from .original import ORIGINAL

DEVELOPMENT: list[Task] = []
HELD_OUT: list[Task] = []
TASKS = ORIGINAL + DEVELOPMENT + HELD_OUT

__all__ = ["DEVELOPMENT", "HELD_OUT", "ORIGINAL", "TASKS"]
