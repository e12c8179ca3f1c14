"""`check`: run every probe, and gather one report."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from setpoint import _torch
from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import CODES, CheckReport, Finding, Severity, Skipped, describe, rank
from setpoint.checks.probes import PROBES
from setpoint.checks.probes._exception import on_given_inputs
from setpoint.checks.running._device_asserts import guard_against_asserts
from setpoint.checks.running._subject import Subject
from setpoint.checks.running._trace import TooManyCalls

# An error of one of these codes shows again under the others, which would only bury it.
_CONSEQUENCES = {
    "broadcast": ("wrong-optimum", "mask-leak", "half-precision", "batch-dependence"),
    "no-gradient": ("wrong-gradient", "half-precision", "device", "host-sync"),
    "nonfinite": ("half-precision",),
}
# One line is often both: `.item()` cuts a term off, and waits for the GPU.
_SAME_LINE = {"wrong-gradient": ("device", "host-sync"), "python-loop": ("host-sync",)}
_EXPLAINED = "fix the {0.code} {0.severity} first"
# A probe is skipped on a torch that lacks one of the private names behind it.
_OTHER_PRECISION = (_torch.DISPATCH_MODE, _torch.OPERATOR_SCHEMA)
_PRIVATE_NAMES = {
    "wrong-gradient": (_torch.VIEW_BASE, _torch.NODE_CLASS, *_OTHER_PRECISION),
    "half-precision": _OTHER_PRECISION,
    "mutation": (_torch.VERSION_COUNTER,),
}


def check(loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CheckReport:
    """Run a loss on example inputs, and on variations of them, to find the usual bugs.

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
        ValueError: If every prediction is empty, or an input is on the meta device.
    """
    name = getattr(getattr(loss, "func", loss), "__name__", type(loss).__name__)
    if isinstance(loss, type):
        raise TypeError(f"`loss` is the class {name}. Pass an instance: {name}().")
    if not callable(loss):
        raise TypeError(f"`loss` is a {name}. Pass the loss itself, and then its inputs.")
    with _isolated():
        subject = Subject(loss, args, kwargs)
        if not subject.inputs:
            raise TypeError("`check` got no example tensors. Pass some: `check(loss, x, y)`.")
        if (names := subject.predictions) and not any(subject.inputs[n].numel() for n in names):
            raise ValueError(f"`{names[0]}` is empty. Pass a prediction that has elements.")
        if meta := [name for name, tensor in subject.inputs.items() if tensor.is_meta]:
            raise ValueError(f"`{meta[0]}` is on the meta device. Pass a tensor that has values.")
        try:
            with guard_against_asserts(subject.inputs.values()):
                return _with_doubt(_report(name, subject), subject)
        finally:
            subject.state.restore(thorough=True)
            subject.random.restore()


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Gradients are on, compiled code runs eagerly, and the loss's many calls print nothing."""
    with torch.inference_mode(False), torch.enable_grad(), contextlib.ExitStack() as stack:
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if _torch.is_compiler_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _with_doubt(report: CheckReport, subject: Subject) -> CheckReport:
    """A finding is one step milder if it lies in a result that may only be logged."""
    if not (subject.unsure and report.ran and (report.errors or report.warnings)):
        return report
    subject.terms = [name for name in subject.terms if name not in subject.unsure]
    sure = {item.code: rank(item) for item in _report(report.name, subject).findings[::-1]}
    milder: dict[Severity, Severity] = {"error": "warning", "warning": "note", "note": "note"}
    doubted = {f: milder[f.severity] for f in report.findings if sure.get(f.code, (3,)) > rank(f)}
    findings = [replace(f, severity=doubted.get(f, f.severity)) for f in report.findings]
    return CheckReport(report.name, sorted(findings, key=rank), report.skipped)


def _report(name: str, subject: Subject) -> CheckReport:
    if not subject.predictions:
        message = "No input requires grad, and the first is not of floating point."
        fix = "Pass the prediction as the model returns it, or call `.requires_grad_()` on it."
        return _did_not_run(name, Finding("no-gradient", "error", message, fix))
    try:
        case = Case(subject)
    except (Exception, TooManyCalls) as error:
        return CheckReport(name, [], [replace(_crashed(error), code=code) for code in CODES])
    if (fault := on_given_inputs(case)) is not None:
        return _did_not_run(name, _placed(fault, subject))
    findings: list[Finding] = []
    skipped: list[Skipped] = []
    if case.too_long:
        reason = f"the loss makes too many calls, so it ran on {case.describe(case.given.inputs)}"
        skipped.append(Skipped("nonfinite", "the inputs at full size", reason))
    for code in CODES:
        errors = (item for item in findings if item.severity == "error")
        cause = next((item for item in errors if code in _CONSEQUENCES.get(item.code, ())), None)
        for item in _run_probe(code, case, cause):
            item = replace(item, code=item.code or code)
            if isinstance(item, Skipped):
                skipped.append(item)
            elif (earlier := _cause_of(item := _placed(item, subject), findings)) is None:
                findings.append(item)
            elif earlier.code != code:
                skipped.append(Skipped(code, "", _EXPLAINED.format(earlier)))
    return CheckReport(name, sorted(findings, key=rank), skipped)


def _placed(item: Finding, subject: Subject) -> Finding:
    file, line = subject.place or (None, None)
    return item if item.file else replace(item, file=file, line=line)


def _cause_of(item: Finding, findings: list[Finding]) -> Finding | None:
    for other in findings:
        # Two messages that start at the same operation, or are the same, have one cause.
        same = other.message.partition(",")[0].lower() in item.message.lower()
        related = same or item.code in _SAME_LINE.get(other.code, ())
        if related and (item.file, item.line) == (other.file, other.line):
            return other if rank(other)[0] <= rank(item)[0] else None
    return None


def _run_probe(code: str, case: Case, cause: Finding | None) -> Iterator[Finding | Skipped]:
    stops = case.subject.stops
    try:
        for name in _PRIVATE_NAMES.get(code, ()):
            if _torch.find(name) is None:
                raise CannotProbe(_torch.describe_missing(name))
        yield from [Skipped(code, "", _EXPLAINED.format(cause))] if cause else PROBES[code](case)
    except (CannotProbe, TooManyCalls) as reason:
        yield Skipped(code, "", str(reason))
    except Exception as error:
        yield _crashed(error)  # The other probes still have something to say.
    if case.subject.stops > stops:
        yield Skipped(code, "", "a run took far longer than the given inputs did, and was stopped")


def _crashed(error: BaseException) -> Skipped:
    return Skipped("", "", f"the probe itself failed with {describe(error)}", crashed=True)


def _did_not_run(name: str, fault: Finding) -> CheckReport:
    reason = "the loss does not run on the given inputs"
    skipped = [Skipped(code, "", reason) for code in CODES if code != fault.code]
    return CheckReport(name, [fault], skipped, ran=False)
