"""The two kinds of mask: an input of zeros and ones, and the holes in an input."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from setpoint.checks.inputs import _values as values
from setpoint.checks.running._tensors import Inputs
from setpoint.checks.running._trace import Trace

_OPPOSITES = {"gt": "le", "ge": "lt", "lt": "ge", "le": "gt"}
_SIGNS = {"ne": "is", "gt": "<=", "ge": "<", "lt": ">=", "le": ">"}


@dataclass(frozen=True)
class Mask:
    """An input of zeros and ones. An element is valid where the input equals `keeps`."""

    name: str
    keeps: bool = True
    certain: bool = False  # Whether it is meant as a mask, whatever the loss does with it.
    governs: frozenset[str] = frozenset()  # The inputs that the loss selects from with it.
    silences: bool = False  # Whether no term is left when it is all off.

    @property
    def off(self) -> str:
        return f"`{self.name}` is {not self.keeps}"

    def valid(self, inputs: Inputs) -> Tensor:
        return (inputs[self.name].bool() == self.keeps).contiguous()

    def replaced(self, inputs: Inputs, valid: Tensor | bool) -> Inputs:
        tensor = inputs[self.name]
        valid = torch.as_tensor(valid, device=tensor.device).expand_as(tensor)
        return inputs | {self.name: (valid == self.keeps).to(tensor.dtype)}

    def over(self, inputs: Inputs, name: str) -> Tensor | None:
        """Where the input `name` is valid, or `None` if the mask does not fit it."""
        return values.spread(self.valid(inputs), inputs[name].shape)

    def thinned(self, inputs: Inputs) -> Inputs:
        """`inputs` with more holes in the first sample. Those of a sequence are at its end."""
        if (valid := self.valid(inputs)).ndim > 2:
            valid[0] &= values.noise(valid[0]) < 0.6
        else:
            valid.view(-1, valid.shape[-1])[0, (2 * valid.shape[-1] + 1) // 3 :] = False
        return self.replaced(inputs, valid)

    def filled(self, inputs: Inputs) -> Inputs:
        """`inputs` with values like the valid ones under the mask."""
        fits = {n: self.over(inputs, n) for n, t in inputs.items() if not values.is_whole(t)}
        pairs = enumerate((name, valid) for name, valid in fits.items() if valid is not None)
        return inputs | {name: _fill(inputs[name], valid, seed) for seed, (name, valid) in pairs}

    def has_filler(self, inputs: Inputs, name: str) -> bool:
        """Whether the input `name` holds one value under the mask, and others elsewhere."""
        valid, tensor = self.over(inputs, name), inputs[name]
        hidden = tensor[:0] if valid is None else tensor[~valid].nan_to_num(0, 0, 0)
        is_constant = len(hidden) > 1 and bool((hidden == hidden[0]).all())
        return is_constant and not values.is_binary(tensor)


@dataclass(frozen=True)
class Holes(Mask):
    """Values that mark missing data. An element is valid where `test(element, bound)` holds."""

    test: str = "ne"
    bound: float = math.nan  # NaN stands for anything that is not finite.

    @property
    def off(self) -> str:
        return f"`{self.name}` {_SIGNS[self.test]} {self.bound:g}"

    @property
    def fillers(self) -> list[float]:
        """Values that are holes, the most usual first."""
        beyond = self.bound + (1 + abs(self.bound)) * (-1 if self.test in ("gt", "ge") else 1)
        tries = [self.bound] if self.test == "ne" else [0, self.bound, beyond]
        return [x for x in tries if not self.valid({self.name: torch.tensor(x, device="cpu")})]

    def valid(self, inputs: Inputs) -> Tensor:
        tensor, test = inputs[self.name].contiguous(), getattr(torch, self.test)
        return tensor.isfinite() if math.isnan(self.bound) else test(tensor, self.bound)

    def replaced(self, inputs: Inputs, valid: Tensor | bool) -> Inputs:
        tensor, now = inputs[self.name], self.valid(inputs)
        holes = tensor.where(~now, torch.tensor(self.fillers[0], device=now.device).to(tensor))
        return inputs | {self.name: _fill(tensor, now).where(now.new_ones(()) & valid, holes)}


def _fill(tensor: Tensor, valid: Tensor, seed: int = 0) -> Tensor:
    """`tensor` with one of its valid values, at random, in place of each other one."""
    pool = tensor[valid] if valid.any() else tensor.new_ones(1)
    return tensor.where(valid, pool[(values.noise(valid, seed) * (len(pool) - 1)).round().long()])


def ignored_labels(loss: Any, trace: Trace, name: str, labels: Tensor) -> list[Holes]:
    """The `ignore_index` of the loss or of a call in it, and a -100 or 255 far from the classes."""
    if not values.is_whole(labels):
        return []
    calls = (call for call in trace.calls if call.operands[1:] and name in call.operands[1].sources)
    told = [getattr(loss, "ignore_index", None), *(c.arguments.get("ignore_index") for c in calls)]
    # Every `cross_entropy` passes -100 on, so that counts only where the labels hold it.
    indices = {index for index in told if isinstance(index, int) and index != -100}
    for index in (-100, 255):
        low, high = values.bounds(rest := labels[labels.float() != index])
        are_labels = low >= 0 and (not labels.is_floating_point() or values.is_binary(rest))
        if are_labels and len(rest) < labels.numel() and (index < 0 or high < 155):
            indices.add(index)
    fitting = (i for i in indices if torch.tensor(i, device="cpu").to(labels.dtype).item() == i)
    return [Holes(name, certain=True, bound=index) for index in sorted(fitting)]


def tested_values(trace: Trace, name: str, tensor: Tensor) -> Iterator[Holes]:
    """Each test that the loss makes of the input `name`, such as `truth > 0`."""
    middle = max(sum(values.bounds(tensor)) / 2, 0)
    for call in trace.reading(name):
        if len(call.operands) == 1 and call.operands[0].unshaped().name == name:
            bound = 0 if call.name in ("bool", "nonzero") else call.arguments.get(1)
            if call.name in ("isnan", "isinf", "isfinite") and tensor.is_floating_point():
                yield Holes(name)
            elif isinstance(bound, int | float) and call.name in ("eq", "ne", "bool", "nonzero"):
                yield Holes(name, bound=bound)
            elif isinstance(bound, int | float) and call.name in _OPPOSITES:
                # The holes lie on the outer side of the bound, whichever way the test is written.
                is_upright = (call.name in ("gt", "ge")) == (bound <= middle)
                test = call.name if is_upright else _OPPOSITES[call.name]
                yield Holes(name, test=test, bound=bound)
