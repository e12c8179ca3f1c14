"""Language models, speech and reinforcement learning on tokens."""

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import bug
from benchmarks.checks.real._shared import output


@bug(
    "https://github.com/huggingface/trl/pull/1625",
    "ORPO's labels are the input ids with their padding, which the attention mask should remove.",
    ["mask-leak"],
    batch=shared.padded_text,
    trigger=triggers.changes_with(shared.other_padding),
    still_nonfinite_on=triggers.all_masked,
)
def orpo_likelihood(fixed):
    def loss(logits, input_ids, attention_mask):
        labels = input_ids.where(attention_mask == 1, -100) if fixed else input_ids.clone()
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    return loss


@bug(
    "https://github.com/SkyworkAI/Skywork/issues/55",
    "The mask is cut like the logits, not like the labels, so the first padding token counts.",
    ["mask-leak"],
    batch=shared.padded_text,
    trigger=triggers.changes_with(shared.other_padding),
    still_nonfinite_on=triggers.all_masked,
)
def skywork_shifted_mask(fixed):
    def loss(logits, input_ids, attention_mask):
        mask = attention_mask[:, 1:] if fixed else attention_mask[:, :-1]
        each = F.cross_entropy(logits[:, :-1].transpose(1, 2), input_ids[:, 1:], reduction="none")
        return (each * mask).sum() / mask.sum()

    return loss


def _overwrites_tokens(loss, logits, tokens, spans):
    before = tokens.clone()
    loss(logits, tokens, spans)
    return not torch.equal(tokens, before)


@bug(
    "https://github.com/ServiceNow/Fast-LLM/pull/253",
    "The labels are a view of the tokens, so masking them overwrites the model's input.",
    ["mutation"],
    batch=lambda: (
        output(4, 11, 20),
        torch.randint(20, (4, 12)),
        [[(0, 3)], [(0, 2), (6, 7)], [(0, 4)], [(0, 2)]],
    ),
    trigger=_overwrites_tokens,
)
def fast_llm_spans(fixed):
    def loss(logits, token_ids, loss_masking_spans):
        labels = token_ids[:, 1:].clone() if fixed else token_ids[:, 1:]
        for row, spans in enumerate(loss_masking_spans):
            for start, end in spans:
                labels[row, start : end + 1] = -100
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    return loss


@bug(
    "https://github.com/facebookresearch/ParlAI/pull/2378",
    "The cross-entropy is computed and summed in float16, where it overflows.",
    ["half-precision"],
    batch=lambda: shared.padded_text()[:2],
    trigger=triggers.nonfinite_on(lambda x, y: (x.repeat(600, 1, 1).half(), y.repeat(600, 1))),
    still_nonfinite_on=triggers.all_masked,
)
def parlai_cross_entropy(fixed):
    def loss(scores, label_vec, null_idx=0):
        log_p = scores.flatten(0, 1).log_softmax(1, dtype=torch.float32 if fixed else None)
        each = F.nll_loss(log_p, label_vec.flatten(), ignore_index=null_idx, reduction="none")
        return each.sum() / (label_vec != null_idx).sum()

    return loss


@bug(
    "https://github.com/huggingface/transformers/issues/28093",
    "Mixtral's balancing loss averages a softmax over its own axis, so it is a constant.",
    ["no-gradient"],
    batch=lambda: (shared.router_logits(), 8),
    trigger=triggers.leaves_a_prediction_untrained,
)
def mixtral_constant_balance(fixed):
    def loss(gate_logits, num_experts, top_k=2):
        logits = torch.cat(gate_logits)
        best, experts = logits.topk(top_k)
        chosen = F.one_hot(experts, num_experts).float()
        if fixed:
            return num_experts * (chosen.mean(0) * logits.softmax(-1).mean(0)).sum()
        return num_experts**2 * (chosen.mean(1) * best.softmax(-1).mean(-1, keepdim=True)).mean()

    return loss


def _climbs(loss, scores):
    (gradient,) = triggers.gradients(loss, scores)
    return loss(scores - 0.1 * gradient) > loss(scores)


@bug(
    "https://github.com/k2-fsa/k2/issues/341",
    "A custom backward ignores the incoming gradient, so the negated score is climbed.",
    ["wrong-gradient"],
    batch=lambda: (output(4, 10, 6),),
    trigger=_climbs,
)
def k2_total_scores(fixed):
    # The lattice here is the simplest one: any arc of a frame may follow any arc of the last.
    class TotalScores(torch.autograd.Function):
        @staticmethod
        def forward(ctx, arc_scores):
            ctx.save_for_backward(arc_scores)
            return arc_scores.logsumexp(-1).sum(-1)

        @staticmethod
        def backward(ctx, incoming):
            posteriors = ctx.saved_tensors[0].softmax(-1)
            return posteriors * incoming[:, None, None] if fixed else posteriors

    def loss(arc_scores):
        return -TotalScores.apply(arc_scores).sum()

    return loss


