import pytest

from setpoint.losses import _residuals, _windows


@pytest.fixture(autouse=True)
def _large_input_paths(monkeypatch):
    """Small test inputs take the fused kernels and the chunking that large ones do."""
    monkeypatch.setattr(_residuals, "FUSE_FROM", 0)
    monkeypatch.setattr(_windows, "_CHUNK", 400)
