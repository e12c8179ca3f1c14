import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from setpoint.losses import _blur


@pytest.mark.parametrize("shape", [(1, 7, 7), (1, 7, 40), (5, 33, 7), (3, 18, 65)], ids=str)
@pytest.mark.parametrize("padding", [0, 6])
def test_every_method_is_the_same_convolution(shape, padding):
    planes, taps = torch.rand(shape), _blur.window_taps(7, 1.5)
    row = torch.tensor(taps)
    expected = functional.conv2d(planes[:, None], row.outer(row)[None, None], padding=padding)[:, 0]
    assert_close(_blur.shifted_sums(planes, taps, padding), expected)
    assert_close(_blur.by_columns(planes, row, padding), expected)
    assert_close(_blur.by_planes(planes, row, padding), expected)
