"""Comparing autograd with finite differences, without being misled by kinks or rounding."""

import contextlib
import math

import torch
from torch import Tensor

from setpoint.checks._case import CannotProbe
from setpoint.checks.inputs._values import in_unit_range, magnitude, noise
from setpoint.checks.running._precision import cast, float64, has_float64
from setpoint.checks.running._subject import Subject
from setpoint.checks.running._tensors import Inputs

_DIRECTIONS = 3
# The steps, the relative tolerance and the rounding error.
_FINE, _COARSE = ((1e-6, 1e-4), 1e-4, 1e-14), ((1e-2, 1e-3), 5e-2, 1e-6)


def disagreement(subject: Subject, inputs: Inputs, order: int = 1) -> str | None:
    """Test a derivative near `inputs`: in float64, or else loosely in float32."""
    if all(map(has_float64, inputs.values())) and not subject.is_large_model:
        with contextlib.suppress(CannotProbe), float64():
            return _compare(subject, cast(inputs, torch.float64), order, *_FINE)
    return _compare(subject, inputs, order, *_COARSE)


def _compare(
    subject: Subject,
    inputs: Inputs,
    order: int,
    steps: tuple[float, ...],
    tolerance: float,
    rounding: float,
) -> str | None:
    names = [name for name in subject.predictions if inputs[name].numel()]
    point = {**inputs, **{name: _off_kinks(inputs[name]) for name in names}}
    along = {name: _direction(point[name], 0) for name in names} if order == 2 else None
    base = subject.run(point, along=along)
    if not base.healthy:
        raise CannotProbe("the loss is not finite next to the given inputs")
    # A prediction that the graph does not reach at all has a finding of its own.
    names = names if along else [name for name in names if name in base.connected]

    def slope(seed: int, step: float) -> float:
        totals = []
        for offset in (step, -step):
            moved = {n: _direction(point[n], seed).mul_(offset).add_(point[n]) for n in names}
            totals.append(subject.run(point | moved, backward=False, along=along).total)
            del moved
        return (totals[0] - totals[1]) / (2 * step)

    undecided = 0
    for seed in range(1, _DIRECTIONS + 1):
        products = (_direction(point[name], seed).mul_(base.gradients[name]) for name in names)
        sums = [(float(product.sum()), float(product.norm())) for product in products]
        autograd, typical = sum(total for total, _ in sums), math.hypot(*(n for _, n in sums))
        measured = {}
        for step in steps:
            measured[step] = slope(seed, step)
            allowed = tolerance * typical + rounding * abs(base.total) / step
            if abs(measured[step] - autograd) <= allowed:
                break
        else:
            for step, estimate in measured.items():
                # A kink or a jump within the step makes the estimate depend on the step.
                if abs(estimate - slope(seed, step / 3)) < 0.05 * abs(estimate - autograd):
                    return (
                        f"along a random direction autograd gives a slope of {autograd:.5g} and "
                        f"finite differences give {estimate:.5g}"
                    )
            undecided += 1
    if undecided == _DIRECTIONS:
        raise CannotProbe("the loss is too rough for finite differences")
    return None


def _direction(tensor: Tensor, seed: int) -> Tensor:
    """Steps in proportion to each element keep its sign, and keep a probability below 1."""
    room = tensor.nan_to_num(0, 0, 0).abs_()
    room = torch.minimum(room, 1 - room) if in_unit_range(tensor) else room
    return room.mul_(noise(tensor, seed).mul_(2).sub_(1))


def _off_kinks(tensor: Tensor) -> Tensor:
    """Move off exact zeros, ones and ties, where either one-sided slope is a right answer."""
    shift = tensor.nan_to_num(0, 0, 0).masked_fill_(tensor == 0, -magnitude(tensor))
    return shift.mul_(noise(tensor).add_(0.5).mul_(-1e-3)).add_(tensor)
