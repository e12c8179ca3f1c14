"""The bases of the loss modules."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from setpoint.losses._core.arguments import Reduction, Weight, check_reduction, check_weight


class HoldsOptions(nn.Module):
    """Holds a function's options as attributes. Tensors among them become buffers."""

    function: Callable[..., Tensor]
    _option_names: tuple[str, ...] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # torch.compile allows eight variants of each code object, so losses that inherited one
        # `forward` would use up each other's allowance.
        if "forward" not in vars(cls) and isinstance(cls.forward, FunctionType):
            cls.forward = _with_own_code(cls.forward, f"{cls.__name__}_forward")

    def extra_repr(self) -> str:
        shown = {
            name: f"<tensor {tuple(value.shape)}>" if isinstance(value, Tensor) else repr(value)
            for name, value in self._options().items()
            if value is not None
        }
        return ", ".join(f"{name}={text}" for name, text in shown.items())

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Follow a model's `.to(device)`, but keep the buffers out of half precision."""
        buffers = dict(self.named_buffers(recurse=False))
        super()._apply(fn, *args, **kwargs)
        for name, before in buffers.items():
            after = getattr(self, name)
            if after.dtype != before.dtype and after.dtype.itemsize < 4:
                setattr(self, name, before.to(after.device))
        return self

    def _hold(self, **options: Any) -> None:
        for name, value in options.items():
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)
        self._option_names += tuple(options)

    def _options(self, **given: Any) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in self._option_names}
        for name, value in given.items():
            if value is not None:
                options[name] = value
        return options


class Loss(HoldsOptions):
    """A loss function with its weight, its reduction and its options."""

    pooled = False

    def __init__(self, *, weight: Weight = None, reduction: Reduction = "mean") -> None:
        super().__init__()
        check_weight(weight)
        check_reduction(reduction, self.pooled)
        self._hold(weight=weight, reduction=reduction)

    def forward(
        self, pred: Tensor, target: Tensor, *, mask: Tensor | None = None, weight: Weight = None
    ) -> Tensor:
        """Compute the loss. A `weight` given here replaces the module's own."""
        return self.function(pred, target, mask=mask, **self._options(weight=weight))


def _with_own_code(function: FunctionType, name: str) -> FunctionType:
    code = function.__code__.replace(co_name=name)
    copy = FunctionType(code, function.__globals__, closure=function.__closure__)
    for attribute in ("__name__", "__doc__", "__defaults__", "__kwdefaults__", "__annotations__"):
        setattr(copy, attribute, getattr(function, attribute))
    return copy
