"""Comparing autograd with finite differences, without being misled by kinks or rounding."""

import contextlib
from dataclasses import dataclass

import torch
from torch import Tensor

from setpoint.checks._case import CannotProbe
from setpoint.checks._dtypes import cast, float64, has_float64
from setpoint.checks._outcome import Inputs
from setpoint.checks._roles import magnitude, noise
from setpoint.checks._subject import Subject

_DIRECTIONS = 3


@dataclass(frozen=True)
class Disagreement:
    """The slope of the loss along one random direction, measured in two ways."""

    autograd: float
    measured: float

    def __str__(self) -> str:
        return (
            f"along a random direction autograd gives a slope of {self.autograd:.5g} and finite "
            f"differences give {self.measured:.5g}"
        )


def disagreement(subject: Subject, inputs: Inputs) -> Disagreement | None:
    """Test the gradient near `inputs`: in float64, or else loosely in float32."""
    if all(map(has_float64, inputs.values())):
        with contextlib.suppress(CannotProbe), float64():
            return _compare(subject, cast(inputs, torch.float64), (1e-6, 1e-4), 1e-4, 1e-14)
    return _compare(subject, inputs, (1e-2, 1e-3), 5e-2, 1e-6)


def _compare(
    subject: Subject, inputs: Inputs, steps: tuple[float, ...], tolerance: float, rounding: float
) -> Disagreement | None:
    point = {**inputs, **{name: _off_kinks(inputs[name]) for name in subject.predictions}}
    base = subject.run(point)
    if not base.healthy:
        raise CannotProbe("the loss is not finite next to the given inputs")
    undecided = 0
    for seed in range(1, _DIRECTIONS + 1):
        # Steps in proportion to each element keep its sign, and so stay in the loss's domain.
        direction = {n: _room(point[n]) * (2 * noise(point[n], seed) - 1) for n in base.gradients}
        products = torch.cat([(base.gradients[n] * d).flatten() for n, d in direction.items()])
        autograd, typical = float(products.sum()), float(products.norm())
        for step in steps:
            allowed = tolerance * typical + rounding * abs(base.total) / step
            measured = _slope(subject, point, direction, step)
            if abs(measured - autograd) <= allowed:
                break
        else:
            for step in steps:
                measured = _slope(subject, point, direction, step)
                # A kink or a jump within the step makes the estimate depend on the step.
                doubt = abs(measured - _slope(subject, point, direction, step / 3))
                if doubt < 0.05 * abs(measured - autograd):
                    return Disagreement(autograd, measured)
            undecided += 1
    if undecided == _DIRECTIONS:
        raise CannotProbe("the loss is too rough for finite differences")
    return None


def _room(tensor: Tensor) -> Tensor:
    """How far each element may move: less near 0, and near 1 if all lie in [0, 1]."""
    finite = tensor.nan_to_num(0, 0, 0)
    if finite.min() >= 0 and finite.max() <= 1:
        return torch.minimum(finite, 1 - finite)
    return finite.abs()


def _off_kinks(tensor: Tensor) -> Tensor:
    """Move off exact zeros, ones and ties, where either one-sided slope is a right answer."""
    jitter = 1e-3 * (0.5 + noise(tensor))
    return torch.where(tensor == 0, jitter * magnitude(tensor), tensor * (1 - jitter))


def _slope(subject: Subject, point: Inputs, direction: Inputs, step: float) -> float:
    def total(offset: float) -> float:
        moved = {name: point[name] + offset * along for name, along in direction.items()}
        return subject.run({**point, **moved}, backward=False).total

    return (total(step) - total(-step)) / (2 * step)
