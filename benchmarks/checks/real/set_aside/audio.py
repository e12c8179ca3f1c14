"""Source separation, amplifier models and vocoders."""

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import bug
from benchmarks.checks.real._shared import output


def _waveforms(*shape):
    target = 0.2 * torch.randn(shape)
    return (target + 0.1 * torch.randn(shape)).requires_grad_(), target


def _spectral_loss(x, y, filters=None, fft_size=64):
    """Spectral convergence, plus the distance between the logarithms of the magnitudes."""
    window = torch.hann_window(fft_size, device=x.device)

    def magnitudes(signal):
        bins = torch.stft(signal.flatten(0, -2), fft_size, window=window, return_complex=True)
        size = (bins.real.square() + bins.imag.square()).clamp(min=1e-8).sqrt()
        return size if filters is None else filters.to(size.dtype) @ size

    x, y = magnitudes(x), magnitudes(y)
    return (y - x).norm() / y.norm() + F.l1_loss(x.log(), y.log())


@bug(
    "https://github.com/nussl/nussl/pull/169",
    "SI-SDR has no epsilon inside its logarithm, which diverges as the source's share nears 0.",
    ["nonfinite"],
    batch=lambda: _waveforms(4, 256, 2),
    trigger=triggers.nonfinite_on(lambda x, sources: (x, sources * torch.tensor([1, 0]))),
    still_nonfinite_on=triggers.perfect,
)
def nussl_distortion(fixed):
    def loss(estimates, references, eps=1e-8):
        x, y = (t - t.mean(1, keepdim=True) for t in (estimates, references))
        scale = ((x * y).sum(1, keepdim=True) + eps) / (y.square().sum(1, keepdim=True) + eps)
        ratio = (scale * y).square().sum(1) / (x - scale * y).square().sum(1)
        return -10 * (ratio + eps if fixed else ratio).log10().mean()

    return loss


def _clips():
    preds, targets = _waveforms(4, 256)
    level = 0.5 + torch.rand(4, 1)
    return (level * preds.detach()).requires_grad_(), level * targets


def _one_clip_louder(preds, targets):
    gain = torch.tensor([[10], [1], [1], [1]])
    return gain * preds, gain * targets


@bug(
    "https://github.com/sdatkinson/neural-amp-modeler/issues/52",
    "The error-to-signal ratio is pooled over the batch, so loud clips outweigh quiet ones.",
    ["batch-dependence"],
    batch=_clips,
    trigger=triggers.changes_with(_one_clip_louder),
    still_nonfinite_on=triggers.all_masked,
)
def amp_error_to_signal(fixed):
    def loss(preds, targets):
        error, signal = (preds - targets).square(), targets.square()
        return (error.mean(1) / signal.mean(1)).mean() if fixed else error.mean() / signal.mean()

    return loss


def _vocoder_step():
    """Both waveforms, two discriminators' scores, and their features of each waveform."""
    real = [[torch.randn(2, 4, 32), torch.randn(2, 8, 16)] for _ in range(2)]
    fake = [[output(*layer.shape) for layer in layers] for layers in real]
    return *_waveforms(2, 1, 256), [output(2, 1, 16), output(2, 1, 8)], fake, real


@bug(
    "https://github.com/coqui-ai/TTS/issues/419",
    "Feature matching is guarded by `not feats_fake`, so it is skipped whenever it has features.",
    ["no-gradient"],
    batch=_vocoder_step,
    trigger=triggers.leaves_a_prediction_untrained,
)
def coqui_feature_matching(fixed):
    def loss(y_hat, y, scores_fake, feats_fake, feats_real):
        spectral = 0.5 * _spectral_loss(y_hat, y)
        adversarial = 2.5 * sum((1 - s).square().mean() for s in scores_fake) / len(scores_fake)
        if (feats_fake is not None) if fixed else (not feats_fake):
            distances = [
                F.l1_loss(fake, real)
                for layers in zip(feats_fake, feats_real, strict=True)
                for fake, real in zip(*layers, strict=True)
            ]
            adversarial = adversarial + 25 * sum(distances) / len(distances)
        return spectral + adversarial

    return loss


def _filters_stay_behind(loss, *batch):
    return not type(loss)(device="meta").to("meta").fb.is_meta


@bug(
    "https://github.com/csteinmetz1/auraloss/pull/19",
    "The mel filters are a plain attribute, and stay on the CPU.",
    ["device"],
    batch=lambda: _waveforms(4, 1, 256),
    trigger=_filters_stay_behind,
)
def auraloss_mel_filters(fixed):
    class MelSTFT(torch.nn.Module):
        def __init__(self, sample_rate=8000, n_bins=8, device=None):
            super().__init__()
            mels = (torch.linspace(0, sample_rate / 2, 33) / 700).log1p()
            position = mels / mels[-1] * (n_bins + 1)
            self.fb = (1 - (position - torch.arange(1, n_bins + 1)[:, None]).abs()).relu()
            if fixed:
                self.device = device
                self.fb = self.fb.to(device)

        def forward(self, x, y):
            return _spectral_loss(x, y, self.fb)

    return MelSTFT(device="cpu")
