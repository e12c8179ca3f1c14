"""Which axes a mask or weight lands on, above all when sizes happen to be equal."""

from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from setpoint import depth, losses
from tests.losses.cases import log_ratio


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


@pytest.mark.parametrize("name", ["mask", "weight"])
@pytest.mark.parametrize(
    ("shape", "given"),
    [
        ((2, 2, 4), (2, 4)),
        ((2, 3, 4), (2, 4)),
        ((2, 3, 4), (3, 4)),
        ((1, 1, 4), (1, 4)),
        ((4, 4), (4,)),
        ((3, 4), (4,)),
        ((4, 3, 4, 4), (4,)),
    ],
    ids=str,
)
def test_what_could_mean_the_samples_is_refused_at_every_size(name, shape, given):
    pred, shared = torch.rand(shape), {name: torch.ones(given, dtype=torch.bool)}
    multilabel = partial(losses.cross_entropy, multilabel=True)
    for loss in (losses.l1_loss, losses.cauchy_loss, losses.rmse_loss, log_ratio, multilabel):
        with pytest.raises(ValueError, match=rf"{name} must"):
            loss(pred, pred, **shared)


def test_the_refusal_gives_both_spellings():
    pred = torch.rand(2, 2, 4)
    with pytest.raises(ValueError, match=r"`\[:, None\]` if it starts with the batch.*`\[None\]`"):
        losses.l1_loss(pred, pred, mask=pred[:, 0] > 0)


def test_maps_without_channels_share_a_mask_of_pixels():
    pred, target = 1 + torch.rand(2, 4, 4, 4)
    mask = torch.rand(4, 4) > 0.3
    ssim = partial(losses.ssim_loss, data_range=1, window_size=3)
    for loss in (depth.l1_loss, depth.pearson_loss, depth.photometric_loss, ssim):
        assert_close(loss(pred, target, mask=mask), loss(pred, target, mask=mask[None]))


def test_sequences_and_clouds_of_points_share_no_mask():
    values, mask = torch.rand(3, 3, 3), torch.ones(3, dtype=torch.bool)
    for call in (
        partial(losses.cross_entropy, values, values.argmax(1)),
        partial(losses.distance_loss, values, values, -1),
    ):
        with pytest.raises(ValueError, match="in one way only"):
            call(mask=mask)


@pytest.mark.parametrize("module", [losses.CrossEntropyLoss, losses.FocalLoss, losses.DiceLoss])
@pytest.mark.parametrize("shape", [(3, 3), (5, 3), (2, 3, 3), (2, 3, 4, 3)], ids=str)
def test_torchs_spelling_of_class_weights_is_refused(module, shape):
    logits, weight = torch.randn(shape), torch.tensor([1.0, 2, 5])
    for call in (module, partial(module.function, logits, logits.argmax(1))):
        with pytest.raises(ValueError, match="`class_weight`"):
            call(weight=weight)


def test_a_weight_for_each_sample_has_an_axis_for_the_classes():
    logits, labels, weight = torch.randn(3, 3), torch.tensor([2, 0, 0]), torch.tensor([1.0, 2, 5])
    expected = (functional.cross_entropy(logits, labels, reduction="none") * weight).mean()
    assert_close(losses.cross_entropy(logits, labels, weight=weight[:, None]), expected)


@pytest.mark.parametrize("batch", [2, 4])
def test_four_lists_of_intrinsics_are_not_read_as_four_cameras(batch):
    maps = 1 + torch.rand(batch, 5, 6)
    with pytest.raises(ValueError, match="pass four tensors"):
        depth.normal_loss(maps, maps, intrinsics=[[x] * batch for x in (9.0, 8.0, 2.0, 3.0)])
