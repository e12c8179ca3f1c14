"""Depth metrics over a data set and over ranks (`torchmetrics` extra)."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from setpoint._messages import require_extra

require_extra("torchmetrics", "setpoint.integrations.torchmetrics", "torchmetrics")

from torchmetrics import Metric  # noqa: E402

from setpoint.depth._alignment import Alignment  # noqa: E402
from setpoint.depth._metrics import NAMES, Crop, Space, image_scores, protocol  # noqa: E402

__all__ = ["DepthMetrics"]


class DepthMetrics(Metric):
    """`setpoint.depth.metrics` of all the images given to `update`, on all ranks.

    Every image with a valid pixel counts once, however the batches and ranks divide them. The
    options are those of `metrics`, and further keywords go to `torchmetrics.Metric`. Its sums are
    in float64: on a device without that, call `set_dtype(torch.float32)` before moving it.
    """

    is_differentiable = False
    full_state_update = False

    totals: Tensor
    images: Tensor

    def __init__(
        self,
        *,
        min_depth: float | None = None,
        max_depth: float | None = None,
        crop: Crop | None = None,
        align: Alignment | None = None,
        space: Space = "depth",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.protocol = protocol(min_depth, max_depth, crop, align, space)
        self.add_state("totals", torch.zeros(len(NAMES), dtype=torch.float64), "sum")
        self.add_state("images", torch.zeros((), dtype=torch.int64), "sum")
        # A `MetricCollection` merges metrics whose states are equal after the first batch.
        options = zlib.crc32(repr(self.protocol).encode()).to_bytes(4, "little")
        self.add_state("options", torch.tensor(list(options)), "max")

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Follow a parent's `.to(device)`, but keep the sums out of half precision."""

        def at_full_precision(state: Tensor) -> Tensor:
            moved = fn(state)
            return state.to(moved.device) if moved.dtype.itemsize == 2 else moved

        return super()._apply(at_full_precision, *args, **kwargs)

    def update(self, pred: Tensor, target: Tensor, mask: Tensor | None = None) -> None:
        """Add a batch of maps, `(B, 1, H, W)` or `(B, H, W)`."""
        scores, counted = image_scores(pred, target, mask, self.protocol)
        # Not in place, since the state may have been made in inference mode.
        self.totals = self.totals + scores.sum(1, dtype=self.totals.dtype)
        self.images = self.images + counted.count_nonzero()

    def compute(self) -> dict[str, Tensor]:
        """Each metric's mean over the images, in float32. With no image, it is NaN."""
        return dict(zip(NAMES, (self.totals / self.images).float().unbind(), strict=True))
