"""Opens what setpoint 0.1 saved: checkpoints of format 1, and whole pickled objectives."""

import importlib
import sys
from typing import Any

import numpy as np

from setpoint.objective._packing import damaged
from setpoint.objective._roster import Roster, Rules
from setpoint.objective._steering import new_law
from setpoint.objective.measure._meter import FINITE, LOSS, VALUE
from setpoint.objective.rules._weight import Fixed, Weight

PACKED_SIGNATURE = b"PK"  # inside a model, format 1 was a `torch.save` archive

# The modules that a pickle names, and where their classes are now.
MOVED = {
    "_balancing": "rules",
    **{f"_{name}": f"rules._{name}" for name in ("goals", "rule", "share", "weight")},
    **{
        f"_balancing._{name}": f"rules._{name}"
        for name in ("dwa", "famo", "gradnorm", "relobralo", "softadapt", "uncertainty")
    },
    "_report": "report._report",
}

# Format 1 kept a rule's state as a vector. For each of today's kinds: its name then, and the fields
# in order. A pair also gives the number that stood for "not measured".
_RATE = "rate", ["weight", ("last_mean", 0), "total", "count"]
_GOAL = "goal", ["weight"]
LAYOUTS: dict[str, tuple[str, list[Any]]] = {
    "Weight": ("weight", ["weight"]),
    "Hold": _GOAL,
    "AtMost": _GOAL,
    "AtLeast": _GOAL,
    "Share": ("share", ["weight", ("measured_at", -1), "evidence", "log_ratio", "fall", "peak"]),
    "Uncertainty": ("uncertainty", ["weight", "log_variance", "calibrating"]),
    "GradNorm": (
        "gradnorm",
        ["weight", ("measured_at", -1), ("norm", 0), ("first_loss", 0), ("last_loss", 0)],
    ),
    "DWA": _RATE,
    "SoftAdapt": _RATE,
    "ReLoBRaLo": ("relobralo", ["weight", ("first_loss", 0), ("last_loss", 0)]),
    "FAMO": ("famo", ["weight", ("level", 0), "logit", "updates", "mean_gradient", "mean_square"]),
}
LENGTHS = {"goal": 49, "share": 21}  # of the vectors that hold more than those fields
RESUMED = [0, 1, 7]  # where a goal had its weight, its age and the scale of its error
LAST = ("last_loss", "last_value", "last_target", "applied_weight", "warned")

Arrays = dict[str, np.ndarray]


def register_moved_modules() -> None:
    for old, new in MOVED.items():
        sys.modules[f"{__package__}.{old}"] = importlib.import_module(f"{__package__}.{new}")


def pickled_rules(pickled: Rules | Roster) -> Rules:
    """The rules in a pickle. Version 0.1 pickled its whole roster."""
    if not isinstance(pickled, Roster):
        return pickled
    rules = {}
    for rule, slots in pickled.entries:
        if isinstance(rule, Fixed):
            rule = Fixed(rule.weight)
        elif isinstance(rule, Weight) and "target" in vars(rule):
            rule.schedule = vars(rule).pop("target")
        names = tuple(pickled.names[slot] for slot in slots)
        rules[names if len(names) > 1 else names[0]] = rule
    return rules


def other_kind(name: str, found: str | None, wanted: str) -> ValueError:
    return ValueError(
        f"state_dict was saved with another kind of rule for {name!r}: {found}, where this "
        f"objective has {wanted}. Build it with the kinds of rule that it was saved with."
    )


