"""The dense-prediction example learns all three tasks through the gaps in its targets."""

import runpy
from pathlib import Path

import pytest
import torch

import setpoint as sp

SUPERVISED = ("cross-entropy", "dice", "depth", "normals")


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / "dense_prediction.py"))


def test_the_targets_have_gaps_that_get_no_gradient(example):
    image, (labels, depth, normals) = example["make_batch"](16)
    outputs = [torch.rand(16, channels, *labels.shape[2:]) + 1 for channels in (3, 1, 3)]
    outputs = [output.requires_grad_() for output in outputs]
    terms = example["measure"](image, outputs, (labels, depth, normals))
    sum(terms[name] for name in SUPERVISED).backward()
    for output, gaps in zip(outputs, (labels == 255, depth.isnan(), normals.isnan()), strict=True):
        assert 0.1 < gaps.float().mean() < 0.6
        assert output.grad.isfinite().all() and output.grad.any()
        assert not output.grad.masked_select(gaps).any()


def test_a_short_run_lowers_every_loss(example):
    model, (image, targets) = example["UNet"](), example["make_batch"](16)
    before = example["measure"](image, model(image), targets)
    example["train"](model, sp.Objective(dict.fromkeys(before, 1.0)), 40)
    after = example["measure"](image, model(image), targets)
    assert all(after[name] < 0.7 * before[name] for name in SUPERVISED), (before, after)


def test_it_prints_each_terms_gradient(example, tmp_path, capsys):
    objective = example["main"](["--steps", "8", "--output", str(tmp_path / "picture.png")])
    table = capsys.readouterr().out.split("last shared layer\n")[1].split("\n\n")[0]
    rows = [line.split() for line in table.splitlines()[1:]]
    assert [row[0] for row in rows] == list(objective.weights)
    assert sum(float(row[2].rstrip("%")) for row in rows) == pytest.approx(100, abs=0.3)
