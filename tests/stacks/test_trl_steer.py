"""`steer` on TRL's GRPO and RLOO trainers, against controllers that are fed TRL's own logs."""

import math
import re
from statistics import fmean

import pytest
import torch
import trl
from datasets import Dataset

import setpoint as sp
from setpoint.integrations.trl import steer
from tests.stacks.ranks import assert_ranks_agree, on_two_ranks
from tests.stacks.test_trl import language_model, make_trainer, reward, text, tokenizer
from tests.test_docs import BLOCK, ROOT

KINDS = ["GRPO", "RLOO"]


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")


def length(completion_ids, **_):
    return [len(ids) for ids in completion_ids]


def ends(completion_ids, trainer_state, **_):
    """None for some completions, and for all of those at step 2."""
    return [
        None if trainer_state.global_step == 2 or not i % 4 else float(ids[-1] == 1)
        for i, ids in enumerate(completion_ids)
    ]


def policy_trainer(kind, folder, functions=(reward, length, ends), **options):
    if not (folder / "model").exists():  # TRL loads the reference model from here
        language_model().save_pretrained(folder / "model")
    settings = {"beta": 0.1, "reward_weights": [1.0, 0.05, 0.2][: len(functions)], "max_steps": 6}
    settings |= {"per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 4}
    settings |= {"learning_rate": 0.02, "logging_steps": 1, "save_strategy": "no"}
    settings |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": "none"}
    settings |= {"activation_checkpointing": False, "per_device_eval_batch_size": 4}
    prompts = Dataset.from_dict({"prompt": [text(i, 2) for i in range(64)]})
    return getattr(trl, f"{kind}Trainer")(
        str(folder / "model"),
        list(functions),
        getattr(trl, f"{kind}Config")(str(folder / "run"), **settings | options),
        prompts,
        prompts.select(range(2)),
        processing_class=tokenizer(),
    )


def steered(kind, folder, **options):
    trainer = policy_trainer(kind, folder, **options)
    rewards = {"length": sp.AtMost(2.0), "ends": sp.AtLeast(0.9)}
    return trainer, steer(trainer, beta=sp.AtMost(0.002), rewards=rewards)


def training_logs(trainer):
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    return [{key: x for key, x in entry.items() if "time" not in key} for entry in logs]


def assert_follows_the_logs(kind, folder):
    """Each generation serves two steps of two micro-batches, and evaluations come between."""
    options = {"gradient_accumulation_steps": 2, "num_iterations": 2}
    trainer, steerer = steered(kind, folder, eval_strategy="steps", eval_steps=3, **options)
    used = []
    trainer.model.get_input_embeddings().weight.register_hook(
        lambda _: used.append([trainer.beta, *trainer.reward_weights.tolist()])
    )
    trainer.train()

    kl = sp.Controller(sp.AtMost(0.002, initial_weight=0.1))
    size = sp.Controller(sp.AtMost(2.0, initial_weight=0.05))
    rate = sp.Controller(sp.AtLeast(0.9, initial_weight=0.2))
    logs = training_logs(trainer)
    for entry, weights in zip(logs, used[::2], strict=True):
        assert weights == pytest.approx([kl.weight, 1.0, -size.weight, rate.weight], rel=1e-5)
        assert entry["kl/weight"] == pytest.approx(kl.update(entry.get("kl")), rel=1e-5)
        size.update(entry.get("rewards/length/mean"))
        rate.update(entry.get("rewards/ends/mean"))
    assert logs[2]["rewards/ends/mean"] is None and "rewards/length/mean" not in logs[1]
    assert [first != last for first, last in zip(used[0], used[-1], strict=True)] == [1, 0, 1, 1]
    report = steerer.report()
    assert report.steps == 6 and list(report) == ["kl", "length", "ends"]
    assert report["ends"].status == "approaching"
    return used


@pytest.mark.parametrize("kind", KINDS)
def test_the_weights_follow_what_trl_measures_in_training(kind, tmp_path):
    assert_follows_the_logs(kind, tmp_path)


def test_logs_are_means_and_their_rate_changes_nothing(tmp_path):
    (often, _), (seldom, _) = steered("GRPO", tmp_path), steered("GRPO", tmp_path, logging_steps=3)
    for trainer in often, seldom:
        torch.manual_seed(0)
        trainer.train()
    assert seldom.beta == often.beta
    for entry in training_logs(seldom):
        assert entry["kl/value"] == pytest.approx(entry["kl"])
        assert entry["length/value"] == pytest.approx(entry["rewards/length/mean"])
        assert entry["length/missed"] == 1


def assert_resumes_exactly(kind, folder):
    options = {"save_strategy": "steps", "save_steps": 4, "max_steps": 8, "num_iterations": 2}
    unbroken, expected = steered(kind, folder, **options)
    unbroken.train()
    resumed, steerer = steered(kind, folder, **options | {"save_strategy": "no"})
    resumed.train(str(folder / "run" / "checkpoint-4"))
    torch.testing.assert_close(
        resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0
    )
    for name, controller in steerer.controllers.items():
        assert torch.equal(
            controller.get_extra_state(), expected.controllers[name].get_extra_state()
        )
    assert training_logs(resumed) == training_logs(unbroken)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_is_the_same_bit_for_bit(kind, tmp_path):
    assert_resumes_exactly(kind, tmp_path)


def steer_on_rank(rank, folder):
    assert_ranks_agree(assert_follows_the_logs("RLOO", folder))
    assert_resumes_exactly("GRPO", folder)


@pytest.mark.slow
def test_two_ranks_steer_alike_and_resume(tmp_path):
    language_model().save_pretrained(tmp_path / "model")
    on_two_ranks(steer_on_rank, tmp_path)


def test_a_goal_that_the_checkpoint_lacks_starts_afresh_and_warns(tmp_path):
    policy_trainer("GRPO", tmp_path, max_steps=1, save_strategy="steps").train()
    trainer = policy_trainer("GRPO", tmp_path, max_steps=2)
    steerer = steer(trainer, beta=sp.AtMost(0.002))
    with pytest.warns(sp.SetpointWarning, match="'kl', so it starts afresh"):
        trainer.train(True)
    assert steerer.report().steps == 1 and trainer.beta == 0.1


def test_the_kl_is_measured_before_a_start_that_falls_within_a_generation(tmp_path):
    trainer = policy_trainer("GRPO", tmp_path, num_iterations=2, max_steps=4)
    steer(trainer, beta=sp.AtMost(0.002, start=3))
    trainer.train()
    logs = training_logs(trainer)
    assert [entry["kl/weight"] > 0 for entry in logs] == [False, False, True, True]
    assert logs[1]["kl/value"] == logs[1]["kl"] > 0


@pytest.mark.parametrize(
    ("own", "goal", "first"),
    [
        (-0.5, sp.AtMost(2.0), -0.5),
        (0.5, sp.Hold(2.0), 0.5),
        (0.5, sp.AtMost(2.0, max_weight=0.25), -0.25),
        (0.0, sp.AtLeast(2.0, initial_weight=0.25), 0.25),
    ],
)
def test_the_first_reward_weight(own, goal, first, tmp_path):
    trainer = policy_trainer("RLOO", tmp_path, reward_weights=[1, own, 1], beta=0.0, max_steps=1)
    given = goal.initial_weight
    steer(trainer, rewards={"length": goal})
    trainer.train()
    assert trainer.reward_weights.tolist() == [1, first, 1]
    assert trainer.beta == 0 and goal.initial_weight == given


def test_a_kl_that_is_nan_has_diverged(tmp_path):
    trainer, steerer = steered("GRPO", tmp_path, max_steps=1)
    trainer.ref_model.lm_head.weight.data.fill_(math.nan)
    trainer.train()
    assert steerer.report()["kl"].status == "diverged"


def test_each_error_has_its_remedy_and_leaves_the_trainer_alone(tmp_path, monkeypatch):
    functions = reward, length, length
    trainer = policy_trainer("GRPO", tmp_path, functions, beta=0.0, reward_weights=[0, 1, 1])
    goal, before = sp.AtMost(1.0), dict(vars(trainer))
    for goals, error, message in [
        ({"beta": goal}, ValueError, r"reference model.*such as beta=0\.04"),
        ({"rewards": {"size": goal}}, ValueError, r"'reward', 'length'.*got 'size'.*__name__"),
        ({"rewards": {"length": goal}}, ValueError, "must be unique"),
        ({"rewards": {"reward": goal}}, ValueError, "trainer's is 0.*initial_weight"),
        ({"rewards": {"reward": 800}}, TypeError, r"rewards\['reward'\].*got 800.*AtMost"),
        ({"rewards": {"reward": sp.AtMost(1.0, shape=2)}}, TypeError, "scalar goal"),
        ({"rewards": goal}, TypeError, "must be a dict"),
        ({}, ValueError, "no goal"),
    ]:
        with pytest.raises(error, match=message):
            steer(trainer, **goals)
    assert vars(trainer).keys() == before.keys()
    with pytest.raises(TypeError, match=r"GRPOTrainer or RLOOTrainer, got .*SFTTrainer"):
        steer(make_trainer("sft", tmp_path), beta=goal)
    with pytest.raises(ValueError, match="already steered"):
        steer(steered("RLOO", tmp_path)[0], beta=goal)
    monkeypatch.setattr(trl, "__version__", "1.14.0")
    with pytest.raises(ImportError, match=r"1\.21, got 1\.14\.0.*pip install -U trl"):
        steer(trainer, beta=goal)


def test_the_manual_trains_and_reports(tmp_path, capsys):
    blocks = BLOCK.findall((ROOT / "docs" / "stacks" / "transformers.md").read_text("utf-8"))
    exec(next(block for block in blocks if "steer(" in block), page := {"sp": sp})
    page["train"](policy_trainer("GRPO", tmp_path, (reward, page["length"]), max_steps=2))
    assert re.search(r"After 2 steps\n.*\nkl +AtMost.*\nlength +AtMost", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", KINDS)
def test_it_holds_a_kl_budget_and_a_length_limit_at_once(kind, seed, tmp_path):
    """The reward grows with the length, and with the distance from the reference model."""
    options = {"per_device_train_batch_size": 64, "num_generations": 8, "max_completion_length": 8}
    options |= {"learning_rate": 0.003, "lr_scheduler_type": "constant", "max_steps": 400}
    trainer = policy_trainer(kind, tmp_path, (reward, length), seed=seed, **options)
    steerer = steer(trainer, beta=sp.AtMost(0.3), rewards={"length": sp.AtMost(5.0)})
    trainer.train()
    last = training_logs(trainer)[-80:]
    means = [fmean(entry[key] for entry in last) for key in ("kl", "rewards/length/mean")]
    assert means == pytest.approx([0.3, 5.0], rel=0.1)
    assert [row.value for row in steerer.report().values()] == pytest.approx(means, rel=1e-4)
