"""Self-supervised and sentence embeddings."""

import torch
from torch.nn import functional as F

from benchmarks.checks.real._bug import FORMULA, bug
from benchmarks.checks.real._shared import output


def _two_views():
    common = torch.randn(16, 8)
    return tuple((common + 0.5 * torch.randn(16, 8)).requires_grad_() for _ in range(2))


@bug(
    "https://github.com/IgorSusmelj/barlowtwins/pull/1",
    "The weight of the off-diagonal terms never reaches them.",
    FORMULA,
    batch=_two_views,
    trigger=lambda loss, *views: loss(*views, lambda_param=1.0) == loss(*views),
)
def barlow_twins(fixed):
    def loss(z_a, z_b, lambda_param=5e-3):
        a, b = ((z - z.mean(0)) / z.std(0) for z in (z_a, z_b))
        identity = torch.eye(a.shape[1], device=a.device)
        error = (a.T @ b / len(a) - identity).square()
        if fixed:
            error[identity == 0] *= lambda_param
        return error.sum()

    return loss


def _gradient_goes_through_the_covariance(loss, z_a, z_b):
    """On the first step, only then is the gradient the whole derivative of the value."""
    views = (z_a.detach().double().requires_grad_(), z_b.detach().double())

    def first_step(*views):
        return type(loss)()(*views)

    return torch.autograd.gradcheck(first_step, views, raise_exception=False, fast_mode=True)


@bug(
    "https://github.com/lightly-ai/lightly/pull/1484",
    "TiCo differentiates the batch's covariance, which the method holds constant.",
    FORMULA,
    batch=_two_views,
    trigger=_gradient_goes_through_the_covariance,
)
def lightly_tico(fixed):
    class TiCo(torch.nn.Module):
        def __init__(self, beta=0.9, rho=20.0):
            super().__init__()
            self.beta, self.rho, self.running = beta, rho, None

        def forward(self, z_a, z_b):
            a, b = F.normalize(z_a), F.normalize(z_b)
            covariance = a.T @ a / len(a)
            if fixed:
                covariance = covariance.detach()
            if self.running is None:
                self.running = torch.zeros_like(covariance)
            mixed = self.beta * self.running + (1 - self.beta) * covariance
            self.running = mixed.detach()
            return 1 - (a * b).sum(1).mean() + self.rho * (a @ mixed * a).sum(1).mean()

    return TiCo()


def _two_hard_pairs_cost_nothing(loss, embeddings, labels):
    """The positive pair points in opposite directions, and the negative pair in the same."""
    first = embeddings[0][:2]
    return loss([first, first * torch.tensor([[-1], [1]])], torch.tensor([1, 0])) == 0


@bug(
    "https://github.com/huggingface/sentence-transformers/pull/4020",
    "Mining overlooks a label that has one pair, so one positive and one negative give a flat 0.",
    ["no-gradient"],
    batch=lambda: ([output(16, 8), output(16, 8)], torch.randint(2, (16,))),
    trigger=_two_hard_pairs_cost_nothing,
)
def online_contrastive(fixed):
    fewest = 1 if fixed else 2

    def loss(embeddings, labels, margin=0.5):
        distance = 1 - F.cosine_similarity(*embeddings)
        positives, negatives = distance[labels == 1], distance[labels == 0]
        far = positives.max() if len(positives) >= fewest else negatives.mean()
        near = negatives.min() if len(negatives) >= fewest else positives.mean()
        pull = positives[positives > near].square().sum()
        return pull + (margin - negatives[negatives < far]).relu().square().sum()

    return loss
