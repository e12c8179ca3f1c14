"""Language models and their distillation."""

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _shared as shared
from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import FORMULA, bug
from benchmarks.checks.real._shared import output


def _text_with_ignored_padding():
    logits, ids, mask = shared.padded_text()
    return logits, ids.masked_fill(mask == 0, -100)


def _all_ignored(*batch):
    return *batch[:-1], torch.full_like(batch[-1], -100)


def _student_and_teacher():
    student, labels = _text_with_ignored_padding()
    return student, torch.randn_like(student), labels


@bug(
    "https://github.com/NVIDIA-NeMo/Speech/pull/12255",
    "Masked tokens add nothing to the cross-entropy, and still count in its mean.",
    ["mask-leak"],
    batch=lambda: tuple(t.flatten(0, 1) for t in shared.padded_text()),
    trigger=triggers.changes_with(
        lambda logits, ids, mask: (*triggers.repeated(logits, ids), torch.cat([mask, 0 * mask]))
    ),
    still_nonfinite_on=triggers.all_masked,
    still_mutates=True,
)
def nemo_masked_cross_entropy(fixed):
    def loss(logits, targets, mask):
        if fixed:
            return F.cross_entropy(logits, targets.masked_fill_(mask == 0, -100))
        return (F.cross_entropy(logits, targets, reduction="none") * mask).mean()

    return loss


def _in_chunks(student, teacher, labels):
    chunks = [chunk.detach().clone().requires_grad_() for chunk in student.chunk(3, 1)]
    return chunks, list(teacher.chunk(3, 1)), labels


def _depends_on_the_chunks(loss, student, teacher, labels):
    whole = loss([torch.cat(student, 1)], [torch.cat(teacher, 1)], labels)
    return not torch.allclose(whole, loss(student, teacher, labels))


@bug(
    "https://github.com/meta-pytorch/torchtune/pull/1885",
    "Distillation averages the chunks' means, so tokens in a mostly ignored chunk weigh more.",
    ["batch-dependence"],
    batch=lambda: _in_chunks(*_student_and_teacher()),
    trigger=_depends_on_the_chunks,
    still_nonfinite_on=_all_ignored,
)
def torchtune_chunked_distillation(fixed):
    def loss(student_logits, teacher_logits, labels, ignore_index=-100):
        kept, chunks, total = labels != ignore_index, len(student_logits), 0
        for student, teacher, mask in zip(
            student_logits, teacher_logits, kept.chunk(chunks, 1), strict=True
        ):
            product = teacher.float().softmax(-1) * student.float().log_softmax(-1)
            summed = -(product.masked_fill(student.isinf(), 0).sum(-1) * mask).sum()
            total = total + (summed if fixed else summed / mask.sum())
        return total / (kept.sum() if fixed else chunks)

    return loss


@bug(
    "https://github.com/huggingface/trl/pull/3043",
    "The mixture of the generalised Jensen-Shannon divergence has its two weights swapped.",
    FORMULA,
    batch=_student_and_teacher,
    # The divergence is at most the entropy of the weights, which is 0.33 for 0.1 and 0.9.
    trigger=lambda loss, student, teacher, labels: loss(10 * student, 10 * teacher, labels) > 0.33,
    still_nonfinite_on=_all_ignored,
)
def trl_jensen_shannon(fixed):
    def loss(student_logits, teacher_logits, labels, beta=0.1):
        student, teacher = student_logits.log_softmax(-1), teacher_logits.log_softmax(-1)
        share = student.new_tensor(beta if fixed else 1 - beta)
        mixture = torch.stack([teacher + share.log(), student + (1 - share).log()]).logsumexp(0)
        from_teacher, from_student = (
            F.kl_div(mixture, log_p, reduction="none", log_target=True)
            for log_p in (teacher, student)
        )
        kept = labels != -100
        return (beta * from_teacher + (1 - beta) * from_student)[kept].sum() / kept.sum()

    return loss


@bug(
    "https://github.com/huggingface/transformers/pull/46898",
    "Florence-2's logits are aligned with the labels, and the causal loss shifts those again.",
    ["wrong-optimum"],
    batch=_text_with_ignored_padding,
    trigger=triggers.stays_high_on(
        lambda _, labels: (20.0 * F.one_hot(labels.clamp(min=0), 20), labels)
    ),
    still_nonfinite_on=_all_ignored,
)
def florence_shift(fixed):
    def loss(logits, labels):
        if not fixed:
            logits, labels = logits.float(), F.pad(labels, (0, 1), value=-100)[:, 1:]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    return loss


@bug(
    "https://github.com/huggingface/transformers/pull/11178",
    "BART with a single label, which means regression, still uses the cross-entropy.",
    ["exception", "no-gradient"],
    batch=lambda: (output(16, 1), 5 * torch.rand(16)),
    trigger=triggers.raises_on(triggers.unchanged, RuntimeError, "Long"),
)
def bart_regression(fixed):
    def loss(logits, labels, num_labels=1):
        if fixed and num_labels == 1:
            return F.mse_loss(logits.view(-1), labels.view(-1))
        return F.cross_entropy(logits.view(-1, num_labels), labels.view(-1))

    return loss
