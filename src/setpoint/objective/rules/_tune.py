"""The rule that finds a weight from a validation loss."""

import math

import numpy as np
from numpy.typing import ArrayLike

from setpoint.objective.rules._rule import PEAK_GROWTH, Fields, GradientRule, Reading, State

EVERY, EARLY = 14, (2, 4, 8)  # the early measurements only find the weight's scale
FIRST_SHARE, MOST_SHARE = 0.3, 3.0  # of the other terms' largest gradient
NEGLIGIBLE = 1e-3  # of their present one. A weight that sank further could not come back in time.
# A term that starts at its minimum, like a KL to a reference model, has almost no gradient at
# first. So its weight waits until its norm is at most SETTLED times the largest seen before.
SETTLED, WILD = 2.0, 4.0  # after that, one batch counts as at most WILD times the largest
RATE, SLOWING = 0.7, 0.1  # the step in the log weight is RATE / sqrt(1 + SLOWING * updates)
# While training and validation agree anyway, as they do at first, any regulariser looks like a
# detour. So steps shrink by 1 + PATIENCE * their cosine, unless the term keeps opposing validation.
PATIENCE, RETREAT = 10.0, 5.0
SHORT, LONG = 0.2, 0.1  # the newest measurement's part in a running mean


class Tune(GradientRule):
    """Let a term's weight follow what lowers a validation loss, the call's `validation=`.

    On one step in 14, it moves the weight so as to raise the cosine between the gradients of the
    weighted sum and of the validation loss, at the model's parameters. The weight is 0 for at
    least four steps. It then starts where the term's gradient is 0.3 of the other terms'.

    Args:
        start: The step at which the term switches on. Until then it is only reported.
    """

    kind = "Tune"
    takes_group = False
    is_main = False
    needs_reference = True
    needs_validation = True

    def __init__(self, *, start: int = 0) -> None:
        super().__init__(every=EVERY, start=start)

    def initial_state(self, size: int) -> Fields:
        return {
            "weight": 0.0,
            "measured_at": math.nan,
            "term_peak": 0.0,
            "main_peak": 0.0,
            "level": 0.0,  # the weight is FIRST_SHARE * exp(level) * main_peak / term_peak
            "updates": 0.0,
            "slope_square": 0.0,
            "agreement": 0.0,  # the mean cosine of the weighted sum with validation
            "recent_vote": 0.0,  # a vote is 1 if the term agrees with validation, and -1 if not
            "votes": 0.0,
        }

    def is_due(self, step: int, state: State) -> ArrayLike:
        return step - self.start in EARLY or super().is_due(step, state)

    def update(self, state: State, reading: Reading) -> Fields:
        norm, main_norm = reading.term_norm.item(), reading.main_norm.item()
        if math.isnan(norm + main_norm):
            return {}
        new = {field: x.item() for field, x in state.items()} | {"measured_at": reading.step}
        if not (norm and main_norm and reading.loss.item()):  # at a loss of 0, a norm is rounding
            return new
        is_on = new["weight"] > 0
        is_settled = is_on or norm <= SETTLED * new["term_peak"]
        if is_on:
            norm = min(norm, WILD * new["term_peak"])
            main_norm = min(main_norm, PEAK_GROWTH * new["main_peak"])
        new["term_peak"] = max(norm, new["term_peak"])
        new["main_peak"] = max(main_norm, new["main_peak"])
        if (cosine := reading.sum_cosine.item()) and math.isfinite(cosine):
            new["agreement"] += (SHORT if new["agreement"] else 1) * (cosine - new["agreement"])
            if is_on and reading.step - self.start >= EVERY:
                new |= _climb(new, reading)
        if is_settled:
            share = FIRST_SHARE * math.exp(new["level"])
            new["weight"] = share * new["main_peak"] / new["term_peak"]
        return new


def _climb(state: dict[str, float], reading: Reading) -> dict[str, float]:
    """One step up the cosine, divided by its slope's root mean square as in RMSprop."""
    updates, term_cosine = state["updates"] + 1, reading.term_cosine.item()
    # The cosine's derivative in the weight, but for a positive factor.
    slope = term_cosine - reading.sum_cosine.item() * reading.overlap.item()
    square = state["slope_square"] + max(SHORT, 1 / updates) * (slope**2 - state["slope_square"])
    vote = np.sign(term_cosine)
    recent_vote = state["recent_vote"] + LONG * (vote - state["recent_vote"])
    move = slope / (math.sqrt(square) + 1e-6) / (1 + PATIENCE * max(state["agreement"], 0))
    move += RETREAT * min(recent_vote, 0) ** 3
    if state["weight"] * reading.term_norm.item() < NEGLIGIBLE * reading.main_norm.item():
        move = max(move, 0)
    level = state["level"] + RATE / math.sqrt(1 + SLOWING * updates) * move
    return {
        "level": min(level, math.log(MOST_SHARE / FIRST_SHARE)),
        "updates": updates,
        "slope_square": square,
        "recent_vote": recent_vote,
        "votes": state["votes"] + vote,
    }
