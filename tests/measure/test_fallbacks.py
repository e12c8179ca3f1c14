"""Where gradients cannot be measured, the report says so. What is no measurement is left out."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.checkpoint import checkpoint

import setpoint as sp
from setpoint import _torch
from tests.measure.models import Counted, mlp, step_and_read
from tests.stacks.ranks import on_two_ranks


def report_after(rule, hide=lambda x: x, steps=6):
    x, objective = torch.ones(3, requires_grad=True), sp.Objective({"fit": 1.0, "size": rule})
    for _ in range(steps):
        objective({"fit": (x - 2).square().sum(), "size": hide(x.square().sum())}, at=x)
        objective.step()
    return objective.report()


def test_the_report_says_where_the_scale_came_from():
    assert [row.scale for row in report_after(sp.AtMost(1.0)).values()] == [None, "gradients"]
    assert report_after(sp.Share(0.5))["size"].scale == "gradients"
    assert report_after(sp.AtMost(1.0, initial_weight=2))["size"].scale == "initial_weight"
    assert report_after(sp.AtMost(1.0), steps=0)["size"].scale is None
    with pytest.warns(sp.SetpointWarning, match="short of `at`"):
        report = report_after(sp.AtMost(1.0), lambda loss: Counted.apply(loss, []))
    assert report["size"].scale == "values" and "scale from values" in str(report)


@pytest.mark.parametrize("name", ["gradient_metadata", "sequence_number", "saved_tensors"])
def test_a_measurement_that_raises_is_warned_of_once(monkeypatch, name):
    monkeypatch.delattr(_torch, name)
    with pytest.warns(sp.SetpointWarning, match=f"raised an error .*{name}.*'size'") as caught:
        row = report_after(sp.AtMost(1.0), steps=50)["size"]
    assert len(caught) == 1 and row.scale == "values" and name in row.advice and row.weight > 0


@pytest.mark.parametrize("unit", [1e-3, 1e3])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_goal_on_an_inner_state_under_checkpointing_lands(reentrant, unit):
    blocks, x = nn.ModuleList([mlp(), mlp()]), torch.randn(32, 6, requires_grad=True)
    objective = sp.Objective({"fit": 1.0, "size": sp.AtMost(0.3 * unit)})
    optimizer = torch.optim.Adam(blocks.parameters(), lr=0.003)
    for _ in range(400):
        inner = x + checkpoint(blocks[0], x, use_reentrant=reentrant)
        last = inner + checkpoint(blocks[1], inner, use_reentrant=reentrant)
        terms = {
            "fit": (last - 2 * x.detach()).square().mean(),
            "size": unit * inner.square().mean(),
        }
        optimizer.zero_grad()
        objective(terms).backward()
        optimizer.step()
        objective.step()
    assert objective.report()["size"].scale == "gradients"
    assert terms["size"].item() < 0.33 * unit


def value_after(combine, masks):
    x, objective = torch.ones(4, requires_grad=True), sp.Objective({"error": sp.AtMost(0.5)})
    for part, mask in enumerate(masks):
        losses = (f(x, torch.zeros(4), mask=mask) for f in (sp.losses.l1_loss, sp.losses.mse_loss))
        objective({"error": combine(*losses, part)})
    return objective.metrics().get("error/value")


FULL, EMPTY = torch.ones(4, dtype=torch.bool), torch.zeros(4, dtype=torch.bool)


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b, _: 0.8 * a + 0.2 * b,
        lambda a, b, _: 0.0 * a + 1.0 * b,
        lambda a, b, _: sum([a, b]) / 2,
        lambda a, b, _: torch.stack([a, b]).mean(),
        lambda a, b, _: (torch.tensor(2.0) * a - b).double(),
        lambda a, b, _: sp.Term(a.add_(b).div_(2)),
    ],
)
def test_a_sum_or_multiple_of_losses_on_an_empty_batch_is_no_measurement(combine):
    assert value_after(combine, [EMPTY, FULL, EMPTY]) == pytest.approx(1)
    assert value_after(combine, [EMPTY]) is None


def test_a_sum_with_anything_else_in_it_is_always_a_measurement():
    other = torch.ones((), requires_grad=True)
    assert value_after(lambda a, b, _: a + other, [FULL, EMPTY]) == 1.5


def test_pooling_factors_still_give_the_joined_batch():
    masks = [FULL, EMPTY, torch.arange(4) < 1]
    factors = sp.losses.pooling_factors(masks)
    assert value_after(lambda a, b, i: 3 * factors[i] * (a + b), masks) == pytest.approx(2)


def pipeline_on_rank(rank):
    torch.manual_seed(0)
    layers, x = [nn.Linear(4, 4), nn.Linear(4, 4)], torch.randn(8, 4)
    objective = sp.Objective({"fit": 1.0, "size": sp.AtMost(0.1)})

    def loss(output, target):
        return objective({"fit": (output - target).square().mean(), "size": output.abs().mean()})

    schedule = ScheduleGPipe(PipelineStage(layers[rank], rank, 2, torch.device("cpu")), 2, loss)
    schedule.step(target=x) if rank else schedule.step(x)
    reading = step_and_read(objective)
    dist.barrier()
    assert reading.value[1] == pytest.approx(layers[1](layers[0](x)).abs().mean().item())
    assert reading.term_norm[1] > 0


def test_a_pipelines_dry_run_is_not_recorded():
    on_two_ranks(pipeline_on_rank)
