"""Saving and restoring the global random generators of torch, Python and NumPy."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch


class RandomState:
    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._devices = [device for device in devices if device.type not in ("cpu", "meta")]
        self._states = self._read()

    def _read(self) -> list[Any]:
        accelerators = [torch.get_device_module(d).get_rng_state(d) for d in self._devices]
        return [random.getstate(), np.random.get_state(), torch.get_rng_state(), *accelerators]

    def advanced(self) -> bool:
        (python, numpy, *tensors), (old_python, old_numpy, *old) = self._read(), self._states
        same = (python, numpy[1][0], numpy[2:]) == (old_python, old_numpy[1][0], old_numpy[2:])
        return not (same and all(map(torch.equal, tensors, old)))

    def restore(self) -> None:
        python, numpy, cpu, *accelerators = self._states
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        for device, state in zip(self._devices, accelerators, strict=True):
            torch.get_device_module(device).set_rng_state(state, device)
