"""Faulty losses whose gradient is missing or wrong."""

import numpy as np
import torch
from torch.nn import functional as F

from benchmarks.checks.corpus._example import (
    binary_logits,
    depths,
    faulty,
    images,
    maps,
    probabilities,
    segmentation,
)


@faulty("no-gradient", maps)
def rewrapped_item(pred, target):
    return torch.tensor(F.mse_loss(pred, target).item(), requires_grad=True)


@faulty("no-gradient", maps)
def through_numpy(pred, target):
    error = pred.detach().numpy() - target.numpy()
    return torch.from_numpy(np.abs(error)).mean()


@faulty("no-gradient", maps)
def numpy_without_detach(pred, target):
    return torch.tensor(np.abs(pred.numpy() - target.numpy()).mean())


@faulty("no-gradient", maps)
def python_float(pred, target):
    return float((pred - target).abs().mean())


@faulty("no-gradient", maps)
def tensor_of_terms(pred, target):
    terms = [F.l1_loss(pred, target), F.mse_loss(pred, target)]
    return torch.tensor(terms, requires_grad=True).sum()


@faulty("no-gradient", maps)
def under_no_grad(pred, target):
    with torch.no_grad():
        error = pred - target
    return error.square().mean()


@faulty("no-gradient", probabilities)
def rounded_dice(pred, target):
    hard = pred.round()
    return 1 - (2 * (hard * target).sum() + 1) / (hard.sum() + target.sum() + 1)


@faulty("no-gradient", segmentation)
def error_rate(scores, labels):
    return (scores.argmax(1) != labels).float().mean()


@faulty("no-gradient", segmentation)
def entropy_plus_hard_dice(scores, labels):
    hard, truth = F.one_hot(scores.argmax(1), 4).float(), F.one_hot(labels, 4).float()
    return F.cross_entropy(scores, labels) + 1 - (hard * truth).mean()


@faulty("no-gradient", binary_logits)
def softmax_of_one_channel(scores, target):
    return (scores.softmax(1) - target).square().mean()


@faulty("no-gradient", maps)
def target_twice(pred, target):
    return (target - target.mean()).square().mean()


@faulty("no-gradient", lambda: (-depths()[0], depths()[1]))
def clamped_out_of_reach(pred, target):
    return (pred.clamp(min=1e-3).log() - target.log()).abs().mean()


@faulty("wrong-gradient", maps)
def detached_term(pred, target):
    edges = (pred.diff(dim=-1) - target.diff(dim=-1)).abs().mean()
    return F.mse_loss(pred, target) + 0.1 * edges.detach()


@faulty("wrong-gradient", maps)
def item_term(pred, target):
    total = F.l1_loss(pred, target)
    return total + 0.01 * pred.square().mean().item()


@faulty("wrong-gradient", maps)
def numpy_term(pred, target):
    slopes = np.gradient(pred.detach().numpy(), axis=-1)
    return F.mse_loss(pred, target) + np.abs(slopes).mean()


class _Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, pred, target):
        ctx.save_for_backward(pred - target)
        return (pred - target).square().mean()


class _NoFactor(_Squared):
    @staticmethod
    def backward(ctx, incoming):
        (error,) = ctx.saved_tensors
        return incoming * error / error.numel(), None


class _NoIncoming(_Squared):
    @staticmethod
    def backward(ctx, incoming):
        (error,) = ctx.saved_tensors
        return 2 * error / error.numel(), None


class _WrongSign(_Squared):
    @staticmethod
    def backward(ctx, incoming):
        (error,) = ctx.saved_tensors
        return -2 * incoming * error / error.numel(), None


faulty("wrong-gradient", maps, "backward_without_factor")(lambda p, t: _NoFactor.apply(p, t))
faulty("wrong-gradient", maps, "backward_without_incoming")(lambda p, t: _NoIncoming.apply(p, t))
faulty("wrong-gradient", maps, "backward_with_wrong_sign")(_WrongSign.apply)


class _Huber(torch.autograd.Function):
    @staticmethod
    def forward(ctx, error):
        ctx.save_for_backward(error)
        return torch.where(error.abs() < 1, error.square() / 2, error.abs() - 0.5)

    @staticmethod
    def backward(ctx, incoming):
        return incoming * ctx.saved_tensors[0]


@faulty("wrong-gradient", images)
def backward_wrong_in_one_branch(pred, target):
    return _Huber.apply(pred - target).mean()


@faulty("no-gradient", depths)
def clamp_before_log(pred, target):
    return (pred.clamp(min=1e-3).log() - target.clamp(min=1e-3).log()).abs().mean()
