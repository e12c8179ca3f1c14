"""The weighters that move `alpha` by feedback."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from setpoint._validate import as_finite, as_float, in_range
from setpoint.objective.targets._target import Target, as_target
from setpoint.weighters._base import LossWeighter
from setpoint.weighters._checkpoint import FORMAT_VERSION, check_state, load_target, save_target
from setpoint.weighters._saturation import SaturationWatch

GEOMETRIC_OFFSET = 0.01


class PDLossWeighter(LossWeighter):
    """Moves `alpha` so that a measured value, usually `loss1`, follows a target.

    Each call applies `alpha += kp * error + kd * derivative`. A higher `alpha` must lower the
    value.

    Args:
        target: A number or a `Target`.
        kp: The gain on the error.
        kd: The gain on the derivative.
        initial_balance: The first `alpha`. At 1, only `loss1` counts.
        len_errors: The derivative is the change of the error over `len_errors + 1` steps, and 0
            until that many have passed.
        min_alpha: The lowest `alpha`, at least 0.
        max_alpha: The highest `alpha`, at most 1.
        arithmetic_error: If true, the error is `measured - target`. If false, it is geometric:
            `-target / (measured + 0.01)` below the target, else `measured / (target + 0.01)`.
        error_max: A limit on the size of the error.
        derivative_max: A limit on the size of the derivative. 0 means no limit.
        update_max: A limit on the change of `alpha` in one step. 0 means no limit.

    Attributes:
        alpha: The current weight of `loss1`.
        errors: The latest errors, oldest first.
    """

    def __init__(
        self,
        target: Target | float,
        kp: float = 0.001,
        kd: float = 0.02,
        initial_balance: float = 0.5,
        len_errors: int = 5,
        min_alpha: float = 0,
        max_alpha: float = 1,
        arithmetic_error: bool = True,
        error_max: float | None = None,
        derivative_max: float | None = None,
        update_max: float | None = None,
    ) -> None:
        # Programs for PD-loss-balancing may pass any object that has `get_target`.
        is_target = hasattr(target, "get_target") and not isinstance(target, type)
        self.target: Any = target if is_target else as_target(target, "target")
        self.kp = as_finite(kp, "kp")
        self.kd = as_finite(kd, "kd")
        self.min_alpha = in_range(min_alpha, "min_alpha", 0, 1)
        self.max_alpha = in_range(max_alpha, "max_alpha", self.min_alpha, 1)
        self.alpha = in_range(initial_balance, "initial_balance", self.min_alpha, self.max_alpha)
        self.len_errors = int(in_range(as_finite(len_errors, "len_errors"), "len_errors", 0))
        self.arithmetic_error = arithmetic_error
        self.error_max = _as_limit(error_max, "error_max")
        self.derivative_max = _as_limit(derivative_max, "derivative_max")
        self.update_max = _as_limit(update_max, "update_max")
        if self.error_max == 0:
            raise ValueError("`error_max` must be above 0, but got 0. For no limit, pass None.")
        self.errors: list[float] = []
        self._saturation = SaturationWatch()

    def get_balance_param(
        self, measured_output: Tensor | float, **target_input_kwargs: Any
    ) -> tuple[float, dict[str, float]]:
        """Take one measurement and move `alpha`. Call it once per optimizer step.

        A measurement or target that is NaN or infinite leaves `alpha` as it was, and shows as a
        NaN error in the diagnostics.

        Args:
            measured_output: The steered value, as a number or a tensor of one element.
            **target_input_kwargs: Passed to the target, such as `target_reference_values=`.

        Returns:
            `alpha`, and diagnostics under keys such as `pd_controller/error`, all Python floats.
        """
        error, derivative, target = self.get_error_and_deriv(measured_output, **target_input_kwargs)
        update = self.kp * error + self.kd * derivative
        if not math.isnan(update):
            moved = self.alpha + _clip(update, self.update_max)
            self.alpha = float(min(max(moved, self.min_alpha), self.max_alpha))
            if self.alpha in (self.min_alpha, self.max_alpha):
                bound = "max_alpha" if self.alpha == self.max_alpha else "min_alpha"
                self._saturation.touch(bound, self.alpha)
        return self.alpha, {
            "pd_controller/error": float(error),
            "pd_controller/kp": float(self.kp),
            "pd_controller/derivative": float(derivative),
            "pd_controller/kd": float(self.kd),
            "pd_controller/target": float(target),
        }

    def get_error_and_deriv(
        self, measured_output: Tensor | float, **target_input_kwargs: Any
    ) -> tuple[float, float, float]:
        """Record one measurement without moving `alpha`. Return error, derivative and target."""
        measured = as_float(measured_output, "measured_output")
        # Asking a target can advance it, and only its answer shows whether to refuse the call.
        target_state = {} if self.arithmetic_error else save_target(self.target)
        target = as_float(self.target.get_target(**target_input_kwargs), "target.get_target()")
        if not math.isfinite(measured - target):
            return math.nan, 0.0, target

        if self.arithmetic_error:
            error = measured - target
        elif min(measured, target) <= -GEOMETRIC_OFFSET or max(measured, target) < 0:
            load_target(self.target, target_state)
            raise ValueError(
                "Geometric error has the wrong sign for negative values, but got "
                f"`measured_output`={measured:g} and `target`={target:g}. "
                "Build the weighter with `arithmetic_error=True`."
            )
        elif measured < target:
            error = -target / (measured + GEOMETRIC_OFFSET)
        else:
            error = measured / (target + GEOMETRIC_OFFSET)
        error = _clip(error, self.error_max)

        derivative = 0.0
        if len(self.errors) > self.len_errors:
            derivative = _clip(error - self.errors.pop(0), self.derivative_max)
        self.errors.append(error)
        self._saturation.record(measured, target)
        return error, derivative, target

    def state_dict(self) -> dict[str, Any]:
        """Return `alpha`, the errors and the target's state, fit for a default `torch.load`."""
        return {
            "version": FORMAT_VERSION,
            "alpha": float(self.alpha),
            "errors": [float(error) for error in self.errors],
            "target_type": type(self.target).__name__,
            "target": save_target(self.target),
            "saturation": asdict(self._saturation),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned. Gains and bounds stay as this weighter has them."""
        check_state(state, like=self.state_dict())
        alpha = as_finite(state["alpha"], "state['alpha']")
        errors = [as_finite(error, "state['errors']") for error in state["errors"]]
        saturation = SaturationWatch(**state["saturation"])
        load_target(self.target, state["target"])
        self.alpha, self._saturation = alpha, saturation
        self.errors = errors[-int(self.len_errors) - 1 :]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.target!r}, alpha={self.alpha:.4g})"


class PLossWeighter(PDLossWeighter):
    """A `PDLossWeighter` with `kd=0`, whose error is geometric by default."""

    def __init__(
        self,
        target: Target | float,
        kp: float = 0.001,
        initial_balance: float = 0.5,
        min_alpha: float = 0,
        max_alpha: float = 1,
        arithmetic_error: bool = False,
        error_max: float | None = None,
        update_max: float | None = None,
    ) -> None:
        super().__init__(
            target,
            kp,
            kd=0.0,
            initial_balance=initial_balance,
            len_errors=1,
            min_alpha=min_alpha,
            max_alpha=max_alpha,
            arithmetic_error=arithmetic_error,
            error_max=error_max,
            derivative_max=0.0,
            update_max=update_max,
        )


def _as_limit(value: float | None, argument: str) -> float | None:
    return None if value is None else in_range(value, argument, 0)


def _clip(value: float, limit: float | None) -> float:
    return min(max(value, -limit), limit) if limit else value
