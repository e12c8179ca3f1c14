"""Small real training problems with a stated target. Needs scikit-learn and scikit-image.

The control law is developed on `DEVELOPMENT`. `BLIND` only judges a finished law: whoever works on
the law does not read those tasks, and one that has been studied becomes a development task.
"""

from .blind import BLIND
from .budgets import BUDGETS
from .coding import CODING
from .coupled import COUPLED
from .decisions import DECISIONS
from .deployment import DEPLOYMENT
from .dynamics import DYNAMICS
from .fine_tuning import FINE_TUNING
from .full_batch import FULL_BATCH
from .noisy import NOISY
from .regularisers import REGULARISERS
from .reinforcement import REINFORCEMENT
from .representations import REPRESENTATIONS
from .smooth import SMOOTH

DEVELOPMENT = SMOOTH + NOISY + FINE_TUNING + DYNAMICS + COUPLED + CODING + REINFORCEMENT
DEVELOPMENT += REPRESENTATIONS + DEPLOYMENT + DECISIONS + REGULARISERS + BUDGETS + FULL_BATCH
TASKS = DEVELOPMENT + BLIND

__all__ = ["BLIND", "DEVELOPMENT", "TASKS"]
