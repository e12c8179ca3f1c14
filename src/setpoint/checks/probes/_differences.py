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


def disagreement(subject: Subject, inputs: Inputs, order: int = 1) -> str | None:
    """Test a derivative near `inputs`: in float64, or else loosely in float32."""
    if all(map(has_float64, inputs.values())) and not subject.has_large_model:
        with contextlib.suppress(CannotProbe), float64():
            return _compare(subject, cast(inputs, torch.float64), order, fine=True)
    return _compare(subject, inputs, order, fine=False)


def _compare(subject: Subject, inputs: Inputs, order: int, *, fine: bool) -> str | None:
    steps, tolerance, rounding = ((1e-6, 1e-4), 1e-4, 1e-14) if fine else ((1e-2, 1e-3), 0.05, 1e-6)
    point = inputs | {name: _off_kinks(inputs[name]) for name in subject.predictions}
    along = {n: _direction(point[n], 0) for n in subject.predictions} if order == 2 else None
    if not (base := subject.run(point, along=along)).healthy:
        raise CannotProbe("the loss is not finite next to the given inputs")
    # A prediction that the graph does not reach at all has a finding of its own.
    names, undecided = [n for n in subject.predictions if along or n in base.connected], 0

    def total(seed: int, offset: float) -> float:
        moved = {n: _direction(point[n], seed).mul_(offset).add_(point[n]) for n in names}
        return subject.run(point | moved, backward=False, along=along).total

    def slope(seed: int, step: float) -> float:
        return (total(seed, step) - total(seed, -step)) / (2 * step)

    expected = {seed: _expected(point, base.gradients, names, seed) for seed in (1, 2, 3)}
    base.gradients.clear()  # A model's are large.
    for seed, (autograd, typical) in expected.items():
        allowed = {step: tolerance * typical + rounding * abs(base.total) / step for step in steps}
        if any(abs(slope(seed, step) - autograd) <= allowed[step] for step in steps):
            continue
        for step in steps:
            # A kink or a jump within the step makes the estimate depend on the step.
            if abs((seen := slope(seed, step)) - slope(seed, step / 3)) < abs(seen - autograd) / 20:
                return f"autograd gives a slope of {autograd:.5g}, finite differences {seen:.5g}"
        undecided += 1
    if undecided == 3:
        raise CannotProbe("the loss is too rough for finite differences")
    return None


def _expected(point: Inputs, gradients: Inputs, names: list[str], seed: int) -> tuple[float, float]:
    """Autograd's slope along a random direction, and the typical size of such a slope."""
    products = (_direction(point[name], seed).mul_(gradients[name]) for name in names)
    sums = [(float(product.sum()), float(product.norm())) for product in products]
    return sum(part for part, _ in sums), math.hypot(*(norm for _, norm in sums))


def _direction(tensor: Tensor, seed: int) -> Tensor:
    """Steps in proportion to each element keep its sign, and keep a probability below 1."""
    room = tensor.nan_to_num(0, 0, 0).abs_()
    room = torch.minimum(room, 1 - room) if in_unit_range(tensor) else room
    return room.mul_(noise(tensor, seed).mul_(2).sub_(1))


def _off_kinks(tensor: Tensor) -> Tensor:
    """Move off exact zeros, ones and ties, where either one-sided slope is a right answer."""
    shift = tensor.nan_to_num(0, 0, 0).masked_fill_(tensor == 0, -magnitude(tensor))
    return shift.mul_(noise(tensor).add_(0.5).mul_(-1e-3)).add_(tensor)
