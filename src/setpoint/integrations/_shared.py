"""What the framework integrations have in common."""

from torch import nn

from setpoint.objective import Objective


def check_objective(objective: object) -> None:
    """Raise unless `objective` is an `Objective` or None."""
    if objective is not None and not isinstance(objective, Objective):
        raise TypeError(
            f"objective must be an Objective, got {type(objective).__name__}. Pass "
            "setpoint.Objective(rules), or nothing if the objective is a submodule of the model."
        )


def objectives_in(model: nn.Module) -> dict[str, Objective]:
    """The objectives among `model`'s submodules, by path. There must be at least one."""
    found = {path: x for path, x in model.named_modules() if isinstance(x, Objective)}
    if not found:
        raise ValueError(
            f"objective was not given, and {type(model).__name__} holds none. Pass objective=, or "
            "assign the Objective to an attribute of the model."
        )
    return found
