"""Cross-entropy, focal and Dice against peers and closed forms, on the labels that users have."""

import math
from functools import partial

import pytest
import torch
from torch.autograd import gradcheck
from torch.nn import functional
from torch.testing import assert_close

from setpoint import losses
from tests.losses.cases import evaluate

LOSSES = [losses.cross_entropy, losses.focal_loss, losses.dice_loss]
each_loss = pytest.mark.parametrize("loss", LOSSES, ids=lambda loss: loss.__name__)
each_shape = pytest.mark.parametrize(
    "shape", [(7, 4), (4, 4, 4), (4, 4, 5, 6), (2, 4, 3, 5, 6)], ids=str
)
CLASS_WEIGHT = torch.tensor([0.5, 2.0, 0.0, 1.0], dtype=torch.float64)


def batch(shape=(3, 4, 5, 6), ignored=None):
    logits = 3 * torch.randn(shape, dtype=torch.float64)
    labels = torch.randint(max(shape[1], 2), logits[:, 0].shape)
    labels.view(-1)[:4] = torch.arange(4) % max(shape[1], 2)
    if ignored is not None:
        labels.view(-1)[4::3] = ignored
    return logits, labels


def assert_agree(ours, theirs, logits, labels, **tolerance):
    """In value and gradient, and in value when no gradient is wanted."""
    expected = evaluate(theirs, [logits, labels])
    assert_close(evaluate(ours, [logits, labels]), expected, **tolerance)
    assert_close(ours(logits, labels), expected[0], **tolerance)


@each_shape
@pytest.mark.parametrize("ignore_index", [-100, 2, 255])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_is_torchs(shape, ignore_index, reduction):
    for class_weight in (None, CLASS_WEIGHT):
        for smoothing in (0.0, 0.2):
            shared = {"reduction": reduction, "label_smoothing": smoothing}
            ours = partial(losses.cross_entropy, class_weight=class_weight, **shared)
            theirs = partial(functional.cross_entropy, weight=class_weight, **shared)
            logits, labels = batch(shape, ignore_index)
            assert_agree(ours, theirs, logits, torch.randn_like(logits).softmax(1))
            ignoring = [partial(f, ignore_index=ignore_index) for f in (ours, theirs)]
            assert_agree(*ignoring, logits, labels)


def test_one_channel_is_two_classes_with_a_first_logit_of_zero():
    logits, labels = batch((3, 1, 5, 6), -100)
    for loss in (
        losses.cross_entropy,
        partial(losses.cross_entropy, label_smoothing=0.1),
        partial(losses.cross_entropy, class_weight=(1, 3), label_smoothing=0.1),
        losses.focal_loss,
        partial(losses.focal_loss, gamma=0.5),
        partial(losses.focal_loss, class_weight=(1, 3)),
    ):
        for given in (labels, labels[:, None].double()):
            assert_close(
                evaluate(loss, [logits, given]),
                evaluate(lambda x, f=loss: f(torch.cat([0 * x, x], 1), labels), [logits]),
            )


def test_binary_cross_entropy_is_torchs():
    logits, labels = torch.randn(2, 5, 1, 4, dtype=torch.float64)
    peer = functional.binary_cross_entropy_with_logits
    assert_agree(losses.cross_entropy, peer, 30 * logits, labels.sigmoid())
    assert_close(losses.cross_entropy(logits, labels > 0), peer(logits, (labels > 0).double()))


@each_shape
@pytest.mark.parametrize("gamma", [0, 0.5, 2, 3])
def test_focal_follows_its_formula(shape, gamma):
    def formula(logits, labels):
        p = logits.softmax(1).gather(1, labels.clamp_min(0)[:, None])[:, 0][labels >= 0]
        return (-((1 - p) ** gamma) * p.log()).mean()

    assert_agree(partial(losses.focal_loss, gamma=gamma), formula, *batch(shape, -100))


