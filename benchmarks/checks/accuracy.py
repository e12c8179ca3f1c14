"""How many of the corpus's faults `check` and `gradcheck` find, and how often they cry wolf."""

import contextlib
import io
import statistics
import warnings

import torch

from benchmarks.checks.corpus import FAULTY, SOUND
from benchmarks.checks.pages import EVIDENCE, table, write
from setpoint.checks._report import CODES, SEVERITIES
from setpoint.checks.running._tensors import map_tensors, named_tensors


def gradcheck_fails(example):
    """`gradcheck` on the first input in float64; `None` if the loss cannot be given to it."""
    loss, args, kwargs = example.build()
    args, kwargs = map_tensors(
        lambda _, t: t.double() if t.is_floating_point() else t, [args, kwargs]
    )
    leaves = {name: t.detach().requires_grad_() for name, t in named_tensors(args[0]).items()}
    if not leaves:
        return None
    if isinstance(loss, torch.nn.Module):
        loss.double()

    def function(*tensors):
        swapped = dict(zip(leaves, tensors, strict=True))
        first = map_tensors(lambda name, _: swapped[name].clone(), args[0])
        return tuple(named_tensors(loss(first, *args[1:], **kwargs)).values())

    try:
        function(*leaves.values())
    except Exception:
        # A float32 constant that refuses float64 is not the fault that the loss was written for.
        loss, args, kwargs = example.build()
        with contextlib.suppress(Exception):
            function(
                *(leaf.float() if leaf.is_floating_point() else leaf for leaf in leaves.values())
            )
            return None
        return True
    try:
        return not torch.autograd.gradcheck(function, tuple(leaves.values()))
    except Exception:
        return True


def _share(verdicts):
    return f"{sum(map(bool, verdicts))} ({sum(map(bool, verdicts)) / len(verdicts):.0%})"


def main():
    reports = {example: example.check() for example in [*FAULTY, *SOUND]}
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        failures = {example: gradcheck_fails(example) for example in reports}

    def share_with(severity, group):
        gravest = (next((f for f in reports[e].findings if f.code == e.code), None) for e in group)
        return _share([f is not None and f.severity == severity for f in gravest])

    groups = {f"`{code}`": [e for e in FAULTY if e.code == code] for code in CODES}
    rows = [
        [
            name,
            len(group),
            *(share_with(severity, group) for severity in SEVERITIES),
            _share([failures[example] for example in group]),
        ]
        for name, group in {**groups, "**All faulty**": FAULTY}.items()
    ]
    warnings_each = statistics.mean(len(reports[example].warnings) for example in SOUND)
    errors = sum(not reports[example].ok for example in SOUND)
    rejected = sum(bool(failures[example]) for example in SOUND)
    unfit = [sum(failures[example] is None for example in group) for group in (FAULTY, SOUND)]
    write(
        "accuracy",
        table(["Fault", "Losses", "Error", "Warning", "Note", "`gradcheck` fails"], rows),
        f"`gradcheck` fails {rejected} of the {len(SOUND)} sound losses. It could not be run on "
        f"{unfit[0]} faulty and {unfit[1]} sound losses, which count as passing it. "
        f"Measured with torch {torch.__version__}.",
    )
    _, faulty, as_error, as_warning, _, by_gradcheck = rows[-1]
    write(
        "corpus",
        f"Of {faulty} faulty losses, {as_error} get an error and {as_warning} a warning. "
        f"`gradcheck` fails {by_gradcheck}. Of {len(SOUND)} sound ones, {errors} get an error, and "
        f"they average {warnings_each:.2f} warnings.",
        page=EVIDENCE,
    )


if __name__ == "__main__":
    main()
