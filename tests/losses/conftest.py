import pytest

from setpoint.losses._core import residuals
from setpoint.losses._ssim import dissimilarity


@pytest.fixture(autouse=True)
def path(request, monkeypatch):
    """Small test inputs take the fused kernels and the chunking that large ones do.

    With the parameter "shipped", an input's real size decides.
    """
    if getattr(request, "param", "as-large") == "as-large":
        monkeypatch.setattr(residuals, "FUSE_FROM", 0)
        monkeypatch.setattr(dissimilarity, "_CHUNK", 400)
