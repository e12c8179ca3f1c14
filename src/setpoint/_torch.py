"""Every private torch name that setpoint uses, each pinned by `tests/test_torch_names.py`.

Importing this module must succeed whichever of them torch has dropped.
"""

import pkgutil
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from setpoint._messages import SetpointWarning


def find(name: str) -> Any:
    """What `module:attribute` names, or None if this torch has no such thing."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return None


def describe_missing(name: str) -> str:
    return f"torch {torch.__version__} has no `{name.replace(':', '.')}`"


# For the losses. Each guards a fast path, and answering yes selects the plain formula.


def _guard(name: str) -> Callable[..., bool]:
    def assume_yes(*_: Tensor) -> bool:
        message = f"{describe_missing(name)}, so the losses run more slowly. Upgrade setpoint."
        warnings.warn(message, SetpointWarning, stacklevel=1)
        return True

    return find(name) or assume_yes


are_transforms_active = _guard("torch:_C._are_functorch_transforms_active")
is_legacy_batched = _guard("torch:_C._functorch.is_legacy_batchedtensor")


# For the checker, which skips each probe whose names it cannot `find`, and reports that.

VERSION_COUNTER = "torch:Tensor._version"
VIEW_BASE = "torch:Tensor._base"
NODE_CLASS = "torch.autograd:Function._backward_cls"
DISPATCH_MODE = "torch.utils._python_dispatch:TorchDispatchMode"
OPERATOR_SCHEMA = "torch:ops.aten.add_.Tensor._schema.is_mutable"


def version_counter(tensor: Tensor) -> int | None:
    """How many times `tensor` has been written in place, or None if that is unknown."""
    return getattr(tensor, "_version", None)


def view_base(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "_base", None)


def module_registries(module: nn.Module) -> list[Any]:
    """The dicts that hold a module's parameters, buffers and submodules.

    They give a change its usual name. Without them it is still undone, by way of `vars`.
    """
    return [getattr(module, name, {}) for name in ("_parameters", "_buffers", "_modules")]


def node_class(function: type[torch.autograd.Function]) -> type | None:
    """The type of the nodes that `function` puts in a graph."""
    return getattr(function, "_backward_cls", None)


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
