"""Diffusion, flow matching and speech synthesis."""

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import FORMULA, bug
from benchmarks.checks.real._shared import output


def _noise_and_timesteps():
    return output(4, 4, 8, 8), torch.randn(4, 4, 8, 8), torch.randint(999, (4,))


def _signal_to_noise(timesteps, *, ends_at_zero=False):
    betas = torch.linspace(0.00085**0.5, 0.012**0.5, 1000, device=timesteps.device).square()
    signal = (1 - betas).cumprod(0).sqrt()
    if ends_at_zero:
        signal = (signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])
    power = signal[timesteps].square()
    return power / (1 - power)


def _error_of_each(pred, target):
    return F.mse_loss(pred.float(), target.float(), reduction="none").mean((1, 2, 3))


@bug(
    "https://github.com/huggingface/diffusers/pull/6356",
    "With prior preservation, half of the batch meets the SNR weights of all of it.",
    ["exception", "broadcast"],
    batch=_noise_and_timesteps,
    trigger=triggers.raises_on(triggers.unchanged, RuntimeError, "must match"),
)
def dreambooth_prior(fixed):
    def loss(model_pred, target, timesteps, snr_gamma=5.0, prior_loss_weight=1.0):
        (pred, prior_pred), (target, prior_target) = model_pred.chunk(2), target.chunk(2)
        prior = F.mse_loss(prior_pred.float(), prior_target.float())
        snr = _signal_to_noise(timesteps.chunk(2)[0] if fixed else timesteps)
        weight = snr.clamp(max=snr_gamma) / snr
        return (_error_of_each(pred, target) * weight).mean() + prior_loss_weight * prior

    return loss


@bug(
    "https://github.com/huggingface/diffusers/pull/6307",
    "For a velocity, 1 is added to the SNR above the fraction as well as below it.",
    FORMULA,
    batch=_noise_and_timesteps,
    trigger=lambda loss, pred, target, steps: loss(pred, target, torch.full_like(steps, 999)) > 1,
)
def diffusers_velocity(fixed):
    def loss(model_pred, target, timesteps, snr_gamma=5.0):
        snr = _signal_to_noise(timesteps)
        weight = (snr if fixed else snr + 1).clamp(max=snr_gamma) / (snr + 1)
        return (_error_of_each(model_pred, target) * weight).mean()

    return loss


@bug(
    "https://github.com/TiankaiHang/Min-SNR-Diffusion-Training/pull/4",
    "The weight divides by the SNR, which a rescaled schedule makes 0 at the last timestep.",
    ["nonfinite"],
    batch=_noise_and_timesteps,
    trigger=triggers.nonfinite_on(lambda p, target, t: (p, target, torch.full_like(t, 999))),
)
def min_snr(fixed):
    def loss(model_output, target, t, k=5.0):
        snr = _signal_to_noise(t, ends_at_zero=True)
        weight = snr.clamp(max=k) / snr
        if fixed:
            weight[snr == 0] = 1.0
        return (weight * (target - model_output).square().mean((1, 2, 3))).mean()

    return loss


@bug(
    "https://github.com/lucidrains/voicebox-pytorch/issues/6",
    "The frames under the mask are zeroed and counted, so the sum is over the other frames.",
    ["mask-leak"],
    batch=lambda: (
        output(4, 20, 8),
        torch.randn(4, 20, 8),
        shared.binary(4, 20, share=0.7).bool(),
    ),
    trigger=triggers.changes_with(lambda x, target, mask: (x + ~mask[..., None], target, mask)),
)
def voicebox_flow(fixed):
    def loss(x, target, mask):
        error = F.mse_loss(x, target, reduction="none").mean(2)
        total = error.masked_fill(~mask if fixed else mask, 0).sum(1)
        return (total / mask.sum(1).clamp(min=1e-5)).mean()

    return loss


def _alignments():
    """Log-probabilities of each frame's token, and the counts of tokens and of frames."""
    log_p = torch.randn(3, 14, 6).log_softmax(2).requires_grad_()
    return log_p, torch.tensor([6, 4, 5]), torch.tensor([14, 10, 12])


@bug(
    "https://github.com/espnet/espnet/pull/5288",
    "`ctc_loss` gets scores that are not normalised once the blank has been added.",
    ["activation", "wrong-gradient"],
    batch=_alignments,
    trigger=lambda loss, log_p, *lengths: loss(log_p + 5, *lengths) < 0,
)
def jets_forward_sum(fixed):
    def loss(log_p_attn, ilens, olens):
        with_blank, total = F.pad(log_p_attn, (1, 0), value=-1.0), 0
        for scores, tokens, frames in zip(with_blank, ilens, olens, strict=True):
            scores = scores[:frames, None, : tokens + 1]
            if fixed:
                scores = scores.log_softmax(2)
            order = torch.arange(1, tokens + 1)[None]
            total = total + F.ctc_loss(
                scores, order, frames[None], tokens[None], zero_infinity=True
            )
        return total / len(log_p_attn)

    return loss


def _stop_tokens():
    length = shared.right_padding().sum(1)
    return output(4, 12), (torch.arange(12) >= length[:, None] - 1).float(), length


@bug(
    "https://github.com/coqui-ai/TTS/issues/1192",
    "The mask multiplies the logits, so each padded frame adds log 2 to the loss.",
    ["mask-leak"],
    batch=_stop_tokens,
    trigger=triggers.stays_high_on(lambda _, target, length: (40 * target - 20, target, length)),
    still_nonfinite_on=triggers.all_masked,
)
def coqui_stop_token(fixed):
    class MaskedBCE(torch.nn.Module):
        def __init__(self, pos_weight):
            super().__init__()
            self.pos_weight = torch.tensor([pos_weight])

        def forward(self, x, target, length):
            mask = torch.arange(target.shape[1], device=length.device) < length[:, None]
            x, target = (t.masked_select(mask) if fixed else t * mask for t in (x, target))
            total = F.binary_cross_entropy_with_logits(
                x, target, pos_weight=self.pos_weight.to(x.device), reduction="sum"
            )
            return total / mask.sum()

    return MaskedBCE(pos_weight=10.0)
