"""No call in a training step makes the host wait for the device.

The meta device stands in for a GPU. It holds no values, so reading one back raises by itself, and a
dispatch mode sees every copy that crosses between it and the host.
"""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import setpoint as sp
from setpoint import _torch, depth, losses
from setpoint.objective.measure import _accumulator
from tests.losses.cases import CASES, SHAPE, each
from tests.rules.cases import GROUP_RULES

DEVICE = torch.device("meta")
aten = torch.ops.aten


class WaitError(BaseException):
    """Not an `Exception`, which a goal's measurement would survive."""


class NoValuesFromPython(TorchFunctionMode):
    """These upload without passing the dispatcher."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **(kwargs or {})), function.__name__
        if name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            data = args[name == "new_tensor"]
            uploads = result.device == DEVICE and getattr(data, "device", None) != DEVICE
        elif name in ("__getitem__", "__setitem__") and args[0].device == DEVICE:
            index = args[1] if isinstance(args[1], tuple) else args[1:2]
            assigns_number = args[2:] and not isinstance(args[2], torch.Tensor)
            # A number that is assigned to several elements is filled in, and one is copied.
            uploads = any(isinstance(x, list) for x in index) or (
                assigns_number and args[0][args[1]].dim() == 0
            )
        else:
            uploads = False
        if uploads:
            raise WaitError(f"{name} uploads a Python value")
        return result


class NoWaiting(_torch.DispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is aten._to_copy.default:
            source, target = args[0].device, kwargs.get("device") or args[0].device
            self.check_copy(source, target, kwargs.get("non_blocking"))
            if source != target and source == DEVICE:
                return torch.ones(args[0].shape, dtype=args[0].dtype)
        elif operator is aten.copy_.default:
            self.check_copy(args[1].device, args[0].device, any(args[2:]))
        else:
            tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            # A kernel takes a scalar from the host as an argument, but an index has to be uploaded.
            if len({x.device for x in tensors if x.dim() or not x.is_cpu}) > 1:
                raise WaitError(f"{operator} takes an array from the host")
        return operator(*args, **kwargs)

    @staticmethod
    def check_copy(source, target, non_blocking):
        if source != target and not non_blocking:
            raise WaitError(f"a blocking copy from {source} to {target}")


class MayWait(NoWaiting):
    @staticmethod
    def check_copy(source, target, non_blocking):
        pass


@pytest.fixture(autouse=True)
def _meta_as_an_accelerator(monkeypatch):
    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=lambda: None))
    generator, autocast = torch.Generator, torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda device, **options: autocast("cpu", **options))
    monkeypatch.setattr(torch.Tensor, "is_meta", False, raising=False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch, "Generator", lambda device=None: generator())
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: stream)
    monkeypatch.setattr(_accumulator, "_copies_in_background", lambda device: True)
    monkeypatch.setattr(_torch, "without_modes", nullcontext)  # so that measuring is watched too


def on_device(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def train(rules, call, steps=3):
    """`call(objective)` gives a loss. Only the first step may wait."""
    objective = sp.Objective(rules)
    with MayWait():
        call(objective)
        objective.step()
    with NoWaiting(), NoValuesFromPython():
        for _ in range(steps):
            objective._steering.requests.ask(objective._steering.layout.goal_slots.tolist())
            call(objective).backward()
            objective.step()
    assert objective.report().steps == 1 + steps


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.cpu(),
        lambda x: x[[0, 1]],
        lambda x: x.__setitem__(0, 1.0),
        lambda x: x + torch.ones(3).to(x),
        lambda x: x + x.new_tensor([1, 2, 3]),
    ],
)
def test_each_kind_of_wait_is_caught(wait):
    with pytest.raises((WaitError, RuntimeError)), NoWaiting(), NoValuesFromPython():
        wait(on_device(3))


RULES = {
    "fixed": lambda: {"a": 1.0, "b": sp.Weight(lambda step: step, start=1)},
    "Hold": lambda: {"a": 1.0, "b": sp.Hold(sp.RelativeTarget(0.5, of="a"))},
    "bounds": lambda: {"a": sp.AtLeast(3.0, start=2), "b": sp.AtMost(0.5, over=5)},
    "Share": lambda: {"a": 1.0, "b": sp.Share(0.5)},
} | {name: lambda rule=rule: {("a", "b"): rule()} for name, rule in GROUP_RULES.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("rules", RULES)
def test_each_rule(rules, dtype):
    model = nn.Linear(3, 3, device=DEVICE, dtype=dtype)

    def call(objective):
        output = model(on_device(4, 3, dtype=dtype))
        terms = {"a": output.square().mean(), "b": output.unbind()[0].sum()}
        return objective(terms, at=model) + sum(objective.weighted_terms(terms, at=output).values())

    train(RULES[rules](), call)


@pytest.mark.parametrize("option", ["count", "measured"])
@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("source", ["device", "cpu", "numpy", "python", "none"])
def test_counts_and_measurements_from_anywhere(option, shape, source):
    x, given = on_device(3).requires_grad_(), np.ones(shape)
    given = {
        "device": on_device(*shape),
        "cpu": torch.from_numpy(given),
        "numpy": given,
        "python": given.tolist(),
        "none": None,
    }[source]

    def call(objective):
        term = sp.Term(x.exp() if shape else x.exp().sum(), **{option: given})
        return objective({"main": x.sum(), "goal": term, "absent": None})

    target = torch.arange(3.0) if shape else 0.5
    train({"main": 1.0, "goal": sp.AtMost(target), "absent": sp.Hold(1.0)}, call)


def steer(loss, pred):
    """A loss by itself, and inside a sum."""

    def call(objective):
        return objective({"alone": loss(pred), "sum": 0.5 * loss(pred) + 2 * loss(pred)})

    train({"alone": 1.0, "sum": sp.AtMost(0.5)}, call, steps=1)


@pytest.mark.parametrize("masked", [False, True])
@each()
def test_each_loss(case, masked):
    pred, *rest = (x.to(DEVICE) for x in case.tensors(torch.float32))
    mask = on_device(*SHAPE, dtype=torch.bool) if masked else None
    steer(lambda pred: case(pred, *rest, mask=mask), pred.requires_grad_())


@pytest.mark.parametrize("penalty", [x for x in losses.__all__ if x.endswith("_penalty")])
def test_each_penalty(penalty):
    steer(getattr(losses, penalty), on_device(3, 3).requires_grad_())


def test_no_loss_is_left_out():
    public = {getattr(area, x) for area in (losses, depth) for x in area.__all__ if "_loss" in x}
    assert public <= {case.function for case in CASES}


@pytest.mark.parametrize("weights", [(1.0, 2.0, 3.0), torch.ones(3)], ids=["python", "cpu"])
@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.focal_loss, losses.dice_loss])
def test_class_weights_from_the_host(loss, weights):
    labels = on_device(4, dtype=torch.int64)
    steer(lambda x: loss(x, labels, class_weight=weights), on_device(4, 3).requires_grad_())


@pytest.mark.parametrize("with_number", [False, True])
def test_pooling_factors(with_number):
    mask, error = on_device(4, dtype=torch.bool), partial(losses.l1_loss, target=on_device(4))
    parts = [mask, 3 if with_number else mask]
    steer(lambda x: losses.pooling_factors(parts)[0] * error(x), on_device(4).requires_grad_())
