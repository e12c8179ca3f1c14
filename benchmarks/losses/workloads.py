"""What is measured: each loss, its peers, and the inputs that they all get."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from torch import nn
from torch.nn import functional

from benchmarks.losses import inputs, peers, published
from setpoint import depth, losses

# "channels" is a second full size, with another layout.
SIZES = {"large": (8, 1, 240, 320), "small": (2, 1, 37, 53), "channels": (4, 3, 512, 512)}
MAPS = {size: SIZES[size] for size in ("large", "small")}
CAMERA = (260.0, 260.0, 160.0, 120.0)


@dataclass
class Workload:
    """One loss at one size. `inputs(shape, holes, device)` gives the arguments and the leaves."""

    module: Callable
    peers: dict[str, Callable]  # The first is the usual form, which operations are counted against.
    inputs: Callable
    size: str
    shape: tuple[int, ...]
    label: str = ""
    goal: str | None = None
    holes: tuple[float, ...] = (0.0,)
    options: dict = field(default_factory=dict)
    peer_module: Callable | None = None  # Where the peer has a module, ours is held to that.
    masked: bool = False  # The last argument is a mask, which setpoint takes by keyword.

    @property
    def name(self):
        area = "depth." if ".depth." in self.module.__module__ else ""
        return area + self.module.function.__name__ + (f" ({self.label})" if self.label else "")


def _at(sizes, module, rivals, make, **settings):
    return [Workload(module, rivals, make, *size, **settings) for size in sizes.items()]


def _regression():
    for module, rivals in [
        (losses.MSELoss, {"torch": functional.mse_loss}),
        (losses.L1Loss, {"torch": functional.l1_loss}),
        (losses.HuberLoss, {"torch": functional.huber_loss}),
        (losses.RMSELoss, {"by hand": published.rmse}),
        (losses.QuantileLoss, {"by hand": published.quantile}),
        (losses.LogCoshLoss, {"by hand": published.log_cosh}),
        (losses.CharbonnierLoss, peers.robust("charbonnier")),
        (losses.CauchyLoss, peers.robust("cauchy")),
        (losses.WelschLoss, peers.robust("welsch")),
        (losses.GemanMcClureLoss, peers.robust("geman_mcclure")),
    ]:
        of_torch = getattr(nn, module.__name__, None)
        yield from _at(SIZES, module, rivals, inputs.images, peer_module=of_torch)
        indexed = {f"{name}, indexed": published.masked(peer) for name, peer in rivals.items()}
        masked = {"label": "masked", "goal": "indexed", "holes": (0.2, 0.8), "masked": True}
        yield from _at({"large": SIZES["large"]}, module, indexed, inputs.images, **masked)


def _classification():
    several = {"large": (4, 19, 240, 320), "small": (2, 5, 37, 53), "channels": (2, 4, 48, 80, 96)}
    yield from _at(
        several,
        losses.CrossEntropyLoss,
        {"torch": functional.cross_entropy},
        inputs.classes,
        goal="cross-entropy",
        holes=(0.2,),
        peer_module=nn.CrossEntropyLoss,
    )
    yield from _at(
        MAPS,
        losses.CrossEntropyLoss,
        {"torch": functional.binary_cross_entropy_with_logits},
        inputs.binary,
        label="binary",
        goal="cross-entropy",
        peer_module=nn.BCEWithLogitsLoss,
    )
    for module, rivals, binary_rivals in [
        (losses.FocalLoss, peers.focal(), peers.binary_focal()),
        (losses.DiceLoss, peers.dice(), peers.binary_dice()),
    ]:
        yield from _at(several, module, rivals, inputs.classes, goal="segmentation")
        yield from _at(
            MAPS, module, binary_rivals, inputs.binary, label="binary", goal="segmentation"
        )
    by_hand = {"by hand": published.focal}
    yield from _at(several, losses.FocalLoss, by_hand, inputs.classes, label="against torch")


def _vectors():
    distance = {"by hand, norm": published.distance, "by hand": published.end_point_error}
    shared = {"goal": "vectors", "holes": (0.2, 0.8), "masked": True}
    flow = {"large": (8, 2, 240, 320), "small": (2, 2, 37, 53)}
    normals = {"large": (8, 3, 240, 320), "small": (2, 3, 37, 53)}
    points = {"large": (8, 240, 320, 3), "small": (2, 37, 53, 3)}
    yield from _at(flow, losses.DistanceLoss, distance, inputs.vectors, **shared)
    yield from _at(
        normals, losses.AngularLoss, {"by hand": published.angle}, inputs.vectors, **shared
    )
    yield from _at(
        points,
        losses.ConfidenceLoss,
        {"by hand": published.point_confidence},
        inputs.confident_points,
        options={"dim": -1},
        **shared,
    )


def _depth():
    indexed = {"goal": "indexed"}
    trimmed = {"label": "median, trimmed", "options": {"alignment": "median", "trim": 0.2}}
    camera = {"intrinsics": CAMERA}
    for module, peer, settings in [
        (depth.L1Loss, published.depth_l1, indexed),
        (depth.L2Loss, published.depth_l2, indexed),
        (depth.RelativeLoss, published.relative, indexed),
        (depth.InverseDepthLoss, published.inverse_depth, indexed),
        (depth.BerHuLoss, published.berhu, indexed),
        (depth.SILogLoss, published.silog, indexed),
        (depth.ConfidenceLoss, published.confidence, indexed),
        (depth.PearsonLoss, published.pearson, {}),
        (depth.NormalLoss, partial(published.normal, **camera), {"options": camera}),
        (depth.GradientMatchingLoss, published.gradient_matching, {}),
        (depth.ScaleShiftInvariantLoss, published.least_squares_invariant, {}),
        (depth.ScaleShiftInvariantLoss, partial(published.median_invariant, trim=0.2), trimmed),
    ]:
        make = inputs.confident_depths if module is depth.ConfidenceLoss else inputs.depths
        yield from _at(MAPS, module, {"by hand": peer}, make, holes=(0.2, 0.8), **settings)


def _structural():
    unit = {"options": {"data_range": 1.0}}
    images = {**SIZES, "small": (2, 1, 157, 211)}
    volumes = {"large": (2, 1, 48, 80, 96), "small": (1, 1, 23, 29, 31)}
    yield from _at(images, losses.SSIMLoss, peers.ssim(), inputs.images, goal="ssim", **unit)
    holes = {"label": "over holes", "holes": (0.2,), "masked": True}
    yield from _at(images, losses.SSIMLoss, peers.ssim(), inputs.images, **holes, **unit)
    yield from _at(
        volumes,
        losses.SSIMLoss,
        peers.volume_ssim(),
        inputs.images,
        label="3-D",
        goal="ssim",
        **unit,
    )
    pyramids = {**SIZES, "small": (1, 1, 177, 181)}
    yield from _at(pyramids, losses.MSSSIMLoss, peers.ms_ssim(), inputs.images, goal="ssim", **unit)
    yield from _at(SIZES, losses.TotalVariation, peers.variation(), inputs.one_image)
    yield from _at(
        MAPS, depth.SmoothnessLoss, {"by hand": published.smoothness}, inputs.depth_and_image
    )
    yield from _at(SIZES, depth.PhotometricLoss, {"by hand": published.photometric}, inputs.images)
    yield from _at(
        {"channels": SIZES["channels"]},
        depth.PhotometricLoss,
        {"by hand": published.minimum_reprojection},
        inputs.two_views,
        label="two views",
    )


def _penalties():
    # 100 linear layers have 200 parameter tensors.
    layers = {"large": (100, 64, 64)}
    yield from _at(layers, losses.L2Penalty, {"by hand": published.l2_penalty}, inputs.model)
    yield from _at(layers, losses.L1Penalty, {"by hand": published.l1_penalty}, inputs.model)


def workloads():
    groups = (_regression, _classification, _vectors, _depth, _structural, _penalties)
    return [workload for group in groups for workload in group()]
