"""Penalties on a model's parameters."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from setpoint.losses import safe
from setpoint.losses._arguments import upcast

Parameters = nn.Module | Tensor | Iterable[Tensor]


def _trainable(source: Parameters) -> list[Tensor]:
    tensors = source.parameters() if isinstance(source, nn.Module) else source
    tensors = [tensors] if isinstance(tensors, Tensor) else tensors
    return [upcast(parameter=x)[0] for x in tensors if x.requires_grad]


def l2_penalty(
    model_or_parameters: Parameters, *, squared: bool = True, weight: float = 1.0
) -> Tensor:
    """The sum of squares of the trainable parameters, or the sum of each tensor's norm."""
    squares = torch.stack([x.square().sum() for x in _trainable(model_or_parameters)])
    return weight * (squares if squared else safe.sqrt(squares)).sum()


def l1_penalty(model_or_parameters: Parameters, *, weight: float = 1.0) -> Tensor:
    """The sum of absolute values of the trainable parameters."""
    return weight * torch.stack([x.abs().sum() for x in _trainable(model_or_parameters)]).sum()
