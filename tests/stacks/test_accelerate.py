"""The Accelerate recipe of the docs, against the plain loop."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader

from tests.stacks.logs import tensorboard_scalars
from tests.stacks.problem import (
    LR,
    STEPS,
    assert_same,
    make_batches,
    make_model,
    make_objective,
    measure,
    outcome,
    reference,
)
from tests.stacks.ranks import assert_ranks_agree, on_two_ranks


@pytest.fixture(autouse=True)
def _fresh_state():
    AcceleratorState._reset_state(reset_partial_state=True)


def run(batches, load=None, save=None, epochs=1, scaler=None, **options):
    """Each step takes 16 rows, as micro-batches of 4."""
    accelerator = Accelerator(cpu=True, **options)
    accelerator.gradient_accumulation_steps = 4 // accelerator.num_processes
    accelerator.scaler = scaler
    accelerator.init_trackers("run")
    model, objective = make_model().to(batches.dtype), make_objective()
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    loader = DataLoader(batches.flatten(0, 1), batch_size=4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.register_for_checkpointing(objective)
    if load:
        accelerator.load_state(load)

    for rows in (rows for _ in range(epochs) for rows in loader):
        with accelerator.accumulate(model):
            with torch.autocast("cpu", torch.float16, enabled=scaler is not None):
                loss = objective(measure(model, rows))
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            if accelerator.sync_gradients and not accelerator.optimizer_step_was_skipped:
                objective.step()
                accelerator.log(objective.metrics(), step=objective.report().steps)
        with torch.no_grad():
            objective(measure(accelerator.unwrap_model(model), 10 * rows))

    if save:
        accelerator.save_state(save)
        accelerator.wait_for_everyone()
    for tracker in accelerator.trackers:
        tracker.finish()
    return outcome(model, objective)


def stop_and_resume(rank, folder, expected):
    run(make_batches()[:7], save=folder)
    result = run(make_batches()[7:], load=folder)
    assert_same(result, expected)
    if rank is not None:
        assert_ranks_agree(result["weights"])


def test_a_resumed_run_of_micro_batches_equals_the_plain_loop(tmp_path):
    stop_and_resume(None, tmp_path, reference())


def test_two_ranks_that_resume_equal_the_joined_batch(tmp_path):
    on_two_ranks(stop_and_resume, tmp_path, reference())


def test_a_short_last_window_is_one_step():
    assert run(make_batches(2)[:, :12], epochs=3)["steps"] == 6


def test_a_step_that_the_scaler_skips_is_not_a_step():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    skipped = STEPS - run(make_batches().float(), scaler=scaler)["steps"]
    assert 0 < skipped < STEPS
    assert scaler.get_scale() == 2.0 ** (20 - skipped)


def test_metrics_reach_the_tracker(tmp_path):
    metrics = run(make_batches(), log_with="tensorboard", project_dir=tmp_path)["metrics"]
    logged = tensorboard_scalars(tmp_path / "run")
    assert {key: logged[key][STEPS] for key in metrics} == pytest.approx(metrics)
