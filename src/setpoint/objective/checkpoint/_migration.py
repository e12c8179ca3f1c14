"""Opens what earlier releases saved: checkpoints of formats 1 to 3, and whole pickles."""

import importlib
import sys
from typing import Any

import numpy as np

from setpoint.objective._layout import Layout, Rules
from setpoint.objective._steering import new_law
from setpoint.objective.checkpoint._by_term import Arrays
from setpoint.objective.checkpoint._packing import damaged
from setpoint.objective.law import Law
from setpoint.objective.measure._accumulator import CHANNELS, FINITE, LOSS, VALUE
from setpoint.objective.rules import _share
from setpoint.objective.rules._goals import Goal
from setpoint.objective.rules._rule import Rule
from setpoint.objective.rules._weight import Fixed, Weight

PACKED_SIGNATURE = b"PK"  # inside a model, format 1 was a `torch.save` archive

# The modules of this package that a pickle names, and where their classes are now.
PACKAGE = "setpoint.objective"
MOVED = {
    "_balancing": "rules",
    **{f"_{name}": f"rules._{name}" for name in ("goals", "rule", "share", "weight")},
    **{
        f"_balancing._{name}": f"rules._{name}"
        for name in ("dwa", "famo", "gradnorm", "relobralo", "softadapt", "uncertainty")
    },
    "_report": "report._report",
    "_roster": "checkpoint._migration",
    "_targets": "targets._target",
    "_usage": "_usage_warnings",
}

