"""A built-in loss brings its count of valid elements to an objective."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch.testing import assert_close

import setpoint as sp
from setpoint import _counts, depth, losses
from tests.losses.cases import each, some_mask


def measured(terms):
    objective = sp.Objective({"a": 1.0})
    for term in terms:
        objective({"a": term})
    objective.step()
    return objective.metrics()["a/value"]


def errors(value, valid, size=8, **options):
    """An L1 loss of `value`, over `valid` elements."""
    pred = torch.full((1, size), float(value), requires_grad=True)
    mask = None if valid is None else torch.arange(size)[None] < valid
    return losses.l1_loss(pred, torch.zeros(1, size), mask=mask, **options)


@each()
def test_an_empty_batch_is_no_measurement(case):
    pred, *rest = case.tensors(torch.float32)
    pred.requires_grad_()
    for reduction in set(case.reductions) - {"none"}:
        full = case(pred, *rest, mask=some_mask(), reduction=reduction)
        empty = case(pred, *rest, mask=torch.tensor(False), reduction=reduction)
        assert type(full) is torch.Tensor
        assert measured([empty, full, empty]) == pytest.approx(full.item())


def test_a_batch_with_every_label_ignored_is_no_measurement():
    logits = torch.zeros(4, 2, requires_grad=True)
    terms = [losses.cross_entropy(logits, torch.full((4,), label)) for label in (0, -100)]
    assert measured(terms) == pytest.approx(math.log(2))


def test_micro_batches_are_measured_as_the_joined_batch():
    assert measured([errors(1, 6), errors(5, 2)]) == 2
    assert measured([errors(1, None), errors(6, 2)]) == 2
    heavy = errors(5, 2, weight=torch.tensor(3.0), reduction="weighted_mean")
    assert measured([errors(1, 6, reduction="weighted_mean"), heavy]) == 3
    assert measured([errors(1, 6, reduction="sum"), errors(5, 2, reduction="sum")]) == 8


def test_a_vector_goal_of_one_element_takes_the_count_too():
    objective = sp.Objective({"vector": sp.AtMost(1.0, shape=1), "scalar": 1.0})
    for value, valid in [(1, 6), (9, 0), (5, 2)]:
        objective({"vector": errors(value, valid), "scalar": errors(value, 8)})
    metrics = objective.metrics()
    assert (metrics["vector/value"], metrics["scalar/value"]) == (2, 5)


def test_the_count_does_not_scale_the_gradient():
    pred, objective = torch.ones(1, 2, 2, requires_grad=True), sp.Objective({"a": 2.0})
    objective({"a": depth.l1_loss(pred, torch.tensor([[[3.0, 0], [3, 0]]]))}).backward()
    assert pred.grad.tolist() == [[[-1, 0], [-1, 0]]]


def test_a_term_keeps_the_count_unless_it_says_otherwise():
    assert measured([sp.Term(errors(1, 6)), sp.Term(errors(5, 2))]) == 2
    assert measured([sp.Term(errors(1, 6), count=1), sp.Term(errors(5, 2), count=1)]) == 3
    assert measured([sp.Term(errors(1, 6), measured=1.0), sp.Term(errors(5, 0), measured=5.0)]) == 3


def test_arithmetic_leaves_the_count_behind():
    total = errors(1, 0)
    total += errors(5, 2)
    assert measured([total, 1 * errors(1, 6)]) == 3


def test_a_loss_can_be_saved_and_copied():
    with torch.no_grad():
        loss = errors(3, 2)
    file = io.BytesIO()
    torch.save(loss, file)
    file.seek(0)
    for twin in (torch.load(file), copy.deepcopy(loss), pickle.loads(pickle.dumps(loss))):
        assert_close(twin, torch.tensor(3.0))


@pytest.mark.parametrize("whole_step", [False, True])
def test_a_compiled_loss_brings_its_count_where_torch_allows(whole_step):
    objective, pred = sp.Objective({"a": 1.0}), torch.ones(4, requires_grad=True)
    compiled = lambda f: torch.compile(f, fullgraph=True, backend="aot_eager")  # noqa: E731
    loss = losses.l1_loss if whole_step else compiled(losses.l1_loss)

    def step(mask):
        return objective({"a": loss(pred, torch.zeros(4), mask=mask)})

    for valid in (True, False):
        (compiled(step) if whole_step else step)(torch.full((4,), valid)).backward()
    objective.step()
    assert objective.metrics()["a/value"] == (1 if _counts.COMPILES else 0.5)


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_a_masked_element_of_an_unreduced_loss_is_no_measurement(shape):
    objective = sp.Objective({"goal": sp.AtMost(9.0, shape=shape)})
    pred, target = torch.full(shape or (1,), 2.0), torch.zeros(shape or (1,))
    for mask in pred > 0, pred < 0:
        objective({"goal": losses.mse_loss(pred, target, mask=mask, reduction="none")})
    assert objective.metrics()["goal/value"] == 4
