"""Classification and distillation."""

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import bug
from benchmarks.checks.real._shared import output


@bug(
    "https://github.com/jrzaurin/pytorch-widedeep/issues/13",
    "Probabilities go into `binary_cross_entropy_with_logits`, so the sigmoid is applied twice.",
    ["activation"],
    batch=lambda: (output(16, 1), shared.binary(16, 1)),
    trigger=lambda loss, logits, target: loss(100 * (1 - 2 * target), target) < 1,
)
def widedeep_focal(fixed):
    criterion = F.binary_cross_entropy if fixed else F.binary_cross_entropy_with_logits

    def loss(input, target, alpha=0.25):
        p = input.sigmoid()
        p = torch.cat([1 - p, p], 1)
        t = torch.eye(2, device=input.device)[target.squeeze().long()]
        wrong = p * (1 - t) + (1 - p) * t
        weight = (alpha * t + (1 - alpha) * (1 - t)) * wrong
        return criterion(p, t, weight.detach())

    return loss


@bug(
    "https://github.com/yatengLG/Focal-Loss-Pytorch/issues/5",
    "Each call replaces the table of class weights with the weights of that batch's samples.",
    ["mutation"],
    batch=shared.classification,
    trigger=triggers.changes_with(triggers.unchanged),
)
def focal_with_class_weights(fixed):
    class Focal(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.alpha = torch.tensor([0.25, 0.75, 0.75, 0.75, 0.75])

        def forward(self, preds, labels):
            self.alpha = self.alpha.to(preds.device)
            log_p = preds.log_softmax(1).gather(1, labels.view(-1, 1)).squeeze(1)
            alpha = self.alpha.gather(0, labels.view(-1))
            if not fixed:
                self.alpha = alpha
            return -(alpha * (1 - log_p.exp()) ** 2 * log_p).mean()

    return Focal()


@bug(
    "https://github.com/open-mmlab/mmaction2/pull/1188",
    "The class weights stay on the CPU.",
    ["device"],
    batch=shared.classification,
    # The meta kernel of `cross_entropy` compares no devices, but that of soft labels does.
    trigger=triggers.raises_on(
        lambda scores, labels: triggers.on_meta(scores, shared.one_hot(labels, 5)),
        RuntimeError,
        "device",
    ),
)
def mmaction_cross_entropy(fixed):
    class CrossEntropy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.class_weight = torch.tensor([1.0, 2.0, 0.5, 1.0, 1.5])

        def forward(self, cls_score, label):
            weight = self.class_weight.to(cls_score.device) if fixed else self.class_weight
            if label.shape == cls_score.shape:
                return -(weight * label * cls_score.log_softmax(1)).sum() / (weight * label).sum()
            return F.cross_entropy(cls_score, label, weight=weight)

    return CrossEntropy()


@bug(
    "https://github.com/chemprop/chemprop/pull/1296",
    "The default mask and sample weights are made on the CPU.",
    ["device"],
    batch=lambda: (output(10, 3), shared.binary(10, 3)),
    trigger=triggers.raises_on(triggers.on_meta, RuntimeError, "device"),
)
def chemprop_bce(fixed):
    def loss(preds, targets, mask=None, weights=None):
        if mask is None:
            mask = torch.ones_like(targets, dtype=torch.bool)
        if weights is None:
            weights = torch.ones(len(targets), device=targets.device if fixed else None)
        each = F.binary_cross_entropy_with_logits(preds, targets, reduction="none")
        return (each * weights.view(-1, 1) * mask).sum() / mask.sum()

    return loss


def _student_and_teacher():
    shapes = [(8, 4, 8, 8), (8, 8, 4, 4), (8, 16, 2, 2)]
    student, teacher = [output(*s) for s in shapes], [torch.randn(s) for s in shapes]
    return student, output(8, 10), teacher, torch.randint(10, (8,))


@bug(
    "https://github.com/bboylyg/NAD/issues/8",
    "The attention terms are detached, not the teacher's activations, so they train nothing.",
    ["no-gradient", "wrong-gradient"],
    batch=_student_and_teacher,
    trigger=triggers.leaves_a_prediction_untrained,
)
def attention_distillation(fixed):
    def attention(activation):
        energy = activation.square().sum(1, keepdim=True)
        return energy / (energy.norm(dim=(2, 3), keepdim=True) + 1e-6)

    def loss(activations_s, output_s, activations_t, target):
        total = F.cross_entropy(output_s, target)
        for student, teacher, beta in zip(
            activations_s, activations_t, (500, 1000, 1000), strict=True
        ):
            term = F.mse_loss(attention(student), attention(teacher.detach()))
            total = total + beta * (term if fixed else term.detach())
        return total

    return loss


@bug(
    "https://github.com/microsoft/ProDA/issues/20",
    "`kl_div` gets probabilities where it needs their logarithms, so the teacher is no minimum.",
    ["activation", "wrong-optimum"],
    batch=lambda: (output(2, 5, 8, 8), torch.randn(2, 5, 8, 8)),
    trigger=triggers.stays_high_on(triggers.perfect),
)
def proda_distillation(fixed):
    def loss(student_out, teacher_out):
        student = student_out.log_softmax(1) if fixed else student_out.softmax(1)
        teacher = teacher_out.detach().softmax(1)
        mask = (teacher != 250).float()
        return (F.kl_div(student, teacher, reduction="none") * mask).sum() / mask.sum()

    return loss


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
