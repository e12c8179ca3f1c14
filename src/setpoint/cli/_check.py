"""`setpoint check`: check a loss on random inputs from the shell."""

import argparse
import ast
import contextlib
import importlib
import importlib.util
import inspect
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from setpoint.checks import check
from setpoint.checks._report import CODES, describe
from setpoint.checks._roles import words

_VALUES = ("uniform", "normal", "positive", "binary", "simplex")
_PLAIN = (bool, int, float, str)
_EPILOG = """\
An input is [NAME=]SHAPE[:DTYPE][:VALUES]. One with a NAME is passed by keyword.
  DTYPE   float32 (default), float16, bfloat16, float64, int64, bool, or another torch dtype
  VALUES  uniform in (0, 1) (default), normal, positive in (0.5, 10), binary, simplex (sums to 1
          along axis 1), or a number N for whole numbers below N

examples:
  setpoint check losses.py:MyLoss --shape 8,1,240,320
  setpoint check losses.py:masked_l1 --shape 8,1,64,64 --input mask=8,1,64,64:bool
  setpoint check torch.nn.functional:cross_entropy --input 32,10:normal --input 32:int64:10

exit status: 0 without an error finding, 1 with one, 2 on bad usage"""


class UsageError(Exception):
    """The command cannot get as far as checking."""


@dataclass(frozen=True)
class Input:
    name: str | None
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    values: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EPILOG, argparse.RawDescriptionHelpFormatter
    parser.add_argument("loss", help="file.py:name or package.module:name; a class is built first")
    parser.add_argument(
        "--shape",
        type=_parse_input,
        action="append",
        default=[],
        help="shape of the prediction and of every other required input, such as 8,1,240,320; "
        "repeat it to give each input its own",
    )
    parser.add_argument(
        "--input",
        type=_parse_input,
        action="append",
        default=[],
        help="one more input, in the order of the loss's arguments; see below",
    )
    for flag, receiver in (("--init", "the class"), ("--keyword", "the loss")):
        parser.add_argument(
            flag,
            type=_parse_keyword,
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help=f"a keyword argument for {receiver}",
        )
    parser.add_argument(
        "--ignore",
        choices=CODES,
        action="append",
        default=[],
        metavar="CODE",
        help=f"silence a code: {', '.join(CODES)}",
    )
    parser.add_argument("--seed", type=int, default=0, help="seed of the inputs (default: 0)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    torch.manual_seed(args.seed)
    try:
        # What the user's file prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr):
            loss = _load(args.loss, dict(args.init))
        positional, keywords = _arguments(loss, args)
    except UsageError as error:
        print(f"setpoint check: error: {error}", file=sys.stderr)
        return 2
    report = check(loss, *positional, **keywords).ignore(*args.ignore)
    print(json.dumps(report.to_dict(), indent=2) if args.json else report)
    return 0 if report.ok else 1


def _parse_input(text: str) -> Input:
    name, _, rest = text.rpartition("=")
    sizes, *options = rest.split(":")
    parts = sizes.strip("()[], ").replace("x", ",").replace("×", ",").split(",")
    if not all(part.strip().isdecimal() and int(part) > 0 for part in parts):
        raise argparse.ArgumentTypeError(f"{sizes!r} is not a shape such as 8,1,240,320")
    dtype, values = torch.float32, None
    for option in options:
        if isinstance(named := getattr(torch, option, None), torch.dtype):
            dtype = named
        elif option in _VALUES or (option.isdecimal() and int(option) > 0):
            values = option
        else:
            raise argparse.ArgumentTypeError(
                f"{option!r} is not a torch dtype, a number of classes or one of "
                f"{', '.join(_VALUES)}"
            )
    return Input(name or None, tuple(map(int, parts)), dtype, values)


def _parse_keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _load(reference: str, options: dict[str, Any]) -> Any:
    source, _, name = reference.rpartition(":")
    if not source or not name:
        raise UsageError(f"{reference!r} is not of the form file.py:name or package.module:name")
    try:
        loss = _import(source)
    except (Exception, SystemExit) as error:
        raise UsageError(f"cannot import {source}: {describe(error)}") from error
    for part in name.split("."):
        if not hasattr(loss, part):
            raise UsageError(f"{source} has no {name!r}")
        loss = getattr(loss, part)
    if isinstance(loss, type):
        try:
            loss = loss(**options)
        except Exception as error:
            raise UsageError(
                f"cannot build {name}: {describe(error)}. Give its arguments with --init NAME=VALUE"
            ) from error
    elif options:
        raise UsageError(f"--init is for a class, and {name} is not one. Use --keyword")
    if not callable(loss):
        raise UsageError(f"{name} is a {type(loss).__name__}, not a function or a module")
    return loss


def _import(source: str) -> Any:
    if not source.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source).resolve(strict=True)
    sys.path[:0] = [str(path.parent), str(Path.cwd())]
    # A name of its own, so that a file called `types.py` replaces nothing.
    spec = importlib.util.spec_from_file_location(f"_checked_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _arguments(loss: Any, args: argparse.Namespace) -> tuple[list[Tensor], dict[str, Any]]:
    inputs: list[Input] = [*args.shape, *args.input]
    if not inputs:
        raise UsageError("give the inputs with --shape or --input, as in --shape 8,1,240,320")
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
    try:
        signature.bind(*positional, **keywords)
    except TypeError as error:
        raise UsageError(
            f"the inputs do not fit the loss ({error}). Give tensors with --input and other "
            "arguments with --keyword"
        ) from error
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
    if words(parameter.name) & {"mask", "valid"}:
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
