"""What is timed: each loss, its peers, and the inputs that they all get."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import kornia
import monai.losses
import pytorch_msssim
import torch
from torch import nn
from torch.nn import functional
from torchmetrics.functional import image as torchmetrics

from benchmarks.losses import published
from setpoint import depth, losses

SIZES = {"large": (8, 1, 240, 320), "small": (2, 1, 37, 53), "channels": (4, 3, 512, 512)}
CAMERA = (260.0, 260.0, 160.0, 120.0)


@dataclass
class Workload:
    """One loss at one size. `inputs(shape, holes, device)` gives the arguments and the leaves."""

    name: str
    goal: str | None
    function: Callable
    module: Callable
    peers: dict[str, Callable]
    inputs: Callable
    size: str
    shape: tuple[int, ...]
    holes: tuple[float, ...] = (0.0,)
    options: dict = field(default_factory=dict)
    peer_module: Callable | None = None  # Where the peer has a module, ours is held to that.
    masked: bool = False  # The last argument is a mask, which setpoint takes by keyword.


def _noise(shape, device, requires_grad=False):
    return torch.rand(shape, device=device).requires_grad_(requires_grad)


def images(shape, holes, device):
    target = _noise(shape, device)
    pred = (0.8 * target + 0.2 * _noise(shape, device)).requires_grad_()
    return (pred, target, *([_noise(shape, device) > holes] if holes else [])), [pred]


def one_image(shape, holes, device):
    image = _noise(shape, device, requires_grad=True)
    return (image,), [image]


def two_views(shape, holes, device):
    views = [_noise(shape, device, requires_grad=True) for _ in range(2)]
    return (views, _noise(shape, device)), views


def depths(shape, holes, device):
    pred, target = (0.5 + 9 * _noise(shape, device) for _ in range(2))
    return (pred.requires_grad_(), target * (_noise(shape, device) > holes)), [pred]


def confident_depths(shape, holes, device):
    arguments, leaves = depths(shape, holes, device)
    confidence = (1 + _noise(shape, device)).requires_grad_()
    return (*arguments, confidence), [*leaves, confidence]


def depth_and_image(shape, holes, device):
    (pred, _), leaves = depths(shape, holes, device)
    return (pred, _noise((shape[0], 3, *shape[2:]), device)), leaves


def model(shape, holes, device):
    layers, *sides = shape
    network = nn.Sequential(*[nn.Linear(*sides, device=device) for _ in range(layers)])
    return (network,), list(network.parameters())


def _general():
    def from_kornia(name):
        return {"kornia": partial(getattr(kornia.losses, f"{name}_loss"), reduction="mean")}

    for module, goal, masked_goal, peers in [
        (losses.MSELoss, "unmasked", "indexed", {"torch": functional.mse_loss}),
        (losses.L1Loss, "unmasked", "indexed", {"torch": functional.l1_loss}),
        (losses.HuberLoss, "unmasked", None, {"torch": functional.huber_loss}),
        (losses.RMSELoss, None, None, {"published": published.rmse}),
        (losses.QuantileLoss, None, None, {"published": published.quantile}),
        (losses.LogCoshLoss, None, None, {"published": published.log_cosh}),
        (losses.CharbonnierLoss, None, None, from_kornia("charbonnier")),
        (losses.CauchyLoss, None, None, from_kornia("cauchy")),
        (losses.WelschLoss, None, None, from_kornia("welsch")),
        (losses.GemanMcClureLoss, None, None, from_kornia("geman_mcclure")),
    ]:
        make = partial(
            Workload,
            module.function.__name__,
            function=module.function,
            module=module,
            inputs=images,
        )
        for size, shape in SIZES.items():
            yield make(
                goal=goal if size == "large" else None,
                peer_module=getattr(nn, module.__name__, None),
                peers=peers,
                size=size,
                shape=shape,
            )
        indexed = {f"{name}, indexed": published.masked(peer) for name, peer in peers.items()}
        yield make(
            goal=masked_goal,
            peers=indexed,
            size="large",
            shape=SIZES["large"],
            holes=(0.2, 0.8),
            masked=True,
        )


def _depth():
    invariant = depth.ScaleShiftInvariantLoss
    trimmed = {"alignment": "median", "trim": 0.2}
    for module, label, goal, peer, options in [
        (depth.L1Loss, "", "indexed", published.depth_l1, {}),
        (depth.L2Loss, "", "indexed", published.depth_l2, {}),
        (depth.RelativeLoss, "", "indexed", published.relative, {}),
        (depth.InverseDepthLoss, "", "indexed", published.inverse_depth, {}),
        (depth.BerHuLoss, "", "indexed", published.berhu, {}),
        (depth.SILogLoss, "", "indexed", published.silog, {}),
        (depth.ConfidenceLoss, "", None, published.confidence, {}),
        (
            depth.NormalLoss,
            "",
            None,
            partial(published.normal, intrinsics=CAMERA),
            {"intrinsics": CAMERA},
        ),
        (depth.GradientMatchingLoss, "", "dense", published.gradient_matching, {}),
        (invariant, "", "dense", published.least_squares_invariant, {}),
        (
            invariant,
            " (median, trimmed)",
            None,
            partial(published.median_invariant, trim=0.2),
            trimmed,
        ),
    ]:
        name = f"depth.{module.function.__name__}{label}"
        inputs = confident_depths if module is depth.ConfidenceLoss else depths
        for size in ("large", "small"):
            yield Workload(
                name,
                goal,
                module.function,
                module,
                {"published": peer},
                inputs,
                size,
                SIZES[size],
                (0.2, 0.8),
                options,
            )


def _structural():
    ssim = {
        "pytorch-msssim": lambda x, y, *_: 1 - pytorch_msssim.ssim(x, y, data_range=1.0),
        "kornia": lambda x, y, *_: kornia.losses.ssim_loss(x, y, 11, padding="valid"),
        "torchmetrics": lambda x, y, *_: (
            1 - torchmetrics.structural_similarity_index_measure(x, y, data_range=1.0)
        ),
        "MONAI": lambda x, y, *_, loss=monai.losses.SSIMLoss(2): loss(x, y),  # noqa: B008
    }
    ms_ssim = {
        "pytorch-msssim": lambda x, y: 1 - pytorch_msssim.ms_ssim(x, y, data_range=1.0),
        "torchmetrics": lambda x, y: (
            1 - torchmetrics.multiscale_structural_similarity_index_measure(x, y, data_range=1.0)
        ),
    }
    variation = {"kornia": lambda x: kornia.losses.total_variation(x, "mean").mean()}
    unit, photometric = {"data_range": 1.0}, depth.PhotometricLoss
    odd = {**SIZES, "small": (1, 1, 177, 181)}
    maps = {size: SIZES[size] for size in ("large", "small")}
    for name, goal, module, peers, inputs, sizes, options in [
        ("ssim_loss", "ssim", losses.SSIMLoss, ssim, images, SIZES, unit),
        ("ms_ssim_loss", "ssim", losses.MSSSIMLoss, ms_ssim, images, odd, unit),
        ("total_variation", None, losses.TotalVariation, variation, one_image, SIZES, {}),
        (
            "depth.smoothness_loss",
            "dense",
            depth.SmoothnessLoss,
            {"published": published.smoothness},
            depth_and_image,
            maps,
            {},
        ),
        (
            "depth.photometric_loss",
            "dense",
            photometric,
            {"published": published.photometric},
            images,
            SIZES,
            {},
        ),
        (
            "depth.photometric_loss (two views)",
            "dense",
            photometric,
            {"published": published.minimum_reprojection},
            two_views,
            {"channels": SIZES["channels"]},
            {},
        ),
    ]:
        for size, shape in sizes.items():
            yield Workload(
                name, goal, module.function, module, peers, inputs, size, shape, options=options
            )
    # No peer takes a mask, so these run without it.
    yield Workload(
        "ssim_loss",
        None,
        losses.ssim_loss,
        losses.SSIMLoss,
        ssim,
        images,
        "large",
        SIZES["large"],
        (0.2,),
        unit,
        masked=True,
    )


def _penalties():
    for module, peer in (
        (losses.L2Penalty, published.l2_penalty),
        (losses.L1Penalty, published.l1_penalty),
    ):
        # 100 linear layers have 200 parameter tensors.
        yield Workload(
            module.function.__name__,
            "penalty",
            module.function,
            module,
            {"Python loop": peer},
            model,
            "large",
            (100, 64, 64),
        )


def workloads():
    return [*_general(), *_depth(), *_structural(), *_penalties()]
