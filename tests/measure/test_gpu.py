"""Measuring gradients on CUDA: its own kernels, and no waiting for the device."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import setpoint as sp
from tests.measure import models
from tests.measure.models import MODELS, engine_norm, goal_gradients, mlp, step_and_read, two_losses
from tests.stacks.test_gpu import synchronising_is_an_error

pytestmark = pytest.mark.gpu


def assert_finds_the_engines_norms(output, parameters, rel):
    main, goal = two_losses(output.float())
    found = goal_gradients([(main, 1.0)], [goal])[:2, 0].tolist()
    # The engine's pass has no scale of its own, and would underflow in float16.
    wanted = [engine_norm(256 * loss, parameters) / 256 for loss in (goal, main)]
    assert found == pytest.approx(wanted, rel=rel)


@pytest.mark.parametrize("build", MODELS)
def test_the_norms_are_the_engines(build):
    model, run = build()
    model.cuda()
    assert_finds_the_engines_norms(run(), list(model.parameters()), 1e-3)


@pytest.mark.parametrize("autocast", [None, torch.float16])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_cudnn_keeps_its_reserve_for_the_real_backward(kind, autocast):
    found = models.assert_unnoticed(lambda _: models.recurrent(kind), "cuda", autocast)
    assert found.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_fused_attention_with_dropout(backend, dtype):
    def build(_):
        model = nn.Linear(64, 3 * 64).cuda()

        def run():  # one block of keys, so that the kernels' sums have a fixed order
            parts = model(torch.randn(2, 2, 64, 64, device="cuda")).chunk(3, -1)
            with sdpa_kernel(getattr(SDPBackend, backend)):
                return F.scaled_dot_product_attention(*parts, dropout_p=0.25)

        return model, run

    assert models.assert_unnoticed(build, "cuda", dtype).isfinite().all()
    model, run = build([])
    with torch.autocast("cuda", dtype):
        output = run()
    assert_finds_the_engines_norms(output, list(model.parameters()), 0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("share", [False, True])
def test_measuring_does_not_synchronise(dtype, share):
    model, x = mlp().cuda(), torch.randn(32, 6, device="cuda")
    objective = sp.Objective({"main": 1.0, "term": sp.Share(0.25) if share else sp.AtMost(0.1)})
    objective.cuda()
    with synchronising_is_an_error(), torch.autocast("cuda", dtype, dtype is not torch.float32):
        main, term = two_losses(model(x).float())
        objective({"main": main, "term": term}, at=model.parameters() if share else None)
    # A goal's measurement would turn the error into a warning at the step, and find nothing.
    found = step_and_read(objective).term_norm[1]
    assert found == pytest.approx(engine_norm(256 * term, model.parameters()) / 256, rel=0.02)


def test_memory_stays_near_one_backward_pass():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16))).cuda()
    x = torch.randn(8, 1024, device="cuda")
    main, goal = two_losses(model(x))
    goal_gradients([(main, 1.0)], [goal])  # cuBLAS takes its workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert goal_gradients([(main, 1.0)], [goal]).isfinite().all()
    assert torch.cuda.max_memory_allocated() - before < 4 * model[0].weight.nbytes
