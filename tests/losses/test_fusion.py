"""Which inputs reach a fused kernel, as the autograd graph shows."""

import pytest
import torch

from setpoint import losses
from tests.losses.cases import CASES, SHAPE, each, some_mask

LARGE = (3, 1, 80, 80)
NEVER_FUSED = {
    "log_ratio",
    "quantile_loss",
    "cross_entropy-soft",
    "dice_loss-binary",
    "total_variation",
    "depth.smoothness_loss",
    "depth.gradient_matching_loss",
    "depth.confidence_loss",
    "depth.scale_shift_invariant_loss-median-trim",
    "depth.relative_loss",
    "depth.pearson_loss",
}
WITH_A_KERNEL = [case for case in CASES if case.name not in NEVER_FUSED]
ROBUST = ("charbonnier", "log_cosh", "cauchy", "welsch", "geman")
SHORT_FORMULAS = [
    case
    for case in WITH_A_KERNEL
    if (case.elementwise or case.name == "rmse_loss")
    and "invariant" not in case.name
    and not case.name.startswith(ROBUST)
]

as_shipped = pytest.mark.parametrize("path", ["shipped"], indirect=True)


def node_types(node):
    if node is None:
        return set()
    return {type(node).__name__}.union(*[node_types(child) for child, _ in node.next_functions])


def is_fused(case, shape):
    pred, *rest = case.tensors(torch.float32, shape)
    value = case(pred.requires_grad_(), *rest, mask=some_mask(shape))
    return any(name.startswith("_Fused") for name in node_types(value.grad_fn))


@as_shipped
@each(WITH_A_KERNEL)
def test_a_large_input_is_fused(case):
    assert is_fused(case, LARGE)


@as_shipped
@each(WITH_A_KERNEL)
def test_a_small_input_is_plain_for_a_short_formula_and_fused_for_others(case):
    assert is_fused(case, SHAPE) == (case not in SHORT_FORMULAS)


@each(WITH_A_KERNEL)
def test_the_suites_small_inputs_can_be_made_to_fuse(case):
    assert is_fused(case, SHAPE)


@pytest.mark.parametrize("penalty", [losses.l1_penalty, losses.l2_penalty])
def test_a_penalty_is_fused(penalty):
    assert "_FusedPenaltyBackward" in node_types(penalty(torch.nn.Linear(4, 3)).grad_fn)


def test_the_default_cross_entropy_is_one_node():
    logits = torch.randn(2, 3, 4, 5, requires_grad=True)
    value = losses.cross_entropy(logits, torch.randint(3, (2, 4, 5)))
    assert node_types(value.grad_fn) == {"_FusedMeanBackward", "AccumulateGrad"}


@each([case for case in CASES if case.name in NEVER_FUSED])
def test_the_other_losses_have_one_formula(case):
    assert not is_fused(case, SHAPE)
