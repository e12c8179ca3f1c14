"""The ten tasks that `Tune` was designed on. Each holds its parameters in one flat tensor."""

from functools import cache

import torch
import torch.nn.functional as F
from skimage.data import camera
from sklearn.datasets import load_digits
from torch import nn

from .task import Task, draw, held_out


class Layers(nn.Module):
    """Dense layers, given as (inputs, outputs). Calling it returns each one's bias and weight."""

    def __init__(self, *shapes):
        super().__init__()
        self.shapes = shapes
        self.sizes = [n for i, o in shapes for n in (i * o, o)]
        parts = [(2 * torch.rand(n) - 1) / i**0.5 for i, o in shapes for n in (i * o, o)]
        self.theta = nn.Parameter(torch.cat(parts))

    def forward(self):
        parts = self.theta.split(self.sizes)
        return [(parts[2 * j + 1], parts[2 * j].view(s)) for j, s in enumerate(self.shapes)]


def dense(x, layer):
    return torch.addmm(layer[0], x, layer[1])


def mlp(x, layers, act=torch.relu):
    for layer in layers[:-1]:
        x = act(dense(x, layer))
    return dense(x, layers[-1])


@cache
def _digits():
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x, dtype=torch.float32) / 16, torch.tensor(y)


def digits(per_class):
    """Returns (labelled, pool, validation, test), each an (x, y) pair."""
    x, y = _digits()
    order = torch.randperm(len(x))
    x, y = x[order], y[order]
    few = torch.cat([(y[:900] == c).nonzero()[:per_class, 0] for c in range(10)])
    return (x[few], y[few]), (x[:900], y[:900]), (x[900:1200], y[900:1200]), (x[1200:], y[1200:])


def reconstruction(seed):
    """50 labelled digits, and reconstruction of unlabelled ones from the same code."""
    torch.manual_seed(seed)
    few, pool, val, test = digits(5)
    net = Layers((64, 48), (48, 12), (12, 10), (12, 64))

    def terms(gen):
        p = net()
        (x, y), (u,) = draw(gen, 24, *few), draw(gen, 40, pool[0])
        z = mlp(torch.cat([x, u]), p[:2]).tanh()
        return [F.cross_entropy(dense(z[:24], p[2]), y), F.mse_loss(dense(z[24:], p[3]), u)]

    def predict(x):
        p = net()
        return dense(mlp(x, p[:2]).tanh(), p[2])

    held = held_out(predict, F.cross_entropy, val, test)
    return Task(net, terms, *held, {"reconstruction": 0.5}, 1e-2)


def l2_penalty(seed):
    """Noisy nonlinear regression from 200 points, and the sum of squared parameters."""
    torch.manual_seed(seed)
    x = torch.randn(1500, 12)
    y = torch.tanh(x @ torch.randn(12, 3) / 2.5).sum(1, keepdim=True) + 0.4 * torch.randn(1500, 1)
    net = Layers((12, 64), (64, 1))
    train = x[:200], y[:200]

    def predict(x):
        return mlp(x, net())

    def terms(gen):
        a, b = draw(gen, 32, *train)
        return [F.mse_loss(predict(a), b), net.theta.dot(net.theta)]

    held = held_out(predict, F.mse_loss, (x[200:500], y[200:500]), (x[500:], y[500:]))
    return Task(net, terms, *held, {"l2": -1.5}, 1e-2, 800)


def denoising(seed):
    """Pixels fitted to a noisy image, and total variation.

    Validation is a second noisy exposure of a third of the pixels. Test is the
    clean image on the others.
    """
    torch.manual_seed(seed)
    clean = F.avg_pool2d(torch.tensor(camera()[None, 60:300, 130:370]) / 255, 5).flatten()
    noisy, again = clean + 0.12 * torch.randn(2, 48 * 48)
    order = torch.randperm(48 * 48)
    v, t = order[:768], order[768:]
    theta = nn.Parameter(0.5 + 0.05 * torch.randn(48 * 48))

    def predict(i):
        return theta.index_select(0, i)

    def terms(gen):
        i = torch.randint(48 * 48, (512,), generator=gen)
        image = theta.view(48, 48)
        tv = image.diff(dim=0).abs().mean() + image.diff(dim=1).abs().mean()
        return [F.mse_loss(predict(i), noisy[i]), tv]

    held = held_out(predict, F.mse_loss, (v, again[v]), (t, clean[t]), 256)
    return Task(nn.ParameterList([theta]), terms, *held, {"variation": -1}, 2e-2)


