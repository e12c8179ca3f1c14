"""The warning category and the missing-extra error that every part shares."""

from importlib.util import find_spec


class SetpointWarning(UserWarning):
    """Training goes on, but probably not as intended."""


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise an `ImportError` with the install command unless all `modules` are installed."""
    missing = [module for module in modules if find_spec(module) is None]
    if missing:
        raise ImportError(
            f"{purpose} needs {', '.join(missing)}. Install the {extra!r} extra: "
            f'in a clone of setpoint, run `pip install ".[{extra}]"`, '
            f"or repeat your install command with `setpoint[{extra}]`."
        )
