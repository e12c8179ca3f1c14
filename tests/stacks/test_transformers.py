"""`ObjectiveTrainer` against the plain loop, and against the stock `Trainer`."""

from contextlib import nullcontext

import accelerate
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import setpoint as sp
from setpoint.integrations.transformers import ObjectiveTrainer
from tests.rules.cases import norm
from tests.stacks.logs import tensorboard_scalars
from tests.stacks.problem import (
    LR,
    STEPS,
    assert_same,
    last_log,
    make_batches,
    make_model,
    make_objective,
    outcome,
    reference,
    terms_of,
)
from tests.stacks.ranks import assert_ranks_agree, on_two_ranks

routes = pytest.mark.parametrize("route", ["compute_terms", "compute_loss_func", "forward"])


class Regressor(nn.Module):
    def __init__(self, objective=None):
        super().__init__()
        self.net, self.objective = make_model(), objective

    def forward(self, x, labels=None, **kwargs):
        pred = self.net(x)
        if self.objective is None:
            return {"pred": pred}
        return {"loss": self.objective(terms_of(pred, labels)), "pred": pred}


def dataset(batches):
    return [{"x": row[:4], "labels": row[4:]} for row in batches.flatten(0, -2)]


def arguments(folder, **options):
    plain = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant"}
    plain |= {"max_grad_norm": 0, "num_train_epochs": 1, "per_device_train_batch_size": 16}
    plain |= {"train_sampling_strategy": "sequential", "use_cpu": True, "save_strategy": "no"}
    return TrainingArguments(folder, disable_tqdm=True, **plain | options)


def make_trainer(folder, route="compute_terms", batches=None, **options):
    objective = make_objective()
    wiring = {
        "compute_terms": {
            "objective": objective,
            "compute_terms": lambda outputs, inputs: terms_of(outputs["pred"], inputs["labels"]),
        },
        "compute_loss_func": {
            "objective": objective,
            "compute_loss_func": lambda out, labels, **_: objective(terms_of(out["pred"], labels)),
        },
        "forward": {},
    }[route]
    return ObjectiveTrainer(
        Regressor(objective if route == "forward" else None),
        arguments(folder, **options),
        train_dataset=dataset(make_batches() if batches is None else batches),
        eval_dataset=dataset(10 * make_batches(1)),
        **wiring,
    )


def run(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    return outcome(trainer.model.net, trainer.loss_objective)


@routes
def test_four_micro_batches_equal_one_batch_whatever_evaluation_sees(route, tmp_path):
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
    trainer = make_trainer(tmp_path, route, eval_strategy="steps", eval_steps=2, **options)
    assert_same(run(trainer), reference())
    assert sum("eval_loss" in entry for entry in trainer.state.log_history) == STEPS // 2


@pytest.mark.parametrize("source", ["output", "parameters"])
def test_a_share_works_through_compute_terms(source, tmp_path):
    model, objective = Regressor(), sp.Objective({"fit": 1.0, "size": sp.Share(0.25)})
    batch, ratios = make_batches(1).repeat(8, 1, 1), []

    def compute_terms(outputs, inputs):
        at = [outputs["pred"]] if source == "output" else list(model.parameters())
        fit = (outputs["pred"] - inputs["labels"]).square().mean()
        size = sum(x.abs().sum() for x in at)
        ratios.append(objective.weights["size"] * norm(size, at) / norm(fit, at))
        return {"fit": fit, "size": size}

    options = {"objective": objective, "compute_terms": compute_terms}
    settings = arguments(tmp_path, learning_rate=0)
    ObjectiveTrainer(model, settings, train_dataset=dataset(batch), **options).train()
    assert ratios[-1] == pytest.approx(0.25)
    assert objective.metrics()["size/share"] == pytest.approx(0.25)


def test_a_short_and_uneven_last_window_equals_its_joined_batch(tmp_path):
    rows = make_batches(4).flatten(0, 1)[:62]  # the last window is of 6 and 2 rows
    options = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 3}
    trainer = make_trainer(tmp_path, batches=rows, num_train_epochs=3, **options)
    assert_same(run(trainer), reference(3 * rows.split(18)))


