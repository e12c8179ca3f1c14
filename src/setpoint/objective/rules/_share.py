"""The rule that gives a term a stated fraction of the gradient."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from setpoint.objective._targets import as_finite
from setpoint.objective.rules import _forecast
from setpoint.objective.rules._rule import (
    NEVER,
    REFERENCE_NORM,
    TERM_NORM,
    GradientRule,
    Reading,
    State,
    positive_number,
)

LARGEST_WEIGHT = 1e30  # leaves float32 room for the weighted sum
# A term that starts at its minimum, like a KL to a reference model, has only rounding error for a
# gradient until the model moves. So the first weight waits, and longer while the loss is exactly 0.
WARM_UP, EVIDENCE, EVIDENCE_AT_ZERO = 24, 8, 1
# When a gradient collapses it may come back. So the weight never gives more than HEADROOM times the
# fraction to the largest recent gradient, which fades by PEAK_DECAY a step. Both are logarithms.
HEADROOM, PEAK_DECAY = math.log(5), 0.1
LONGEST_GAP = 10  # a longer wait between measurements ages the peak no further


class _Memory(NamedTuple):
    """The head of a share's state; the forecast's filters follow it. Ratios are logarithms."""

    weight: float
    measured_at: float = NEVER
    evidence: float = 0.0
    ratio: float = 0.0  # the term's unweighted norm over the fixed terms', when last measured
    fall: float = 0.0  # in that ratio, from the measurement before
    peak: float = 0.0


_FILTERS = len(_Memory._fields)


class Share(GradientRule):
    """Keep a term's gradient norm at a fraction of the fixed terms', in any units.

    `weight = fraction * norm(gradient of the fixed terms' weighted sum) / norm(term's gradient)`,
    measured at the call's `at=`. Terms under `Weight` or a group rule count as fixed; goals and
    other shares do not. The ratio is smoothed according to its noise, and its trend is followed.
    Ratios of gradient norms also set the weights of VQGAN (Esser et al., 2021) and EnCodec
    (Défossez et al., 2022).

    Args:
        fraction: The ratio to keep. It may be above 1.
        every: Measure on one step in this many. A measurement costs two backward passes from the
            terms to `at`. Until one finds a gradient, it is repeated at each step.
        initial_weight: The weight until the first measurements are in, normally for four steps.
        max_weight: A limit on the weight.
        start: The step at which the term switches on. Until then it is only reported.

    Example:
        ```python
        objective = sp.Objective({"recon": 1.0, "adversarial": sp.Share(0.25)})
        loss = objective({"recon": recon, "adversarial": adversarial}, at=output)
        ```
    """

    kind = "share"
    is_main = False
    needs_reference = True

    def __init__(
        self,
        fraction: float,
        *,
        every: int = 1,
        initial_weight: float | None = None,
        max_weight: float | None = None,
        start: int = 0,
    ) -> None:
        super().__init__(every=every, start=start)
        self.fraction = positive_number(fraction, "fraction")
        self.max_weight = LARGEST_WEIGHT
        if max_weight is not None:
            self.max_weight = positive_number(max_weight, "max_weight")
        self.initial_weight = 0.0
        if initial_weight is not None:
            self.initial_weight = as_finite(initial_weight, "initial_weight")
        if not 0 <= self.initial_weight <= self.max_weight:
            raise ValueError(
                f"initial_weight must be from 0 to max_weight={self.max_weight:g}, got "
                f"{initial_weight!r}. To push a term up, negate the term."
            )

    def initial_states(self, size: int) -> list[State]:
        return [(*_Memory(self.initial_weight), *_forecast.begin(0.0))]

    def is_due(self, step: int, state: State) -> bool:
        warming_up = step >= self.start and _Memory(*state[:_FILTERS]).evidence < WARM_UP
        return warming_up or super().is_due(step, state)

    def advance(self, states: list[State], slots: Sequence[int], reading: Reading) -> None:
        slot = slots[0]
        observed = _log_ratio(reading.gradients, slot)
        if observed is None:
            return
        old = _Memory(*states[slot][:_FILTERS])
        elapsed = max(reading.step - old.measured_at, 1)
        fall, peak = 0.0, observed
        if old.measured_at != NEVER:
            fall = old.ratio - observed
            # Two falls in a row are a trend and not a collapse, so the peak follows them.
            fading = max(PEAK_DECAY * min(elapsed, LONGEST_GAP), min(fall, old.fall))
            peak = max(old.peak - fading, observed)

        weight, evidence = old.weight, old.evidence
        if evidence < WARM_UP:
            evidence += EVIDENCE if reading.losses[slot] else EVIDENCE_AT_ZERO
            filters = _forecast.begin(observed)
        else:
            elapsed = min(elapsed, max(self.every, LONGEST_GAP))
            filters = _forecast.observe(states[slot][_FILTERS:], observed, elapsed)
        if evidence >= WARM_UP:
            # The weight is first applied two steps after the measurement, and for `every` steps.
            expected = _forecast.predict(filters, ahead=2 + (self.every - 1) / 2)
            inverse = math.exp(min(-expected, HEADROOM - peak, 700))
            weight = min(self.fraction * inverse, self.max_weight)
        states[slot] = (weight, float(reading.step), evidence, observed, fall, peak, *filters)

    def latest_ratio(self, state: State, newer: list[list[list[float]]], slot: int) -> float:
        """The unweighted ratio of norms in the last of the `newer` gradients, else in `state`."""
        memory = _Memory(*state[:_FILTERS])
        latest = math.nan if memory.measured_at == NEVER else memory.ratio
        for gradients in newer:
            if (observed := _log_ratio(gradients, slot)) is not None:
                latest = observed
        return math.exp(min(latest, 700))

    def __repr__(self) -> str:
        return f"Share({self.fraction:g})"


def _log_ratio(gradients: list[list[float]], slot: int) -> float | None:
    """The log of the term's norm over the fixed terms', or None if either is zero or unknown."""
    own, reference = gradients[TERM_NORM][slot], gradients[REFERENCE_NORM][slot]
    if 0 < own < math.inf and 0 < reference < math.inf:
        return (math.log(own) - math.log(reference)) / 2
    return None