def upgrade(saved: Arrays, own: Arrays, roster: Roster, unmeasured: float) -> Arrays:
    """`saved`, of format 1, in the layout of `own`. `unmeasured` stands for NaN in both."""
    upgraded = {key: own[key] for key in ("format", "checksum")}
    upgraded["steps"] = _entry(saved, "steps", (), np.int64)
    vectors = [_rule_vector(saved, roster, slot) for slot in range(len(roster.names))]
    for slot, (name, vector) in enumerate(zip(roster.names, vectors, strict=True)):
        parts = _common_parts(saved, own, name, unmeasured)
        upgraded |= {f"{name}/{part}": np.asarray(array) for part, array in parts.items()}
        if slot not in roster.goal_slots:
            fields = _rule_fields(roster.rules[slot].kind, vector)
            upgraded |= {roster.key(slot, field): np.asarray(x) for field, x in fields.items()}
    if roster.goals:
        law = new_law(roster)
        law.resume(*np.array([vectors[slot][RESUMED] for slot in roster.goal_slots]).T.copy())
        for field, array in law.state_dict().items():
            goals = enumerate(roster.goal_slots.tolist())
            upgraded |= {roster.key(slot, field): array[row, ...] for row, slot in goals}
    return upgraded


def _rule_vector(saved: Arrays, roster: Roster, slot: int) -> np.ndarray:
    name, rule = roster.names[slot], roster.rules[slot]
    kind, fields = LAYOUTS.get(rule.kind, (None, []))
    known = sorted({old for old, _ in LAYOUTS.values() if f"{name}/{old}" in saved})
    if known and known != [kind]:
        raise other_kind(name, f"a {known[0]!r} rule", rule.kind)
    vector = _entry(saved, f"{name}/{kind}", (LENGTHS.get(str(kind), len(fields)),))
    if rule.side * vector[0] < 0:  # format 1 tells the goals apart only by this
        raise other_kind(name, f"a goal with the weight {vector[0]:.3g}", rule.kind)
    return vector


def _rule_fields(kind: str, vector: np.ndarray) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    layout = LAYOUTS[kind][1]
    for entry, number in zip(layout, vector, strict=False):
        field, absent = (entry, None) if isinstance(entry, str) else entry
        fields[field] = np.nan if number == absent else number
    if kind == "Share":
        fields["levels"], fields["trends"], fields["errors"] = (
            vector[len(layout) :].reshape(-1, 3).T
        )
        if np.isnan(fields["measured_at"]):
            fields["log_ratio"] = fields["peak"] = np.nan
        fields["largest_norms"] = fields["last_main"] = np.full(2, np.nan)
    elif kind == "FAMO":
        fields["peak"] = fields["level"]
    return fields


def _common_parts(saved: Arrays, own: Arrays, name: str, unmeasured: float) -> dict[str, Any]:
    """What every term has. A gradient measurement that was under way is dropped."""
    parts: dict[str, Any] = dict(zip(LAST, _entry(saved, f"{name}/last", (5,)), strict=True))
    parts["last_finite"] = unmeasured if parts["last_loss"] == unmeasured else 1.0
    parts["gradient_request"] = own[f"{name}/gradient_request"]
    for part in ("history", "recent"):
        parts[part] = _entry(saved, f"{name}/{part}", own[f"{name}/{part}"].shape)
    channels = np.size(saved.get(f"{name}/in_flight", ()))
    channels = channels if channels == 1024 else 2
    in_flight = parts["in_flight"] = np.full_like(own[f"{name}/in_flight"], unmeasured)
    in_flight[[LOSS, VALUE]] = _entry(saved, f"{name}/in_flight", (channels,))[:2]
    in_flight[FINITE] = unmeasured if in_flight[LOSS] == unmeasured else 1.0
    tally = parts["tally"] = np.zeros_like(own[f"{name}/tally"])
    tally[:, [LOSS, VALUE]] = _entry(saved, f"{name}/tally", (2, channels))[:, :2]
    tally[:, FINITE] = tally[1, LOSS]
    if f"{name}/target" in saved:
        parts["target"] = saved[f"{name}/target"]
    return parts


def _entry(saved: Arrays, key: str, shape: tuple[int, ...], dtype: type = np.float64) -> np.ndarray:
    if key not in saved or saved[key].shape != shape or saved[key].dtype != dtype:
        raise damaged(f"{key!r} is not a {dtype.__name__} tensor of shape {shape}")
    return saved[key]
