"""The real bugs that measure the checker. Do not read them, or run them, while changing it."""

import sys

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import FORMULA, bug, bugs_in
from benchmarks.checks.real._shared import output


@bug(
    "https://github.com/labmlai/annotated_deep_learning_paper_implementations/issues/66",
    "The teacher's logits stand in for the student's, so the distillation term trains nothing.",
    ["no-gradient", "wrong-gradient"],
    batch=lambda: (output(16, 5), torch.randn(16, 5), torch.randint(5, (16,))),
    trigger=lambda loss, student, teacher, labels: torch.allclose(
        *(triggers.gradients(loss, student, logits, labels)[0] for logits in (teacher, -teacher))
    ),
)
def labml_distillation(fixed):
    def loss(output, large_logits, target, temperature=5.0):
        soft_targets = (large_logits / temperature).log_softmax(-1)
        soft_prob = ((output if fixed else large_logits) / temperature).log_softmax(-1)
        divergence = F.kl_div(soft_prob, soft_targets, reduction="none", log_target=True).mean()
        return 100 * divergence + 0.5 * F.cross_entropy(output, target)

    return loss


def _embeddings(*views):
    return F.normalize(torch.randn(12, *views, 8), dim=-1).requires_grad_(), torch.arange(12) % 4


def _one_alone(embeddings, labels):
    return embeddings, torch.cat([labels[:-1], labels.max()[None] + 1])


@bug(
    "https://github.com/HobbitLong/SupContrast/issues/141",
    "An anchor whose class has no other member divides by its 0 positives.",
    ["nonfinite"],
    batch=lambda: _embeddings(1),
    trigger=triggers.nonfinite_on(_one_alone),
)
def supervised_contrast(fixed):
    def loss(features, labels, temperature=0.07):
        device = torch.device("cuda") if features.is_cuda else torch.device("cpu")
        z, labels = torch.cat(features.unbind(1)), labels.repeat(features.shape[1])
        others = 1 - torch.eye(len(z)).to(device)
        positives = (labels[:, None] == labels).float().to(device) * others
        logits = z @ z.T / temperature
        logits = logits - logits.amax(1, keepdim=True).detach()
        log_p = logits - (logits.exp() * others).sum(1, keepdim=True).log()
        count = positives.sum(1)
        if fixed:
            count = torch.where(count < 1e-6, 1, count)
        return -((positives * log_p).sum(1) / count).mean()

    return loss


def _similarities_and_pairs(embeddings, labels):
    z, same = F.normalize(embeddings), labels[:, None] == labels
    return z @ z.T, same.clone().fill_diagonal_(False), ~same


@bug(
    "https://github.com/KevinMusgrave/pytorch-metric-learning/pull/660",
    "PNP divides by each sample's count of positives, which is 0 in a class with one member.",
    ["nonfinite"],
    batch=_embeddings,
    trigger=triggers.nonfinite_on(_one_alone),
)
def pnp(fixed):
    def loss(embeddings, labels, anneal=0.01):
        similarity, positive, negative = _similarities_and_pairs(embeddings, labels)
        anchors = positive.any(1)
        if not anchors.any():
            return embeddings.sum() * 0
        positive = positive | torch.diag(anchors)
        ahead = ((similarity[:, None] - similarity[..., None]) / anneal).clamp(-50, 50).sigmoid()
        total, count = ((ahead * negative[:, None]).sum(-1) * positive).sum(1), positive.sum(1)
        return (total[anchors] / count[anchors] if fixed else total / count).mean()

    return loss


@bug(
    "https://github.com/KevinMusgrave/pytorch-metric-learning/issues/272",
    "In a batch of one class the negatives are an empty list, and NT-Xent asks for its dtype.",
    ["exception"],
    batch=_embeddings,
    trigger=triggers.raises_on(lambda z, labels: (z, 0 * labels), AttributeError, "dtype"),
)
def nt_xent(fixed):
    def loss(embeddings, labels, temperature=0.07):
        similarity, positive, negative = _similarities_and_pairs(embeddings, labels)
        (a1, p), (a2, n) = positive.nonzero().T, negative.nonzero().T
        pos_pairs = similarity[a1, p] if len(a1) else []
        neg_pairs = similarity[a2, n] if len(a2) else []
        is_empty = not (len(a1) and len(a2))
        if fixed and is_empty:
            return embeddings.sum() * 0
        lowest = torch.finfo(neg_pairs.dtype).min
        if is_empty:
            return embeddings.sum() * 0
        rivals = torch.where(a1[:, None] == a2, neg_pairs / temperature, lowest)
        logits = torch.cat([pos_pairs[:, None] / temperature, rivals], 1)
        return -logits.log_softmax(1)[:, 0].mean()

    return loss


