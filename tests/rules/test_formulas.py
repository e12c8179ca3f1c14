"""The published rules against TorchJD and against values worked out from their formulas.

A weight answers to the step before the last, so each is compared one step after the peer's.
"""

import math
import random

import pytest
import torch
from torch.testing import assert_close
from torchjd import scalarization

import setpoint as sp
from tests.rules.cases import GROUP_RULES, NAMES


def falling_losses(steps=60):
    """Noisy curves that fall at different rates, (steps, 3)."""
    rates = torch.tensor([0.0, 0.02, 0.05], dtype=torch.float64)
    curves = torch.tensor([0.5, 2.0, 4.0]) * (-rates * torch.arange(steps)[:, None]).exp()
    return curves * (1 + 0.2 * torch.rand_like(curves))


def weights_after_each(rule, rows, slopes=None):
    """The weights that result from each row of losses, whose gradients have the norms `slopes`."""
    rows = torch.as_tensor(rows, dtype=torch.float64)
    names = NAMES[: rows.shape[1]]
    objective, weights = sp.Objective({names: rule}), []
    x = torch.zeros((), dtype=torch.float64, requires_grad=True)
    for row in [*rows, rows[-1]]:
        terms = row + x * torch.tensor(slopes or 1.0, dtype=torch.float64)
        objective(dict(zip(names, terms, strict=True)), at=x)
        objective.step()
        weights.append(list(objective.weights.values()))
    return torch.tensor(weights[1:], dtype=torch.float64)


def applied_by(peer, losses):
    losses = losses.clone().requires_grad_()
    return torch.autograd.grad(peer(losses), losses)[0]


def two_way(gap):
    """2 * softmax([gap, 0])."""
    return torch.tensor([2 / (1 + math.exp(-gap)), 2 / (1 + math.exp(gap))], dtype=torch.float64)


@pytest.mark.parametrize("unit", [1.0, 1e4])
def test_uncertainty_matches_torchjd_under_sgd(unit):
    losses, peer = falling_losses(), scalarization.UW(3).double()
    losses[:, 0] *= unit
    optimizer = torch.optim.SGD(peer.parameters(), lr=0.1)
    ours = weights_after_each(sp.Uncertainty(calibrate=False), losses)
    for row, weights in zip(losses, ours, strict=True):
        optimizer.zero_grad()
        peer(row).backward()
        if unit != 1:
            torch.nn.utils.clip_grad_value_(peer.parameters(), 5.0)
        optimizer.step()
        assert_close(weights, applied_by(peer, row), rtol=1e-9, atol=0)


def test_uncertainty_settles_at_half_the_inverse_loss_in_any_units():
    losses = torch.tensor([1e-6, 1.0, 1e6], dtype=torch.float64)
    weights = weights_after_each(sp.Uncertainty(), losses.expand(450, 3))[-1]
    assert_close(weights, 0.5 / losses, rtol=1e-3, atol=0)


def test_uncertainty_keeps_the_total_positive_and_reports_the_raw_terms():
    objective = sp.Objective({("a", "b"): sp.Uncertainty()})
    for _ in range(300):
        total = objective(dict.fromkeys("ab", torch.tensor(0.01)))
        objective.step()
    assert total.item() == pytest.approx(1.0, rel=1e-3)
    assert objective.metrics()["a/value"] == pytest.approx(0.01)
    assert objective.report()["a"].value == pytest.approx(0.01)


def test_dwa_matches_torchjd():
    losses, peer = falling_losses(), scalarization.DWA()
    ours = weights_after_each(sp.DWA(period=5), losses)
    for epoch, rows in enumerate(losses.split(5), start=1):
        for row in rows:
            peer(row)
        peer.step()
        expected = peer._compute_weights(rows[0])  # a call would join the next epoch's mean
        held = ours[5 * epoch - 1 : 5 * epoch + 4]
        assert_close(held, expected.expand_as(held))
    assert ours[-1, 0] > 1.02


