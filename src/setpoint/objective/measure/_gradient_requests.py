"""Which goals are owed a measurement of their gradients."""

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from setpoint.objective.rules._rule import Array

ASKED, DETACHED = 1, 2
# Among many elements, one is always asking. So a vector goal waits between its turns, for longer
# each time: it gets about 30 in its first 1,000 steps.
FIRST_WAIT, WAIT_GROWTH, LONGEST_WAIT = 3, 2, 80
OWED, WAIT, NEXT_TURN = range(3)


class Requests:
    """A request stands until the first call that has the goal, so that a rare term is not missed.

    Attributes:
        standing: By slot, `ASKED`, or `DETACHED` for a goal that was found to have no graph. That
            one is measured again as soon as it has one, as when a backbone is unfrozen.
    """

    def __init__(self, vector_slots: Iterable[int]) -> None:
        self.standing: dict[int, int] = {}
        self._turns = {slot: [0, FIRST_WAIT, 0] for slot in vector_slots}

    def ask(self, slots: Iterable[int], step: int) -> None:
        """Ask for `slots` from `step` on. Call it at every step."""
        for slot in slots:
            if slot in self._turns:
                self._turns[slot][OWED] = 1
            else:
                self.standing[slot] = ASKED
        for slot, (owed, wait, next_turn) in self._turns.items():
            if owed and step >= next_turn:
                self.standing[slot] = ASKED
                self._turns[slot] = [0, min(wait + WAIT_GROWTH, LONGEST_WAIT), step + wait]

    def hurry(self, slot: int) -> None:
        """Give a vector goal quick turns again."""
        if slot in self._turns:
            self._turns[slot][WAIT:] = FIRST_WAIT, 0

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

    def state(self, slot: int) -> dict[str, Array]:
        state = {"gradient_request": np.array(self.standing.get(slot, 0), float)}
        if slot in self._turns:
            state["gradient_turns"] = np.array(self._turns[slot], float)
        return state

    def restore(self, slot: int, state: dict[str, Array]) -> None:
        self.standing.pop(slot, None)
        if request := int(state["gradient_request"]):
            self.standing[slot] = request
        if slot in self._turns:
            self._turns[slot] = state["gradient_turns"].astype(int).tolist()
