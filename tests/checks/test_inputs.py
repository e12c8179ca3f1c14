"""The kinds of loss and input that `check` takes, and how probes respect them."""

import dataclasses
import functools

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from setpoint.checks import check


def rmse(pred, target):
    return (pred - target).square().mean().sqrt()


def codes(report):
    assert not [item for item in report.skipped if "itself failed" in item.reason], report
    return [finding.code for finding in report.errors]


def pair(*shape):
    return torch.randn(shape or (4, 6)), torch.randn(shape or (4, 6))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *((shape, torch.float32) for shape in [(1,), (7,), (1, 1), (2, 3, 4), (2, 1, 3, 4, 5)]),
        *(((3, 5), dtype) for dtype in (torch.float64, torch.float16, torch.bfloat16)),
        *(((8, 1, 90, 70), dtype) for dtype in (torch.float32, torch.float16)),
    ],
)
def test_any_shape_and_dtype(shape, dtype):
    pred, target = (tensor.to(dtype) for tensor in pair(*shape))
    assert codes(check(F.l1_loss, pred, target)) == []
    assert codes(check(rmse, pred, target)) == ["nonfinite"]


def test_empty_input_beside_one_that_is_cropped():
    inputs = *pair(8, 1, 90, 70), torch.zeros(8, 0, 4)
    assert codes(check(lambda p, t, boxes: rmse(p, t) + boxes.sum(), *inputs)) == ["nonfinite"]


def test_scalar_inputs():
    assert codes(check(rmse, torch.tensor(1.0), torch.tensor(3.0))) == ["nonfinite"]


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_ambient_mode_changes_nothing(mode):
    with mode():
        assert codes(check(F.mse_loss, *pair())) == []
        assert codes(check(rmse, *pair())) == ["nonfinite"]


def test_keywords_all_go_to_the_loss():
    def loss(*, pred, target, loss, ignore, seed):
        assert (loss, ignore, seed) == (1, 2, 3)
        return rmse(pred, target)

    pred, target = pair()
    assert codes(check(loss, pred=pred, target=target, loss=1, ignore=2, seed=3)) == ["nonfinite"]


def test_tensors_in_a_dataclass():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        depth: torch.Tensor
        name: str = "a"

    pred, target = pair()
    assert codes(check(lambda p, b: rmse(p, b.depth), pred, Batch(target))) == ["nonfinite"]


def test_partial_method_and_callable_object():
    class Criterion:
        def __call__(self, pred, target):
            return rmse(pred, target)

    for loss in (Criterion(), Criterion().__call__, functools.partial(rmse)):
        assert codes(check(loss, *pair())) == ["nonfinite"]


def test_model_as_first_input_is_differentiated_by_its_parameters():
    model = nn.Linear(3, 2)
    assert codes(check(lambda m: sum(p.square().sum() for p in m.parameters()), model)) == []
    cut = check(lambda m: sum(p.data.square().sum() for p in m.parameters()), model)
    assert codes(cut) == ["no-gradient"]
    assert codes(check(lambda: model.weight.data.square().sum())) == ["no-gradient"]
    assert codes(check(lambda ps: sum(p.norm() for p in ps), model.parameters())) == []
    assert model.weight.grad is None and isinstance(model.weight, nn.Parameter)


def test_compiled_loss_is_checked_eagerly():
    def never(*_):
        raise AssertionError("compiled")

    assert codes(check(torch.compile(rmse, backend=never), *pair())) == ["nonfinite"]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_cannot_be_watched_is_skipped():
    report = check(torch.jit.script(rmse), *pair())
    assert codes(report) == ["nonfinite"]
    assert {"device", "broadcast"} <= {item.code for item in report.skipped}


def test_loss_that_fails_only_while_it_is_watched_is_not_at_fault():
    def loss(pred, target):
        assert pred.contiguous() is pred
        return F.mse_loss(pred, target)

    report = check(loss, *pair())
    assert codes(report) == [] and "device" in {item.code for item in report.skipped}


def test_labels_stay_labels_and_probabilities_stay_probabilities():
    seen = []
    record = seen.append  # `check` would empty a list that the loss can reach.

    def loss(probabilities, labels):
        record((probabilities.detach().float(), labels))
        return F.nll_loss((probabilities + 1e-3).log(), labels)

    check(loss, torch.randn(8, 3).softmax(1), torch.randint(3, (8,)))
    assert len(seen) > 10
    for probabilities, labels in seen:
        assert labels.dtype == torch.int64 and set(labels.tolist()) <= {0, 1, 2}
        assert probabilities.min() >= 0 and probabilities.max() <= 1


def test_loop_over_every_pixel_of_a_large_input_ends():
    def loss(pred, target):
        rows, columns = pred.shape[-2:]
        pixels = [(i, j) for i in range(rows) for j in range(columns)]
        return sum((pred[..., i, j] - target[..., i, j]).abs().mean() for i, j in pixels)

    report = check(loss, *pair(8, 1, 240, 320))
    assert report.ok
    assert any(item.probe == "the inputs at full size" for item in report.skipped)


def test_work_at_full_size_does_not_grow_with_the_input():
    def full_size_calls(batch):
        shapes = []
        record = shapes.append
        check(lambda p, t: record(p.shape) or F.l1_loss(p, t), *pair(batch, 1, 120, 160))
        return sum(shape.numel() > 20_000 for shape in shapes)

    assert full_size_calls(4) == full_size_calls(40) <= 3


def test_class_indices_as_prediction_are_an_error():
    report = check(F.l1_loss, torch.randint(3, (8,)), torch.rand(8))
    assert codes(report) == ["no-gradient"]


@pytest.mark.parametrize(
    ("arguments", "error", "advice"),
    [
        ((nn.MSELoss, *pair()), TypeError, r"MSELoss\(\)"),
        ((torch.tensor(1.0), *pair()), TypeError, "the loss itself"),
        ((rmse, *pair(0, 3)), ValueError, "`pred` is empty"),
        ((rmse, torch.rand(3), torch.ones(3, dtype=torch.uint16)), ValueError, r"\.float\(\)"),
        ((rmse,), TypeError, "example tensors"),
        ((rmse, torch.empty(3, device="meta")), ValueError, "`pred` is on the meta device"),
    ],
)
def test_bad_call_says_what_to_do(arguments, error, advice):
    with pytest.raises(error, match=advice):
        check(*arguments)


@pytest.mark.gpu
def test_inputs_on_a_gpu():
    pred, target = (tensor.cuda() for tensor in pair())
    state = torch.cuda.get_rng_state()
    assert codes(check(lambda p, t: rmse(F.dropout(p - t), 0), pred, target)) == ["nonfinite"]
    assert torch.equal(state, torch.cuda.get_rng_state())
