"""The objective's tensors on the training device, and their journey to the host."""

import math
from array import array
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

LOSS, VALUE, GRADIENTS = 0, 1, 2  # channels; those from GRADIENTS on exist only where needed


class Meter:
    """The weights that a call reads, and the running sums that it adds to.

    These are not buffers, so casts, FSDP and DDP's buffer broadcast cannot reach them. They are
    separate tensors because compiled code that reads and writes one tensor gets wrong gradients.
    """

    def __init__(self, names: Sequence[str], channels: int, device: torch.device) -> None:
        dtype = torch.float32 if device.type == "mps" else torch.float64
        self.weights = torch.zeros(len(names), dtype=dtype, device=device)
        self.device = device
        self.tally = self.weights.new_zeros(2, channels, len(names))  # sums, then counts
        self._sums, self._counts = self.tally[0], self.tally[1]
        self._names = names
        # Ranks pool by name: rules that were built from a set have another order on each.
        self._by_name = torch.tensor([names.index(name) for name in sorted(names)], device=device)
        self._is_sum = self.weights.new_tensor([1.0, 0.0]).view(2, 1, 1)
        self._is_count = 1 - self._is_sum

    def to(self, device: torch.device) -> "Meter":
        """This meter's contents on `device`."""
        if device == self.device:
            return self
        moved = Meter(self._names, self.tally.shape[1], device)
        moved.weights.copy_(self.weights)
        moved.tally.copy_(self.tally)
        return moved

    def record(self, values: Tensor, counts: Tensor | None, channels: slice | None = None) -> None:
        """Add `values`, which broadcast to (channels, terms), leaving out non-finite ones."""
        # 0 * inf and 0 * NaN are NaN, so a bad value spoils its count too, and both are dropped.
        sample = torch.addcmul(self._is_count, self._is_sum, values)
        if counts is not None:
            sample.mul_(counts)
        tally = self.tally if channels is None else self.tally[:, channels]
        tally.add_(sample.nan_to_num_(0.0, 0.0, 0.0))

    def means(self) -> Tensor:
        """What this process recorded since the last `send`: (channels, terms), NaN for nothing."""
        return torch.div(self._sums, self._counts)

    def send(self, group: "dist.ProcessGroup | None") -> "Parcel":
        """Pool the tally over ranks, start its means towards the host, and clear it."""
        if dist.is_available() and dist.is_initialized():
            self._pool(group)
        parcel = Parcel(self.means())
        self.tally.zero_()
        return parcel

    def set_weights(self, weights: Sequence[float]) -> None:
        staged = torch.frombuffer(array("d", weights), dtype=torch.float64)
        if self.weights.is_cuda:
            self.weights.copy_(staged.pin_memory(), non_blocking=True)
        else:
            self.weights.copy_(staged)

    def _pool(self, group: "dist.ProcessGroup | None") -> None:
        packed = self.tally.index_select(2, self._by_name)
        if packed.is_cpu and dist.get_backend(group) == "nccl":  # no term has come here yet
            packed = packed.cuda()
        dist.all_reduce(packed, group=group)
        self.tally.index_copy_(2, self._by_name, packed.to(self.device))


class Parcel:
    """Means on their way to the host. Opening it a step later does not stall a GPU."""

    def __init__(self, means: Tensor) -> None:
        self._arrival: torch.cuda.Event | None = None
        if means.is_cuda:
            stream = torch.cuda.current_stream(means.device)
            means = means.to("cpu", non_blocking=True)
            self._arrival = stream.record_event()
        self._means = means

    @classmethod
    def empty(cls, channels: int, terms: int) -> "Parcel":
        return cls(torch.full((channels, terms), math.nan, dtype=torch.float64, device="cpu"))

    def tensor(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._means
