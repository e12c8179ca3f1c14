import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from setpoint import depth, losses
from tests.losses.cases import CASES, SHAPE, each, log_ratio, some_mask


@each([case for case in CASES if case.function is not log_ratio])
def test_defaults_are_the_functions(case):
    def options(callable_):
        parameters = inspect.signature(callable_).parameters.values()
        return {p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY}

    ours, theirs = options(case.module), options(case.function)
    # The mask belongs to a call, and intrinsics may.
    del theirs["mask"]
    assert {**ours, "intrinsics": None} == {**theirs, "intrinsics": None}


@each()
def test_a_module_and_its_copies_equal_the_function(case):
    tensors, mask, weight = case.tensors(), some_mask(), torch.rand(SHAPE)
    module = case.module(**case.options, weight=weight, reduction="sample_mean")
    expected = case(*tensors, mask=mask, weight=weight, reduction="sample_mean")
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module, protocol=2))):
        assert_close(twin(*case.arguments(tensors), mask=mask), expected)
    expected = case(*tensors, weight=2, reduction="sample_mean")
    assert_close(module(*case.arguments(tensors), weight=2), expected)


@each()
def test_tensors_are_buffers(case):
    module = case.module(**case.options, weight=torch.ones(9, 11)).to("meta")
    assert module.weight.is_meta
    assert list(module.state_dict()) == ["weight", *{"class_weight"} & set(case.options)]
    assert not list(module.parameters())


def test_a_parameter_as_weight_is_learned():
    module = losses.MSELoss(weight=torch.nn.Parameter(torch.ones(2)))
    module(torch.tensor([1.0, 2.0]), torch.zeros(2)).backward()
    assert [p.grad.tolist() for p in module.parameters()] == [[0.5, 2.0]]


def test_repr_shows_the_options():
    assert (
        repr(losses.HuberLoss(weight=2.0)) == "HuberLoss(weight=2.0, reduction='mean', delta=1.0)"
    )


@pytest.mark.parametrize(
    ("module", "options"),
    [
        (losses.MSELoss, {"reduction": "average"}),
        (losses.RMSELoss, {"reduction": "sum"}),
        (losses.HuberLoss, {"delta": 0}),
        (losses.QuantileLoss, {"quantile": 90}),
        (losses.CauchyLoss, {"scale": -1}),
        (losses.CrossEntropyLoss, {"label_smoothing": 2}),
        (losses.CrossEntropyLoss, {"ignore_index": None}),
        (losses.CrossEntropyLoss, {"class_weight": (1, -1)}),
        (losses.FocalLoss, {"gamma": -1}),
        (losses.FocalLoss, {"alpha": 2}),
        (losses.DiceLoss, {"beta": -1}),
        (losses.DiceLoss, {"reduction": "sum"}),
        (losses.DistanceLoss, {"dim": 1.5}),
        (losses.SSIMLoss, {"data_range": 0}),
        (losses.SSIMLoss, {"window_size": 4, "data_range": 1}),
        (losses.SSIMLoss, {"backend": "cuda", "data_range": 1}),
        (losses.MSSSIMLoss, {"scale_weights": (), "data_range": 1}),
        (depth.SILogLoss, {"lam": 1.5}),
        (depth.SILogLoss, {"convention": "eigen"}),
        (depth.SILogLoss, {"lam": 0.3, "convention": "bts"}),
        (depth.BerHuLoss, {"threshold": 0}),
        (depth.ScaleShiftInvariantLoss, {"trim": 1}),
        (depth.ScaleShiftInvariantLoss, {"alignment": "mean"}),
        (depth.GradientMatchingLoss, {"scales": 0}),
        (depth.PhotometricLoss, {"ssim_weight": 2}),
    ],
)
def test_a_bad_option_fails_early_and_by_name(module, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        module(**options)
    with pytest.raises(ValueError, match=next(iter(options))):
        module.function(torch.ones(SHAPE), torch.ones(SHAPE), **options)


@each([case for case in CASES if case.function is not log_ratio])
def test_nonsense_for_any_option_fails_when_the_module_is_built(case):
    for name in set(inspect.signature(case.module).parameters) - {"intrinsics"}:
        with pytest.raises((TypeError, ValueError), match=name):
            case.module(**{**case.options, name: "nonsense"})
    with pytest.raises(TypeError, match="wieght"):
        case.module(**case.options, wieght=2)


@each([case for case in CASES if case.function is not log_ratio])
def test_inputs_keep_their_names_and_a_call_may_replace_any_option(case):
    module, tensors = case.module(**case.options), case.tensors()
    names = inspect.signature(module.forward).parameters
    inputs = dict(zip(names, case.arguments(tensors), strict=False))
    assert list(inputs) == list(inspect.signature(case.function).parameters)[: len(inputs)]
    assert_close(module(**inputs, reduction="none"), case(*tensors, reduction="none"))


def test_numbers_given_as_tensors_or_arrays_are_held_as_numbers():
    module = losses.FocalLoss(torch.tensor(1.5), alpha=np.float32(0.25), ignore_index=np.int64(9))
    assert [type(x) for x in (module.gamma, module.alpha, module.ignore_index)] == [
        float,
        float,
        int,
    ]
    assert not module.state_dict()


def test_a_subclass_keeps_its_own_signature():
    class Scaled(losses.HuberLoss):
        def __init__(self, factor):
            super().__init__(delta=0.5, weight=factor)

    assert list(inspect.signature(Scaled).parameters) == ["factor"]
    assert Scaled(4)(torch.ones(1), torch.zeros(1)) == 1.5


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_casting_a_model_to_half_precision_leaves_the_options_alone(dtype):
    logits, maps = torch.randn(32, 3), 1 + torch.rand(2, 1, 5, 6)
    for module, inputs in [
        (losses.CrossEntropyLoss(class_weight=[1e-8, 2e-8, 3e-8]), (logits, logits.argmin(1))),
        (losses.MSELoss(weight=torch.tensor(1.001e5)), maps),
        (depth.NormalLoss(intrinsics=torch.tensor([518.8579, 519.4696, 2.58, 3.74])), maps),
    ]:
        expected = module(*inputs)
        torch.nn.Sequential(module).to(dtype)
        assert_close(module(*inputs), expected, rtol=0, atol=0)
        assert all(buffer.is_meta for buffer in module.to("meta", dtype).buffers())
