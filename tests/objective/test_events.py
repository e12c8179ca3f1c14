"""Things that happen in real training runs. No rule here is given an option."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import setpoint as sp

X, Y = load_digits(return_X_y=True)
X, Y = torch.tensor(X / 16).float(), torch.tensor(Y)
SEEDS = [0, pytest.param(1, marks=pytest.mark.slow)]


def train(objective, optimizer, terms, steps, clip=None):
    """Returns the text of each warning."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", sp.SetpointWarning)
        for step in range(steps):
            loss = objective(terms(step))
            optimizer.zero_grad()
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(parameters, clip)
            optimizer.step()
            objective.step()
    return [str(w.message) for w in caught if w.category is sp.SetpointWarning]


class Digits:
    """A cap on a ReLU layer's mean output. Too much weight kills the units for good."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.body, self.head = nn.Sequential(nn.Linear(64, 32), nn.ReLU()), nn.Linear(32, 10)
        parameters = [*self.body.parameters(), *self.head.parameters()]
        self.optimizer = torch.optim.SGD(parameters, 0.03, momentum=0.9)
        train(
            sp.Objective({"fit": 1.0, "activity": 0}), self.optimizer, lambda _: self.terms(), 300
        )
        self.cap = self.body(X).mean().item() / 2
        self.objective = sp.Objective({"fit": 1.0, "activity": sp.AtMost(self.cap)})

    def terms(self, gain=1.0, offset=0.0):
        rows = torch.randint(len(X), (64,))
        hidden = self.body(gain * X[rows])
        return {
            "fit": F.cross_entropy(self.head(hidden), Y[rows]) + offset,
            "activity": hidden.mean(),
        }

    def survives(self, terms, steps, clip=None):
        train(self.objective, self.optimizer, terms, steps, clip)
        assert (self.head(self.body(X)).argmax(1) == Y).float().mean() > 0.98
        assert self.body(X).mean().item() == pytest.approx(self.cap, rel=0.1)


@pytest.mark.parametrize("seed", SEEDS)
def test_backbone_frozen_for_1000_steps(seed):
    net = Digits(seed)

    def terms(step):
        net.body.requires_grad_(step >= 1000)
        return net.terms()

    net.survives(terms, 2200)


@pytest.mark.parametrize("seed", SEEDS)
def test_learning_rate_of_0_for_600_steps(seed):
    net = Digits(seed)

    def terms(step):
        net.optimizer.param_groups[0]["lr"] = 0.03 * (step >= 600)
        return net.terms()

    net.survives(terms, 1800)


@pytest.mark.parametrize("seed", SEEDS)
def test_ten_wild_batches_under_clipping(seed):
    net = Digits(seed)
    net.survives(lambda step: net.terms(gain=1000 if 800 <= step < 810 else 1), 2000, clip=1.0)


def test_constant_added_to_the_main_loss():
    net = Digits(0)
    net.survives(lambda _: net.terms(offset=1e4), 1200)


@pytest.mark.parametrize("period", [1, 20])
@pytest.mark.parametrize("penalty", [sp.losses.l1_penalty, sp.losses.l2_penalty])
def test_main_loss_that_is_a_penalty_does_not_kill_the_model(penalty, period):
    """The smallest network that errs on a tenth. At a weight of 0, it is dead in 60 steps."""
    torch.manual_seed(0)
    model, errors = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)), []

    def terms(step):
        rows, error = torch.randint(len(X), (64,)), None
        if step % period == 0:
            errors.append(error := (model(X).argmax(1) != Y).float().mean().item())
        fit = F.cross_entropy(model(X[rows]), Y[rows])
        return {"size": penalty(model), "error": sp.Term(fit, measured=error)}

    objective = sp.Objective({"size": 1.0, "error": sp.AtMost(0.1)})
    assert not train(objective, torch.optim.Adam(model.parameters(), 2e-3), terms, 1200)
    late = errors[-300 // period :]
    assert sum(late) / len(late) == pytest.approx(0.1, rel=0.15)


@pytest.mark.parametrize("seed", SEEDS)
def test_policy_loss_whose_value_is_0(seed):
    """On-policy GRPO: the ratio is 1 and the advantages are centred, but the gradient is sound."""
    torch.manual_seed(seed)
    logits, seen = torch.zeros(32, requires_grad=True), []

    def terms(_):
        log_p = logits.log_softmax(0)
        arms = torch.multinomial(log_p.exp(), 64, replacement=True).view(8, 8)
        reward = arms / 31 + 0.1 * torch.randn(8, 8)
        advantage = (reward - reward.mean(1, True)) / (reward.std(1, keepdim=True) + 1e-4)
        kl = log_p.exp() @ (log_p + math.log(32))
        seen.append(kl.item())
        return {"policy": -((log_p - log_p.detach())[arms].exp() * advantage).mean(), "kl": kl}

    objective = sp.Objective({"policy": 1.0, "kl": sp.AtMost(0.3)})
    assert not train(objective, torch.optim.Adam([logits], 0.03), terms, 400)
    assert sum(seen[-50:]) / 50 == pytest.approx(0.3, rel=0.1)


def bowl(size, steps, lr=0.02, offset=0.0):
    """Keep x² at most 1, from the main loss's own minimum at x = 2. The right weight is 1."""
    torch.manual_seed(0)
    x, seen = torch.tensor(2.0, requires_grad=True), []

    def terms(step):
        seen.append(x.item() ** 2)
        return {"fit": (x - 2) ** 2 + 0.25, "size": size(x * x, step)}

    objective = sp.Objective({"fit": 1.0, "size": sp.AtMost(1.0 + offset)})
    train(objective, torch.optim.SGD([x], lr), terms, steps)
    return torch.tensor(seen), objective


