"""Steering for a coefficient that lives outside a loss."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from setpoint._validate import as_float
from setpoint.objective._layout import Layout
from setpoint.objective._means import CHANNELS, FINITE, LOSS, VALUE, Means
from setpoint.objective._module import SteeredModule
from setpoint.objective._per_element import as_array, has_elements
from setpoint.objective._steering import Steering
from setpoint.objective._term import as_shaped
from setpoint.objective.measure._all_reduce import Ranks
from setpoint.objective.report._metrics import latest_metrics
from setpoint.objective.rules._goals import Goal
from setpoint.objective.rules._rule import Array
from setpoint.objective.targets._target import RelativeTarget, TargetLike

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Controller(SteeredModule):
    """Steers a coefficient in a reward, a critic's target or another library's trainer.

    A larger coefficient must lower the value under `AtMost` and `Hold`, and raise it under
    `AtLeast`. Each `update` is one step, for the goal's `start` and `over` and for a moving target.
    It is a module, so a model that holds it saves it.

    Args:
        goal: A `Hold`, `AtMost` or `AtLeast` with an `initial_weight`, which gives the scale. The
            coefficient goes at most 10,000 times higher.
        name: What the report, the metrics and a checkpoint call the value.
        process_group: The ranks whose values are averaged, so that all hold one coefficient. By
            default all of them, if `torch.distributed` is initialised.

    Example:
        ```python
        controller = sp.Controller(sp.AtMost(0.05, initial_weight=0.1), name="kl")
        reward = score - controller.weight * kl
        controller.update(kl.mean())
        ```
    """

    _is_controller = True

    def __init__(
        self, goal: Goal, *, name: str = "controller", process_group: "ProcessGroup | None" = None
    ) -> None:
        super().__init__()
        if not isinstance(goal, Goal):
            raise TypeError(
                f"goal must be a Hold, AtMost or AtLeast, got {goal!r}. "
                "Pass, for example, AtMost(0.05, initial_weight=0.1)."
            )
        if not np.all(goal.initial_weight):
            raise ValueError(
                f"goal must have an initial_weight other than 0, got {goal!r} without one. With no "
                "gradient to go by, a Controller starts from it: pass the coefficient that you "
                f"would otherwise use, as in {type(goal).__name__}(..., initial_weight=0.1)."
            )
        if not isinstance(name, str) or not name:
            raise TypeError(f"name must be a non-empty string, got {name!r}. Pass, say, 'kl'.")
        _refuse_relative(goal.target)
        self.process_group = process_group
        self._build(Steering(Layout({name: goal}, True), {}).begin(), torch.device("cpu"))

    def update(self, value: float | Tensor | None) -> float | Tensor:
        """Take in one measurement, and return the next coefficient. Call it on every rank.

        Args:
            value: A number, or a tensor of a vector goal's shape. None is no measurement. NaN or
                infinity leaves the coefficient alone too, but the report calls it diverged.
        """
        values, plan = self._as_array(value), self._steering.plan()  # either may raise
        self._steering.advance(plan, self._pooled(values))
        if isinstance(value, Tensor):
            self._last_device = value.device
        self._warn()
        return self.weight

    @property
    def weight(self) -> float | Tensor:
        """The coefficient: a size for a bound, and signed for `Hold`.

        A vector goal's is a float32 tensor, on the device of the last value.
        """
        weights = self._steering.shown(self._steering.weights)
        (shape,) = self._steering.layout.shapes
        if not shape:
            return weights.item()
        return torch.from_numpy(weights.astype(np.float32)).view(shape).to(self._last_device)

    def set_target(self, target: TargetLike) -> None:
        """Change the target, as `Objective.set_target` does."""
        _refuse_relative(target)
        self._steering.set_target(0, target)

    def metrics(self, *, averaged: bool = False) -> dict[str, float]:
        """The latest value, its target and the coefficient, as from `Objective.metrics`."""
        metrics = latest_metrics(self._steering, Means.empty(self._steering.layout), averaged)
        metrics.pop(f"{self._steering.layout.names[0]}/loss", None)
        return metrics

    def extra_repr(self) -> str:
        return repr(self._steering.layout.rules[0])

    def _as_array(self, value: Any) -> Array | None:
        if value is None:
            return None
        if not isinstance(value, Tensor):
            numbers = as_array(value, "value") if has_elements(value) else as_float(value, "value")
            value = torch.from_numpy(np.asarray(numbers))
        (shape,) = self._steering.layout.shapes
        return as_shaped(value.detach(), "value", shape).cpu().double().numpy().ravel()

    def _pooled(self, values: Array | None) -> Means:
        """The mean of the ranks' finite values, and the share of their values that are finite."""
        columns = self._steering.layout.columns
        sums = np.zeros((3, columns))
        if values is not None:
            is_finite = np.isfinite(values)
            sums[0], sums[1], sums[2] = np.where(is_finite, values, 0.0), is_finite, 1
        if dist.is_available() and dist.is_initialized():
            sums = self._ranks.add_up(torch.from_numpy(sums), self.process_group).numpy()
        channels = np.full((CHANNELS, columns), np.nan)
        with np.errstate(invalid="ignore"):
            channels[[LOSS, VALUE]], channels[FINITE] = sums[0] / sums[1], sums[1] / sums[2]
        return Means(channels.ravel(), columns)

    def _build(self, steering: Steering, device: torch.device) -> None:
        self._steering, self._last_device, self._ranks = steering, device, Ranks()

    def _device(self) -> torch.device:
        return self._last_device

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(vars(state["_objective"]) if "_objective" in state else state)


class _Standalone:
    """In a pickle from version 0.3, this holds a controller's state."""


def _refuse_relative(target: object) -> None:
    if isinstance(target, RelativeTarget):
        raise TypeError(
            f"A Controller's target cannot refer to another term, got {target!r}. "
            "Pass the ratio of the two to update(), and give that a plain target."
        )
