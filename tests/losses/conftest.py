import pytest

from setpoint.losses._core import masks
from setpoint.losses._ssim import by_torch


@pytest.fixture(autouse=True)
def path(request, monkeypatch):
    """Small test inputs are masked and chunked as large ones are.

    With the parameter "shipped", an input's real size decides.
    """
    if getattr(request, "param", "as-large") == "as-large":
        monkeypatch.setattr(masks, "LARGE", 0)
        monkeypatch.setattr(by_torch, "_CHUNK", 400)
