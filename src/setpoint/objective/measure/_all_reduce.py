"""The step's one all-reduce, on a kind of device that every rank agrees on."""

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """Adds up a tensor over ranks, one of which may still hold it on the CPU.

    That is so on a rank that has had no term yet. If its group has one backend for the CPU and
    another for the accelerator, it would wait for ever on the wrong one. So such a group uses the
    CPU's until some rank says, in the same all-reduce, that it is on the accelerator.
    """

    _on_accelerator = False

    def add_up(self, tensor: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
        """The sum, on the device of `tensor`, which it may overwrite."""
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