def _weights_cancel(loss, logits, target):
    p = logits.softmax(1)
    plain = 1 - 2 * (p * target).sum((2, 3)) / (p + target).sum((2, 3))
    return torch.allclose(loss(logits, target, smooth=0), plain.mean(), atol=1e-6)


@bug(
    "https://github.com/Project-MONAI/MONAI/issues/369",
    "Generalised Dice divides class by class, which cancels the class weights.",
    FORMULA,
    batch=shared.one_hot_segmentation,
    trigger=_weights_cancel,
)
def monai_generalised_dice(fixed):
    def loss(input, target, smooth=1e-5):
        p = input.softmax(1)
        weight = target.sum((2, 3)).square().reciprocal()
        largest = weight.nan_to_num(posinf=0).amax(1, keepdim=True)
        weight = weight.where(weight.isfinite(), largest)
        overlap, size = weight * (p * target).sum((2, 3)), weight * (p + target).sum((2, 3))
        if fixed:
            overlap, size = overlap.sum(1), size.sum(1)
        return (1 - (2 * overlap + smooth) / (size + smooth)).mean()

    return loss


def _with_ignored_border():
    labels = shared.binary(4, 1, 16, 16).long()
    labels[..., :3] = 255
    return output(4, 1, 16, 16), labels


@bug(
    "https://github.com/qubvel-org/segmentation_models.pytorch/pull/366",
    "`ignore_index` is accepted and never used.",
    ["mask-leak"],
    batch=_with_ignored_border,
    trigger=triggers.changes_with(lambda logits, labels: (logits + 3 * (labels == 255), labels)),
)
def smp_dice(fixed):
    class Dice(torch.nn.Module):
        def __init__(self, ignore_index):
            super().__init__()
            self.ignore_index = ignore_index

        def forward(self, y_pred, y_true):
            p = F.logsigmoid(y_pred).exp().view(len(y_true), 1, -1)
            t = y_true.view(len(y_true), 1, -1)
            if fixed:
                kept = t != self.ignore_index
                p, t = p * kept, t * kept
            t = t.type_as(p)
            score = 2 * (p * t).sum((0, 2)) / (p + t).sum((0, 2)).clamp(min=1e-7)
            return ((1 - score) * (t.sum((0, 2)) > 0)).mean()

    return Dice(ignore_index=255)


@bug(
    "https://github.com/xavysp/DexiNed/issues/45",
    "The loss of each scale is divided by the batch size, and then their sum is again.",
    ["batch-dependence"],
    batch=lambda: (
        [output(4, 1, 16, 16) for _ in range(3)],
        shared.binary(4, 1, 16, 16, share=0.1),
    ),
    trigger=triggers.changes_with(triggers.repeated),
)
def dexined_edges(fixed):
    def balanced(preds, edges):
        is_edge = edges > 0.5
        share = is_edge.float().mean((1, 2, 3), keepdim=True)
        weight = torch.where(is_edge, 1 - share, share)
        total = F.binary_cross_entropy_with_logits(
            preds.float(), edges.float(), weight, reduction="sum"
        )
        return total / len(edges)

    def loss(preds_list, labels):
        total = sum(balanced(preds, labels) for preds in preds_list)
        return total if fixed else total / len(labels)

    return loss


@bug(
    "https://github.com/open-mmlab/mmdetection/pull/4982",
    "When every weight is 0, a shortcut multiplies boxes (N, 4) by weights (N,) and raises.",
    ["exception"],
    batch=lambda: (*shared.boxes(), torch.rand(12)),
    trigger=triggers.raises_on(lambda p, t, weight: (p, t, 0 * weight), RuntimeError, "must match"),
)
def mmdetection_generalised_iou(fixed):
    def loss(pred, target, weight, avg_factor=1.0, eps=1e-6):
        if not torch.any(weight > 0):
            return (pred * (weight.unsqueeze(1) if fixed else weight)).sum()
        overlap, hull = shared.overlap_and_hull(pred, target)
        areas = sum((box[:, 2:] - box[:, :2]).prod(1) for box in (pred, target))
        union, around = (areas - overlap).clamp(min=eps), hull.clamp(min=0).prod(1).clamp(min=eps)
        return (weight * (1 - overlap / union + (around - union) / around)).sum() / avg_factor

    return loss


