"""`check`: run every probe, and gather one report."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from setpoint import _torch
from setpoint.checks._case import CannotProbe, Case, Refused, subjects
from setpoint.checks._report import (
    CHECK_CODES,
    CheckReport,
    Finding,
    Severity,
    Skipped,
    crashed,
    rank,
)
from setpoint.checks.probes import PROBES
from setpoint.checks.probes._exception import on_given_inputs
from setpoint.checks.running import _precision
from setpoint.checks.running._subject import Subject

# An error of one of these codes shows again under the others, which would only bury it.
_CONSEQUENCES = {
    "broadcast": ("wrong-optimum", "mask-leak", "half-precision"),
    "no-gradient": ("wrong-gradient", "wrong-optimum", "half-precision", "device"),
    "wrong-gradient": ("device",),
    "nonfinite": ("half-precision",),
}
_EXPLAINED = "fix the {0.code} {0.severity} first"
# A probe is skipped on a torch that lacks one of the private names behind it.
_PRIVATE_NAMES = {
    "wrong-gradient": (_torch.VIEW_BASE, _torch.NODE_CLASS, *_precision.PRIVATE_NAMES),
    "half-precision": _precision.PRIVATE_NAMES,
    "mutation": (_torch.VERSION_COUNTER,),
}


def check(loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CheckReport:
    """Run a loss on example inputs, and on variations of them, to find mechanical faults.

    Every input that requires grad is a prediction, or else the first input is. The inputs, the
    loss and the random state are left as they were. No GPU is needed.

    Args:
        loss: A function or a module. It may return a scalar, an unreduced tensor, or a dict or
            tuple of terms.
        *args: Example inputs. Use a batch of at least two, with values like those in training.
        **kwargs: Passed to the loss. To silence a code, call `ignore` on the report.

    Returns:
        The findings, and the probes that could not run.

    Raises:
        TypeError: If `loss` is a class or is not callable, or if there is no input tensor.
        ValueError: If every prediction is empty, an input is on the meta device, or the loss
            differentiates one input with respect to another.
    """
    with subjects({"loss": loss}, args, kwargs) as (subject,):
        return _with_doubt(_report(subject), subject)


def _with_doubt(report: CheckReport, subject: Subject) -> CheckReport:
    """A finding is one step milder if it lies in a result that may only be logged."""
    if not (subject.unsure and report.ran and (report.errors or report.warnings)):
        return report
    subject.terms = [name for name in subject.terms if name not in subject.unsure]
    sure = {item.code: rank(item) for item in _report(subject).findings[::-1]}
    milder: dict[Severity, Severity] = {"error": "warning", "warning": "note", "note": "note"}
    doubted = {f: milder[f.severity] for f in report.findings if sure.get(f.code, (3,)) > rank(f)}
    findings = [replace(f, severity=doubted.get(f, f.severity)) for f in report.findings]
    return CheckReport(report.name, sorted(findings, key=rank), report.skipped)


def _report(subject: Subject) -> CheckReport:
    if not subject.predictions:
        message = "No input requires grad, and the first is not of floating point."
        fix = "Pass the prediction as the model returns it, or call `.requires_grad_()` on it."
        return _did_not_run(subject, Finding("no-gradient", "error", message, fix))
    try:
        case = Case(subject)
    except Refused:
        raise
    except Exception as error:
        return CheckReport(subject.name, [], [crashed(code, error) for code in CHECK_CODES])
    if (fault := on_given_inputs(case)) is not None:
        return _did_not_run(subject, _placed(fault, subject))
    findings: list[Finding] = []
    skipped: list[Skipped] = []
    if case.too_long:
        reason = f"the loss loops, so it ran on {case.describe(case.given.inputs)}. Vectorise it"
        skipped.append(Skipped("nonfinite", "the inputs at full size", reason))
    for code in PROBES:
        errors = (item for item in findings if item.severity == "error")
        cause = next((item for item in errors if code in _CONSEQUENCES.get(item.code, ())), None)
        for item in [Skipped("", "", _EXPLAINED.format(cause))] if cause else _run(code, case):
            item = replace(item, code=item.code or code)
            if isinstance(item, Skipped):
                skipped.append(item)
            elif (earlier := _cause_of(item := _placed(item, subject), findings)) is None:
                findings.append(item)
            elif earlier.code != code:
                skipped.append(Skipped(code, "", _EXPLAINED.format(earlier)))
    return CheckReport(subject.name, sorted(findings, key=rank), skipped)


def _placed(item: Finding, subject: Subject) -> Finding:
    file, line = subject.place or (None, None)
    return item if item.file else replace(item, file=file, line=line)


def _cause_of(item: Finding, findings: list[Finding]) -> Finding | None:
    for other in findings:
        # Two messages that start at the same operation, or are the same, have one cause.
        same = other.message.partition(",")[0].lower() in item.message.lower()
        if same and (item.file, item.line) == (other.file, other.line):
            return other if rank(other)[0] <= rank(item)[0] else None
    return None


def _run(code: str, case: Case) -> Iterator[Finding | Skipped]:
    stops = case.subject.stops
    try:
        for name in _PRIVATE_NAMES.get(code, ()):
            if _torch.find(name) is None:
                raise CannotProbe(f"{_torch.describe_missing(name)}. Upgrade setpoint")
        yield from PROBES[code](case)
    except CannotProbe as reason:
        yield Skipped(code, "", str(reason))
    except Exception as error:
        yield crashed(code, error)  # The other probes still have something to say.
    if case.subject.stops > stops:
        yield Skipped(code, "", "a run did not end in time. Limit the steps of each loop")


def _did_not_run(subject: Subject, fault: Finding) -> CheckReport:
    others = (code for code in CHECK_CODES if code != fault.code)
    skipped = [Skipped(code, "", _EXPLAINED.format(fault)) for code in others]
    return CheckReport(subject.name, [fault], skipped, ran=False)
