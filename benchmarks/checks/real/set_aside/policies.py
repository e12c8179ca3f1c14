"""Control and imitation."""

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import FORMULA, bug
from benchmarks.checks.real._shared import output


def _transitions():
    """Both critics' values, the replayed step, and the policy and target critics after it."""
    step = torch.randint(4, (16, 1)), torch.randn(16, 1), shared.binary(16, 1, share=0.2)
    after = torch.randn(16, 4).softmax(1), torch.randn(16, 4), torch.randn(16, 4)
    return output(16, 4), output(16, 4), *step, *after


def _true_values_still_cost(loss, q1, q2, action, reward, done, *_):
    """A certain policy that earns 1 at each step for ever has a value of 1 / (1 - 0.99)."""
    q, policy = torch.full_like(q1, 100), F.one_hot(action[:, 0], 4).float()
    return loss(q, q, action, torch.ones_like(reward), 0 * done, policy, q, q) > 1e-3


@bug(
    "https://github.com/p-christ/Deep-Reinforcement-Learning-Algorithms-with-PyTorch/issues/54",
    "The next values are weighted by the policy and then averaged, where they should be summed.",
    FORMULA,
    batch=_transitions,
    trigger=_true_values_still_cost,
)
def discrete_soft_critic(fixed):
    def loss(qf1, qf2, action, reward, done, next_probs, qf1_next, qf2_next, alpha=0.2):
        with torch.no_grad():
            log_probs = (next_probs + 1e-8 * (next_probs == 0)).log()
            weighted = next_probs * (torch.min(qf1_next, qf2_next) - alpha * log_probs)
            value = weighted.sum(1) if fixed else weighted.mean(1)
            target = reward + (1 - done) * 0.99 * value[:, None]
        return sum(F.mse_loss(q.gather(1, action), target) for q in (qf1, qf2))

    return loss


def _action_chunks():
    """Predicted actions, and a batch whose chunks repeat their last action past the episode."""
    is_pad = shared.right_padding() == 0
    last = torch.minimum(torch.arange(12), (~is_pad).sum(1, keepdim=True) - 1)
    action = torch.randn(4, 12, 6).take_along_dim(last[..., None], 1)
    return output(4, 12, 6), {"action": action, "action_is_pad": is_pad}


def _with_more_padding(actions_hat, batch):
    actions_hat, action = triggers.repeated(actions_hat, batch["action"])
    is_pad = torch.cat([batch["action_is_pad"], torch.ones_like(batch["action_is_pad"])])
    return actions_hat, {"action": action, "action_is_pad": is_pad}


@bug(
    "https://github.com/huggingface/lerobot/pull/3442",
    "Steps past the end of an episode add nothing to the error, and still count in its mean.",
    ["mask-leak"],
    batch=_action_chunks,
    trigger=triggers.changes_with(_with_more_padding),
)
def lerobot_padded_steps(fixed):
    def loss(actions_hat, batch):
        valid = ~batch["action_is_pad"][..., None]
        error = F.l1_loss(batch["action"], actions_hat, reduction="none") * valid
        if not fixed:
            return error.mean()
        return error.sum() / (valid.sum() * error.shape[-1]).clamp(min=1)

    return loss


def _velocities_of_chunks():
    """The predicted and the true velocity of flow matching, and the rest of the batch."""
    return (
        output(4, 12, 6),
        torch.randn(4, 12, 6),
        {"extra.action_is_pad": shared.right_padding() == 0},
    )


@bug(
    "https://github.com/open-edge-platform/physical-ai-studio/pull/873",
    "The padding mask is looked up under a misspelt key, so it is never applied.",
    ["mask-leak"],
    batch=_velocities_of_chunks,
    trigger=triggers.changes_with(
        lambda v, u, batch: (v, u + batch["extra.action_is_pad"][..., None], batch)
    ),
)
def smolvla_mask_key(fixed):
    def loss(v_t, u_t, batch):
        error = F.mse_loss(u_t, v_t, reduction="none")
        is_pad = batch.get("extra.action_is_pad" if fixed else "extra.actions_id_pad")
        if is_pad is None:
            return error.mean()
        valid = ~is_pad[..., None]
        return (error * valid).sum() / (valid.sum() * error.shape[-1]).clamp(min=1)

    return loss


def _velocities_of_padded_joints():
    """Noise minus the actions of six joints, which are padded with zeros to sixteen."""
    return output(4, 10, 16), torch.randn(4, 10, 16) - F.pad(torch.randn(4, 10, 6), (0, 10))


@bug(
    "https://github.com/huggingface/lerobot/pull/3133",
    "The error is cropped to the padded number of joints, so joints that do not exist count.",
    ["mask-leak"],
    batch=_velocities_of_padded_joints,
    trigger=triggers.changes_with(lambda v, u: (v + (torch.arange(16) >= 6), u)),
)
def lerobot_padded_joints(fixed):
    def loss(v_t, u_t, action_dim=6, max_action_dim=16):
        error = F.mse_loss(u_t, v_t, reduction="none")
        return error[..., : action_dim if fixed else max_action_dim].mean()

    return loss