@each_shape
@pytest.mark.parametrize("ignore_index", [-100, 255])
@pytest.mark.parametrize("classes", [4, 9])
def test_dice_follows_its_formula(shape, ignore_index, classes):
    def formula(logits, labels):
        counted = labels != ignore_index
        p, y = (
            logits.softmax(1).movedim(1, -1)[counted],
            functional.one_hot(labels[counted], classes),
        )
        return (1 - 2 * (p * y).sum(0) / (p + y).sum(0)).mean()

    ours = partial(losses.dice_loss, ignore_index=ignore_index)
    assert_agree(ours, formula, *batch((shape[0], classes, *shape[2:]), ignore_index))


@pytest.mark.parametrize("classes", [1, 4, 9])
@pytest.mark.parametrize("reduction", ["mean", "sample_mean"])
def test_dice_and_tversky_are_monais(classes, reduction):
    peers = pytest.importorskip("monai.losses")
    logits, labels = batch((3, classes, 5, 6))
    shared = {"sigmoid": True} if classes == 1 else {"softmax": True, "to_onehot_y": True}
    shared["batch"] = reduction == "mean"
    for options, peer in [
        ({"smooth": 1.0}, peers.DiceLoss(smooth_nr=1, smooth_dr=1, **shared)),
        (
            {"alpha": 0.3, "beta": 0.9},
            peers.TverskyLoss(alpha=0.3, beta=0.9, smooth_nr=0, smooth_dr=0, **shared),
        ),
    ]:
        ours = partial(losses.dice_loss, reduction=reduction, **options)
        assert_agree(ours, peer, logits, labels[:, None])


@each_loss
def test_one_hot_probabilities_equal_indices(loss):
    logits, labels = batch()
    one_hot, weight = functional.one_hot(labels, 4).movedim(-1, 1).double(), torch.rand(3, 5, 6)
    for shared in ({}, {"weight": weight, "mask": weight > 0.3}):
        assert_close(
            evaluate(loss, [logits, one_hot], **shared), evaluate(loss, [logits, labels], **shared)
        )


def test_dice_with_an_absent_class():
    labels = torch.tensor([0, 0, 1, 1])
    logits = 20.0 * functional.one_hot(labels, 3)
    assert losses.dice_loss(logits, labels).item() == pytest.approx(1 / 3, abs=1e-6)
    for options in ({"skip_absent": True}, {"class_weight": [1, 1, 0]}, {"smooth": 1}):
        assert losses.dice_loss(logits, labels, **options).item() == pytest.approx(0, abs=1e-6)
    for margin in (40, 60, 90, 100, 1e4):
        assert all(
            x.isfinite().all() for x in evaluate(losses.dice_loss, [logits * margin / 20, labels])
        )


@each_loss
@pytest.mark.parametrize("classes", [1, 4, 9])
def test_an_ignored_label_is_a_mask(loss, classes):
    logits, labels = batch((3, classes, 5, 6), 255)
    counted = labels != 255
    expected = evaluate(loss, [logits, labels], mask=counted)
    for poison in (math.nan, math.inf, -math.inf):
        poisoned = logits.where(counted[:, None], poison)
        for given in (labels, labels.byte(), labels[:, None].short()):
            assert_close(evaluate(loss, [poisoned, given], ignore_index=255), expected)
        assert_close(loss(poisoned, labels, ignore_index=255), expected[0])
    nothing = evaluate(loss, [logits * math.nan, torch.full_like(labels, -100)])
    assert not any(x.any() for x in nothing)


@each_loss
def test_uint8_labels_do_not_wrap_onto_the_ignore_index(loss):
    logits, labels = torch.randn(2, 200), torch.tensor([156, 3])
    assert_close(loss(logits, labels.byte()), loss(logits, labels))


