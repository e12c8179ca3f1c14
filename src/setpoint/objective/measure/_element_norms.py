"""A gradient ratio for each element of a vector goal, from four or six passes whatever its size.

A pass along `d` finds the pull of the weights `d` together, `norm(J' d)`. Scaled until that equals
the main loss's gradient, `d` gives each element a ratio at which all together cannot swamp the
main loss, whether their gradients are alike (per-class losses) or disjoint (per-latent ones).

Each element gets its largest ratio from three such `d`: even weights; the present ones, which lifts
an element that needs more; and one over each target, if those differ, since units then may. Each is
tried again with random signs, since gradients may cancel, as loads that add up to 1 do.
"""

import torch
from torch import Tensor

from setpoint.objective.measure._accumulator import upload
from setpoint.objective.rules._rule import Array

# The most that the present weights give an element, in ratios of a typical element alone. One that
# has no gradient adds nothing to the pull, and would be lifted without end.
MOST_LIFT = 4.0


class Directions:
    """The passes for a goal with these flat `weights` and `targets`, and what follows from them.

    Attributes:
        seeds: The direction of each pass: (passes, elements).
    """

    def __init__(self, weights: Tensor, targets: Array, present: Tensor | None, step: int) -> None:
        size = len(weights)
        self._weights = weights
        self._present = torch.ones_like(weights) if present is None else present.to(weights)
        acting = (weights != 0).to(weights)
        # The elements without a weight count together for as much as those with one.
        even = torch.maximum(acting, (acting.sum().clamp(min=1) / size).sqrt())
        self._even = torch.minimum(even, (even * self._present).max())
        units = upload(torch.from_numpy(abs(targets)), weights)
        self._per_unit = self._even * (units.max() / units).nan_to_num(1.0, 1.0)
        generator = torch.Generator(weights.device).manual_seed(step)
        half = weights.new_empty((size + 1) // 2).bernoulli_(generator=generator) * 2 - 1
        signs = torch.cat([half, -half])[:size]
        tried = torch.stack(
            [weights, even] + [self._per_unit] * bool((targets != targets[0]).any())
        )
        self.seeds = torch.cat([tried, tried * signs]) * self._present

    def by_element(self, found: Tensor) -> Tensor:
        """From each pass's two norms and checksum, (3, passes), to the same for each element.

        Each has the norm of a typical element's gradient, and its own part of the main loss's.
        """
        (weighted, weighted_signed), (even, even_signed), *_ = pulls = found[0].reshape(2, -1).T
        main, checksum = found[1:, 0]
        typical = torch.maximum(even / self.seeds[1].sum(), even_signed / self.seeds[1].norm())
        part = (self._even * typical / torch.maximum(even, even_signed)).nan_to_num(1.0)
        own = self._per_unit * typical / pulls[-1].max()
        part = torch.maximum(part, own.nan_to_num(0.0, 0.0) * self._present)
        acting = (self.seeds[0] != 0).sum().clamp(min=1)
        pull = torch.maximum(weighted, weighted_signed / acting.to(found).sqrt())
        pull = torch.maximum(pull, main * (1 - self._present))  # the absent may pull harder
        lift = (self._weights.abs() * typical / pull).nan_to_num(0.0, 0.0)
        main = main * torch.maximum(part, lift.clamp(max=MOST_LIFT * part.clamp(min=1)))
        return torch.stack([typical.expand_as(main), main, checksum.expand_as(main)])
