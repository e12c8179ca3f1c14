"""Goals and shares under the wrappers that copy a model's outputs or free its parameters."""

import importlib.util
import os
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import setpoint as sp
from tests.measure.models import (
    Scorer,
    at_output,
    at_parameters,
    engine_norm,
    first_norms,
    gpt2,
    replay,
    sgd,
    step_and_read,
    train_scorer,
)
from tests.stacks.ranks import assert_ranks_agree, on_two_ranks


def fsdp2(model, device="cpu", **options):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for layer in model.net[0], model.net[1], model.net[3]:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


# Each wrapper, and how far a goal's measurement gets under it.
DDP = [
    (DistributedDataParallel, at_parameters),
    (partial(DistributedDataParallel, static_graph=True), at_parameters),
    (partial(DistributedDataParallel, find_unused_parameters=True), at_parameters),
]
FSDP2 = [(fsdp2, at_output), (partial(fsdp2, reshard_after_forward=False), at_parameters)]


def make_batches(rank=0):
    return torch.randn(8, 16, 6, generator=torch.Generator().manual_seed(rank))


def check_wrapper(prepare, rule, batches, expected, present=True):
    """`prepare()` gives a wrapped `Scorer` and its update. Training is a plain sum's, exactly."""
    model, update = prepare()
    weights, readings = train_scorer(model, batches, rule, update, present)
    assert [readings[0].term_norm[1], readings[0].main_norm[1]] == pytest.approx(expected, rel=1e-5)
    plain, update = prepare()
    replay(plain, batches, weights, update, present)
    with torch.no_grad():
        assert_close(model(batches[0]), plain(batches[0]), rtol=0, atol=0)
    return weights


def with_sgd(wrap):
    model = wrap(Scorer())
    return model, sgd(model)


def goal():
    return sp.AtMost(0.01, initial_weight=0.5)


def on_each_rank(rank, wrappers):
    def pooled(at, ranks=(0, 1)):
        return np.sqrt(np.square([first_norms(make_batches(r)[0], at) for r in ranks]).mean(0))

    for wrap, at in wrappers:
        check = partial(check_wrapper, partial(with_sgd, wrap), batches=make_batches(rank))
        assert_ranks_agree(check(goal(), expected=pooled(at)))
        assert_ranks_agree(check(goal(), expected=pooled(at, [0]), present=rank == 0))
        assert_ranks_agree(check(sp.Share(0.25), expected=pooled(at_output)))


def test_ddp_on_two_ranks():
    on_two_ranks(on_each_rank, DDP)


@pytest.mark.skipif(not hasattr(torch.cpu.Stream, "record_event"), reason="FSDP2 needs a GPU here")
def test_fsdp2_on_two_ranks():
    on_two_ranks(on_each_rank, FSDP2)


def under_zero(_, folder):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", DS_ACCELERATOR="cpu")
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # one rank needs no operator, and none is compiled
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=1, rank=0)

    def prepare(stage):
        model = Scorer()
        zero = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000}
        config = {"train_micro_batch_size_per_gpu": 16, "zero_optimization": zero}
        optimizer = torch.optim.AdamW(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        return engine, lambda loss: (engine.backward(loss), engine.step())

    batches = make_batches()
    for stage, at in (2, at_parameters), (3, at_output):
        for rule, where in (goal(), at), (sp.Share(0.25), at_output):
            check_wrapper(partial(prepare, stage), rule, batches, first_norms(batches[0], where))


def test_deepspeed_on_one_rank(tmp_path):
    if importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs DeepSpeed")
    mp.start_processes(under_zero, (tmp_path,), start_method="forkserver")


def test_a_share_at_logits_that_accelerate_has_cast_to_float32():
    utils = pytest.importorskip("accelerate.utils")
    model, _ = gpt2()
    tokens = torch.randint(20, (2, 8))
    with torch.autocast("cpu", torch.bfloat16):
        outputs = model(tokens, labels=tokens)
    original = outputs.logits
    outputs = utils.convert_to_fp32(outputs)
    terms = {"text": outputs.loss, "size": outputs.logits.square().mean()}
    objective = sp.Objective({"text": 1.0, "size": sp.Share(0.25)})
    objective(terms, at=outputs.logits)
    reading = step_and_read(objective)
    assert outputs.logits is not original
    assert reading.main_norm[1] == pytest.approx(engine_norm(terms["text"], original), rel=1e-5)
    assert reading.term_norm[1] == pytest.approx(engine_norm(terms["size"], original), rel=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("version", [1, 2])
def test_fsdp_on_one_gpu(tmp_path, version):
    def wrap(model):
        if version == 2:
            return fsdp2(model.cuda(), "cuda", reshard_after_forward=True)
        return FullyShardedDataParallel(model.cuda())

    batches = make_batches().cuda()
    dist.init_process_group("nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        for rule in goal(), sp.Share(0.25):
            # With one rank, FSDP1 keeps the parameters whole.
            at = at_output if version == 2 or rule.needs_gradients else at_parameters
            check_wrapper(partial(with_sgd, wrap), rule, batches, first_norms(batches[0], at))
    finally:
        dist.destroy_process_group()
