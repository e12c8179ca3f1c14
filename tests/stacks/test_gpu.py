"""CUDA: no host synchronisation, mixed precision, compilation, and the CPU's weights."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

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

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def assert_same_as_cpu(result):
    on_cpu = result | {"parameters": [p.cpu() for p in result["parameters"]]}
    assert_same(on_cpu, reference(), 1e-7)


@contextmanager
def synchronising_is_an_error():
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def test_the_call_does_not_synchronise():
    objective = make_objective().to(DEVICE)
    x = torch.ones((), device=DEVICE, requires_grad=True)
    for step in range(5):
        with synchronising_is_an_error():
            objective({"fit": x, "size": 2 * x, "pull": 3 * x}).backward()
            fit, size = sp.Term(x, count=step + 1), sp.Term(2 * x, measured=2 * x, count=x)
            objective({"fit": fit, "size": size, "pull": None}).backward()
            objective({"fit": x, "size": sp.Term(2 * x, measured=None), "pull": None}).backward()
            error = sp.losses.l1_loss(x[None], x.detach()[None])
            size = sp.Term(x, measured=torch.tensor(2.0), count=torch.tensor(3))
            objective({"fit": error, "size": size, "pull": 2 * error}).backward()
        objective.step()
    assert objective.metrics()["size/value"] == 2


def test_the_step_does_not_wait_for_the_work_before_it():
    objective = make_objective().to(DEVICE)
    terms = dict.fromkeys(objective.weights, torch.ones((), device=DEVICE))
    for _ in range(5):  # fills the cache of pinned memory, whose growth may synchronise
        objective(terms)
        objective.step()
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    objective(terms)
    objective.step()
    assert not torch.cuda.current_stream().query()


def test_an_objective_that_was_never_moved_gives_the_cpus_weights():
    model, batches = make_model().to(DEVICE), make_batches().to(DEVICE)
    assert_same_as_cpu(train(model, make_objective(), batches))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_training_gives_the_cpus_weights(mode):
    torch.compiler.reset()
    model = Holder().to(DEVICE)
    fast = torch.compile(model, fullgraph=True, mode=mode)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same_as_cpu(train(model, model.objective, make_batches().to(DEVICE), fast))


def test_with_no_options_a_run_lands():
    land(lambda model: model.to(DEVICE), lambda rows: [rows.to(DEVICE)])


@pytest.mark.filterwarnings("ignore:Was asked to gather")
def test_data_parallel_measures_every_replica():
    model = Holder().to(DEVICE)
    wrapped = torch.nn.DataParallel(model, [0, torch.cuda.device_count() - 1])
    batches = make_batches().to(DEVICE)
    assert_same_as_cpu(train(model, model.objective, batches, lambda rows: wrapped(rows).mean()))


def test_a_term_on_the_cpu_may_stand_beside_one_on_the_gpu():
    objective = sp.Objective({"host": 2.0, "device": 3.0})
    terms = {"host": torch.tensor(1.0), "device": torch.ones((), device=DEVICE)}
    assert objective(terms).item() == 5
    assert objective.eval()(dict.fromkeys(terms, terms["host"])).item() == 5


def test_a_run_moves_between_devices_with_a_measurement_in_flight():
    batches, model = make_batches(), Holder()
    train(model, model.objective, batches[:4], model)
    model = copy.deepcopy(model.to(DEVICE))
    train(model, model.objective, batches[4:8].to(DEVICE), model)
    resumed = Holder()
    resumed.load_state_dict(model.state_dict())
    assert_same_as_cpu(train(resumed, resumed.objective, batches[8:], resumed))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_scaler(dtype):
    model, objective = make_model().to(DEVICE, torch.float32), make_objective()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**20)
    for rows in make_batches().to(DEVICE, torch.float32):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, dtype):
            terms = measure(model, rows)
            loss = objective(terms)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        objective.step()
        assert loss.dtype == torch.float32
        assert objective.metrics()["size/value"] == terms["size"].item()
    assert 0 < objective.weights["size"] < float("inf")


@pytest.mark.parametrize("backend", ["nccl", None, "gloo", "cpu:gloo,cuda:nccl"])
def test_a_group_pools_even_before_any_term_has_arrived(backend, tmp_path):
    dist.init_process_group(backend, f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        make_objective().step()
        result = train(make_model().to(DEVICE), make_objective(), make_batches().to(DEVICE))
    finally:
        dist.destroy_process_group()
    assert_same_as_cpu(result)
