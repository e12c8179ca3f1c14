"""The usual depth metrics."""

import math

import torch
from torch import Tensor

from setpoint.depth._pixels import check_maps, select_pixels
from setpoint.losses import safe


@torch.no_grad()
def metrics(pred: Tensor, target: Tensor, *, mask: Tensor | None = None) -> dict[str, Tensor]:
    """Depth metrics, taken per image and averaged over the images that have a valid pixel."""
    pred, target, pixels = select_pixels(pred, target, mask, None, "none")
    check_maps("pred", pred)
    pred, target = pixels.fill(pred, 1), pixels.fill(target, 1)
    error, log_error = pred - target, safe.log(pred / target)
    centred = pixels.keep(log_error - pixels.spread(pixels.average(log_error)))
    per_image = {
        "abs_rel": pixels.average(error.abs() / target),
        "sq_rel": pixels.average(error.square() / target),
        "rmse": pixels.average(error.square()).sqrt(),
        "rmse_log": pixels.average(log_error.square()).sqrt(),
        "log10": pixels.average(log_error.abs()) / math.log(10),
        "silog": 100 * pixels.average(centred.square()).sqrt(),
    }
    for k in (1, 2, 3):
        close = (pred < 1.25**k * target) & (target < 1.25**k * pred)
        per_image[f"delta{k}"] = pixels.average(pixels.keep(close.to(pred.dtype)))
    images = pixels.count().sign().sum()
    return {name: values.sum() / images for name, values in per_image.items()}