def test_softadapt():
    weights = weights_after_each(sp.SoftAdapt(), [[4, 100], [2, 90], [3, 45]])
    assert_close(weights, torch.stack([two_way(0), two_way(0.5 - 0.9), two_way(1.5 - 0.5)]))


@pytest.mark.parametrize("rho", [0.0, 1.0])
def test_relobralo(rho):
    rule = sp.ReLoBRaLo(alpha=0.8, rho=rho, temperature=0.5)
    weights = weights_after_each(rule, [[4, 100], [2, 90], [3, 45]])
    second = 0.8 * two_way(0 if rho else (0.5 - 0.9) / 0.5) + 0.2 * two_way((0.5 - 0.9) / 0.5)
    third = 0.8 * (second if rho else two_way((0.75 - 0.45) / 0.5)) + 0.2 * two_way(1.0 / 0.5)
    assert_close(weights, torch.stack([two_way(0), second, third]))


def test_relobralo_looks_back_as_often_as_rho_says_at_steps_that_the_seed_picks():
    def lookbacks(seed):
        rows = [[1, 1]] + [[1, 0.1]] * 600
        weights = weights_after_each(sp.ReLoBRaLo(rho=0.8, seed=seed), rows)[2:, 0]
        return (weights - (0.95 * two_way(0.9)[0] + 0.05)).abs() < 1e-9

    first = lookbacks(0)
    random.seed(5)
    assert first.double().mean().item() == pytest.approx(0.2, abs=0.05)
    assert torch.equal(first, lookbacks(0))
    assert not torch.equal(first, lookbacks(1))


@pytest.mark.parametrize("smoothing", [0.0, 0.9])
def test_famo_matches_torchjd_given_the_smoothed_losses(smoothing):
    losses, peer = falling_losses(), scalarization.FAMO(3).double()
    level = losses[0]
    ours = weights_after_each(sp.FAMO(smoothing=smoothing), losses)
    assert_close(ours[0], applied_by(peer, level))
    for row, weights in zip(losses[1:], ours[1:], strict=True):
        level = smoothing * level + (1 - smoothing) * row
        peer.update(level)
        assert_close(weights, applied_by(peer, level), rtol=1e-5, atol=0)


def test_gradnorm_first_steps():
    rule = sp.GradNorm(alpha=2, lr=0.5, calibrate=False)
    weights = weights_after_each(rule, [[4, 100], [2, 100]], [1, 9])
    first = 0.5 * math.log(9)
    second = 0.5 * first + 0.5 * math.log(0.5**2 * 9)
    assert_close(weights, torch.stack([two_way(first), two_way(second)]))


def test_gradnorm_reaches_the_papers_aim_with_positive_weights():
    slopes, rows = [1, 1000, 0.01], [[1, 10, 100]] + [[0.5, 9, 20]] * 400
    weights = weights_after_each(sp.GradNorm(), rows, slopes)
    assert (weights > 0).all()
    assert_close(weights.sum(1), torch.full((401,), 3.0, dtype=torch.float64))
    norms = weights[-1] * torch.tensor(slopes)
    aims = torch.tensor([0.5, 0.9, 0.2], dtype=torch.float64) ** 1.5
    assert_close(norms / norms.mean(), aims / aims.mean(), rtol=1e-5, atol=0)


def test_gradnorm_balances_tasks_that_take_turns():
    objective = sp.Objective({("a", "b"): sp.GradNorm(alpha=0)})
    x = torch.ones((), requires_grad=True)
    for step in range(200):
        objective({"a": x, "b": None} if step % 2 else {"a": None, "b": 9 * x}, at=x)
        objective.step()
    assert objective.weights == pytest.approx({"a": 1.8, "b": 0.2}, rel=1e-3)


