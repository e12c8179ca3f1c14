"""The real bugs that the checker may be developed against."""

from importlib import import_module
from pkgutil import iter_modules

from benchmarks.checks.real._bug import bugs_in

BUGS = bugs_in(*(import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)))
