"""The rule that gives a term a stated fraction of the gradient."""

import math

import numpy as np
from numpy.typing import ArrayLike

from setpoint._validate import as_finite, positive_number
from setpoint.objective.rules._rule import Array, Fields, GradientRule, Reading, State, raise_peak

LARGEST_WEIGHT = 1e30  # leaves float32 room for the weighted sum
# A term that starts at its minimum, like a KL to a reference model, has only rounding error for a
# gradient until the model moves. So the first weight waits, and longer while the loss is exactly 0.
WARM_UP, EVIDENCE, EVIDENCE_AT_ZERO = 24, 8, 1
# The log ratio is averaged along with its trend (Brown's double exponential smoothing), or the
# weight would lag behind a falling loss. The memory grows with the measurements, up to MEMORY.
MEMORY, HALF_MEMORY = 0.85, 3
# A gradient that collapses may come back, so a measurement counts as at most SURPRISE away from
# what was expected. One that leaps cannot wait: the average is never HEADROOM below the newest.
SURPRISE, HEADROOM = math.log(2), math.log(5)
STALE = 10  # measurements missed, after which the trend is not followed nor the share logged
# A gradient that vanishes for good would ask for an infinite weight. Without a max_weight, the
# limit is this many times the weight that suits the run's largest gradients. At 1,000, SGD blew up.
MOST_GAIN = 100.0


class Share(GradientRule):
    """Keep a term's gradient norm at a fraction of the fixed terms', in any units.

    `weight = fraction * norm(gradient of the fixed terms' weighted sum) / norm(term's gradient)`,
    measured at the call's `at=`. Terms under `Weight` or a group rule count as fixed; goals and
    other shares do not. The ratio's logarithm is averaged over the last few measurements,
    allowing for a steady trend.
    Ratios of gradient norms also set the weights of VQGAN (Esser et al., 2021) and EnCodec
    (Défossez et al., 2022).

    Args:
        fraction: The ratio to keep. It may be above 1.
        every: Measure on one step in this many. A measurement costs two backward passes from the
            terms to `at`. Until one finds a gradient, it is repeated at each step.
        initial_weight: The weight until the first measurements are in, normally for four steps.
        max_weight: A limit on the weight. By default it is 100 times the weight that suits the
            largest gradients of the run, so that a vanishing gradient is not chased for ever.
        start: The step at which the term switches on. Until then it is only reported.

    Example:
        ```python
        objective = sp.Objective({"recon": 1.0, "adversarial": sp.Share(0.25)})
        loss = objective({"recon": recon, "adversarial": adversarial}, at=output)
        ```
    """

    kind = "Share"
    takes_group = False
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

    def initial_state(self, size: int) -> Fields:
        return {
            "weight": self.initial_weight,
            "measured_at": math.nan,
            "evidence": 0.0,
            "log_ratio": math.nan,  # the average, of the term's unweighted norm to the fixed terms'
            "trend": 0.0,  # in `log_ratio`, per step
            "largest_norms": [[math.nan] * 2],  # the term's and the fixed terms', in the whole run
        }

    def is_due(self, step: int, state: State) -> ArrayLike:
        warming_up = step >= self.start and state["evidence"].item() < WARM_UP
        return warming_up or super().is_due(step, state)

    def update(self, state: State, reading: Reading) -> Fields:
        if (observed := _log_ratio(reading)) is None:
            return {}
        weight, evidence = state["weight"].item(), state["evidence"].item()
        norms = np.array([[reading.term_norm.item(), reading.main_norm.item()]])
        average, trend, largest = observed, 0.0, norms
        if evidence >= WARM_UP:
            average, trend = self._average(state, observed, reading.step)
            largest = raise_peak(state["largest_norms"], norms)
        evidence += EVIDENCE if reading.loss.item() else EVIDENCE_AT_ZERO
        if evidence >= WARM_UP:
            # The weight is first applied two steps after the measurement, and for `every` steps.
            expected = average + trend * (2 + (self.every - 1) / 2)
            weight = min(self.fraction * _exp(-expected), self._limit(largest))
        return {
            "weight": weight,
            "measured_at": reading.step,
            "evidence": evidence,
            "log_ratio": average,
            "trend": trend,
            "largest_norms": largest,
        }

    def restore(self, state: State) -> Fields:
        return {"weight": min(state["weight"].item(), self.max_weight)}

    def metrics(self, state: State, reading: Reading) -> Fields:
        if (observed := _log_ratio(reading)) is None:
            is_stale = reading.step - state["measured_at"].item() > STALE * self.every
            observed = math.nan if is_stale else state["log_ratio"].item()
        return {"share": reading.weight * _exp(observed)}

    def _average(self, state: State, observed: float, step: int) -> tuple[float, float]:
        """The log ratio's average and its trend, after one more measurement."""
        elapsed = min(step - state["measured_at"].item(), max(self.every, STALE))
        trend, count = state["trend"].item(), (state["evidence"].item() - WARM_UP) / EVIDENCE
        trend = min(trend, SURPRISE / elapsed)  # or it would outrun the surprises that correct it
        expected = state["log_ratio"].item() + trend * elapsed
        memory = min(count / (count + HALF_MEMORY), MEMORY)
        surprise = min(max(observed - expected, -SURPRISE), SURPRISE)
        average = max(expected + (1 - memory**2) * surprise, observed - HEADROOM)
        # The warm-up measures at every step, but its trend is followed for `every` steps.
        return average, trend + (1 - memory) ** 2 * surprise / max(elapsed, self.every)

    def _limit(self, largest_norms: Array) -> float:
        if self.max_weight != LARGEST_WEIGHT:
            return self.max_weight
        own, reference = largest_norms[0]
        return min(MOST_GAIN * self.fraction * (reference / own), LARGEST_WEIGHT)

    def __repr__(self) -> str:
        return f"Share({self.fraction:g})"


def _log_ratio(reading: Reading) -> float | None:
    """The log of the term's norm over the fixed terms', or None if either is zero or unknown."""
    own, reference = reading.term_norm.item(), reading.main_norm.item()
    if 0 < own < math.inf and 0 < reference < math.inf:
        return math.log(own) - math.log(reference)
    return None


def _exp(logarithm: float) -> float:
    return math.exp(min(logarithm, 700))  # any more would overflow
