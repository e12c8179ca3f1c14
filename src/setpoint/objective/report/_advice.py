"""The report's advice. A `Controller` has its own, with no word of a loss or a gradient."""

from collections.abc import Mapping
from typing import NamedTuple

LIMITS = {  # what the weight has reached, and the remedy
    "max_weight": ("max_weight", "Relax the target or raise max_weight."),
    "gradient": (
        "the most that leaves the main loss a say",
        "Relax the target. If the model collapsed early, start again with a larger initial_weight.",
    ),
    "stability": (
        "the most that keeps training stable",
        "Relax the target or lower the learning rate.",
    ),
}
OBSTACLES = {  # what no weight can overcome
    "no gradient": "It has no gradient, so its weight has no effect. Unless its parameters are "
    "frozen on purpose, look for a detach(), or try sp.check on it.",
    "standstill": "The parameters are not moving, so its weight has no effect. Check the learning "
    "rate, and that the optimizer holds them.",
}


class Wording(NamedTuple):
    limits: Mapping[str, tuple[str, str]]
    diverged: str
    unmeasured: str
    no_effect: str
    oscillating: str = (
        "It oscillates about its target by {:.2g}. Try a lower learning rate or less momentum, a "
        "larger batch, or a max_weight near the weight's mean."
    )


FOR_OBJECTIVE = Wording(
    LIMITS,
    diverged="It is NaN or infinite. Try sp.check on it, or a lower learning rate.",
    unmeasured="It has had no finite value yet. Pass it, and any term that its target refers to, "
    "in a training call: nothing is recorded in eval(), without grad, or with a count of 0.",
    no_effect="Raising the weight had no effect. Check that the term's gradient reaches the "
    "optimizer's parameters. If no other term reaches them, Adam cancels the weight: change their "
    "learning rate instead.",
)
FOR_CONTROLLER = Wording(
    LIMITS
    | {
        "gradient": (
            "the most that its initial_weight allows",
            "If a larger weight does move the value towards the target, raise initial_weight or "
            "relax the target. If it moves it away, its sign is wrong where it is applied.",
        )
    },
    diverged="It is NaN or infinite. Check how it is measured, or try a lower learning rate.",
    unmeasured="It has had no finite value yet.",
    no_effect="Raising the weight had no effect. Check that each new weight is put to use.",
)
