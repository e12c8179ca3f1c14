"""`setpoint check` and `setpoint compare`, which differ only in the number of losses."""

import argparse
import ast
import contextlib
import json
import os
import sys
from functools import partial
from typing import Any

from setpoint.checks import CheckReport, check, compare
from setpoint.checks._report import CODES, RETIRED_CODES
from setpoint.cli._check_inputs import parse_input, random_arguments, saved_arguments
from setpoint.cli._check_loading import UsageError, load_losses

_EPILOG = """\
An input is [NAME=]SHAPE[:DTYPE][:VALUES]. One with a NAME is passed by keyword. VALUES is uniform
in (0, 1) (default), normal, positive, binary, simplex (along axis 1), or a number of classes.

examples:
  setpoint check losses.py:masked_l1 --shape 8,1,64,64 --input mask=8,1,64,64:bool
  setpoint check torch.nn.functional:cross_entropy --input 32,10:normal --input 32:int64:10
  setpoint compare new.py:loss old.py:loss --inputs batch.pt

exit status: 0 if the report is ok, 1 if it is not, 2 on bad usage"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EPILOG, argparse.RawDescriptionHelpFormatter
    parser.add_argument("loss", help="file.py:name or package.module:name; a class is built first")
    if parser.prog.endswith("compare"):
        parser.add_argument("reference", help="the version that is trusted, in the same form")
    parser.add_argument("--inputs", metavar="FILE", help="a tuple or a dict from torch.save")
    add_repeatable = partial(parser.add_argument, action="append", default=[])
    add_repeatable("--shape", type=parse_input, help="of every required input, as in 8,1,240,320")
    add_repeatable("--input", type=parse_input, help="one more input, in the loss's order")
    add_repeatable("--init", type=_parse_keyword, help="NAME=VALUE, an argument for the class")
    add_repeatable("--keyword", type=_parse_keyword, help="NAME=VALUE, an argument for the call")
    add_repeatable("--ignore", choices=CODES + RETIRED_CODES, metavar="CODE", help="silence a code")
    parser.add_argument("--seed", type=int, default=0, help="seed of the inputs (default: 0)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    try:
        report = _report(args).ignore(*args.ignore)
    except UsageError as error:
        print(f"setpoint {args.command}: error: {error}", file=sys.stderr)
        return 2
    try:
        print(json.dumps(report.to_dict(), indent=2) if args.json else report, flush=True)
    except BrokenPipeError:
        # The reader has seen enough. Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if report.ok else 1


def _report(args: argparse.Namespace) -> CheckReport:
    if bool(args.inputs) == bool(args.shape or args.input):
        raise UsageError("give either --inputs, or --shape or --input, as in --shape 8,1,64,64")
    names = [args.loss, args.reference] if args.command == "compare" else [args.loss]
    # What the user's file prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        loss, *reference = load_losses(names, dict(args.init), args.seed % 2**64)
    if args.inputs:
        inputs, keywords = saved_arguments(loss, args.inputs, dict(args.keyword))
    else:
        inputs, keywords = random_arguments(loss, args)
    try:
        if reference:
            return compare(loss, reference[0], *inputs, **keywords)
        return check(loss, *inputs, **keywords)
    except (TypeError, ValueError) as error:
        raise UsageError(error) from error


def _parse_keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError, OverflowError, MemoryError, RecursionError):
        return name, value
