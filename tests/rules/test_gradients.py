"""Where and how gradients are measured: `at=`, half precision, hooks and compiled models."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import setpoint as sp
from tests.rules.cases import norm


def make_objective(**options):
    return sp.Objective({"main": 1.0, "term": sp.Share(0.25, **options)})


def settle(call, objective=None, steps=4):
    """The term's weight after some steps of `call()`, which gives (main, term, at)."""
    objective = make_objective() if objective is None else objective
    for _ in range(steps):
        main, term, at = call()
        objective({"main": main, "term": term}, at=at).backward()
        objective.step()
    return objective.weights["term"]


def wanted(main, term, at):
    return 0.25 * norm(main, at) / norm(term, at)


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 6))


@pytest.fixture
def x():
    return torch.randn(32, 6)


@pytest.mark.parametrize("where", ["latent", "both", "parameters"])
def test_one_loss_on_a_latent_and_one_on_its_decoding(model, x, where):
    def call():
        z = model[0](x)
        output = model[1:](z)
        at = {"latent": z, "both": (z, output), "parameters": list(model.parameters())}[where]
        return F.mse_loss(output, x), z.abs().mean(), at

    assert settle(call) == pytest.approx(wanted(*call()), rel=1e-5)


def test_frozen_repeated_sparse_and_complex_parameters():
    table, frozen = nn.Embedding(5, 2, sparse=True), nn.Parameter(torch.ones(2), False)
    wave = nn.Parameter(torch.tensor([3 + 4j]))

    def call():
        main = 3 * table(torch.tensor([1, 1])).sum() + frozen.sum()
        return main, wave.abs().square().sum(), [table.weight, frozen, wave, wave]

    assert settle(call) == pytest.approx(0.25 * 6 * math.sqrt(2) / 10)


def test_accumulation_at_many_parameters_measures_the_joined_batch():
    model, objective = nn.Linear(200, 50), make_objective()
    ratios = []
    for _ in range(60):
        x, y = torch.randn(2, 32, 200)
        penalty = model.weight.square().sum()
        for rows, targets in zip(x.chunk(8), y[:, :50].chunk(8), strict=True):
            terms = {"main": F.mse_loss(model(rows), targets), "term": penalty}
            objective(terms, at=model.parameters())
        joined = wanted(F.mse_loss(model(x), y[:, :50]), penalty, list(model.parameters()))
        ratios.append(objective.weights["term"] / joined)
        objective.step()
    # The micro-batches' own norms would give about sqrt(8).
    assert sum(ratios[20:]) / 40 == pytest.approx(1, rel=0.05)


def test_hooks_and_retained_gradients_see_only_the_real_backward(model, x):
    output, calls = model(x), []
    output.retain_grad()
    output.register_hook(lambda _: calls.append("output"))
    model[0].weight.register_hook(lambda _: calls.append("weight"))
    model[0].weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    terms = {"main": output.sum(), "term": 2 * output.sum()}
    loss = make_objective(initial_weight=1)(terms, at=[output, model[0].weight])
    assert (calls, output.grad) == ([], None)
    loss.backward()
    assert calls == ["output", "weight", "accumulated"]
    assert_close(output.grad, torch.full_like(x, 3.0))


