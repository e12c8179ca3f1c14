"""The usual depth metrics."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from setpoint._validate import as_float, one_of
from setpoint.depth import _alignment
from setpoint.depth._pixels import check_maps, select_pixels, valid
from setpoint.depth._silog import log_errors
from setpoint.losses._core.arguments import matched

Crop = Literal["nyu", "kitti_garg", "kitti_eigen"]
Space = Literal["depth", "disparity"]
NAMES = ("abs_rel", "sq_rel", "rmse", "rmse_log", "log10", "silog", "delta1", "delta2", "delta3")

_NYU_SIZE = (480, 640)
_NYU_CROP = (45, 471, 41, 601)
# Top, bottom, left and right, as shares of the height and width.
_KITTI_CROPS = {
    "kitti_garg": (0.40810811, 0.99189189, 0.03594771, 0.96405229),
    "kitti_eigen": (0.3324324, 0.91351351, 0.03594771, 0.96405229),
}
# With no `max_depth`, a disparity is read as no more than this many times the farthest target.
_HORIZON = 1000


def metrics(
    pred: Tensor,
    target: Tensor,
    *,
    mask: Tensor | None = None,
    min_depth: float | None = None,
    max_depth: float | None = None,
    crop: Crop | None = None,
    align: _alignment.Alignment | None = None,
    space: Space = "depth",
    reduction: Literal["sample_mean", "none"] = "sample_mean",
) -> dict[str, Tensor]:
    """The standard depth metrics, taken per image and then averaged, as in BTS.

    Args:
        pred: Predicted depth or disparity, `(B, 1, H, W)` or `(B, H, W)`.
        min_depth: Count only targets above this, and clip `pred` to it. Usually 1e-3.
        max_depth: Count only targets below this, and clip `pred` to it: 10 for NYU, 80 for KITTI.
        crop: Count only Eigen's crop of a 480 x 640 NYU map, or Garg's or Eigen's of a KITTI map.
        align: Fit `pred` to the counted pixels before clipping it. See `align`.
        space: `"disparity"` says that `pred` is inverse depth, as from MiDaS. It is aligned to
            `1 / target`, and then inverted. A disparity of 0 or less is read as `max_depth`, or
            without that as 1,000 times the image's farthest target.
        reduction: `"none"` gives each image's values, to average over a whole data set.

    Returns:
        Tensors under `abs_rel`, `sq_rel`, `rmse`, `rmse_log`, `log10`, `silog` (100 times the
        standard deviation of the log error), `delta1`, `delta2` and `delta3`. An image with no
        valid pixel is left out of the mean. Its own values, and a mean over no images, are NaN.
    """
    options = protocol(min_depth, max_depth, crop, align, space)
    one_of(reduction, "reduction", ("sample_mean", "none"))
    scores, counted = image_scores(pred, target, mask, options)
    means = scores / counted if reduction == "none" else scores.sum(1) / counted.sum()
    return dict(zip(NAMES, means.unbind(), strict=True))


def protocol(min_depth: Any, max_depth: Any, crop: Any, align: Any, space: Any) -> tuple[Any, ...]:
    """The options of `metrics`, checked."""
    low = -math.inf if min_depth is None else as_float(min_depth, "min_depth")
    high = math.inf if max_depth is None else as_float(max_depth, "max_depth")
    if not (low < high and high > 0):
        raise ValueError(
            f"max_depth must be above 0 and above min_depth, got min_depth={min_depth} and "
            f"max_depth={max_depth}. Pass None for no limit."
        )
    one_of(crop, "crop", (None, "nyu", *_KITTI_CROPS))
    one_of(align, "align", (None, *_alignment.ALIGNMENTS))
    return low, high, crop, align, one_of(space, "space", ("depth", "disparity"))


@torch.no_grad()
def image_scores(
    pred: Tensor, target: Tensor, mask: Tensor | None, options: tuple[Any, ...]
) -> tuple[Tensor, Tensor]:
    """A row for each of `NAMES`, with 0 for an image with no valid pixel; and 1 for each other."""
    low, high, crop, align, space = options
    pred, target = matched(pred=pred, target=target)
    check_maps("pred", pred)
    mask = valid(target, mask=mask) & (target > low) & (target < high)
    if crop is not None:
        window = _crop(crop, *target.shape[-2:])
        pred, target, mask = pred[window], target[window], mask[window]
    if align is not None:
        truth = target if space == "depth" else target.reciprocal()
        pred = _alignment.align(pred, truth, method=align, valid="positive", mask=mask)
    if space == "disparity":
        if high < math.inf:
            pred = pred.clamp_min(1 / high).reciprocal()
        else:
            farthest = target.where(mask, 0).amax((-2, -1), keepdim=True)
            pred = pred.maximum(1 / (_HORIZON * farthest)).reciprocal()
    pred, target, pixels = select_pixels(pred.clamp(low, high), target, mask, None, "none")

    pred, target = pixels.keep(pred, 1), pixels.keep(target, 1)
    errors, logs = pred - target, log_errors(pixels, pred, target)
    per_image = {
        "abs_rel": pixels.average(errors.abs() / target),
        "sq_rel": pixels.average(errors.square() / target),
        "rmse": pixels.average(errors.square()).sqrt(),
        "rmse_log": pixels.average(logs.square()).sqrt(),
        "log10": pixels.average(logs.abs()) / math.log(10),
        "silog": 100 * pixels.average(pixels.centred(logs)[0].square()).sqrt(),
    }
    for k in (1, 2, 3):
        close = (pred < 1.25**k * target) & (target < 1.25**k * pred)
        # A comparison would hide a NaN.
        per_image[f"delta{k}"] = pixels.average(pixels.keep(pred.where(pred.isnan(), close)))
    return torch.stack([per_image[name] for name in NAMES]), pixels.count().sign()


def _crop(crop: str, height: int, width: int) -> tuple[Any, slice, slice]:
    if crop in _KITTI_CROPS:
        sides = zip(_KITTI_CROPS[crop], (height, height, width, width), strict=True)
        top, bottom, left, right = [int(share * side) for share, side in sides]
    elif (height, width) == _NYU_SIZE:
        top, bottom, left, right = _NYU_CROP
    else:
        raise ValueError(
            f"crop='nyu' needs maps of size {_NYU_SIZE}, got {(height, width)}. Resize the "
            "prediction to the full ground truth, or pass the crop as `mask`."
        )
    return ..., slice(top, bottom), slice(left, right)