@each_loss
def test_a_class_can_be_ruled_out_with_minus_infinity(loss):
    logits, labels = batch()
    wider = functional.pad(logits, (0, 0, 0, 0, 0, 1), value=-math.inf)
    options = {"skip_absent": True} if loss is losses.dice_loss else {}
    value, gradient = evaluate(loss, [wider, labels], **options)
    assert_close((value, gradient[:, :4]), evaluate(loss, [logits, labels]))


def test_a_confident_mistake_keeps_its_size_and_gradient():
    for loss in LOSSES[:2]:
        value, gradient = evaluate(loss, [torch.tensor([[1e4, 0.0]]), torch.tensor([1])])
        assert_close((value, 2 * gradient), (torch.tensor(1e4), torch.tensor([[1.0, -1.0]])))


def test_dice_keeps_its_precision_over_a_million_pixels():
    logits, labels = torch.randn(1, 3, 1024, 1024), torch.randint(2, (1, 1024, 1024))
    exact = losses.dice_loss(logits.double(), labels).float()
    assert_close(losses.dice_loss(logits, labels), exact, rtol=1e-6, atol=0)


@each_loss
@pytest.mark.parametrize("requires_grad", [False, True])
def test_bad_labels_are_explained(loss, requires_grad):
    logits, labels = batch()
    logits.requires_grad_(requires_grad)
    for given, message in [
        ((logits, labels + 252), "from 0 to 3.*ignore_index"),
        ((logits, labels - 1), "from 0 to 3"),
        ((logits[:, :1], 255 * (labels > 1)), "from 0 to 1"),
        ((logits, labels.float()), "integer dtype"),
        ((logits.movedim(1, -1), labels), r"movedim\(-1, 1\)"),
        ((logits[:, 0], labels), r"logits\[:, None\]"),
        ((logits[:, 0, 0, 0], labels[:, 0, 0]), r"\[:, None\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            loss(*given)
    with pytest.raises(ValueError, match="class_weight must have one value for each of the 4"):
        loss(logits, labels, class_weight=[1, 2])
    with pytest.raises(ValueError, match="weight must have one value for each pixel"):
        loss(logits, labels, weight=torch.ones(1, 4, 1, 1))
    with pytest.raises(ValueError, match="ignore_index=0 names a class"):
        loss(logits, logits.softmax(1), ignore_index=0)


def test_focal_alpha_needs_one_channel():
    with pytest.raises(ValueError, match=r"alpha is for logits with one channel.*class_weight"):
        losses.focal_loss(*batch(), alpha=0.25)


@each_loss
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_a_mask_of_0_and_255_is_refused(loss, dtype):
    logits, labels = torch.randn(2, 1, 4, 4), (255 * torch.eye(4)).expand(2, 1, 4, 4).to(dtype)
    with pytest.raises(ValueError, match=r"from 0 to 1.*`labels > 0`"):
        loss(logits, labels)
    assert_close(loss(logits, labels, ignore_index=255), loss(logits, 0 * labels, mask=labels == 0))


@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.focal_loss])
def test_class_weights_of_1_change_nothing_for_soft_binary_labels(loss):
    logits, labels = torch.randn(2, 1, 5, 6), torch.rand(2, 1, 5, 6)
    assert_close(loss(logits, labels, class_weight=[1, 1]), loss(logits, labels))


@pytest.mark.parametrize("weight", [None, torch.tensor(2.0)])
def test_a_sample_whose_classes_are_all_skipped_is_not_counted_as_perfect(weight):
    logits, labels = torch.randn(2, 1, 5, 6), torch.rand(2, 1, 5, 6).round()
    labels[1] = 0
    dice = partial(losses.dice_loss, skip_absent=True, weight=weight, reduction="sample_mean")
    assert_close(dice(logits, labels), dice(logits[:1], labels[:1]))


def test_class_weights_can_be_learned():
    logits, labels = batch(ignored=-100)
    weights = (CLASS_WEIGHT + 1).requires_grad_()
    assert gradcheck(lambda x: losses.cross_entropy(logits, labels, class_weight=x), [weights])
