"""On kornia and MONAI, `check` reports only real errors, and `compare` no false difference."""

from functools import partial

import kornia.losses
import pytest
import pytorch_msssim

from benchmarks.checks import libraries
from benchmarks.checks.libraries import LIBRARIES, MONAI_IMPORTS, REPRODUCTIONS
from setpoint import compare, losses

# Its 33-tap dense windows take most of the survey's time, and it adds no kind of input.
SLOW = "MS_SSIMLoss"


@pytest.mark.skipif(not MONAI_IMPORTS, reason="MONAI needs TorchScript, which this torch lacks")
def test_both_libraries_are_surveyed():
    assert LIBRARIES["kornia"] and LIBRARIES["monai"]


@pytest.mark.parametrize(
    ("library", "example"),
    [
        pytest.param(library, example, id=f"{library}.{example.name}")
        for library, examples in LIBRARIES.items()
        for example in examples
        if example.name != SLOW
    ],
)
def test_every_error_is_real(library, example):
    report = example.check()
    for error in report.errors:
        assert (library, example.name, error.code) in REPRODUCTIONS, report
        assert REPRODUCTIONS[library, example.name, error.code]()
    assert not [item for item in report.skipped if "itself failed" in item.reason], report


ROBUST = ("cauchy_loss", "charbonnier_loss", "geman_mcclure_loss", "welsch_loss")
PEERS = {
    **{
        name: (getattr(losses, name), partial(getattr(kornia.losses, name), reduction="mean"))
        for name in ROBUST
    },
    "pytorch_msssim": (
        partial(losses.ssim_loss, data_range=1.0),
        lambda x, y: 1 - pytorch_msssim.ssim(x, y, data_range=1.0),
    ),
    "kornia's ssim": (
        partial(losses.ssim_loss, data_range=1.0),
        lambda x, y: 2 * kornia.losses.ssim_loss(x, y, 11, padding="valid"),
    ),
}


@pytest.mark.parametrize("name", PEERS)
def test_built_in_loss_raises_no_alarm_beside_its_peer(name):
    report = compare(*PEERS[name], *libraries.images())
    assert report.ok and not report.warnings, report


def test_focal_loss_raises_no_alarm_beside_kornias():
    def peer(logits, labels):  # It also averages over the classes.
        return logits.shape[1] * kornia.losses.focal_loss(logits, labels, None, reduction="mean")

    report = compare(losses.focal_loss, peer, *libraries.segmentation())
    assert report.ok and not report.warnings, report


@pytest.mark.skipif(not MONAI_IMPORTS, reason="MONAI needs TorchScript, which this torch lacks")
def test_dice_loss_raises_no_alarm_beside_monais():
    dice = libraries.monai.DiceLoss(to_onehot_y=True, softmax=True, batch=True)
    report = compare(losses.dice_loss, lambda x, y: dice(x, y[:, None]), *libraries.segmentation())
    assert report.ok and not report.warnings, report
