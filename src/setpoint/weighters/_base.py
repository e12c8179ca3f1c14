"""The mix of two losses that every weighter shares, and the weighter that never moves."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor

from setpoint._validate import as_finite
from setpoint.weighters._checkpoint import FORMAT_VERSION, check_state

Loss = TypeVar("Loss", Tensor, float)


class LossWeighter(ABC):
    """A weighter chooses `alpha` in `alpha * loss1 + (1 - alpha) * loss2`."""

    @abstractmethod
    def get_balance_param(self, *args: Any, **kwargs: Any) -> tuple[float, dict[str, float]]:
        """Return `alpha` for this step, and diagnostics for a logger."""

    def get_combined_loss(self, loss1: Loss, loss2: Loss, alpha: float) -> Loss:
        """Return `alpha * loss1 + (1 - alpha) * loss2`."""
        return alpha * loss1 + (1 - alpha) * loss2


class FixedLossWeighter(LossWeighter):
    """Keeps `alpha` at `initial_balance`: a baseline that takes a steered weighter's calls."""

    def __init__(self, initial_balance: float = 0.5) -> None:
        self.initial_balance = as_finite(initial_balance, "initial_balance")

    def get_balance_param(
        self, measured_output: Tensor | float | None = None, **kwargs: Any
    ) -> tuple[float, dict[str, float]]:
        """Return `alpha` and an empty dictionary, whatever the arguments."""
        return self.initial_balance, {}

    def state_dict(self) -> dict[str, Any]:
        """Return `alpha`, in a form that a default `torch.load` accepts."""
        return {"version": FORMAT_VERSION, "alpha": float(self.initial_balance)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        check_state(state, like=self.state_dict())
        self.initial_balance = as_finite(state["alpha"], "state['alpha']")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.initial_balance:g})"
