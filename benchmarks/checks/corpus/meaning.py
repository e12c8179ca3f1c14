"""Faulty losses that compute the wrong thing, or raise on inputs that training meets."""

import torch
from torch.nn import functional as F

from benchmarks.checks.corpus._example import (
    binary_logits,
    embeddings,
    faulty,
    images,
    logits,
    maps,
    probabilities,
)


@faulty("wrong-optimum", embeddings)
def similarity(pred, target):
    return F.cosine_similarity(pred.float(), target.float()).mean()


@faulty("wrong-optimum", binary_logits)
def dice_coefficient(scores, target):
    pred, target = scores.float().sigmoid(), target.float()
    return (2 * (pred * target).sum() + 1) / (pred.sum() + target.sum() + 1)


@faulty("wrong-optimum", logits)
def likelihood(scores, labels):
    return scores.log_softmax(1).gather(1, labels[:, None]).mean()


@faulty("activation", logits)
def softmax_twice(scores, labels):
    return F.cross_entropy(scores.softmax(1), labels)


@faulty("activation", binary_logits)
def sigmoid_twice(scores, target):
    return F.binary_cross_entropy_with_logits(scores.sigmoid().flatten(), target.flatten())


@faulty("activation", probabilities)
def probabilities_for_logits(pred, target):
    return F.binary_cross_entropy_with_logits(pred, target)


@faulty("activation", embeddings)
def divergence_without_a_log(student, teacher):
    return F.kl_div(student.softmax(1), teacher.softmax(1), reduction="batchmean")


@faulty("activation", logits)
def logits_for_logarithms(scores, labels):
    return F.nll_loss(scores, labels)


@faulty("activation", logits)
def softmax_over_the_batch(scores, labels):
    return F.nll_loss(scores.log_softmax(0), labels)


@faulty("exception", images)
def views_a_map(pred, target):
    return F.l1_loss(pred.view(len(pred), -1), target.view(len(pred), -1))


@faulty("exception", lambda: (torch.randn(12, 8), torch.arange(12) // 4))
def needs_equal_classes(features, labels):
    distances, same = torch.cdist(features, features), labels[:, None] == labels
    positives, negatives = (distances[pairs].view(len(labels), -1) for pairs in (same, ~same))
    return F.relu(positives.amax(1) - negatives.amin(1) + 0.3).mean()


class _Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 3 * x.square()
        return x**3

    @staticmethod
    def backward(ctx, incoming):
        return incoming * ctx.slope


@faulty("wrong-gradient", maps)
def constant_second_derivative(pred, target):
    return _Cube.apply((pred - target).abs()).mean()


@faulty("activation", embeddings)
def temperature_after_softmax(student, teacher):
    return F.cross_entropy(student.softmax(1) / 4, (teacher / 4).softmax(1))


@faulty("exception", logits)
def infers_the_number_of_classes(scores, labels):
    return (scores.softmax(1) - F.one_hot(labels)).square().mean()