def _padding_free():
    student, teacher = shared.token_log_probs()
    mask = shared.right_padding()
    return teacher * mask, student.detach().masked_fill(mask == 0, -1e10).requires_grad_(), mask


@bug(
    "https://github.com/modelscope/ms-swift/pull/9767",
    "Padding of -1e10 overflows `exp` before the mask is applied, and 0 times inf is NaN.",
    ["nonfinite", "mask-leak"],
    batch=_padding_free,
    trigger=triggers.nonfinite_on(triggers.unchanged),
)
def swift_teacher_kl(fixed):
    def loss(teacher_logps, student_logps, completion_mask):
        gap = teacher_logps - student_logps
        if fixed:
            gap = gap.masked_fill(completion_mask == 0, 0)
        each = (gap.exp() - gap - 1) * completion_mask
        return each.sum() / completion_mask.sum().clamp(min=1)

    return loss


@bug(
    "https://github.com/verl-project/verl/pull/1779",
    "`exp` overflows before the clamp, so one unlikely token makes the gradient NaN.",
    ["nonfinite"],
    batch=lambda: (*shared.token_log_probs(), shared.right_padding()),
    trigger=triggers.nonfinite_on(lambda logprob, *rest: (logprob - 100, *rest)),
)
def verl_low_variance_kl(fixed):
    def loss(logprob, ref_logprob, response_mask):
        gap = ref_logprob - logprob
        if fixed:
            gap = gap.clamp(-20, 20)
        each = (gap.exp() - gap - 1).clamp(-10, 10)
        return (each * response_mask).sum() / (response_mask.sum() + 1e-8)

    return loss


def _completions():
    truncated = torch.tensor([True, False, False, False])
    return *shared.token_log_probs(), torch.randn(4), shared.right_padding(), truncated


@bug(
    "https://github.com/huggingface/trl/pull/6439",
    "GRPO drops truncated completions from the sum, and still counts their tokens in the divisor.",
    ["mask-leak"],
    batch=_completions,
    trigger=triggers.changes_with(lambda *batch: [t[1:] for t in batch]),
)
def grpo_truncated(fixed):
    def loss(per_token_logps, old_per_token_logps, advantages, completion_mask, is_truncated):
        mask = completion_mask * ~is_truncated.unsqueeze(1)
        ratio, advantages = (per_token_logps - old_per_token_logps).exp(), advantages.unsqueeze(1)
        each = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        return (each * mask).sum() / (mask.sum().clamp(min=1) if fixed else completion_mask.sum())

    return loss


def _other_padded_routes(gate_logits, experts, top_k, mask):
    padded = mask.reshape(-1, 1) == 0
    return tuple(logits.where(~padded, -logits) for logits in gate_logits), experts, top_k, mask


@bug(
    "https://github.com/huggingface/transformers/pull/28517",
    "Mixtral's balancing loss counts padding tokens, although the batch has an attention mask.",
    ["mask-leak"],
    batch=lambda: (shared.router_logits(), 8, 2, shared.right_padding()),
    trigger=triggers.changes_with(_other_padded_routes),
    still_nonfinite_on=triggers.all_masked,
)
def mixtral_padding(fixed):
    def loss(gate_logits, num_experts, top_k, attention_mask):
        p = torch.cat(gate_logits).softmax(-1)
        chosen = F.one_hot(p.topk(top_k).indices, num_experts).float().sum(1)
        if not fixed:
            return num_experts * (chosen.mean(0) * p.mean(0)).sum()
        mask = attention_mask.reshape(-1, 1).repeat(len(gate_logits), 1)
        load, importance = ((t * mask).sum(0) / mask.sum() for t in (chosen, p))
        return num_experts * (load * importance).sum()

    return loss


@bug(
    "https://github.com/TransformerLensOrg/TransformerLens/pull/1608",
    "The attention mask is not passed on to the causal loss, so padding counts.",
    ["mask-leak"],
    batch=shared.padded_text,
    trigger=triggers.changes_with(shared.other_padding),
    still_nonfinite_on=triggers.all_masked,
)
def transformer_lens_causal(fixed):
    def causal(logits, tokens, attention_mask=None):
        each = -logits.log_softmax(-1)[:, :-1].gather(-1, tokens[:, 1:, None])[..., 0]
        if attention_mask is None:
            return each.mean()
        kept = attention_mask[:, :-1].logical_and(attention_mask[:, 1:])
        return each.masked_fill(~kept, 0).sum() / kept.sum()

    def loss(logits, input_ids, attention_mask):
        return causal(logits, input_ids, attention_mask if fixed else None)

    return loss
