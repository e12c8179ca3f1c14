"""Modes that change how each operator runs: in another precision, or on the CPU first."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from setpoint._torch import DispatchMode, is_mutating
from setpoint.checks.running._tensors import map_tensors, named_tensors

HALF = (torch.float16, torch.bfloat16)
# On the CPU these are slow in half precision, or accumulate in it, unlike on a GPU.
_ACCUMULATING = ("convolution", "mm", "bmm", "addmm", "nll_loss", "mse_loss", "avg_pool")
# Besides those that take indices or draw samples, these GPU kernels assert on their values.
_VALIDATING = ("binary_cross_entropy.", "_assert_async.")
OVERFLOW = "without overflow"  # In torch's refusal of a constant, such as -1e9 in float16.


def cast(tree: Any, dtype: torch.dtype) -> Any:
    """Convert the floating-point tensors in `tree`."""
    return map_tensors(lambda _, t: t.to(dtype) if t.is_floating_point() else t, tree)


class _Float64(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if func.is_view or is_mutating(func):
            if isinstance(args[0], Tensor) and args[0].is_floating_point():
                args = (args[0], *cast(args[1:], args[0].dtype))
            return func(*args, **kwargs)
        if kwargs.get("dtype") in (torch.float32, *HALF):
            kwargs = kwargs | {"dtype": torch.float64}
        return func(*cast(args, torch.float64), **cast(kwargs, torch.float64))


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Every floating-point operation runs in float64, whatever the loss's constants and casts."""
    with contextlib.ExitStack() as stack, _Float64():
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float64)
        yield


class HalfKernels(DispatchMode):
    """Stands in for the CPU's missing half kernels. Like a GPU's, they accumulate in float32."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        half = next((t.dtype for t in named_tensors(args).values() if t.dtype in HALF), None)
        if half is None or func.is_view or is_mutating(func):
            return func(*args, **kwargs)
        if not func.__name__.startswith(_ACCUMULATING):
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if OVERFLOW in str(error):
                    raise
        result = func(*cast(cast(args, half), torch.float32), **kwargs)
        # Autocast keeps cross-entropy in float32, so its count of pixels cannot overflow.
        return result if func.__name__.startswith("nll_loss2d_forward") else cast(result, half)


class Rehearsal(DispatchMode):
    """Tries operators on CPU copies first, since a GPU's assert fails every later CUDA call."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        tensors = list(named_tensors([args, kwargs]).values())
        if any(map(_is_on_accelerator, tensors)) and _can_assert(func, tensors):
            copies, options = map_tensors(_copy_to_cpu, [args, kwargs])
            options |= dict.fromkeys(options.keys() & {"device", "generator", "pin_memory"})
            with contextlib.suppress(NotImplementedError):  # It has no CPU kernel.
                func(*copies, **options)
        return func(*args, **kwargs)


def _is_on_accelerator(tensor: Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def _can_assert(operator: Any, tensors: list[Tensor]) -> bool:
    if operator.namespace != "aten" or operator.is_view or torch.Tag.pointwise in operator.tags:
        return False
    indexes = any(tensor.dtype in (torch.int32, torch.int64) for tensor in tensors)
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    return indexes or draws or operator.__name__.startswith(_VALIDATING)


def _copy_to_cpu(_: str, tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float32 if tensor.dtype in HALF else tensor.dtype, copy=True)
