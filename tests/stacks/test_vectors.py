"""Vector goals, `Controller` and changed terms, in each stack."""

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import TrainingArguments

import setpoint as sp
from setpoint.integrations.lightning import ObjectiveCallback
from setpoint.integrations.transformers import ObjectiveTrainer
from tests.stacks.problem import LR, assert_same, make_batches, make_model, outcome, train
from tests.stacks.ranks import assert_ranks_agree, on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def make_objective(order=1, **more):
    groups = sp.AtMost(0.1, shape=3, initial_weight=0.1)
    rules = {"groups": groups, "fit": 1.0, "pair": sp.Hold([1.0, 2.0], initial_weight=0.1)}
    return sp.Objective(dict(list((rules | more).items())[::order]))


def terms_of(pred, rows):
    """The first of the three groups is rare."""
    errors = (pred[:, 0] - rows[:, 4]).square()
    members = F.one_hot((rows[:, 0] > -1.5).long() + (rows[:, 0] > 0), 3).double()
    counts = members.sum(0)
    return {
        "fit": sp.Term(errors.mean(), count=len(rows)),
        "groups": sp.Term(errors @ members / counts.clamp(min=1), count=counts),
        "pair": sp.Term(torch.stack([pred.mean(), pred.square().mean()]), count=len(rows)),
    }


def plain_loop(wrap=lambda loss_of: loss_of):
    model, objective = make_model(), make_objective()
    loss_of = wrap(lambda rows: objective(terms_of(model(rows[:, :4]), rows)))
    result = train(model, objective, make_batches(), loss_of)
    assert (result["weights"]["groups"] != 0.1).all()
    return result


def test_a_whole_compiled_step_trains_like_eager_and_compiles_once():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    assert_same(plain_loop(torch.compile(backend=counter, fullgraph=True)), plain_loop())
    assert sum(len(module.graph.nodes) > 1 for module in counter.graphs) == 1


def test_a_compiled_objective_survives_absence_and_a_new_target():
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    objective = make_objective()
    fast = torch.compile(objective, backend=counter, fullgraph=True)
    for step in range(4):
        groups = sp.Term(torch.tensor([1.0, torch.nan, 1.0]), None, torch.tensor([1, 0, step]))
        total = fast({"fit": torch.tensor(1.0), "groups": groups, "pair": None})
        assert total.item() == pytest.approx(1.2 if step else 1.1)
        objective.step()
        objective.set_target("groups", 1.0 + step)
    assert counter.frame_count == 1


def on_each_rank(rank):
    # The ranks' halves pool to the whole batch, whatever the order of their rules.
    model, split, whole = make_model(), make_objective(1 - 2 * rank), make_objective()
    for rows in make_batches():
        own = rows.split([3, 13])[rank]
        split(terms_of(model(own[:, :4]), own))
        whole(terms_of(model(rows[:, :4]), rows))
        split.step()
        whole.step()
    assert_same(split.weights, whole.weights)

    wrapped = DistributedDataParallel(model)
    objective = make_objective(groups=sp.AtMost(0.1, shape=3))
    batches = make_batches(30).chunk(2, 1)[rank]
    train(model, objective, batches, lambda x: objective(terms_of(wrapped(x[:, :4]), x)))
    assert objective.weights["groups"].any()
    assert_ranks_agree(objective.weights["groups"].tolist())
    assert_ranks_agree(objective.state_dict()["checksum"].item())

    alone = [dist.new_group([each]) for each in range(2)][rank]
    goal = sp.AtMost(1.0, initial_weight=1.0)
    pooled, single = sp.Controller(goal), sp.Controller(goal, process_group=alone)
    for values, mean in 5 * [((1.0, 3.0), 2.0), ((None, 1.5), 1.5), ((None, None), None)]:
        assert pooled.update(values[rank]) == single.update(mean)
    assert pooled.weight > 1


def test_two_ranks_hold_the_same_weights():
    on_two_ranks(on_each_rank)