@bug(
    "https://github.com/by256/bpartis/pull/2",
    "MS-SSIM is added to L1 where 1 - MS-SSIM should be.",
    ["wrong-optimum"],
    batch=shared.images,
    trigger=triggers.rises_on(triggers.perfect),
)
def bpartis_reconstruction(fixed):
    def loss(x, x_prime, alpha=0.84):
        # Two scales in place of five, so that the images can be small.
        _, fine = shared.ssim_and_contrast(x, x_prime)
        coarse, _ = shared.ssim_and_contrast(F.avg_pool2d(x, 2), F.avg_pool2d(x_prime, 2))
        similarity = fine.relu() ** 0.4 * coarse.relu() ** 0.6
        return (1 - alpha) * F.l1_loss(x, x_prime) + alpha * (
            1 - similarity if fixed else similarity
        )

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


@bug(
    "https://github.com/kornia/kornia/pull/924",
    "With a gamma below 1, the power of a saturated sigmoid has no finite gradient.",
    ["nonfinite"],
    batch=lambda: (output(4, 1, 32), shared.binary(4, 1, 32)),
    trigger=triggers.nonfinite_on(lambda _, t: ((40 * t - 20).requires_grad_(), t)),
)
def kornia_binary_focal(fixed):
    def loss(input, target, alpha=0.25, gamma=0.5, eps=1e-8):
        p, guard = input.sigmoid(), eps if fixed else 0
        positive = alpha * target * (1 - p + guard) ** gamma * (p + eps).log()
        negative = (1 - alpha) * (1 - target) * (p + guard) ** gamma * (1 - p + eps).log()
        return -(positive + negative).mean()

    return loss


@bug(
    "https://github.com/Project-MONAI/MONAI/pull/8744",
    "Wasserstein Dice multiplies weights (B, 1, S) by distances (B, S), which mixes the samples.",
    ["broadcast"],
    batch=shared.segmentation,
    trigger=triggers.changes_with(triggers.repeated),
)
def monai_wasserstein_dice(fixed):
    class WassersteinDice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.m = torch.tensor([[0.0, 1.0, 1.0], [1.0, 0.0, 0.5], [1.0, 0.5, 0.0]])

        def forward(self, input, target):
            p, labels = input.flatten(2).softmax(1), target.flatten(1).long()
            distance = (self.m.to(input.device)[labels].transpose(1, 2) * p).sum(1)
            is_object = (labels != 0).float()
            if fixed:
                hits = (is_object * (1 - distance)).sum(1)
            else:
                hits = (is_object.unsqueeze(1) * (1 - distance)).sum((1, 2))
            return (1 - (2 * hits + 1e-5) / (2 * hits + distance.sum(1) + 1e-5)).mean()

    return WassersteinDice()


@bug(
    "https://github.com/ivadomed/ivadomed/pull/160",
    "`view(-1)` raises on a prediction that is not contiguous, such as one class of several.",
    ["exception"],
    batch=lambda: (torch.rand(4, 1, 16, 16, requires_grad=True), shared.binary(4, 1, 16, 16)),
    trigger=triggers.raises_on(
        lambda p, t: (p.repeat(1, 2, 1, 1)[:, :1], t), RuntimeError, "view size"
    ),
)
def ivadomed_dice(fixed):
    def loss(input, target, smooth=1.0):
        p, t = (x.reshape(-1) if fixed else x.view(-1) for x in (input, target))
        return -(2 * (p * t).sum() + smooth) / (p.sum() + t.sum() + smooth)

    return loss


@bug(
    "https://github.com/mlelarge/graph_neural_net/pull/37",
    "The matching scores go through a softmax before the cross-entropy.",
    ["activation"],
    batch=lambda: (output(4, 10, 10),),
    trigger=triggers.stays_high_on(lambda scores: (20 * torch.eye(10).expand_as(scores),)),
)
def graph_matching(fixed):
    def loss(raw_scores):
        total, vertices = 0, 0
        for scores in raw_scores if fixed else raw_scores.softmax(-1):
            identity = torch.arange(len(scores)).to(scores.device)
            total = total + F.cross_entropy(scores, identity, reduction="sum")
            vertices += len(scores)
        return total / vertices

    return loss


BUGS = bugs_in(sys.modules[__name__])
