"""One file for each code, with a function `probe`, and the experiments that they share."""

from collections.abc import Callable, Iterable

from setpoint.checks._case import Case
from setpoint.checks._report import Finding, Skipped
from setpoint.checks.probes import (
    _activation,
    _broadcast,
    _device,
    _half_precision,
    _mask_leak,
    _mutation,
    _no_gradient,
    _nonfinite,
    _wrong_gradient,
    _wrong_optimum,
)

# In the order in which they run. `nonfinite` also reports each `exception` on a variation.
PROBES: dict[str, Callable[[Case], Iterable[Finding | Skipped]]] = {
    "broadcast": _broadcast.probe,
    "no-gradient": _no_gradient.probe,
    "wrong-gradient": _wrong_gradient.probe,
    "activation": _activation.probe,
    "wrong-optimum": _wrong_optimum.probe,
    "nonfinite": _nonfinite.probe,
    "mask-leak": _mask_leak.probe,
    "half-precision": _half_precision.probe,
    "device": _device.probe,
    "mutation": _mutation.probe,
}
