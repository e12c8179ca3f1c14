"""Which goals are owed a measurement of their gradients."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from setpoint.objective.rules._rule import Array

ASKED, DETACHED = 1, 2


class Requests:
    """A request stands until the first call that has the goal, so that a rare term is not missed.

    Attributes:
        standing: By slot, `ASKED`, or `DETACHED` for a goal that was found to have no graph. That
            one is measured again as soon as it has one, as when a backbone is unfrozen.
    """

    def __init__(self) -> None:
        self.standing: dict[int, int] = {}

    def ask(self, slots: np.ndarray) -> None:
        self.standing |= dict.fromkeys(slots.tolist(), ASKED)

    def take(self, losses: Sequence[Tensor | None], counted: Sequence[bool]) -> dict[int, Tensor]:
        """The losses to measure in this call, by slot."""
        due = {
            slot: loss
            for slot, request in self.standing.items()
            if (loss := losses[slot]) is not None
            and counted[slot]
            and (request == ASKED or loss.requires_grad)
        }
        for slot, loss in due.items():
            if loss.requires_grad:
                del self.standing[slot]
            else:
                self.standing[slot] = DETACHED
        return due

    def to_array(self, size: int) -> Array:
        return np.array([self.standing.get(slot, 0) for slot in range(size)], float)

    def restore(self, array: Array) -> None:
        self.standing = {slot: int(request) for slot, request in enumerate(array) if request}