@routes
def test_a_checkpoint_from_the_middle_of_an_epoch_resumes(route, tmp_path):
    options = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    options |= {"restore_callback_states_from_checkpoint": True}
    run(make_trainer(tmp_path, route, save_strategy="steps", save_steps=7, **options))
    resumed = run(make_trainer(tmp_path, route, **options), tmp_path / "checkpoint-7")
    assert_same(resumed, reference())


@routes
@pytest.mark.parametrize("save_only_model", [False, True])
def test_the_best_model_comes_with_its_objective(route, save_only_model, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "earliness"}
    trainer = make_trainer(tmp_path, route, save_only_model=save_only_model, **options)
    trainer.compute_metrics = lambda _: {"earliness": -abs(trainer.state.global_step - 8)}
    assert_same(run(trainer), reference(make_batches()[:8]))


@pytest.mark.parametrize("route", ["compute_terms", "forward"])  # outside and inside the model
def test_a_restart_at_a_smaller_batch_size_restarts_the_objective(route, tmp_path):
    trainer = make_trainer(tmp_path, route, auto_find_batch_size=True, max_steps=STEPS)
    start, sizes = make_model().state_dict(), []

    def run_out_of_memory_once(net, args):
        sizes.append(len(args[0]))
        if len(sizes) == 6:
            net.load_state_dict(start)  # `Trainer` would keep the first five steps' updates
            raise RuntimeError("CUDA out of memory.")

    trainer.model.net.register_forward_pre_hook(run_out_of_memory_once)
    result = run(trainer)
    assert sizes[-1] < 16
    assert_same(result, reference(make_batches().flatten(0, 1).split(sizes[-1])[:STEPS]))


def test_training_again_goes_on_with_the_objective(tmp_path):
    trainer = make_trainer(tmp_path)
    run(trainer)
    assert_same(run(trainer), reference(make_batches().repeat(2, 1, 1)))


def test_a_checkpoint_without_the_objective_warns(tmp_path):
    run(make_trainer(tmp_path, save_strategy="steps", save_steps=7, save_only_model=True))
    with pytest.warns(sp.SetpointWarning, match="has no objective.pt"):
        assert run(make_trainer(tmp_path), tmp_path / "checkpoint-7")["steps"] == STEPS - 7


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_is_not_a_step(fused, tmp_path):
    optim = "adamw_torch_fused" if fused else "adamw_torch"
    trainer = make_trainer(tmp_path, batches=make_batches().float(), optim=optim)
    net = trainer.model.float().net
    net.forward = torch.autocast("cpu", torch.float16)(net.forward)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    assert 0 < run(trainer)["steps"] == trainer.optimizer.state[net[0].weight]["step"] < STEPS


def test_each_new_model_gets_a_fresh_objective(tmp_path):
    trainer = make_trainer(tmp_path)
    trainer.model_init = lambda: Regressor()
    run(trainer)
    assert_same(run(trainer), reference())


def test_a_subclass_may_call_the_objective_in_compute_loss(tmp_path):
    class Own(ObjectiveTrainer):
        def compute_loss(self, model, inputs, **_):
            return self.loss_objective(terms_of(model(**inputs)["pred"], inputs["labels"]))

    args = arguments(tmp_path, per_device_train_batch_size=4, gradient_accumulation_steps=4)
    data = dataset(make_batches())
    trainer = Own(Regressor(), args, train_dataset=data, objective=make_objective())
    assert_same(run(trainer), reference())


