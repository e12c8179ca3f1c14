"""Vector goals, `Controller` and `gradients` on CUDA: the CPU's results, and no waiting."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import setpoint as sp
from tests.stacks.test_gpu import synchronising_is_an_error

pytestmark = pytest.mark.gpu
DEVICE = "cuda"


def steer_a_box(device, counts):
    """The weights after 60 steps, with the targets given on `device` too."""
    anchor = torch.linspace(0.2, 4, 6, dtype=torch.float64).view(2, 3).to(device)
    x = torch.zeros_like(anchor, requires_grad=True)
    objective = sp.Objective({"main": 1.0, "box": sp.AtMost(torch.ones_like(anchor))}).to(device)
    optimizer = torch.optim.SGD([x], lr=0.05)
    counts = None if counts is None else torch.tensor(counts, device=device)
    for _ in range(60):
        optimizer.zero_grad()
        with synchronising_is_an_error():
            box = x.clone() if counts is None else sp.Term(x.clone(), count=counts)
            objective({"main": (x - anchor).square().sum(), "box": box}).backward()
        optimizer.step()
        objective.step()
    return objective.weights["box"].cpu()


@pytest.mark.parametrize("counts", [None, [[1, 2, 3], [1, 0, 5]]], ids=["plain", "counted"])
def test_a_vector_goal_gives_the_cpus_weights(counts):
    expected = steer_a_box("cpu", counts)
    assert expected[1, 2] > 0
    assert_close(steer_a_box(DEVICE, counts), expected, rtol=1e-5, atol=1e-8)


def test_a_step_with_a_vector_goal_does_not_wait_for_the_work_before_it():
    objective = sp.Objective({"main": 1.0, "load": sp.AtMost(0.5, shape=32)}).to(DEVICE)
    x = torch.ones(32, device=DEVICE, requires_grad=True)

    def step():
        objective({"main": x.square().sum(), "load": 2 * x}).backward()
        objective.step()

    for _ in range(20):  # fills the cache of pinned memory, whose growth may synchronise
        step()
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    step()
    assert not torch.cuda.current_stream().query()


def test_an_empty_batch_is_noticed_without_waiting():
    objective = sp.Objective({"main": 1.0, "depth": sp.AtMost(0.1)}).to(DEVICE)
    pred = torch.ones(2, 1, 4, 4, device=DEVICE, requires_grad=True)
    with synchronising_is_an_error():
        for target in (3, 0):
            depth = sp.depth.l1_loss(pred, torch.full_like(pred, target))
            objective({"main": pred.mean(), "depth": depth}).backward()
    objective.step()
    assert objective.metrics()["depth/value"] == 2


@pytest.mark.parametrize("target", [1.0, torch.tensor([1.0, 1.5])], ids=["scalar", "vector"])
def test_a_controller_gives_the_cpus_coefficients(target):
    def run(device):
        controller = sp.Controller(sp.AtMost(target, initial_weight=1.0))
        for _ in range(50):
            weight = torch.as_tensor(controller.weight, device=device)
            controller.update(3 / (1 + weight))
        return controller.weight

    actual, expected = run(DEVICE), run("cpu")
    assert isinstance(actual, float) or actual.device.type == DEVICE
    assert_close(actual, expected, check_device=False, rtol=1e-4, atol=0)


@pytest.mark.parametrize("autocast", [None, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("at_output", [False, True])
def test_gradients_are_the_cpus(at_output, autocast):
    model, images = nn.Conv2d(3, 4, 3, padding=1), torch.rand(2, 3, 16, 16)
    objective = sp.Objective(
        {"classes": 1.0, "ssim": 0.5, "means": sp.AtMost(0.1, shape=4, initial_weight=0.3)}
    )

    def view(images, autocast=None):
        with torch.autocast(DEVICE, autocast, autocast is not None):
            output = model(images)
            terms = {
                "classes": sp.losses.cross_entropy(output, images.argmax(1)),
                "ssim": sp.losses.ssim_loss(output[:, :3].sigmoid(), images, data_range=1),
                "means": output.mean((0, 2, 3)),
            }
        found = objective.gradients(terms, at=output if at_output else None)
        objective(terms).backward()
        return [row.norm for row in found.values()], [found.cosine("classes", x) for x in found]

    norms, cosines = view(images)
    model.to(DEVICE)
    actual = view(images.to(DEVICE), autocast)
    assert actual == (pytest.approx(norms, rel=0.03), pytest.approx(cosines, abs=0.03))
