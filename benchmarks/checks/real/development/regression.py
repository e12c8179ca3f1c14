"""Regression, and the reconstruction of images, audio and activations."""

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import bug
from benchmarks.checks.real._shared import output


@bug(
    "https://github.com/IntelLabs/matsciml/pull/347",
    "Outputs of shape (N,) meet labels of shape (N, 1).",
    ["broadcast"],
    batch=lambda: ({"energy": output(8)}, {"energy": torch.randn(8, 1)}),
    trigger=triggers.stays_high_on(
        lambda _, targets: ({"energy": targets["energy"][:, 0]}, targets)
    ),
)
def matsciml_regression(fixed):
    def loss(predictions, targets):
        total = 0
        for key, target in targets.items():
            prediction = predictions[key].reshape(target.shape) if fixed else predictions[key]
            total = total + F.mse_loss(prediction, target)
        return total

    return loss


@bug(
    "https://github.com/dingmyu/CamNet/pull/4",
    "Poses of shape (B, 3, 1, 1) meet labels of shape (B, 3).",
    ["broadcast"],
    batch=lambda: (output(8, 3, 1, 1), output(8, 4, 1, 1), torch.randn(8, 3), torch.randn(8, 4)),
    trigger=triggers.stays_high_on(
        lambda _, __, t, q: (t[..., None, None], q[..., None, None], t, q)
    ),
)
def camnet_pose(fixed):
    def loss(trans, quat, translation, quaternions):
        if fixed:
            trans, quat = trans.flatten(1), quat.flatten(1)
        return F.l1_loss(trans, translation) + F.l1_loss(quat, quaternions)

    return loss


@bug(
    "https://github.com/photosynthesis-team/piq/issues/37",
    "The loss is SSIM itself, which is highest at a perfect prediction.",
    ["wrong-optimum"],
    batch=shared.images,
    trigger=triggers.rises_on(triggers.perfect),
)
def piq_ssim(fixed):
    def loss(prediction, target):
        similarity, _ = shared.ssim_and_contrast(prediction, target)
        return 1 - similarity if fixed else similarity

    return loss


def _target_first():
    prediction, target = shared.images()
    return target, prediction, target.max().unsqueeze(0)


@bug(
    "https://github.com/Project-MONAI/MONAI/pull/5686",
    "The loss calls a metric, which detaches its inputs.",
    ["no-gradient"],
    batch=_target_first,
    trigger=triggers.leaves_a_prediction_untrained,
)
def monai_ssim(fixed):
    def metric(x, y, data_range):
        return shared.ssim_and_contrast(x.detach(), y.detach(), data_range)

    def loss(x, y, data_range):
        return 1 - (shared.ssim_and_contrast if fixed else metric)(x, y, data_range)[0]

    return loss


@bug(
    "https://github.com/csteinmetz1/auraloss/issues/25",
    "SI-SDR divides by the target's energy, which is 0 for silence.",
    ["nonfinite"],
    batch=lambda: (output(4, 2, 256), 0.3 * torch.randn(4, 2, 256)),
    trigger=triggers.nonfinite_on(lambda estimate, target: (estimate, 0 * target)),
)
def auraloss_si_sdr(fixed):
    def loss(input, target, eps=1e-8):
        input, target = (t - t.mean(-1, keepdim=True) for t in (input, target))
        energy = target.square().sum(-1) + (eps if fixed else 0)
        signal = target * ((input * target).sum(-1) / energy).unsqueeze(-1)
        ratio = signal.square().sum(-1) / ((input - signal).square().sum(-1) + eps)
        return -10 * (ratio + eps).log10().mean()

    return loss


@bug(
    "https://github.com/ZFTurbo/Music-Source-Separation-Training/pull/200",
    "The square root of a source's error has no finite gradient where that error is 0.",
    ["nonfinite"],
    batch=lambda: (
        output(2, 4, 2, 256),
        0.3 * torch.randn(2, 4, 2, 256),
        {"n_fft": 64, "hop_length": 16, "normalized": True},
    ),
    trigger=triggers.nonfinite_on(triggers.perfect),
)
def spectral_rmse(fixed):
    def spectrum(audio, config):
        rows = torch.stft(audio.view(-1, audio.shape[-1]), **config, return_complex=True)
        return torch.view_as_real(rows).unflatten(0, audio.shape[:-1]).flatten(2)

    def loss(estimate, sources, stft_config):
        error = (spectrum(estimate, stft_config) - spectrum(sources, stft_config)).square().mean(2)
        return (error + 1e-8 if fixed else error).sqrt().mean()

    return loss


@bug(
    "https://github.com/ai-safety-foundation/sparse_autoencoder/pull/67",
    "The samples' losses are summed, so the step grows with the batch.",
    ["batch-dependence"],
    batch=lambda: (torch.randn(8, 16), torch.randn(8, 32).relu().requires_grad_(), output(8, 16)),
    trigger=triggers.changes_with(triggers.repeated),
)
def sparse_autoencoder(fixed):
    def loss(input_activations, learned_activations, output_activations):
        reconstruction = (input_activations - output_activations).square().mean(-1)
        each = reconstruction + 1e-3 * learned_activations.abs().sum(-1)
        return each.mean() if fixed else each.sum()

    return loss


@bug(
    "https://github.com/by256/bpartis/pull/2",
    "MS-SSIM is added to L1 where 1 - MS-SSIM should be.",
    ["wrong-optimum"],
    batch=shared.images,
    trigger=triggers.rises_on(triggers.perfect),
)
def bpartis_reconstruction(fixed):
    def loss(x, x_prime, alpha=0.84):
        # Two scales in place of five, so that the images can be small.
        _, fine = shared.ssim_and_contrast(x, x_prime)
        coarse, _ = shared.ssim_and_contrast(F.avg_pool2d(x, 2), F.avg_pool2d(x_prime, 2))
        similarity = fine.relu() ** 0.4 * coarse.relu() ** 0.6
        return (1 - alpha) * F.l1_loss(x, x_prime) + alpha * (
            1 - similarity if fixed else similarity
        )

    return loss
