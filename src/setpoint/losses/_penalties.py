"""Penalties on a model's parameters."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from setpoint.losses import safe
from setpoint.losses._arguments import Weight, broadcast, cast, check_tensor, check_weight
from setpoint.losses._fast import may_fuse, plain_gradients
from setpoint.losses._modes import is_batched
from setpoint.losses._module import HoldsOptions
from setpoint.losses._selection import nonzero

Parameters = nn.Module | Tensor | Iterable[Tensor] | Mapping[str, Tensor]
_Kind = Literal["absolute", "squared", "norm"]

# Tensors up to this size are joined into one, since each operation costs more than its arithmetic.
_JOIN_UP_TO = 8_192
# A dot product needs no temporary, but adds up in sequence and so loses precision beyond this.
_DOT_UP_TO = 65_536


def l2_penalty(
    model_or_parameters: Parameters, *, squared: bool = True, weight: Weight = None
) -> Tensor:
    """The sum of the squares of the trainable parameters.

    Args:
        model_or_parameters: A module, a tensor, or an iterable or dict of tensors. Frozen
            parameters are left out. Sharded ones count in full, so every rank must make the call.
        squared: If False, sum each tensor's Euclidean norm instead (the group lasso).
        weight: A number or scalar tensor to multiply by.
    """
    return _penalty(model_or_parameters, "squared" if squared else "norm", weight)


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
    tensors = [_prepared(x) for x in given if x.requires_grad or not isinstance(x, nn.Parameter)]
    if not tensors:
        total = torch.zeros((), device=given[0].device if given else None)
    elif may_fuse() and _can_fuse(tensors):
        total = _FusedPenalty.apply(kind, *tensors)
    else:
        total = _plain(kind, tensors)
    return total if weight is None else total * weight


def _tensors(source: Parameters) -> Sequence[Tensor]:
    if isinstance(source, nn.Module):
        return list(source.parameters())
    if isinstance(source, Tensor):
        return [source]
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


def _prepared(tensor: Any) -> Tensor:
    if not _is_ordinary(tensor) and _mesh(tensor) is not None:
        # This moves nothing, but its backward shards the gradient as the parameter is. Otherwise
        # one with fewer rows than there are ranks gets a replicated gradient, which FSDP2 rejects.
        tensor = tensor.redistribute(placements=tensor.placements)
    if tensor.dtype == torch.float32:
        return tensor
    if tensor.dtype.is_complex:
        return tensor.abs()
    return cast(tensor, torch.promote_types(tensor.dtype, torch.float32))


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether it is not a subclass, such as the shard of a distributed tensor."""
    return type(tensor) is nn.Parameter or type(tensor) is Tensor


def _mesh(tensor: Tensor) -> object:
    """The device mesh of a distributed tensor, or None."""
    return getattr(tensor, "device_mesh", None)


def _can_fuse(tensors: Sequence[Tensor]) -> bool:
    kinds = {(x.device, x.dtype, x.requires_grad and _is_ordinary(x)) for x in tensors}
    return kinds == {(tensors[0].device, tensors[0].dtype, True)}


def _to_join(kind: _Kind, tensors: Sequence[Tensor]) -> list[bool]:
    return [kind != "norm" and 0 < x.numel() <= _JOIN_UP_TO for x in tensors]


def _plain(kind: _Kind, tensors: Sequence[Tensor]) -> Tensor:
    device, small, pieces = tensors[0].device, [], []
    for tensor, flag in zip(tensors, _to_join(kind, tensors), strict=True):
        if flag and _is_ordinary(tensor):
            small.append(tensor.reshape(-1).to(device))
        else:
            pieces.append(tensor)
    if small:
        pieces.append(torch.cat(small))
    # After a forward, FSDP2 leaves some parameters whole and others sharded.
    by_mesh: dict[object, list[Tensor]] = {}
    for piece in pieces:
        by_mesh.setdefault(_mesh(piece), []).append(_sum(kind, piece).to(device))
    totals = []
    for mesh, group in by_mesh.items():
        sums: Any = torch.stack(group)
        sums = sums if mesh is None else sums.full_tensor()
        totals.append((safe.sqrt(sums) if kind == "norm" else sums).sum())
    return sum(totals[1:], totals[0])


def _sum(kind: _Kind, tensor: Tensor) -> Tensor:
    return (tensor.abs() if kind == "absolute" else tensor.square()).sum()


class _FusedPenalty(torch.autograd.Function):
    """One node in the graph, in place of three for each tensor."""

    @staticmethod
    def forward(ctx: Any, kind: _Kind, *tensors: Tensor) -> Tensor:
        ctx.kind, ctx.joined = kind, _to_join(kind, tensors)
        pieces = [x for x, flag in zip(tensors, ctx.joined, strict=True) if not flag]
        if any(ctx.joined):
            pieces.append(_flatten_dense_tensors(list(compress(tensors, ctx.joined))))
        parts = torch.stack([_fused_sum(kind, x) for x in pieces])
        parts = parts.sqrt_() if kind == "norm" else parts
        ctx.save_for_backward(parts, pieces[-1], *tensors)
        return parts.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts, flat, *tensors = ctx.saved_tensors
        if torch.is_grad_enabled() or is_batched(grad):
            return None, *plain_gradients(lambda *x: _plain(ctx.kind, x), tensors, grad)
        if ctx.kind == "norm":
            return None, *map(torch.mul, tensors, (grad / nonzero(parts)).unbind())
        factor = grad if ctx.kind == "absolute" else 2 * grad

        def gradient(x: Tensor) -> Tensor:
            return x.sign().mul_(factor) if ctx.kind == "absolute" else x * factor

        small = list(compress(tensors, ctx.joined))
        split = iter(_unflatten_dense_tensors(gradient(flat), small) if small else ())
        pairs = zip(tensors, ctx.joined, strict=True)
        return None, *[next(split) if flag else gradient(x) for x, flag in pairs]


def _fused_sum(kind: _Kind, tensor: Tensor) -> Tensor:
    if kind == "absolute" or tensor.numel() > _DOT_UP_TO:
        return _sum(kind, tensor)
    flat = tensor.reshape(-1)
    return flat.dot(flat)


class _Penalty(HoldsOptions):
    def __init__(
        self, model_or_parameters: Parameters | None = None, *, weight: Weight = None
    ) -> None:
        super().__init__()
        check_weight(weight)
        self._hold(weight=weight)
        if model_or_parameters is not None and not isinstance(model_or_parameters, nn.Module):
            model_or_parameters = _tensors(model_or_parameters)
        # In a tuple, the model does not become a submodule and enter `state_dict` twice.
        self._source = (model_or_parameters,)

    def forward(
        self, model_or_parameters: Parameters | None = None, *, weight: Weight = None
    ) -> Tensor:
        """Compute the penalty. What is given here replaces what the module was built with."""
        source = self._source[0] if model_or_parameters is None else model_or_parameters
        if source is None:
            raise ValueError(
                "model_or_parameters is missing. Pass it when you build or call the penalty."
            )
        return self.function(source, **self._options(weight=weight))


class L2Penalty(_Penalty):
    """`l2_penalty` as a module. Give it the model when you build it or when you call it."""

    function = staticmethod(l2_penalty)

    def __init__(
        self,
        model_or_parameters: Parameters | None = None,
        *,
        squared: bool = True,
        weight: Weight = None,
    ) -> None:
        super().__init__(model_or_parameters, weight=weight)
        self._hold(squared=squared)


class L1Penalty(_Penalty):
    """`l1_penalty` as a module. Give it the model when you build it or when you call it."""

    function = staticmethod(l1_penalty)