class Module(L.LightningModule):
    def __init__(self, inside, **more):
        super().__init__()
        self.net, self.more = make_model(), more
        (setattr if inside else object.__setattr__)(self, "objective", make_objective(**more))
        self.callback = ObjectiveCallback(None if inside else self.objective)

    def training_step(self, rows):
        pred = self.net(rows[:, :4])
        return self.objective(terms_of(pred, rows) | dict.fromkeys(self.more, pred.mean()))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=LR)

    def fit(self, folder, epochs, ckpt_path=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        callbacks = [self.callback, ModelCheckpoint(folder, "last")]
        trainer = L.Trainer(callbacks=callbacks, max_epochs=epochs, accelerator="cpu", **quiet)
        trainer.fit(self, DataLoader(list(make_batches()), batch_size=None), ckpt_path=ckpt_path)
        return trainer


@pytest.mark.filterwarnings("ignore:Be aware", "ignore:Found keys")
@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
def test_lightning_logs_a_vector_goal_and_resumes_with_another_term(inside, tmp_path):
    first = Module(inside)
    logged = first.fit(tmp_path, 1).callback_metrics
    assert_same(outcome(first.net, first.objective), plain_loop())
    assert logged["groups/active"] == 3

    second = Module(inside, new=sp.AtMost(100.0))
    second.strict_loading = False
    second.fit(tmp_path / "second", 2, tmp_path / "last.ckpt")
    straight = Module(inside)
    straight.fit(tmp_path / "straight", 2)
    assert_same(second.objective.weights, straight.objective.weights | {"new": 0.0})


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_model()

    def forward(self, rows):
        return {"pred": self.net(rows[:, :4])}


def test_the_trainer_logs_a_vector_goal_and_resumes_with_another_term(tmp_path):
    def make_trainer(strict_loading=True, **more):
        options = {"optim": "sgd", "learning_rate": LR, "lr_scheduler_type": "constant"}
        options |= {"max_grad_norm": 0, "num_train_epochs": 1, "per_device_train_batch_size": 16}
        options |= {"use_cpu": True, "save_steps": 6, "logging_steps": 1, "disable_tqdm": True}
        return ObjectiveTrainer(
            Regressor(),
            TrainingArguments(tmp_path, **options),
            train_dataset=[{"rows": row} for row in make_batches().flatten(0, 1)],
            objective=make_objective(**more),
            compute_terms=lambda out, x: terms_of(out["pred"], x["rows"]) | dict.fromkeys(more),
            strict_loading=strict_loading,
        )

    first, checkpoint = make_trainer(), str(tmp_path / "checkpoint-6")
    first.train()
    last_log, latest = first.state.log_history[11], first.loss_objective.metrics()
    assert last_log["groups/value"] == latest["groups/value"]
    with pytest.raises(ValueError, match="strict=False"):
        make_trainer(new=sp.AtMost(1.0)).train(checkpoint)
    second = make_trainer(strict_loading=False, new=sp.AtMost(1.0))
    second.train(checkpoint)
    assert_same(second.loss_objective.weights, first.loss_objective.weights | {"new": 0.0})


def test_the_trainer_measures_a_built_in_loss_by_its_own_count(tmp_path):
    rows = make_batches()[0]

    def terms(out, x):
        pred, target = out["pred"][:, 0], x["rows"][:, 4]
        is_rare = torch.isin(target, rows[:3, 4])  # three rows, so some micro-batch has none
        return {"fit": pred.square().mean(), "rare": sp.losses.l1_loss(pred, target, mask=is_rare)}

    model = Regressor()
    expected = (model(rows)["pred"][:3, 0] - rows[:3, 4]).abs().mean().item()
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "max_steps": 1}
    trainer = ObjectiveTrainer(
        model,
        TrainingArguments(tmp_path, use_cpu=True, save_strategy="no", disable_tqdm=True, **options),
        train_dataset=[{"rows": row} for row in rows],
        objective=sp.Objective({"fit": 1.0, "rare": sp.AtMost(0.1)}),
        compute_terms=terms,
    )
    trainer.train()
    assert trainer.loss_objective.metrics()["rare/value"] == pytest.approx(expected)
