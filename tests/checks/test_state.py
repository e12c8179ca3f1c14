"""`check` leaves the inputs, the loss and the random state as it found them."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import setpoint as sp
from setpoint.checks import check

CALLS = 0


class Stateful(nn.Module):
    instances = 0

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)
        self.register_buffer("queue", torch.zeros(200_000))
        self.history, self.steps, self.counts = [], 0, np.zeros(2)
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, pred, target):
        Stateful.instances += 1
        self.steps += 1
        self.counts += 1
        self.queue.data[0] += 1
        self.cache = pred
        loss = F.mse_loss(self.norm(pred), target) * torch.rand((), generator=self.generator)
        self.history.append(loss.item())
        self.eval()
        return loss


def test_module_is_untouched():
    loss = Stateful()
    loss.norm.weight.grad = gradient = torch.ones(6)
    before, generator = copy.deepcopy(loss.state_dict()), loss.generator.get_state()
    loss.lock = threading.Lock()  # Which rules out a deep copy.
    assert check(loss, torch.randn(4, 6), torch.randn(4, 6)).ok
    torch.testing.assert_close(loss.state_dict(), before, rtol=0, atol=0)
    assert (loss.history, loss.steps, Stateful.instances, *loss.counts) == ([], 0, 0, 0, 0)
    assert loss.training and loss.norm.training and not hasattr(loss, "cache")
    assert loss.norm.weight.grad is gradient and loss.norm.bias.grad is None
    assert torch.equal(loss.generator.get_state(), generator)


def test_closures_and_globals_are_untouched():
    model, count = nn.BatchNorm1d(6), 0

    def loss(pred, target):
        global CALLS
        nonlocal count
        CALLS, count = CALLS + 1, count + 1
        return F.mse_loss(model(pred), target)

    check(loss, torch.randn(4, 6), torch.randn(4, 6))
    assert (CALLS, count, model.num_batches_tracked) == (0, 0, 0)
    assert not model.running_mean.any()


def test_inputs_and_their_graph_are_untouched():
    model = nn.Linear(6, 6)
    pred, target = model(torch.randn(4, 6)).sigmoid(), torch.randn(4, 6)
    before = pred.detach().clone(), target.clone()
    assert not check(lambda p, t: (p.sub_(t) + t.zero_()).abs().mean(), pred, target).ok
    assert torch.equal(pred, before[0]) and torch.equal(target, before[1])
    assert model.weight.grad is None and not target.requires_grad
    pred.sum().backward()
    assert model.weight.grad.any()


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def seed():
    torch.manual_seed(3), random.seed(3), np.random.seed(3)


def test_random_state_is_untouched():
    pred, target = torch.randn(4, 6), torch.randn(4, 6)
    seed()
    expected = draws()
    seed()
    report = check(lambda p, t: F.l1_loss(p, t) * sum(draws()), pred, target)
    assert draws() == expected
    assert "wrong-gradient" in report.passed


def test_interrupt_passes_through_and_restores_everything():
    loss = Stateful()

    def interrupted(pred, target):
        value = loss(pred, target)
        if pred.dtype == torch.float64:
            raise KeyboardInterrupt
        return value

    with pytest.raises(KeyboardInterrupt):
        check(interrupted, torch.randn(4, 6), torch.randn(4, 6))
    assert loss.steps == 0 and torch.get_default_dtype() == torch.float32
    assert (torch.ones(1) + 1).dtype == torch.float32


def test_objective_inside_the_loss_records_nothing():
    objective = sp.Objective({"fit": 1.0, "size": sp.AtMost(0.1)})
    before = copy.deepcopy(objective.state_dict())

    def loss(pred, target):
        return objective({"fit": F.mse_loss(pred, target), "size": pred.abs().mean()})

    assert check(loss, torch.randn(4, 6), torch.randn(4, 6)).ok
    torch.testing.assert_close(objective.state_dict(), before, rtol=0, atol=0)


def test_nothing_is_printed(capsys):
    check(lambda p, t: print("step") or F.mse_loss(p, t), torch.randn(4, 1), torch.randn(4))
    assert capsys.readouterr() == ("", "")
