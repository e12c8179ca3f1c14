"""Labels that are no probabilities, soft labels, and several labels at a pixel."""

import math
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from setpoint import losses
from tests.losses.cases import evaluate

LOSSES = [losses.cross_entropy, losses.focal_loss, losses.dice_loss]
each_loss = pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.__name__)


def no_probabilities():
    """Labels in the shape of their logits, the options, and what the error must say."""
    bits = (torch.rand(2, 3, 8, 8) > 0.4).float()
    one_hot = functional.one_hot(torch.randint(3, (2, 8, 8))).movedim(-1, 1).float()
    for scaled in (255 * bits, 2 * bits, 2 * bits - 1, (255 * bits).byte(), bits / 0 * 1e-3):
        scaled = scaled.nan_to_num(0, math.inf) if scaled.is_floating_point() else scaled
        yield scaled[:, :1], {}, "from 0 to 1"
        yield scaled, {"multilabel": True}, "from 0 to 1"
    yield 255 * one_hot, {}, "from 0 to 1"
    yield bits[:, 0], {}, r"sum to 1.*\[:, None\]"
    yield bits, {}, "sum to 1.*multilabel=True"
    yield 0 * one_hot, {}, "sum to 1.*`mask`"
    for shape in ((2, 16, 100), (2, 16, 16)):
        yield torch.randn(shape).softmax(-1), {}, r"sum to 1.*movedim\(-1, 1\)"


@each_loss
def test_labels_that_are_no_probabilities_raise_or_give_nan(loss):
    for labels, options, message in no_probabilities():
        logits = torch.randn(labels.shape)
        with pytest.raises(ValueError, match=message):
            loss(logits, labels, **options)
        # Under a transform they are treated as on a GPU.
        gradient, value = torch.func.grad_and_value(loss)(logits, labels, **options)
        assert value.isnan()
        assert gradient.isnan().any()


@each_loss
def test_compiled_labels_of_255_give_nan(loss):
    logits, labels = torch.randn(2, 1, 8, 8), (torch.rand(2, 1, 8, 8) > 0.4).float()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert_close(compiled(logits, labels), loss(logits, labels))
    assert compiled(logits, 255 * labels).isnan()


@each_loss
def test_labels_that_overshoot_after_resizing_are_clamped(loss):
    labels = functional.interpolate(torch.rand(2, 1, 6, 6).round(), 23, mode="bicubic")
    assert labels.min() < -0.1 and labels.max() > 1.1
    for given in (labels, torch.cat([labels, 1 - labels], 1)):
        logits = 50 * (given - 0.5)
        assert_close(evaluate(loss, [logits, given]), evaluate(loss, [logits, given.clamp(0, 1)]))


@each_loss
def test_rounded_probabilities_and_masked_out_nonsense_are_accepted(loss):
    logits, labels = torch.randn(2, 19, 6, 7), torch.randn(2, 19, 6, 7).softmax(1)
    assert_close(loss(logits, labels.bfloat16()), loss(logits, labels), rtol=1e-2, atol=0)
    mask = torch.rand(2, 1, 6, 7) > 0.3
    assert_close(loss(logits, labels * mask, mask=mask), loss(logits, labels, mask=mask))


@each_loss
@pytest.mark.parametrize("wrt", [1, 2])
def test_a_label_of_0_beside_a_class_that_is_ruled_out(loss, wrt):
    logits, labels = torch.randn(4, 3), torch.tensor([0, 1, 0, 1])
    logits[:, 2] = -math.inf
    one_hot = functional.one_hot(labels, 3).float()
    assert_close(evaluate(loss, [logits, one_hot], wrt=wrt)[:2], evaluate(loss, [logits, labels]))
    logits[0, 0] = math.inf
    assert_close(
        evaluate(loss, [logits, one_hot], wrt=wrt, multilabel=True)[:2],
        evaluate(loss, [logits.clamp(-200, 200), one_hot], multilabel=True),
    )


@pytest.mark.parametrize("ignored", [0, 2])
def test_dice_leaves_out_the_class_that_is_ignored(ignored):
    labels = torch.tensor([[[0, 0, 1], [2, 1, 2]]])
    logits = 20.0 * functional.one_hot(labels.where(labels != ignored, 1), 3).movedim(-1, 1)
    for options in ({}, {"reduction": "sample_mean"}, {"class_weight": [1, 2, 3]}):
        value = losses.dice_loss(logits, labels, ignore_index=ignored, **options)
        assert value.item() == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("classes", [1, 3])
@pytest.mark.parametrize("costs", [{}, {"alpha": 0.3, "beta": 0.9}], ids=["dice", "tversky"])
def test_dice_is_least_at_soft_labels(classes, costs):
    logits = torch.randn(2, classes, 4, 5, dtype=torch.float64)
    labels = logits.sigmoid() if classes == 1 else logits.softmax(1)
    assert losses.dice_loss(logits, labels, **costs) < 1e-12
    assert losses.dice_loss(20 * logits, labels, **costs) > 0.1


def test_dice_on_soft_labels_follows_its_formula():
    def formula(logits, y):
        p = logits.softmax(1)
        return ((p - y).abs().sum((0, 2)) / (p + y).sum((0, 2))).mean()

    tensors = [torch.randn(2, 3, 9), torch.randn(2, 3, 9).softmax(1)]
    assert_close(evaluate(losses.dice_loss, tensors), evaluate(formula, tensors))


@each_loss
@pytest.mark.parametrize("shape", [(6, 3), (3, 3, 3), (2, 3, 8, 9)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.int64], ids=str)
def test_multilabel_is_the_mean_over_the_channels(loss, shape, dtype):
    logits, labels = torch.randn(shape), (torch.rand(shape) > 0.6).to(dtype)
    for class_weight in (None, (1, 0, 3)):

        def by_channel(logits, labels, shares=class_weight or (1, 1, 1)):
            each = [loss(logits[:, [i]], labels[:, [i]]) * x for i, x in enumerate(shares)]
            return sum(each) / sum(shares)

        actual = evaluate(loss, [logits, labels], multilabel=True, class_weight=class_weight)
        assert_close(actual, evaluate(by_channel, [logits, labels]))


@each_loss
def test_multilabel_ignores_single_labels_and_whole_channels(loss):
    logits, labels = torch.randn(2, 3, 4, 5), torch.randint(2, (2, 3, 4, 5))
    known = torch.rand(labels.shape) > 0.3
    known[:, 2] = False
    loss = partial(loss, multilabel=True)
    value, gradient = evaluate(loss, [logits.where(known, math.nan), labels.where(known, -100)])
    expected = evaluate(loss, [logits[:, :2], labels[:, :2]], mask=known[:, :2])
    assert_close((value, gradient[:, :2]), expected)
    assert not gradient[~known].any()


def test_multilabel_keeps_each_logit_and_needs_a_label_for_it():
    logits, labels = torch.randn(2, 3, 4), torch.rand(2, 3, 4)
    actual = losses.cross_entropy(logits, labels, multilabel=True, reduction="none")
    expected = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    assert_close(actual, expected)
    with pytest.raises(ValueError, match=r"shape of logits.*multilabel=True"):
        losses.dice_loss(logits, labels[:, 0].long(), multilabel=True)


@each_loss
def test_labels_from_inference_mode(loss):
    logits = torch.randn(2, 3, 4)
    with torch.inference_mode():
        pseudo_labels = [logits.flip(0).argmax(1), logits.flip(0).softmax(1)]
    for labels in pseudo_labels:
        assert_close(evaluate(loss, [logits, labels]), evaluate(loss, [logits, labels.clone()]))
