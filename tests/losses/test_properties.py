"""What every loss guarantees about masks, weights, reductions and awkward inputs."""

import math

import pytest
import torch
from torch.testing import assert_close

from setpoint import depth, losses
from tests.losses.cases import CASES, SHAPE, each, evaluate, some_mask

POISONS = (math.nan, math.inf, -math.inf, 0.0, -3.0, 1e38)


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def assert_finite(tensors):
    assert all(x.isfinite().all() for x in tensors)


def _is_a_mean_of_pixels(case):
    changes_the_divisor = {"class_weight", "ignore_index"} & set(case.options)
    return case.joins_channels and not case.pooled and not changes_the_divisor


def test_every_loss_has_a_case():
    covered = {case.function for case in CASES} | {case.module for case in CASES}
    for area in (losses, depth):
        endings = ("loss", "variation", "entropy")
        names = [name for name in area.__all__ if name.lower().endswith(endings)]
        assert {getattr(area, name) for name in names} - covered <= {losses.PointwiseLoss}


@each()
@pytest.mark.parametrize(
    ("every_gradient", "path"),
    [(False, "as-large"), (True, "as-large"), (True, "shipped")],
    indirect=["path"],
)
def test_masked_out_poison_changes_nothing(case, every_gradient):
    tensors, mask = case.tensors(torch.float32), some_mask()
    tensors.append(case.per_element(torch.rand_like(tensors[0])))
    wrt = len(tensors) if every_gradient else 1
    for reduction in case.reductions:

        def loss(*inputs, reduction=reduction):
            return case(*inputs[:-1], weight=inputs[-1], mask=mask, reduction=reduction)

        clean = evaluate(loss, tensors, wrt=wrt)
        assert_finite(clean)
        assert not any(gradient.masked_select(~mask).any() for gradient in clean[1:])
        for poison in POISONS:
            assert_equal(evaluate(loss, [x.where(mask, poison) for x in tensors], wrt=wrt), clean)


@each([case for case in CASES if case.finds_holes])
def test_holes_act_as_a_mask(case):
    (pred, target, *rest), mask = case.tensors(), some_mask()
    expected = evaluate(case, [pred, target, *rest], mask=mask)
    for hole in POISONS[:-1]:
        holed = [pred.where(mask, math.nan), target.where(mask, hole), *rest]
        assert_equal(evaluate(case, holed), expected)
        assert_finite(evaluate(case, holed, wrt=2))


@each()
def test_a_nan_at_a_valid_element_shows(case):
    lone = torch.zeros(SHAPE, dtype=torch.bool)
    lone[0, 0, 4, 5] = True
    for mask in (None, some_mask(), lone):
        for requires_grad in (False, True):
            pred, *rest = case.tensors(torch.float32)
            pred[0, 0, 4, 5] = math.nan
            for reduction in case.reductions:
                pred.requires_grad_(requires_grad)
                assert case(pred, *rest, mask=mask, reduction=reduction).isnan().any()


@each()
def test_nothing_valid_gives_an_attached_zero(case):
    poisoned = [x * math.nan for x in case.tensors()]
    empty = case.tensors(shape=(0, *SHAPE[1:]))
    for reduction in case.reductions:
        for weight in (None, torch.tensor(2.0)):
            shared = {"reduction": reduction, "weight": weight}
            results = evaluate(case, poisoned, mask=torch.tensor(False), **shared)
            results += evaluate(case, empty, **shared)
            assert not any(x.any() for x in results)


@each()
def test_zero_weights_give_zero(case):
    for reduction in case.reductions:
        for weight in (0, torch.zeros(SHAPE)):
            results = evaluate(case, case.tensors(), weight=weight, reduction=reduction)
            assert not any(x.any() for x in results)


@each([case for case in CASES if case.zero_when_perfect])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_perfect_prediction_gives_zero(case, dtype):
    for tensors in (case.tensors(dtype), [torch.full_like(x, 0.3) for x in case.tensors(dtype)]):
        for mask in (None, some_mask()):
            for wrt in (1, case.inputs):
                value, *gradients = evaluate(case, case.perfect(tensors), wrt=wrt, mask=mask)
                assert value == 0
                assert_finite(gradients)


@each()
def test_awkward_predictions_are_finite_and_never_negative(case):
    pred, *rest = case.tensors(torch.float32)
    one_pixel = torch.zeros(SHAPE, dtype=torch.bool)
    one_pixel[1, 0, 3, 3] = True
    nearly = case.perfect([pred, *rest])[0] * (1 + 2e-7 * torch.randn_like(pred))
    awkward = [0 * pred, 0 * pred + 0.3, -pred, pred - 1, pred.round() - 1, 1e6 * pred, nearly]
    for candidate in awkward + [scale * pred for scale in (1e-10, 1e-20, 1e-30, 1e-42)]:
        for mask in (None, one_pixel):
            for reduction, wrt in (("mean", 1), ("none", case.inputs)):
                results = evaluate(
                    case, [candidate, *rest], wrt=wrt, mask=mask, reduction=reduction
                )
                assert_finite(results)
                assert (results[0] >= 0).all() or not case.zero_when_perfect


