"""What is measured: each loss, its peers, and the inputs that they all get."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec

from torch import nn
from torch.nn import functional

from benchmarks.losses import inputs, peers, published
from setpoint import depth, losses

# "channels" is a second full size, with another layout.
SIZES = {"large": (8, 1, 240, 320), "small": (2, 1, 37, 53), "channels": (4, 3, 512, 512)}
MAPS = {size: SIZES[size] for size in ("large", "small")}
CAMERA = (260.0, 260.0, 160.0, 120.0)

INDEXED = "Masked losses, against `pred[mask]`"
CLASSES = "Cross-entropy, focal and Dice"
SSIM = "SSIM, 3-D SSIM and MS-SSIM"
OTHERS = "Every other loss"

MASKING = "It masks and counts on the device, where `pred[mask]` makes the host wait."
FINITE = "It keeps the gradient finite at 0, where a root, a logarithm or `acos` does not."
PRECISE = "It keeps its precision at the smallest and the largest errors."
IGNORING = "It counts the labelled pixels, survives having none, and stops NaN at the others."
CHECKING = "It checks that the labels are probabilities, and leaves out the ignored ones."
HOLES = "It finds the holes, and stops NaN at them."
SUMMING = "It divides after the sum, which saves a pass over the gradient."
KERNELS = "One kernel for each axis in each direction, and the mean."


@dataclass
class Workload:
    """One loss at one size. `inputs(shape, holes, device)` gives the arguments and the leaves."""

    module: Callable
    peers: dict[str, Callable]  # The first is the usual form, which operations are counted against.
    inputs: Callable
    size: str
    shape: tuple[int, ...]
    label: str = ""
    group: str = OTHERS
    reason: str = ""  # Why it launches more operations than the usual form, if it does.
    is_fused: bool = False  # It has a hand-written gradient, so its formula is timed too.
    holes: tuple[float, ...] = (0.0,)
    options: dict = field(default_factory=dict)
    peer_module: Callable | None = None  # Where the peer has a module, ours is held to that.
    masked: bool = False  # The last argument is a mask, which setpoint takes by keyword.

    @property
    def name(self):
        area = "depth." if ".depth." in self.module.__module__ else ""
        return area + self.module.function.__name__ + (f" ({self.label})" if self.label else "")

    @property
    def needs_gpu(self):
        return self.options.get("backend") == "triton"


def _at(sizes, module, rivals, make, **settings):
    return [Workload(module, rivals, make, *size, **settings) for size in sizes.items()]


def _regression():
    fused, precise = {"is_fused": True}, {"reason": PRECISE}
    for module, rivals, settings in [
        (losses.MSELoss, {"torch": functional.mse_loss}, {}),
        (losses.L1Loss, {"torch": functional.l1_loss}, {"reason": SUMMING}),
        (losses.HuberLoss, {"torch": functional.huber_loss}, {}),
        (losses.RMSELoss, {"by hand": published.rmse}, {"reason": FINITE}),
        (losses.QuantileLoss, {"by hand": published.quantile}, {}),
        (losses.LogCoshLoss, {"by hand": published.log_cosh}, fused | precise),
        (losses.CharbonnierLoss, peers.robust("charbonnier"), {}),
        (losses.CauchyLoss, peers.robust("cauchy"), fused | precise),
        (losses.WelschLoss, peers.robust("welsch"), {}),
        (losses.GemanMcClureLoss, peers.robust("geman_mcclure"), fused),
    ]:
        of_torch = getattr(nn, module.__name__, None)
        yield from _at(SIZES, module, rivals, inputs.images, peer_module=of_torch, **settings)
        indexed = {f"{name}, indexed": published.masked(peer) for name, peer in rivals.items()}
        masked = {"label": "masked", "group": INDEXED, "holes": (0.2, 0.8), "masked": True}
        settings = settings | masked | {"reason": MASKING}
        yield from _at({"large": SIZES["large"]}, module, indexed, inputs.images, **settings)


def _classification():
    several = {"large": (4, 19, 240, 320), "small": (2, 5, 37, 53), "channels": (2, 4, 48, 80, 96)}
    of_torch = {"torch": functional.cross_entropy}
    of_torch_binary = {"torch": functional.binary_cross_entropy_with_logits}
    indices = {"group": CLASSES, "reason": IGNORING, "is_fused": True}
    floats = {"group": CLASSES, "reason": CHECKING, "is_fused": True}
    binary = floats | {"label": "binary"}
    multilabel = floats | {"label": "multi-label", "options": {"multilabel": True}}
    channels = {"large": (4, 4, 240, 320)}

    loss = losses.CrossEntropyLoss
    ignoring = {"holes": (0.2, 0.0), "peer_module": nn.CrossEntropyLoss}
    yield from _at(several, loss, of_torch, inputs.classes, **ignoring, **indices)
    yield from _at(channels, loss, of_torch, inputs.soft, label="soft", **floats)
    yield from _at(
        MAPS, loss, of_torch_binary, inputs.binary, peer_module=nn.BCEWithLogitsLoss, **binary
    )
    yield from _at(channels, loss, of_torch_binary, inputs.binary, **multilabel)

    rivals = {"by hand": published.focal, **peers.focal()}
    yield from _at(several, losses.FocalLoss, rivals, inputs.classes, **indices)
    rivals = {**peers.binary_focal(), "by hand": published.binary_focal}
    yield from _at(MAPS, losses.FocalLoss, rivals, inputs.binary, **binary)

    loss = losses.DiceLoss
    yield from _at(several, loss, peers.dice(), inputs.classes, **indices)
    yield from _at(MAPS, loss, peers.binary_dice(), inputs.binary, **binary)
    yield from _at(
        channels, loss, {"MONAI": peers.binary_dice()["MONAI"]}, inputs.binary, **multilabel
    )


def _vectors():
    distance = {"by hand, norm": published.distance, "by hand": published.end_point_error}
    shared = {"group": INDEXED, "reason": FINITE, "holes": (0.2, 0.8), "masked": True}
    fused = shared | {"is_fused": True}
    flow = {"large": (8, 2, 240, 320), "small": (2, 2, 37, 53)}
    normals = {"large": (8, 3, 240, 320), "small": (2, 3, 37, 53)}
    points = {"large": (8, 240, 320, 3), "small": (2, 37, 53, 3)}
    yield from _at(flow, losses.DistanceLoss, distance, inputs.vectors, **fused)
    yield from _at(
        normals, losses.AngularLoss, {"by hand": published.angle}, inputs.vectors, **shared
    )
    yield from _at(
        points,
        losses.ConfidenceLoss,
        {"by hand": published.point_confidence},
        inputs.confident_points,
        options={"dim": -1},
        **fused,
    )


def _depth():
    indexed, finite = {"group": INDEXED, "reason": MASKING}, {"reason": FINITE}
    trimmed = {"label": "median, trimmed", "options": {"alignment": "median", "trim": 0.2}}
    fused = {"is_fused": True}
    camera = {"intrinsics": CAMERA}
    for module, peer, settings in [
        (depth.L1Loss, published.depth_l1, indexed),
        (depth.L2Loss, published.depth_l2, indexed),
        (depth.RelativeLoss, published.relative, indexed),
        (depth.InverseDepthLoss, published.inverse_depth, indexed),
        (depth.BerHuLoss, published.berhu, indexed),
        (depth.SILogLoss, published.silog, indexed | finite | fused),
        (depth.ConfidenceLoss, published.confidence, indexed | finite),
        (depth.PearsonLoss, published.pearson, {}),
        (depth.NormalLoss, partial(published.normal, **camera), {"options": camera} | finite),
        (depth.GradientMatchingLoss, published.gradient_matching, {"reason": HOLES}),
        (depth.ScaleShiftInvariantLoss, published.least_squares_invariant, fused),
        (depth.ScaleShiftInvariantLoss, partial(published.median_invariant, trim=0.2), trimmed),
    ]:
        make = inputs.confident_depths if module is depth.ConfidenceLoss else inputs.depths
        yield from _at(MAPS, module, {"by hand": peer}, make, holes=(0.2, 0.8), **settings)


def ssim(sizes, rivals, backend="auto"):
    """SSIM on images, whole and over holes."""
    label = "Triton" if backend == "triton" else ""
    shared = {"options": {"data_range": 1.0, "backend": backend}, "group": SSIM, "reason": KERNELS}
    shared["is_fused"] = backend == "auto"
    holes = {"label": f"{label} over holes".strip(), "holes": (0.2,), "masked": True}
    whole = _at(sizes, losses.SSIMLoss, rivals, inputs.images, label=label, **shared)
    return whole + _at(sizes, losses.SSIMLoss, rivals, inputs.images, **holes, **shared)


def by_triton():
    return ssim({"large": SIZES["large"]}, peers.ssim(), "triton") if find_spec("triton") else []


def _structural():
    unit = {"options": {"data_range": 1.0}, "group": SSIM}
    volumes = {"large": (2, 1, 48, 80, 96), "small": (1, 1, 23, 29, 31)}
    yield from ssim({**SIZES, "small": (2, 1, 157, 211)}, peers.ssim())
    yield from _at(
        volumes, losses.SSIMLoss, peers.volume_ssim(), inputs.images, label="3-D", **unit
    )
    pyramids = {**SIZES, "small": (1, 1, 177, 181)}
    yield from _at(pyramids, losses.MSSSIMLoss, peers.ms_ssim(), inputs.images, **unit)
    yield from _at(SIZES, losses.TotalVariation, peers.variation(), inputs.one_image)
    yield from _at(
        MAPS,
        depth.SmoothnessLoss,
        {"by hand": published.smoothness},
        inputs.depth_and_image,
        reason="It divides by each map's mean size with no epsilon, and survives a map of zeros.",
    )
    yield from _at(SIZES, depth.PhotometricLoss, {"by hand": published.photometric}, inputs.images)
    yield from _at(
        {"large": (4, 3, 240, 320)},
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
