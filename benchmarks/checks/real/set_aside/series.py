"""Survival analysis and forecasting."""

import torch

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import bug
from benchmarks.checks.real._shared import output


def _patients():
    """Risk scores, and rows of whether the event was seen and of its time in days."""
    return output(16, 1), torch.stack([shared.binary(16, share=0.6), 3000 * torch.rand(16)], 1)


@bug(
    "https://github.com/owkin/FLamby/pull/242",
    "Cox's loss subtracts the whole batch's top score, so the sum over a risk set underflows to 0.",
    ["nonfinite"],
    batch=_patients,
    trigger=triggers.nonfinite_on(lambda _, truth: (truth[:, 1:] / -10, truth)),
)
def flamby_cox(fixed):
    def loss(scores, truth):
        order = truth[:, 1].argsort(descending=True)
        risk, events = scores.squeeze(1)[order], truth[order, 0]
        if fixed:
            each = torch.stack([(risk[: i + 1] - own).logsumexp(0) for i, own in enumerate(risk)])
        else:
            risk = risk - risk.max()
            each = risk.exp().cumsum(0).log() - risk
        return (each * events).mean()

    return loss


def _series_and_quantiles():
    y = 10 + 3 * torch.randn(4, 12)
    spread = torch.tensor([-2.0, 0, 2])
    return y, (y[..., None] + spread + torch.randn(4, 12, 1)).requires_grad_()


@bug(
    "https://github.com/Nixtla/neuralforecast/pull/462",
    "Scaled CRPS divides by the signed sum of the targets, so on negative series error is a gain.",
    ["wrong-optimum"],
    batch=_series_and_quantiles,
    trigger=lambda loss, y, y_hat: loss(y - 20, y_hat - 20) < 0,
)
def scaled_crps(fixed):
    def loss(y, y_hat, quantiles=(0.1, 0.5, 0.9)):
        levels, error = y_hat.new_tensor(quantiles), y[..., None] - y_hat
        pinball = torch.max(levels * error, (levels - 1) * error).mean(2)
        return 2 * pinball.sum() / ((y.abs() if fixed else y).sum() + 1e-5)

    return loss
