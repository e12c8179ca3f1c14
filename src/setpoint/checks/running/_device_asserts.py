"""Keeping a probe's bad values from a GPU kernel that would assert on them.

Such an assert cannot be caught, and fails every later CUDA call of the process.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from setpoint import _torch
from setpoint.checks.running._precision import HALF
from setpoint.checks.running._tensors import map_tensors, named_tensors

_INDEX_DTYPES = (torch.int32, torch.int64)
# Besides those that take indices or draw samples, these kernels assert on their values.
_VALIDATING = ("binary_cross_entropy.", "_assert_async.")
_DEVICE_OPTIONS = ("device", "generator", "pin_memory")


def guard_against_asserts(inputs: Iterable[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """A context in which a value that a kernel refuses raises, as it does on the CPU."""
    devices = {tensor.device for tensor in inputs if not tensor.is_cpu}
    if _torch.find(_torch.DISPATCH_MODE) is not None:
        # A loss may move its inputs to the GPU by itself.
        needed = devices or torch.cuda.is_available()
        return Rehearsal() if needed else contextlib.nullcontext()
    if devices:
        raise RuntimeError(
            f"`check` cannot probe inputs on {devices.pop()} safely, because "
            f"{_torch.describe_missing(_torch.DISPATCH_MODE)}. Move the loss and its inputs to "
            "the CPU, or upgrade setpoint."
        )
    return contextlib.nullcontext()


class Rehearsal(_torch.DispatchMode):
    """Tries each operator that can assert on CPU copies, before it runs on the device."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = named_tensors([args, kwargs]).values()
        if any(map(_is_on_accelerator, tensors)) and _can_assert(func, tensors):
            copies, options = map_tensors(_copy_to_cpu, [args, kwargs])
            options |= {key: None for key in _DEVICE_OPTIONS if key in options}
            # What has no CPU kernel is beyond this guard.
            with contextlib.suppress(NotImplementedError):
                func(*copies, **options)
        return func(*args, **kwargs)


def _is_on_accelerator(tensor: Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def _can_assert(operator: Any, tensors: Iterable[Tensor]) -> bool:
    if operator.namespace != "aten" or operator.is_view or torch.Tag.pointwise in operator.tags:
        return False
    return (
        any(tensor.dtype in _INDEX_DTYPES for tensor in tensors)
        or torch.Tag.nondeterministic_seeded in operator.tags
        or operator.__name__.startswith(_VALIDATING)
    )


def _copy_to_cpu(_: str, tensor: Tensor) -> Tensor:
    # The CPU lacks some half-precision kernels.
    return tensor.to("cpu", torch.float32 if tensor.dtype in HALF else tensor.dtype, copy=True)