NOISES = {  # each has a mean of 1
    "one batch in 10": lambda: 10.0 * (torch.rand(()) < 0.1),
    "one batch in 50": lambda: 50.0 * (torch.rand(()) < 0.02),
    "log-normal": lambda: (1.3 * torch.randn(()) - 1.3**2 / 2).exp(),
}


@pytest.mark.slow
@pytest.mark.parametrize("noise", NOISES)
def test_skewed_noise_adds_no_bias(noise):
    measured = []

    def size(square, _):
        measured.append(square.item() * NOISES[noise]().item())
        return sp.Term(square, measured=measured[-1])

    bowl(size, 20_000)
    slack = 0.1 if noise == "one batch in 50" else 0.03
    assert sum(measured[4000:]) / 16_000 == pytest.approx(1.0, abs=slack)


@pytest.mark.slow
def test_measured_once_in_100_steps():
    def size(square, step):
        return sp.Term(0.05 * square, measured=square.item() if step % 100 == 0 else None)

    seen, objective = bowl(size, 8000)
    assert seen[-1000:].mean().item() == pytest.approx(1.0, rel=0.1)
    assert objective.report()["size"].value == pytest.approx(1.0, rel=0.1)


@pytest.mark.slow
def test_measurement_held_for_500_steps():
    held = []

    def size(square, step):
        held.append(held[-1] if step % 500 else square.item())
        return sp.Term(square, measured=held[-1])

    seen, _ = bowl(size, 6000)
    assert seen.max() < 4.5


def test_constant_added_to_a_term_and_its_target():
    seen, _ = bowl(lambda square, _: square + 1000, 2000, offset=1000.0)
    assert seen[-200:].mean().item() == pytest.approx(1.0, rel=0.1)


@pytest.mark.parametrize("at", [0, 5, 700])
def test_one_wild_value_under_a_target_of_0(at):
    torch.manual_seed(0)
    x = torch.ones((), requires_grad=True)

    def terms(step):
        return {"fit": (x - 1) ** 2, "gap": x + 0.02 * torch.randn(()) + 1e4 * (step == at)}

    train(sp.Objective({"fit": 1.0, "gap": sp.Hold(0.0)}), torch.optim.SGD([x], 0.05), terms, 1500)
    assert abs(x.item()) < 0.05


@pytest.mark.parametrize("seed", SEEDS)
def test_slack_bound_that_starts_to_bind_is_not_unreachable(seed):
    torch.manual_seed(seed)
    w = torch.zeros(8, requires_grad=True)

    def terms(step):
        x = torch.randn(128, 8)
        y = x.sum(1) * (0.28 if step < 1000 else 0.7) + 0.5 * torch.randn(128)
        return {"fit": (x @ w - y).square().mean(), "size": (x @ w).square().mean()}

    objective = sp.Objective({"fit": 1.0, "size": sp.AtMost(1.0)})
    assert not train(objective, torch.optim.Adam([w], 0.003), terms, 1900)
    assert objective.report()["size"].status == "met"


def norm_under_a_bound(x):
    """With the norm at most 3, the right weight is 1."""
    return {"fit": (x - 2).square().sum(), "norm": x.square().sum()}


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
@pytest.mark.parametrize("bound", [0.75, 3.0, 9.0])
def test_lbfgs_lands(bound, line_search):
    x = torch.zeros(3, requires_grad=True)
    objective = sp.Objective({"fit": 1.0, "norm": sp.AtMost(bound)})
    optimizer = torch.optim.LBFGS([x], line_search_fn=line_search)

    def closure():
        optimizer.zero_grad()
        loss = objective(norm_under_a_bound(x))
        loss.backward()
        return loss

    for _ in range(300):
        optimizer.step(closure)
        objective.step()
    assert x.square().sum().item() == pytest.approx(bound, rel=0.02)


def test_goal_that_starts_on_a_converged_model_gets_going():
    x = torch.zeros(3, requires_grad=True)
    objective = sp.Objective({"fit": 1.0, "norm": sp.AtMost(3.0, start=200)})
    train(objective, torch.optim.SGD([x], 0.05), lambda _: norm_under_a_bound(x), 500)
    assert x.square().sum().item() == pytest.approx(3, rel=0.1)


def test_validation_loss_that_starts_at_0():
    torch.manual_seed(0)
    x = torch.zeros(8, requires_grad=True)

    def terms(step):
        new, old = ((x - best + 0.1 * torch.randn(8)).square().mean() for best in (1, 0))
        measured = None if step % 25 else x.detach().square().mean().item()
        return {"new": new, "old": sp.Term(old, measured=measured)}

    train(
        sp.Objective({"new": 1.0, "old": sp.AtMost(0.1)}), torch.optim.Adam([x], 0.02), terms, 800
    )
    assert 0.05 < x.square().mean().item() < 0.125
