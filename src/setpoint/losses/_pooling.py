"""The gradient of a pooled batch from the means of its parts."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, distributed

from setpoint.losses._core.constants import on_device


def pooling_factors(
    masks: Tensor | float | Iterable[Tensor | float],
    *,
    group: "distributed.ProcessGroup | None" = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """What to multiply each local mean by, so that the gradient is that of the pooled batch.

    A mean of means overweights the micro-batches and ranks that have few valid elements. The
    factor is `local count * ranks / pooled count`: it expects gradients to be summed over
    micro-batches and averaged over ranks, as DDP and FSDP do. Do not also divide by the number
    of micro-batches.

    It is exact for losses that are a mean over elements, and not for those that pool the batch
    in another way (RMSE, SILog, berHu's threshold). Every rank of `group` must call it, even
    with nothing valid. It makes one all-reduce and does not wait for the device.

    Args:
        masks: For each micro-batch of one optimizer step, its boolean mask (at the loss's full
            shape) or its count of valid elements. Without accumulation, pass just one.
        group: The ranks that average their gradients. By default, all of them.
        device: Where to count and reduce. By default, where the masks are; NCCL needs a GPU.

    Returns:
        One factor for each micro-batch, or a scalar if one mask was given. All are 0 if nothing
        is valid anywhere.
    """
    single = isinstance(masks, (Tensor, float, int, Real))
    given: list[Any] = [masks] if single else list(masks)  # type: ignore[arg-type]
    devices = [x.device for x in given if isinstance(x, Tensor)]
    if device is None and devices:
        device = max(devices, key=lambda place: place.type != "cpu")
    # One dtype on every rank, whether it was given masks, counts or nothing.
    dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    counts = torch.empty(0, dtype=dtype, device=device)
    if given:
        counts = torch.stack([_count(mask, counts) for mask in given])
    pooled, ranks = counts.sum(), 1
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(pooled, group=group)
        ranks = distributed.get_world_size(group)
    factors = counts * ranks / (pooled + (pooled == 0))
    return factors[0] if single else factors


def _count(mask: Any, like: Tensor) -> Tensor:
    if isinstance(mask, (float, int, Real)):
        return like.new_full((), float(mask))
    count = mask.detach() if isinstance(mask, Tensor) else torch.as_tensor(mask)
    if count.dtype == torch.bool:
        count = count.count_nonzero()
    elif count.ndim:
        raise TypeError(
            f"masks must hold boolean masks or single counts, got a {count.dtype} tensor of shape "
            f"{tuple(count.shape)}. For a depth map, pass `setpoint.depth.valid(target)`."
        )
    return on_device(count, like)
