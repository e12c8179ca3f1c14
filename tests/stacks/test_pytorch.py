"""One process: accumulation, precision, recomputation, optimizers and grad modes."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import setpoint as sp
from tests.stacks.problem import (
    LR,
    Holder,
    assert_same,
    counted,
    land,
    make_batches,
    make_model,
    make_objective,
    measure,
    outcome,
    reference,
    train,
)


def test_four_uneven_micro_batches_equal_one_batch():
    model, objective = make_model(), make_objective()
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    for rows in make_batches():
        optimizer.zero_grad()
        for part in rows.split([1, 7, 3, 5]):
            loss = objective(counted(measure(model, part), len(part)))
            (loss * len(part) / len(rows)).backward()
        optimizer.step()
        objective.step()
    assert_same(outcome(model, objective), reference())


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_with_no_options_micro_batches_land_as_one_batch_does(micro_batches):
    land(share=lambda rows: rows.chunk(micro_batches))


def test_every_replica_of_data_parallel_is_measured():
    model = Holder()

    def replica_loss(rows):
        replica = model._replicate_for_data_parallel()
        replica.objective = model.objective._replicate_for_data_parallel()
        return replica(rows) * len(rows) / 16

    with ThreadPoolExecutor(4) as threads:

        def loss_of(rows):
            return sum(threads.map(replica_loss, rows.split([1, 7, 3, 5])))

        assert_same(train(model, model.objective, make_batches(), loss_of), reference())


def test_pooling_factors_give_each_term_its_own_mask(request):
    torch.set_default_dtype(torch.float64)  # of the factors
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))

    def run(parts):
        model, objective = make_model(), make_objective()
        optimizer = torch.optim.SGD(model.parameters(), lr=LR)
        for rows in make_batches():
            optimizer.zero_grad()
            chunks = rows.chunk(parts)
            masks = [chunk[:, 4:] > 1.5 for chunk in chunks]
            factors = parts * sp.losses.pooling_factors(masks)
            for chunk, mask, factor in zip(chunks, masks, factors, strict=True):
                fit = sp.losses.mse_loss(model(chunk[:, :4]), chunk[:, 4:], mask=mask)
                (objective(measure(model, chunk) | {"fit": factor * fit}) / parts).backward()
            optimizer.step()
            objective.step()
        return outcome(model, objective)

    assert_same(run(4), run(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_does_not_round_the_sum(dtype):
    objective = sp.Objective({"large": 1000.0, "small": 1.0001})
    terms = {"large": torch.tensor(100.0, dtype=dtype), "small": torch.tensor(0.5)}
    with torch.autocast("cpu", dtype):
        loss = objective(terms)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(100_000.5, rel=1e-7)
    assert objective.metrics()["large/value"] == 100


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_leaves_measurements_unscaled_through_skipped_steps(fused):
    model, objective = make_model().float(), make_objective()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for rows in make_batches().float():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            terms = measure(model, rows)
            loss = objective(terms)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        objective.step()
        assert objective.metrics()["size/value"] == terms["size"].item()
    assert scaler.get_scale() < 2.0**20
    assert 0 < objective.weights["size"] < float("inf")
    assert all(p.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.half(),
        lambda model: model.bfloat16(),
        lambda model: model.to(torch.bfloat16),
        lambda model: model.type(torch.float16),
    ],
)
def test_casting_the_model_leaves_the_objective_exact(cast):
    model = Holder()
    train(model, model.objective, make_batches(), model)
    twin = copy.deepcopy(model.objective)
    cast(model)
    for objective in (model.objective, twin):
        for _ in range(5):
            loss = objective({name: torch.tensor(0.3) for name in twin.weights})
            objective.step()
        assert loss.dtype == torch.float32
    assert_same(model.objective.state_dict(), twin.state_dict(), 0)


def test_a_device_without_float64_adds_up_in_float32(monkeypatch):
    model, batches, expected = Holder(), make_batches(), reference()
    train(model, model.objective, batches[:4], model)
    with monkeypatch.context() as patch:
        patch.setattr("setpoint.objective.measure._accumulator._has_float64", lambda device: False)
        narrow = copy.deepcopy(model)
    train(narrow, narrow.objective, batches[4:8], narrow)
    assert (loss := narrow.objective.metrics()["fit/loss"]) == torch.tensor(loss).item()
    model.load_state_dict(narrow.state_dict())
    assert_same(train(model, model.objective, batches[8:], model), expected, 1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_around_the_objective(reentrant):
    model = Holder()

    def loss_of(rows):
        return checkpoint(model, rows.clone().requires_grad_(), use_reentrant=reentrant)

    assert_same(train(model, model.objective, make_batches(), loss_of), reference())


def test_lbfgs_sees_one_function_within_a_step():
    model, objective, rows = make_model(), make_objective(), make_batches()[0]
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
    calls = []

    def closure():
        optimizer.zero_grad()
        terms = measure(model, rows)
        loss = objective(terms)
        loss.backward()
        calls.append(loss.item() - sum(weights[name] * x.item() for name, x in terms.items()))
        return loss

    for _ in range(6):
        weights = objective.weights
        optimizer.step(closure)
        objective.step()
    assert len(calls) > 12
    assert max(map(abs, calls)) < 1e-9
    assert objective.weights["size"] > 0


def test_two_optimizers_share_one_step():
    model, objective = make_model(), make_objective()
    optimizers = [torch.optim.SGD(layer.parameters(), lr=LR) for layer in (model[0], model[2])]
    for rows in make_batches():
        model.zero_grad()
        terms, absent = measure(model, rows), dict.fromkeys(objective.weights)
        first = objective(absent | {"fit": terms["fit"]})
        second = objective(terms | {"fit": None})
        (first + second).backward()
        for optimizer in optimizers:
            optimizer.step()
        objective.step()
    assert_same(outcome(model, objective), reference())


def test_a_step_before_backward_leaves_the_gradient_alone():
    objective = sp.Objective({"x": sp.Weight(sp.LinearTrajectoryTarget(1, 9, 2))})
    x = torch.ones((), dtype=torch.float64, requires_grad=True)
    loss = objective({"x": x})
    objective.step()
    loss.backward()
    assert (x.grad.item(), objective.weights["x"]) == (1, 5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_validation_changes_nothing(mode):
    model, objective = make_model(), make_objective()

    def loss_of(rows):
        with mode():
            objective(measure(model, 10 * rows))
        objective.eval()(measure(model, 10 * rows))
        return objective.train()(measure(model, rows))

    assert_same(train(model, objective, make_batches(), loss_of), reference(), 0)


def test_state_made_in_inference_mode_trains():
    model, batches = make_model(), make_batches()
    with torch.inference_mode():
        objective = copy.deepcopy(make_objective())
        objective.load_state_dict(objective.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    for rows in batches:
        optimizer.zero_grad()
        objective(measure(model, rows)).backward()
        optimizer.step()
        with torch.inference_mode():
            objective.step()
            objective.report()
    assert_same(outcome(model, objective), reference(), 0)


def test_a_model_built_on_the_meta_device_trains():
    with torch.device("meta"):
        model = Holder()
        assert model(torch.empty(3, 5, dtype=torch.float64)).is_meta
    model.to_empty(device="cpu").net.load_state_dict(make_model().state_dict())
    assert_same(train(model, model.objective, make_batches(), model), reference())


def test_torch_func_works_in_eval_mode():
    objective = sp.Objective({"square": 3.0, "plain": 0.5}).eval()
    gradient = torch.func.grad(lambda x: objective({"square": x**2, "plain": x}))
    assert torch.func.vmap(gradient)(torch.tensor([1.0, 2.0])).tolist() == [6.5, 12.5]
