"""What a weighter's checkpoint holds of its target, and whether a checkpoint fits."""

import copy
import reprlib
from collections.abc import Mapping
from numbers import Number
from typing import Any

from setpoint.objective.targets._target import ConstantTarget, RelativeTarget, Target

FORMAT_VERSION = 1


def check_state(state: Any, like: Mapping[str, Any]) -> None:
    """Raise unless `state` has the format version and the keys of the weighter's own state."""
    remedy = "Pass the `state_dict()` of a weighter that was built with the same arguments."
    if not isinstance(state, Mapping):
        raise TypeError(f"`state` must be a dictionary, but got {reprlib.repr(state)}. {remedy}")
    if state.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(
            f"`state` must have format version {FORMAT_VERSION}, but got {state['version']!r}. "
            "Load it with the release of setpoint that saved it."
        )
    if state.keys() != like.keys():
        raise ValueError(
            f"`state` must have the keys {list(like)}, but got {list(state)}. {remedy}"
        )
    if state.get("target_type") != like.get("target_type"):
        raise ValueError(
            f"`state` must be for a {like['target_type']}, "
            f"but got one for a {state['target_type']}. {remedy}"
        )


def save_target(target: Target) -> dict[str, Any]:
    if _declares_state(target):
        return _snapshot(target.state_dict())
    # Targets written for PD-loss-balancing have no `state_dict`, and count their own calls.
    attributes = getattr(target, "__dict__", {})
    return _snapshot({key: value for key, value in attributes.items() if isinstance(value, Number)})


def load_target(target: Target, state: Mapping[str, Any]) -> None:
    if _declares_state(target):
        target.load_state_dict(_snapshot(state))
    else:
        for key, value in state.items():
            setattr(target, key, value)


def _declares_state(target: Target) -> bool:
    stateless = type(target) in (ConstantTarget, RelativeTarget)
    return stateless or getattr(type(target), "state_dict", Target.state_dict) != Target.state_dict


def _snapshot(value: Any) -> Any:
    """Copy `value`, turning NumPy scalars, which `torch.load` refuses, into Python numbers."""
    if isinstance(value, Mapping):
        return {key: _snapshot(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    if isinstance(value, Number) and hasattr(value, "item"):
        return value.item()
    return copy.deepcopy(value)
