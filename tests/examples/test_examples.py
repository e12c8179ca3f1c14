"""A shortened run of each example, and a full run of the two quickest."""

import math
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
STEPS = {
    "class_caps": 4,
    "curriculum": 50,
    "dcgan": 20,
    "dense_prediction": 12,
    "depth": 6,
    "finetune_kl": 3,
    "gradient_ascent": 50,
    "grpo_kl": 4,
    "multi_task": 20,
    "ppo_cost": 3,
    "sparse_autoencoder": 6,
    "tune": 20,
}


def assert_is_a_picture(path):
    assert plt.imread(path)[..., :3].std() > 0.05


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_it_trains_reports_and_draws(script, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI", "1")  # no telemetry from TRL
    steps, picture = STEPS[script.stem], tmp_path / "new folder" / "picture.png"
    main = runpy.run_path(str(script))["main"]
    objective = main(["--steps", str(steps), "--output", str(picture)])
    plt.close("all")

    report = objective.report()
    assert report.steps == steps
    assert str(report) in capsys.readouterr().out
    assert any(row.target is not None or row.rule == "Tune" for row in report.values())
    assert all(math.isfinite(x) for x in objective.metrics().values())
    assert_is_a_picture(picture)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("name", ["gradient_ascent", "multi_task"])
def test_its_full_run_lands_with_no_warning(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]([]).report()
    plt.close("all")
    goals = [row for row in report.values() if row.target is not None]
    assert goals and all(row.value == pytest.approx(row.target, rel=0.05) for row in goals), report


def test_depth_runs_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    script = [EXAMPLES / "depth.py", "--steps", "4", "--output", tmp_path / "depth.png"]
    run = subprocess.run(torchrun + options + script, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("After 4 steps") == 1
    assert_is_a_picture(tmp_path / "depth.png")
