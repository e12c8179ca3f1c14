"""Faulty losses that broadcast, ignore the device, wait for it, loop, or change state."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.checks.corpus._example import (
    MAP,
    binary_logits,
    depths,
    embeddings,
    faulty,
    logits,
    maps,
)


def column_and_vector():
    return torch.randn(16, 1), torch.randn(16)


@faulty("broadcast", column_and_vector)
def column_minus_vector(pred, target):
    return (pred - target).square().mean()


faulty("broadcast", column_and_vector, "torch_mse_of_column")(F.mse_loss)


@faulty("broadcast", lambda: (torch.rand(MAP), torch.rand(4, 16, 16)))
def channel_against_none(pred, target):
    return (pred - target).abs().mean()


@faulty("broadcast", lambda: (torch.rand(1, 1, 16, 16), torch.rand(1, 16, 16)), is_note=True)
def hidden_by_batch_of_one(pred, target):
    return (pred - target).abs().mean()


@faulty("broadcast", lambda: (*depths(), {"mask": torch.rand(4, 16, 16) < 0.7}))
def mask_without_channel(pred, target, mask):
    return torch.where(mask, pred - target, 0).abs().mean()


@faulty("broadcast", logits)
def gathered_column(scores, labels):
    picked = scores.log_softmax(1).gather(1, labels[:, None])
    return -(picked * (1 + labels.float())).mean()


@faulty("broadcast", maps)
def squeezes_one_side(pred, target):
    return (pred.squeeze(1) - target).square().mean()


@faulty("broadcast", lambda: (torch.randn(8, 8), torch.randn(8, 8)))
def norm_without_keepdim(pred, target):
    return (pred / (pred.norm(dim=1) + 1) - target).square().mean()


@faulty("device", maps)
def kernel_made_on_cpu(pred, target):
    kernel = torch.tensor([[[[1.0, -1.0]]]])
    return F.conv2d(pred - target, kernel).abs().mean()


@faulty("device", logits)
class WeightsNotABuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.linspace(1, 2, 5)

    def forward(self, scores, labels):
        return F.cross_entropy(scores, labels, weight=self.weights)


@faulty("device", embeddings)
def labels_made_on_cpu(a, b):
    return F.cross_entropy(a @ b.T, torch.arange(len(a)))


@faulty("device", logits)
def one_hot_from_eye(scores, labels):
    return (scores.softmax(1) - torch.eye(5)[labels]).square().mean()


@faulty("device", maps)
def move_is_discarded(pred, target):
    ramp = torch.linspace(0, 1, pred.shape[-1])
    ramp.to(pred.device)
    return (ramp * (pred - target).abs()).mean()


@faulty("device", maps)
def cpu_constant_behind_a_branch(pred, target):
    error = (pred - target).abs()
    if error.max() > 0:
        error = error * torch.from_numpy(np.hanning(pred.shape[-1])).float()
    return error.mean()


@faulty("host-sync", maps)
def branches_on_value(pred, target):
    loss = F.mse_loss(pred, target)
    return loss.log1p() if loss > 1 else loss


@faulty("host-sync", depths)
def boolean_indexing(pred, target):
    return (pred - target)[target > 1].abs().sum() / pred.numel()


@faulty("host-sync", maps)
def prints_value(pred, target):
    loss = F.l1_loss(pred, target)
    print(loss.item())
    return loss


@faulty("python-loop", maps)
def loop_over_samples(pred, target):
    return sum(F.l1_loss(p, t) for p, t in zip(pred, target, strict=True)) / len(pred)


@faulty("python-loop", maps)
def loop_over_rows(pred, target):
    total = 0
    for row in range(pred.shape[2]):
        total = total + (pred[:, :, row] - target[:, :, row]).square().mean()
    return total / pred.shape[2]


@faulty("python-loop", embeddings)
def loop_over_pairs(a, b):
    return torch.stack([(x * y).sum().relu() for x in a for y in b]).mean()


@faulty("mutation", maps)
def subtracts_in_place(pred, target):
    pred -= target
    return pred.square().mean()


@faulty("mutation", depths)
def clamps_target_in_place(pred, target):
    target[target > 8] = 8
    return F.l1_loss(pred, target)


@faulty("mutation", lambda: (torch.randn(16, 1), torch.randn(16)))
def unsqueezes_target_in_place(pred, target):
    return F.mse_loss(pred, target.unsqueeze_(1))


@faulty("mutation", binary_logits)
def overwrites_saved_output(scores, target):
    error = scores.sigmoid()
    error -= target
    return error.square().mean()


@faulty("mutation", maps)
class Accumulates(nn.Module):
    total = 0

    def forward(self, pred, target):
        self.total = self.total + F.mse_loss(pred, target)
        return self.total


@faulty("batch-dependence", maps)
def divides_by_batch_twice(pred, target):
    return F.mse_loss(pred, target) / len(pred)


@faulty("device", maps)
class ModuleInAList(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Conv2d(1, 2, 3).requires_grad_(False)]

    def forward(self, pred, target):
        return F.mse_loss(self.layers[0](pred), self.layers[0](target))


@faulty("host-sync", maps)
def slices_by_a_tensor(pred, target):
    errors = (pred - target).abs().flatten().sort().values
    return errors[: 1 + (target > 0).sum()].mean()
