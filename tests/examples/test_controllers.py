"""The hand-written controllers against their formulas, and the benchmark that compares them."""

import math

import pytest
import torch

import setpoint as sp
from benchmarks.controllers.cases import CASES
from benchmarks.controllers.results import load_runs, save_runs
from benchmarks.controllers.table import table


def test_adaptive_kl_clips_its_error():
    controller = CASES["grpo_kl"].example().AdaptiveKL()
    betas = [controller.update(kl) for kl in (9.0, 0.165, 0.0)]
    assert betas == pytest.approx([0.04 * 1.02, 0.04 * 1.02 * 1.01, 0.04 * 1.02 * 1.01 * 0.98])


def test_the_pid_lagrangian_under_a_steady_cost():
    controller = CASES["ppo_cost"].example().PIDLagrangian()
    penalty = [controller.update(35.0) for _ in range(30)][-1]
    proportional, rise = 10 * (1 - 0.95**30), 35 * (0.95**20 - 0.95**30)
    assert penalty == pytest.approx(0.1 * proportional + (1 + 0.01 * 10 * 30) + 0.01 * rise)


def test_the_l0_tuner_warms_up_and_then_multiplies():
    tuner, one = CASES["sparse_autoencoder"].example().L0Tuner(warm_up=4), torch.ones(())
    for _ in range(7):
        tuner({"error": one, "L0": sp.Term(one, measured=33 * one)})
        tuner.step()
    assert tuner.weights["L0"] == pytest.approx(2 * (1 + 0.03 * math.tanh(10 / 32)) ** 3)


def test_dual_ascent_is_projected_and_skips_an_absent_class():
    example = CASES["class_caps"].example()
    dual, errors = example.DualAscent(rate=1.0), example.TARGET + torch.linspace(-0.45, 0.45, 10)
    dual({"overall": 0, "classes": sp.Term(errors, errors, count=torch.arange(10))})
    dual.step()
    expected = [0.1, 0, 0, 0, 0.05, 0.15, 0.25, 0.35, 0.45, 0.55]
    assert dual.weights["classes"].tolist() == pytest.approx(expected, abs=1e-6)


def test_an_arm_does_not_depend_on_those_before_it(tmp_path):
    case = CASES["ppo_cost"]
    alone, after = (
        case.run(["constant"], 1, steps=2),
        case.run(["setpoint", "constant"], 1, steps=2),
    )
    save_runs({(case.name, "constant", 1): alone["constant"]}, tmp_path / "runs")
    stored = load_runs(tmp_path / "runs")[case.name, "constant", 1]
    torch.testing.assert_close(stored, after["constant"], rtol=1e-3, atol=0)


def test_the_table_says_where_setpoint_loses():
    ends = {"setpoint": [(20, 90), (26, 100)], "PID Lagrangian": [(26, 100)] * 2}
    ends["constant"] = [(50, 200)] * 2
    runs = {
        ("ppo_cost", arm, seed): {
            key: torch.tensor([0.0] * 9 + [x])
            for key, x in zip(("cost", "return"), end, strict=True)
        }
        for arm in ends
        for seed, end in enumerate(ends[arm])
    }
    text = table([CASES["ppo_cost"]], runs)
    assert "| 2 | -20.0%, 95 | +4.0%, 100 | +100.0%, 200 |" in text
    assert "misses the target by over 10% and trails the hand-written controller by 5.0%" in text
