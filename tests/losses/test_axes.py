"""Which axes a mask or weight lands on, above all when sizes happen to be equal."""

import pytest
import torch
from torch.testing import assert_close

from setpoint import losses


@pytest.mark.parametrize("ndim", [4, 5])
@pytest.mark.parametrize("name", ["mask", "weight"])
def test_the_number_of_axes_decides(ndim, name):
    pred = torch.rand([3] * ndim)
    given = torch.rand([3] * (ndim - 1)) > 0.5
    for part, meant in [(given, given[:, None]), (given[None], given), (given[0], given[0])]:
        actual = losses.l1_loss(pred, 0 * pred, reduction="none", **{name: part})
        assert_close(actual, pred * meant)


def test_a_mask_of_voxels_is_shared_by_the_samples():
    logits, labels = torch.randn(3, 3, 3, 3, 3), torch.randint(3, (3, 3, 3, 3))
    mask = torch.rand(3, 3, 3) > 0.5
    expected = losses.cross_entropy(logits, labels.where(mask, -100))
    assert_close(losses.cross_entropy(logits, labels, mask=mask), expected)


def test_a_weight_per_channel_needs_a_batch_axis():
    pred = torch.rand(2, 3, 4, 5)
    with pytest.raises(ValueError, match=r"weight must broadcast.*batch axis with `\[None\]`"):
        losses.mse_loss(pred, pred, weight=torch.ones(3, 1, 1))


@pytest.mark.parametrize(
    ("shape", "remedy"),
    [((16, 24, 3), ".movedim(-1, 0)[None]"), ((2, 16, 24, 3), ".movedim(-1, 1)")],
)
def test_an_image_with_its_channels_last_is_refused(shape, remedy):
    with pytest.raises(ValueError, match="channels on axis 1") as error:
        losses.total_variation(torch.rand(shape))
    assert remedy in str(error.value)