@each()
def test_zero_predictions_have_finite_gradients_in_float16(case):
    pred, *rest = case.tensors(torch.float16)
    for candidate in (0 * pred, -pred, pred.round() - 1):
        assert_finite(evaluate(case, [candidate, *rest]))


@each()
def test_a_uniform_weight_multiplies(case):
    tensors, mask = case.tensors(), some_mask()
    for reduction in case.reductions:
        plain = evaluate(case, tensors, mask=mask, reduction=reduction)
        factor = 1 if reduction == "weighted_mean" else 5
        for weight in (5, torch.tensor(5), torch.full((3, 1, 1, 1), 5.0), torch.full((1, 11), 5.0)):
            weighted = evaluate(case, tensors, mask=mask, weight=weight, reduction=reduction)
            assert_close(weighted, [factor * x for x in plain])


@each([case for case in CASES if case.elementwise or _is_a_mean_of_pixels(case)])
def test_reductions_follow_their_definitions(case):
    tensors, mask, weight = case.tensors(), some_mask(), torch.rand(SHAPE, dtype=torch.float64)
    if case.joins_channels:
        mask, weight = mask[:, 0], weight[:, 0]
    each_element = case(*tensors, mask=mask, reduction="none")
    assert not each_element[~mask].any()
    weighted = weight * each_element
    expected = {
        "none": weighted,
        "sum": weighted.sum(),
        "mean": weighted.sum() / mask.sum(),
        "weighted_mean": weighted.sum() / weight[mask].sum(),
        "sample_mean": (weighted[0][mask[0]].mean() + weighted[1][mask[1]].mean()) / 2,
    }
    for reduction, value in expected.items():
        actual, _ = evaluate(case, tensors, mask=mask, weight=weight, reduction=reduction)
        assert_close(actual, value)


@each([case for case in CASES if case.name != "depth.berhu_loss"])
def test_sample_mean_is_the_mean_of_the_non_empty_samples(case):
    tensors, mask, weight = case.tensors(), some_mask(), torch.rand(SHAPE)
    alone = [
        case(*[x[i : i + 1] for x in tensors], mask=mask[i : i + 1], weight=weight[i : i + 1])
        for i in range(2)
    ]
    assert_close(case(*tensors, mask=mask, weight=weight, reduction="sample_mean"), sum(alone) / 2)
    if case.pooled:
        each_sample = case(*tensors, mask=mask, weight=weight, reduction="none")
        assert_close(each_sample, torch.stack([*alone, 0 * alone[0]]))


@each()
def test_masks_broadcast(case):
    tensors, mask = case.tensors(), some_mask()
    for part in (mask[0, 0], mask[:, :, :1, -1:], mask[0, 0, :1], torch.tensor(True)):
        full = case.per_element(part.expand_as(tensors[0]).clone())
        assert_close(evaluate(case, tensors, mask=part), evaluate(case, tensors, mask=full))
    assert_close(evaluate(case, tensors, mask=torch.tensor(True)), evaluate(case, tensors))


@each()
@pytest.mark.parametrize("batch", [1, 2, 3])
def test_a_mask_or_weight_with_no_channel_axis_is_each_samples_pixels(case, batch):
    tensors = case.tensors(shape=(batch, *SHAPE[1:]))
    for name, given in (("mask", some_mask()[:batch]), ("weight", torch.rand(SHAPE)[:batch])):
        assert_equal(
            evaluate(case, tensors, **{name: given[:, 0]}), evaluate(case, tensors, **{name: given})
        )


@each()
def test_memory_layout_and_the_channel_axis_do_not_matter(case):
    tensors, mask = case.tensors(torch.float32), some_mask()
    for layout in (
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.mT.contiguous().mT,
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
    ):
        moved = [layout(x) for x in tensors]
        assert_close(evaluate(case, moved, mask=layout(mask)), evaluate(case, tensors, mask=mask))
        assert_close(evaluate(case, moved), evaluate(case, tensors))
    if case.joins_channels or case.classifies:
        return
    value, gradient = evaluate(case, [x[:, :1] for x in tensors], mask=mask)
    assert_close(
        evaluate(case, [x[:, 0] for x in tensors], mask=mask[:, 0]), (value, gradient[:, 0])
    )


