"""Steering for a coefficient that lives outside a loss."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from setpoint._validate import as_float
from setpoint.objective._objective import Objective
from setpoint.objective._per_element import as_array, has_elements
from setpoint.objective._term import Term, as_shaped
from setpoint.objective.measure._batch import Batch
from setpoint.objective.report._report import Report
from setpoint.objective.rules._goals import Goal
from setpoint.objective.targets._target import RelativeTarget, TargetLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch.distributed import ProcessGroup


class Controller:
    """Steers a coefficient in a reward, a critic's target or another library's trainer.

    A larger coefficient must lower the value under `AtMost` and `Hold`, and raise it under
    `AtLeast`. Each `update` is one step, for the goal's `start` and `over` and for a moving target.

    Args:
        goal: A `Hold`, `AtMost` or `AtLeast` with an `initial_weight`, which gives the scale.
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

    def __init__(
        self, goal: Goal, *, name: str = "controller", process_group: "ProcessGroup | None" = None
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
        self._name, self._goal, self._device = name, goal, torch.device("cpu")
        self._objective = _Standalone({name: goal}, process_group=process_group)

    def update(self, value: float | Tensor | None) -> float | Tensor:
        """Take in one measurement, and return the next coefficient. Call it on every rank.

        Args:
            value: A number, or a tensor of a vector goal's shape. None or NaN is no measurement.
        """
        term = None
        if value is not None:
            measured = self._as_tensor(value)
            term = Term(measured, count=~measured.isnan())
            if isinstance(value, Tensor):
                self._device = value.device
        self._objective.update({self._name: term})
        return self.weight

    @property
    def weight(self) -> float | Tensor:
        """The coefficient: a size for a bound, and signed for `Hold`.

        A vector goal's is a float32 tensor, on the device of the last value.
        """
        weight = self._objective.weights[self._name]
        weight = abs(weight) if self._goal.side else weight
        return weight.to(self._device, torch.float32) if isinstance(weight, Tensor) else weight

    def set_target(self, target: TargetLike) -> None:
        """Change the target, as `Objective.set_target` does."""
        _refuse_relative(target)
        self._objective.set_target(self._name, target)

    def metrics(self) -> dict[str, float]:
        """The latest value, its target and the coefficient, keyed as by `Objective.metrics`."""
        metrics = self._objective.metrics()
        metrics.pop(f"{self._name}/loss", None)
        return metrics

    def report(self) -> Report:
        """A printable table of the value, the target, the coefficient and the status."""
        return self._objective.report()

    def plot(self) -> "Figure":
        """A matplotlib figure of the value against its target, and the coefficient."""
        return self._objective.plot()

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the state, as tensors."""
        return self._objective.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True) -> Any:
        """Restore what `state_dict` returned, as `Objective.load_state_dict` does."""
        return self._objective.load_state_dict(state_dict, strict)

    def _as_tensor(self, value: object) -> Tensor:
        if isinstance(value, Tensor):
            shaped = as_shaped(value.detach(), "value", self._goal.shape)
            return shaped.cpu().double()
        numbers = as_array(value, "value") if has_elements(value) else as_float(value, "value")
        return as_shaped(torch.from_numpy(np.asarray(numbers)), "value", self._goal.shape)

    def __repr__(self) -> str:
        return f"Controller({self._goal!r})"


class _Standalone(Objective):
    """An objective of one goal, whose weight answers each measurement at once."""

    _is_standalone = True

    def update(self, terms: dict[str, Term | None]) -> None:
        steering, accumulator = self._steering, self._accumulator
        plan = steering.plan()  # first, since a target may raise
        accumulator.record_terms(
            Batch(terms, steering.layout, steering.switched_on, accumulator.device)
        )
        self._advance(plan, None, stacklevel=4)


def _refuse_relative(target: object) -> None:
    if isinstance(target, RelativeTarget):
        raise TypeError(
            f"A Controller's target cannot refer to another term, got {target!r}. "
            "Pass the ratio of the two to update(), and give that a plain target."
        )
