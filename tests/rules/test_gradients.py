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


def test_activation_checkpointing(model, x):
    def call():
        output = checkpoint(model, x, use_reentrant=False)
        return F.mse_loss(output, x), output.abs().mean(), list(model.parameters())

    assert settle(call) == pytest.approx(wanted(*call()), rel=1e-5)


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
        (nn.Linear(1, 1), "got Linear"),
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

    @pytest.mark.parametrize(("where", "donate"), [("output", True), ("parameters", False)])
    def test_a_share_switches_on_at_step_5(self, model, x, where, donate):
        with torch._functorch.config.patch(donated_buffer=donate):
            call = self.caller(model, x, where, torch.compile(model, backend="aot_eager"))
            weight = settle(call, make_objective(start=5), steps=10)
        assert weight == pytest.approx(wanted(*self.caller(model, x, where)()), rel=1e-5)

    @pytest.mark.parametrize("history", [None, "backward", "retain_graph"])
    def test_passing_through_compiled_code_fails_at_once(self, model, x, history):
        compiled = torch.compile(model, backend="aot_eager")
        if history:
            compiled(x).sum().backward(retain_graph=history == "retain_graph")
        with pytest.raises(RuntimeError, match="Pass the compiled model's output"):
            settle(self.caller(model, x, "parameters", compiled), make_objective(start=5), steps=1)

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
def test_a_custom_function_with_an_unused_output_inside_a_checkpoint(model, x, dtype):
    class Split(torch.autograd.Function):
        @staticmethod
        def forward(ctx, scale, x):
            ctx.save_for_backward(x)
            return x.square() * scale, x.clone()

        @staticmethod
        def backward(ctx, first, second):
            return None, 6 * ctx.saved_tensors[0] * first + second

    def call(autocast=dtype is torch.float16):
        with torch.autocast("cpu", torch.float16, enabled=autocast):
            output = checkpoint(lambda x: Split.apply(3, model(x))[0], x, use_reentrant=False)
        return F.mse_loss(output.float(), x), 1e-9 * output.float().mean(), [*model.parameters()]

    assert settle(call) == pytest.approx(wanted(*call(False)), rel=10 * torch.finfo(dtype).eps)


def test_a_checkpoint_is_recomputed_once_for_each_pass(model, x):
    calls = []
    model.register_forward_pre_hook(lambda *_: calls.append("forward"))
    output = checkpoint(model, x, use_reentrant=False)
    make_objective()({"main": output.sum(), "term": output.norm()}, at=model.parameters())
    assert len(calls) == 3


def test_a_reentrant_checkpoint_is_refused_before_it_adds_to_a_gradient(model, x):
    hidden = model[0](x)
    output = checkpoint(model[1:], hidden, use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant"):
        make_objective()({"main": output.sum(), "term": output.norm()}, at=hidden)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_freed_parameters_are_refused_before_they_are_read(model, x):
    hidden = model[0](x)
    output = model[1:](hidden)
    model[2].weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="Pass the sharded model's output"):
        make_objective()({"main": output.sum(), "term": output.norm()}, at=hidden)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_between_at_and_the_terms(model, x, layout):
    def call():
        output = model(x)
        nested = torch.nested.as_nested_tensor([output[:5], output[5:]], layout=layout)
        short, long = (3 * nested).unbind()
        return short.square().mean(), long.mean(), output

    assert settle(call) == pytest.approx(wanted(*call()), rel=1e-5)
