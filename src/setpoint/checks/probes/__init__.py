"""One file for each code, and the experiments that several of them share."""

from collections.abc import Callable, Iterable

from setpoint.checks._case import Case
from setpoint.checks._report import Finding, Skipped
from setpoint.checks.probes._activation import probe_activation
from setpoint.checks.probes._batch_dependence import probe_batch_dependence
from setpoint.checks.probes._broadcast import probe_broadcast
from setpoint.checks.probes._device import probe_device
from setpoint.checks.probes._exception import probe_exception
from setpoint.checks.probes._half_precision import probe_half_precision
from setpoint.checks.probes._host_sync import probe_host_sync
from setpoint.checks.probes._mask_leak import probe_mask_leak
from setpoint.checks.probes._mutation import probe_mutation
from setpoint.checks.probes._no_gradient import probe_no_gradient
from setpoint.checks.probes._nonfinite import probe_nonfinite
from setpoint.checks.probes._python_loop import probe_python_loop
from setpoint.checks.probes._wrong_gradient import probe_wrong_gradient
from setpoint.checks.probes._wrong_optimum import probe_wrong_optimum

# Causes run before their consequences.
PROBES: dict[str, Callable[[Case], Iterable[Finding | Skipped]]] = {
    "broadcast": probe_broadcast,
    "no-gradient": probe_no_gradient,
    "wrong-gradient": probe_wrong_gradient,
    "activation": probe_activation,
    "wrong-optimum": probe_wrong_optimum,
    "nonfinite": probe_nonfinite,
    "exception": probe_exception,
    "mask-leak": probe_mask_leak,
    "half-precision": probe_half_precision,
    "device": probe_device,
    "python-loop": probe_python_loop,
    "host-sync": probe_host_sync,
    "mutation": probe_mutation,
    "batch-dependence": probe_batch_dependence,
}
