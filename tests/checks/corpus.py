"""A few faulty losses for each code, and sound ones that resemble a fault. A model wrote them."""

import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn, rand, randint, randn
from torch.nn import functional as F

import setpoint as sp

MAP = (4, 1, 16, 16)


class Example(NamedTuple):
    loss: Callable
    inputs: Callable
    verdict: tuple = ()  # The severity and the code of its one finding.
    source: str = ""  # A part of the line that is blamed.
    advice: str = ""  # A part of the fix.

    @property
    def name(self):
        return self.loss.__name__

    def build(self):
        torch.manual_seed(0)
        inputs = self.inputs()
        return self.loss() if isinstance(self.loss, type) else self.loss, inputs

    def check(self):
        loss, inputs = self.build()
        return sp.check(loss, *inputs)


FAULTY, SOUND = [], []


def faulty(verdict, inputs, source, advice):
    return lambda loss: FAULTY.append(Example(loss, inputs, tuple(verdict.split()), source, advice))


def sound(inputs):
    return lambda loss: SOUND.append(Example(loss, inputs))


def maps():
    return randn(MAP), randn(MAP)


def depths():
    return 0.5 + 9 * rand(MAP), 0.5 + 9 * rand(MAP)


def masked():
    return *depths(), rand(MAP) < 0.7


def images():
    return rand(2, 3, 24, 24), rand(2, 3, 24, 24)


def logits():
    return randn(16, 5), randint(5, (16,))


def probabilities():
    return 0.02 + 0.96 * rand(MAP), (rand(MAP) < 0.4).float()


def embeddings():
    return randn(12, 8), randn(12, 8)


def tokens():
    return randn(3, 9, 20), randint(20, (3, 9)), torch.arange(9) < torch.tensor([[9], [6], [4]])


@faulty("error broadcast", lambda: (randn(16, 1), randn(16)), "pred - target", "squeeze")
def column_minus_vector(pred, target):
    return (pred - target).square().mean()


@faulty("error broadcast", maps, "squeeze(1)", "squeeze")
def squeezes_one_side(pred, target):
    return (pred.squeeze(1) - target).square().mean()


@faulty("error broadcast", logits, "* picked", "squeeze")
def focal_weight_of_another_shape(scores, labels):
    picked = scores.log_softmax(1).gather(1, labels[:, None])
    chance = scores.softmax(1)[torch.arange(len(labels), device=labels.device), labels]
    return -((1 - chance) ** 2 * picked).mean()


@faulty("error broadcast", lambda: (*logits(), rand(16)), "weight[:, None]", "squeeze")
def column_of_weights(scores, labels, weight):
    return (F.cross_entropy(scores, labels, reduction="none") * weight[:, None]).mean()


@faulty("error no-gradient", maps, ".item()", "torch.stack")
def rewrapped_item(pred, target):
    return torch.tensor(F.mse_loss(pred, target).item(), requires_grad=True)


@faulty("error no-gradient", maps, "float(", "tensor")
def python_float(pred, target):
    return float((pred - target).abs().mean())


@faulty("error no-gradient", probabilities, "pred.round()", "straight_through")
def rounded_dice(pred, target):
    hard = pred.round()
    return 1 - (2 * (hard * target).sum() + 1) / (hard.sum() + target.sum() + 1)


@faulty("error no-gradient", maps, "", "softmax over one")
def softmax_of_one_channel(scores, target):
    return (scores.softmax(1) - target).square().mean()


@faulty("warning no-gradient", maps, "", "logged")
def detached_term_in_a_dict(pred, target):
    return {"l1_loss": F.l1_loss(pred, target), "l2_loss": F.mse_loss(pred, target).detach()}


@faulty("error wrong-gradient", maps, ".item()", "tensor")
def item_term(pred, target):
    total = F.l1_loss(pred, target)
    return total + 0.01 * pred.square().mean().item()


@faulty("error wrong-gradient", logits, "argmax", "softmax")
def entropy_plus_error_rate(scores, labels):
    wrong = scores.argmax(1) != labels
    return F.cross_entropy(scores, labels) + wrong.float().mean()


@faulty("error wrong-gradient", images, "self.features(pred)", "requires_grad_(False)")
class FrozenFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()).requires_grad_(False)

    def forward(self, pred, target):
        with torch.no_grad():
            ours, theirs = self.features(pred), self.features(target)
        return F.l1_loss(pred, target) + 0.1 * F.mse_loss(ours, theirs)


class _WithoutIncoming(torch.autograd.Function):
    @staticmethod
    def forward(ctx, error):
        ctx.save_for_backward(error)
        return error.square().mean()

    @staticmethod
    def backward(ctx, incoming):
        return 2 * ctx.saved_tensors[0] / ctx.saved_tensors[0].numel()


@faulty("error wrong-gradient", maps, "def backward", "grad_output")
def backward_without_incoming(pred, target):
    return _WithoutIncoming.apply(pred - target)


@faulty("error activation", logits, "cross_entropy", "logits")
def softmax_twice(scores, labels):
    return F.cross_entropy(scores.softmax(1), labels)


