"""Running a loss in another precision, whatever dtypes its constants and casts have."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from setpoint._torch import DISPATCH_MODE, OPERATOR_SCHEMA, DispatchMode, is_mutating
from setpoint.checks.running._tensors import map_tensors, named_tensors

PRIVATE_NAMES = (DISPATCH_MODE, OPERATOR_SCHEMA)  # What running in another precision needs.
HALF = (torch.float16, torch.bfloat16)
# On the CPU these are slow in half precision, or accumulate in it, unlike on a GPU.
_ACCUMULATING = ("convolution", "mm", "bmm", "addmm", "nll_loss", "mse_loss", "avg_pool")


def cast(tree: Any, dtype: torch.dtype) -> Any:
    """Convert the floating-point tensors in `tree`."""
    return map_tensors(lambda _, t: t.to(dtype) if t.is_floating_point() else t, tree)


def is_overflow(error: BaseException) -> bool:
    """Whether torch refused a constant, such as a fill of -1e9, that its type cannot hold."""
    return "without overflow" in str(error)


class _Float64(DispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func.is_view:
            return func(*args, **kwargs)
        if is_mutating(func):
            written = args[0]
            if isinstance(written, Tensor) and written.is_floating_point():
                args = (written, *cast(args[1:], written.dtype))
            return func(*args, **kwargs)
        if kwargs.get("dtype") in (torch.float32, *HALF):
            kwargs["dtype"] = torch.float64
        return func(*cast(args, torch.float64), **cast(kwargs, torch.float64))


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Every floating-point operation runs in float64."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Float64():
            yield
    finally:
        torch.set_default_dtype(default)


class HalfKernels(DispatchMode):
    """Stands in for the half-precision kernels that the CPU lacks.

    Like a GPU's, they accumulate in float32 and round the result. A float32 constant that
    meets a half tensor in a convolution is rounded, as `module.half()` would do.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        half = next((t.dtype for t in named_tensors(args).values() if t.dtype in HALF), None)
        if half is None or func.is_view or is_mutating(func):
            return func(*args, **kwargs)
        if not func.__name__.startswith(_ACCUMULATING):
            try:
                return func(*args, **kwargs)
            except RuntimeError as error:
                if is_overflow(error):
                    raise
        result = func(*cast(cast(args, half), torch.float32), **kwargs)
        # Autocast keeps cross-entropy in float32, so its count of pixels cannot overflow.
        return result if func.__name__.startswith("nll_loss2d_forward") else cast(result, half)
