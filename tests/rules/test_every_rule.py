"""What `Share` and each published rule must all do."""

import io
import math
import random

import pytest
import torch
from torch.testing import assert_close

import setpoint as sp
from tests.rules.cases import CASES, GROUP_RULES, NAMES, Run, make_batch, make_objective

every_case = pytest.mark.parametrize(("rule", "where"), CASES)


def replacing(name, change):
    return lambda terms: terms | {name: change(terms[name])}


@every_case
def test_weights_move_without_being_in_the_optimizer(rule, where):
    run = Run(rule, where)
    weights = run.train(15)
    assert not list(run.objective.parameters())
    assert (weights[-1, 1:] != weights[7, 1:]).all()


@every_case
def test_resume_is_exact(rule, where):
    straight, first, second = (Run(rule, where) for _ in range(3))
    expected = straight.train(40)
    first.train(20)
    file = io.BytesIO()
    torch.save([first.model.state_dict(), first.objective.state_dict()], file)
    model, objective = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    second.model.load_state_dict(model)
    second.objective.load_state_dict(objective)
    second.steps = 20
    assert torch.equal(second.train(20), expected[20:])
    assert torch.equal(second.parameters(), straight.parameters())


@every_case
def test_four_micro_batches_equal_one_batch(rule, where):
    whole, split = Run(rule, where), Run(rule, where)
    assert_close(split.train(15, micro_batches=4), whole.train(15), rtol=1e-9, atol=0)
    assert_close(split.parameters(), whole.parameters())


@every_case
@pytest.mark.parametrize("phase", [0, 1], ids=["from_the_first_batch", "from_the_second"])
@pytest.mark.parametrize(
    "change",
    [lambda _: None, lambda x: 0 * x, torch.zeros_like],
    ids=["absent", "zero", "constant"],
)
def test_a_term_that_is_missing_from_alternate_batches_keeps_a_sane_weight(
    rule, where, change, phase
):
    usual = Run(rule, where).train(24)[-1]
    run, edit = Run(rule, where), replacing("c", change)
    weights = run.train(24, edit=lambda terms: edit(terms) if run.steps % 2 == phase else terms)
    assert weights.isfinite().all()
    assert (weights[-1] / usual).log().abs().max() < math.log(2)


@every_case
@pytest.mark.parametrize("change", [lambda _: None, lambda x: 0 * x], ids=["absent", "zero"])
def test_a_term_that_stops_neither_explodes_nor_starves_the_others(rule, where, change):
    run = Run(rule, where)
    before = run.train(12)[-1]
    after = run.train(60, edit=replacing("c", change))[-1]
    assert after[2] < 2 * before[2]
    assert (after > 0.2 * before).all()


@every_case
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("when", [0, 9])
def test_a_bad_batch_shows_in_the_loss_and_stays_out_of_the_state(rule, where, bad, when):
    def train(edit):
        run = Run(rule, where)
        run.train(when)
        loss = run.loss(*make_batch(when), edit)
        run.objective.step()
        return loss, run.train(12)

    loss, weights = train(lambda terms: {name: bad * x for name, x in terms.items()})
    _, expected = train(dict.fromkeys)
    assert not loss.isfinite()
    assert torch.equal(weights, expected)
    assert (weights[-1] > 0).all()


@every_case
def test_the_call_returns_an_ordinary_loss(rule, where):
    run = Run(rule, where)
    run.train(10)
    parameters = list(run.model.parameters())
    run.optimizer.zero_grad()
    seen = {}
    loss = run.loss(*make_batch(10), edit=lambda terms: seen.update(terms) or terms)
    assert all(parameter.grad is None for parameter in parameters)

    logged = run.objective.metrics()
    assert loss.item() == pytest.approx(
        sum(logged[f"{name}/weight"] * logged[f"{name}/value"] for name in NAMES)
    )
    by_hand = sum(run.objective.weights[name] * seen[name] for name in NAMES)
    expected = torch.autograd.grad(by_hand, parameters, retain_graph=True)
    (1024 * loss).backward()
    assert_close([parameter.grad / 1024 for parameter in parameters], list(expected))


