"""Policy gradients: sampled rollouts in training, and exact values for the judge."""

from __future__ import annotations

import torch
from torch import nn

from ..task import Goal, Run, Task
from ._text import manual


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


REINFORCEMENT = [
    Task("reinforce_kl", 1500, {"kl": Goal("hold", 3.0)}, reinforce_kl),
]
