"""`torch.compile(fullgraph=True)` around the objective."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import setpoint as sp
from tests.stacks.problem import (
    Holder,
    assert_same,
    land,
    make_batches,
    make_model,
    make_objective,
    measure,
    reference,
    train,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager_decomp_partition"):
    """`function` as one graph, and a counter of its compilations."""
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True), counter


counts_exactly = pytest.mark.skipif(
    torch.__version__ < "2.7", reason="it calls the backend twice here for one compilation"
)


def compilations(counter):
    return sum(len(module.graph.nodes) > 1 for module in counter.graphs)  # empty graphs do nothing


def test_inductor_trains_like_eager_and_compiles_once():
    model = Holder()
    fast, counter = compiled(model, "inductor")
    assert_same(train(model, model.objective, make_batches(), fast), reference())
    assert compilations(counter) == 1


def test_with_no_options_a_wholly_compiled_step_lands_as_an_eager_one_does():
    counter = CompileCounterWithBackend("aot_eager")
    land(compile_step=torch.compile(backend=counter, fullgraph=True))
    assert compilations(counter) == 1


def test_activation_checkpointing_around_the_model_inside_the_graph():
    model, objective = make_model(), make_objective()
    fast, _ = compiled(lambda x: objective(checkpoint(measure, model, x, use_reentrant=False)))
    assert_same(train(model, objective, make_batches(), fast), reference())


@counts_exactly
def test_the_objective_compiled_directly_survives_loading():
    objective, counter = compiled(make_objective())
    model, batches = make_model(), make_batches()
    train(model, objective, batches[:5])
    objective.load_state_dict(objective.state_dict())
    assert_same(train(model, objective, batches[5:]), reference())
    assert compilations(counter) == 1


@pytest.mark.parametrize(("number", "graphs"), [(int, 2), (float, 2), (torch.tensor, 1)])
def test_changing_counts_and_measurements_do_not_keep_recompiling(number, graphs):
    objective = sp.Objective({"x": 2.0})
    fast, counter = compiled(objective)
    x = torch.ones((), requires_grad=True)
    for n in range(2, 14):
        fast({"x": sp.Term(x * n, measured=number(3 * n), count=number(n))}).backward()
    mean = sum(n * n for n in range(2, 14)) / sum(range(2, 14))
    assert objective.metrics()["x/loss"] == pytest.approx(mean)
    assert objective.metrics()["x/value"] == pytest.approx(3 * mean)
    assert x.grad == 2 * sum(range(2, 14))
    assert compilations(counter) <= graphs


def test_a_step_without_a_measurement_compiles():
    objective = sp.Objective({"x": 2.0})
    fast, counter = compiled(objective)
    for measured in (None, torch.tensor(3.0)) * 3:
        assert fast({"x": sp.Term(torch.tensor(5.0), measured=measured)}) == 10
    assert (objective.metrics()["x/value"], objective.metrics()["x/loss"]) == (3, 5)
    assert compilations(counter) == 2


@counts_exactly
def test_each_pattern_of_absent_terms_compiles_once():
    def run(wrap):
        model, objective = make_model(), make_objective()
        call, patterns = wrap(objective), iter(4 * [(), ("pull",), ("fit", "size", "pull")])

        def loss_of(rows):
            return call(measure(model, rows) | dict.fromkeys(next(patterns)))

        return train(model, objective, make_batches(), loss_of)

    counter = CompileCounterWithBackend("aot_eager")
    assert_same(run(torch.compile(backend=counter, fullgraph=True)), run(lambda x: x))
    assert compilations(counter) == 3


def test_a_late_start_costs_one_recompilation_and_hides_nan_until_then():
    objective = sp.Objective({"main": 1.0, "late": sp.Weight(2.0, start=3)})
    fast, counter = compiled(lambda x: objective({"main": x, "late": x.sqrt()}))
    gradients = []
    for value in [-1.0] * 3 + [4.0] * 3:
        x = torch.tensor(value, requires_grad=True)
        fast(x).backward()
        objective.step()
        gradients.append(x.grad.item())
    assert gradients == [1, 1, 1, 1.5, 1.5, 1.5]
    assert compilations(counter) == 2


def test_compiled_validation_records_nothing():
    objective = sp.Objective({"x": 2.0})
    fast, _ = compiled(objective)
    fast({"x": torch.tensor(1.0)})
    with torch.inference_mode():
        assert fast({"x": torch.tensor(7.0)}) == 14
    assert fast.eval()({"x": torch.tensor(9.0)}) == 18
    assert objective.metrics()["x/value"] == 1
