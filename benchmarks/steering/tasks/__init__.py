"""Small real training problems with a stated target. Needs scikit-learn and scikit-image.

The control law is developed on `ORIGINAL` and `DEVELOPMENT`. `HELD_OUT` only judges a finished
law: after tuning on those tasks, write new ones.
"""

from .coupled import COUPLED
from .dynamics import DYNAMICS
from .fine_tuning import FINE_TUNING
from .held_out import HELD_OUT
from .noisy import NOISY
from .original import ORIGINAL

DEVELOPMENT = NOISY + FINE_TUNING + DYNAMICS + COUPLED
TASKS = ORIGINAL + DEVELOPMENT + HELD_OUT

__all__ = ["DEVELOPMENT", "HELD_OUT", "ORIGINAL", "TASKS"]
