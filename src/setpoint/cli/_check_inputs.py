"""The inputs of a loss: drawn at random from a description, or read from a file."""

import argparse
import contextlib
import inspect
import math
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from setpoint.checks._report import describe
from setpoint.cli._check_loading import UsageError

Arguments = tuple[list[Any], dict[str, Any]]

_VALUES = ("uniform", "normal", "positive", "binary", "simplex")
_PLAIN = (bool, int, float, str)
_MOST_ELEMENTS = 2**27


@dataclass(frozen=True)
class Input:
    name: str | None
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    values: str | None = None


def parse_input(text: str) -> Input:
    name, _, rest = text.rpartition("=")
    sizes, *options = rest.split(":")
    parts = sizes.strip("()[], ").replace("x", ",").replace("×", ",").split(",")
    if not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"{sizes!r} is not a shape such as 8,1,240,320")
    if math.prod(map(int, parts)) > _MOST_ELEMENTS:
        raise argparse.ArgumentTypeError(
            f"a shape may have at most {_MOST_ELEMENTS:,} elements. A small batch is enough"
        )
    dtype, values = torch.float32, None
    for option in options:
        if isinstance(named := getattr(torch, option, None), torch.dtype):
            dtype = named
        elif option in _VALUES or (option.isdecimal() and 0 < int(option) < 2**63):
            values = option
        else:
            raise argparse.ArgumentTypeError(
                f"{option!r} is not a torch dtype, a number of classes or one of "
                f"{', '.join(_VALUES)}"
            )
    return Input(name or None, tuple(map(int, parts)), dtype, values)


def saved_arguments(loss: Any, file: str, keywords: dict[str, Any]) -> Arguments:
    """A tuple or a list holds the arguments, and a dict the keywords, unless the loss takes it."""
    batch = _load(file)
    whole = [batch], keywords
    if isinstance(batch, list | tuple):
        unpacked = list(batch), keywords
    else:
        unpacked = ([], _ordered(loss, batch | keywords)) if isinstance(batch, dict) else whole
    if (misfit := _misfit(loss, unpacked)) is None:
        return unpacked
    if _misfit(loss, whole) is None:
        return whole
    raise UsageError(f"{file} does not fit the loss ({misfit}). Save a tuple of its arguments")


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


def _ordered(loss: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    """In the loss's order, since the first is the prediction if none was saved with its grad."""
    with contextlib.suppress(ValueError):  # Built-in functions have no signature.
        names = inspect.signature(getattr(loss, "forward", loss)).parameters
        return {name: keywords[name] for name in names if name in keywords} | keywords
    return keywords


def _misfit(loss: Any, arguments: Arguments) -> TypeError | None:
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind(*arguments[0], **arguments[1])
    except TypeError as error:
        return error
    except ValueError:  # Built-in functions have no signature.
        pass
    return None


def random_arguments(loss: Any, args: argparse.Namespace) -> Arguments:
    inputs: list[Input] = [*args.shape, *args.input]
    if not inputs:
        raise UsageError(
            "give the inputs with --inputs, --input or --shape, as in --shape 8,1,64,64"
        )
    positional = [_build(item, inputs[0]) for item in inputs if item.name is None]
    keywords = {item.name: _build(item, inputs[0]) for item in inputs if item.name}
    keywords.update(args.keyword)
    try:
        signature = inspect.signature(getattr(loss, "forward", loss))
    except ValueError:  # Built-in functions have no signature, and take a target.
        target = [_build(inputs[0], inputs[0])] if inputs == args.shape[:1] else []
        return positional + target, keywords
    if len(args.shape) == 1:
        for parameter in list(signature.parameters.values())[len(positional) :]:
            if parameter.name not in keywords and (like := _implied(parameter, inputs[0])):
                if parameter.kind is parameter.KEYWORD_ONLY or keywords:
                    keywords[parameter.name] = _build(like, inputs[0])
                else:
                    positional.append(_build(like, inputs[0]))
    if misfit := _misfit(loss, (positional, keywords)):
        raise UsageError(
            f"the inputs do not fit the loss ({misfit}). Give tensors with --input and other "
            "arguments with --keyword"
        )
    return positional, keywords


def _implied(parameter: inspect.Parameter, first: Input) -> Input | None:
    """What a single `--shape` gives this parameter: a mask, a tensor like the first, or nothing."""
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return None
    required = parameter.default is parameter.empty
    if parameter.name in ("mask", "valid", "valid_mask") and parameter.default is None:
        return Input(None, first.shape, torch.bool)
    if not required or parameter.annotation in (*_PLAIN, *(kind.__name__ for kind in _PLAIN)):
        return None
    if set(re.findall("[a-z]+", parameter.name.lower())) & {"mask", "valid"}:
        return Input(None, first.shape, torch.bool)
    return None if parameter.kind is parameter.KEYWORD_ONLY else first


def _classes(labels: tuple[int, ...], pred: tuple[int, ...]) -> str:
    """Labels index the axis of the prediction that they lack: axis 1, or else the last."""
    if len(pred) <= len(labels):
        return "binary"
    return str(pred[-1] if labels == pred[:-1] != (pred[0], *pred[2:]) else pred[1])


def _build(item: Input, first: Input) -> Tensor:
    try:
        return _draw(item, first)
    except RuntimeError as error:
        raise UsageError(f"cannot make a {item.dtype} {item.shape}: {describe(error)}") from error


def _draw(item: Input, first: Input) -> Tensor:
    values = item.values
    if item.dtype == torch.bool:
        return torch.rand(item.shape) < 0.8
    if values is None and not item.dtype.is_floating_point:
        values = _classes(item.shape, first.shape)
    if values == "normal":
        tensor = torch.randn(item.shape)
    elif values == "simplex":
        tensor = torch.randn(item.shape).softmax(min(1, len(item.shape) - 1))
    elif values in (None, "uniform", "positive"):
        tensor = torch.empty(item.shape).uniform_(
            *((0.5, 10) if values == "positive" else (0.01, 0.99))
        )
    else:
        tensor = torch.randint(2 if values == "binary" else int(str(values)), item.shape)
    return tensor.to(item.dtype)
