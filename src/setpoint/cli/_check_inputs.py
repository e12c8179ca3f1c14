"""The inputs of a loss: drawn at random from a description, or read from a file."""

import argparse
import contextlib
import inspect
import math
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from setpoint.cli._check_loading import UsageError, failing_as

Arguments = tuple[list[Any], dict[str, Any]]

_DRAWS: dict[str, Callable[[tuple[int, ...]], Tensor]] = {
    "uniform": lambda shape: torch.empty(shape).uniform_(0.01, 0.99),
    "normal": torch.randn,
    "positive": lambda shape: torch.empty(shape).uniform_(0.5, 10),
    "binary": lambda shape: torch.randint(2, shape),
    "simplex": lambda shape: torch.randn(shape).softmax(min(1, len(shape) - 1)),
}
_PLAIN = (bool, int, float, str, "bool", "int", "float", "str")
_MOST_ELEMENTS = 2**27


class Input(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    values: str | None = None


def parse_input(text: str) -> Input:
    name, _, rest = text.rpartition("=")
    sizes, *options = rest.split(":")
    parts = re.split("[,x×]", sizes.strip("()[], "))
    if not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"{sizes!r} is not a shape such as 8,1,240,320")
    item = Input(name, tuple(map(int, parts)))
    if math.prod(item.shape) > _MOST_ELEMENTS:
        raise argparse.ArgumentTypeError(f"a shape may have at most {_MOST_ELEMENTS:,} elements")
    for option in options:
        if isinstance(dtype := getattr(torch, option, None), torch.dtype):
            item = item._replace(dtype=dtype)
        elif option in _DRAWS or (option.isdecimal() and 0 < int(option) < 2**63):
            item = item._replace(values=option)
        else:
            kinds = f"a torch dtype, a number of classes or one of {', '.join(_DRAWS)}"
            raise argparse.ArgumentTypeError(f"{option!r} is not {kinds}")
    return item


def _signature(loss: Any) -> inspect.Signature:
    try:
        return inspect.signature(getattr(loss, "forward", loss))
    except ValueError:  # Torch's built-in functions have none.
        return inspect.signature(lambda input, target, *args, **kwargs: None)


def saved_arguments(loss: Any, file: str, keywords: dict[str, Any]) -> Arguments:
    """A tuple or a list holds the arguments, and a dict the keywords, unless the loss takes it."""
    batch, signature = _load(file), _signature(loss)
    names, readings = signature.parameters, [([batch], keywords)]
    if isinstance(batch, list | tuple):
        readings.insert(0, (list(batch), keywords))
    elif isinstance(batch, dict):
        # In the loss's order, since the first is the prediction if none was saved with its grad.
        taken = {name: batch[name] for name in names if name in batch}
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in names.values())
        readings.insert(0, ([], taken | (batch if takes_any else {}) | keywords))
    for positional, named in readings:
        with contextlib.suppress(TypeError):
            signature.bind(*positional, **named)
            if not positional and (unused := [key for key in batch if key not in named]):
                print(f"The loss has no argument for {unused} in {file}.", file=sys.stderr)
            return positional, named
    raise UsageError(f"{file} does not fit the loss. Save a tuple or a dict of {', '.join(names)}")


def _load(file: str) -> Any:
    remedy = "Save only tensors, numbers, lists and dicts, as in `torch.save((pred, target), file)`"
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UsageError(f"cannot load {file}: {error.strerror}") from error
    except Exception as error:
        held = re.search(r"GLOBAL ([\w.]+)", str(error))
        cause = f"it holds a {held[1]}" if held else "it is not a whole file from `torch.save`"
        raise UsageError(f"cannot load {file}: {cause}. {remedy}") from error


def random_arguments(loss: Any, args: argparse.Namespace) -> Arguments:
    inputs: list[Input] = [*args.shape, *args.input]
    first, signature = inputs[0], _signature(loss)
    positional = [_draw(item, first) for item in inputs if not item.name]
    keywords = {item.name: _draw(item, first) for item in inputs if item.name} | dict(args.keyword)
    for name, parameter in list(signature.parameters.items())[len(positional) :]:
        if len(args.shape) == 1 and name not in keywords and (like := _implied(parameter, first)):
            if keywords or parameter.kind is parameter.KEYWORD_ONLY:
                keywords[name] = _draw(like, first)
            else:
                positional.append(_draw(like, first))
    remedy = "Give tensors with --input and other arguments with --keyword"
    with failing_as("the inputs do not fit the loss", remedy):
        signature.bind(*positional, **keywords)
    return positional, keywords


def _implied(parameter: inspect.Parameter, first: Input) -> Input | None:
    """What a single `--shape` gives this parameter: a mask, a tensor like the first, or nothing."""
    mask = Input("", first.shape, torch.bool)
    if parameter.default is not parameter.empty or parameter.annotation in _PLAIN:
        return mask if parameter.name in ("mask", "valid", "valid_mask") else None
    if {"mask", "valid"} & set(re.findall("[a-z]+", parameter.name.lower())):
        return mask
    return first if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else None


def _draw(item: Input, first: Input) -> Tensor:
    if item.dtype == torch.bool:
        return torch.rand(item.shape) < 0.8
    shape, pred = item.shape, first.shape
    if item.values or item.dtype.is_floating_point:
        values = item.values or "uniform"
    elif len(pred) > len(shape):  # Labels index the axis that they lack: axis 1, or else the last.
        values = str(pred[-1] if shape == pred[:-1] != (pred[0], *pred[2:]) else pred[1])
    else:
        values = "binary"
    with failing_as(f"cannot make a {item.dtype} {shape}", "Choose another dtype"):
        tensor = _DRAWS[values](shape) if values in _DRAWS else torch.randint(int(values), shape)
        return tensor.to(item.dtype)
