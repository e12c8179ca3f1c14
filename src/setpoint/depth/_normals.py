"""The angle between the normals of two depth maps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from setpoint.depth._pixels import check_maps, select_pixels
from setpoint.losses import safe
from setpoint.losses._core.arguments import Reduction, Weight, constant
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import spread

Intrinsics = Tensor | Sequence[float]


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
        target: The same shape. A pixel counts where it is finite and positive.
        intrinsics: The camera matrix in pixels, `(3, 3)` or `(B, 3, 3)`; or `(fx, fy, cx, cy)`,
            as numbers or as a tensor of shape `(4,)` or `(B, 4)`. The first pixel's centre is at
            `(0, 0)`.
        mask: Boolean. It narrows the valid pixels.
        weight: A normal's weight is that of its own pixel.
        reduction: As for `setpoint.losses.mse_loss`, over normals. `"none"` gives a map with one
            row and one column fewer.
    """
    pred, target, pixels = select_pixels(pred, target, mask, weight, reduction, neighbours=True)
    check_maps("pred", pred)
    camera = _camera(intrinsics, pred)
    assert pixels.valid is not None
    here, right, below = _corners(pixels.valid)
    weight = None if pixels.weight is None else _corners(pixels.weight)[0]
    triangles = pixels.over(here, here * right * below, weight)
    angles = safe.angle(
        _normals(pixels.keep(pred), camera), _normals(pixels.keep(target), camera), 0
    )
    return triangles.reduce(triangles.discard(angles))


def _corners(maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return maps[..., :-1, :-1], maps[..., :-1, 1:], maps[..., 1:, :-1]


def _normals(depth: Tensor, camera: Sequence[Tensor]) -> Tensor:
    """Unnormalised normals, on a new first axis.

    This is the cross product of the triangle's sides, multiplied out. Subtracting the points
    first would lose most of float32's digits.
    """
    fx, fy, cx, cy, skew = camera
    here, right, below = _corners(depth)
    across, down = (right - here) * below, (below - here) * right
    x = torch.arange(here.shape[-1], device=depth.device) - cx
    y = torch.arange(here.shape[-2], device=depth.device)[:, None] - cy
    return torch.stack(
        [fx * across, fy * down + skew * across, -(right * below + x * across + y * down)]
    )


def _camera(intrinsics: Intrinsics, depth: Tensor) -> list[Tensor]:
    """`fx`, `fy`, `cx`, `cy` and the skew, each shaped to broadcast against `depth`."""
    values = intrinsics.to(depth) if isinstance(intrinsics, Tensor) else constant(intrinsics, depth)
    is_matrix = values.shape[-2:] == (3, 3)
    batch = values.shape[:-2] if is_matrix else values.shape[:-1]
    if not (is_matrix or values.shape[-1:] == (4,)) or batch not in ((), (1,), depth.shape[:1]):
        raise ValueError(
            f"intrinsics must have shape (3, 3), (B, 3, 3), (4,) or (B, 4) with B = "
            f"{depth.shape[0]}, got {tuple(values.shape)}. For a 4 x 4 matrix, pass K[..., :3, :3]."
        )
    if is_matrix:
        entries = [
            values[..., row, column] for row, column in ((0, 0), (1, 1), (0, 2), (1, 2), (0, 1))
        ]
    else:
        entries = [*values.unbind(-1), values.new_zeros(())]
    return [spread(entry, depth) for entry in entries]


class NormalLoss(Loss):
    """`normal_loss` as a module. Give it `intrinsics` when you build it or when you call it."""

    function = staticmethod(normal_loss)

    def __init__(
        self,
        *,
        intrinsics: Intrinsics | None = None,
        weight: Weight = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(weight=weight, reduction=reduction)
        self._hold(intrinsics=intrinsics)

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        *,
        intrinsics: Intrinsics | None = None,
        mask: Tensor | None = None,
        weight: Weight = None,
    ) -> Tensor:
        """Compute the loss. `intrinsics` or a `weight` given here replace the module's own."""
        options = self._options(intrinsics=intrinsics, weight=weight)
        if options["intrinsics"] is None:
            raise ValueError("intrinsics is missing. Pass it when you build or call the module.")
        return self.function(pred, target, mask=mask, **options)
