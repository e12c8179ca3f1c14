"""Under every rule, and whatever is in the model, a run is that of the plain weighted sum."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import setpoint as sp
from tests.rules.cases import GROUP_RULES

pytestmark = pytest.mark.filterwarnings("ignore:.*short of `at`:setpoint.SetpointWarning")


class Thrifty(torch.autograd.Function):
    """A square whose backward reuses the saved tensor's memory, as fused kernels do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].data.mul_(2 * gradient)


@contextmanager
def offloading():
    """Like TRL's, it gives each saved tensor back only once."""
    with torch.autograd.graph.saved_tensors_hooks(lambda x: [x.detach().clone()], list.pop):
        yield


selective = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
BLOCKS = {
    "plain": lambda block, x: block(x),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "selective": partial(checkpoint, use_reentrant=False, context_fn=selective),
    "offloaded": offloading()(lambda block, x: block(x)),
    "reused memory": lambda block, x: Thrifty.apply(block(x)),
}
RULES = {
    "gradients()": lambda: {"a": 1.0, "b": 0.5},
    "Weight": lambda: {"a": 1.0, "b": sp.Weight(lambda step: step / 4)},
    "Hold": lambda: {"a": 1.0, "b": sp.Hold(0.1)},
    "AtMost": lambda: {"a": 1.0, "b": sp.AtMost(0.01, initial_weight=0.5)},
    "AtLeast": lambda: {"a": 1.0, "b": sp.AtLeast(9.0, start=2)},
    "vector": lambda: {"a": 1.0, "b": sp.AtMost([0.01, 0.02, 0.03, 0.04], initial_weight=0.5)},
    "Share": lambda: {"a": 1.0, "b": sp.Share(0.5, initial_weight=0.5)},
} | {name: lambda rule=rule: {("a", "b"): rule()} for name, rule in GROUP_RULES.items()}


def run(rule, block, term_on, weights=None):
    """Trains with an objective, or replays its `weights`. Returns those, and all that changed."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2)) for _ in range(2)]
    model = nn.ModuleList([nn.Linear(4, 4), *blocks, nn.Linear(4, 4)])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    objective, applied = sp.Objective(RULES[rule]()), []
    for step in range(3):
        inner = BLOCKS[block](model[1], model[0](torch.randn(8, 4)))
        output = model[3](BLOCKS[block](model[2], inner))
        sizes = (inner if term_on == "inner" else output).abs().mean(0)
        terms = {
            "a": (output - 1).square().mean(),
            "b": sizes if rule == "vector" else sizes.mean(),
        }
        applied.append(objective.weights if weights is None else weights[step])
        try:
            if weights is None:
                objective.gradients(terms) if rule == "gradients()" else objective(terms, at=model)
        except RuntimeError as error:
            assert term_on == "inner" and block != "plain" and "`at`" in str(error)
        optimizer.zero_grad()
        sum((applied[-1][name] * loss).sum() for name, loss in terms.items()).backward()
        optimizer.step()
        objective.step()
    gradients = [p.grad for p in model.parameters()]
    return applied, [gradients, model.state_dict(), torch.get_rng_state()]


@pytest.mark.parametrize("term_on", ["output", "inner"])
@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("rule", RULES)
def test_gradients_buffers_and_random_state_are_the_same_bit_for_bit(rule, block, term_on):
    weights, measured = run(rule, block, term_on)
    torch.testing.assert_close(measured, run(rule, block, term_on, weights)[1], rtol=0, atol=0)
