"""Operations whose value and gradient stay finite where torch's own do not.

Each passes NaN on, so that a diverged model is not hidden, and computes half precision in float32.
"""

import torch
from torch import Tensor

from setpoint._validate import positive_number
from setpoint.losses._core.arguments import matched, upcast, working_dtype
from setpoint.losses._core.masks import as_numbers, keep

__all__ = ["angle", "divide", "log", "norm", "sqrt", "straight_through"]

# A vector with no entry above this counts as zero.
_NEGLIGIBLE = 1e-30


def sqrt(x: Tensor) -> Tensor:
    """The square root, with value and gradient 0 wherever `x <= 0`."""
    (x,) = upcast(x=x)
    is_inside = x.detach().clamp_min(0).bool()  # also at a NaN
    return keep(keep(x, is_inside, 1).sqrt(), is_inside)


def log(x: Tensor, *, eps: float = 1e-8) -> Tensor:
    """The logarithm above `eps`, continued below it by a line of slope 1.

    A clamp would leave zero and negative inputs without a gradient, and the tangent at `eps`
    would give them one of `1 / eps`, which overflows float16 and wrecks an optimizer's state.
    """
    eps = positive_number(eps, "eps")
    (x,) = upcast(x=x)
    return x.clamp_min(eps).log() - (eps - x).relu()


def norm(x: Tensor, dim: int | tuple[int, ...] | None = -1, *, keepdim: bool = False) -> Tensor:
    """The Euclidean norm over `dim` (every axis if None), with derivatives 0 at the origin."""
    (x,) = upcast(x=x)
    scaled, size = _scaled(x, tuple(range(x.ndim)) if dim is None else dim)
    norms = sqrt(scaled.square().sum(dim, keepdim=True)) * size
    return norms.sum(dim, keepdim=keepdim)


def divide(numerator: Tensor | float, denominator: Tensor | float, *, eps: float = 1e-12) -> Tensor:
    """The quotient, with value and gradient 0 wherever `abs(denominator) <= eps`."""
    eps = positive_number(eps, "eps")
    numerator, denominator = upcast(
        numerator=_tensor(numerator, denominator), denominator=_tensor(denominator, numerator)
    )
    vanishing = denominator.abs() <= eps
    return numerator / denominator.masked_fill(vanishing, 1) * ~vanishing


def angle(a: Tensor, b: Tensor, dim: int = -1) -> Tensor:
    """The angle in radians between vectors along `dim`, of any length and dimension.

    It is Kahan's `2 atan2(|u - v|, |u + v|)` for the unit vectors `u` and `v`. That is accurate
    near 0 and pi, where the gradient of `acos` is infinite. A zero vector is at a right angle to
    all others, and at 0 to itself.
    """
    u, v = [_unit(x, dim) for x in upcast(a=a, b=b)]
    apart, together = sqrt((u - v).square().sum(dim)), sqrt((u + v).square().sum(dim))
    return 2 * torch.atan2(apart, together + (apart + together == 0))


def straight_through(hard: Tensor, soft: Tensor) -> Tensor:
    """Exactly the value of `hard`, with the gradient of `soft`.

    For rounding and thresholds: `straight_through(x.round(), x)`, or
    `straight_through(logits > 0, logits.sigmoid())`. The result has the dtype of `soft`.
    """
    hard, _ = matched(hard=hard, soft=soft)
    return hard.detach().to(soft.dtype) + (soft - soft.detach())


def as_divisor(sizes: Tensor) -> Tensor:
    """`sizes` with infinity for the negligible ones, so that the quotient is 0 there."""
    return sizes.clamp_min(_NEGLIGIBLE) / as_numbers(sizes > _NEGLIGIBLE)


def _tensor(value: Tensor | float, other: Tensor | float) -> Tensor:
    if not isinstance(value, (float, int)):
        return value
    like = other if isinstance(other, Tensor) else torch.zeros(())
    return like.new_full((), value, dtype=working_dtype(other=like))


def _unit(x: Tensor, dim: int) -> Tensor:
    scaled, _ = _scaled(x, dim)
    # A scaled vector that is not zero has a square of at least 1.
    squares = scaled.square().sum(dim, keepdim=True)
    return scaled * (squares + (squares == 0)).rsqrt()


def _scaled(x: Tensor, dim: int | tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """`x` over its largest entry, so that squares neither overflow nor vanish; and that entry."""
    if x.numel() == 0:
        return x, x.new_ones(())
    size = x.detach().abs().amax(dim, keepdim=True)
    return x / as_divisor(size), size
