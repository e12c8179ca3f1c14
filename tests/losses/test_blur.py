import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from setpoint.losses._ssim.blur import by_columns, by_rows, shifted_sums
from setpoint.losses._ssim.window import Window

SHAPES = [(1, 7, 7), (1, 7, 40), (5, 33, 7), (3, 18, 65), (2, 9, 32), (2, 7, 9, 12), (1, 13, 8, 7)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize(("size", "padding"), [(7, 0), (7, 6), (19, 18), (1, 0)])
def test_every_method_is_the_same_convolution(shape, size, padding):
    planes, window = torch.rand(shape), Window(size, 1.5, 1.0, tuple(range(1 - len(shape), 0)))
    row = torch.tensor(window.taps())
    kernel, convolve = row.outer(row), functional.conv2d
    if len(shape) == 4:
        kernel, convolve = kernel[..., None] * row, functional.conv3d
    expected = convolve(planes[:, None], kernel[None, None], padding=padding)[:, 0]
    for layout in (planes, planes.mT.contiguous().mT):
        assert_close(shifted_sums(layout, window, padding), expected)
        assert_close(by_columns(layout, row, padding), expected)
        assert_close(by_rows(layout, row, padding), expected)
