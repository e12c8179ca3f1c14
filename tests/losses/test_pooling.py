import pytest
import torch
from torch import distributed, nn

from setpoint import depth, losses
from tests.stacks.ranks import on_two_ranks


def problem():
    """A model, and four parts of a batch that are 90%, 10%, 0% and 50% valid."""
    torch.manual_seed(0)
    images = torch.rand(4, 2, 3, 8, 9)
    shares = torch.tensor([0.9, 0.1, 0.0, 0.5]).view(4, 1, 1, 1, 1)
    targets = (torch.rand(4, 2, 1, 8, 9) + 1) * (torch.rand(4, 2, 1, 8, 9) < shares)
    return nn.Conv2d(3, 1, 1), images, targets


def pooled_gradient(parts):
    model, images, targets = problem()
    pred, target = model(images[parts].flatten(0, 1)), targets[parts].flatten(0, 1)
    return torch.autograd.grad((pred - target)[target > 0].square().mean(), model.weight)[0]


def accumulate(model, images, targets, **options):
    factors = losses.pooling_factors([depth.valid(target) for target in targets], **options)
    for image, target, factor in zip(images, targets, factors, strict=True):
        (factor * depth.l2_loss(model(image), target)).backward()


def test_micro_batches_give_the_pooled_gradient():
    model, images, targets = problem()
    accumulate(model, images, targets)
    torch.testing.assert_close(model.weight.grad, pooled_gradient([0, 1, 2, 3]))


def run_rank(rank):
    for split in ([[0, 1], [2, 3]], [[0], [1]], [[2], [3]]):
        model, images, targets = problem()
        parts = split[rank]
        accumulate(nn.parallel.DistributedDataParallel(model), images[parts], targets[parts])
        torch.testing.assert_close(model.weight.grad, pooled_gradient(split[0] + split[1]))

    alone = [distributed.new_group([member]) for member in range(2)][rank]
    assert losses.pooling_factors([1 + rank, 3 + 3 * rank], group=alone).tolist() == [0.25, 0.75]
    assert losses.pooling_factors([[], [3]][rank]).tolist() == [[], [2.0]][rank]


def test_two_ranks_give_the_pooled_gradient():
    on_two_ranks(run_rank)


def test_counts_and_masks_agree():
    mask = torch.tensor([True, True, True, False])
    assert losses.pooling_factors([1, mask, torch.tensor(4)]).tolist() == [0.125, 0.375, 0.5]
    assert losses.pooling_factors(mask).tolist() == 1


def test_nothing_valid_gives_zeros():
    assert losses.pooling_factors([0, torch.zeros(3, dtype=torch.bool)]).tolist() == [0, 0]


def test_a_depth_map_is_not_taken_for_counts():
    with pytest.raises(TypeError, match=r"depth\.valid"):
        losses.pooling_factors([torch.ones(2, 1, 4, 4)])
