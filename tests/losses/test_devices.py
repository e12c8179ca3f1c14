"""What a loss asks of an accelerator, as seen on the meta device."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from setpoint import depth, losses
from setpoint._torch import DispatchMode
from tests.losses.cases import SHAPE, each, evaluate, some_mask

# On MPS, these treat their bounds and NaN in other ways.
DEVICE_DEPENDENT = ("threshold.", "hardtanh")


class Watch(DispatchMode):
    """Lists the operators that run, and those among them that copy from the host."""

    def __init__(self):
        super().__init__()
        self.operators, self.uploads = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.__name__
        self.operators.append(name)
        from_host = any(torch.is_tensor(x) and x.is_cpu for x in tree_leaves(args))
        if name.startswith("lift_fresh") or ("copy" in name and from_host and result.is_meta):
            self.uploads.append(name)
        return result


def watched(function, *arguments, **keywords):
    with Watch() as watch:
        function(*arguments, **keywords)
    return watch


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@each()
def test_nothing_is_copied_from_the_host_and_no_operator_depends_on_the_device(case):
    tensors = [x.to("meta") for x in case.tensors(torch.float32)]
    on_the_host = {"mask": torch.tensor(True), "weight": torch.rand(SHAPE[0], 1, 1, 1)}
    for shared in ({}, {"mask": some_mask().to("meta"), "weight": 2.0}, on_the_host):
        watch = watched(evaluate, case, tensors, **shared)
        assert not watch.uploads
        assert not [name for name in watch.operators if name.startswith(DEVICE_DEPENDENT)]


@pytest.mark.parametrize("module", [losses.CrossEntropyLoss, losses.FocalLoss, losses.DiceLoss])
def test_class_weights_on_the_host_are_filled_in_once(module):
    tensors = [meta(2, 100, 5), meta(2, 5, dtype=torch.int64)]
    weights = torch.rand(100)
    for loss in (
        partial(module.function, class_weight=weights),
        partial(module.function, class_weight=weights.tolist()),
        module(class_weight=weights.tolist()),
    ):
        first, second = (watched(evaluate, loss, tensors) for _ in range(2))
        assert not first.uploads
        assert second.operators.count("full.default") == 0


def test_cameras_on_the_host_are_not_copied():
    matrix = [[9.0, 0, 5], [0, 8, 4], [0, 0, 1]]
    for camera in (matrix, torch.tensor(matrix), (torch.tensor([9.0, 7.0]), 8, 5, 4)):
        tensors = [meta(2, 9, 11), meta(2, 9, 11)]
        assert not watched(evaluate, depth.normal_loss, tensors, intrinsics=camera).uploads


def test_counts_on_the_host_are_not_copied():
    on_the_host = [3, 2.0, torch.tensor(4), torch.ones(5, dtype=torch.bool)]
    assert not watched(losses.pooling_factors, on_the_host, device="meta").uploads
    mixed = [*on_the_host, meta(5, dtype=torch.bool)]
    assert not watched(losses.pooling_factors, mixed).uploads
    assert losses.pooling_factors(mixed).is_meta


def test_numbers_first_seen_in_inference_mode_or_a_transform_still_train():
    logits, labels = torch.randn(4, 3), torch.tensor([0, 1, 2, 1])
    loss = partial(losses.cross_entropy, class_weight=[0.37, 1.1, 2.3], label_smoothing=0.1)
    with torch.inference_mode():
        loss(logits, labels)
    expected = torch.func.grad(loss)(logits, labels)
    assert_close(2 * evaluate(loss, [logits, labels])[1], expected)
