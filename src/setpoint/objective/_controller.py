"""Steering for a coefficient that lives outside a loss."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from setpoint._validate import as_float
from setpoint.objective._means import Means
from setpoint.objective._module import SteeredModule
from setpoint.objective._per_element import as_array, has_elements
from setpoint.objective._term import as_shaped
from setpoint.objective.measure._accumulator import Group
from setpoint.objective.measure._batch import Batch
from setpoint.objective.report._metrics import latest_metrics
from setpoint.objective.rules._goals import Goal
from setpoint.objective.targets._target import RelativeTarget, TargetLike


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
        self, goal: Goal, *, name: str = "controller", process_group: Group = None
    ) -> None:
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
        super().__init__({name: goal}, process_group=process_group)

    def update(self, value: float | Tensor | None) -> float | Tensor:
        """Take in one measurement, and return the next coefficient. Call it on every rank.

        Args:
            value: A number, or a tensor of a vector goal's shape. None is no measurement. NaN or
                infinity leaves the coefficient alone too, but the report calls it diverged.
        """
        self._steering.step(lambda: self._pooled(value))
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
        return torch.from_numpy(weights.astype(np.float32)).view(shape).to(self._accumulator.device)

    def set_target(self, target: TargetLike) -> None:
        """Change the target, as `Objective.set_target` does."""
        _refuse_relative(target)
        self._steering.set_target(0, target)

    def metrics(self, *, averaged: bool = False) -> dict[str, float]:
        """The latest value, its target and the coefficient, as from `Objective.metrics`."""
        metrics = latest_metrics(self._steering, self._accumulator.means(), averaged)
        metrics.pop(f"{self._steering.layout.names[0]}/loss", None)
        return metrics

    def extra_repr(self) -> str:
        return repr(self._steering.layout.rules[0])

    def _pooled(self, value: Any) -> Means:
        layout, accumulator = self._steering.layout, self._accumulator
        if isinstance(value, Tensor):
            value = as_shaped(value.detach(), "value", layout.shapes[0])
            with torch.inference_mode(False):
                accumulator.move(value.device)
        elif value is not None:
            numbers = as_array(value, "value") if has_elements(value) else as_float(value, "value")
            value = as_shaped(torch.from_numpy(np.asarray(numbers)), "value", layout.shapes[0])
        batch = Batch({layout.names[0]: value}, layout, [True], accumulator.device)
        accumulator.record_terms(batch)
        return accumulator.send(self.process_group)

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
