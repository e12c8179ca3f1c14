"""`check`: run every family of probes, and gather one report."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from setpoint import _torch
from setpoint.checks._batch_dependence import probe_batch_dependence
from setpoint.checks._broadcast import probe_broadcast
from setpoint.checks._case import CannotProbe, Case
from setpoint.checks._device import probe_device
from setpoint.checks._device_asserts import guard_against_asserts
from setpoint.checks._failure import failure
from setpoint.checks._half_precision import probe_half_precision
from setpoint.checks._host_sync import probe_host_sync
from setpoint.checks._mask_leak import probe_mask_leak
from setpoint.checks._mutation import probe_mutation
from setpoint.checks._no_gradient import probe_no_gradient
from setpoint.checks._nonfinite import probe_nonfinite
from setpoint.checks._python_loop import probe_python_loop
from setpoint.checks._report import (
    CODES,
    SEVERITIES,
    CheckReport,
    Finding,
    Skipped,
    describe,
    finding,
)
from setpoint.checks._subject import Subject
from setpoint.checks._trace import TooManyCalls
from setpoint.checks._wrong_gradient import probe_wrong_gradient

_PROBES: dict[str, Callable[[Case], Iterable[Finding | Skipped]]] = {
    "no-gradient": probe_no_gradient,
    "wrong-gradient": probe_wrong_gradient,
    "nonfinite": probe_nonfinite,
    "mask-leak": probe_mask_leak,
    "broadcast": probe_broadcast,
    "half-precision": probe_half_precision,
    "device": probe_device,
    "host-sync": probe_host_sync,
    "python-loop": probe_python_loop,
    "mutation": probe_mutation,
    "batch-dependence": probe_batch_dependence,
}
# An error of one of these codes shows again under the others, which would only bury it.
_CONSEQUENCES = {
    "no-gradient": ("wrong-gradient", "half-precision", "device", "host-sync"),
    "broadcast": ("mask-leak", "half-precision", "batch-dependence"),
}
# A probe is skipped on a torch that lacks one of the private names behind it.
_OTHER_PRECISION = (_torch.DISPATCH_MODE, _torch.OPERATOR_SCHEMA)
_PRIVATE_NAMES = {
    "wrong-gradient": (_torch.VIEW_BASE, _torch.NODE_CLASS, *_OTHER_PRECISION),
    "half-precision": _OTHER_PRECISION,
    "mutation": (_torch.VERSION_COUNTER,),
}


def check(loss: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CheckReport:
    """Run a loss on example inputs, and on probes made from them, to find the usual bugs.

    The gradient is taken with respect to the first input, whether or not it requires grad. The
    inputs, the loss and the random state are left as they were. No GPU is needed.

    Args:
        loss: A function or a module. It may return a scalar, an unreduced tensor, or a dict or
            tuple of terms.
        *args: Example inputs, with the prediction first. Use a batch of at least two, with
            values like those in training.
        **kwargs: Passed to the loss. `check` has no options of its own; to silence a code, call
            `ignore` on the report.

    Returns:
        The findings, and the probes that could not run.

    Raises:
        TypeError: If `loss` is a class or is not callable, or if there is no input tensor.
        ValueError: If the prediction is empty, or an input is on the meta device.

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
                return _report(name, subject)
        finally:
            subject.state.restore(thorough=True)
            subject.random.restore()


def _validate(subject: Subject) -> None:
    if not subject.inputs:
        raise TypeError(
            "`check` needs example tensors for the loss, and got none. Pass them after the loss, "
            "with the prediction first: `check(my_loss, pred, target)`."
        )
    if empty := [name for name in subject.predictions if not subject.inputs[name].numel()]:
        raise ValueError(f"`{empty[0]}` is empty. Pass a prediction that has elements.")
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


def _report(name: str, subject: Subject) -> CheckReport:
    if not subject.predictions:
        first, tensor = next(iter(subject.inputs.items()))
        message = f"The first input, `{first}`, is {tensor.dtype} and cannot have a gradient."
        fix = "Pass the prediction first, as the model returns it: logits, not class indices."
        return _did_not_run(name, finding("no-gradient", "error", message, fix, subject.place))
    case = Case(subject)
    if (fault := failure(case)) is not None:
        return _did_not_run(name, fault)
    findings: list[Finding] = []
    skipped: list[Skipped] = []
    if case.too_long:
        shape = tuple(case.given.inputs[case.lead].shape)
        reason = f"the loss makes too many calls, so it was checked on a crop of shape {shape}"
        skipped.append(Skipped("nonfinite", "the inputs at full size", reason))
    for code in sorted(_PROBES, key=lambda code: code not in _CONSEQUENCES):
        errors = [item for item in findings if item.severity == "error"]
        cause = next((item for item in errors if code in _CONSEQUENCES.get(item.code, ())), None)
        for item in [_explained_by(cause, code)] if cause else _run_probe(code, case):
            if isinstance(item, Skipped):
                skipped.append(item)
            elif cut := next((error for error in errors if _is_same_read(item, error)), None):
                skipped.append(_explained_by(cut, code))
            else:
                findings.append(item)
    return CheckReport(name, _without_repeats(findings), skipped)


def _explained_by(error: Finding, code: str) -> Skipped:
    return Skipped(code, "", f"fix the {error.code} error first")


def _is_same_read(item: Finding, error: Finding) -> bool:
    """The `.item()` or `.numpy()` that cuts a term off also takes it off the device."""
    leaves_device = item.code in ("device", "host-sync") and error.code == "wrong-gradient"
    return leaves_device and (item.file, item.line) == (error.file, error.line)


def _run_probe(code: str, case: Case) -> Iterator[Finding | Skipped]:
    try:
        for name in _PRIVATE_NAMES.get(code, ()):
            if _torch.find(name) is None:
                raise CannotProbe(_torch.describe_missing(name))
        yield from _PROBES[code](case)
    except CannotProbe as reason:
        yield Skipped(code, "", str(reason))
    except TooManyCalls:
        yield Skipped(code, "", "the loss makes too many calls")
    except Exception as error:
        # The other families still have something to say.
        yield Skipped(code, "", f"the probe itself failed with {describe(error)}")


def _without_repeats(findings: list[Finding]) -> list[Finding]:
    unique: dict[object, Finding] = {}
    for item in findings:
        unique.setdefault((item.code, item.file, item.line, item.message), item)
    return sorted(
        unique.values(), key=lambda f: (SEVERITIES.index(f.severity), CODES.index(f.code))
    )


def _did_not_run(name: str, fault: Finding) -> CheckReport:
    reason = "the loss does not run on the given inputs"
    skipped = [Skipped(code, "", reason) for code in CODES if code != fault.code]
    return CheckReport(name, [fault], skipped, ran=False)
