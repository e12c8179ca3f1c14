"""A VAE with an adversarial loss on its reconstructions, and two optimizers under Lightning."""

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn

import setpoint as sp
from setpoint.integrations.lightning import ObjectiveCallback

from ._data import TRAINING, digits

STEPS, BATCH, CODE = 2000, 100, 8
BUDGET = 8.0  # nats an image
SHARE = 0.5  # latent diffusion's `disc_weight`


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, outputs))


class VAEGAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.encoder, self.decoder = network(64, 2 * CODE), network(CODE, 64)
        self.critic = network(64, 1)

    def forward(self, images):
        """The reconstructions, and the terms of the autoencoder's loss."""
        mean, log_variance = self.encoder(images).chunk(2, 1)
        fakes = self.decoder(mean + (log_variance / 2).exp() * torch.randn_like(mean))
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1).mean() / 2
        adversarial = -self.critic(fakes).mean()
        return fakes, {"error": F.l1_loss(fakes, images), "kl": kl, "adversarial": adversarial}

    def training_step(self, images):
        fakes, terms = self(images)
        autoencoder, critic = self.optimizers()
        self.descend(autoencoder, self.weigh(terms))
        hinges = (1 - self.critic(images)).relu() + (1 + self.critic(fakes.detach())).relu()
        self.descend(critic, hinges.mean())

    def descend(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        parts = [*self.encoder.parameters(), *self.decoder.parameters()], self.critic.parameters()
        return [torch.optim.Adam(x, 2e-3, (0.5, 0.9), fused=True) for x in parts]


class AdaptiveWeight(VAEGAN):
    """Latent diffusion's (Rombach et al., 2022): a constant KL weight, and VQGAN's other weight."""

    def __init__(self, beta):
        super().__init__()
        self.beta = beta

    def weigh(self, terms):
        error, adversarial = (
            torch.autograd.grad(terms[name], self.decoder[-1].weight, retain_graph=True)[0].norm()
            for name in ("error", "adversarial")
        )
        weight = SHARE * (error / (adversarial + 1e-4)).clamp(max=1e4)
        return terms["error"] + self.beta * terms["kl"] + weight * terms["adversarial"]


class Steered(VAEGAN):
    def __init__(self):
        super().__init__()
        rules = {"error": 1.0, "kl": sp.AtMost(BUDGET), "adversarial": sp.Share(SHARE)}
        self.objective = sp.Objective(rules)

    def weigh(self, terms):
        return self.objective(terms, at=self.decoder[-1].weight)


ARMS = {
    "VQGAN's weight, and 0.001 on the KL": lambda: AdaptiveWeight(0.001),
    "VQGAN's weight, and 0.0046 on the KL": lambda: AdaptiveWeight(0.0046),
    "**`Share` and `AtMost(8.0)`**": Steered,
}


def frechet_distance(first, second):
    """Between the Gaussians that fit two sets of images, in pixels."""
    a, b = first.T.double().cov(), second.T.double().cov()
    overlap = torch.linalg.eigvals(a @ b).real.clamp(min=0).sqrt().sum()
    return ((first.mean(0) - second.mean(0)).square().sum() + (a + b).trace() - 2 * overlap).item()


def run(arm, seed, steps=STEPS):
    torch.manual_seed(seed)
    images, model = digits()[0], ARMS[arm]()
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=1,
        barebones=True,
        callbacks=[ObjectiveCallback()] if isinstance(model, Steered) else [],
    )
    trainer.fit(model, iter(images[torch.randint(TRAINING, (steps, BATCH))]))
    with torch.no_grad():
        held_out = images[TRAINING:].repeat(10, 1)
        samples = model.decoder(torch.randn(len(held_out), CODE))
        return {
            "KL": model(images[:TRAINING])[1]["kl"].item(),
            "Test error": model(held_out)[1]["error"].item(),
            "Samples' Fréchet distance": frechet_distance(samples, held_out),
        }
