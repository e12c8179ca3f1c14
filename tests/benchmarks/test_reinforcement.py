"""The steering benchmark's RL-shaped tasks, whose judge must agree with what they train on."""

import pytest
import torch

from benchmarks.steering import DEVELOPMENT, TOLERANCE, Fixed, measurement, train
from benchmarks.steering.swept import load_swept
from benchmarks.steering.task import differentiable

TASKS = {task.name: task for task in DEVELOPMENT}
NAMES = ["grpo", "ppo_cost", "actor_critic", "queue_limit"]


def gradient(run, loss):
    policy = run.optimizer.param_groups[0]["params"]
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, policy, retain_graph=True)])


def partly_trained(task):
    torch.manual_seed(0)
    run, method = task.start(), Fixed(task.goals, load_swept(task).weights)
    for _ in range(40):
        run.optimizer.zero_grad()
        method.combine(run.batch_terms()).backward()
        run.optimizer.step()
    return run


@pytest.mark.parametrize("name", NAMES)
def test_sampled_measurements_average_to_the_exact_value(name):
    run, (goal,) = partly_trained(TASKS[name]), TASKS[name].goals
    sampled = torch.stack([measurement(run.batch_terms()[goal]) for _ in range(100)])
    assert sampled.mean().item() == pytest.approx(run.full_terms()[goal].item(), rel=0.03)


@pytest.mark.parametrize("name", NAMES)
def test_the_sampled_main_gradient_averages_to_the_exact_one(name):
    run = partly_trained(TASKS[name])
    sampled = (
        sum(gradient(run, differentiable(run.batch_terms()["main"])) for _ in range(300)) / 300
    )
    exact = gradient(run, run.full_terms()["main"])
    assert (sampled - exact).norm() < 0.25 * exact.norm()


def test_the_grpo_loss_is_0():
    assert abs(partly_trained(TASKS["grpo"]).batch_terms()["main"].item()) < 1e-6


@pytest.mark.parametrize("name", NAMES)
def test_a_constant_weight_lands_within_500_measurements(name):
    task, swept, steps = TASKS[name], load_swept(TASKS[name]), []

    class Counted(Fixed):
        def step(self):
            steps.append(1)

    assert train(task, lambda goals: Counted(goals, swept.weights)).miss <= TOLERANCE
    assert all(score.miss <= TOLERANCE for score in swept.scores)
    assert 100 <= len(steps) <= 500
