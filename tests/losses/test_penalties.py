import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import gradcheck, gradgradcheck
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.testing import assert_close

from setpoint import losses
from tests.stacks.ranks import on_two_ranks

PENALTIES = {
    "squared": (losses.l2_penalty, lambda x: x.square().sum()),
    "norm": (partial(losses.l2_penalty, squared=False), torch.linalg.vector_norm),
    "absolute": (losses.l1_penalty, lambda x: x.abs().sum()),
}
each_penalty = pytest.mark.parametrize(("penalty", "formula"), PENALTIES.values(), ids=PENALTIES)


def network(width=4):
    model = nn.Sequential(nn.Linear(3, width), nn.Linear(width, width), nn.Linear(width, 1))
    model[0].weight.requires_grad_(False)
    nn.init.zeros_(model[1].bias)
    return model


@each_penalty
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_value_and_gradient_over_the_trainable_parameters(penalty, formula, dtype):
    model = network(600).to(dtype)
    trainable = list(model.parameters())[1:]
    expected = 3 * sum(formula(x.double()) for x in trainable)
    slopes = torch.autograd.grad(expected, trainable)
    for source in (model, model.parameters(), dict(model.named_parameters())):
        value = penalty(source, weight=3)
        assert value.dtype == torch.promote_types(dtype, torch.float32)
        assert_close(value.double(), expected, rtol=1e-5, atol=0)
        assert_close(torch.autograd.grad(value, trainable), slopes)


@each_penalty
def test_derivatives_and_transforms(penalty, formula):
    tensors = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((2, 3), ())]
    assert gradcheck(lambda *x: penalty(x), tensors, check_batched_grad=True)
    assert gradgradcheck(lambda *x: penalty(x), tensors)
    assert_close(torch.func.grad(penalty)(tensors[0]), torch.func.grad(formula)(tensors[0]))


@each_penalty
def test_compiled_and_on_meta(penalty, formula):
    model = network()
    compiled = torch.compile(lambda: penalty(model), fullgraph=True, backend="aot_eager")
    weight = model[1].weight
    assert_close(
        torch.autograd.grad(compiled(), weight), torch.autograd.grad(formula(weight), weight)
    )
    assert penalty(model.to("meta")).is_meta


@each_penalty
def test_autocast_changes_nothing_and_parameters_are_untouched(penalty, formula):
    for tensors in ([torch.rand(100, 100)], [torch.rand(3)], [torch.rand(3), torch.rand(0)] * 2):
        expected = sum(formula(x.requires_grad_()) for x in tensors)
        with torch.autocast("cpu", torch.bfloat16):
            value = penalty(tensors)
            value.backward()
        assert_close(value, expected)
        assert not any(x._version for x in tensors)


@each_penalty
def test_a_tensor_that_is_not_a_parameter_is_never_taken_for_frozen(penalty, formula):
    rows = torch.randn(2, 3, requires_grad=True)
    assert_close(torch.vmap(penalty)(rows), torch.vmap(formula)(rows))
    point = (rows[0].detach(),), (rows[1].detach(),)
    assert_close(torch.func.jvp(penalty, *point), torch.func.jvp(formula, *point))
    with torch.no_grad():
        assert_close(penalty(2 * rows), formula(2 * rows))
    mixed = penalty([rows, torch.ones(1)])
    assert_close(mixed, formula(rows) + 1)
    assert_close(
        torch.autograd.grad(mixed, rows, create_graph=True),
        torch.autograd.grad(formula(rows), rows),
    )


def penalise_shards(rank):
    mesh = init_device_mesh("cpu", (2,))
    for penalty, _ in PENALTIES.values():
        for dtype in (torch.float32, torch.bfloat16):
            torch.manual_seed(0)
            whole, inputs = network(5).to(dtype), torch.rand(2, 3, dtype=dtype)
            sharded = copy.deepcopy(whole)
            # The last layer has one row. The middle one belongs to the root, and is whole after
            # a forward.
            for module in (sharded[0], sharded[2], sharded):
                fully_shard(module, mesh=mesh)
            values = [model(inputs).sum() + penalty(model) for model in (sharded, whole)]
            assert_close(*values)
            for value in values:
                value.backward()
            for shard, expected in list(zip(sharded.parameters(), whole.parameters(), strict=True))[
                1:
            ]:
                assert shard.grad.placements == shard.placements
                assert_close(shard.grad.full_tensor(), expected.grad)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 cannot run FSDP2 on a CPU")
