"""Gradient norms of the terms, for the rules that need them."""

from collections.abc import Iterable

from torch import Tensor

from setpoint.objective._batch import Batch
from setpoint.objective._meter import Meter
from setpoint.objective._steering import Steering

At = Tensor | Iterable[Tensor] | None
GRADIENT_CHANNELS = 2


def record_gradients(steering: Steering, meter: Meter, batch: Batch, at: At) -> None:
    raise NotImplementedError