@each()
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_computed_in_float32(case, dtype):
    # The sum of this many elements overflows float16.
    tensors = case.tensors(dtype, (2, 1, 200, 200) if case.elementwise else SHAPE)
    expected, slope = evaluate(case, [x.double() for x in tensors])
    for autocast in (False, True):
        with torch.autocast("cpu", dtype, enabled=autocast):
            value, gradient = evaluate(case, tensors)
            assert_close(case(*tensors), value, rtol=1e-4, atol=0)
        assert (value.dtype, gradient.dtype) == (torch.float32, dtype)
        assert_close(value.double(), expected, rtol=1e-4, atol=0)
        if "trim" not in case.options:  # Ties may fall either way.
            assert_close(gradient.double(), slope, rtol=1e-2, atol=1e-3 * slope.abs().max() + 1e-7)


@each([case for case in CASES if case.inputs > 1 and not case.classifies])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int64], ids=str)
def test_integer_targets(case, dtype):
    pred, target, *rest = case.tensors(torch.float32)
    top = 250 if dtype == torch.uint8 else 65_000
    target = ((target - 0.6).relu() * top).round()
    pred = top * pred / 2
    results = evaluate(case, [pred, target.to(dtype), *rest])
    assert_finite(results)
    assert_equal(results, evaluate(case, [pred, target, *rest]))


@each([case for case in CASES if case.elementwise and "invariant" not in case.name])
@pytest.mark.parametrize("shape", [(), (1,), (5,), (2, 3), (2, 1, 3, 1, 2)], ids=str)
def test_elementwise_losses_take_any_shape(case, shape):
    tensors = case.tensors(shape=shape)
    value, gradient = evaluate(case, [x.reshape(1, -1) for x in tensors])
    for reduction in ("mean", "sample_mean"):
        assert_close(evaluate(case, tensors, reduction=reduction), (value, gradient.view(shape)))


@each([case for case in CASES if "ssim" not in case.name])
@pytest.mark.parametrize("size", [(1, 1), (1, 4), (2, 1), (2, 2)], ids=str)
def test_tiny_maps_are_finite(case, size):
    for mask in (None, torch.tensor(True)):
        assert_finite(evaluate(case, case.tensors(shape=(2, 1, *size)), mask=mask))


@each()
def test_the_result_can_be_changed_in_place(case):
    pred, *rest = case.tensors()
    _, expected = evaluate(case, [pred, *rest])
    result = case(pred.requires_grad_(), *rest)
    result /= 2
    assert_close(torch.autograd.grad(result, pred)[0], expected)


@each()
def test_a_target_mask_or_weight_from_inference_mode(case):
    pred, *rest = case.tensors()
    for shared in ({}, {"mask": some_mask()}, {"weight": torch.rand(SHAPE, dtype=torch.float64)}):
        with torch.inference_mode():
            teacher, theirs = [x.clone() for x in rest], {k: x.clone() for k, x in shared.items()}
        actual = evaluate(case, [pred, *teacher], **theirs)
        assert_close(actual, evaluate(case, [pred, *rest], **shared))


@each()
def test_a_mask_that_stores_true_as_255(case):
    """As one from a one-bit image that Pillow has read does."""
    tensors, mask = case.tensors(), some_mask()
    from_a_file = (255 * mask.byte()).view(torch.bool)
    assert_equal(evaluate(case, tensors, mask=from_a_file), evaluate(case, tensors, mask=mask))


@each()
def test_no_input_is_changed(case):
    tensors, mask, weight = case.tensors(), some_mask(), torch.rand(SHAPE, dtype=torch.float64)
    for reduction in case.reductions:
        for shared in ({}, {"mask": mask}, {"weight": weight}, {"mask": mask, "weight": weight}):
            evaluate(case, tensors, reduction=reduction, **shared)
    assert [x._version for x in (*tensors, weight)] == [0] * (case.inputs + 1)
    assert_equal(mask, some_mask())


@each()
def test_bad_arguments_are_named(case):
    tensors = case.tensors()
    for error, message, shared in [
        (TypeError, "mask must be boolean.*float32", {"mask": torch.ones(SHAPE)}),
        (ValueError, r"mask must broadcast.*\(2, 9, 11\)", {"mask": some_mask()[:2, 0]}),
        (ValueError, "weight must broadcast", {"weight": torch.ones(1, *SHAPE)}),
        (TypeError, "weight must be a number or a tensor, got list", {"weight": [1.0]}),
        (ValueError, "weight must be finite, got nan", {"weight": math.nan}),
        (ValueError, "reduction must be one of.*'average'", {"reduction": "average"}),
        *[(ValueError, "not a mean", {"reduction": "sum"})] * case.pooled,
    ]:
        with pytest.raises(error, match=message):
            case(*tensors, **shared)
    with pytest.raises(TypeError, match="must be a tensor, got ndarray"):
        case(*tensors[:-1], tensors[-1].numpy())
    if case.inputs > 1:
        with pytest.raises(ValueError, match=r"9, 11\).*9, 1\)"):
            case(*tensors[:-1], tensors[-1][..., :1])
