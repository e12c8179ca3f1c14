"""The model's outputs, taken from the forward pass that a parent trainer makes for its own loss."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn

FUSED_HEAD = "fused_lm_head"  # TRL's option for scoring the labels without building the logits


class ForwardPass:
    """The first call of `model` that a loss can come from. `keep` is its forward hook."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._needs_grad = model, torch.is_grad_enabled()
        self._args: tuple = ()
        self._kwargs: dict[str, Any] = {}
        self.returned: Any = None

    def keep(self, model: nn.Module, args: tuple, kwargs: dict[str, Any], returned: Any) -> None:
        # A pass without grad is for a reference, such as the model with its adapters off.
        if self.returned is None and torch.is_grad_enabled() == self._needs_grad:
            self._args, self._kwargs, self.returned = args, kwargs, returned

    @cached_property
    def unfused(self) -> Any:
        """What the call returns without a fused head. If it had one, this is a second pass."""
        if not self._kwargs.get(FUSED_HEAD):
            return self.returned
        left_out = (FUSED_HEAD, "labels", "shift_labels")
        kwargs = {key: value for key, value in self._kwargs.items() if key not in left_out}
        return self._model(*self._args, **kwargs)


class Outputs(dict):
    """A pass's outputs with a trainer's `loss`: by attribute, key or position, as `ModelOutput`."""

    def __init__(self, forward: ForwardPass, loss: torch.Tensor) -> None:
        returned = forward.returned
        fields = returned if isinstance(returned, Mapping) else {"output": returned}
        super().__init__({"loss": loss} | {key: x for key, x in fields.items() if key != "loss"})
        self._forward = forward

    def __missing__(self, key: str | int) -> Any:
        return tuple(self.values())[key] if isinstance(key, int) else self._forward.unfused[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self:
            return self[name]
        returned = self._forward.returned  # its fields that are None are not among its keys
        return getattr(returned if hasattr(returned, name) else self._forward.unfused, name)
