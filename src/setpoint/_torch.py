"""Every private torch name that setpoint uses, each pinned by `tests/test_torch_names.py`.

Importing this module must succeed whichever of them torch has dropped.
"""

import ctypes
import functools
import gc
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from setpoint._messages import SetpointWarning


@functools.cache
def find(name: str) -> Any:
    """What `module:attribute` names, or None if this torch has no such thing."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


# For the losses.


def holds(assertion: Tensor) -> bool:
    """Whether torch's assertion on a tensor passes. Only a CPU makes it at once."""
    try:
        torch._assert_async(assertion)
    except RuntimeError:
        return False
    return True


def _guard(name: str) -> Callable[..., bool]:
    """A test that guards a fast path. If torch lacks it, a yes selects the plain formula."""

    def assume_yes(*_: Tensor) -> bool:
        message = f"This torch has no `{name}`, so the losses run more slowly. Upgrade setpoint."
        warnings.warn(message, SetpointWarning, stacklevel=1)
        return True

    return find(name) or assume_yes


are_transforms_active = _guard("torch:_C._are_functorch_transforms_active")
is_legacy_batched = _guard("torch:_C._functorch.is_legacy_batchedtensor")

FSDP1_MARK = "torch.distributed.fsdp._common_utils:FSDP_FLATTENED"


def has_fsdp1_shard(tensors: Iterable[Tensor]) -> bool:
    """Whether `FullyShardedDataParallel` has flattened any of `tensors`."""
    mark = "_fsdp_flattened"
    fsdp = None if torch.compiler.is_compiling() else sys.modules.get("torch.distributed.fsdp")
    if hasattr(fsdp, "FullyShardedDataParallel") and find(FSDP1_MARK) != mark:
        message = f"On torch {torch.__version__}, FSDP1's shards go unnoticed. Upgrade setpoint."
        warnings.warn(message, SetpointWarning, stacklevel=1)
    return any(hasattr(tensor, mark) for tensor in tensors)


# For the objective.


def version_counter(tensor: Tensor) -> int | None:
    """How many times `tensor` has been written in place, or None if that is unknown."""
    return getattr(tensor, "_version", None)


def is_replica(module: nn.Module) -> bool:
    """Whether `module` is one of the shallow copies that `nn.DataParallel` calls."""
    return "_is_replica" in module.__dict__


SHAPE_INFERENCE = "torch.distributed.pipelining.stage:PipelineStage._backward_metadata_inference"


def is_inferring_shapes() -> bool:
    """Whether a pipeline stage is calling its loss on uninitialised memory, to learn the shapes."""
    return is_called_from(SHAPE_INFERENCE)


def is_called_from(function: str) -> bool:
    """Whether a function named `module:attribute` is among the callers."""
    module, _, attribute = function.partition(":")
    if torch.compiler.is_compiling() or module not in sys.modules:
        return False
    name = attribute.rpartition(".")[2]
    return any(frame.f_code.co_name == name for frame, _ in traceback.walk_stack(sys._getframe()))


# For the checker. A probe that needs a missing name fails, and the report says so.

DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"


def view_base(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "_base", None)


def is_in_custom_forward() -> bool:
    """`Function.apply` switches forward-mode gradients off, as otherwise only inference does."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_mutating(operator: Any) -> bool:
    """Whether an ATen operator writes to one of its arguments."""
    return operator._schema.is_mutable


class DispatchMode(find(DISPATCH_MODE) or object):  # type: ignore[misc]
    """Sees each ATen operator while it is active."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Skipping would import the compiler, which takes longer than a whole check.
        return False


def is_compiler_loaded() -> bool:
    """Whether anything can have been compiled. Asking through `torch.compiler` would load it."""
    return "torch._dynamo" in sys.modules


# For measuring gradients. Where one of these fails, a goal goes unmeasured, with a warning.

BUILTIN_NODES = "torch:_C._functions"
NO_TORCH_FUNCTION = "torch:_C.DisableTorchFunction"
NO_AUTOCAST = "torch:_C._DisableAutocast"
NO_DISPATCH_MODES = "torch.utils._python_dispatch:_disable_current_modes"
DISABLE_COMPILER = "torch:_disable_dynamo"  # the public name loads the compiler when it decorates
never_compiled = find(DISABLE_COMPILER) or torch.compiler.disable
_shows_unpack_hook = find("torch:_C._autograd.SavedTensor.unpack_hook") is not None

