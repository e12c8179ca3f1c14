"""Which inputs reach a fused kernel, as the autograd graph shows."""

import pytest
import torch

from setpoint import losses
from tests.losses.cases import CASES, SHAPE, each, some_mask

LARGE = (3, 1, 80, 80)
NEVER_FUSED = {
    "log_ratio",
    "depth.confidence_loss",
    "depth.scale_shift_invariant_loss-median-trim",
    "depth.normal_loss",
}
WITH_A_KERNEL = [case for case in CASES if case.name not in NEVER_FUSED]
OF_RESIDUALS = [case for case in WITH_A_KERNEL if case.elementwise and "invariant" not in case.name]

as_shipped = pytest.mark.parametrize("path", ["shipped"], indirect=True)


def node_types(node):
    if node is None:
        return set()
    return {type(node).__name__}.union(*[node_types(child) for child, _ in node.next_functions])


def is_fused(case, shape):
    pred, *rest = case.tensors(torch.float32, shape)
    value = case(pred.requires_grad_(), *rest, mask=some_mask(shape))
    return "_FusedBackward" in node_types(value.grad_fn)


@as_shipped
@each(WITH_A_KERNEL)
def test_a_large_input_is_fused(case):
    assert is_fused(case, LARGE)


@as_shipped
@each(WITH_A_KERNEL)
def test_a_small_input_is_plain_for_a_loss_of_residuals_and_fused_for_others(case):
    assert is_fused(case, SHAPE) == (case not in OF_RESIDUALS)


@each(WITH_A_KERNEL)
def test_the_suites_small_inputs_can_be_made_to_fuse(case):
    assert is_fused(case, SHAPE)


@pytest.mark.parametrize("penalty", [losses.l1_penalty, losses.l2_penalty])
def test_a_penalty_is_fused(penalty):
    assert "_FusedPenaltyBackward" in node_types(penalty(torch.nn.Linear(4, 3)).grad_fn)
