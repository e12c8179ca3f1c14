"""Sound losses: torch's own, and common hand-written ones."""

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.checks.corpus._example import (
    binary_logits,
    depths,
    embeddings,
    images,
    logits,
    maps,
    masked,
    probabilities,
    segmentation,
    sound,
    tokens,
    triplets,
)


def log_probabilities():
    return torch.randn(16, 5).log_softmax(1), torch.randn(16, 5).softmax(1)


def signs(*shape):
    return torch.randint(2, shape) * 2.0 - 1


def speech():
    lengths = torch.tensor([12, 10]), torch.tensor([4, 3])
    return torch.randn(12, 2, 6).log_softmax(2), torch.randint(1, 6, (2, 4)), *lengths


for module, inputs in [
    (nn.MSELoss, maps),
    (nn.L1Loss, maps),
    (nn.HuberLoss, depths),
    (nn.SmoothL1Loss, images),
    (nn.CrossEntropyLoss, logits),
    (nn.NLLLoss, lambda: (log_probabilities()[0], logits()[1])),
    (nn.BCELoss, probabilities),
    (nn.BCEWithLogitsLoss, binary_logits),
    (nn.KLDivLoss, log_probabilities),
    (nn.PoissonNLLLoss, lambda: (torch.randn(16, 3), torch.poisson(torch.ones(16, 3)))),
    (nn.GaussianNLLLoss, lambda: (*maps(), depths()[0])),
    (nn.CosineEmbeddingLoss, lambda: (*embeddings(), signs(12))),
    (nn.MarginRankingLoss, lambda: (torch.randn(12), torch.randn(12), signs(12))),
    (nn.HingeEmbeddingLoss, lambda: (torch.rand(12), signs(12))),
    (nn.SoftMarginLoss, lambda: (torch.randn(12), signs(12))),
    (nn.MultiMarginLoss, logits),
    (nn.MultiLabelSoftMarginLoss, lambda: (torch.randn(8, 5), signs(8, 5).relu())),
    (nn.TripletMarginLoss, triplets),
    (nn.CTCLoss, speech),
]:
    sound(inputs)(module)

sound(segmentation)(F.cross_entropy)


@sound(maps)
def charbonnier(pred, target):
    return torch.sqrt((pred - target).square() + 1e-3).mean()


@sound(maps)
def pinball(pred, target):
    error = target - pred
    return torch.maximum(0.9 * error, -0.1 * error).mean()


@sound(maps)
def worst_tenth(pred, target):
    error = (pred - target).abs().flatten()
    return error.topk(max(1, len(error) // 10)).values.mean()


@sound(masked)
def masked_l1(pred, target, mask):
    error = torch.where(mask, pred.float() - target.float(), 0)
    return error.abs().sum() / mask.sum().clamp(min=1)


@sound(probabilities)
def soft_dice(pred, target):
    pred, target = pred.float(), target.float()
    return 1 - (2 * (pred * target).sum() + 1) / (pred.sum() + target.sum() + 1)


@sound(logits)
def focal(scores, labels):
    entropy = F.cross_entropy(scores, labels, reduction="none")
    return ((1 - (-entropy).exp()) ** 2 * entropy).mean()


@sound(embeddings)
def info_nce(a, b):
    scores = F.normalize(a, dim=1) @ F.normalize(b, dim=1).T / 0.1
    return F.cross_entropy(scores, torch.arange(len(a), device=a.device))


@sound(lambda: (torch.randn(2, 30, 3), torch.randn(2, 30, 3)))
def chamfer(a, b):
    squared = (a[:, :, None] - b[:, None]).square().sum(-1)
    return squared.min(1).values.mean() + squared.min(2).values.mean()


@sound(embeddings)
def gaussian_kl(mean, log_variance):
    return -0.5 * (1 + log_variance - mean.square() - log_variance.exp()).sum(1).mean()


@sound(lambda: images()[:1])
def total_variation(image):
    return image.diff(dim=-1).abs().mean() + image.diff(dim=-2).abs().mean()


@sound(tokens)
def next_token(scores, labels, mask):
    labels = labels.masked_fill(~mask, -100)[:, 1:]
    total = F.cross_entropy(scores[:, :-1].transpose(1, 2), labels, reduction="sum")
    return total / mask[:, 1:].sum().clamp(min=1)


@sound(embeddings)
def distillation(student, teacher):
    soft = (teacher.detach() / 2).softmax(1)
    return 4 * F.kl_div((student / 2).log_softmax(1), soft, reduction="batchmean")


@sound(maps)
class Sobel(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kernel", torch.tensor([[[[1.0, 0, -1], [2, 0, -2], [1, 0, -1]]]]))

    def forward(self, pred, target):
        return F.conv2d(pred - target, self.kernel, padding=1).abs().mean()
