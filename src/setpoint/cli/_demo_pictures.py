"""The demo's picture of its depth maps."""

import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from torch import Tensor

import setpoint as sp
from setpoint.cli._demo_problem import Scene

UNKNOWN_COLOUR = "#1b1b22"
LARGEST_ERROR = 0.2


def draw_depth(scene: Scene, nearest: Tensor, result: Tensor) -> Figure:
    """Draw the input and a baseline above the result, the truth and the error."""
    figure = Figure(figsize=(13, 6.35), dpi=110, layout="constrained")
    (photo, samples, baseline), (recovered, truth, error) = axes = figure.subplots(2, 3)
    known = sp.depth.valid(scene.truth)
    near, far = scene.truth[known].min().item(), scene.truth.max().item()
    depth_style = {
        "cmap": colormaps["turbo_r"].with_extremes(bad=UNKNOWN_COLOUR),
        # A logarithmic scale gives more colours to the motorcycle, which is near.
        "norm": LogNorm(0.95 * near, 1.05 * far),
    }

    def score(depth: Tensor) -> str:
        abs_rel = sp.depth.metrics(depth, scene.truth, mask=scene.unseen)["abs_rel"]
        return f"{abs_rel:.1%} mean error"

    photo.imshow(scene.image[0].permute(1, 2, 0).cpu().numpy())
    photo.set_title("Input: a photo")
    # Single pixels would vanish when the picture is scaled down.
    dots = F.max_pool2d(scene.samples, 2, stride=1)
    share = sp.depth.valid(scene.samples).sum() / known.sum()
    for panel, depth, title in [
        (samples, dots, f"Input: noisy depth at {share:.0%} of the pixels"),
        (baseline, nearest, f"Baseline, nearest sample: {score(nearest)}"),
        (recovered, result, f"Result: {score(result)}"),
        (truth, scene.truth, "Truth (dark: unknown)"),
    ]:
        shown = depth.where(depth > 0, float("nan"))[0, 0].cpu().numpy()
        depth_image = panel.imshow(shown, interpolation="nearest", **depth_style)
        panel.set_title(title, weight="bold" if panel is recovered else "normal")
    figure.colorbar(
        depth_image, ax=baseline, label="depth", ticks=[2.5, 3, 4, 5], format="%g m", shrink=0.9
    ).minorticks_off()

    relative_error = ((result - scene.truth).abs() / scene.truth).where(known, float("nan"))
    error_image = error.imshow(
        relative_error[0, 0].cpu().numpy(),
        cmap=colormaps["Reds"].with_extremes(bad="#c8c8cc"),
        norm=Normalize(0, LARGEST_ERROR),
        interpolation="nearest",
    )
    error.set_title("Error of the result (grey: unknown)")
    figure.colorbar(
        error_image,
        ax=error,
        label="relative error",
        format="{x:.0%}",
        ticks=[0, LARGEST_ERROR / 2, LARGEST_ERROR],
        extend="max",
        shrink=0.9,
    )
    for panel in axes.flat:
        panel.set_axis_off()
    return figure
