"""Contrastive and metric learning."""

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import bug


def _embeddings(*views):
    return F.normalize(torch.randn(12, *views, 8), dim=-1).requires_grad_(), torch.arange(12) % 4


def _one_alone(embeddings, labels):
    return embeddings, torch.cat([labels[:-1], labels.max()[None] + 1])


@bug(
    "https://github.com/HobbitLong/SupContrast/issues/141",
    "An anchor whose class has no other member divides by its 0 positives.",
    ["nonfinite"],
    batch=lambda: _embeddings(1),
    trigger=triggers.nonfinite_on(_one_alone),
)
def supervised_contrast(fixed):
    def loss(features, labels, temperature=0.07):
        device = torch.device("cuda") if features.is_cuda else torch.device("cpu")
        z, labels = torch.cat(features.unbind(1)), labels.repeat(features.shape[1])
        others = 1 - torch.eye(len(z)).to(device)
        positives = (labels[:, None] == labels).float().to(device) * others
        logits = z @ z.T / temperature
        logits = logits - logits.amax(1, keepdim=True).detach()
        log_p = logits - (logits.exp() * others).sum(1, keepdim=True).log()
        count = positives.sum(1)
        if fixed:
            count = torch.where(count < 1e-6, 1, count)
        return -((positives * log_p).sum(1) / count).mean()

    return loss


def _similarities_and_pairs(embeddings, labels):
    z, same = F.normalize(embeddings), labels[:, None] == labels
    return z @ z.T, same.clone().fill_diagonal_(False), ~same


@bug(
    "https://github.com/KevinMusgrave/pytorch-metric-learning/pull/660",
    "PNP divides by each sample's count of positives, which is 0 in a class with one member.",
    ["nonfinite"],
    batch=_embeddings,
    trigger=triggers.nonfinite_on(_one_alone),
)
def pnp(fixed):
    def loss(embeddings, labels, anneal=0.01):
        similarity, positive, negative = _similarities_and_pairs(embeddings, labels)
        anchors = positive.any(1)
        if not anchors.any():
            return embeddings.sum() * 0
        positive = positive | torch.diag(anchors)
        ahead = ((similarity[:, None] - similarity[..., None]) / anneal).clamp(-50, 50).sigmoid()
        total, count = ((ahead * negative[:, None]).sum(-1) * positive).sum(1), positive.sum(1)
        return (total[anchors] / count[anchors] if fixed else total / count).mean()

    return loss


@bug(
    "https://github.com/KevinMusgrave/pytorch-metric-learning/issues/272",
    "In a batch of one class the negatives are an empty list, and NT-Xent asks for its dtype.",
    ["exception"],
    batch=_embeddings,
    trigger=triggers.raises_on(lambda z, labels: (z, 0 * labels), AttributeError, "dtype"),
)
def nt_xent(fixed):
    def loss(embeddings, labels, temperature=0.07):
        similarity, positive, negative = _similarities_and_pairs(embeddings, labels)
        (a1, p), (a2, n) = positive.nonzero().T, negative.nonzero().T
        pos_pairs = similarity[a1, p] if len(a1) else []
        neg_pairs = similarity[a2, n] if len(a2) else []
        is_empty = not (len(a1) and len(a2))
        if fixed and is_empty:
            return embeddings.sum() * 0
        lowest = torch.finfo(neg_pairs.dtype).min
        if is_empty:
            return embeddings.sum() * 0
        rivals = torch.where(a1[:, None] == a2, neg_pairs / temperature, lowest)
        logits = torch.cat([pos_pairs[:, None] / temperature, rivals], 1)
        return -logits.log_softmax(1)[:, 0].mean()

    return loss