def test_the_loss_of_a_parent_trainer_is_the_outputs_loss(tmp_path):
    class Fitter(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            with torch.no_grad():
                model(10 * inputs["x"])  # as for a reference
            outputs = model(**inputs)
            loss = (outputs["pred"] - labels).square().sum() / (num_items_in_batch or len(labels))
            return (loss, outputs) if return_outputs else loss

    class Mixed(ObjectiveTrainer, Fitter):
        pass

    def compute_terms(outputs, inputs):
        return terms_of(outputs["pred"], inputs["labels"]) | {"fit": outputs.loss}

    rows = make_batches().flatten(0, 1)[:16]
    options = {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 2}
    trainer = Mixed(
        Regressor(),
        arguments(tmp_path, num_train_epochs=STEPS, eval_strategy="epoch", **options),
        train_dataset=dataset(rows),
        eval_dataset=dataset(10 * rows),
        objective=make_objective(),
        compute_terms=compute_terms,
    )
    assert_same(run(trainer), reference(STEPS * [rows]))


@pytest.mark.parametrize("steps", [3, 60])
def test_a_main_term_that_is_never_present_gets_one_warning(steps, tmp_path):
    def compute_terms(outputs, inputs):
        size = outputs.logits.square().mean()
        return {"text": outputs.loss, "size": size, "unused": None, "bound": None}

    trainer = ObjectiveTrainer(
        language_model(),
        arguments(tmp_path, max_steps=steps),
        train_dataset=[{"input_ids": torch.arange(8)}],
        objective=sp.Objective({"text": 1.0, "size": 0.1, "unused": 0.0, "bound": sp.AtMost(1.0)}),
        compute_terms=compute_terms,
    )
    with pytest.warns(sp.SetpointWarning, match="main term 'text'") as caught:
        trainer.train()
    assert sum(warning.category is sp.SetpointWarning for warning in caught) == 1


def test_batches_without_labels_are_weighted_by_their_size(tmp_path):
    def compute_terms(outputs, inputs):
        return terms_of(outputs["pred"], inputs["y"])

    rows = make_batches().flatten(0, 1)[:16]
    options = {"per_device_train_batch_size": 12, "gradient_accumulation_steps": 2}
    trainer = ObjectiveTrainer(
        Regressor(),
        arguments(tmp_path, num_train_epochs=STEPS, remove_unused_columns=False, **options),
        train_dataset=[{"x": row[:4], "y": row[4:]} for row in rows],
        objective=make_objective(),
        compute_terms=compute_terms,
    )
    assert_same(run(trainer), reference(STEPS * [rows]))


def test_metrics_reach_the_logger_and_the_history(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path))
    trainer = make_trainer(tmp_path, report_to="tensorboard", logging_steps=4)
    metrics, logged = run(trainer)["metrics"], tensorboard_scalars(tmp_path)
    assert list(logged["train/size/weight"]) == [4, 8, 12]
    assert {key: logged[f"train/{key}"][12] for key in metrics} == pytest.approx(last_log(4))
    assert_same({key: trainer.state.log_history[-2][key] for key in metrics}, last_log(4))


def test_bad_wiring_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="Regressor holds none"):
        ObjectiveTrainer(Regressor(), arguments(tmp_path))
    with pytest.raises(ValueError, match="holds several"):
        ObjectiveTrainer(
            Regressor(nn.ModuleList([make_objective(), make_objective()])), arguments(tmp_path)
        )
    with pytest.raises(ValueError, match="got label_smoothing_factor too"):
        ObjectiveTrainer(
            language_model(),
            arguments(tmp_path, label_smoothing_factor=0.1),
            objective=make_objective(),
            compute_terms=dict,
        )
    trainer = make_trainer(tmp_path)
    trainer.compute_terms = lambda outputs, inputs: outputs["pred"].mean()
    with pytest.raises(TypeError, match="compute_terms must return a dict"):
        trainer.train()


