"""Metric learning and learned representations."""

import math

import torch
from torch.nn import functional as F

from benchmarks.checks.real import _triggers as triggers
from benchmarks.checks.real._bug import FORMULA, bug
from benchmarks.checks.real._shared import output


def _class_centres():
    return torch.randn(8, 5, generator=torch.Generator().manual_seed(1))


def _on_their_centres(_, labels):
    return _class_centres().T[labels].requires_grad_(), labels


def _the_opposite_direction_beats_a_nearer_one(loss, *_):
    """The nearer embedding turns along an axis to which every class is blind."""
    centres = F.normalize(_class_centres(), dim=0)
    blind = torch.linalg.svd(centres).U[:, -1]
    label = torch.tensor([0])

    def at(degrees):
        angle = math.radians(degrees)
        embedding = math.cos(angle) * centres[:, 0] + math.sin(angle) * blind
        return loss(embedding[None], label)

    return at(179) < at(160)


@bug(
    "https://github.com/KevinMusgrave/pytorch-metric-learning/issues/537",
    "ArcFace's margin can carry an angle past 180 degrees, where a worse embedding costs less.",
    FORMULA,
    batch=lambda: (output(16, 8), torch.randint(5, (16,))),
    trigger=_the_opposite_direction_beats_a_nearer_one,
    # From torch 2.14, `clamp` passes no gradient at its bounds, which stops that of `acos`.
    still_nonfinite_on=_on_their_centres if torch.__version__ < "2.14" else None,
)
def arcface_margin(fixed):
    class ArcFace(torch.nn.Module):
        def __init__(self, margin=28.6, scale=64):
            super().__init__()
            self.margin, self.scale = math.radians(margin), scale
            self.W = torch.nn.Parameter(_class_centres())

        def forward(self, embeddings, labels):
            cosine = F.normalize(embeddings) @ F.normalize(self.W.to(embeddings.dtype), dim=0)
            own = cosine.gather(1, labels[:, None])
            angle = own.clamp(-1, 1).acos()
            shifted = (angle + self.margin).cos()
            if fixed:
                beyond = angle.cos() - self.margin * math.sin(self.margin)
                shifted = torch.where(angle <= math.pi - self.margin, shifted, beyond)
            logits = cosine + F.one_hot(labels, cosine.shape[1]) * (shifted - own)
            return F.cross_entropy(self.scale * logits, labels)

    return ArcFace()


def _images_and_captions():
    """Their projections, and the id of each pair's image. Two images have two captions."""
    ids = torch.tensor([0, 1, 2, 2, 3, 4, 5, 6, 7, 7, 8, 9])
    common = torch.randn(10, 8)[ids]
    image, text = (F.layer_norm(common + torch.randn(12, 8), (8,)) for _ in range(2))
    return image.requires_grad_(), text.requires_grad_(), ids


@bug(
    "https://github.com/moein-shariatnia/OpenAI-CLIP/pull/28",
    "CLIP's embeddings are not normalised, and its targets are the model's own similarities.",
    FORMULA,
    batch=_images_and_captions,
    trigger=triggers.changes_with(lambda image, text, ids: (2 * image, 2 * text, ids)),
)
def clip_targets(fixed):
    def loss(image_embeddings, text_embeddings, ids, temperature=1.0):
        image, text = image_embeddings, text_embeddings
        if fixed:
            image, text = F.normalize(image), F.normalize(text)
            same = (ids[:, None] == ids).to(image.dtype)
            targets = same / same.sum(1, keepdim=True)
        else:
            targets = ((image @ image.T + text @ text.T) / 2 * temperature).softmax(1)
        logits = text @ image.T / temperature
        by_text = -(targets * logits.log_softmax(1)).sum(1)
        by_image = -(targets.T * logits.T.log_softmax(1)).sum(1)
        return ((by_text + by_image) / 2).mean()

    return loss


def _crossed_features():
    """Pulse and noise features, two re-encodings with their rates and order, and the true rates."""

    def features():
        return output(4, 3, 4, 4), output(4, 3, 4, 4)

    def re_encoding():
        return *features(), (75 + 10 * torch.randn(4, 1)).requires_grad_(), torch.randperm(4)

    return *features(), *re_encoding(), *re_encoding(), 75 + 10 * torch.randn(4, 1)


def _pulse_features_train_nothing(loss, *batch):
    return not triggers.gradients(loss, *batch)[0].any()


@bug(
    "https://github.com/nxsEdson/CVD-Physiological-Measurement/issues/2",
    "The noise features' term is added twice, and that of the pulse features is left out.",
    ["no-gradient"],
    batch=_crossed_features,
    trigger=_pulse_features_train_nothing,
)
def cross_verified_features(fixed):
    def loss(feat_hr, feat_n, feat_hrf1, feat_nf1, hrf1, idx1, feat_hrf2, feat_nf2, hrf2, idx2, gt):
        def both(first, second, original):
            return (F.l1_loss(first, original[idx1]) + F.l1_loss(second, original[idx2])) / 2

        pulse, noise = both(feat_hrf1, feat_hrf2, feat_hr), both(feat_nf1, feat_nf2, feat_n)
        return both(hrf1, hrf2, gt) + 5e-6 * (pulse if fixed else noise) + 5e-6 * noise

    return loss
