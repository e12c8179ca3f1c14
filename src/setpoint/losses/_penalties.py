"""Penalties on a model's parameters."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from setpoint._torch import has_fsdp1_shard
from setpoint._validate import flag
from setpoint.losses import safe
from setpoint.losses._core.arguments import Weight, broadcast, check_tensor, check_weight, upcast
from setpoint.losses._core.execution import is_ordinary, is_plain_eager
from setpoint.losses._core.modules import Loss

Parameters = nn.Module | Tensor | Iterable[Tensor] | Mapping[str, Tensor]
_Kind = Literal["absolute", "squared", "norm"]

# Tensors up to this size are joined into one, since each operation costs more than its arithmetic.
_JOIN_UP_TO = 8_192


def l2_penalty(
    model_or_parameters: Parameters, *, squared: bool = True, weight: Weight = None
) -> Tensor:
    """The sum of the squares of the trainable parameters.

    Args:
        model_or_parameters: A module, a tensor, or an iterable or dict of tensors. Frozen
            parameters are left out. FSDP2's count in full, so every rank must make the call.
            Those that ZeRO-3 or FSDP1 has partitioned are refused.
        squared: If False, sum each tensor's Euclidean norm instead (the group lasso).
        weight: A number or scalar tensor to multiply by.
    """
    return _penalty(model_or_parameters, "squared" if flag(squared, "squared") else "norm", weight)


def l1_penalty(model_or_parameters: Parameters, *, weight: Weight = None) -> Tensor:
    """The sum of the absolute values of the trainable parameters. See `l2_penalty`."""
    return _penalty(model_or_parameters, "absolute", weight)


def _penalty(source: Parameters, kind: _Kind, weight: Weight) -> Tensor:
    check_weight(weight)
    if isinstance(weight, Tensor):
        broadcast("weight", weight, ())
    given = _tensors(source)
    # Only a parameter can be frozen. Other tensors also lose `requires_grad` under `no_grad`,
    # `vmap` and `jvp`.
    counted = [x for x in given if x.requires_grad or not isinstance(x, nn.Parameter)]
    _check_not_partitioned(counted)
    if counted:
        total = _total(kind, [_prepared(x) for x in counted])
    else:
        total = torch.zeros((), dtype=torch.float32, device=given[0].device if given else None)
    return total if weight is None else total * weight


def _tensors(source: Parameters) -> Sequence[Tensor]:
    if isinstance(source, nn.Module):
        return list(source.parameters())
    if isinstance(source, Tensor) or not isinstance(source, Iterable):
        source = [source]
    tensors = list(source.values() if isinstance(source, Mapping) else source)
    if not tensors:
        raise ValueError(
            "model_or_parameters is empty. An iterator such as `model.parameters()` can be used "
            "only once: pass the model, or a list."
        )
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            check_tensor("Each item of model_or_parameters", tensor)
    return tensors


def _check_not_partitioned(tensors: Sequence[Any]) -> None:
    in_zero3 = any(hasattr(x, "ds_numel") and x.ds_numel != x.numel() for x in tensors)
    if in_zero3 or has_fsdp1_shard(tensors):
        raise ValueError(
            f"model_or_parameters is partitioned by {'ZeRO-3' if in_zero3 else 'FSDP1'}, so a "
            "penalty would miss the values that this rank does not hold. Use the optimizer's "
            "weight_decay, or train with ZeRO-2 or FSDP2 (`fully_shard`)."
        )


def _prepared(tensor: Any) -> Tensor:
    if not is_ordinary(tensor) and hasattr(tensor, "device_mesh"):
        # This moves nothing, but its backward shards the gradient as the parameter is. Otherwise
        # one with fewer rows than there are ranks gets a replicated gradient, which FSDP2 rejects.
        tensor = tensor.redistribute(placements=tensor.placements)
    if tensor.dtype.is_floating_point:
        return tensor
    return tensor.abs() if tensor.dtype.is_complex else tensor.float()


def _total(kind: _Kind, tensors: Sequence[Tensor]) -> Tensor:
    device, small, pieces = tensors[0].device, [], []
    for tensor in tensors:
        if kind != "norm" and 0 < tensor.numel() <= _JOIN_UP_TO and is_ordinary(tensor):
            small.append(tensor.flatten().to(device))
        else:
            pieces.append(tensor)
    if small:
        pieces.append(torch.cat(small))
    # After a forward, FSDP2 leaves some parameters whole and others sharded.
    by_mesh: dict[object, list[Tensor]] = {}
    for piece in pieces:
        if piece.dtype.itemsize < 4 and piece.requires_grad and is_plain_eager():
            # So that no float32 copy of a half-precision model is kept for backward.
            part = checkpoint(_sum, kind, piece, use_reentrant=False, preserve_rng_state=False)
        else:
            part = _sum(kind, piece)
        by_mesh.setdefault(getattr(piece, "device_mesh", None), []).append(part.to(device))
    totals = []
    for mesh, group in by_mesh.items():
        sums: Any = torch.stack(group)
        sums = sums if mesh is None else sums.full_tensor()
        totals.append((safe.sqrt(sums) if kind == "norm" else sums).sum())
    return sum(totals[1:], totals[0])


def _sum(kind: _Kind, tensor: Tensor) -> Tensor:
    (tensor,) = upcast(tensor=tensor)
    return (tensor.abs() if kind == "absolute" else tensor.square()).sum()


class _Penalty(Loss):
    def __init__(self, model_or_parameters: Parameters | None = None, **options: Any) -> None:
        super().__init__(**options)
        if model_or_parameters is not None and not isinstance(model_or_parameters, nn.Module):
            model_or_parameters = _tensors(model_or_parameters)
        # In a tuple, the model does not become a submodule and enter `state_dict` twice.
        self._source = (model_or_parameters,)

    def forward(self, model_or_parameters: Parameters | None = None, **given: Any) -> Tensor:
        source = self._source[0] if model_or_parameters is None else model_or_parameters
        if source is None:
            raise ValueError(
                "model_or_parameters is missing. Pass it when you build or call the penalty."
            )
        return self.function(source, **self._options(given))


class L2Penalty(_Penalty, function=l2_penalty):
    """Give `L2Penalty` the model when you build it or when you call it."""


class L1Penalty(_Penalty, function=l1_penalty):
    """Give `L1Penalty` the model when you build it or when you call it."""
