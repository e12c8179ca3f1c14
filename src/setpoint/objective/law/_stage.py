"""The base of the law's stages."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from setpoint.objective.law._signals import Array


@dataclass(slots=True)
class Stage:
    """Named state, with an element for each goal. A field is replaced, never written in place."""

    @classmethod
    def zeros(cls, goals: int) -> Any:
        return cls(*(np.zeros(goals) for _ in fields(cls)))

    def state(self) -> dict[str, Array]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
