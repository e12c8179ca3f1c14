"""The base of the law's stages."""

from dataclasses import dataclass, fields
from typing import TypeVar

import numpy as np

from setpoint.objective.law._signals import Array

AnyStage = TypeVar("AnyStage", bound="Stage")


@dataclass(slots=True)
class Stage:
    """Named state, with an element for each goal. A field is replaced, never written into."""

    @classmethod
    def filled(cls: type[AnyStage], goals: int, **first: float) -> AnyStage:
        """A stage whose fields hold the numbers in `first`, and the others 0."""
        return cls(*(np.full(goals, first.get(field.name, 0.0)) for field in fields(cls)))

    def state(self) -> dict[str, Array]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
