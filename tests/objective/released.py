"""A run under every kind of rule. With a release on the path, this writes that format's fixture."""

import io
import lzma
import math
from pathlib import Path

import torch
from torch import nn

import setpoint as sp

FIXTURES = {
    1: Path(__file__).with_name("released.pt.xz"),
    2: Path(__file__).with_name("released_2.pt.xz"),  # from commit 1635135
    3: Path(__file__).with_name("released_3.pt.xz"),  # from commit 439caef
}
SAVED_AT, MORE_STEPS = 603, 60
GOALS = {"Hold": 1.0, "AtMost": 3.0, "AtLeast": -1.0}  # with their Lagrange multipliers
GROUPS = ("Uncertainty", "GradNorm", "DWA", "SoftAdapt", "ReLoBRaLo", "FAMO")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.x = nn.Parameter(torch.zeros(3, dtype=torch.float64))
        rules = {"main": 1.0, "Weight": sp.Weight(sp.LinearTrajectoryTarget(0, 1, 1000))}
        rules |= {"Hold": sp.Hold(1.0), "AtMost": sp.AtMost(0.25), "AtLeast": sp.AtLeast(2.5)}
        rules["Share"] = sp.Share(0.25)
        for kind in GROUPS:
            options = {"calibrate": False} if kind in ("Uncertainty", "GradNorm") else {}
            rules[f"{kind}/a", f"{kind}/b"] = getattr(sp, kind)(**options)
        self.objective = sp.Objective(rules)


def train(model, steps):
    """The weights after each of `steps`. Only the goals' terms depend on what is trained."""
    x, objective, weights = model.x, model.objective, []
    optimizer = torch.optim.SGD([x], lr=0.02)
    for step in steps:
        one = torch.ones((), dtype=torch.float64, requires_grad=True)
        terms = {"main": (x - 2).square().sum() + 50 * (one - 1), "Weight": 0 * one, "Share": one}
        terms |= {"Hold": x[0] ** 2, "AtMost": x[1] ** 2, "AtLeast": x[2]}
        for kind in GROUPS:
            terms[f"{kind}/a"] = (2 + 0.1 * math.sin(step / 9)) * one
            terms[f"{kind}/b"] = 3 * math.exp(-step / 2000) * one if step % 7 else None
        optimizer.zero_grad()
        objective(terms, at=[one, x]).backward()
        optimizer.step()
        objective.step()
        weights.append(objective.weights)
    return weights


def steer_elements(objective, controller, x, steps):
    """A vector goal and a controller, whose right weights are 1 and 3, and 2."""
    for _ in range(steps):
        loss = objective({"main": (x - 2).square().sum(), "sizes": x.square()})
        x.data -= 0.02 * torch.autograd.grad(loss, x)[0]
        objective.step()
        controller.update(3 / (1 + controller.weight))
    return [*objective.weights["sizes"].tolist(), controller.weight]


def make_elements():
    objective = sp.Objective({"main": 1.0, "sizes": sp.AtMost(torch.tensor([1.0, 0.25]))})
    controller = sp.Controller(sp.AtMost(1.0, initial_weight=1.0))
    return objective, controller, torch.zeros(2, dtype=torch.float64, requires_grad=True)


def load(version):
    return torch.load(io.BytesIO(lzma.decompress(FIXTURES[version].read_bytes())))


def _saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


if __name__ == "__main__":
    model = Model()
    fixture = {"weights": train(model, range(SAVED_AT))[-1]}
    fixture["model"] = {key: x.clone() for key, x in model.state_dict().items()}
    fixture["objective"] = model.objective.state_dict()
    whole = nn.Module()  # of a class that a pickle can find
    whole.x, whole.objective = model.x, model.objective
    fixture["pickle"] = torch.tensor(list(_saved([whole, model.objective.report()]))).byte()
    fixture["later"] = train(model, range(SAVED_AT, SAVED_AT + MORE_STEPS))
    if fixture["objective"]["format"] >= 3:  # the first with vector goals and controllers
        objective, controller, x = elements = make_elements()
        weights = steer_elements(*elements, SAVED_AT)
        fixture["elements"] = {
            "weights": weights,
            "states": [objective.state_dict(), controller.state_dict(), x.detach()],
            "pickle": torch.tensor(list(_saved(elements))).byte(),
        }
    FIXTURES[int(fixture["objective"]["format"])].write_bytes(lzma.compress(_saved(fixture)))