@every_case
def test_start_and_evaluation_leave_the_weights_alone(rule, where):
    run, twin = Run(rule, where, start=5), Run(rule, where, start=5)
    assert (run.train(4)[:, 1:] == 0).all()
    twin.train(4)
    for _ in range(12):
        with torch.no_grad():
            run.loss(*make_batch(99))
        assert torch.equal(run.train(1), twin.train(1))
    assert all(weight > 0 for weight in run.objective.weights.values())


@pytest.mark.parametrize("rule", ["Share", *GROUP_RULES])
def test_weights_stay_finite_and_positive_whatever_the_terms(rule):
    draw, state = random.Random(0), (random.getstate(), torch.get_rng_state())
    sizes = [0.0, -1.0, 1.0, 3.0, 1e-30, 1e30, 5e-324, 1e-300, 1e300, -1e300, math.nan, math.inf]
    objective = make_objective(rule, **({"initial_weight": 1.0} if rule == "Share" else {}))
    x = torch.zeros((), dtype=torch.float64, requires_grad=True)
    for _ in range(500):
        terms = {name: draw.choice(sizes) + draw.choice(sizes[:9]) * x for name in NAMES}
        objective(
            {name: term if draw.random() < 0.9 else None for name, term in terms.items()}, at=x
        )
        objective.step()
        weights = torch.tensor(list(objective.weights.values()), dtype=torch.float32)
        assert weights.isfinite().all(), objective.weights
        # A share's weight has the units of the terms, which here can be too small for float32.
        assert min(objective.weights.values() if rule == "Share" else weights) > 0
    assert random.getstate() == state[0]
    assert torch.equal(torch.get_rng_state(), state[1])


@pytest.mark.parametrize("rule", ["GradNorm", "DWA"])
def test_a_group_mixes_with_a_goal_and_a_share(rule):
    objective = sp.Objective(
        {"held": sp.Hold(0.25), ("a", "b"): GROUP_RULES[rule](), "shared": sp.Share(0.25)}
    )
    x = torch.zeros(4, requires_grad=True)
    optimizer = torch.optim.SGD([x], lr=0.02)
    for step in range(600):
        a, b = (x[0] - 1) ** 2 + 1, 2 * (x[1] + 9 * (-1) ** step).abs()
        terms = {"a": a, "b": b, "held": x[0] ** 2, "shared": 100 * x[2]}
        optimizer.zero_grad()
        objective(terms, at=x).backward()
        optimizer.step()
        objective.step()
    metrics = objective.metrics()
    assert metrics["held/value"] == pytest.approx(0.25, rel=0.15)
    assert metrics["shared/share"] == pytest.approx(0.25, rel=0.15)


def test_a_rule_prints_the_options_that_were_changed():
    assert [repr(sp.FAMO()), repr(sp.SoftAdapt(period=5))] == ["FAMO()", "SoftAdapt(period=5)"]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sp.Share(0), "fraction must be positive"),
        (lambda: sp.Share(math.nan), "fraction"),
        (lambda: sp.Share(0.25, every=0), "every"),
        (lambda: sp.Share(0.25, initial_weight=-1), "initial_weight"),
        (lambda: sp.Share(0.25, initial_weight=2, max_weight=1), "initial_weight"),
        (lambda: sp.Objective({"a": 0.0, "b": sp.Share(0.25)}), "no fixed term"),
        (lambda: sp.Objective({("a", "b"): sp.Share(0.25)}), "to one term"),
        (lambda: sp.Objective({"a": sp.DWA()}), "tuple of two or more"),
        (lambda: sp.Objective({("a", "b"): sp.DWA}), r"Write DWA\(\)"),
        (lambda: sp.Uncertainty(lr=0), r"lr must be in \(0, 1\]"),
        (lambda: sp.GradNorm(alpha=-1), "alpha"),
        (lambda: sp.DWA(period=0), "period"),
        (lambda: sp.SoftAdapt(temperature=0), "temperature"),
        (lambda: sp.ReLoBRaLo(rho=1.5), "rho"),
        (lambda: sp.ReLoBRaLo(seed=None), "seed"),
        (lambda: sp.FAMO(smoothing=1), "smoothing"),
    ],
)
def test_bad_options_fail_when_built(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
