"""Autoencoders, adversarial networks and variational weights."""

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import FORMULA, bug


def _latents_and_codes():
    z = torch.randn(4, 6, 6, 8)
    return z.requires_grad_(), (z.detach() + 0.3 * torch.randn_like(z)).requires_grad_()


def _the_encoder_is_pulled_harder(loss, z, z_q):
    on_encoder, on_codebook = triggers.gradients(loss, z, z_q)
    return on_encoder.norm() > on_codebook.norm()


@bug(
    "https://github.com/CompVis/taming-transformers/issues/57",
    "The commitment weight multiplies the codebook's term, and not the encoder's.",
    FORMULA,
    batch=_latents_and_codes,
    trigger=_the_encoder_is_pulled_harder,
)
def vqgan_commitment(fixed):
    def loss(z, z_q, beta=0.25):
        commitment, codebook = F.mse_loss(z, z_q.detach()), F.mse_loss(z_q, z.detach())
        return beta * commitment + codebook if fixed else commitment + beta * codebook

    return loss


def _critic_and_samples():
    nn = torch.nn
    critic = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.SiLU(), nn.Linear(16, 1))
    return critic, 2 * torch.rand(8, 1, 8, 8) - 1, torch.randn(8, 1, 8, 8).tanh().requires_grad_()


def _a_slope_of_one(_, real, fake):
    return lambda images: images.flatten(1).sum(1, keepdim=True) / 8, real, fake


@bug(
    "https://github.com/eriklindernoren/PyTorch-GAN/issues/20",
    "The gradient penalty takes a norm for each pixel, where it should take one for each image.",
    FORMULA,
    batch=_critic_and_samples,
    trigger=triggers.stays_high_on(_a_slope_of_one),
)
def gradient_penalty(fixed):
    def loss(critic, real_samples, fake_samples):
        share = torch.rand_like(real_samples[:, :1, :1, :1])
        between = (share * real_samples + (1 - share) * fake_samples).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return ((slope.flatten(1) if fixed else slope).norm(dim=1) - 1).square().mean()

    return loss


def _is_not_the_divergence_of_the_weights(loss, mu, logvar):
    normal = torch.distributions.Normal
    exact = torch.distributions.kl_divergence(normal(mu, (logvar / 2).exp()), normal(0.0, 1.0))
    return not torch.allclose(loss(mu, logvar), exact.sum())


@bug(
    "https://github.com/KarenUllrich/Tutorial_BayesianCompressionForDL/issues/1",
    "The KL term of a convolution's weights reads their log-variance as a log-deviation.",
    FORMULA,
    batch=lambda: (
        (0.2 * torch.randn(6, 3, 3, 3)).requires_grad_(),
        (0.5 * torch.randn(6, 3, 3, 3) - 6).requires_grad_(),
    ),
    trigger=_is_not_the_divergence_of_the_weights,
)
def bayesian_convolution(fixed):
    def loss(weight_mu, weight_logvar):
        log_variance = weight_logvar if fixed else 2 * weight_logvar
        return (weight_mu.square() + log_variance.exp() - log_variance - 1).sum() / 2

    return loss
