"""`ObjectiveCallback` under a real Lightning `Trainer`, against the plain loop."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import setpoint as sp
from setpoint.integrations.lightning import ObjectiveCallback
from tests.stacks.logs import tensorboard_scalars
from tests.stacks.problem import (
    LR,
    STEPS,
    assert_same,
    last_log,
    make_batches,
    make_model,
    make_objective,
    measure,
    outcome,
    reference,
)
from tests.stacks.ranks import assert_ranks_agree, on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
placements = pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])


class Module(L.LightningModule):
    def __init__(self, inside=True):
        super().__init__()
        self.net, self.lr = make_model(), LR
        # Going around `nn.Module.__setattr__` keeps the objective out of the submodules.
        (setattr if inside else object.__setattr__)(self, "objective", make_objective())
        self.callback = ObjectiveCallback(None if inside else self.objective)

    def training_step(self, rows):
        return self.objective(measure(self.net, rows))

    def validation_step(self, rows):
        self.objective(measure(self.net, rows))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


def loader(batches):
    return DataLoader(list(batches), batch_size=None)


def make_trainer(module, callbacks=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"max_epochs": 1, "accelerator": "cpu", "enable_checkpointing": bool(callbacks)}
    return L.Trainer(callbacks=[module.callback, *callbacks], **quiet | defaults | options)


def fit(module, batches, ckpt_path=None, **options):
    trainer = make_trainer(module, **options)
    trainer.fit(module, loader(batches), loader(10 * make_batches(2)), ckpt_path=ckpt_path)
    return outcome(module.net, module.objective)


@placements
def test_it_equals_the_plain_loop_whatever_validation_sees(inside):
    assert_same(fit(Module(inside), make_batches(), val_check_interval=2), reference())


def test_four_micro_batches_equal_one_batch():
    parts = make_batches().reshape(-1, 4, 5)
    assert_same(fit(Module(), parts, accumulate_grad_batches=4, val_check_interval=3), reference())


def test_a_short_last_window_is_one_step():
    result = fit(Module(), make_batches(5), accumulate_grad_batches=3, max_epochs=3)
    assert result["steps"] == 6


@placements
def test_a_checkpoint_from_the_middle_of_an_epoch_resumes(inside, tmp_path):
    parts = make_batches().reshape(-1, 8, 5)
    options = {"accumulate_grad_batches": 2, "max_steps": STEPS}
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=7)
    fit(Module(inside), parts, callbacks=[saver], **options)
    # Lightning starts a plain loader again from its first batch.
    resumed = fit(Module(inside), parts.roll(-14, 0), tmp_path / "step=7.ckpt", **options)
    assert_same(resumed, reference())


@placements
def test_a_checkpoint_from_the_end_of_an_epoch_resumes(inside, tmp_path):
    batches = make_batches(4)
    fit(Module(inside), batches, callbacks=[ModelCheckpoint(tmp_path, "last")], max_epochs=2)
    resumed = fit(Module(inside), batches, tmp_path / "last.ckpt", max_epochs=3)
    assert_same(resumed, reference(batches.repeat(3, 1, 1)))


def test_a_checkpoint_without_the_objective_warns(tmp_path):
    fit(Module(inside=False), make_batches(4), callbacks=[ModelCheckpoint(tmp_path, "last")])
    module = Module(inside=False)
    module.callback.prefix = "renamed/"
    with pytest.warns(sp.SetpointWarning, match="the objective is not restored"):
        fit(module, make_batches(4), tmp_path / "last.ckpt", max_epochs=2)


@placements
def test_the_learning_rate_finder_leaves_no_trace(inside, tmp_path):
    module = Module(inside)
    trainer = make_trainer(module, default_root_dir=tmp_path)
    Tuner(trainer).lr_find(module, loader(make_batches()), num_training=8, update_attr=False)
    assert_same(module.objective.state_dict(), make_objective().state_dict(), 0)


def test_lbfgs_is_one_step_for_all_its_closure_calls():
    class Quasi(Module):
        calls = 0

        def training_step(self, rows):
            self.calls += 1
            return super().training_step(rows)

        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=3)

    module = Quasi()
    assert fit(module, make_batches(4))["steps"] == 4 < module.calls


@pytest.mark.parametrize("use_pl_optimizer", [True, False])
def test_two_optimizers_are_one_step(use_pl_optimizer):
    class Manual(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, rows, index):
            self.manual_backward(super().training_step(rows) / 2)
            for optimizer in self.optimizers(use_pl_optimizer) if index % 2 else ():
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[i].parameters(), lr=LR) for i in (0, 2)]

    assert_same(fit(Manual(), make_batches().reshape(-1, 8, 5)), reference())


def test_an_optimizer_inside_the_training_step_is_not_a_step():
    class Searching(Module):
        def training_step(self, rows):
            torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1).step()
            return super().training_step(rows)

    parts = make_batches().reshape(-1, 8, 5)
    assert_same(fit(Searching(), parts, accumulate_grad_batches=2), reference())


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_is_not_a_step(fused):
    class Scaled(Module):
        def configure_optimizers(self):
            self.optimizer = torch.optim.Adam(self.parameters(), fused=fused)
            return self.optimizer

    module, scaler = Scaled().float(), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    scaler.get_scale = lambda: pytest.fail("get_scale() waits for the device")
    plugin = MixedPrecision("16-mixed", "cpu", scaler)
    result = fit(module, make_batches().float(), plugins=plugin, limit_val_batches=0)
    assert 0 < result["steps"] == module.optimizer.state[module.net[0].weight]["step"] < STEPS


def test_true_bfloat16_does_not_round_the_weights():
    weight = fit(Module(), make_batches(), precision="bf16-true")["weights"]["size"]
    assert weight > 0 and weight != torch.tensor(weight).bfloat16().item()


def test_an_objective_left_in_eval_mode_still_steers():
    assert_same(fit(Module().eval(), make_batches()), reference())


def test_metrics_reach_the_logger_at_its_own_interval(tmp_path):
    logger = TensorBoardLogger(tmp_path)
    parts = make_batches().reshape(-1, 8, 5)
    result = fit(Module(), parts, logger=logger, log_every_n_steps=4, accumulate_grad_batches=2)
    logged = tensorboard_scalars(logger.log_dir)
    assert list(logged["size/weight"]) == [3, 7, 11]
    assert {key: logged[key][11] for key in result["metrics"]} == pytest.approx(last_log(4))


def test_several_objectives_are_stepped_and_logged_apart():
    module = Module()
    module.other = sp.Objective({"fit": 3.0})
    trainer = make_trainer(module, limit_val_batches=0)
    trainer.fit(module, loader(make_batches(3)))
    assert module.other.report().steps == module.objective.report().steps == 3
    assert trainer.callback_metrics["other/fit/weight"] == 3
    assert trainer.callback_metrics["objective/fit/weight"] == 1


def test_a_missing_or_wrong_objective_is_an_error():
    module = Module(inside=False)
    module.callback = ObjectiveCallback()
    with pytest.raises(ValueError, match="Module holds none"):
        fit(module, make_batches(1))
    with pytest.raises(TypeError, match="must be an Objective, got dict"):
        ObjectiveCallback({"fit": 1.0})


def fit_on_rank(rank, inside, folder, expected):
    options = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}
    halves = make_batches(4).chunk(2, 1)[rank]
    saver = ModelCheckpoint(folder, "last")
    fit(Module(inside), halves, callbacks=[saver], max_epochs=2, **options)
    result = fit(Module(inside), halves, folder / "last.ckpt", max_epochs=3, **options)
    assert_same(result, expected)
    assert_ranks_agree(result["weights"])


@placements
def test_two_ranks_that_resume_equal_the_joined_batch(inside, tmp_path):
    on_two_ranks(fit_on_rank, inside, tmp_path, reference(make_batches(4).repeat(3, 1, 1)))


class WithMomentum(Module):
    """`ModelParallelStrategy` cannot resume an optimizer that has no state."""

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=LR, momentum=0.5)


class Sharded(WithMomentum):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def fit_sharded_on_rank(rank, folder, expected):
    halves = make_batches(4).chunk(2, 1)[rank]
    for inside, distributed in [(True, False), (True, True), (False, False)]:
        saver = ModelCheckpoint(folder / f"{inside}-{distributed}", "last")
        for epochs, callbacks in [(2, [saver]), (3, [])]:
            strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=distributed)
            options = {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
            options |= {"callbacks": callbacks, "max_epochs": epochs, "limit_val_batches": 0}
            result = fit(Sharded(inside), halves, saver.best_model_path or None, **options)
        assert_same(result, expected)

    module, strategy = Sharded(), ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
    module.callback = L.Callback()
    fit(module, halves, folder / "True-False" / "last.ckpt", **options | {"strategy": strategy})
    with pytest.warns(sp.SetpointWarning, match="but not the objective"):
        module.objective.step()


@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 does not run on a CPU")
def test_the_model_parallel_strategy_resumes_from_a_whole_or_sharded_checkpoint(tmp_path):
    on_two_ranks(fit_sharded_on_rank, tmp_path, fit(WithMomentum(), make_batches(4), max_epochs=3))
