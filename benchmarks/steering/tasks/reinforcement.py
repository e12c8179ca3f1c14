"""Policy gradients: sampled rollouts in training, and exact values for the judge."""

from __future__ import annotations

from collections.abc import Iterator
from copy import deepcopy
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..task import Goal, Proxy, Run, Task, Terms
from ._mdp import MDP, advantages, sample, to_go
from ._parts import mlp, same_for_all_seeds
from ._text import manual

PPO_UPDATES = 4


def reinforce_kl() -> Run:
    """REINFORCE pushes a bigram model toward Scrabble points, within a KL budget per sequence.

    Eight rollouts a step and a noisy judge: the batch KL is a sample estimate and can be negative.
    """
    text, length = manual(), 6
    counts = torch.bincount(text[:-1] * 27 + text[1:], minlength=27 * 27).view(27, 27) + 0.5
    reference = (counts / counts.sum(1, keepdim=True)).log()
    points = torch.tensor([0.0, *(int(c, 16) for c in "1332142418513113a11114484a")])
    logits = nn.Parameter(reference.clone())

    def rollouts():
        log_p = logits.log_softmax(1)
        chances, path = log_p.detach().exp(), [torch.zeros(8, dtype=torch.long)]
        for _ in range(length):
            path.append(torch.multinomial(chances[path[-1]], 1)[:, 0])
        path = torch.stack(path, 1)
        before, after = path[:, :-1], path[:, 1:]
        taken = log_p[before, after].sum(1)
        score = taken - taken.detach()  # zero, with the score function as its gradient

        def estimate(values):
            return values.mean() + ((values - values.mean()) * score).mean()

        return {
            "main": estimate(-points[after].sum(1) + 2 * torch.randn(8)),
            "kl": estimate(taken.detach() - reference[before, after].sum(1)),
        }

    def exact():
        log_p = logits.log_softmax(1)
        chances, here, visits = log_p.exp(), torch.eye(27)[0], torch.zeros(27)
        for _ in range(length):
            visits, here = visits + here, here @ chances
        return {
            "main": -visits @ chances @ points,
            "kl": visits @ (chances * (log_p - reference)).sum(1),
        }

    return Run(torch.optim.RMSprop([logits], 5e-3), rollouts, exact)


@same_for_all_seeds
def quiz() -> tuple[Tensor, Tensor, nn.Module]:
    """48 prompts, which of 12 answers to each are right, and the policy to start from."""
    prompts = torch.randn(48, 10)
    merit = prompts @ torch.randn(10, 12)
    return prompts, (merit > merit.quantile(0.75, 1, keepdim=True)).float(), mlp(10, 32, 12)


def grpo() -> Run:
    """On-policy GRPO within a KL budget. The ratio is 1 and advantages are centred: the loss is 0.

    Dividing a right-or-wrong reward by its spread climbs 2 asin(sqrt(p)), where p is the chance of
    being right, so that is the judge's main loss.
    """
    prompts, right, original = quiz()
    policy, reference = deepcopy(original), original(prompts).log_softmax(1).detach()

    def groups():
        rows = torch.randint(len(prompts), (24,))
        log_p = policy(prompts[rows]).log_softmax(1)
        answers = sample(log_p[:, None].expand(-1, 16, -1))
        taken, reward = log_p.gather(1, answers), right[rows].gather(1, answers)
        advantage = (reward - reward.mean(1, True)) / (reward.std(1, keepdim=True) + 1e-4)
        ratio, gap = (taken - taken.detach()).exp(), reference[rows].gather(1, answers) - taken
        return {"main": -(ratio * advantage).mean(), "kl": (ratio * (gap.exp() - gap - 1)).mean()}

    def exact():
        log_p = policy(prompts).log_softmax(1)
        p = log_p.exp()
        return {
            "main": -2 * (p * right).sum(1).clamp(max=1).sqrt().asin().mean(),
            "kl": (p * (log_p - reference)).sum(1).mean(),
        }

    return Run(torch.optim.AdamW(policy.parameters(), 4e-3), groups, exact)


@cache
def minefield() -> tuple[MDP, Tensor, Tensor]:
    """A slippery 4 x 4 grid that pays for being far from its start, and costs near that corner."""
    row, column = torch.arange(16) // 4, torch.arange(16) % 4
    steps = ((1, 0), (0, 1), (-1, 0), (0, -1))
    ends = [4 * (row + down).clamp(0, 3) + (column + right).clamp(0, 3) for down, right in steps]
    intended = F.one_hot(torch.stack(ends, 1), 16).float()
    moves = 0.8 * intended + 0.2 * intended.mean(1, keepdim=True)
    reward, hazard = (row + column) / 6, (row * column) / 9
    return MDP(moves, 10), reward[:, None].expand(16, 4), hazard[:, None].expand(16, 4)


