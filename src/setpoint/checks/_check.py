"""`check`: run every family of probes, and gather one report."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from setpoint import _torch
from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._report import CODES, SEVERITIES, CheckReport, Finding, Skipped, describe
from setpoint.checks.probes import PROBES
from setpoint.checks.probes._exception import on_given_inputs
from setpoint.checks.running._device_asserts import guard_against_asserts
from setpoint.checks.running._subject import Subject
from setpoint.checks.running._trace import TooManyCalls

# An error of one of these codes shows again under the others, which would only bury it.
_CONSEQUENCES = {
    "broadcast": ("wrong-optimum", "mask-leak", "half-precision", "batch-dependence"),
    "nonfinite": ("half-precision",),
    "no-gradient": ("wrong-gradient", "half-precision", "device", "host-sync"),
}
# One line of code is often both: `.item()` cuts a term off, and waits for the GPU.
_SAME_CAUSE = {
    "no-gradient": ("wrong-gradient",),
    "wrong-gradient": ("device", "host-sync"),
    "python-loop": ("host-sync",),
}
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
        **kwargs: Passed to the loss. `check` has no options of its own; to silence a code, call
            `ignore` on the report.

    Returns:
        The findings, and the probes that could not run.

    Raises:
        TypeError: If `loss` is a class or is not callable, or if there is no input tensor.
        ValueError: If every prediction is empty, or an input is on the meta device.

    Example:
        ```python
        report = sp.check(my_loss, pred, target, mask=mask)
        assert report.ok, report
        ```
    """
    if isinstance(loss, type):
        raise TypeError(
            f"`loss` is the class {loss.__name__}. Pass an instance: {loss.__name__}()."
        )
    if not callable(loss):
        raise TypeError(
            f"`loss` must be a function or a module, got {type(loss).__name__}. Pass the loss "
            "itself and then its inputs, as in `check(my_loss, pred, target)`."
        )
    name = getattr(getattr(loss, "func", loss), "__name__", type(loss).__name__)
    with _isolated():
        subject = Subject(loss, args, kwargs)
        _validate(subject)
        try:
            with guard_against_asserts(subject.inputs.values()):
                return _with_doubt(_report(name, subject), subject)
        finally:
            subject.state.restore(thorough=True)
            subject.random.restore()


def _validate(subject: Subject) -> None:
    if not subject.inputs:
        raise TypeError(
            "`check` needs example tensors for the loss, and got none. Pass them after the loss: "
            "`check(my_loss, pred, target)`."
        )
    if (names := subject.predictions) and not any(subject.inputs[n].numel() for n in names):
        raise ValueError(f"`{names[0]}` is empty. Pass a prediction that has elements.")
    if meta := [name for name, tensor in subject.inputs.items() if tensor.is_meta]:
        raise ValueError(f"`{meta[0]}` is on the meta device. Pass a tensor that has values.")


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Gradients are on, compiled code runs eagerly, and the loss's many calls print nothing."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if _torch.is_compiler_loaded():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _with_doubt(report: CheckReport, subject: Subject) -> CheckReport:
    """An error that lies in a result which may only be logged becomes a warning."""
    if not (report.errors and report.ran and subject.unsure):
        return report
    subject.terms = [name for name in subject.terms if name not in subject.unsure]
    sure = {error.code for error in _report(report.name, subject).errors}
    findings = [
        replace(item, severity="warning")
        if item in report.errors and item.code not in sure
        else item
        for item in report.findings
    ]
    return CheckReport(report.name, _in_order(findings), report.skipped)


def _report(name: str, subject: Subject) -> CheckReport:
    if not subject.predictions:
        first, tensor = next(iter(subject.inputs.items()))
        message = f"No input requires grad, and the first, `{first}`, is {tensor.dtype}."
        fix = "Pass the prediction as the model returns it, or call `.requires_grad_()` on it."
        return _did_not_run(name, Finding("no-gradient", "error", message, fix))
    try:
        case = Case(subject)
    except (Exception, TooManyCalls) as error:
        return CheckReport(name, [], [_crashed(code, error) for code in CODES])
    if (fault := on_given_inputs(case)) is not None:
        return _did_not_run(name, fault)
    findings: list[Finding] = []
    skipped: list[Skipped] = []
    if case.too_long:
        shape = tuple(case.given.inputs[case.lead].shape)
        reason = f"the loss makes too many calls, so it was checked on a crop of shape {shape}"
        skipped.append(Skipped("nonfinite", "the inputs at full size", reason))
    for code in PROBES:
        errors = (item for item in findings if item.severity == "error")
        cause = next((item for item in errors if code in _CONSEQUENCES.get(item.code, ())), None)
        for item in [_explained_by(cause, code)] if cause else _run_probe(code, case):
            if isinstance(item, Skipped):
                skipped.append(item)
            elif earlier := next((other for other in findings if _repeats(item, other)), None):
                skipped.append(_explained_by(earlier, code))
            else:
                findings.append(item)
    return CheckReport(name, _in_order(findings), skipped)


def _explained_by(earlier: Finding, code: str) -> Skipped:
    return Skipped(code, "", f"fix the {earlier.code} {earlier.severity} first")


def _repeats(item: Finding, earlier: Finding) -> bool:
    is_milder = SEVERITIES.index(item.severity) >= SEVERITIES.index(earlier.severity)
    same_line = (item.file, item.line) == (earlier.file, earlier.line)
    same_call = earlier.message.partition(",")[0].lower() in item.message  # "starting at `log`"
    return is_milder and same_line and (item.code in _SAME_CAUSE.get(earlier.code, ()) or same_call and item.code != earlier.code)


def _run_probe(code: str, case: Case) -> Iterator[Finding | Skipped]:
    stops = case.subject.stops
    try:
        for name in _PRIVATE_NAMES.get(code, ()):
            if _torch.find(name) is None:
                raise CannotProbe(_torch.describe_missing(name))
        yield from PROBES[code](case)
    except CannotProbe as reason:
        yield Skipped(code, "", str(reason))
    except TooManyCalls:
        yield Skipped(code, "", "the loss makes too many calls")
    except Exception as error:
        # The other families still have something to say.
        yield _crashed(code, error)
    if case.subject.stops > stops:
        yield Skipped(code, "", "a run took far longer than the given inputs did, and was stopped")


def _crashed(code: str, error: BaseException) -> Skipped:
    return Skipped(code, "", f"the probe itself failed with {describe(error)}", crashed=True)


def _in_order(findings: list[Finding]) -> list[Finding]:
    unique = {(f.code, f.file, f.line, f.message): f for f in reversed(findings)}
    kept = reversed(unique.values())
    return sorted(kept, key=lambda f: (SEVERITIES.index(f.severity), CODES.index(f.code)))


def _did_not_run(name: str, fault: Finding) -> CheckReport:
    reason = "the loss does not run on the given inputs"
    skipped = [Skipped(code, "", reason) for code in CODES if code != fault.code]
    return CheckReport(name, [fault], skipped, ran=False)
