"""Policy gradients."""

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import FORMULA, bug
from benchmarks.checks.real._shared import output


def _masked_mean(values, mask):
    return (values * mask).sum() / (mask.sum() + 1e-8)


def _clipped_surrogate(log_ratio, advantages, clip=0.2):
    ratio = log_ratio.exp()
    return torch.max(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip))


def _responses():
    """Log-probabilities now and at sampling, an advantage for each response, and the mask."""
    mask = shared.right_padding()
    return *shared.token_log_probs(), torch.randn(4, 1) * mask, mask


@bug(
    "https://github.com/verl-project/verl/issues/2506",
    "The advantages are passed as the response mask, so the real mask is never used.",
    ["mask-leak"],
    batch=_responses,
    trigger=triggers.changes_with(lambda new, old, gain, mask: (new, old, gain + 1 - mask, mask)),
)
def verl_policy_gradient(fixed):
    def loss(log_prob, old_log_prob, advantages, response_mask):
        return _masked_mean(-log_prob * advantages, response_mask if fixed else advantages)

    return loss


def _responses_with_reference():
    new, old, advantages, mask = _responses()
    return new, old, old + 0.1 * torch.randn_like(old), advantages, mask


@bug(
    "https://github.com/Unakar/Logic-RL/issues/58",
    "The KL term is subtracted, so the policy is paid to leave its reference.",
    ["wrong-optimum"],
    batch=_responses_with_reference,
    trigger=triggers.rises_on(lambda new, old, _, *rest: (new, old, new.detach(), *rest)),
)
def logic_rl_divergence(fixed):
    def loss(log_prob, old_log_prob, ref_log_prob, advantages, response_mask, kl_loss_coef=0.001):
        surrogate = _clipped_surrogate(log_prob - old_log_prob, advantages)
        gap = ref_log_prob - log_prob
        divergence = (gap.exp() - gap - 1).clamp(-10, 10)
        penalty = kl_loss_coef * _masked_mean(divergence, response_mask)
        return _masked_mean(surrogate, response_mask) + (penalty if fixed else -penalty)

    return loss


def _rollout():
    """Log-probabilities of the actions, values, old log-probabilities, advantages and returns."""
    old = -0.5 - 2 * torch.rand(32)
    new = (old + 0.2 * torch.randn(32)).requires_grad_()
    return new, output(32), old, torch.randn(32), torch.randn(32)


@bug(
    "https://github.com/DLR-RM/stable-baselines3/pull/130",
    "The estimate of the entropy is added with the wrong sign, so exploring is punished.",
    FORMULA,
    batch=_rollout,
    trigger=triggers.rises_on(lambda new, values, old, *rest: (new - 1, values, old - 1, *rest)),
)
def stable_baselines_entropy(fixed):
    def loss(log_prob, values, old_log_prob, advantages, returns, ent_coef=0.01, vf_coef=0.5):
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        policy = _clipped_surrogate(log_prob - old_log_prob, advantages).mean()
        entropy_loss = log_prob.mean() if fixed else -log_prob.mean()
        return policy + ent_coef * entropy_loss + vf_coef * F.mse_loss(returns, values)

    return loss


def _rewards_a_step_past_the_clip(loss, new, values, old, advantages, returns):
    near, far = (loss(old + step, values, old, advantages.abs(), returns) for step in (1, 2))
    return far < near


@bug(
    "https://github.com/jvmncs/safe-grid-agents/pull/28",
    "The minus sign is inside PPO's minimum, which then takes the more hopeful objective.",
    FORMULA,
    batch=_rollout,
    trigger=_rewards_a_step_past_the_clip,
)
def safe_grid_clipping(fixed):
    def loss(log_probs, state_values, log_probs_old, adv, returns, clipping=0.2):
        ratio = (log_probs - log_probs_old).exp()
        plain, clipped = (
            (adv * r).mean() for r in (ratio, ratio.clamp(1 - clipping, 1 + clipping))
        )
        policy = -torch.min(plain, clipped) if fixed else torch.min(-plain, -clipped)
        return policy + F.mse_loss(state_values, returns)

    return loss
