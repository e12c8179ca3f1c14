"""One file for each code, with a function `probe`, and the experiments that they share."""

from importlib import import_module

from setpoint.checks._report import CODES

PROBES = {code: import_module(f"{__name__}._{code.replace('-', '_')}").probe for code in CODES}
