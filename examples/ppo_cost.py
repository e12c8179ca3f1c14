"""Keep PPO within a cost limit, beside a PID Lagrangian and a constant penalty.

In gymnasium's CartPole, the cart is paid for being far to the right, and each step above a speed
limit costs 1. The penalty is inside the advantage, so a `Controller` sets it, once a rollout.
"""

import argparse
from collections import deque
from pathlib import Path

import gymnasium
import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn
from tqdm import trange

import setpoint as sp

STEPS = 400  # rollouts
TARGET = 25.0  # the mean cost of an episode
FIRST_PENALTY = 1.0
EPISODES, HORIZON, SPEED_LIMIT = 32, 200, 0.75


class PIDLagrangian:
    """The controller of Stooke et al. (2020), with the filters and gains of OmniSafe's CPPOPID."""

    def __init__(self, kp=0.1, ki=0.01, kd=0.01):
        self.kp, self.ki, self.kd = kp, ki, kd
        self.integral, self.error, self.costs = FIRST_PENALTY, 0.0, deque([0.0], maxlen=10)

    def update(self, cost):
        self.integral = max(self.integral + self.ki * (cost - TARGET), 0)
        self.error += 0.05 * (cost - TARGET - self.error)
        smoothed = self.costs[-1] + 0.05 * (cost - self.costs[-1])
        rise = max(smoothed - self.costs[0], 0)
        self.costs.append(smoothed)
        return max(self.kp * self.error + self.integral + self.kd * rise, 0)


ARMS = {
    "setpoint": lambda steps: sp.Controller(
        sp.AtMost(TARGET, initial_weight=FIRST_PENALTY), name="cost"
    ),
    "PID Lagrangian": lambda steps: PIDLagrangian(),
    "constant": lambda steps: PIDLagrangian(0, 0, 0),
}


def prepare(steps):
    return gymnasium.make_vec("CartPole-v1", EPISODES)


def network(outputs):
    layers = nn.Linear(5, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    return nn.Sequential(*layers)


@torch.no_grad()
def roll_out(carts, actor):
    """An episode for each cart: by step, its state, action, reward and cost, and whether it ran."""
    observed, _ = carts.reset(seed=torch.randint(2**31, ()).item())
    running, rows = torch.ones(EPISODES, dtype=torch.bool), []
    for step in range(HORIZON):
        state = nn.functional.pad(torch.from_numpy(observed), (0, 1), value=step / HORIZON)
        action = actor(state).softmax(1)[:, 1].bernoulli().long()
        observed, upright, fell, _, _ = carts.step(action.numpy())
        position, velocity = observed[:, 0], observed[:, 1]
        signals = torch.from_numpy(np.stack([upright + position, abs(velocity) > SPEED_LIMIT], 1))
        rows.append((state, action, signals * running[:, None], running))
        running = running & ~torch.from_numpy(fell)
    return map(torch.stack, zip(*rows, strict=True))


def estimate_advantages(signals, values, discount=0.99, decay=0.95):
    """Generalized advantage estimation (Schulman et al., 2016), for the reward and the cost."""
    advantages = signals - values
    advantages[:-1] += discount * values[1:]
    for step in reversed(range(HORIZON - 1)):
        advantages[step] += discount * decay * advantages[step + 1]
    return advantages


def train(arm, controller, carts, steps, seed):
    torch.manual_seed(seed)
    actor, critic, log = network(2), network(2), []
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)
    for _ in trange(steps, desc=arm):
        states, actions, signals, running = roll_out(carts, actor)
        reward, cost = signals.sum(0).mean(0).tolist()
        penalty = controller.update(cost)
        log.append((cost, penalty, reward))

        with torch.no_grad():
            signals, values = signals / 50, critic(states) * running[..., None]  # values near 1
            advantages = estimate_advantages(signals, values)[running]
            states, actions = states[running], actions[running, None]
            returns, before = advantages + values[running], actor(states).log_softmax(1)
            advantage = advantages[:, :1] - penalty * advantages[:, 1:]
            advantage = (advantage - advantage.mean()) / advantage.std()
        for batch in (part for _ in range(4) for part in torch.randperm(len(states)).chunk(4)):
            change = actor(states[batch]).log_softmax(1) - before[batch]
            ratio = change.gather(1, actions[batch]).exp()
            gain = torch.minimum(ratio * advantage[batch], ratio.clamp(0.8, 1.2) * advantage[batch])
            optimizer.zero_grad()
            ((critic(states[batch]) - returns[batch]).square().mean() - gain.mean()).backward()
            optimizer.step()
    return dict(zip(("cost", "penalty", "return"), torch.tensor(log).T, strict=True))


def draw(logs):
    figure, panels = plt.subplot_mosaic([["cost", "penalty", "return"]], figsize=(10, 3.2))
    for key, axes in panels.items():
        for arm, log in logs.items():
            axes.plot([x.mean() for x in log[key].tensor_split(min(len(log[key]), 100))], label=arm)
        axes.set(title=key, xlabel="% of the run")
    panels["cost"].axhline(TARGET, color="k", linestyle="--")
    panels["return"].legend(frameon=False)
    figure.tight_layout()
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=STEPS, help="rollouts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("outputs/ppo_cost.png"))
    args = parser.parse_args(argv)

    carts = prepare(args.steps)
    arms = {arm: make(args.steps) for arm, make in ARMS.items()}
    logs = {arm: train(arm, arms[arm], carts, args.steps, args.seed) for arm in arms}
    for arm, log in logs.items():
        cost, reward = (log[key][-args.steps // 10 :].mean() for key in ("cost", "return"))
        print(f"{arm}: cost {cost:.1f} (limit {TARGET:g}), return {reward:.1f}")
    print(arms["setpoint"].report())

    args.output.parent.mkdir(parents=True, exist_ok=True)
    draw(logs).savefig(args.output, dpi=80)
    print(f"Saved {args.output}")
    return arms["setpoint"]


if __name__ == "__main__":
    main()
