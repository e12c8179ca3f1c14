"""`Objective.gradients`, against autograd in float64."""

import copy
import itertools
import math

import matplotlib.pyplot as plt
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import setpoint as sp
from tests.measure import models

WEIGHTS = {"fit": 1.0, "size": 0.3, "spread": -2.0}


def terms_of(output):
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    return {"fit": (output - 1).square().mean(), "size": output.abs().sum(), "spread": output.var()}


def flat_gradient(loss, at):
    parts = torch.autograd.grad(loss, at, retain_graph=True, allow_unused=True)
    parts = [
        torch.zeros_like(x) if g is None else g.to_dense() for g, x in zip(parts, at, strict=True)
    ]
    return torch.cat([torch.view_as_real(g.resolve_conj() + 0j).flatten() for g in parts])


def assert_matches(view, weighted, at, tolerance=1e-9):
    gradients = {name: flat_gradient(loss, list(at)) for name, loss in weighted.items()}
    total = sum(x.norm().item() for x in gradients.values())
    for name, x in gradients.items():
        assert view[name].norm == pytest.approx(x.norm().item(), rel=tolerance, abs=0)
        assert view[name].share == pytest.approx(x.norm().item() / total, rel=tolerance)
    for (a, x), (b, y) in itertools.product(gradients.items(), repeat=2):
        cosine = (x @ y / x.norm() / y.norm()).item()
        assert view.cosine(a, b) == pytest.approx(cosine, abs=tolerance, nan_ok=True)


def weighted(terms, weights=WEIGHTS):
    return {name: weights[name] * loss for name, loss in terms.items()}


@pytest.mark.parametrize(
    "build",
    [
        models.convolution,
        models.attention,
        models.recurrent,
        models.sparse_embedding,
        models.in_place_on_views,
        models.double_backward,
        models.complex_numbers,
    ],
)
def test_by_default_it_compares_at_the_parameters(build):
    model, run = build()
    model.double()
    terms = terms_of(run())
    assert_matches(sp.Objective(WEIGHTS).gradients(terms), weighted(terms), [*model.parameters()])


def test_at_takes_modules_parameters_and_activations():
    model = models.mlp().double()
    hidden = model[:2](models.like(model, 5, 6))
    output = model[2](hidden)
    terms, first, last = terms_of(output), [*model[0].parameters()], [*model[2].parameters()]
    terms["size"] = hidden.abs().sum()
    for at, tensors in [
        (model, first + last),
        (model[2], last),
        ([model[0], model, model[2].bias], first + last),
        (model[0].parameters(), first),
        (hidden, [hidden]),
        ((hidden, output), [hidden, output]),
    ]:
        assert_matches(sp.Objective(WEIGHTS).gradients(terms, at=at), weighted(terms), tensors)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_plain_tensors_in_any_units(scale):
    x = torch.zeros(2, requires_grad=True)
    terms = {"a": scale * (3 * x[0] + 4 * x[1]), "b": scale * x[0]}
    view = sp.Objective({"a": 1.0, "b": -15.0}).gradients(terms)
    assert view["a"].norm / scale == pytest.approx(5)
    assert (view["b"].share, view.cosine("a", "b")) == pytest.approx((0.75, -0.6))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [True, False])
def test_half_precision_needs_no_loss_scale(dtype, autocast):
    model = models.mlp().to(torch.float32 if autocast else dtype)
    exact, x = copy.deepcopy(model).double(), models.like(model, 5, 6)
    tiny = dict.fromkeys(WEIGHTS, 1e-9)
    with torch.autocast("cpu", dtype, enabled=autocast):
        view = sp.Objective(WEIGHTS).gradients(weighted(terms_of(model(x)), tiny))
    expected = weighted(weighted(terms_of(exact(x.double())), tiny))
    assert_matches(view, expected, [*exact.parameters()], 0.03)


def test_terms_that_do_not_pull():
    x = torch.ones(3, requires_grad=True)
    rules = {"main": 2.0, "absent": 1.0, "detached": 1.0, "watched": 0, "broken": 0}
    rules |= {"floor": sp.AtLeast(9.0), "late": sp.Weight(1.0, start=5)}
    terms = dict.fromkeys(rules, x.sum()) | {"absent": None, "detached": x.sum().detach()}
    terms |= {"broken": (x - 1).sqrt().sum(), "main": sp.Term(x.sum(), measured=None)}
    view = sp.Objective(rules).gradients(terms)
    assert (view["main"].norm, view["main"].share) == pytest.approx((2 * 3**0.5, 1))
    assert all((row.norm, row.share) == (0, 0) and row.note for row in list(view.values())[1:])
    cosines = [view.cosine("main", name) for name in rules]
    assert cosines == pytest.approx([1, math.nan, math.nan, 1, math.nan, -1, 1], nan_ok=True)
    assert "nan" not in str(view)
    assert sp.Objective(rules).gradients(dict.fromkeys(rules))["main"].share == 0


def test_a_vector_goal_is_one_term_without_its_absent_elements():
    model, counts = models.mlp().double(), torch.tensor([[2.0, 0, 1], [5, 4, 0]])
    starts = torch.tensor([[0.5, 9, 0], [2, 0.25, 1]])
    objective = sp.Objective(
        {"floors": sp.AtLeast(torch.ones(2, 3), initial_weight=starts), "fit": 1}
    )
    output = model(models.like(model, 5, 6))
    sums, fit = output.square().sum(0).view(2, 3) * (counts > 0), output.mean()
    view = objective.gradients(
        {"floors": sp.Term(sums / counts.clamp(min=1), count=counts), "fit": fit}
    )
    floors = -(starts * sums / counts.clamp(min=1)).sum()
    assert list(view) == ["floors", "fit"]
    assert_matches(view, {"floors": floors, "fit": fit}, [*model.parameters()])


