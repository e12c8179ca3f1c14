"""Saves and loads an objective: its state by term, as a flat dict, and packed as one tensor."""

from setpoint.objective.checkpoint._state_dict import (
    PACKED,
    arrays_in,
    load,
    require_same_terms,
    save,
    save_packed,
    unpacked,
)

__all__ = ["PACKED", "arrays_in", "load", "require_same_terms", "save", "save_packed", "unpacked"]
