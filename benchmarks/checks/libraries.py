"""The losses of kornia and MONAI with fitting inputs, and each error reproduced without `check`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from kornia import losses as kornia
from torch.nn import functional as F

from setpoint import check

# MONAI 1.6 cannot be imported on a torch without TorchScript, such as 2.16.
MONAI_IMPORTS = hasattr(torch.jit, "interface")
if MONAI_IMPORTS:
    from monai import losses as monai


@dataclass(frozen=True)
class Example:
    name: str
    build: Callable
    inputs: Callable

    def check(self):
        torch.manual_seed(0)
        args = list(self.inputs())
        kwargs = args.pop() if isinstance(args[-1], dict) else {}
        return check(self.build(), *args, **kwargs)


def images():
    return torch.rand(2, 3, 24, 24), torch.rand(2, 3, 24, 24)


def segmentation():
    return torch.randn(2, 4, 12, 12), torch.randint(4, (2, 12, 12))


def binary_logits():
    return torch.randn(4, 1, 16, 16), (torch.rand(4, 1, 16, 16) < 0.4).float()


def embeddings():
    return torch.randn(12, 8), torch.randn(12, 8)


def boxes():
    corners = torch.rand(2, 10, 2) * 5
    return torch.cat([corners, corners + 1 + torch.rand(2, 10, 2)], -1).unbind()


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


def _entry(name, inputs, *args, **options):
    """A loss, its inputs, and the arguments that its module is built with."""
    return name, inputs, args, options


def _example(library, name, inputs, args, options):
    loss = getattr(library, name)
    built = (lambda: loss(*args, **options)) if isinstance(loss, type) else lambda: loss
    return Example(name, built, inputs)


def _examples(library, entries):
    # The releases that install on Python 3.10 lack the newest losses.
    return [_example(library, *entry) for entry in entries if hasattr(library, entry[0])]


KORNIA = [
    _entry("BinaryFocalLossWithLogits", binary_logits, 0.25, reduction="mean"),
    _entry("CauchyLoss", images, "mean"),
    _entry("CharbonnierLoss", images, "mean"),
    _entry("DiceLoss", segmentation),
    _entry("FocalLoss", segmentation, 0.5, reduction="mean"),
    _entry("GemanMcclureLoss", images, "mean"),
    _entry("HausdorffDTLoss", lambda: classes(12, 12)),
    _entry("HausdorffERLoss", lambda: classes(12, 12)),
    _entry("HausdorffERLoss3D", lambda: classes(6, 6, 6)),
    _entry("InverseDepthSmoothnessLoss", lambda: (torch.rand(2, 1, 24, 24), images()[0])),
    _entry("LovaszHingeLoss", hinge),
    _entry("LovaszSoftmaxLoss", segmentation),
    _entry("MS_SSIMLoss", images),
    _entry("PSNRLoss", images, 1.0),
    _entry("SSIM3DLoss", volumes, 5),
    _entry("SSIMLoss", images, 11),
    _entry("TotalVariation", lambda: images()[:1]),
    _entry("TverskyLoss", segmentation, 0.5, 0.5),
    _entry("WelschLoss", images, "mean"),
    _entry("js_div_loss_2d", heatmaps),
    _entry("kl_div_loss_2d", heatmaps),
    _entry("mutual_information_loss", signals(2, 100)),
    _entry("mutual_information_loss_2d", signals(2, 10, 10)),
    _entry("mutual_information_loss_3d", signals(2, 5, 5, 5)),
    _entry("normalized_mutual_information_loss", signals(2, 100)),
    _entry("normalized_mutual_information_loss_2d", signals(2, 10, 10)),
    _entry("normalized_mutual_information_loss_3d", signals(2, 5, 5, 5)),
]


def monai_entries():
    return [
        _entry("AUCMLoss", lambda: (torch.rand(16, 1), (torch.rand(16, 1) < 0.5).float())),
        _entry("AsymmetricUnifiedFocalLoss", two_classes),
        _entry("BarlowTwinsLoss", embeddings),
        _entry("BendingEnergyLoss", field),
        _entry("BoundaryLoss", one_hot_probabilities),
        _entry("BoxGIoULoss", boxes),
        _entry("ContrastiveLoss", embeddings),
        _entry(
            "DeepSupervisionLoss",
            lambda: ([one_hot()[0], torch.randn(2, 4, 6, 6)], one_hot()[1]),
            monai.DiceLoss(softmax=True),
        ),
        _entry("DiceCELoss", one_hot, softmax=True),
        _entry("DiceFocalLoss", one_hot, softmax=True),
        _entry("DiceLoss", one_hot_probabilities),
        _entry("DiffusionLoss", field),
        _entry("FocalLoss", one_hot),
        _entry("GeneralizedDiceFocalLoss", one_hot, softmax=True),
        _entry("GeneralizedDiceLoss", one_hot_probabilities),
        _entry("GeneralizedWassersteinDiceLoss", segmentation, 1 - torch.eye(4)),
        _entry("GlobalMutualInformationLoss", signals(2, 1, 12, 12)),
        _entry("HardL1ACELoss", one_hot_probabilities),
        _entry("HausdorffDTLoss", one_hot_probabilities),
        _entry("JukeboxLoss", images, 2),
        _entry("LocalNormalizedCrossCorrelationLoss", volumes),
        _entry("LogHausdorffDTLoss", one_hot_probabilities),
        _entry("MCCLoss", one_hot_probabilities),
        _entry("MaskedDiceLoss", masked_one_hot),
        _entry("MaskedLoss", masked_one_hot, monai.DiceLoss()),
        _entry("MultiScaleLoss", images, torch.nn.MSELoss(), [0, 1]),
        _entry("NACLLoss", segmentation, 4, 2),
        _entry("PatchAdversarialLoss", lambda: (torch.randn(2, 1, 8, 8), True, False)),
        _entry("SSIMLoss", images, 2),
        _entry("SURELoss", lambda: (torch.tanh, torch.randn(2, 1, 8, 8), torch.randn(2, 1, 8, 8))),
        _entry("SoftDiceclDiceLoss", one_hot_probabilities),
        _entry("SoftL1ACELoss", one_hot_probabilities),
        _entry("SoftclDiceLoss", one_hot_probabilities),
        _entry("TverskyLoss", one_hot_probabilities),
    ]


def psnr_is_infinite():
    """`psnr_loss(x, x, 1.0)` is `-inf`"""
    image = torch.rand(1, 3, 4, 4)
    return kornia.psnr_loss(image, image, 1.0) == -torch.inf


def wasserstein_mixes_samples():
    """Two copies of a sample give another loss than one"""
    loss = monai.GeneralizedWassersteinDiceLoss(1 - torch.eye(4))
    once = [tensor[:1] for tensor in segmentation()]
    return not torch.isclose(loss(*once), loss(*(torch.cat([t, t]) for t in once)), rtol=0.05)


def sure_fails_with_defaults():
    """`SURELoss()(torch.tanh, x)` raises a `TypeError`"""
    try:
        monai.SURELoss()(torch.tanh, torch.randn(2, 1, 8, 8))
    except TypeError:
        return True
    return False


# Each says whether its docstring holds. The survey fails on an error that is not listed here.
REPRODUCTIONS = {
    ("kornia", "PSNRLoss", "nonfinite"): psnr_is_infinite,
    ("monai", "GeneralizedWassersteinDiceLoss", "broadcast"): wasserstein_mixes_samples,
    ("monai", "SURELoss", "exception"): sure_fails_with_defaults,
}
LIBRARIES = {"kornia": _examples(kornia, KORNIA)}
if MONAI_IMPORTS:
    LIBRARIES["monai"] = _examples(monai, monai_entries())
