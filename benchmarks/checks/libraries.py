"""The losses of kornia and MONAI with fitting inputs, and each error reproduced without `check`."""

import torch
from kornia import losses as kornia
from monai import losses as monai
from torch.nn import functional as F

from benchmarks.checks.corpus._example import (
    Example,
    binary_logits,
    embeddings,
    images,
    segmentation,
)
from benchmarks.checks.corpus.research_faulty import boxes


def volumes():
    return torch.rand(2, 1, 12, 12, 12), torch.rand(2, 1, 12, 12, 12)


def heatmaps():
    return tuple(torch.randn(2, 2, 64).softmax(-1).view(2, 2, 8, 8) for _ in range(2))


def classes(*size):
    return torch.randn(2, 3, *size).softmax(1), torch.randint(3, (2, 1, *size))


def one_hot():
    scores, labels = segmentation()
    return scores, F.one_hot(labels, 4).movedim(-1, 1).float()


def one_hot_probabilities():
    scores, labels = one_hot()
    return scores.softmax(1), labels


def two_classes():
    labels = F.one_hot(torch.randint(2, (2, 12, 12)), 2).movedim(-1, 1).float()
    return torch.randn(2, 2, 12, 12).softmax(1), labels


def masked_one_hot():
    return *one_hot_probabilities(), {"mask": (torch.rand(2, 1, 12, 12) < 0.7).float()}


def hinge():
    scores, labels = binary_logits()
    return scores, labels[:, 0].long()


def signals(*shape):
    return lambda: (torch.rand(shape), torch.rand(shape))


def field():
    return (torch.randn(2, 2, 12, 12),)


def _entry(loss, inputs, *args, **options):
    """An `Example` whose module is built with these arguments."""
    built = (lambda: loss(*args, **options)) if isinstance(loss, type) else lambda: loss
    return Example(built, inputs, None, loss.__name__, is_factory=True)


KORNIA = [
    _entry(kornia.BinaryFocalLossWithLogits, binary_logits, 0.25, reduction="mean"),
    _entry(kornia.CauchyLoss, images, "mean"),
    _entry(kornia.CharbonnierLoss, images, "mean"),
    _entry(kornia.DiceLoss, segmentation),
    _entry(kornia.FocalLoss, segmentation, 0.5, reduction="mean"),
    _entry(kornia.GemanMcclureLoss, images, "mean"),
    _entry(kornia.HausdorffDTLoss, lambda: classes(12, 12)),
    _entry(kornia.HausdorffERLoss, lambda: classes(12, 12)),
    _entry(kornia.HausdorffERLoss3D, lambda: classes(6, 6, 6)),
    _entry(kornia.InverseDepthSmoothnessLoss, lambda: (torch.rand(2, 1, 24, 24), images()[0])),
    _entry(kornia.LovaszHingeLoss, hinge),
    _entry(kornia.LovaszSoftmaxLoss, segmentation),
    _entry(kornia.MS_SSIMLoss, images),
    _entry(kornia.PSNRLoss, images, 1.0),
    _entry(kornia.SSIM3DLoss, volumes, 5),
    _entry(kornia.SSIMLoss, images, 11),
    _entry(kornia.TotalVariation, lambda: images()[:1]),
    _entry(kornia.TverskyLoss, segmentation, 0.5, 0.5),
    _entry(kornia.WelschLoss, images, "mean"),
    _entry(kornia.js_div_loss_2d, heatmaps),
    _entry(kornia.kl_div_loss_2d, heatmaps),
    _entry(kornia.mutual_information_loss, signals(2, 100)),
    _entry(kornia.mutual_information_loss_2d, signals(2, 10, 10)),
    _entry(kornia.mutual_information_loss_3d, signals(2, 5, 5, 5)),
    _entry(kornia.normalized_mutual_information_loss, signals(2, 100)),
    _entry(kornia.normalized_mutual_information_loss_2d, signals(2, 10, 10)),
    _entry(kornia.normalized_mutual_information_loss_3d, signals(2, 5, 5, 5)),
]

MONAI = [
    _entry(monai.AUCMLoss, lambda: (torch.rand(16, 1), (torch.rand(16, 1) < 0.5).float())),
    _entry(monai.AsymmetricUnifiedFocalLoss, two_classes),
    _entry(monai.BarlowTwinsLoss, embeddings),
    _entry(monai.BendingEnergyLoss, field),
    _entry(monai.BoundaryLoss, one_hot_probabilities),
    _entry(monai.BoxGIoULoss, boxes),
    _entry(monai.ContrastiveLoss, embeddings),
    _entry(
        monai.DeepSupervisionLoss,
        lambda: ([one_hot()[0], torch.randn(2, 4, 6, 6)], one_hot()[1]),
        monai.DiceLoss(softmax=True),
    ),
    _entry(monai.DiceCELoss, one_hot, softmax=True),
    _entry(monai.DiceFocalLoss, one_hot, softmax=True),
    _entry(monai.DiceLoss, one_hot_probabilities),
    _entry(monai.DiffusionLoss, field),
    _entry(monai.FocalLoss, one_hot),
    _entry(monai.GeneralizedDiceFocalLoss, one_hot, softmax=True),
    _entry(monai.GeneralizedDiceLoss, one_hot_probabilities),
    _entry(monai.GeneralizedWassersteinDiceLoss, segmentation, 1 - torch.eye(4)),
    _entry(monai.GlobalMutualInformationLoss, signals(2, 1, 12, 12)),
    _entry(monai.HardL1ACELoss, one_hot_probabilities),
    _entry(monai.HausdorffDTLoss, one_hot_probabilities),
    _entry(monai.JukeboxLoss, images, 2),
    _entry(monai.LocalNormalizedCrossCorrelationLoss, volumes),
    _entry(monai.LogHausdorffDTLoss, one_hot_probabilities),
    _entry(monai.MCCLoss, one_hot_probabilities),
    _entry(monai.MaskedDiceLoss, masked_one_hot),
    _entry(monai.MaskedLoss, masked_one_hot, monai.DiceLoss()),
    _entry(monai.MultiScaleLoss, images, torch.nn.MSELoss(), [0, 1]),
    _entry(monai.NACLLoss, segmentation, 4, 2),
    _entry(monai.PatchAdversarialLoss, lambda: (torch.randn(2, 1, 8, 8), True, False)),
    _entry(monai.SSIMLoss, images, 2),
    _entry(monai.SURELoss, lambda: (torch.tanh, torch.randn(2, 1, 8, 8), torch.randn(2, 1, 8, 8))),
    _entry(monai.SoftDiceclDiceLoss, one_hot_probabilities),
    _entry(monai.SoftL1ACELoss, one_hot_probabilities),
    _entry(monai.SoftclDiceLoss, one_hot_probabilities),
    _entry(monai.TverskyLoss, one_hot_probabilities),
]


def psnr_of_equal_images():
    image = torch.rand(1, 3, 4, 4)
    return kornia.psnr_loss(image, image, 1.0)


# Each gives a value that is not finite. The survey fails on an error that is not listed here.
REPRODUCTIONS = {
    ("kornia", "PSNRLoss", "nonfinite"): ("`psnr_loss(x, x, 1.0)`", psnr_of_equal_images),
}
LIBRARIES = {"kornia": KORNIA, "monai": MONAI}
