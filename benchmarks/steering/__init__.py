"""Does a method land on a stated target within one training run?

    score = train(task, Setpoint, seed=0, unit=1000.0)
    judge(task, score, seed=0).landed

`python -m benchmarks.steering --help` lists the commands.
"""

from .crossing import trial
from .events import EVENTS
from .judge import TOLERANCE, Verdict, judge
from .methods import Fixed, Setpoint
from .task import Goal, Method, Proxy, Run, Score, Task, measurement, train
from .tasks import BLIND, DEVELOPMENT, TASKS

__all__ = [
    "BLIND",
    "DEVELOPMENT",
    "EVENTS",
    "TASKS",
    "TOLERANCE",
    "Fixed",
    "Goal",
    "Method",
    "Proxy",
    "Run",
    "Score",
    "Setpoint",
    "Task",
    "Verdict",
    "judge",
    "measurement",
    "train",
    "trial",
]