def test_fsdp2_gives_the_whole_models_value_and_gradient():
    on_two_ranks(penalise_shards)


def penalise_flat_shards(rank):
    for original in (False, True):
        model = FullyShardedDataParallel(
            nn.Linear(3, 4), device_id=torch.device("cpu"), use_orig_params=original
        )
        for source in (model, model.module, model.parameters()):
            with pytest.raises(ValueError, match=r"FSDP1.*weight_decay"):
                losses.l2_penalty(source)


def test_fsdp1_is_refused_with_a_remedy():
    on_two_ranks(penalise_flat_shards)


@each_penalty
@pytest.mark.parametrize("extra", [[], [torch.ones(1)]], ids=["fused", "plain"])
def test_no_copy_of_a_bfloat16_model_is_kept_for_backward(penalty, formula, extra):
    model = nn.Sequential(nn.Linear(300, 300).bfloat16(), nn.LayerNorm(300))
    parameters, kept = list(model.parameters()), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        value = penalty([*parameters, *extra])
    own = {x.data_ptr() for x in parameters}
    assert sum(x.nbytes for x in kept if x.data_ptr() not in own) < model[0].weight.nbytes / 10
    expected = sum(formula(x.double()) for x in [*parameters, *extra])
    assert_close(value.double(), expected, rtol=1e-5, atol=0)
    for actual, slope in zip(
        *[torch.autograd.grad(total, parameters) for total in (value, expected)], strict=True
    ):
        assert_close(actual, slope, rtol=2**-7, atol=0)


@each_penalty
def test_second_and_batched_derivatives_in_bfloat16(penalty, formula):
    x, results = torch.randn(5).bfloat16().requires_grad_(), []
    for function in (penalty, lambda x: formula(x.float())):
        (slope,) = torch.autograd.grad(function(x).square(), x, create_graph=True)
        batched = torch.autograd.grad(function(x), x, torch.ones(2), is_grads_batched=True)
        results.append([*torch.autograd.grad(slope[0], x), *batched])
    assert_close(*results)


def test_mixed_and_complex_dtypes():
    tensors = [torch.tensor([2.0], dtype=torch.float64), torch.tensor([3 + 4j]), torch.ones(1)]
    assert losses.l2_penalty([x.requires_grad_() for x in tensors]) == 4 + 25 + 1


def test_a_frozen_model_costs_nothing():
    assert losses.l2_penalty(network().requires_grad_(False)) == 0


def test_bad_sources_are_named():
    parameters = network().parameters()
    losses.l2_penalty(parameters)
    with pytest.raises(ValueError, match="only once"):
        losses.l2_penalty(parameters)
    with pytest.raises(TypeError, match="model_or_parameters must be a tensor, got tuple"):
        losses.l1_penalty(network().named_parameters())
    with pytest.raises(ValueError, match="model_or_parameters is missing"):
        losses.L2Penalty()()


@pytest.mark.parametrize("module", [losses.L1Penalty, losses.L2Penalty])
def test_a_module_does_not_adopt_the_model(module):
    model = network()
    expected = 2 * module.function(model)
    assert_close(module(weight=2)(model), expected)
    for source in (model, model.parameters(), model[1].weight):
        penalty = module(source, weight=2)
        assert not penalty.state_dict()
        assert not list(penalty.children())
        for twin in (penalty, copy.deepcopy(penalty), pickle.loads(pickle.dumps(penalty))):
            assert_close(
                twin(), 2 * module.function(source) if torch.is_tensor(source) else expected
            )


def test_a_copied_model_is_penalised_by_its_own_copy():
    model = network()
    model.penalty = losses.L2Penalty(model)
    twin = copy.deepcopy(model)
    twin.penalty().backward()
    assert twin[1].weight.grad is not None
    assert model[1].weight.grad is None
