"""Notices an objective that is never stepped, is not restored, or lacks its terms."""

import math
import warnings

import numpy as np

from setpoint._messages import SetpointWarning
from setpoint.objective._means import FINITE
from setpoint.objective._steering import Steering
from setpoint.objective.rules._rule import Reading

PATIENCE = 200  # above any usual number of micro-batches or line-search calls in one step
EMPTY_STEPS = 50
# Lightning loads a single file buffer by buffer, and so passes an objective over.
LOADER = "lightning.fabric.strategies.model_parallel:_named_parameters_and_buffers_to_load"


class UsageWatch:
    """Each mistake is reported once: a count that has reached its limit is never reset."""

    def __init__(self, main_slots: list[int]) -> None:
        self.was_passed_over = False
        self._calls = 0
        self._empty_steps = 0
        self._absences = dict.fromkeys(main_slots, 0)  # of the main terms that have not been seen

    def called(self) -> None:
        self._calls += 1
        if self._calls == PATIENCE:
            warnings.warn(
                f"The objective was called {PATIENCE} times without objective.step(), so its "
                "weights are not moving. Call objective.step() after each optimizer step, and "
                "validate under objective.eval() or torch.no_grad(). If one optimizer step does "
                "take this many calls, all is well.",
                SetpointWarning,
                stacklevel=6,
            )

    def stepped(self, steering: Steering, reading: Reading) -> list[str]:
        self._calls = 0 if self._calls < PATIENCE else self._calls
        if self.was_passed_over:
            self.was_passed_over = False
            return [
                "Lightning's ModelParallelStrategy restored the model from a single file, but not "
                "the objective, which has started afresh. Add ObjectiveCallback(), or save with "
                "save_distributed_checkpoint=True."
            ]
        if not (math.isnan(reading.loss.item(0)) and np.isnan(reading.loss).all()):
            self._empty_steps = 0 if self._empty_steps < EMPTY_STEPS else self._empty_steps
            return self._absent_main_terms(steering, reading) if self._absences else []
        self._empty_steps += 1
        if self._empty_steps != EMPTY_STEPS:
            return []
        return [
            f"objective.step() was called {EMPTY_STEPS} times in a row with nothing recorded, so "
            "the weights are not moving. If the terms are NaN or infinite, training has diverged: "
            "try sp.check on each loss. If not, call the objective in train() mode, with grad."
        ]

    def _absent_main_terms(self, steering: Steering, reading: Reading) -> list[str]:
        self._absences = {
            slot: steps + bool(reading.weight[slot])
            for slot, steps in self._absences.items()
            if steps < EMPTY_STEPS and np.isnan(steering.last[FINITE, slot])
        }
        return [
            f"The main term {steering.layout.names[slot]!r} has never been present in "
            f"{EMPTY_STEPS} steps, so training goes on without it. Check that it is not None, as "
            "a model's outputs.loss is without labels. If it begins later, give its rule a start=."
            for slot, steps in self._absences.items()
            if steps == EMPTY_STEPS
        ]
