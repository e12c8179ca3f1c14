"""A small Markov decision process: sampled episodes to train on, and exact values to judge by."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


def sample(log_p: Tensor) -> Tensor:
    """One draw for each row, by the Gumbel trick. Unlike `multinomial`, it lets NaN through."""
    return (log_p.detach() - (-torch.rand_like(log_p).log()).log()).argmax(-1)


def to_go(gains: Tensor) -> Tensor:
    """What each step and the later ones gain, from gains (episodes, horizon)."""
    return gains.flip(1).cumsum(1).flip(1)


def advantages(gains: Tensor) -> Tensor:
    """The gain to go, less its mean over the episodes."""
    return to_go(gains - gains.mean(0))


@dataclass(frozen=True)
class MDP:
    """Episodes of a fixed length from state 0. A policy is log-probabilities (states, actions)."""

    moves: Tensor  # (states, actions, next states)
    horizon: int

    def episodes(self, log_p: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """States and actions, each (count, horizon), to index a table with."""
        log_moves = self.moves.log()
        states, actions = [torch.zeros(count, dtype=torch.long)], []
        for _ in range(self.horizon):
            actions.append(sample(log_p[states[-1]]))
            states.append(sample(log_moves[states[-1], actions[-1]]))
        return torch.stack(states[:-1], 1), torch.stack(actions, 1)

    def total(self, log_p: Tensor, gain: Tensor) -> Tensor:
        """The expected sum over an episode of `gain`, a table (states, actions)."""
        p = log_p.exp()
        onward = (p[:, :, None] * self.moves).sum(1)
        value = torch.zeros(len(p))
        for _ in range(self.horizon):
            value = (p * gain).sum(1) + onward @ value
        return value[0]
