"""A rule that measures gradients needs no manual optimisation."""

import lightning
import pytest
import torch

import setpoint as sp
from setpoint.integrations.lightning import ObjectiveCallback


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)
        self.objective = sp.Objective({"small": 1.0, "large": sp.Share(0.25)})

    def training_step(self, batch):
        output = self.layer(batch)
        terms = {"small": output[:, 0].abs().mean(), "large": 1e4 * output[:, 1].abs().mean()}
        return self.objective(terms, at=output)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def test_terms_at_scales_1_and_10000_under_automatic_optimisation():
    module = Module()
    trainer = lightning.Trainer(
        accelerator="cpu",
        precision="bf16-mixed",
        max_epochs=1,
        accumulate_grad_batches=2,
        callbacks=[ObjectiveCallback()],
        barebones=True,
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(128, 3), batch_size=8))
    assert module.objective.weights["large"] == pytest.approx(0.25e-4, rel=0.01)
