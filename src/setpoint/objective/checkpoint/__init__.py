"""Saves and loads a `Steering`: its state by term, as a flat dict, and packed as one tensor."""

from setpoint.objective.checkpoint._load import load, require_same_terms
from setpoint.objective.checkpoint._packing import PACKED, arrays_in, pack, unpacked
from setpoint.objective.checkpoint._save import save

__all__ = ["PACKED", "arrays_in", "load", "pack", "require_same_terms", "save", "unpacked"]
