"""Edge-aware smoothness."""

from torch import Tensor

from setpoint.depth._pixels import check_maps
from setpoint.losses._arguments import Reduction, Weight, upcast
from setpoint.losses._module import Loss
from setpoint.losses._pairs import pairs, steps
from setpoint.losses._selection import keep, select


def smoothness_loss(
    pred: Tensor,
    image: Tensor,
    *,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Edge-aware smoothness of the prediction divided by its mean size."""
    pred, image = upcast(pred=pred, image=image)
    check_maps("pred", pred)
    pixels = select(pred, mask, weight, reduction)
    image = image if image.ndim == 4 else image.unsqueeze(1)
    if pixels.valid is not None:
        image = keep(image, pixels.valid if pred.ndim == 4 else pixels.valid.unsqueeze(1))
    pred, images = pixels.keep(pred), pixels.images()
    pred = pred / images.spread(images.average(pred.abs()).clamp_min(1e-12))
    terms = []
    for dim, pair in pairs(pixels):
        flatness = (-image.diff(dim=dim).abs().mean(1, keepdim=pred.ndim == 4)).exp()
        terms.append(pair.finish(pair.total(steps(pred, dim, pair) * flatness)))
    return terms[0] + terms[1]


class SmoothnessLoss(Loss):
    """`smoothness_loss` as a module."""

    function = staticmethod(smoothness_loss)
