"""Which goals are owed a measurement of their gradients, and what came of the last ones."""

from collections.abc import Iterable, Sequence

from torch import Tensor

ASKED, DETACHED = 1, 2


class Requests:
    """A request stands until the first call that has the goal, so that a rare term is not missed.

    Attributes:
        standing: By slot, `ASKED`, or `DETACHED` for a goal that was found to have no graph. That
            one is measured again as soon as it has one, as when a backbone is unfrozen. This is
            all that a checkpoint needs.
        remarks: By slot, what went wrong with the term's last measurement.
        warnings: The remarks that the user has yet to be warned of.
    """

    def __init__(self) -> None:
        self.standing: dict[int, int] = {}
        self.remarks: dict[int, str] = {}
        self.warnings: list[str] = []
        self._warned: set[str] = set()

    def ask(self, slots: Iterable[int]) -> None:
        self.standing |= dict.fromkeys(slots, ASKED)

    def take(self, losses: Sequence[Tensor | None]) -> dict[int, Tensor]:
        """The losses to measure in this call, by slot. They need not be switched on."""
        due = {}
        for slot, request in list(self.standing.items()):
            if (loss := losses[slot]) is not None and (request == ASKED or loss.requires_grad):
                due[slot] = loss
                self.standing[slot] = DETACHED
                if loss.requires_grad:
                    del self.standing[slot]
        return due

    def remark(self, slot: int, name: str, remark: str, warns: bool = True) -> None:
        """Keep `remark` for the report. Each kind, told by its start, is warned of only once."""
        self.remarks[slot] = remark
        if remark and warns and (kind := remark.partition(" (")[0]) not in self._warned:
            self._warned.add(kind)
            self.warnings.append(f"{remark} The term is {name!r}.")
