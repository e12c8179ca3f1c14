"""Optical flow, depth and meshes."""

import math

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import FORMULA, bug
from benchmarks.checks.real._shared import output


@bug(
    "https://github.com/ClementPinard/FlowNetPytorch/issues/6",
    "The end-point error takes its norm over the image's height, not over the flow's components.",
    FORMULA,
    batch=lambda: (output(4, 2, 12, 16), 2 * torch.randn(4, 2, 12, 16)),
    trigger=triggers.changes_with(lambda flow, target: (flow.mT, target.mT)),
)
def flownet_end_point(fixed):
    def loss(input_flow, target_flow):
        return (target_flow - input_flow).norm(dim=1 if fixed else 2).mean()

    return loss


def _two_depth_views():
    """The rendered depth and a monocular estimate, from a training view and a perturbed one."""
    depth, moved = 1 + 4 * F.interpolate(torch.rand(2, 1, 4, 4), size=16, mode="bilinear")
    rendered = [(d + 0.3 * torch.randn_like(d)).requires_grad_() for d in (depth, moved)]
    return rendered[0], 1 / depth[0], rendered[1], moved[0]


@bug(
    "https://github.com/ShijieZhou-UCLA/DreamScene360/issues/8",
    "The perturbed view's term scores the training view again, so its own depth is not trained.",
    ["no-gradient"],
    batch=_two_depth_views,
    trigger=triggers.leaves_a_prediction_untrained,
    still_nonfinite_on=lambda depth, *rest: (torch.ones_like(depth), *rest),
)
def dreamscene_depth(fixed):
    def disagreement(a, b):
        a, b = a.flatten() - a.mean(), b.flatten() - b.mean()
        return 1 - (a * b).sum() / (a.square().sum() * b.square().sum()).sqrt()

    def loss(rendered_depth, gt_depth, perturbation_rendered_depth, pred_depth, depth_weight=0.05):
        total = depth_weight**2 * disagreement(rendered_depth, -gt_depth)
        pair = (perturbation_rendered_depth, pred_depth) if fixed else (rendered_depth, -gt_depth)
        perturbed = disagreement(*pair)
        return total if perturbed.isnan() else total + depth_weight * perturbed

    return loss


def _stereo_pyramid():
    """The left and right disparities at four scales, and the two images."""
    disparities = [(0.3 * torch.rand(2, 2, s, s)).requires_grad_() for s in (32, 16, 8, 4)]
    return disparities, [shared.images()[1], shared.images()[1]]


def _stripes_cost_nothing(loss, disparities, pair):
    return loss([d[..., :1].expand_as(d) for d in disparities], pair) == 0


@bug(
    "https://github.com/OniroAI/MonoDepth-PyTorch/pull/6",
    "Two lists are joined where their items should be added, so vertical smoothness is dropped.",
    FORMULA,
    batch=_stereo_pyramid,
    trigger=_stripes_cost_nothing,
)
def monodepth_smoothness(fixed):
    def roughness(disparity, image, axis):
        image = F.interpolate(image, disparity.shape[2:], mode="bilinear", align_corners=True)
        if fixed:
            edge = (0, 1, 0, 0) if axis == 3 else (0, 0, 0, 1)
            disparity, image = (F.pad(t, edge, mode="replicate") for t in (disparity, image))
        weight = (-image.diff(dim=axis).abs().mean(1, keepdim=True)).exp()
        return (disparity.diff(dim=axis) * weight).abs()

    def loss(input, target):
        total = 0
        for side, image in enumerate(target):
            across, down = (
                [roughness(d[:, side, None], image, axis) for d in input] for axis in (3, 2)
            )
            maps = [x + y for x, y in zip(across, down, strict=True)] if fixed else across + down
            total = total + sum(maps[scale].mean() / 2**scale for scale in range(len(input)))
        return total

    return loss


def _bumpy_torus():
    """Vertices and triangles."""
    u, v = torch.meshgrid(*(2 * math.pi * torch.arange(n) / n for n in (8, 5)), indexing="ij")
    radius = 1 + 0.4 * v.cos()
    verts = torch.stack([radius * u.cos(), radius * u.sin(), 0.4 * v.sin()], 2).view(-1, 3)
    index = torch.arange(40).view(8, 5)
    a, b, c, d = (index.roll(by, (0, 1)).flatten() for by in ((0, 0), (1, 0), (1, 1), (0, 1)))
    faces = torch.cat([torch.stack([a, b, c], 1), torch.stack([a, c, d], 1)])
    return (verts + 0.02 * torch.randn_like(verts)).requires_grad_(), faces


@bug(
    "https://github.com/facebookresearch/pytorch3d/issues/551",
    "The cotangent weights are taken to sum to 1, so curvature depends on where the mesh lies.",
    FORMULA,
    batch=_bumpy_torus,
    trigger=triggers.changes_with(lambda verts, faces: (verts + 1, faces)),
)
def pytorch3d_curvature(fixed):
    def loss(verts, faces):
        with torch.no_grad():
            corner = verts[faces]
            ahead, behind = corner.roll(-1, 1) - corner, corner.roll(1, 1) - corner
            area = (torch.linalg.cross(ahead, behind).norm(dim=2) / 2).clamp(min=1e-6)
            cotangent = (ahead * behind).sum(2) / (2 * area)
            weights = verts.new_zeros(len(verts), len(verts))
            weights.index_put_((faces.roll(-1, 1), faces.roll(1, 1)), cotangent, accumulate=True)
            weights = weights + weights.T
            around = verts.new_zeros(len(verts)).index_add(0, faces.flatten(), area.flatten())
            scale = torch.where(around > 0, 0.25 / around, 0)[:, None]
        own = weights.sum(1, keepdim=True) * verts if fixed else verts
        return ((weights @ verts - own) * scale).norm(dim=1).mean()

    return loss
