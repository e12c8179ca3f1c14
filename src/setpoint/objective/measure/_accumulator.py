"""The objective's tensors on the training device, and their journey to the host."""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from setpoint.objective._layout import Layout
from setpoint.objective._means import (
    GRADIENTS,
    PARAMETER_SUM,
    VALUE,
    Means,
    cell_count,
    channels_in,
    sketches_in,
)
from setpoint.objective.rules._rule import Array

if TYPE_CHECKING:
    from setpoint.objective.measure._batch import Batch

Group: TypeAlias = "dist.ProcessGroup | None"


class Accumulator:
    """The weights that a call reads, and the running sums that it adds to.

    These are not buffers, so casts, FSDP and DDP's buffer broadcast cannot reach them. They are
    separate tensors because compiled code that reads and writes one tensor gets wrong gradients.

    Attributes:
        tally: The sums, and the counts: (2, cells).
    """

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._columns, self._spans, self._on_accelerator = layout.columns, layout.spans, False
        # Ranks pool by name: rules that were built from a set have another order on each.
        places = np.argsort(sorted(range(len(layout.names)), key=layout.names.__getitem__))
        by_name = np.argsort(layout.by_column(places), kind="stable")
        cells = np.arange(cell_count(layout))
        channels, sketches = channels_in(cells, layout.columns), sketches_in(cells, layout.columns)
        parts = channels[:, by_name], sketches[:, by_name[by_name < sketches.shape[1]]]
        self._order = np.concatenate([part.ravel() for part in parts])
        blank = torch.zeros(2, len(cells), dtype=torch.float64, device="cpu")
        self._place(blank[0, : layout.columns], blank, device)

    def move(self, device: torch.device) -> None:
        """Go on, with the same contents, on `device`."""
        if device != self.device:
            self._place(self.weights.cpu(), self.tally.cpu(), device)

    def record_terms(self, batch: "Batch") -> None:
        """Add the batch's values, leaving out those that are not finite."""
        # A replica's are on another device, under `nn.DataParallel`.
        values = batch.values.to(self.device)
        counts = None if batch.counts is None else batch.counts.to(self.device)
        if batch.unmeasured:
            counts = torch.ones_like(self._terms[0]) * (1 if counts is None else counts)
            for slot in batch.unmeasured:
                counts[VALUE, self._spans[slot]].zero_()
        # 0 * inf and 0 * NaN are NaN, so a bad value spoils its count too, and both are dropped.
        sample = torch.addcmul(self._offsets, self._gains, values)
        self._terms.add_((sample if counts is None else sample * counts).nan_to_num_(0.0, 0.0, 0.0))
        self._terms.add_(self._attempt if counts is None else self._attempt * counts)

    def record_norms(self, norms: Tensor, counts: Tensor | None = None) -> None:
        """Add the finite ones of the norms and checksums (NORMS, columns), which it overwrites."""
        norms[:PARAMETER_SUM].square_()
        _add_finite(channels_in(self.tally, self._columns)[:, GRADIENTS:], norms, counts)

    def record_sketches(self, sketches: Tensor) -> None:
        """Likewise, of shape (SKETCHES, scalars)."""
        _add_finite(sketches_in(self.tally, self._columns), sketches, None)

    def means(self) -> Means:
        """What this process has recorded since the last `send`, with NaN for nothing."""
        means, arrival = torch.div(*self.tally), None
        if not means.is_cpu:
            in_background = _copies_in_background(self.device)
            means = means.to("cpu", non_blocking=in_background)
            if in_background:
                arrival = torch.accelerator.current_stream(self.device).record_event()
        return Means(means.numpy(), self._columns, arrival)

    def send(self, group: Group) -> Means:
        """Pool the tally over ranks, start its means towards the host, and clear it."""
        if dist.is_available() and dist.is_initialized():
            pooled = self._add_up(self.tally.index_select(1, self._by_name), group)
            self.tally.index_copy_(1, self._by_name, pooled)
        means = self.means()
        self.tally.zero_()
        return means

    def set_weights(self, weights: Array) -> None:
        self.weights.copy_(upload(torch.from_numpy(weights), self.weights))

    def host_tally(self) -> Array:
        return self.tally.cpu().double().numpy()

    def _add_up(self, tensor: Tensor, group: Group) -> Tensor:
        """The sum over ranks, of which one that has had no term yet still holds it on the CPU.

        With one backend for the CPU and another for the accelerator, that rank would wait for ever
        on the wrong one. So the CPU's is used until some rank says that it is on the accelerator.
        """
        backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
        has_two = "cpu" in backends and len(set(backends.values())) > 1
        if has_two and not self._on_accelerator:
            flat = tensor.cpu().double().flatten()
            sent = torch.cat([flat, flat.new_tensor([not tensor.is_cpu])])
            dist.all_reduce(sent, group=group)
            self._on_accelerator = bool(sent[-1])
            return sent[:-1].view_as(tensor).to(tensor.dtype).to(tensor.device)
        sent = tensor
        if tensor.is_cpu and (has_two or "cpu" not in backends):
            sent = tensor.to(torch.accelerator.current_accelerator())
        elif tensor.device.type not in backends:
            sent = tensor.cpu()
        dist.all_reduce(sent, group=group)
        return sent.to(tensor.device)

    def _place(self, weights: Tensor, tally: Tensor, device: torch.device) -> None:
        """Copy `weights` and `tally` from the CPU. Casts happen there, where float64 exists."""
        dtype = torch.float64 if _has_float64(device) else torch.float32
        self.weights, self.tally = (x.to(dtype).to(device, copy=True) for x in (weights, tally))
        self.device = self.weights.device
        self._terms = channels_in(self.tally, self._columns)[:, :GRADIENTS]
        self._by_name = torch.tensor(self._order, device=device)
        # A finite value adds itself to LOSS and VALUE, and 1 to FINITE, which counts every attempt.
        constants = [[1, 1, 0], [0, 0, 0]], [[0, 0, 1], [1, 1, 0]], [[0, 0, 0], [0, 0, 1]]
        self._gains, self._offsets, self._attempt = (
            self.tally.new_tensor(x)[..., None] for x in constants
        )


def upload(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` with the dtype and device of `like`. A GPU does not wait for one from the host."""
    if not tensor.is_cpu or like.is_cpu or torch.compiler.is_compiling():
        return tensor.to(like)
    tensor = tensor.to(like.dtype)  # here, where float64 exists
    if not _copies_in_background(like.device):
        return tensor.to(like.device)
    return tensor.contiguous().pin_memory().to(like.device, non_blocking=True)


def _add_finite(cells: Tensor, values: Tensor, counts: Tensor | None) -> None:
    sample = torch.stack([values, 1 + 0 * values])
    cells.add_((sample if counts is None else sample * counts).nan_to_num_(0.0, 0.0, 0.0))


def _has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return torch.xpu.get_device_properties(device).has_fp64
    return device.type != "mps"


def _copies_in_background(device: torch.device) -> bool:
    """Whether `device` has streams, and pinned memory that outlives a copy. MPS's does not."""
    accelerator = torch.accelerator.is_available() and torch.accelerator.current_accelerator()
    return bool(accelerator) and device.type == accelerator.type != "mps"  # type: ignore[union-attr]