def language_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    rest = {
        "resid_pdrop": 0,
        "embd_pdrop": 0,
        "attn_pdrop": 0,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    return GPT2LMHeadModel(GPT2Config(**sizes, **rest))


def train_language_model(folder, steered, size, adapt=lambda trainer: None, **options):
    """Sentences of 1 to 8 tokens, so that micro-batches and ranks have uneven label counts."""
    model = language_model()
    model.loss_type = "ForCausalLM"
    tokens = torch.randint(11, (24, 8))
    labels = tokens.masked_fill(torch.arange(8) > torch.arange(24)[:, None] * 3 % 8, -100)
    data = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
    args = arguments(folder, per_device_train_batch_size=size, logging_steps=1, **options)
    if steered:
        wiring = {"objective": sp.Objective({"lm": 1.0})}
        wiring["compute_terms"] = lambda outputs, inputs: {"lm": outputs.loss}
        trainer = ObjectiveTrainer(model, args, train_dataset=data, **wiring)
    else:
        trainer = Trainer(model, args, train_dataset=data)
    adapt(trainer)
    trainer.train()
    key = "lm/value" if steered else "loss"
    return model.state_dict(), [entry[key] for entry in trainer.state.log_history[:-1]]


@pytest.mark.parametrize("size", [1, 2])  # a micro-batch of one sentence may have no label at all
def test_uneven_token_counts_match_the_stock_trainer(size, tmp_path):
    steered = train_language_model(tmp_path, True, size, gradient_accumulation_steps=8 // size)
    assert_same(steered, train_language_model(tmp_path, False, 8), 1e-5)


class CpuDataParallel(nn.DataParallel):
    """Splits a batch and gathers the outputs as `DataParallel` does on `replicas` GPUs."""

    def __init__(self, module, replicas):
        nn.Module.__init__(self)
        self.module, self.replicas = module, replicas

    def forward(self, **inputs):
        chunks = zip(*(x.chunk(self.replicas) for x in inputs.values()), strict=True)
        parts = [self.module(**dict(zip(inputs, chunk, strict=True))) for chunk in chunks]
        losses, logits = [x.loss for x in parts], [x.logits for x in parts]
        return type(parts[0])(loss=torch.stack(losses), logits=torch.cat(logits))


@pytest.mark.parametrize("replicas", [2, 3, 5, 8])  # one of 8 has no label; 5 get only 4 chunks
def test_replicas_are_pooled_by_their_labels(replicas, tmp_path):
    def replicate(trainer):
        trainer._wrap_model = lambda model, **_: CpuDataParallel(model, replicas)

    steered = train_language_model(tmp_path, True, 8, replicate)
    assert_same(steered, train_language_model(tmp_path, False, 8), 1e-5)


def test_from_pretrained_restores_an_objective_that_the_model_builds(tmp_path):
    class Steered(GPT2LMHeadModel):
        def __init__(self, config):
            super().__init__(config)
            self.objective = sp.Objective({"lm": 1.0, "kl.mean": sp.AtMost(0.1)})

    language_model().save_pretrained(tmp_path / "base")
    model = Steered.from_pretrained(tmp_path / "base").train()
    for _ in range(5):
        model.objective({"lm": torch.tensor(3.0), "kl.mean": torch.tensor(0.7)})
        model.objective.step()
    model.save_pretrained(tmp_path / "tuned")

    loaded = Steered.from_pretrained(tmp_path / "tuned", dtype=torch.bfloat16)
    assert loaded.objective.weights["kl.mean"] > 0
    assert_same(loaded.objective.state_dict(), model.objective.state_dict(), 0)
    plain = GPT2LMHeadModel.from_pretrained(tmp_path / "tuned")
    assert torch.equal(plain.lm_head.weight, model.lm_head.weight)


def train_on_rank(rank, folder, expected, expected_language_model):
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    for route in ("compute_terms", "compute_loss_func", "forward"):
        run(make_trainer(folder / route, route, save_strategy="steps", save_steps=7, **options))
        trainer = make_trainer(folder / route, route, **options)
        assert trainer.args.world_size == 2
        result = run(trainer, folder / route / "checkpoint-7")
        assert_same(result, expected)
        assert_ranks_agree(result["weights"])
    steered = train_language_model(folder, True, 2, gradient_accumulation_steps=2)
    assert_same(steered, expected_language_model, 1e-5)


def test_two_ranks_that_resume_equal_the_joined_batch(tmp_path):
    on_two_ranks(train_on_rank, tmp_path, reference(), train_language_model(tmp_path, False, 8))


def split_sequences_on_rank(rank, folder, expected):
    """Ring attention needs GPUs, so this splits each sequence for a model that has no attention."""

    def split(model, inputs):
        return nullcontext, {key: x.tensor_split([5], 1)[rank] for key, x in inputs.items()}

    class SwitchOn(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):  # after the model is wrapped
            trainer.accelerator.state.parallelism_config = accelerate.ParallelismConfig(cp_size=2)

    trainer = make_trainer(folder)
    sequences = [{"x": rows[:, :4], "labels": rows[:, 4:]} for rows in make_batches()]
    trainer.get_train_dataloader = lambda: DataLoader(sequences)
    trainer._prepare_context_parallel_inputs = split
    trainer.add_callback(SwitchOn)
    assert_same(run(trainer), expected)


def test_context_parallelism_equals_the_whole_sequence(tmp_path):
    on_two_ranks(split_sequences_on_rank, tmp_path, reference())


def test_sequence_parallelism_is_an_error(tmp_path, monkeypatch):
    trainer = make_trainer(tmp_path)
    config = accelerate.ParallelismConfig(sp_size=2)
    monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", config)
    with pytest.raises(ValueError, match="sp_size must be 1, got 2"):
        trainer.compute_loss(trainer.model, dataset(make_batches(1))[0])
