"""Reads a term of formats 1 to 3. Of a goal, only its core is needed: the law starts from that."""

from typing import Any

import numpy as np

from setpoint.objective._means import CHANNELS, FINITE, LOSS, VALUE
from setpoint.objective._record import Record
from setpoint.objective.checkpoint._packing import Arrays, damaged
from setpoint.objective.rules._goals import Goal
from setpoint.objective.rules._rule import Rule
from setpoint.objective.rules._share import WARM_UP
from setpoint.objective.targets._saving import Change, fingerprint

# Format 1 kept a rule's state as a vector. For each of today's kinds: its name then, its length,
# and its first fields. A field in `UNMEASURED` had that number for NaN.
VECTORS = {
    **dict.fromkeys(["Hold", "AtMost", "AtLeast"], ("goal", 49, "weight _ _ _ _ _ _ span")),
    **dict.fromkeys(["DWA", "SoftAdapt"], ("rate", 4, "weight last_mean total count")),
    "Weight": ("weight", 1, "weight"),
    "Share": ("share", 21, "weight measured_at evidence log_ratio"),
    "Uncertainty": ("uncertainty", 3, "weight log_variance calibrating"),
    "GradNorm": ("gradnorm", 5, "weight measured_at norm first_loss last_loss"),
    "ReLoBRaLo": ("relobralo", 3, "weight first_loss last_loss"),
    "FAMO": ("famo", 6, "weight level logit updates mean_gradient mean_square"),
}
UNMEASURED = {
    "measured_at": -1,
    "last_mean": 0,
    "norm": 0,
    "first_loss": 0,
    "last_loss": 0,
    "level": 0,
}
LAST = ("last_loss", "last_value", "last_target", "applied_weight", "warned")


def upgraded(version: int, saved: Arrays, own: Arrays, rule: Rule) -> Arrays:
    """The parts of one term, `saved` in the format `version`, in the layout of its `own`."""
    if version < 3 and not own["last_value"].shape:  # there were no vector goals
        saved = _from_format_1(saved, own, rule) if version == 1 else _from_format_2(saved, own)
        saved |= {part: own[part] for part in ("changed_target", "ramp")}
    has_shape = "last_value" in saved and saved["last_value"].shape == own["last_value"].shape
    return _from_format_3(saved, own, rule) if version < 4 and has_shape else saved


def _from_format_3(saved: Arrays, own: Arrays, rule: Rule) -> Arrays:
    parts = {part: x for part, x in saved.items() if part != "gradient_turns"}
    if "Share.levels" in saved:  # it had five filters, and today's is the third
        parts["Share.trend"] = saved["Share.trends"][2]
        parts["Share.log_ratio"] = saved["Share.levels"][2] + 0 * saved["Share.measured_at"]
        if saved["Share.evidence"] >= WARM_UP:  # it stopped counting there
            parts["Share.evidence"] = WARM_UP + saved["Share.measured_at"]
    if isinstance(rule, Goal) or rule.kind == "Share":
        parts = {k: x for k, x in parts.items() if k in own or not k.startswith(f"{rule.kind}.")}
    shape, size = own["last_value"].shape, own["last_value"].size
    built, *line = saved["changed_target"].reshape(4, size)
    parts["changed_target"] = np.array(Change(fingerprint(built, size), *(x[0] for x in line)))
    if not np.isnan(line[-1][0]):
        parts.pop("target", None)  # the state was that of the target as built
    history = saved["history"].reshape(2, -1, 3, size)
    record = Record.from_history(history, saved["recent"].reshape(-1, 3, size), rule.side)
    for part, x in record._asdict().items():
        x = x[:, -own[part].shape[1] :] if part == "recent" else x
        parts[part] = x.reshape(x.shape[:-1] + shape).astype(own[part].dtype)
    if shape:
        drawn = np.linspace(0, size - 1, own["history"].shape[-1]).round().astype(int)
        parts["history"] = history[..., drawn].astype(own["history"].dtype)
        parts["tally"] = saved["tally"].astype(own["tally"].dtype)
    return {part: np.asarray(x) for part, x in parts.items()}


def _from_format_2(saved: Arrays, own: Arrays) -> Arrays:
    """Format 2 had sketches among every term's channels, if any rule measured gradients."""
    parts = dict(saved)
    for part in {"in_flight", "tally"} & saved.keys():
        parts[part], sketches = np.split(saved[part], [CHANNELS], axis=-1)
        if f"sketch_{part}" in own:
            parts[f"sketch_{part}"] = sketches
    return parts


def _from_format_1(saved: Arrays, own: Arrays, rule: Rule) -> Arrays:
    """A gradient measurement that was under way is dropped."""

    def entry(key: str, *shape: int) -> np.ndarray:
        if key not in saved or saved[key].shape != shape or saved[key].dtype != float:
            raise damaged(f"{key!r} is not a float64 tensor of shape {shape}")
        return saved[key]

    parts: dict[str, Any] = {k: x.copy() for k, x in own.items() if k.endswith(("flight", "tally"))}
    parts |= dict(zip(LAST, entry("last", 5), strict=True))
    parts |= {"history": entry("history", 2, 256, 3), "recent": entry("recent", 128, 3)}
    parts |= {"last_finite": 0 * parts["last_loss"] + 1, "gradient_request": 0.0}
    channels = 1024 if np.size(saved.get("in_flight", ())) == 1024 else 2
    in_flight, tally = parts["in_flight"], parts["tally"]
    in_flight[[LOSS, VALUE]] = entry("in_flight", channels)[:2]
    tally[:, [LOSS, VALUE]] = entry("tally", 2, channels)[:, :2]
    in_flight[FINITE], tally[:, FINITE] = 0 * in_flight[LOSS] + 1, tally[1, LOSS]

    name, length, order = VECTORS.get(rule.kind, ("", 0, ""))
    found = next((old for old, *_ in VECTORS.values() if old in saved), name)
    vector = entry(found, *([length] if found == name else saved[found].shape))
    kind, fields = rule.kind, dict(zip(order.split(), vector, strict=False))
    if found != name or rule.side * vector[0] < 0:  # only its sign tells one goal from another
        kind, fields = "Weight" if found == "weight" else f"a {found!r} rule", {"weight": vector[0]}
    elif kind == "Share":
        fields["levels"], fields["trends"], _ = vector[6:].reshape(-1, 3).T
        fields["largest_norms"] = np.full(2, np.nan)
    fields |= {key: np.nan for key, x in UNMEASURED.items() if fields.get(key) == x}
    fields |= {"peak": fields["level"]} if kind == "FAMO" else {}
    parts |= {f"{kind}.{field}": x for field, x in fields.items()}
    return {k: np.asarray(x) for k, x in parts.items()} | {
        k: saved[k] for k in {"target"} & saved.keys()
    }
