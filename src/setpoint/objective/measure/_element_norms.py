"""A gradient ratio for each element of a vector goal, from four passes whatever its size.

A pass along `d` finds the pull of the weights `d` together, `norm(J' d)`. Scaled until that equals
the main loss's gradient, `d` gives each element a ratio at which all together cannot swamp the
main loss, whether their gradients are alike (per-class losses) or disjoint (per-latent ones). Two
such `d` are tried: even weights, and the present ones, which lifts an element that needs more.
Each is tried again with random signs, since gradients may cancel, as loads that add up to 1 do.
"""

import torch
from torch import Tensor
from torch.linalg import vector_norm

PASSES = 4
# The most that an element gets, in ratios of a typical element alone. One that has no gradient adds
# nothing to the pull, and would be lifted without end.
MOST_LIFT = 4.0


class Directions:
    """The passes for a goal whose flat `weights` are now applied, and what follows from them.

    Attributes:
        seeds: The direction of each pass: (PASSES, elements).
    """

    def __init__(self, weights: Tensor, present: Tensor | None, step: int) -> None:
        size = len(weights)
        self._weights = weights
        self._present = torch.ones_like(weights) if present is None else present.to(weights)
        acting = (weights != 0).to(weights)
        # The elements without a weight count together for as much as those with one.
        even = torch.maximum(acting, (acting.sum().clamp(min=1) / size).sqrt())
        self._even = torch.minimum(even, (even * self._present).max())
        generator = torch.Generator(weights.device).manual_seed(step)
        half = weights.new_empty((size + 1) // 2).bernoulli_(generator=generator) * 2 - 1
        signs = torch.cat([half, -half])[:size]
        self.seeds = torch.stack([even, even * signs, weights, weights * signs]) * self._present

    def by_element(self, found: Tensor) -> Tensor:
        """From what `goal_gradients` found for each pass to the same for each element.

        Each has the norm of a typical element's gradient, and its own part of the main loss's.
        """
        (even, even_signed, weighted, weighted_signed), main, checksum = found[0], *found[1:, 0]
        typical = torch.maximum(
            even / self.seeds[0].sum(), even_signed / vector_norm(self.seeds[0])
        )
        acting = (self.seeds[2] != 0).sum().clamp(min=1)
        pull = torch.maximum(weighted, weighted_signed / acting.to(found).sqrt())
        pull = torch.maximum(pull, main * (1 - self._present))  # the absent may pull harder
        lift = (self._weights.abs() * typical / pull).nan_to_num(0.0, 0.0).clamp(max=MOST_LIFT)
        part = (self._even * typical / torch.maximum(even, even_signed)).nan_to_num(1.0)
        main = main * torch.maximum(part, lift)
        return torch.stack([typical.expand_as(main), main, checksum.expand_as(main)])
