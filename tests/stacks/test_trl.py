"""`ObjectiveTrainer` mixed into TRL's trainers, against those trainers by themselves."""

import copy

import pytest
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig, PreTrainedTokenizerFast

import setpoint as sp
from setpoint.integrations.transformers import ObjectiveTrainer
from tests.stacks.problem import assert_same
from tests.stacks.ranks import on_two_ranks

pytest.importorskip("trl", minversion="1.21")

WORDS = ["<pad>", "<eos>", *"abcdefgh"]
ROWS = 10  # so the second window is short, and its micro-batches are uneven
CASES = {
    "sft": ("SFT", {}),
    "sft-dft": ("SFT", {"loss_type": "dft"}),
    "sft-experts": ("SFT", {}),
    "dpo": ("DPO", {}),
    "grpo-dapo": ("GRPO", {"loss_type": "dapo"}),
    "grpo-grpo": ("GRPO", {"loss_type": "grpo", "num_iterations": 2}),
    "rloo": ("RLOO", {"beta": 0.0}),
}


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def language_model(experts=False):
    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "hidden_size": 8, "intermediate_size": 8}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    sizes |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None, "initializer_range": 0.3}
    if experts:
        sizes |= {"num_local_experts": 3, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    return AutoModelForCausalLM.from_config((MixtralConfig if experts else LlamaConfig)(**sizes))


def text(row, length):
    return "".join(f" {WORDS[2 + (row + i * i) % 8]}" for i in range(length))


def reward(completion_ids, **_):
    return [sum(ids) / 20 for ids in completion_ids]


def make_trainer(case, folder, objective=None, compute_terms=None, **options):
    kind, own_options = CASES[case]
    model, stock = language_model("experts" in case), getattr(trl, f"{kind}Trainer")
    rows = [{"prompt": text(i, 2), "chosen": text(i, 1 + i * 3 % 7)} for i in range(ROWS)]
    settings = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
    extras = {}
    if kind == "SFT":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    elif kind == "DPO":
        rows = [row | {"rejected": text(i + 3, 3)} for i, row in enumerate(rows)]
        extras["ref_model"] = copy.deepcopy(model)
    else:
        settings |= {"num_generations": 3, "max_completion_length": 6}
        extras["reward_funcs"] = reward
    settings |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    settings |= {"max_grad_norm": 0, "max_steps": 4, "logging_steps": 1, "save_strategy": "no"}
    settings |= {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": "none"}
    if objective is not None:
        stock = type("Mixed", (ObjectiveTrainer, stock), {})
        extras |= {"objective": objective, "compute_terms": compute_terms}
    data = Dataset.from_list(rows)
    return stock(
        model,
        args=getattr(trl, f"{kind}Config")(str(folder), **settings | own_options | options),
        train_dataset=data,
        eval_dataset=data.select(range(2)),
        processing_class=tokenizer(),
        **extras,
    )


def run(trainer):
    """The parameters, the number of forward passes, and the logs of each step."""
    passes = []
    trainer.model.base_model.register_forward_hook(lambda *_: passes.append(1))
    trainer.train()
    logs = [
        {key: x for key, x in entry.items() if not any(w in key for w in ("time", "per_second"))}
        for entry in trainer.state.log_history[:-1]
    ]
    return trainer.model.state_dict(), len(passes), logs


def only_the_loss(outputs, inputs):
    return {"main": outputs.loss}


def assert_equals_stock(case, folder, **options):
    expected, expected_passes, expected_logs = run(make_trainer(case, folder, **options))
    objective = sp.Objective({"main": 1.0})
    actual, passes, logs = run(make_trainer(case, folder, objective, only_the_loss, **options))
    start = language_model("experts" in case).state_dict()
    assert (expected["lm_head.weight"] - start["lm_head.weight"]).abs().max() > 1e-3
    assert_same(actual, expected, 1e-5)
    assert passes == expected_passes
    assert objective.report().steps == 4
    for entry, stock in zip(logs, expected_logs, strict=True):
        assert {key: entry[key] for key in stock} == pytest.approx(stock, abs=2e-4)
        assert "loss" not in stock or entry["main/value"] == pytest.approx(stock["loss"], abs=2e-4)


@pytest.mark.parametrize("case", CASES)
def test_a_weight_of_1_trains_evaluates_and_logs_as_the_stock_trainer(case, tmp_path):
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 3}
    assert_equals_stock(case, tmp_path, **evaluation)


def compare_on_rank(rank, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CI", "1")  # no telemetry
        for case in ("sft", "dpo", "grpo-dapo"):
            assert_equals_stock(case, folder)


def test_a_weight_of_1_equals_the_stock_trainer_on_two_ranks(tmp_path):
    on_two_ranks(compare_on_rank, tmp_path)


@pytest.mark.parametrize("case", ["sft", "dpo", "grpo-dapo", "rloo"])
def test_another_term_gets_its_weight_whatever_the_accumulation(case, tmp_path):
    """Under SGD, a weight of w on half the squared norm is a weight decay of w."""

    def compute_terms(outputs, inputs):
        norm = sum(p.square().sum() for p in steered.model.parameters()) / 2
        return {"main": outputs.loss, "norm": norm}

    decayed = make_trainer(case, tmp_path)
    decayed.optimizer = torch.optim.SGD(decayed.model.parameters(), lr=0.1, weight_decay=0.3)
    expected = run(decayed)[0]
    steered = make_trainer(case, tmp_path, sp.Objective({"main": 1.0, "norm": 0.3}), compute_terms)
    assert_same(run(steered)[0], expected, 1e-5)


@pytest.mark.parametrize("rule", [sp.AtLeast(5.0), sp.Share(0.25)], ids=repr)
def test_the_entropy_has_its_gradient_measured(rule, tmp_path):
    def compute_terms(outputs, inputs):
        entropy = outputs.entropy.sum() / outputs.label_mask.sum().clamp(min=1)
        return {"text": outputs.loss, "entropy": entropy}

    objective = sp.Objective({"text": 1.0, "entropy": rule})
    run(make_trainer("sft", tmp_path, objective, compute_terms, max_steps=6))
    row = objective.report()["entropy"]
    assert row.scale == "gradients" and row.weight != 0


@pytest.mark.parametrize("source", ["log_probs", "logits"])
def test_the_outputs_carry_their_gradient(source, tmp_path):
    def compute_terms(outputs, inputs):
        if source == "log_probs":
            nll = -outputs.log_probs.sum() / outputs.label_mask.sum()
        else:
            logits, labels = outputs.logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:]
            nll = torch.nn.functional.cross_entropy(logits, labels)
        assert_same(outputs.loss, nll, 1e-5)
        return {"main": nll}

    expected, expected_passes, _ = run(make_trainer("sft", tmp_path))
    objective = sp.Objective({"main": 1.0})
    actual, passes, _ = run(make_trainer("sft", tmp_path, objective, compute_terms))
    assert_same(actual, expected, 1e-5)
    assert passes == expected_passes * (2 if source == "logits" else 1)


@pytest.mark.parametrize("case", ["sft", "grpo-dapo"])
def test_a_subclass_may_call_the_objective_on_the_parent_loss(case, tmp_path):
    expected, expected_passes, _ = run(make_trainer(case, tmp_path))
    trainer = make_trainer(case, tmp_path, sp.Objective({"main": 1.0}))
    inherited = trainer.compute_loss
    trainer.compute_loss = lambda *a, **k: trainer.loss_objective({"main": inherited(*a, **k)})
    actual, passes, _ = run(trainer)
    assert_same(actual, expected, 1e-5)
    assert passes == expected_passes


def test_tune_refuses_the_fused_head(tmp_path):
    def compute_terms(outputs, inputs):
        return {"main": outputs.loss, "entropy": outputs.entropy.mean()}

    objective = sp.Objective({"main": 1.0, "entropy": sp.Tune()})
    trainer = make_trainer("sft", tmp_path, objective, compute_terms, gradient_checkpointing=False)
    with pytest.raises(RuntimeError, match="Tune compares gradients at the parameters"):
        trainer.train()