def multitask(seed):
    """60 labels, and four heads on a narrow trunk: two related, one unrelated, one noise."""
    torch.manual_seed(seed)
    x = torch.randn(1900, 20)
    basis = torch.linalg.qr(torch.randn(20, 20))[0]
    h, other = torch.tanh(x @ basis[:, :4]), torch.tanh(x @ basis[:, 4:10])
    y = h.sum(1, keepdim=True) + 0.3 * torch.randn(1900, 1)
    related = torch.tanh(x @ (basis[:, :4] + 0.35 * basis[:, 10:14]))
    scale = torch.tensor([10.0] * 2 + [0.1] * 2 + [1.0] * 8)
    side = torch.cat([related + 0.4 * torch.randn(1900, 4), other, torch.randn(1900, 2)], 1) * scale
    net = Layers((20, 6), (6, 1), (6, 12))
    train, pool = (x[:60], y[:60]), (x[:600], side[:600])

    def terms(gen):
        p = net()
        (a, b), (u, s) = draw(gen, 16, *train), draw(gen, 32, *pool)
        error = (dense(dense(u, p[0]).tanh(), p[2]) * scale - s).square().mean(0)
        return [F.mse_loss(mlp(a, p[:2], torch.tanh), b)] + [
            e.mean() for e in error.split([2, 2, 6, 2])
        ]

    def predict(x):
        return mlp(x, net()[:2], torch.tanh)

    held = held_out(predict, F.mse_loss, (x[600:900], y[600:900]), (x[900:], y[900:]))
    centre = {"large": -1, "small": 3, "unrelated": -0.5, "noise": -0.5}
    return Task(net, terms, *held, centre, 2e-2)


def pinn(seed):
    """20 noisy readings of a damped oscillator, and the residual of a slightly wrong equation."""
    torch.manual_seed(seed)
    t = 2 * torch.rand(720, 1) - 1
    u = torch.exp(-0.5 * (t + 1)) * torch.cos(8 * t)
    noisy = u + 0.15 * torch.randn(720, 1)
    net = Layers((1, 32), (32, 1))
    net.theta.data[:32] *= 16
    net.theta.data[32:64] *= 3
    train = t[:20], noisy[:20]

    def predict(t):
        return mlp(t, net(), torch.sin)

    def terms(gen):
        p = net()
        a, b = draw(gen, 10, *train)
        phase, k = dense(2 * torch.rand(32, 1, generator=gen) - 1, p[0]), p[0][1]
        residual = (phase.sin() * (52 - k * k) + 0.6 * k * phase.cos()) @ p[1][1] + 52 * p[1][0]
        return [F.mse_loss(mlp(a, p, torch.sin), b), residual.square().mean()]

    held = held_out(predict, F.mse_loss, (t[20:220], noisy[20:220]), (t[220:], u[220:]))
    return Task(net, terms, *held, {"residual": -3.5}, 1e-2)


def noisy_labels(seed):
    """30 clean digit labels, and two sources with 30% random and 40% shifted labels."""
    torch.manual_seed(seed)
    few, (x, y), val, test = digits(3)
    random = x[:450], torch.where(torch.rand(450) < 0.3, torch.randint(10, (450,)), y[:450])
    shifted = x[450:], torch.where(torch.rand(450) < 0.4, (y[450:] + 1) % 10, y[450:])
    net = Layers((64, 48), (48, 10))

    def predict(x):
        return mlp(x, net())

    def terms(gen):
        batches = [draw(gen, 24, *source) for source in (few, random, shifted)]
        a, b = map(torch.cat, zip(*batches, strict=True))
        return list(F.cross_entropy(predict(a), b, reduction="none").view(3, 24).mean(1))

    held = held_out(predict, F.cross_entropy, val, test)
    return Task(net, terms, *held, {"random": -1, "shifted": -1.5}, 5e-3)


