"""`metrics()` and a weighter's diagnostics go to the loggers as they are."""

import pytest
import wandb
from torch.utils.tensorboard import SummaryWriter

import setpoint as sp
from tests.stacks.logs import tensorboard_scalars
from tests.stacks.problem import make_batches, make_model, make_objective, measure


@pytest.fixture
def entries():
    """What five steps log, from an objective and from each weighter."""
    model, objective, entries = make_model(), make_objective(), []
    weighters = [sp.PDLossWeighter(0.1), sp.PLossWeighter(0.1), sp.FixedLossWeighter()]
    for rows in make_batches(5):
        terms = measure(model, rows)
        objective(terms)
        objective.step()
        entries.append(objective.metrics())
        for weighter in weighters:
            entries[-1].update(weighter.get_balance_param(terms["fit"])[1])
    assert {"size/weight", "pd_controller/error"} <= entries[0].keys()
    return entries


def test_tensorboard(entries, tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for step, entry in enumerate(entries):
            for key, value in entry.items():
                writer.add_scalar(key, value, step)
    logged = tensorboard_scalars(tmp_path)
    for step, entry in enumerate(entries):
        assert {key: logged[key][step] for key in entry} == pytest.approx(entry)


def test_weights_and_biases_offline(entries, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path))
    settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True)
    try:
        with wandb.init(mode="offline", dir=tmp_path, settings=settings) as run:
            for entry in entries:
                run.log(entry)
            summary = dict(run.summary)
    finally:
        wandb.teardown()
    assert {key: summary[key] for key in entries[-1]} == entries[-1]
    assert summary["_step"] == len(entries) - 1
