"""Graph embeddings, link prediction and ranking."""

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import FORMULA, bug
from benchmarks.checks.real._shared import output


def _gives_up_on_bad_scores(loss, score, sign):
    return triggers.leaves_a_prediction_untrained(loss, (-20 * sign).requires_grad_(), sign)


@bug(
    "https://github.com/RUCAIBox/RecBole/issues/1505",
    "Negative sampling averages sigmoids, not their logarithms, so the worst scores train least.",
    ["activation"],
    batch=lambda: (output(32), 2 * shared.binary(32, share=0.5) - 1),
    trigger=_gives_up_on_bad_scores,
)
def recbole_line(fixed):
    def loss(score, sign):
        return -(F.logsigmoid if fixed else torch.sigmoid)(sign * score).mean()

    return loss


@bug(
    "https://github.com/pyg-team/pytorch_geometric/issues/7196",
    "The mean of the pairwise ranking terms is divided by the number of pairs again.",
    ["batch-dependence"],
    batch=lambda: (output(32), output(32), output(20, 8)),
    trigger=triggers.changes_with(triggers.repeated),
)
def lightgcn_ranking(fixed):
    def loss(positives, negatives, parameters, lambda_reg=1e-4):
        pairs = len(positives)
        ranking = -F.logsigmoid(positives - negatives).mean()
        decay = lambda_reg * parameters.norm().square()
        return ranking + decay / pairs if fixed else (ranking + decay) / pairs

    return loss


def _is_not_the_divergence_of_the_samples(loss, mu, logstd):
    normal = torch.distributions.Normal
    exact = torch.distributions.kl_divergence(normal(mu, logstd.exp()), normal(0.0, 1.0))
    return not torch.allclose(loss(mu, logstd), exact.sum(1).mean())


@bug(
    "https://github.com/pyg-team/pytorch_geometric/pull/1368",
    "The KL term reads as a log-variance what sampling uses as a log-deviation.",
    FORMULA,
    batch=lambda: (output(20, 8), (0.5 * torch.randn(20, 8) - 0.5).requires_grad_()),
    trigger=_is_not_the_divergence_of_the_samples,
)
def graph_autoencoder_divergence(fixed):
    def loss(mu, logstd):
        log_variance = (2 if fixed else 1) * logstd.clamp(max=10)
        return (mu.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2

    return loss


@bug(
    "https://github.com/dice-group/dice-embeddings/pull/458",
    "The label-smoothing loss stores its ratio and never uses it.",
    FORMULA,
    batch=lambda: (output(16, 20), shared.one_hot(torch.randint(20, (16,)), 20), 3),
    trigger=lambda loss, *batch: type(loss)(smoothness_ratio=0.3)(*batch) == loss(*batch),
)
def dice_embeddings_smoothing(fixed):
    class LabelSmoothing(torch.nn.Module):
        def __init__(self, smoothness_ratio):
            super().__init__()
            self.smoothness_ratio = smoothness_ratio

        def forward(self, pred, target, current_epoch):
            if not fixed:
                return F.binary_cross_entropy_with_logits(pred, target)
            others = (1 - target) / (pred.shape[-1] - 1)
            smoothed = target + self.smoothness_ratio * (others - target)
            return F.kl_div(pred.log_softmax(-1), smoothed, reduction="batchmean")

    return LabelSmoothing(smoothness_ratio=0.1)