@pytest.mark.parametrize("block", ["checkpoint", "reentrant", "compiled", "freed"])
def test_it_stops_in_front_of_what_must_not_run_twice_and_says_so_once(model, x, block):
    torch.compiler.reset()
    forward = {
        "checkpoint": lambda: checkpoint(model, x, use_reentrant=False),
        "reentrant": lambda: checkpoint(model, x.requires_grad_(), use_reentrant=True),
        "compiled": lambda: torch.compile(model, backend="aot_eager")(x),
        "freed": lambda: model(x),
    }[block]
    objective, output = make_objective(), forward()
    terms = {"main": F.mse_loss(output, x.detach()), "term": output.abs().mean()}
    expected = wanted(*terms.values(), output)
    if block == "freed":
        model[2].weight.untyped_storage().resize_(0)
    with pytest.warns(sp.SetpointWarning, match="short of `at`.*'term'") as caught:
        for _ in range(6):
            objective(terms, at=model)
            objective.step()
    assert len(caught) == 1 and "short of `at`" in objective.report()["term"].advice
    assert objective.weights["term"] == pytest.approx(expected, rel=1e-5)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_with_no_place_in_common_it_is_refused_at_once(model, x):
    output = model(x)
    terms = {
        "main": output.sum(),
        "term": checkpoint(torch.tanh, output, use_reentrant=False).sum(),
    }
    with pytest.raises(RuntimeError, match="outputs as `at`"):
        make_objective(start=5)(terms, at=output)


def test_a_call_without_the_term_needs_no_at():
    assert make_objective()({"main": torch.ones((), requires_grad=True), "term": None}) == 1


