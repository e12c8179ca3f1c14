"""Small models of many kinds. Each builder gives a module and a function that runs it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import setpoint as sp
from setpoint import _torch
from setpoint.objective.measure._goal_norms import Comparison


def mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 6))


def like(model, *shape):
    """A random input with the dtype and device of `model`, the same in every precision."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(
        next(model.parameters())
    )


def convolution():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Dropout(0.2), nn.ConvTranspose2d(8, 4, 3), nn.GroupNorm(2, 4), nn.RReLU(),
    )  # fmt: skip
    return model, lambda: model(like(model, 4, 3, 12, 12))


def attention():
    model = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    return model, lambda: model(like(model, 3, 5, 16))


def recurrent(kind=nn.LSTM):
    model = kind(4, 6, 2, bidirectional=True)
    return model, lambda: model(like(model, 5, 3, 4))[0]


def packed():
    model = nn.GRU(4, 6)

    def run():
        sequences = nn.utils.rnn.pack_padded_sequence(like(model, 5, 3, 4), [5, 4, 2])
        return nn.utils.rnn.pad_packed_sequence(model(sequences)[0])[0]

    return model, run


def sparse_embedding():
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 3))
    tokens = torch.tensor([1, 1, 4, 8])
    return model, lambda: model(tokens.to(model[1].weight.device)) + model[0].weight[2, :3]


def in_place_on_views():
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Linear(6, 6))

    def run():
        output = model(like(model, 2, 4, 6))  # with three axes, Linear returns a view
        output[0] = output[1].sin().detach() + model[0].bias
        output[1, :2].mul_(model[2].bias)
        first, _, third = output.chunk(3, -1)
        return first * third.flip(0)

    return model, run


def double_backward():
    model = mlp()

    def run():
        x = like(model, 5, 6).requires_grad_()
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]

    return model, run


def complex_numbers():
    model = nn.Linear(6, 6)
    model.wave = nn.Parameter(torch.randn(4, dtype=torch.complex128))
    return model, lambda: torch.fft.irfft(torch.fft.rfft(model(like(model, 5, 6))) * model.wave)


def broadcast_and_promotion():
    model = nn.Linear(6, 6)
    model.scale = nn.Parameter(torch.tensor(0.7))
    return (
        model,
        lambda: model(like(model, 5, 6)).double() * model.scale + model.bias[:, None, None],
    )


def own_losses():
    model = nn.Conv2d(1, 1, 3, padding=1)

    def run():
        image = like(model, 2, 1, 160, 160).sigmoid()
        pred = model(image).sigmoid()
        return torch.stack(
            [
                sp.losses.l1_loss(pred, image, mask=image > 0.3),
                sp.losses.ssim_loss(pred, image, data_range=1.0),
                sp.depth.smoothness_loss(pred, image),
                sp.losses.l2_penalty(model.parameters()),
            ]
        )

    return model, run


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    tokens = torch.randint(20, (2, 8))
    return model, lambda: model(tokens.to(model.device)).logits


MODELS = [
    convolution,
    attention,
    recurrent,
    packed,
    sparse_embedding,
    in_place_on_views,
    double_backward,
    complex_numbers,
    broadcast_and_promotion,
    own_losses,
    gpt2,
]


def goal_gradients(main, goals, at=()):
    """For each goal, its gradient norm, the main loss's and the checksum: (3, goals)."""
    with _torch.without_modes():
        comparison = Comparison(main, at)
        found = [[float(x) for x in comparison.measure(goal)[0]] for goal in goals]
    return torch.tensor(found, dtype=torch.float64).T


def two_losses(output):
    return F.mse_loss(output, torch.ones_like(output)), output.sin().mean()


def engine_norm(loss, tensors):
    """The gradient's norm by `torch.autograd.grad`, summed in float64."""
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    found = torch.autograd.grad(loss, tensors, retain_graph=True, allow_unused=True)
    return (
        sum(x.to_dense().abs().double().square().sum() for x in found if x is not None).item()
        ** 0.5
    )


class Counted(torch.autograd.Function):
    """Doubles its input. Like a kernel that reuses its buffer, it is right only the first time."""

    @staticmethod
    def forward(ctx, x, calls):
        ctx.calls, ctx.slope = calls, torch.full_like(x, 2)
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        ctx.calls.append("function")
        return ctx.slope.mul_(grad), None


def assert_unnoticed(build, device="cpu", autocast=None):
    """Two backward passes of `build(calls)` agree, one of them measured. Returns what was found."""
    outcomes, found = [], None
    for measured in False, True:
        torch.manual_seed(0)
        model, run = build(calls := [])
        model.to(device)
        with torch.autocast(device, autocast, enabled=autocast is not None):
            main, goal = two_losses(run().float())
            if measured:
                found = goal_gradients([(main, 1.0)], [goal])
        (main + 0.5 * goal).backward()
        gradients = [x.grad.to_dense() for x in model.parameters() if x.grad is not None]
        outcomes.append((calls, [gradients, model.state_dict(), torch.rand(4, device=device)]))
    (plain_calls, plain), (calls, after) = outcomes
    assert calls == plain_calls
    assert_close(after, plain, rtol=0, atol=0)
    return found


class Scorer(nn.Module):
    """Like a Hugging Face model, it returns a loss along with the output that it came from."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 6))

    def forward(self, x):
        output = self.net(x)
        return F.mse_loss(output, x), output


def step_and_read(objective):
    """Take a step, and return what the rules will be told about it."""
    objective.step()
    run = objective._steering
    return run.reading(run.newest, run.newest.channels(), run.applied, run.targets)


def train_scorer(model, batches, rule, update, present=True):
    """`update(loss)` takes an optimizer step. Returns each step's weight and reading."""
    objective = sp.Objective({"main": 1.0, "term": rule})
    weights, readings = [], []
    for x in batches:
        main, output = model(x)
        term = output.abs().mean() if present else None
        weights.append(objective.weights["term"])
        update(objective({"main": main, "term": term}, at=output if rule.needs_gradients else None))
        readings.append(step_and_read(objective))
    return weights, readings


def sgd(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def update(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return update


def replay(model, batches, weights, update, present=True):
    """The same training as a plain weighted sum."""
    for x, weight in zip(batches, weights, strict=True):
        main, output = model(x)
        update(main + weight * output.abs().mean() if present else main)


def first_norms(x, at):
    """The term's and the main loss's norms for an unwrapped `Scorer`, at `at(model, output)`."""
    model = Scorer().to(x.device)
    main, output = model(x)
    return [engine_norm(loss, at(model, output)) for loss in (output.abs().mean(), main)]


def at_parameters(model, output):
    return model.parameters()


def at_output(model, output):
    return output
