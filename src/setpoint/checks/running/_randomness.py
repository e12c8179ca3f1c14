"""Saving and restoring the global random generators."""

import random
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class RandomState:
    """The global generators of torch, Python and NumPy, as they are now."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        # NumPy 2 loads `random` on first use, which may be inside the loss.
        self._numpy = getattr(sys.modules.get("numpy"), "random", None)
        self._devices = [device for device in devices if device.type != "cpu"]
        self._states = self._read()

    def _read(self) -> tuple[Any, Any, list[Tensor]]:
        accelerators = [torch.get_device_module(d).get_rng_state(d) for d in self._devices]
        numpy = self._numpy.get_state() if self._numpy else None
        return random.getstate(), numpy, [torch.get_rng_state(), *accelerators]

    def advanced(self) -> bool:
        (python, numpy, tensors), (old_python, old_numpy, old_tensors) = self._read(), self._states
        return (
            python != old_python
            or (numpy is not None and (numpy[1][0], numpy[2:]) != (old_numpy[1][0], old_numpy[2:]))
            or not all(map(torch.equal, tensors, old_tensors))
        )

    def restore(self) -> None:
        python, numpy, (cpu, *accelerators) = self._states
        random.setstate(python)
        if self._numpy:
            self._numpy.set_state(numpy)
        torch.set_rng_state(cpu)
        for device, state in zip(self._devices, accelerators, strict=True):
            torch.get_device_module(device).set_rng_state(state, device)