def ppo_cost() -> Run:
    """PPO under a limit on an episode's cost: four updates for each rollout, and one measurement.

    The cost's surrogate has a mean of 0, so the rollout's mean cost is given beside it.
    """
    mdp, reward, hazard = minefield()
    network = mlp(16, 32, 4, act=nn.Tanh)

    def policy():
        return network(torch.eye(16)).log_softmax(1)

    def regularised(log_p):
        return reward - 0.2 * log_p

    def minibatches() -> Iterator[Terms]:
        while True:
            old = policy().detach()
            states, actions = mdp.episodes(old, 512)
            gain, cost = regularised(old)[states, actions], hazard[states, actions]
            signals = torch.stack([-advantages(gain), advantages(cost)])
            for rows in torch.arange(512).chunk(PPO_UPDATES):
                ratio = (policy() - old)[states[rows], actions[rows]].exp()
                free, clipped = ratio * signals[:, rows], ratio.clamp(0.8, 1.2) * signals[:, rows]
                main, surrogate = torch.maximum(free, clipped).sum(2).mean(1)
                yield {"main": main, "cost": Proxy(surrogate, cost.sum(1).mean())}

    def exact():
        log_p = policy()
        return {"main": -mdp.total(log_p, regularised(log_p)), "cost": mdp.total(log_p, hazard)}

    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    anneal = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.3, 120)
    return Run(optimizer, minibatches().__next__, exact, anneal)


@same_for_all_seeds
def maze() -> tuple[MDP, Tensor]:
    """Twenty states and six actions, with random moves and rewards."""
    return MDP((3 * torch.randn(20, 6, 20)).softmax(2), 8), 10 * torch.rand(20, 6)


def actor_critic() -> Run:
    """A2C above an entropy floor. The critic's error swamps the main loss's value at first."""
    mdp, reward = maze()
    actor, critic = mlp(20, 32, 6, act=nn.Tanh), nn.Parameter(torch.zeros(20, mdp.horizon))

    def rollouts():
        log_p = actor(torch.eye(20)).log_softmax(1)
        states, actions = mdp.episodes(log_p, 64)
        surprise = to_go(reward[states, actions]) - critic.gather(0, states)
        loss = -surprise.detach() * log_p[states, actions] + 0.5 * surprise.square()
        return {"main": loss.mean(), "entropy": -(log_p.exp() * log_p).sum(1)[states].mean()}

    def exact():
        log_p = actor(torch.eye(20)).log_softmax(1)
        main, entropy = (-mdp.total(log_p, gain) / mdp.horizon for gain in (reward, log_p))
        return {"main": main, "entropy": entropy}

    groups = [{"params": actor.parameters()}, {"params": [critic], "lr": 0.5}]
    return Run(torch.optim.RMSprop(groups, 5e-3), rollouts, exact)


@cache
def server() -> tuple[MDP, Tensor, Tensor]:
    """A queue of up to seven jobs, served at one of four speeds. Energy is the speed's square."""
    jobs, speed = torch.arange(8), torch.tensor([0.0, 0.3, 0.6, 0.9])
    served = (speed * (jobs[:, None] > 0))[:, :, None]
    fewer, same, more = (F.one_hot((jobs + n).clamp(0, 7), 8)[:, None] for n in (-1, 0, 1))
    up, down = 0.6 * (1 - served), 0.4 * served
    moves = up * more + down * fewer + (1 - up - down) * same
    return MDP(moves, 16), speed.square().expand(8, 4), jobs[:, None].float().expand(8, 4)


def queue_limit() -> Run:
    """REINFORCE under plain SGD spends the least energy that keeps a queue short on average."""
    mdp, energy, jobs = server()
    by_length, shared = nn.Parameter(torch.zeros(8, 4)), nn.Parameter(torch.zeros(4))

    def tables():
        log_p = (by_length + shared).log_softmax(1)
        return log_p, {"main": energy + 0.05 * log_p.detach(), "queue": jobs / mdp.horizon}

    def rollouts():
        log_p, costs = tables()
        visited = mdp.episodes(log_p, 256)
        score = (log_p - log_p.detach())[visited]
        return {
            name: (cost[visited] + advantages(cost[visited]) * score).sum(1).mean()
            for name, cost in costs.items()
        }

    def exact():
        log_p, costs = tables()
        return {name: mdp.total(log_p, cost) for name, cost in costs.items()}

    return Run(torch.optim.SGD([by_length, shared], 0.1), rollouts, exact)


REINFORCEMENT = [
    Task("reinforce_kl", 1500, {"kl": Goal("hold", 3.0)}, reinforce_kl),
    Task("grpo", 300, {"kl": Goal("at_most", 0.3)}, grpo),
    Task("ppo_cost", 120, {"cost": Goal("at_most", 1.5)}, ppo_cost, updates_per_step=PPO_UPDATES),
    Task("actor_critic", 250, {"entropy": Goal("at_least", 1.0)}, actor_critic),
    Task("queue_limit", 500, {"queue": Goal("at_most", 1.6)}, queue_limit),
]
