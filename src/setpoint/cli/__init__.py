"""The `setpoint` command, which hands over to a subcommand."""

import argparse
import sys
from collections.abc import Sequence

from setpoint import __version__
from setpoint.cli import _check, _demo

# Each module has `add_arguments(parser)` and `run(args) -> int`.
COMMANDS = {
    "demo": (_demo, "Recover a real depth map from noisy samples, with two steered losses."),
    "check": (_check, "Look for mechanical faults in a loss of your own."),
    "compare": (_check, "Test that a rewritten loss has its original's value and gradient."),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default the process's own, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="setpoint", description="Steer, compute and check PyTorch losses."
    )
    parser.add_argument("--version", action="version", version=f"setpoint {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, title="commands")
    for name, (module, summary) in COMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        return COMMANDS[args.command][0].run(args)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
