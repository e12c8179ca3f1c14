"""Faults that need a particular probe, and the sound losses that most resemble a fault."""

import torch
from torch import distributions, nn
from torch.nn import functional as F

import setpoint as sp
from benchmarks.checks.corpus._example import (
    binary_logits,
    embeddings,
    faulty,
    logits,
    maps,
    masked,
    sound,
    tokens,
)


def padded_labels():
    scores, labels, keywords = tokens()
    return scores, labels.masked_fill(~keywords["mask"], -100)


def left_padded_tokens():
    scores, labels, keywords = tokens()
    return scores, labels, {"mask": keywords["mask"].flip(1)}


def uneven_masks():
    *pair, keywords = masked()
    keywords["mask"][0, :, :12] = False
    return *pair, keywords


def several_outputs():
    *outputs, target = torch.randn(4, 2, 6)
    return outputs, target


@faulty("broadcast", lambda: (torch.randn(16, 1), torch.randn(16, 1)), is_note=True)
def accepts_a_near_miss(pred, target):
    return (pred - target).square().mean()


@faulty("broadcast", logits)
def focal_weight_of_another_shape(scores, labels):
    picked = scores.log_softmax(1).gather(1, labels[:, None])
    chance = scores.softmax(1)[torch.arange(len(labels), device=labels.device), labels]
    return -((1 - chance) ** 2 * picked).mean()


@faulty(
    "half-precision", lambda: (*torch.rand(2, 2, 6), {"mask": torch.eye(2, 6).bool()}), is_note=True
)
def counts_in_half(pred, target, mask):
    error = torch.where(mask, pred - target, 0).float().abs()
    return error.sum() / mask.to(pred.dtype).sum().clamp(min=1)


@faulty("half-precision", binary_logits, is_note=True)
def dice_of_the_whole_batch(scores, target):
    pred = scores.sigmoid()
    return 1 - (2 * (pred * target).sum() + 1) / (pred.sum() + target.sum() + 1)


@faulty("half-precision", logits)
def fills_with_a_billion(scores, labels):
    rivals = scores.masked_fill(F.one_hot(labels, scores.shape[1]).bool(), -1e9)
    return (rivals.amax(1) - scores.gather(1, labels[:, None])[:, 0] + 1).relu().mean()


@faulty("batch-dependence", uneven_masks, is_note=True)
def mean_over_uneven_masks(pred, target, mask):
    return sp.losses.l1_loss(pred, target, mask=mask)


@faulty("batch-dependence", padded_labels, is_note=True)
def mean_over_uneven_sequences(scores, labels):
    return F.cross_entropy(scores.flatten(0, 1), labels.flatten())


@faulty("batch-dependence", maps)
def mean_of_unequal_chunks(pred, target):
    error = F.l1_loss(pred, target, reduction="none")
    return (error[:1].mean() + error[1:].mean()) / 2


@faulty("batch-dependence", lambda: (torch.randn(1, 5), torch.tensor([2])), is_note=True)
def summed_over_a_batch_of_one(scores, labels):
    return F.cross_entropy(scores, labels, reduction="sum")


@sound(left_padded_tokens)
def left_padded(scores, labels, mask):
    labels = labels.masked_fill(~mask, -100)[:, 1:]
    each = F.cross_entropy(scores[:, :-1].float().transpose(1, 2), labels, reduction="none")
    return (each.sum(1) / mask[:, 1:].sum(1).clamp(min=1)).mean()


@faulty("mask-leak", left_padded_tokens)
def penalises_padded_logits(scores, labels, mask):
    return left_padded(scores, labels, mask) + 0.01 * scores.logsumexp(-1).square().mean()


@faulty("mutation", several_outputs)
def pops_the_main_output(outputs, target):
    main = F.mse_loss(outputs.pop(), target)
    return main + 0.4 * sum(F.mse_loss(output, target) for output in outputs)


@sound(embeddings)
def divergence_from_a_prior(mean, log_variance):
    posterior = distributions.Normal(mean, (log_variance / 2).exp())
    return distributions.kl_divergence(posterior, distributions.Normal(0.0, 1.0)).mean()


@sound(embeddings)
class ReplacesItsQueue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.randn(32, 8))

    def forward(self, query, key):
        query, key = query.float(), key.detach().float()
        scores = torch.cat([(query * key).sum(1, keepdim=True), query @ self.queue.T], 1)
        self.queue = torch.cat([key, self.queue])[:32]
        return -scores.log_softmax(1)[:, 0].mean()


@sound(maps)
class Steered(nn.Module):
    def __init__(self):
        super().__init__()
        self.objective = sp.Objective({"l1": 1.0, "l2": sp.AtMost(0.1)})

    def forward(self, pred, target):
        return self.objective({"l1": F.l1_loss(pred, target), "l2": F.mse_loss(pred, target)})
