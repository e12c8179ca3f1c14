"""Two gloo ranks against one process on the joined batch."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from accelerate.utils.fsdp_utils import fsdp2_load_full_state_dict
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile

import setpoint as sp
from tests.stacks.problem import (
    Holder,
    assert_same,
    counted,
    land,
    make_batches,
    make_model,
    make_objective,
    measure,
    reference,
    train,
)
from tests.stacks.ranks import assert_ranks_agree, on_two_ranks

ROWS = [3, 13]


def fsdp2(model, **options):
    mesh = init_device_mesh("cpu", (2,))
    for layer in [module for module in model.modules() if isinstance(module, nn.Linear)]:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


needs_fsdp2 = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 does not run on a CPU")
wrappers = pytest.mark.parametrize(
    "wrap", [DistributedDataParallel, pytest.param(fsdp2, marks=needs_fsdp2)]
)


def train_unevenly(rank, model, objective, batches, loss_of):
    factor = sp.losses.pooling_factors(ROWS[rank])
    return train(model, objective, batches, lambda rows: factor * loss_of(rows.split(ROWS)[rank]))


def inside(rank, wrap, expected):
    model = Holder()
    objective, model = model.objective, wrap(model)
    assert_same(train_unevenly(rank, model, objective, make_batches(), model), expected)
    assert_ranks_agree(objective.weights)


def outside(rank, wrap, expected):
    model, objective = wrap(make_model()), make_objective()

    def loss_of(rows):
        return objective(counted(measure(model, rows), len(rows)))

    assert_same(train_unevenly(rank, model, objective, make_batches(), loss_of), expected)
    assert_ranks_agree(objective.weights)


@wrappers
@pytest.mark.parametrize("placement", [inside, outside])
def test_uneven_ranks_equal_the_joined_batch(placement, wrap):
    on_two_ranks(placement, wrap, reference())


def land_together(rank):
    assert_ranks_agree(land(DistributedDataParallel, lambda rows: rows.chunk(2)[rank].chunk(2)))


def test_with_no_options_two_ranks_hold_the_same_weights_and_land_as_one_does():
    on_two_ranks(land_together)


def load_as_accelerate_does(rank, expected):
    model, batches = Holder(), make_batches()
    train(model, model.objective, batches[:7], model)
    fresh = fsdp2(Holder())
    accelerator = Accelerator(cpu=True)
    fsdp2_load_full_state_dict(accelerator, fresh, {} if rank else model.state_dict())
    assert_same(train(fresh, fresh.objective, batches[7:], fresh), expected)


@needs_fsdp2
def test_accelerates_fsdp2_loader_restores_an_objective_inside_the_model():
    on_two_ranks(load_as_accelerate_does, reference())


def save_within_a_step(rank, folder):
    objective = make_objective()
    objective(constant_terms(1.0 + rank))
    dcp.save({"objective": objective}, checkpoint_id=folder)
    dcp.load({"objective": (resumed := make_objective())}, checkpoint_id=folder)
    assert resumed.metrics()["fit/value"] in (1, 2)


def test_a_distributed_checkpoint_of_ranks_that_differ_within_a_step_opens(tmp_path):
    on_two_ranks(save_within_a_step, tmp_path)


def resume(rank, wrap, folder, expected):
    def build():
        model = Holder()
        return model.objective, wrap(model)

    objective, model = build()
    train_unevenly(rank, model, objective, make_batches()[:7], model)
    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))

    for route in ("sharded", "whole", "broadcast"):
        objective, model = build()
        if route == "sharded":
            dcp.load(state := get_model_state_dict(model), checkpoint_id=folder)
        else:
            state = {} if route == "broadcast" and rank else dict(whole)
        options = StateDictOptions(
            full_state_dict=route != "sharded", broadcast_from_rank0=route == "broadcast"
        )
        set_model_state_dict(model, state, options=options)
        assert_same(train_unevenly(rank, model, objective, make_batches()[7:], model), expected)


@wrappers
def test_a_distributed_checkpoint_resumes(wrap, tmp_path):
    on_two_ranks(resume, wrap, tmp_path, reference())


def train_with_penalty(rank, wrap, expected=None):
    model = wrap(make_model())
    objective = sp.Objective({"fit": 1.0, "penalty": sp.AtMost(1.0, initial_weight=0.1)})

    def loss_of(rows):
        fit = measure(model, rows if rank is None else rows.chunk(2)[rank])["fit"]
        penalty = model[0].weight.square().sum()  # a DTensor under FSDP2
        return objective({"fit": fit, "penalty": penalty})

    result = train(model, objective, make_batches(), loss_of)
    assert 0 < result["weights"]["penalty"] != 0.1
    if expected is not None:
        assert_same(result, expected)
    return result


@needs_fsdp2
def test_a_penalty_on_sharded_parameters_is_the_whole_models():
    on_two_ranks(train_with_penalty, fsdp2, train_with_penalty(None, lambda x: x))


def train_in_bfloat16(rank):
    model = Holder().float()
    objective = model.objective
    fsdp2(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    train_unevenly(rank, model, objective, make_batches().float(), model)
    weight = objective.weights["size"]
    assert weight > 0 and weight != torch.tensor(weight).bfloat16().item()
    assert_ranks_agree(objective.weights)


@needs_fsdp2
def test_fsdp2_mixed_precision_does_not_round_the_weights():
    on_two_ranks(train_in_bfloat16)


def feed(objective, values):
    for step, value in enumerate(values):
        if value is not None:
            objective(value if isinstance(value, dict) else constant_terms(value + 0.01 * step))
        objective.step()
    return objective.weights


def constant_terms(value):
    return dict.fromkeys(("fit", "size", "pull"), torch.tensor(value))


def with_gaps(rank, expected):
    gaps = [None, torch.nan, torch.inf, dict.fromkeys(expected), counted(constant_terms(9.0), 0)]
    values = [1.0 if step % 2 == rank else gaps[step // 2] for step in range(10)]
    assert feed(make_objective(), values) == expected


def test_a_rank_with_nothing_valid_follows_the_other():
    on_two_ranks(with_gaps, feed(make_objective(), [1.0] * 10))


def in_another_order(rank):
    values = {"a": 1.0, "b": 2.0, "c": 3.0}
    objective = sp.Objective(dict.fromkeys(["bca", "cba"][rank], 1.0))
    objective({name: torch.tensor(value) for name, value in values.items()})
    objective.step()
    assert {name: objective.metrics()[f"{name}/value"] for name in values} == values


def test_ranks_may_list_their_rules_in_any_order():
    on_two_ranks(in_another_order)


def in_subgroups(rank, expected):
    alone = [dist.new_group([member]) for member in range(2)][rank]
    objective = make_objective(process_group=alone)
    assert pickle.loads(pickle.dumps(objective)).process_group is None
    for each in (copy.deepcopy(objective), objective):
        assert feed(each, [1.0 + rank] * (8 + rank)) == expected[rank]


def test_a_subgroup_pools_only_its_own_ranks():
    expected = [feed(make_objective(), [1.0 + rank] * (8 + rank)) for rank in range(2)]
    on_two_ranks(in_subgroups, expected)


def with_two_backends(rank, expected):
    dist.Backend.register_backend("unused", dist.ProcessGroupGloo, devices=["cuda"])
    group = dist.new_group(backend="cpu:gloo,cuda:unused")
    assert feed(make_objective(process_group=group), [None if rank else 1.0] * 10) == expected


def test_a_group_with_a_backend_for_each_device_pools_on_the_cpu_while_all_ranks_are_there():
    on_two_ranks(with_two_backends, feed(make_objective(), [1.0] * 10))


def received(rank, objective, expected):
    assert feed(objective, [1.0 + 2 * rank] * 140) == pytest.approx(expected.weights, rel=1e-4)
    assert objective.report()["fit"].value == pytest.approx(expected.report()["fit"].value)


@pytest.mark.filterwarnings("ignore::setpoint.SetpointWarning")
def test_an_objective_sent_to_the_ranks_shares_no_memory():
    def build():
        return sp.Objective({"fit": 1.0, "size": 0.5, "pull": 0.0})

    feed(expected := build(), [2.0] * 140)
    on_two_ranks(received, build(), expected)


def count_collectives(rank):
    def collectives(action):
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            action()
        return [event.name for event in profiler.events() if event.name.startswith("c10d::")]

    objective = make_objective()
    for _ in range(3):
        assert collectives(lambda: objective(constant_terms(1.0))) == []
        assert collectives(objective.step) == ["c10d::allreduce_"]
    for read in (objective.metrics, objective.report, objective.state_dict):
        assert collectives(read) == []


def test_only_step_communicates_and_only_once():
    on_two_ranks(count_collectives)


def start_late(rank):
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.late = nn.Linear(4, 1), nn.Linear(4, 1)
            self.objective = sp.Objective({"main": 1.0, "late": sp.Weight(1.0, start=2)})

        def forward(self, x):
            return self.objective({"main": self.main(x).mean(), "late": self.late(x).mean()})

    model = TwoHeads()
    wrapped = DistributedDataParallel(model, find_unused_parameters=True)
    for step in range(4):
        model.zero_grad()
        wrapped(torch.full((2, 4), float(rank))).backward()
        model.objective.step()
        gradient = model.late.weight.grad
        assert gradient is None if step < 2 else gradient.tolist() == [[0.5] * 4]


def test_a_late_term_with_its_own_parameters_works_with_find_unused_parameters():
    on_two_ranks(start_late)