def test_it_names_the_term_whose_gradient_is_not_finite():
    x = torch.zeros(3, requires_grad=True)
    view = sp.Objective({"a": 1.0, "b": 1.0}).gradients({"a": x.sum(), "b": x.sqrt().sum()})
    assert (view["a"].norm, view["a"].note) == (pytest.approx(3**0.5), "")
    assert view["b"].note == "gradient not finite"


def train(rules, looks, wrap=lambda model: model):
    torch.manual_seed(0)
    model, objective = wrap(models.mlp().double()), sp.Objective(rules)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(8):
        output = model(torch.randn(5, 6).double())
        terms = terms_of(output)
        optimizer.zero_grad()
        if looks:
            view = objective.gradients(terms)
            assert all(p.grad is None for p in model.parameters())
            assert view["size"].norm > 0 or not objective.weights["size"]
        objective(terms, at=output).backward()
        optimizer.step()
        objective.step()
    return [*model.parameters(), *objective.state_dict().values()]


def assert_changes_no_run(rules, looks=True, **options):
    runs = train(rules, looks, **options), train(rules, False, **options)
    torch.testing.assert_close(*runs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "rules",
    [
        {"fit": 1.0, "size": sp.AtMost(1.0), "spread": sp.Share(0.2)},
        {("fit", "size", "spread"): sp.Uncertainty()},
    ],
)
def test_it_changes_no_run(rules):
    assert_changes_no_run(rules)


def compare_on_rank(rank):
    assert_changes_no_run(WEIGHTS, looks=rank == 0, wrap=DistributedDataParallel)
    model = DistributedDataParallel(models.mlp().double(), find_unused_parameters=True)
    twin, x = copy.deepcopy(model.module), models.like(model, 5, 6) + rank
    view = sp.Objective(WEIGHTS).gradients(terms_of(model(x)), at=model)
    assert_matches(view, weighted(terms_of(twin(x))), [*twin.parameters()])


def test_under_ddp_it_shows_the_batch_of_any_one_rank():
    from tests.stacks.ranks import on_two_ranks

    on_two_ranks(compare_on_rank)


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_stops_in_front_of_a_checkpoint_and_says_so(reentrant):
    model, objective = models.mlp().double(), sp.Objective(WEIGHTS)
    features = checkpoint(
        model[:2], models.like(model, 5, 6).requires_grad_(), use_reentrant=reentrant
    )
    terms, head = terms_of(model[2](features)), [*model[2].parameters()]
    for at, reached in (None, [features, *head]), (model, [features, *head]), (model[2], head):
        view = objective.gradients(terms, at=at)
        assert_matches(view, weighted(terms), reached)
        assert all(("short of `at`" in row.note) == (reached is not head) for row in view.values())


def test_it_refuses_terms_that_do_not_meet_in_front_of_a_checkpoint():
    model = models.mlp()
    output = checkpoint(model, torch.randn(5, 6), use_reentrant=False)
    for terms in (
        terms_of(output) | {"size": model[0].weight.norm()},
        checkpoint(terms_of, model(output), use_reentrant=False),
    ):
        with pytest.raises(RuntimeError, match="outputs as `at`"):
            sp.Objective(WEIGHTS).gradients(terms)


def test_bad_input_gets_its_remedy():
    model, objective = models.mlp(), sp.Objective(WEIGHTS)
    terms = terms_of(model(torch.randn(5, 6)))
    view = objective.gradients(terms)
    for ask in lambda: view["fti"], lambda: view.cosine("fit", "fti"):
        with pytest.raises(KeyError, match=r"'fti'. Use one of \['fit'"):
            ask()
    with pytest.raises(ValueError, match=r"unknown names \['fti'\]"):
        objective.gradients(terms | {"fti": terms["fit"]})
    for mode in torch.no_grad, torch.inference_mode:
        with mode(), pytest.raises(RuntimeError, match=r"outside torch\.no_grad"):
            objective.gradients(terms)
    with pytest.raises(ValueError, match="only detached"):
        objective.gradients({name: loss.detach() for name, loss in terms.items()})
    for at, error, message in [
        (iter([]), ValueError, "only once"),
        (torch.ones(1), ValueError, "detached or frozen"),
        (nn.Linear(2, 2), ValueError, "No term depends"),
        (model.named_parameters(), TypeError, "generator of tuple"),
    ]:
        with pytest.raises(error, match=message):
            objective.gradients(terms, at=at)
    objective(terms).backward()
    with pytest.raises(RuntimeError, match=r"before backward\(\)"):
        objective.gradients(terms)


def test_names_stay_text():
    x, names = torch.ones(2, requires_grad=True), ["$\\nope$", "<b>a\nb</b>"]
    view = sp.Objective(dict.fromkeys(names, 1.0)).gradients(dict(zip(names, x, strict=True)))
    assert len(str(view).splitlines()) == 3 and "50.0%" in str(view)
    assert "<b>" not in view._repr_html_()
    figure = view.plot()
    figure.canvas.draw()
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == [
        "$\\nope$",
        "<b>a\\nb</b>",
    ]
    plt.close(figure)
