"""`Tune` under the real trainers, against a plain loop that is given the same held-out rows."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, SubsetRandomSampler
from torchmetrics import MeanMetric
from transformers import TrainingArguments

import setpoint as sp
from setpoint.integrations.lightning import ObjectiveCallback
from setpoint.integrations.transformers import ObjectiveTrainer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
STEPS, LR = 32, 0.05


def rows(count, bias):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(count), dtype=torch.float64)
    return torch.cat([x, x[:, :2].sin() + bias], 1)


TRAIN, HELD_OUT = rows(8 * STEPS, bias=0.5), rows(16, bias=0.0)


def make_parts():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).double()
    return net, sp.Objective({"fit": 1.0, "size": sp.Tune()})


def terms_of(pred, labels):
    return {"fit": F.mse_loss(pred, labels), "size": pred.square().mean()}


def outcome(net, objective):
    return objective.weights, nn.utils.parameters_to_vector(net.parameters()).detach()


def plain_loop():
    net, objective = make_parts()
    optimizer = torch.optim.SGD(net.parameters(), LR)
    for batch in TRAIN.split(8):
        optimizer.zero_grad()
        objective(
            terms_of(net(batch[:, :4]), batch[:, 4:]),
            validation=lambda: F.mse_loss(net(HELD_OUT[:, :4]), HELD_OUT[:, 4:]),
        ).backward()
        optimizer.step()
        objective.step()
    assert objective.weights["size"] > 0
    return outcome(net, objective)


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.objective = make_parts()
        self.save_hyperparameters({"inputs": 4})
        self.mean, self.seen = MeanMetric(), []

    def training_step(self, batch):
        return self.objective(terms_of(self.net(batch[:, :4]), batch[:, 4:]))

    def validation_step(self, batch, batch_idx):
        loss = F.mse_loss(self.net(batch[:, : self.hparams.inputs]), batch[:, 4:])
        self.log_dict({"held_out": loss})
        self.mean.update(loss)
        self.seen.append(batch)
        return {"loss": loss}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), LR)


def fit(module, held_out, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    options |= {"max_epochs": 1, "num_sanity_val_steps": 0, "accumulate_grad_batches": 2}
    trainer = L.Trainer(accelerator="cpu", callbacks=[ObjectiveCallback()], **quiet, **options)
    trainer.fit(module, DataLoader(TRAIN, 4), held_out)
    return trainer


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(HELD_OUT, 16),
        DataLoader(torch.cat([HELD_OUT, TRAIN]), 16, sampler=SubsetRandomSampler(range(16))),
        DataLoader([HELD_OUT], None),
    ],
    ids=["rows", "a sampler's rows", "whole batches"],
)
def test_lightning_equals_the_plain_loop_and_its_own_validation_sees_nothing(loader):
    module = Module()
    trainer = fit(module, loader, check_val_every_n_epoch=2)
    assert_close(outcome(module.net, module.objective), plain_loop())
    assert not module.seen and not module.mean.update_count and module.mean.weight == 0
    assert "held_out" not in trainer.callback_metrics

    assert trainer.validate(module, loader, verbose=False)[0]["held_out"] > 0
    assert len(module.seen) == module.mean.update_count == 1


def test_lightning_without_validation_data_or_a_loss_gets_the_remedy():
    class Silent(Module):
        def validation_step(self, batch):
            pass

    with pytest.raises(ValueError, match="Give it a validation loader"):
        fit(Module(), None)
    with pytest.raises(ValueError, match="validation_step must return its loss"):
        fit(Silent(), DataLoader(HELD_OUT, 16))


def test_a_validation_step_that_fails_only_with_grad_names_tune():
    class Collecting(Module):
        def validation_step(self, batch):
            self.net(batch[:, :4]).numpy()

    with pytest.raises(RuntimeError, match=r"numpy.*Tune ran validation_step with grad"):
        fit(Collecting(), DataLoader(HELD_OUT, 16))


class Regressor(nn.Module):
    def __init__(self, net, objective=None):
        super().__init__()
        self.net, self.objective = net, objective

    def forward(self, x, labels=None):
        pred = self.net(x)
        if self.objective is None:
            return {"pred": pred}
        return {"loss": self.objective(terms_of(pred, labels))}


def dataset(data):
    return [{"x": row[:4], "labels": row[4:], "unused": "text"} for row in data]


class Counting(ObjectiveTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        self.collected["rows"].append(len(inputs["x"]))
        return super().compute_loss(model, inputs, *args, **kwargs)


def train(folder, held_out, route="compute_terms", checkpoint=None, **options):
    net, objective = make_parts()
    plain = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant"}
    plain |= {"max_grad_norm": 0, "num_train_epochs": 1, "train_sampling_strategy": "sequential"}
    plain |= {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    plain |= {"per_device_eval_batch_size": 16, "use_cpu": True, "disable_tqdm": True}
    wiring = {
        "compute_terms": lambda outputs, inputs: terms_of(outputs["pred"], inputs["labels"]),
        "compute_loss_func": lambda out, labels, **_: objective(terms_of(out["pred"], labels)),
    }
    trainer = Counting(
        Regressor(net, None if route in wiring else objective),
        TrainingArguments(folder, **plain | options),
        train_dataset=dataset(TRAIN),
        eval_dataset=held_out,
        **{"objective": objective, route: wiring[route]} if route in wiring else {},
    )
    trainer.collected = {"rows": []}
    trainer.train(checkpoint)
    assert trainer.collected["rows"] == [4] * 2 * (12 if checkpoint else STEPS)
    return outcome(net, objective)


@pytest.mark.parametrize("route", ["compute_terms", "compute_loss_func", "forward"])
def test_the_trainer_equals_the_plain_loop(route, tmp_path):
    assert_close(train(tmp_path, dataset(HELD_OUT), route), plain_loop())


def test_the_trainer_resumes_with_the_same_held_out_batches(tmp_path):
    held_out = {"first": dataset(HELD_OUT), "second": dataset(TRAIN)}
    whole = train(tmp_path, held_out, per_device_eval_batch_size=4, save_steps=20)
    checkpoint = str(tmp_path / "checkpoint-20")
    resumed = train(tmp_path, held_out, checkpoint=checkpoint, per_device_eval_batch_size=4)
    assert_close(resumed, whole, rtol=0, atol=0)
    assert whole[0] != plain_loop()[0]


def test_the_trainer_without_an_eval_dataset_gets_the_remedy(tmp_path):
    with pytest.raises(ValueError, match="or an eval_dataset"):
        train(tmp_path, None)
