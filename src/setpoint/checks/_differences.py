"""How two results on the same inputs differ, beyond rounding."""

import math
from typing import NamedTuple

import torch

from setpoint.checks._report import describe
from setpoint.checks.running._outcome import Outcome
from setpoint.checks.running._tensors import Inputs, exact, norm

VALUE_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-3


class Difference(NamedTuple):
    text: str
    part: str = ""  # "value" or "gradient", if both results are finite there.
    factor: float | None = None  # If that part is a multiple of the reference's.


def difference(ours: Outcome, theirs: Outcome, usual: Outcome, slack: float) -> Difference | None:
    """The first way in which `ours` differs from `theirs`, whose value is finite.

    A difference is measured against the larger result, and at least against that of the `usual`
    run, so that a loss near 0 is not held to its rounding. `slack` multiplies the tolerances.
    """
    if ours.error:
        return Difference(f"the loss raises {describe(ours.error)}")
    if not ours.terms:
        return Difference(f"the loss returns a {ours.returned.__name__}, and no tensor")
    mine, other = _aligned(ours.terms, theirs.terms)
    if [t.numel() for t in mine.values()] != [t.numel() for t in other.values()]:
        a, b = (", ".join(str(tuple(t.shape)) for t in o.terms.values()) for o in (ours, theirs))
        return Difference(f"the result has the shape {a}, and the reference's {b}")
    for name in other:
        pair = {name: mine[name]}, {name: other[name]}
        floor = norm({name: usual.terms[name]} if name in usual.terms else usual.terms)
        if not _gap(*pair, floor) <= slack * VALUE_TOLERANCE:
            what = f"`{name}`" if len(other) > 1 else "the loss"
            worst = (mine[name] - other[name]).abs().argmax()
            where = f" at element {worst}" * (mine[name].numel() > 1)
            a, b = float(mine[name][worst]), float(other[name][worst])
            text = f"{what} is {a:.6g}{where}, and the reference {b:.6g}".replace("nan", "NaN")
            return Difference(text, "value" * math.isfinite(a), _factor(mine, other))
    if written := [name for name, changed in ours.written.items() if changed]:
        if not theirs.written.get(written[0]):
            return Difference(f"the loss writes to `{written[0]}`, and the reference does not")
    return _in_gradient(ours, theirs, norm(usual.gradients), slack)


def _in_gradient(ours: Outcome, theirs: Outcome, floor: float, slack: float) -> Difference | None:
    if theirs.defect or not theirs.connected:
        return None
    if ours.defect:
        return Difference(f"{ours.defect}, and the reference's is finite", "gradient only")
    if not ours.connected:
        return Difference("the result is cut off from the graph", "gradient only")
    names = [name for name in theirs.gradients if name in ours.gradients]
    mine, other = ({name: o.gradients[name] for name in names} for o in (ours, theirs))
    for name in names:
        # One input may have a far smaller gradient than another, and still be trained by it.
        share = norm({name: other[name]}) / (norm(other) or 1) if norm(other) else 1
        gap = _gap({name: mine[name]}, {name: other[name]}, floor * max(share, 1e-2))
        if gap > slack * GRADIENT_TOLERANCE:
            text = f"the gradient of `{name}` is off by {100 * gap:.2g}% of its norm"
            return Difference(text, "gradient", _factor(mine, other))
    return None


def _aligned(ours: Inputs, theirs: Inputs) -> tuple[Inputs, Inputs]:
    """Both results, flat and under the same names. Terms match by name, by order, or in sum."""
    ours, theirs = ({name: exact(t).flatten() for name, t in x.items()} for x in (ours, theirs))
    if ours.keys() == theirs.keys():
        return {name: ours[name] for name in theirs}, theirs
    if len(ours) == len(theirs):
        return dict(zip(theirs, ours.values(), strict=True)), theirs
    if any(t.numel() != 1 for t in (*ours.values(), *theirs.values())):
        return ours, theirs
    mine, other = ({"total": torch.cat([*x.values()]).sum(0, True)} for x in (ours, theirs))
    return mine, other


def _gap(ours: Inputs, theirs: Inputs, floor: float) -> float:
    error = norm({name: ours[name] - tensor for name, tensor in theirs.items()})
    return error and error / max(norm(ours), norm(theirs), floor if math.isfinite(floor) else 0)


def _factor(ours: Inputs, theirs: Inputs) -> float | None:
    """The number that `theirs` must be multiplied by to give `ours`, if there is one."""
    product = sum(float((ours[name] * tensor).sum()) for name, tensor in theirs.items())
    if not (size := norm(theirs)) or not math.isfinite(product):
        return None
    factor = product / size**2
    scaled = {name: factor * tensor for name, tensor in theirs.items()}
    return factor if _gap(ours, scaled, 0) < GRADIENT_TOLERANCE else None
