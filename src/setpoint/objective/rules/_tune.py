"""The rule that finds a weight from a validation loss. Its constants are fitted, not derived."""

import math

from numpy.typing import ArrayLike

from setpoint.objective.rules._rule import PEAK_GROWTH, Fields, GradientRule, Reading, State

EVERY, EARLY = 14, (2, 4, 8)  # the early measurements only find the weight's scale
# A term that starts at its minimum, like a KL to a reference model, has almost no gradient at
# first. So its weight waits until its norm is at most SETTLED times the largest seen before.
SETTLED, WILD = 2.0, 4.0  # after that, one batch counts as at most WILD times the largest
# A share is the term's weighted gradient over the others' largest. Useful terms want about 1, at
# which a harmful one does lasting damage at once. So the first updates lead up to that.
FIRST_SHARE, MOST_SHARE, RISE, RISING_UPDATES = 0.25, 10.0, 4.0, 5
RATE, SLOWING = 0.7, 0.1  # the unit of a move in the log weight is RATE / sqrt(1 + SLOWING * n)
PATIENCE, RETREAT, FASTEST, ADVANCE = 15.0, 30.0, 3.0, 2.0  # see `_climb`
WEAK, NEGLIGIBLE = 0.3, 1e-3  # as the term's weighted gradient over the others' present one
NEWEST = 0.2  # the newest measurement's part in a running mean


class Tune(GradientRule):
    """Let a term's weight follow what lowers a validation loss, the call's `validation=`.

    On one step in 14, it moves the weight so as to raise the cosine between the gradients of the
    weighted sum and of the validation loss, at the model's parameters. The weight is 0 for at
    least four steps. It then starts where the term's gradient is a quarter of the other terms'.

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
        norms = "term_peak", "main_peak", "recent_peak"
        means = "sum_cosine", "term_cosine", "slope", "slope_square"
        totals = "updates", "cosine_total", "square_total"
        return dict.fromkeys(["weight", *norms, *means, *totals], 0.0) | {"measured_at": math.nan}

    def is_due(self, step: int, state: State) -> ArrayLike:
        return step - self.start in EARLY or super().is_due(step, state)

    def update(self, state: State, reading: Reading) -> Fields:
        norm, main_norm = reading.term_norm.item(), reading.main_norm.item()
        if math.isnan(norm + main_norm):
            return {}
        now = {field: x.item() for field, x in state.items()} | {"measured_at": reading.step}
        if not (norm and main_norm and reading.loss.item()):  # at a loss of 0, a norm is rounding
            return now
        weight, old_peak = now["weight"], now["term_peak"]
        if weight:
            norm = min(norm, WILD * old_peak)
            main_norm = min(main_norm, PEAK_GROWTH * now["main_peak"])
        now |= {"term_peak": max(norm, old_peak), "main_peak": max(main_norm, now["main_peak"])}
        now["recent_peak"] = max(norm, (1 - NEWEST) * now["recent_peak"])
        if math.isfinite(reading.overlap.item()):
            part = NEWEST if old_peak else 1.0
            now["sum_cosine"] += part * (reading.sum_cosine.item() - now["sum_cosine"])
            now["term_cosine"] += NEWEST * (reading.term_cosine.item() - now["term_cosine"])
            if weight and reading.step - self.start >= EVERY:
                _climb(now, reading)
        if weight:  # as the term's gradient grows, its share must not
            limit = MOST_SHARE * now["main_peak"] / now["recent_peak"]
            now["weight"] = min(now["weight"] * old_peak / now["term_peak"], limit)
        elif norm <= SETTLED * old_peak:
            now["weight"] = FIRST_SHARE * now["main_peak"] / now["term_peak"]
        return now


def _climb(now: dict[str, float], reading: Reading) -> None:
    """Move the weight one step up the cosine."""
    now["updates"] += 1
    now["cosine_total"] += (cosine := reading.term_cosine.item())
    now["square_total"] += cosine**2
    # The cosine's derivative in the weight, over its root mean square as in RMSprop.
    slope = cosine - reading.sum_cosine.item() * reading.overlap.item()
    now["slope_square"] += max(NEWEST, 1 / now["updates"]) * (slope**2 - now["slope_square"])
    slope /= math.sqrt(now["slope_square"]) + 1e-6
    now["slope"] += NEWEST * (slope - now["slope"])
    # While training and validation agree anyway, as at first, any regulariser looks like a detour.
    move = slope / (1 + PATIENCE * max(now["sum_cosine"], 0))
    # A term that plainly opposes validation gets no such patience.
    move -= min(RETREAT * min(now["term_cosine"], 0) ** 2, FASTEST)
    # Nor does a weak one that keeps helping: its first weight was far too low.
    pull = now["weight"] * reading.term_norm.item() / reading.main_norm.item()
    move += ADVANCE * max(now["slope"], 0) / (1 + (pull / WEAK) ** 2)
    if move > 0 or pull > NEGLIGIBLE:  # from any lower, a weight could not come back in time
        now["weight"] *= math.exp(RATE / math.sqrt(1 + SLOWING * now["updates"]) * move)
    if now["updates"] <= RISING_UPDATES:
        now["weight"] *= RISE ** (1 / RISING_UPDATES)


def only_harms(state: State) -> bool:
    """Whether the share has fallen tenfold, and the term's mean cosine is two errors below 0."""
    has_fallen = state["weight"] * state["term_peak"] < FIRST_SHARE / 10 * state["main_peak"]
    return bool(has_fallen and state["cosine_total"] < -2 * state["square_total"] ** 0.5)