def consistency(seed):
    """50 labelled digits, and consistency under noise and entropy on unlabelled ones."""
    torch.manual_seed(seed)
    few, pool, val, test = digits(5)
    net = Layers((64, 48), (48, 10))

    def predict(x):
        return mlp(x, net())

    def terms(gen):
        (x, y), (u,) = draw(gen, 32, *few), draw(gen, 32, pool[0])
        jittered = u + 0.25 * torch.randn(u.shape, generator=gen)
        a, b, c = predict(torch.cat([x, u, jittered])).log_softmax(1).split(32)
        p = b.exp()
        return [F.nll_loss(a, y), F.mse_loss(c.exp(), p), -(p * b).sum() / 32]

    held = held_out(predict, F.cross_entropy, val, test)
    return Task(net, terms, *held, {"consistency": 1.5, "entropy": -1.5}, 5e-3)


def distillation(seed):
    """50 labelled digits, and the logits of a linear teacher that sees five of eight rows."""
    torch.manual_seed(seed)
    few, (x, y), val, test = digits(5)
    seen = F.pad(x[:, :40], (0, 1), value=1.0)
    logits = (
        8 * seen @ torch.linalg.solve(seen.T @ seen + torch.eye(41), seen.T @ (F.one_hot(y) - 0.1))
    )
    net = Layers((64, 48), (48, 10))

    def predict(x):
        return mlp(x, net())

    def terms(gen):
        (a, b), (u, z) = draw(gen, 32, *few), draw(gen, 32, x, logits)
        own, taught = predict(torch.cat([a, u])).split(32)
        return [F.cross_entropy(own, b), F.mse_loss(taught, z)]

    held = held_out(predict, F.cross_entropy, val, test)
    return Task(net, terms, *held, {"teacher": -1.5}, 5e-3, 800)


def forces(seed):
    """Energies of 80 four-atom Morse chains, and their noisy forces. Energies are judged."""
    torch.manual_seed(seed)
    x = (0.6 * torch.randn(1300, 3)).clamp(-1.2, 1.2).requires_grad_()
    energy = (1 - torch.exp(-0.7 * x)).square().sum(1, keepdim=True)
    energy = energy + 0.4 * torch.sin(2 * x[:, :2] - 2 * x[:, 1:]).sum(1, keepdim=True)
    force = -torch.autograd.grad(energy.sum(), x)[0] + 0.5 * torch.randn(1300, 3)
    x, energy = x.detach(), energy.detach()
    noisy = energy + 0.15 * torch.randn(1300, 1)
    net = Layers((3, 48), (48, 1))
    net.theta.data[:192] *= 3
    train = x[:80], noisy[:80], 30 * force[:80]

    def predict(x):
        return mlp(x, net(), torch.sin)

    def terms(gen):
        p = net()
        a, e, f = draw(gen, 24, *train)
        phase = dense(a, p[0])
        slope = (phase.cos() * p[1][1].T) @ p[0][1].T
        return [F.mse_loss(dense(phase.sin(), p[1]), e), F.mse_loss(-30 * slope, f)]

    held = held_out(predict, F.mse_loss, (x[80:300], noisy[80:300]), (x[300:], energy[300:]))
    return Task(net, terms, *held, {"forces": -3.5}, 2e-2, 800)


def fused_lasso(seed):
    """Linear regression with 150 blocky coefficients from 100 points, and three penalties."""
    torch.manual_seed(seed)
    beta = torch.zeros(150)
    beta[20:28], beta[70:75], beta[110:120] = 0.4, -0.5, 0.25
    x = torch.randn(1400, 150)
    y = x @ beta + 0.7 * torch.randn(1400)
    train = x[:100], y[:100]
    theta = nn.Parameter(0.05 * torch.randn(150))

    def predict(x):
        return x @ theta

    def terms(gen):
        a, b = draw(gen, 32, *train)
        return [
            F.mse_loss(a @ theta, b),
            theta.abs().mean(),
            theta.diff().abs().sum(),
            theta.dot(theta),
        ]

    held = held_out(predict, F.mse_loss, (x[100:400], y[100:400]), (x[400:], y[400:]))
    return Task(nn.ParameterList([theta]), terms, *held, {"l1": 1, "fusion": -1, "l2": -1.5}, 1e-2)


TASKS = (
    reconstruction,
    l2_penalty,
    denoising,
    multitask,
    pinn,
    noisy_labels,
    consistency,
    distillation,
    forces,
    fused_lasso,
)
