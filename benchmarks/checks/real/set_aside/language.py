"""Language models, preferences and rewards."""

from typing import NamedTuple

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import FORMULA, bug
from benchmarks.checks.real._shared import output


def _next_tokens_still_cost(loss, _, ids):
    return loss(20.0 * F.one_hot(ids.roll(-1, 1), 20), ids).mean() > 1e-3


@bug(
    "https://github.com/huggingface/transformers/issues/3711",
    "Transformer-XL's labels are the input ids and are not shifted, so it learns to copy.",
    ["wrong-optimum"],
    batch=lambda: (output(4, 12, 20), torch.randint(20, (4, 12))),
    trigger=_next_tokens_still_cost,
)
def transformer_xl_shift(fixed):
    def loss(logits, labels):
        if fixed:
            logits, labels = logits[:, :-1], labels[:, 1:]
        return -logits.log_softmax(-1).gather(2, labels[..., None]).squeeze(2)

    return loss


@bug(
    "https://github.com/MakazhanAlpamys/Soup/issues/723",
    "Log-ratios are centred over the batch before the mask is applied, so padding moves them.",
    ["mask-leak"],
    batch=lambda: (*shared.token_log_probs(), torch.randn(4), shared.right_padding()),
    trigger=triggers.changes_with(lambda new, old, gain, mask: (new + mask - 1, old, gain, mask)),
)
def soup_sequence_policy(fixed):
    def loss(logp_new, logp_old, advantages, completion_mask, delta=0.2):
        log_ratio, mask = logp_new - logp_old, completion_mask
        if not fixed:
            each = -(log_ratio - log_ratio.mean(0)).exp() * advantages[:, None]
            return (each * mask).sum() / mask.sum().clamp(min=1)
        lengths = mask.sum(1)
        ratio = ((log_ratio * mask).sum(1) / lengths.clamp(min=1)).exp()
        each = -torch.min(ratio * advantages, ratio.clamp(1 - delta, 1 + delta) * advantages)
        return (each * (lengths > 0)).sum() / (lengths > 0).sum().clamp(min=1)

    return loss


class _Scored(NamedTuple):
    input_ids: torch.Tensor
    rewards: torch.Tensor


def _chosen_and_rejected():
    """Two answers to each prompt of four tokens, padded with GPT-2's end of text."""
    prompt, mask = torch.randint(50256, (4, 4)), shared.right_padding()
    return tuple(
        _Scored(
            torch.cat([prompt, torch.randint(50256, (4, 8))], 1).masked_fill(kept == 0, 50256),
            output(4, 12),
        )
        for kept in (mask, mask.flip(0))
    )


def _with_identical_pairs(chosen, rejected):
    return tuple(
        _Scored(*(torch.cat(pair) for pair in zip(side, chosen, strict=True)))
        for side in (chosen, rejected)
    )


@bug(
    "https://github.com/pytorch/rl/pull/3886",
    "Pairs of identical answers are skipped, and still count in the mean.",
    ["mask-leak", "batch-dependence"],
    batch=_chosen_and_rejected,
    trigger=triggers.changes_with(_with_identical_pairs),
)
def torchrl_reward_pairs(fixed):
    def loss(chosen_batch, rejected_batch, pad_token_id=50256):
        def length(ids):
            padding = (ids == pad_token_id).nonzero()
            return padding[0].item() if len(padding) else len(ids)

        margins, terms = chosen_batch.rewards - rejected_batch.rewards, []
        for i, margin in enumerate(margins):
            chosen, rejected = chosen_batch.input_ids[i], rejected_batch.input_ids[i]
            differences = (chosen != rejected).nonzero()
            if len(differences):
                answer = slice(differences[0].item(), max(length(chosen), length(rejected)))
                terms.append(-F.logsigmoid(margin[answer]).mean())
        if not terms:
            return margins.sum() * 0
        return sum(terms) / len(terms if fixed else margins)

    return loss


def _preference_pairs():
    """Logits, token ids and the mask of the chosen answers, and then of the rejected ones."""
    logits, ids, mask = shared.padded_text()
    return *shared.padded_text(), logits, ids.flip(0), mask.flip(0)


def _length_alone_is_a_preference(loss, chosen, ids, mask, _, *rejected):
    """With uniform logits, every token of both answers is equally likely."""
    uniform = torch.zeros_like(chosen)
    equal = loss(uniform, ids, mask, uniform, ids, mask)
    return not torch.allclose(equal, loss(uniform, ids, mask, uniform, *rejected))


@bug(
    "https://github.com/natolambert/rlhf-book/pull/243",
    "ORPO's odds come from summed log-probabilities, not their means, so length decides them.",
    FORMULA,
    batch=_preference_pairs,
    trigger=_length_alone_is_a_preference,
)
def orpo_odds(fixed):
    def total_and_count(logits, ids, mask):
        each = logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None]).squeeze(2)
        return (each * mask[:, 1:]).sum(1), mask[:, 1:].sum(1).clamp(min=1)

    def log_odds(total, count):
        log_p = (total / count if fixed else total).float().clamp(max=-1e-6)
        return log_p - (-log_p.expm1()).log()

    def loss(chosen_logits, chosen_ids, chosen_mask, rejected_logits, rejected_ids, rejected_mask):
        total, count = total_and_count(chosen_logits, chosen_ids, chosen_mask)
        rejected = total_and_count(rejected_logits, rejected_ids, rejected_mask)
        preference = F.logsigmoid(log_odds(total, count) - log_odds(*rejected))
        return (-total / count - 0.1 * preference).mean()

    return loss