@faulty("warning activation", logits, "log_softmax(0)", "axis 1")
def softmax_over_the_batch(scores, labels):
    return F.nll_loss(scores.log_softmax(0), labels)


@faulty("error nonfinite", maps, ".sqrt()", "safe.sqrt")
def rmse(pred, target):
    return (pred - target).square().mean().sqrt()


@faulty("error nonfinite", embeddings, "acos", "safe.angle")
def angle(pred, target):
    return F.cosine_similarity(pred, target).acos().mean()


@faulty("warning nonfinite", masked, ".mean()", "clamped to 1")
def indexed_mean(pred, target, mask):
    return (pred[mask] - target[mask]).abs().mean()


@faulty(
    "warning nonfinite", lambda: (*embeddings(), randint(9, 900, (12,))), "/ signal", "constant"
)
def schedule_that_ends_at_zero(pred, target, steps):
    signal = torch.linspace(1, 0, 1000, device=pred.device)
    return ((pred - target).square().mean(1) / signal[steps]).mean()


@faulty("warning exception", images, ".view(", "reshape")
def views_a_map(pred, target):
    return F.l1_loss(pred.view(len(pred), -1), target.view(len(pred), -1))


@faulty("error exception", maps, "absent", "inputs")
def calls_what_is_not_there(pred, target):
    return (pred - target).absent()


@faulty("warning mask-leak", masked, "pred - target", "before any arithmetic")
def times_mask(pred, target, mask):
    return ((pred - target).abs() * mask).sum() / mask.sum().clamp(min=1)


@faulty("error mask-leak", masked, "target.median()", "statistic")
def median_of_all(pred, target, mask):
    error = torch.where(mask, pred - target / target.median(), 0)
    return error.abs().sum() / mask.sum().clamp(min=1)


@faulty("error mask-leak", masked, "", "every term")
def unused_mask(pred, target, mask=None):
    return F.l1_loss(pred, target)


@faulty("error mask-leak", tokens, "cross_entropy", "every term")
def mask_after_mean(scores, labels, mask):
    loss = F.cross_entropy(scores.transpose(1, 2), labels)
    return (loss * mask).sum() / mask.sum().clamp(min=1)


@faulty("warning half-precision", maps, "1e-8", ".float()")
def tiny_epsilon_root(pred, target):
    return torch.sqrt((pred - target).square() + 1e-8).mean()


@faulty("warning half-precision", lambda: randn(2, 2, 1, 200, 200).unbind(), ".sum()", ".float()")
def sum_then_divide(pred, target):
    return (pred - target).square().sum() / pred.numel()


@faulty("warning half-precision", images, "conv2d", "enabled=False")
def ssim_under_autocast(pred, target):
    x, y = pred.float(), target.float()
    window = x.new_ones(3, 1, 7, 7) / 49
    mx, my, xx, yy, xy = (F.conv2d(t, window, groups=3) for t in (x, y, x * x, y * y, x * y))
    top = (2 * mx * my + 1e-4) * (2 * (xy - mx * my) + 9e-4)
    return 1 - (top / ((mx**2 + my**2 + 1e-4) * (xx - mx**2 + yy - my**2 + 9e-4))).mean()


@faulty("warning half-precision", logits, "-1e9", ".float()")
def fills_with_a_billion(scores, labels):
    rivals = scores.masked_fill(F.one_hot(labels, scores.shape[1]).bool(), -1e9)
    return (rivals.amax(1) - scores.gather(1, labels[:, None])[:, 0] + 1).relu().mean()


@faulty("warning device", maps, "torch.tensor(", "device=pred.device")
def kernel_made_on_cpu(pred, target):
    kernel = torch.tensor([[[[1.0, -1.0]]]])
    return F.conv2d(pred - target, kernel).abs().mean()


@faulty("warning device", logits, "self.weights", "register_buffer")
class WeightsNotABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.linspace(1, 2, 5)

    def forward(self, scores, labels):
        return F.cross_entropy(scores, labels, weight=self.weights)


@faulty("warning device", logits, "torch.eye", "device=pred.device")
def one_hot_from_eye(scores, labels):
    return (scores.softmax(1) - torch.eye(5)[labels]).square().mean()


@faulty("error mutation", maps, "pred -= target", "out-of-place")
def subtracts_in_place(pred, target):
    pred -= target
    return pred.square().mean()


@faulty("error mutation", depths, "target[target > 8]", "where")
def clamps_target_in_place(pred, target):
    target[target > 8] = 8
    return F.l1_loss(pred, target)


@faulty("error mutation", maps, "def forward", "fresh")
class Accumulates(nn.Module):
    total = 0

    def forward(self, pred, target):
        self.total = self.total + F.mse_loss(pred, target)
        return self.total


sound(logits)(nn.CrossEntropyLoss)
sound(lambda: (*maps(), depths()[0]))(nn.GaussianNLLLoss)
sound(lambda: (*embeddings(), randn(12, 8)))(nn.TripletMarginLoss)
sound(lambda: (randn(MAP), probabilities()[1]))(nn.BCEWithLogitsLoss)


