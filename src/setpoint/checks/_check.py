"""`check`: run every probe, and gather one report."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from setpoint.checks._case import CannotProbe, Case, subjects
from setpoint.checks._report import CHECK_CODES, CheckReport, Finding, Skipped, describe, rank
from setpoint.checks.probes import (
    _activation,
    _broadcast,
    _device,
    _gradient,
    _half_precision,
    _mask_leak,
    _mutation,
    _nonfinite,
)

# Causes come before their consequences. `nonfinite` also reports each `exception`.
PROBES = {
    "broadcast": _broadcast.probe,
    "no-gradient": _gradient.missing,
    "wrong-gradient": _gradient.wrong,
    "activation": _activation.probe,
    "nonfinite": _nonfinite.probe,
    "mask-leak": _mask_leak.probe,
    "half-precision": _half_precision.probe,
    "device": _device.probe,
    "mutation": _mutation.probe,
}
# An error of one of these codes shows again under the others, which would only bury it.
_CONSEQUENCES = {
    "broadcast": ("mask-leak", "half-precision"),
    "no-gradient": ("wrong-gradient", "half-precision", "device"),
    "nonfinite": ("half-precision",),
}


def check(loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CheckReport:
    """Run a loss on example inputs, and on variations of them, to find mechanical faults.

    Args:
        loss: A function or a module. It may return a scalar, an unreduced tensor, or a dict or
            tuple of terms.
        *args: Example inputs. Use a batch of at least two, with values like those in training.
            Those that require grad are the predictions, or else the first is.
        **kwargs: Passed to the loss. To silence a code, call `ignore` on the report.

    Raises:
        TypeError: If `loss` is a class or is not callable, or if there is no input tensor.
        ValueError: If every prediction is empty, an input is on the meta device, or the loss
            differentiates one input with respect to another.
    """
    with subjects({"loss": loss}, args, kwargs) as (subject,):
        if not subject.predictions:
            message = "No input requires grad, and the first is not of floating point."
            fix = "Pass the prediction as the model returns it, or call `.requires_grad_()` on it."
            return _stopped_by(subject.name, Finding("no-gradient", "error", message, fix))
        if fault := _nonfinite.on_raising(case := Case(subject)):
            return _stopped_by(subject.name, fault)
        return CheckReport(subject.name, *_probe(case))


def _probe(case: Case) -> tuple[list[Finding], list[Skipped]]:
    findings, skipped = list[Finding](), list[Skipped]()
    try:
        case.find_roles()
    except Exception as error:
        return [], [_crashed(code, error) for code in CHECK_CODES]
    for code, probe in PROBES.items():
        try:
            for error_code in (item.code for item in findings if item.severity == "error"):
                if code in _CONSEQUENCES.get(error_code, ()):
                    raise CannotProbe(f"fix the {error_code} error first")
            for item in probe(case):
                if isinstance(item := replace(item, code=item.code or code), Skipped):
                    skipped.append(item)
                elif item.file or not (place := case.subject.place):
                    findings.append(item)
                else:
                    findings.append(replace(item, file=place.file, line=place.line))
        except CannotProbe as reason:
            skipped.append(Skipped(code, "", str(reason)))
        except Exception as error:  # The other probes still have something to say.
            skipped.append(_crashed(code, error))
    return sorted(findings, key=rank), skipped


def _crashed(code: str, error: Exception) -> Skipped:
    return Skipped(code, "", f"the probe itself failed with {describe(error)}", True)


def _stopped_by(name: str, fault: Finding) -> CheckReport:
    reason = f"fix the {fault.code} error first"
    skipped = [Skipped(code, "", reason) for code in CHECK_CODES if code != fault.code]
    return CheckReport(name, [fault], skipped, ran=False)
