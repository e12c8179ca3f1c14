"""Other libraries' losses. A library that is not installed is left out."""

import sys
from functools import partial
from importlib import import_module
from importlib.util import find_spec, module_from_spec

import kornia.losses
import monai.losses
import pytorch_msssim

SMP = "segmentation_models_pytorch"
PACKAGES = ("torch", "kornia", "monai", "pytorch-msssim", "torchmetrics", "triton", SMP)


def _smp_losses():
    spec = find_spec(SMP)
    if spec is None:
        return None
    # Its models need torchvision and its losses do not, so the package's own code is not run.
    sys.modules.setdefault(SMP, module_from_spec(spec))
    return import_module(f"{SMP}.losses")


smp = _smp_losses()
torchmetrics = find_spec("torchmetrics") and import_module("torchmetrics.functional.image")


def robust(name):
    return {"kornia": partial(getattr(kornia.losses, f"{name}_loss"), reduction="mean")}


def variation():
    return {"kornia": lambda x: kornia.losses.total_variation(x, "mean").mean()}


def _with_label_channel(loss):
    return lambda logits, labels: loss(logits, labels[:, None])


def focal():
    return {
        "kornia": partial(kornia.losses.focal_loss, alpha=None, reduction="mean"),
        "MONAI": _with_label_channel(monai.losses.FocalLoss(to_onehot_y=True, use_softmax=True)),
        **({"smp": smp.FocalLoss("multiclass")} if smp else {}),
    }


def binary_focal():
    return {
        "kornia": partial(
            kornia.losses.binary_focal_loss_with_logits, alpha=None, reduction="mean"
        ),
        "MONAI": monai.losses.FocalLoss(),
        **({"smp": smp.FocalLoss("binary")} if smp else {}),
    }


def dice():
    pooled = monai.losses.DiceLoss(to_onehot_y=True, softmax=True, batch=True)
    return {
        "MONAI": _with_label_channel(pooled),
        "kornia": lambda logits, labels: kornia.losses.dice_loss(
            logits.flatten(3), labels.flatten(2), average="macro"
        ),
        **({"smp": smp.DiceLoss("multiclass")} if smp else {}),
    }


def binary_dice():
    return {
        "MONAI": monai.losses.DiceLoss(sigmoid=True, batch=True),
        **({"smp": smp.DiceLoss("binary")} if smp else {}),
    }


def ssim():
    """None of them takes a mask, so they are given one and ignore it."""
    of_monai = monai.losses.SSIMLoss(2)
    found = {
        "pytorch-msssim": lambda x, y, *_: 1 - pytorch_msssim.ssim(x, y, data_range=1.0),
        "kornia": lambda x, y, *_: kornia.losses.ssim_loss(x, y, 11, padding="valid"),
        "MONAI": lambda x, y, *_: of_monai(x, y),
    }
    if torchmetrics:
        measure = torchmetrics.structural_similarity_index_measure
        found["torchmetrics"] = lambda x, y, *_: 1 - measure(x, y, data_range=1.0)
    return found


def volume_ssim():
    # The others do not separate the window, and so take 11^3 products a voxel instead of 33.
    return {"pytorch-msssim": ssim()["pytorch-msssim"]}


def ms_ssim():
    found = {"pytorch-msssim": lambda x, y: 1 - pytorch_msssim.ms_ssim(x, y, data_range=1.0)}
    if torchmetrics:
        measure = torchmetrics.multiscale_structural_similarity_index_measure
        found["torchmetrics"] = lambda x, y: 1 - measure(x, y, data_range=1.0)
    return found