# Format 1 kept a rule's state as a vector. For each of today's kinds: its name then, and the fields
# in order. A pair also gives the number that stood for "not measured".
_RATE = "rate", ["weight", ("last_mean", 0), "total", "count"]
_GOAL = "goal", ["weight"]
VECTORS: dict[str, tuple[str, list[Any]]] = {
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
DROPPED = {"gradient_turns"} | {
    f"Share.{field}" for field in ("fall", "peak", "last_main", "levels", "trends", "errors")
}


class Roster:
    """What version 0.1 pickled in place of the rules."""

    names: tuple[str, ...]
    entries: list[tuple[Rule, range]]


def register_moved_modules() -> None:
    for old, new in MOVED.items():
        sys.modules[f"{PACKAGE}.{old}"] = importlib.import_module(f"{PACKAGE}.{new}")


def pickled_rules(pickled: Rules | Roster) -> Rules:
    """The rules in a pickle."""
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


def steps_of(saved: Arrays) -> int:
    return int(_entry(saved, "steps", (), np.int64))


def upgrade(
    version: int, found: dict[str, Arrays], own: dict[str, Arrays], layout: Layout
) -> dict[str, Arrays]:
    """Each term's parts, `found` in an earlier format, in the layout of its `own`."""
    upgraded = dict(found)
    for name, rule, shape in zip(layout.names, layout.rules, layout.shapes, strict=True):
        if name in found and not shape and version < 3:
            convert = _from_format_1 if version == 1 else _from_format_2
            unused = {
                part: np.full_like(own[name][part], np.nan) for part in ("changed_target", "ramp")
            }
            upgraded[name] = convert(found[name], own[name], rule) | unused
    return {name: _from_format_3(parts) for name, parts in upgraded.items()}


def _from_format_3(saved: Arrays) -> Arrays:
    """Up to format 3, `Share` forecast its ratio with five filters, and vector goals took turns."""
    parts = {part: array for part, array in saved.items() if part not in DROPPED}
    if {"Share.levels", "Share.trends"} <= saved.keys():  # today's filter is the third of them
        parts["Share.trend"] = saved["Share.trends"][2, ...]
        if not np.isnan(saved["Share.measured_at"]):
            parts["Share.log_ratio"] = saved["Share.levels"][2, ...]
        if saved["Share.evidence"] >= _share.WARM_UP:  # it stopped counting there
            parts["Share.evidence"] = np.array(_share.WARM_UP + saved["Share.measured_at"].item())
    return parts


def _from_format_2(saved: Arrays, own: Arrays, rule: Rule) -> Arrays:
    """Format 2 had sketches among every term's channels, if any rule measured gradients."""
    parts = dict(saved)
    for part in {"in_flight", "tally"} & saved.keys():
        parts[part], sketches = np.split(saved[part], [CHANNELS], axis=-1)
        if f"sketch_{part}" in own:
            parts[f"sketch_{part}"] = sketches
    prefix = f"{rule.kind}."
    if isinstance(rule, Goal) and (keys := [key for key in saved if key.startswith(prefix)]):
        fields = Law.from_format_2({key.removeprefix(prefix): parts.pop(key)[None] for key in keys})
        parts |= {prefix + field: array[0, ...] for field, array in fields.items()}
    return parts


def _from_format_1(saved: Arrays, own: Arrays, rule: Rule) -> Arrays:
    parts = _common_parts(saved, own)
    kind, order = VECTORS.get(rule.kind, (None, []))
    known = sorted({old for old, _ in VECTORS.values() if old in saved})
    if known and known != [kind]:
        other = "Weight" if known == ["weight"] else f"a {known[0]!r} rule"
        return parts | {f"{other}.weight": saved[known[0]][0, ...]}
    vector = _entry(saved, str(kind), (LENGTHS.get(str(kind), len(order)),))
    if rule.side * vector[0] < 0:  # format 1 tells the goals apart only by this
        return parts | {f"a goal with the weight {vector[0]:.3g}.weight": vector[0, ...]}
    if isinstance(rule, Goal):
        law = new_law(Layout({"goal": rule}))
        law.resume(*vector[RESUMED, None])
        fields = {field: array[0] for field, array in law.state_dict().items()}
    else:
        fields = _rule_fields(rule.kind, vector)
    return parts | {f"{rule.kind}.{field}": np.asarray(x) for field, x in fields.items()}


def _rule_fields(kind: str, vector: np.ndarray) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    order = VECTORS[kind][1]
    for entry, number in zip(order, vector, strict=False):
        field, absent = (entry, None) if isinstance(entry, str) else entry
        fields[field] = np.nan if number == absent else number
    if kind == "Share":
        fields["levels"], fields["trends"], _ = vector[len(order) :].reshape(-1, 3).T
        if np.isnan(fields["measured_at"]):
            fields["log_ratio"] = np.nan
        fields["largest_norms"] = np.full(2, np.nan)
    elif kind == "FAMO":
        fields["peak"] = fields["level"]
    return fields


def _common_parts(saved: Arrays, own: Arrays) -> Arrays:
    """What every term has. A gradient measurement that was under way is dropped."""
    parts: dict[str, Any] = dict(zip(LAST, _entry(saved, "last", (5,)), strict=True))
    parts["last_finite"] = 0 * parts["last_loss"] + 1
    parts["gradient_request"] = own["gradient_request"]
    for part in ("history", "recent"):
        parts[part] = _entry(saved, part, own[part].shape)
    for part in own:
        if part.endswith(("in_flight", "tally")):
            parts[part] = np.full_like(own[part], 0.0 if part.endswith("tally") else np.nan)
    channels = 1024 if np.size(saved.get("in_flight", ())) == 1024 else 2
    in_flight, tally = parts["in_flight"], parts["tally"]
    in_flight[[LOSS, VALUE]] = _entry(saved, "in_flight", (channels,))[:2]
    in_flight[FINITE] = 0 * in_flight[LOSS] + 1
    tally[:, [LOSS, VALUE]] = _entry(saved, "tally", (2, channels))[:, :2]
    tally[:, FINITE] = tally[1, LOSS]
    if "target" in saved:
        parts["target"] = saved["target"]
    return {part: np.asarray(array) for part, array in parts.items()}


def _entry(saved: Arrays, key: str, shape: tuple[int, ...], dtype: type = np.float64) -> np.ndarray:
    if key not in saved or saved[key].shape != shape or saved[key].dtype != dtype:
        raise damaged(f"{key!r} is not a {dtype.__name__} tensor of shape {shape}")
    return saved[key]
