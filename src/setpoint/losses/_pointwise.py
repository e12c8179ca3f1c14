"""A user's elementwise formula, on the shared path."""

import inspect
import sys
from collections.abc import Callable
from functools import reduce
from typing import Any

from torch import Tensor, nn

from setpoint.losses._core.arguments import Reduction, Weight, cast, fits, matched
from setpoint.losses._core.execution import without_autocast
from setpoint.losses._core.masks import keep
from setpoint.losses._core.modules import Loss
from setpoint.losses._core.selection import Selection, select

# What a formula sees at masked-out elements: in the domain of logarithms, roots, quotients and
# probabilities, and unequal, so that even the gradient of a learned option stays finite.
_PRED_FILLER, _TARGET_FILLER = 0.5, 0.25
_SHARED = ("mask", "weight", "reduction")


class PointwiseLoss(Loss):
    """What `pointwise` returns. Call it like any loss function, with the formula's options."""

    formula: Callable[..., Tensor]

    def __init__(self, *, weight: Weight = None, reduction: Reduction = "mean") -> None:
        nn.Module.__init__(self)
        self._hold(weight=weight, reduction=reduction)

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        *,
        mask: Tensor | None = None,
        weight: Weight = None,
        reduction: Reduction | None = None,
        **options: Any,
    ) -> Tensor:
        """Compute the loss. What is given here replaces what `module` was given."""
        options = {**self._options({"weight": weight, "reduction": reduction}), **options}
        pred, target = matched(pred=pred, target=target)
        selection = select(pred, mask, options.pop("weight"), options.pop("reduction"))
        with without_autocast(pred):
            losses = self.formula(
                selection.keep(pred, _PRED_FILLER),
                selection.keep(target, _TARGET_FILLER),
                **{name: _prepared(value, selection) for name, value in options.items()},
            )
        if not isinstance(losses, Tensor) or losses.shape != pred.shape:
            got = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
            raise ValueError(
                f"A pointwise formula must return one loss per element, shape {tuple(pred.shape)}, "
                f"got {got}. Leave the mean or sum to `reduction`."
            )
        return selection.reduce(selection.keep(cast(losses, pred.dtype)))

    def module(
        self, *, weight: Weight = None, reduction: Reduction = "mean", **options: Any
    ) -> "PointwiseLoss":
        """A new module that holds a weight, a reduction and the formula's options."""
        inspect.signature(self.formula).bind_partial(None, None, **options)
        module = type(self)(weight=weight, reduction=reduction)
        module._hold(**options)
        return module

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Used as a decorator, `pointwise` takes the formula's name, so pickle cannot find the
        # formula by it. Pickle the loss of that name instead.
        path = getattr(self.formula, "__qualname__", "")
        home = sys.modules.get(self.__module__)
        named = reduce(lambda owner, name: getattr(owner, name, None), path.split("."), home)
        if named is self:
            return path
        same_formula = isinstance(named, PointwiseLoss) and named.formula is self.formula
        return _blank, (named if same_formula else self.formula,), self.__dict__


def pointwise(formula: Callable[..., Tensor]) -> PointwiseLoss:
    """Give an elementwise formula `mask`, `weight`, `reduction`, shape checks and upcasting.

    `formula` takes `pred`, `target` and any options by keyword, and returns one loss per element.
    It never sees what was at a masked-out element of `pred`, of `target`, or of a floating-point
    option that broadcasts to their shape.
    """
    if not callable(formula):
        raise TypeError(f"formula must be a function of (pred, target), got {formula!r}.")
    if inspect.isfunction(formula):
        for name in inspect.signature(formula).parameters:
            if name in _SHARED:
                raise ValueError(
                    f"formula must not take {name!r}, which `pointwise` adds. Remove or rename it."
                )
    name = getattr(formula, "__name__", type(formula).__name__)
    members = {
        "formula": staticmethod(formula),
        "__name__": name,
        "__doc__": formula.__doc__,
        "__module__": getattr(formula, "__module__", __name__),
    }
    loss: PointwiseLoss = type(name, (PointwiseLoss,), members)()
    return loss


def _blank(source: Callable[..., Tensor]) -> PointwiseLoss:
    kind = type(source if isinstance(source, PointwiseLoss) else pointwise(source))
    return kind.__new__(kind)


def _prepared(option: Any, selection: Selection) -> Any:
    if not isinstance(option, Tensor) or not option.is_floating_point():
        return option
    option = cast(option, selection.like.dtype)
    if selection.valid is None or not option.ndim or not fits(option, selection.like.shape):
        return option
    return keep(option, selection.valid.sum_to_size(option.shape) > 0, _PRED_FILLER)
