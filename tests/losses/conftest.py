import pytest

from setpoint.losses import _windows
from setpoint.losses._core import residuals


@pytest.fixture(autouse=True)
def path(request, monkeypatch):
    """Small test inputs take the fused kernels and the chunking that large ones do.

    With the parameter "shipped", an input's real size decides.
    """
    if getattr(request, "param", "as-large") == "as-large":
        monkeypatch.setattr(residuals, "FUSE_FROM", 0)
        monkeypatch.setattr(_windows, "_CHUNK", 400)
