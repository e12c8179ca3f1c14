"""Keeps L-BFGS from taking a change of the weights for curvature.

It estimates curvature as the change of the gradient over its last move. Near a minimum that move
is tiny, so new weights look like a wall, and it all but stops for hundreds of steps.
"""

import inspect

from torch.optim import LBFGS

_STEP = inspect.unwrap(LBFGS.step).__code__


def calling_lbfgs() -> LBFGS | None:
    """The optimizer whose closure is running, if it is an L-BFGS."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not _STEP:
        frame = frame.f_back
    return frame.f_locals["self"] if frame else None


def forget_last_move(optimizer: LBFGS) -> None:
    """It skips a move of length 0, and keeps the curvature that it found at fixed weights."""
    if optimizer.param_groups[0]["max_iter"] > 1:  # or it would have no other move to learn from
        for state in optimizer.state.values():
            state["t"] = 0.0