# Functions that return their last arguments unchanged, to be told when backward gets there.
wrappers = {
    "torch.nn.modules._functions.BackwardHookFunction",
    "torch.nn.parallel.distributed._DDPSink",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group.RegisterPostBackwardFunction",
    "deepspeed.runtime.zero.parameter_offload.PreBackwardFunctionForModule",
    "deepspeed.runtime.zero.parameter_offload.PostBackwardFunctionModule",
}
copy_nodes = {"ToCopyBackward0", "CloneBackward0", "AliasBackward0"}
split_nodes = {"UnbindBackward0", "SplitBackward0", "SplitWithSizesBackward0"}


def without_autocast() -> AbstractContextManager:
    """Switch autocast off on every kind of device."""
    return find(NO_AUTOCAST)()


@contextmanager
def without_modes() -> Iterator[None]:
    """Hide operations from `__torch_function__`, and from modes such as a FLOP counter."""
    with find(NO_TORCH_FUNCTION)(), find(NO_DISPATCH_MODES)():
        yield


def builtin_node_name(node: Any) -> str | None:
    """The name of an autograd node that is torch's own C++, and None for any other."""
    return _builtin_name(type(node))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)  # bounded, since some libraries define a Function at each call
def _builtin_name(kind: type) -> str | None:
    return kind.__name__ if getattr(find(BUILTIN_NODES), kind.__name__, None) is kind else None


def node_function(node: Any) -> type:
    """The custom `autograd.Function` that put `node` in a graph."""
    return node._forward_cls


def is_compiled_node(node: Any) -> bool:
    """Whether `node` is the backward of a `torch.compile` region."""
    return hasattr(getattr(node, "_forward_cls", None), "_aot_id")


def split_place(node: Any, part: int) -> tuple[int, int]:
    """For one of the `split_nodes`, the axis, and the index at which `part` begins along it."""
    dim = ctypes.c_int64(node._saved_dim).value  # a negative axis is shown as unsigned
    if sizes := getattr(node, "_saved_split_sizes", None):
        return dim, sum(sizes[:part])
    return dim, part * getattr(node, "_saved_split_size", 1)


def gradient_metadata(node: Any) -> Any:
    """The `shape`, `dtype` and `device` of each gradient that `node` takes."""
    return node._input_metadata


def sequence_number(node: Any) -> int:
    """Higher for a node that its thread made later, and highest for a leaf's."""
    return node._sequence_nr()


def saved_tensors(node: Any) -> list[Tensor] | None:
    """What `node` saved for backward, or None if reading it would run a saved-tensor hook."""
    tensors = []
    for raw, unpacked in _saved_attributes(type(node)):  # type: ignore[arg-type]
        if _shows_unpack_hook:
            if any(x is not None and x.unpack_hook for x in _as_tuple(getattr(node, raw))):
                return None
            saved = getattr(node, unpacked)
        else:  # torch 2.6
            try:
                saved = call_without_python(getattr, node, unpacked)
            except PythonCalledError:
                return None
        tensors += [x for x in _as_tuple(saved) if x is not None]
    return tensors


@functools.lru_cache(maxsize=1024)
def _saved_attributes(kind: type) -> list[tuple[str, str]]:
    if issubclass(kind, torch.autograd.function.BackwardCFunction):
        return [("_raw_saved_tensors", "saved_tensors")]
    return [
        (name, name.removeprefix("_raw")) for name in dir(kind) if name.startswith("_raw_saved_")
    ]


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


class PythonCalledError(Exception):
    """C++ code was about to run a Python function."""


def call_without_python(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call C++ code, and stop it before the first line of any Python that it calls."""

    def refuse(*_: Any) -> None:
        raise PythonCalledError

    tracer, collecting = sys.gettrace(), gc.isenabled()
    gc.disable()  # a finaliser would be stopped too
    sys.settrace(refuse)
    try:
        return function(*arguments)
    finally:
        sys.settrace(tracer)
        if collecting:
            gc.enable()
