"""The angle between the normals of two depth maps."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from setpoint.depth._pixels import check_maps, select_pixels
from setpoint.losses import safe
from setpoint.losses._core.arguments import Reduction, Weight
from setpoint.losses._core.constants import on_device
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import spread

Intrinsics = Tensor | Sequence[float | Tensor]
_IN_MATRIX = (0, 0), (1, 1), (0, 2), (1, 2), (0, 1)  # fx, fy, cx, cy and the skew


def normal_loss(
    pred: Tensor,
    target: Tensor,
    *,
    intrinsics: Intrinsics,
    mask: Tensor | None = None,
    weight: Weight = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The angle in radians between the normals of the two surfaces.

    A normal is that of the triangle through a pixel's point in space and those of its right and
    lower neighbours. It counts only where all three are valid. The loss ignores overall scale.

    Args:
        pred: Depth along the optical axis, `(B, 1, H, W)` or `(B, H, W)`.
        intrinsics: The camera matrix in pixels, `(3, 3)` or `(B, 3, 3)`; or `(fx, fy, cx, cy)`,
            each a number or one for each sample, or all as a tensor of shape `(4,)` or `(B, 4)`.
            The first pixel's centre is at `(0, 0)`.
        weight: A normal's weight is that of its own pixel.
        reduction: Over normals. `"none"` gives a map with one row and one column fewer.
    """
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction)
    check_maps("pred", pred)
    camera = _camera(intrinsics, pred)
    assert pixels.valid is not None
    here, right, below = _corners(pixels.valid)
    weight = None if pixels.weight is None else _corners(pixels.weight)[0]
    triangles = pixels.over(_corners(pred)[0], here & right & below, weight)
    normals = _normals(pixels.keep(pred), pixels.keep(target), camera)
    return triangles.reduce(triangles.times_valid(safe.angle(*normals, 0)))


def _corners(maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    top = maps[..., :-1, :]
    return top[..., :-1], top[..., 1:], maps[..., 1:, :-1]


def _normals(pred: Tensor, target: Tensor, camera: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Unnormalised normals, on a new first axis, with z reversed, which changes no angle.

    This is the cross product of the triangle's sides, multiplied out. Subtracting the points
    first would lose most of float32's digits.
    """
    fx, fy, cx, cy, *skew = camera
    height, width = [max(side - 1, 0) for side in pred.shape[-2:]]
    steps = torch.arange(max(height, width), dtype=pred.dtype, device=pred.device)
    x, y = steps[:width] - cx, steps[:height, None] - cy

    def normals(depth: Tensor) -> Tensor:
        here, right, below = _corners(depth)
        across, down = (right - here) * below, (below - here) * right
        vertical = fy * down + skew[0] * across if skew else fy * down
        return torch.stack(
            [fx * across, vertical, (right * below).addcmul(x, across).addcmul(y, down)]
        )

    return normals(pred), normals(target)


def _camera(intrinsics: Intrinsics, depth: Tensor) -> list[Any]:
    """`fx`, `fy`, `cx`, `cy` and any skew, as numbers or shaped to broadcast against `depth`."""
    if intrinsics is None:
        raise ValueError("intrinsics is missing. Pass it when you build or call the module.")
    if _is_four_entries(intrinsics, len(depth)):
        return [
            spread(on_device(x, depth), depth) if isinstance(x, Tensor) else float(x)
            for x in intrinsics
        ]
    values = on_device(intrinsics, depth)
    is_matrix = values.shape[-2:] == (3, 3)
    if isinstance(intrinsics, (tuple, list)) and not is_matrix:
        raise ValueError(
            "intrinsics must be (fx, fy, cx, cy) or a 3 x 3 matrix if it is a sequence, got one of "
            f"shape {tuple(values.shape)}. For a camera per sample, pass four tensors."
        )
    batch = values.shape[:-2] if is_matrix else values.shape[:-1]
    if not (is_matrix or values.shape[-1:] == (4,)) or batch not in ((), (1,), depth.shape[:1]):
        raise ValueError(
            f"intrinsics must have shape (3, 3), (B, 3, 3), (4,) or (B, 4) with B = "
            f"{depth.shape[0]}, got {tuple(values.shape)}. For a 4 x 4 matrix, pass K[..., :3, :3]."
        )
    entries = [values[..., i, j] for i, j in _IN_MATRIX] if is_matrix else list(values.unbind(-1))
    if values.shape == (3, 4) or values.shape == (4, 4):
        # With a batch of 3 or 4, this may be a padded matrix. That has 0 where rows of
        # `(fx, fy, cx, cy)` have a focal length.
        pairs = zip(_camera(values[:3, :3], depth), [*entries, 0], strict=True)
        entries = [of_matrix.where(values[1, 0] == 0, of_rows) for of_matrix, of_rows in pairs]
    return [spread(entry, depth) for entry in entries]


def _is_four_entries(intrinsics: Intrinsics, batch: int) -> bool:
    """Whether this is `(fx, fy, cx, cy)`. A tensor in it is learned, or has one for each sample."""
    if not isinstance(intrinsics, (tuple, list)) or len(intrinsics) != 4:
        return False
    shapes = (), (1,), (batch,)
    return all(
        x.shape in shapes if isinstance(x, Tensor) else isinstance(x, (float, int, Real))
        for x in intrinsics
    )


class NormalLoss(Loss, function=normal_loss):
    """Give `NormalLoss` its `intrinsics` when you build it or when you call it."""

    def __init__(self, *, intrinsics: Intrinsics | None = None, **options: Any) -> None:
        super().__init__(intrinsics=intrinsics, **options)
