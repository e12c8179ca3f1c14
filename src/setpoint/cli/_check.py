"""`setpoint check` and `setpoint compare`, which differ only in the number of losses."""

import argparse
import ast
import contextlib
import json
import os
import sys
from typing import Any

from setpoint.checks import CheckReport, check, compare
from setpoint.checks._report import CODES, RETIRED_CODES
from setpoint.cli._check_inputs import parse_input, random_arguments, saved_arguments
from setpoint.cli._check_loading import UsageError, load_losses

_EPILOG = """\
An input is [NAME=]SHAPE[:DTYPE][:VALUES]. One with a NAME is passed by keyword.
  DTYPE   float32 (default), float16, bfloat16, float64, int64, bool, or another torch dtype
  VALUES  uniform in (0, 1) (default), normal, positive in (0.5, 10), binary, simplex (sums to 1
          along axis 1), or a number N for whole numbers below N

examples:
  setpoint check losses.py:MyLoss --inputs batch.pt
  setpoint check losses.py:MyLoss --shape 8,1,240,320
  setpoint check losses.py:masked_l1 --shape 8,1,64,64 --input mask=8,1,64,64:bool
  setpoint check torch.nn.functional:cross_entropy --input 32,10:normal --input 32:int64:10
  setpoint compare new.py:loss old.py:loss --inputs batch.pt

exit status: 0 if the report is ok, 1 if it is not, 2 on bad usage"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _EPILOG, argparse.RawDescriptionHelpFormatter
    parser.add_argument("loss", help="file.py:name or package.module:name; a class is built first")
    if parser.prog.endswith("compare"):
        parser.add_argument("reference", help="the version that is trusted, in the same form")
    parser.add_argument(
        "--inputs",
        metavar="FILE",
        help="a batch written by torch.save: a tuple of arguments, or a dict of keywords",
    )
    parser.add_argument(
        "--shape",
        type=parse_input,
        action="append",
        default=[],
        help="shape of the prediction and of every other required input, such as 8,1,240,320; "
        "repeat it to give each input its own",
    )
    parser.add_argument(
        "--input",
        type=parse_input,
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
        choices=(*CODES, *RETIRED_CODES),
        action="append",
        default=[],
        metavar="CODE",
        help=f"silence a code: {', '.join(CODES)}",
    )
    parser.add_argument(
        "--seed", type=_parse_seed, default=0, help="seed of the inputs (default: 0)"
    )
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
    if args.inputs and (args.shape or args.input):
        raise UsageError("--inputs gives every input, so leave out --shape and --input")
    names = [args.loss, args.reference] if args.command == "compare" else [args.loss]
    # What the user's file prints must not end up in the JSON.
    with contextlib.redirect_stdout(sys.stderr):
        loss, *reference = load_losses(names, dict(args.init), args.seed)
    if args.inputs:
        positional, keywords = saved_arguments(loss, args.inputs, dict(args.keyword))
    else:
        positional, keywords = random_arguments(loss, args)
    try:
        if reference:
            return compare(loss, reference[0], *positional, **keywords)
        return check(loss, *positional, **keywords)
    except (TypeError, ValueError) as error:
        raise UsageError(error) from error


def _parse_seed(text: str) -> int:
    if not text.removeprefix("-").isdecimal() or abs(float(text)) >= 2**63:
        raise argparse.ArgumentTypeError("the seed must be a whole number that fits in 64 bits")
    return int(text)


def _parse_keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form NAME=VALUE")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError, OverflowError, MemoryError, RecursionError):
        return name, value