@pytest.mark.parametrize("rule", [sp.Uncertainty(), sp.GradNorm(), sp.FAMO()], ids=str)
def test_a_term_in_large_units_never_reaches_the_optimizer_unscaled(rule):
    objective = sp.Objective({("a", "b"): rule})
    x, gradients = torch.ones((), requires_grad=True), []
    for _ in range(6):
        gradients += torch.autograd.grad(objective({"a": x, "b": 1e6 * x}, at=x), x)
        objective.step()
    assert max(gradients[:2]) < 0.02
    assert all(0.99 < gradient < 4.01 for gradient in gradients[2:])


@pytest.mark.parametrize("rule", GROUP_RULES)
def test_a_negative_term_is_still_trained(rule):
    weights = weights_after_each(GROUP_RULES[rule](), [[1, -1], [1, -2], [1, -3]] * 10)[-1]
    assert weights[1].item() == pytest.approx(weights[0].item())
    assert weights[1] >= 0.5


@pytest.mark.parametrize("rule", [sp.Uncertainty, sp.GradNorm, sp.FAMO])
def test_terms_at_scales_1_and_10000_are_evened_out(rule):
    weights = weights_after_each(rule(), [[1, 1e4]] * 200, [1, 1e4])[-1]
    assert (weights[0] / weights[1]).item() == pytest.approx(1e4, rel=0.01)


def test_uncertainty_calibrates_a_large_term_at_once_and_a_small_one_by_e_a_step():
    weights = weights_after_each(sp.Uncertainty(), [[1e4, 1e-4]] * 12)
    assert weights[:, 0].tolist() == pytest.approx([0.5e-4] * 12)
    assert weights[:, 1].tolist() == pytest.approx([min(math.e**n, 1e4) / 2 for n in range(1, 13)])


def descend(rule, terms, start, steps, optimizer=torch.optim.SGD, lr=0.1):
    """Where `x` is after each step on `terms(x)`."""
    x, path = torch.tensor(start, requires_grad=True), []
    objective, optimizer = sp.Objective({("a", "b"): rule}), optimizer([x], lr)
    for _ in range(steps):
        optimizer.zero_grad()
        objective(dict(zip("ab", terms(x), strict=True))).backward()
        optimizer.step()
        objective.step()
        path.append(x.detach().clone())
    return torch.stack(path)


@pytest.mark.parametrize("offset", [0.0, 1e-5, 1e-2])
def test_uncertainty_survives_a_term_that_starts_at_its_minimum(offset):
    def terms(x):
        return (x - 1 + 0.3 * torch.randn(())) ** 2 + 0.1, (x - offset) ** 2

    assert descend(sp.Uncertainty(), terms, 0.0, 40, lr=0.05).abs().max() < 10


@pytest.mark.filterwarnings("ignore:No gradient of the term")
def test_gradnorm_trains_at_equal_weights_while_it_has_no_gradient_to_go_by():
    objective = sp.Objective({("a", "b"): sp.GradNorm()})
    x, elsewhere = (torch.ones((), requires_grad=True) for _ in range(2))
    for _ in range(2):
        objective({"a": x, "b": 9 * x}, at=elsewhere)
        objective.step()
    assert objective.weights == {"a": 1, "b": 1}
    for _ in range(2):
        objective({"a": x, "b": 9 * x}, at=x)
        objective.step()
    assert objective.weights == pytest.approx({"a": 1.8, "b": 0.2})


@pytest.mark.parametrize("optimizer", [(torch.optim.SGD, 0.1), (torch.optim.Adam, 0.02)])
@pytest.mark.parametrize(
    "vanishing",
    [torch.square, lambda x: x.relu() ** 2, lambda x: torch.nn.functional.softplus(20 * x) / 20],
    ids=["square", "hinge", "tail"],
)
def test_famo_goes_on_training_a_task_after_another_has_reached_0(vanishing, optimizer):
    def terms(x):
        return vanishing(x[0]), 0.1 * (x[1] - 3) ** 2 + 1

    end = descend(sp.FAMO(), terms, [1.0, 0.0], 600, *optimizer)[-1]
    assert vanishing(end[0]) < 1e-3
    assert end[1].item() == pytest.approx(3, rel=0.05)
