"""One small float64 problem, and the plain loop that every stack must agree with."""

from statistics import fmean

import torch
from torch import nn

import setpoint as sp

LR = 0.05
STEPS = 12


def make_objective(**options):
    """With an `initial_weight` the law needs no gradients, which differ from stack to stack."""
    size = sp.AtMost(sp.LinearTrajectoryTarget(0.01, 0.001, 20), initial_weight=0.1)
    pull = sp.Hold(0.5, initial_weight=0.1)
    return sp.Objective({"fit": 1.0, "size": size, "pull": pull}, **options)


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()


def make_batches(steps=STEPS):
    """(steps, 16, 5): four inputs and a label in each row."""
    rows = torch.randn(steps, 16, 5, generator=torch.Generator().manual_seed(1)).double()
    rows[..., 4] = 1 + rows[..., 0] - rows[..., 1] + 0.1 * rows[..., 4]
    return rows


def terms_of(pred, labels):
    return {
        "fit": (pred - labels).square().mean(),
        "size": pred.square().mean(),
        "pull": (pred + 1).square().mean(),
    }


def measure(model, rows):
    return terms_of(model(rows[:, :4]), rows[:, 4:])


def counted(terms, count):
    return {name: sp.Term(loss, count=count) for name, loss in terms.items()}


class Holder(nn.Module):
    """A model that holds its objective and returns the loss."""

    def __init__(self):
        super().__init__()
        self.net = make_model()
        self.objective = make_objective()

    def forward(self, rows):
        return self.objective(counted(measure(self.net, rows), len(rows)))


def train(model, objective, batches, loss_of=None):
    """The plain loop. Returns its `outcome`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=LR)
    for rows in batches:
        optimizer.zero_grad()
        (objective(measure(model, rows)) if loss_of is None else loss_of(rows)).backward()
        optimizer.step()
        objective.step()
    return outcome(model, objective)


def reference(batches=None):
    result = train(make_model(), make_objective(), make_batches() if batches is None else batches)
    assert 0 < result["weights"]["size"] != 0.1  # or agreeing with it would show nothing
    return result


def last_log(interval):
    """The plain loop's last metrics, with its values and losses as means over `interval` steps."""
    steps = [reference(make_batches()[: STEPS - back])["metrics"] for back in range(interval)]
    averaged = [key for key in steps[0] if key.endswith(("/value", "/loss"))]
    means = {key: fmean(step[key] for step in steps) for key in averaged}
    errors = {f"{x}/error": means[f"{x}/value"] - steps[0][f"{x}/target"] for x in ("size", "pull")}
    return steps[0] | means | errors


def land(wrap=lambda model: model, share=lambda rows: [rows], compile_step=lambda step: step):
    """Train to a bound that is given no option, and check the result. Returns every weight.

    `share` gives this process's micro-batches. With unit inputs and labels of twice the first, the
    bound is met at a slope of 1 and a weight of 1.
    """
    torch.manual_seed(0)
    model = nn.Linear(4, 1, bias=False)
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.02)
    objective = sp.Objective({"fit": 1.0, "size": sp.AtMost(1.0)})

    @compile_step
    def loss_of(x):
        pred = wrapped(x)
        fit = (pred - 2 * x[:, :1]).square().mean()
        return objective({"fit": fit, "size": pred.square().mean()})

    weights, sizes = [], []
    for rows in torch.randn(700, 128, 4):
        optimizer.zero_grad()
        for part in (parts := share(rows)):
            (loss_of(part) / len(parts)).backward()
        optimizer.step()
        objective.step()
        weights.append(objective.weights["size"])
        sizes.append(model.weight.square().sum().item())
    assert abs(fmean(sizes[-200:]) - 1) < 0.05
    assert abs(fmean(weights[-200:]) - 1) < 0.1
    return weights


def outcome(model, objective):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return {
        "parameters": [p.detach().clone() for p in whole],
        "weights": objective.weights,
        "metrics": objective.metrics(),
        "steps": objective.report().steps,
    }


def assert_same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