@sound(lambda: (randn(12, 2, 6).log_softmax(2), randint(1, 6, (2, 4))))
def speech(log_probabilities, labels):
    return F.ctc_loss(log_probabilities, labels, [12, 10], [4, 3])


@sound(masked)
def true_is_padding(pred, target, padding):
    error = (pred - target).masked_fill(padding, 0).float()
    return error.abs().sum() / (~padding).sum().clamp(min=1)


@sound(lambda: (*images(), (rand(2, 1, 24, 24) < 0.7).float()))
def inpainting(pred, target, mask):
    holes = F.l1_loss((1 - mask) * pred, (1 - mask) * target)
    return F.l1_loss(mask * pred, mask * target) + 6 * holes


@sound(lambda: (*randn(3, 32), (rand(32) < 0.2).float()))
def temporal_difference(value, next_value, reward, done):
    return F.mse_loss(value, reward + 0.9 * (1 - done) * next_value)


@sound(lambda: (*embeddings(), rand(12) < 0.5))
def contrastive(a, b, same):
    distance = F.pairwise_distance(a, b)
    return torch.where(same, distance.square(), (5 - distance).relu().square()).mean()


@sound(lambda: (*tokens()[:2], tokens()[2].flip(1)))
def left_padded(scores, labels, mask):
    labels = labels.masked_fill(~mask, -100)[:, 1:]
    each = F.cross_entropy(scores[:, :-1].float().transpose(1, 2), labels, reduction="none")
    return (each.sum(1) / mask[:, 1:].sum(1).clamp(min=1)).mean()


@sound(probabilities)
def soft_dice(pred, target):
    pred, target = pred.float(), target.float()
    return 1 - (2 * (pred * target).sum() + 1) / (pred.sum() + target.sum() + 1)


@sound(lambda: (randn(2, 30, 3), randn(2, 30, 3)))
def chamfer(a, b):
    squared = (a[:, :, None] - b[:, None]).square().sum(-1)
    return squared.min(1).values.mean() + squared.min(2).values.mean()


@sound(lambda: (randn(12), randn(12)))
def pairwise_ranking(scores, truth):
    order = (truth[:, None] - truth).sign()
    return (1 - order * (scores[:, None] - scores)).relu().mean()


@sound(maps)
def random_patch_with_dropout(pred, target):
    i, j = random.randint(0, 8), np.random.randint(8)
    return F.dropout((pred - target)[..., i : i + 8, j : j + 8], 0.3).square().mean()


@sound(depths)
def berhu(pred, target):
    error = (pred - target).abs()
    knee = (0.2 * error.max().detach()).clamp(min=1e-3)
    return torch.where(error <= knee, error, (error**2 + knee**2) / (2 * knee)).mean()


@sound(maps)
def straight_through_rounding(pred, target):
    return F.mse_loss(pred + (pred.round() - pred).detach(), target)


class _Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, incoming):
        return incoming


@sound(maps)
def surrogate_gradient(pred, target):
    return F.mse_loss(_Sign.apply(pred), target)


@sound(embeddings)
def vector_quantiser(encoded, codes):
    return F.mse_loss(encoded.detach(), codes) + 0.25 * F.mse_loss(encoded, codes.detach())


@sound(embeddings)
class ReplacesItsQueue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", randn(32, 8))

    def forward(self, query, key):
        query, key = query.float(), key.detach().float()
        scores = torch.cat([(query * key).sum(1, keepdim=True), query @ self.queue.T], 1)
        self.queue = torch.cat([key, self.queue])[:32]
        return -scores.log_softmax(1)[:, 0].mean()


@sound(maps)
class MovesItsOwnWindow(nn.Module):
    def __init__(self):
        super().__init__()
        self.window = torch.ones(1, 1, 3, 3) / 9

    def forward(self, pred, target):
        if self.window.device != pred.device:
            self.window = self.window.to(pred.device)
        return F.conv2d(pred - target, self.window).abs().mean()


@sound(lambda: ([randn(2, 1, n, n) for n in (16, 8)], randn(2, 1, 16, 16)))
def several_scales(preds, target):
    return sum(F.l1_loss(p, F.adaptive_avg_pool2d(target, p.shape[-2:])) for p in preds)


@sound(depths)
def refuses_bad_depth(pred, target):
    if (pred <= 0).any() or (target <= 0).any():
        raise ValueError("depth must be positive")
    return (pred.log() - target.log()).abs().mean()


@sound(lambda: (torch.distributions.Categorical(logits=logits()[0]), logits()[1]))
def takes_a_distribution(policy, actions):
    return -policy.log_prob(actions).mean()


@sound(lambda: randn(2, 8, 4, dtype=torch.complex64).unbind())
def complex_inputs(pred, target):
    return (pred - target).abs().mean()


@sound(lambda: (randn(8, 4), torch.eye(8).to_sparse()))
def sparse_laplacian(features, laplacian):
    return (torch.sparse.mm(laplacian, features) * features).mean()


@sound(embeddings)
def checkpointed(pred, target):
    return torch.utils.checkpoint.checkpoint(F.mse_loss, pred, target, use_reentrant=True)