def test_a_share_is_not_logged_from_a_stale_at():
    objective, old = make_objective(), torch.ones(4, requires_grad=True)
    for x in [old] * 5 + [torch.full((6,), 30.0, requires_grad=True)] * 15:
        objective({"main": x.square().sum(), "term": x.abs().sum()}, at=old)
        objective.step()
    assert "term/share" not in objective.metrics()
    assert "reaches `at`" in objective.report()["term"].advice


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("where", ["output", "parameters"])
@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1, 0), (1e6, 0), (1e-6, 1e3), (1, -1)])
def test_autocast_with_a_grad_scaler(model, device, dtype, where, unit, offset):
    model, x = model.to(device), torch.randn(512, 6, device=device)

    def call():
        output = model(x)
        term = unit * (output.float() + 1).abs().mean() + offset
        at = output if where == "output" else list(model.parameters())
        return F.mse_loss(output.float(), x), term, at

    objective, scaler = make_objective(), torch.amp.GradScaler(device, init_scale=2.0**40)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(4):
        with torch.autocast(device, dtype):
            main, term, at = call()
            loss = objective({"main": main, "term": term}, at=at)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        objective.step()
    assert objective.weights["term"] == pytest.approx(wanted(*call()), rel=0.02)


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
def test_a_loss_that_is_itself_in_float16(reduce):
    x = torch.full((512, 512), 2.0**-4, dtype=torch.float16, requires_grad=True)
    weight = settle(lambda: (x.float().mean(), reduce(x.square()), x))
    assert weight == pytest.approx(2 if reduce is torch.mean else 2 / x.numel(), rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("culprit", ["main", "term"])
def test_an_infinite_gradient_under_a_finite_loss_is_left_out(dtype, culprit):
    objective, x = make_objective(), torch.tensor([0.0, 1.0], dtype=dtype, requires_grad=True)
    for step in range(10):
        terms = {"main": x.sum(), "term": 4 * x.sum()}
        objective(terms, at=x)
        if step % 3 == 0:
            objective({"main": 9 * x.sum(), "term": x.sum(), culprit: x.sqrt().sum()}, at=x)
        objective.step()
    assert objective.weights["term"] == pytest.approx(0.25 / 4)


@pytest.mark.parametrize(("culprit", "subject"), [(0, "the fixed terms"), (1, "the term")])
def test_a_term_that_does_not_reach_at_is_warned_of(model, x, culprit, subject):
    def call():
        output = model(x)
        terms = [output.square().mean(), output.abs().mean()]
        terms[culprit] = model[0].weight.square().sum()
        return *terms, output

    with pytest.warns(sp.SetpointWarning, match=f"No gradient of {subject} reaches `at`"):
        assert settle(call, make_objective(initial_weight=0.1), steps=8) == 0.1


@pytest.mark.parametrize(
    ("at", "message"),
    [
        (None, "got None"),
        ({"depth": torch.ones(1)}, "got dict of str"),
        (iter([]), "a generator works only once"),
        (torch.ones(1), "detached or frozen"),
    ],
)
def test_a_bad_at_fails_before_start_and_records_nothing(at, message):
    objective = make_objective(start=100)
    terms = dict.fromkeys(("main", "term"), torch.ones((), requires_grad=True))
    with pytest.raises((TypeError, ValueError), match=message):
        objective(terms, at=at)
    assert "main/value" not in objective.metrics()
    assert objective.eval()(terms).item() == 1


class TestCompiled:
    @pytest.fixture(autouse=True)
    def _fresh_compiler(self):
        torch.compiler.reset()

    @staticmethod
    def caller(model, x, where, forward=None):
        def call():
            output = (forward or model)(x)
            at = output if where == "output" else list(model.parameters())
            return F.mse_loss(output, x), output.abs().mean(), at

        return call

    def test_a_share_switches_on_at_step_5(self, model, x):
        call = self.caller(model, x, "output", torch.compile(model, backend="aot_eager"))
        weight = settle(call, make_objective(start=5), steps=10)
        assert weight == pytest.approx(wanted(*self.caller(model, x, "output")()), rel=1e-5)

    def test_a_compiled_part_beside_the_path_is_no_obstacle(self, model, x):
        body = torch.compile(model[:2], backend="aot_eager")

        def call():
            output = model[2](body(x))
            return F.mse_loss(output, x), output.abs().mean(), model[2].weight

        assert settle(call) > 0

    def test_terms_from_the_same_compiled_region_as_at_fail_at_once(self, model, x):
        call = torch.compile(self.caller(model, x, "output"), backend="aot_eager")
        with pytest.raises(RuntimeError, match="Compile only the model"):
            settle(call, make_objective(start=5), steps=1)

    def test_a_full_graph_around_the_objective_fails_with_the_remedy(self, model, x):
        objective = torch.compile(make_objective(), backend="aot_eager", fullgraph=True)
        with pytest.raises(RuntimeError, match="compile the model"):
            settle(self.caller(model, x, "output"), objective, steps=1)


def test_hooks_between_at_and_the_terms_see_only_the_real_backward(model, x):
    calls = []
    model[2].register_full_backward_hook(lambda *_: calls.append("module"))
    output = model(x)
    output.register_hook(lambda _: calls.append("output"))
    make_objective()({"main": output.sum(), "term": output.norm()}, at=model.parameters())
    assert not calls


def test_a_loss_from_inside_the_model_shares_the_original_of_a_copied_output(model, x):
    def call(at_copy=True):
        with torch.autocast("cpu", torch.bfloat16):
            output = model(x)
            main = F.mse_loss(output, x)
        copy = output.float().clone()
        return main, copy.abs().mean(), copy if at_copy else output

    assert settle(call) == pytest.approx(wanted(*call(at_copy=False)), rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_repeatable_function_with_an_unused_output(model, x, dtype):
    class Split(torch.autograd.Function):
        setpoint_repeatable = True

        @staticmethod
        def forward(ctx, scale, x):
            ctx.save_for_backward(x)
            return x.square() * scale, x.clone()

        @staticmethod
        def backward(ctx, first, second):
            return None, 6 * ctx.saved_tensors[0] * first + second

    def call(autocast=dtype is torch.float16):
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            output = Split.apply(3, model(x))[0]
        return F.mse_loss(output.float(), x), 1e-9 * output.float().mean(), [*model.parameters()]

    assert settle(call) == pytest.approx(wanted(*call(False)), rel=10 * torch.finfo(dtype).eps)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_between_at_and_the_terms(model, x):
    def call():
        output = model(x)
        nested = torch.nested.as_nested_tensor([output[:5], output[5:]])
        short, long = (3 * nested).unbind()
        return short.square().mean(), long.mean(), output

    assert settle(call) == pytest.approx(wanted(*call()), rel=1e-5)
