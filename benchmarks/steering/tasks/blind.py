"""Tasks that only judge a finished control law. Do not read them while working on the law.

They were written without running the law, and their names say nothing, so that results can be
read without learning what the tasks are.
"""

from __future__ import annotations

import math
from copy import deepcopy

import torch
import torch.nn.functional as F
from skimage import data as images
from torch import Tensor, nn
from torch.optim import lr_scheduler

from ..task import Goal, Proxy, Run, Task
from ._parts import digit_classifier, digits, mlp, same_for_all_seeds, sampled, shuffled

BASE, ANSWER_LENGTH = 6, 4
EXPOSURE_FLOORS = {f"term_{i}": Goal("at_least", v) for i, v in enumerate((0.22, 0.15, 0.08))}


def choose(logits: Tensor) -> Tensor:
    """One sample from the softmax of each row, by the Gumbel-max trick."""
    return (logits.detach() - (-torch.rand_like(logits).log()).log()).argmax(-1)


def pick(values: Tensor, index: Tensor) -> Tensor:
    return values.gather(-1, index.unsqueeze(-1)).squeeze(-1)


def ratio(log_p: Tensor) -> Tensor:
    """The importance ratio of an on-policy sample: 1, with the gradient of `log_p`."""
    return (log_p - log_p.detach()).exp()


class Sorter(nn.Module):
    """An autoregressive model that reads four digits and writes four."""

    def __init__(self) -> None:
        super().__init__()
        self.net = mlp((ANSWER_LENGTH + 1) * BASE + ANSWER_LENGTH, 64, BASE, act=nn.GELU)

    def next_digit(self, prompts: Tensor, previous: Tensor, position: int) -> Tensor:
        seen = F.one_hot(torch.cat([prompts, previous[:, None]], 1), BASE).flatten(1)
        place = torch.eye(ANSWER_LENGTH)[position].expand(len(prompts), -1)
        return self.net(torch.cat([seen, place], 1)).log_softmax(1)

    def forward(self, prompts: Tensor, answers: Tensor) -> Tensor:
        """The log-probability of each digit of the answers."""
        previous = F.pad(answers, (1, -1)).T
        steps = [self.next_digit(prompts, digit, i) for i, digit in enumerate(previous)]
        return pick(torch.stack(steps, 1), answers)

    @torch.no_grad()
    def generate(self, prompts: Tensor) -> Tensor:
        written = [torch.zeros(len(prompts), dtype=torch.long)]
        for position in range(ANSWER_LENGTH):
            written.append(choose(self.next_digit(prompts, written[-1], position)))
        return torch.stack(written[1:], 1)


@same_for_all_seeds
def careless_sorter() -> Sorter:
    """Trained on sorted answers in which three digits in ten are random."""
    model = Sorter()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(200):
        prompts, slips = torch.randint(BASE, (2, 128, ANSWER_LENGTH))
        answers = torch.where(torch.rand(slips.shape) < 0.3, slips, prompts.sort().values)
        optimizer.zero_grad()
        (-model(prompts, answers).mean()).backward()
        optimizer.step()
    return model


def verified_sorting() -> Run:
    """Group-relative policy gradients on a pass-or-fail reward, with the sampled k3 KL per token.

    The training loss is the usual surrogate, whose value is 0. The judge sees the failure rate.
    """
    reference = deepcopy(careless_sorter()).requires_grad_(False)
    policy = deepcopy(careless_sorter())

    def rollouts(groups, size):
        prompts = torch.randint(BASE, (groups, ANSWER_LENGTH)).repeat_interleave(size, 0)
        answers = policy.generate(prompts)
        passed = (answers == prompts.sort().values).all(1).float().view(groups, size)
        log_p = policy(prompts, answers)
        gap = reference(prompts, answers) - log_p
        return passed, log_p, (gap.exp() - gap - 1).mean()

    def batch_terms():
        passed, log_p, kl = rollouts(16, 8)
        advantage = (passed - passed.mean(1, keepdim=True)).view(-1, 1)
        return {"main": -(advantage * ratio(log_p)).sum(1).mean(), "term": kl}

    @torch.no_grad()
    def full_terms():
        passed, _, kl = rollouts(4096, 1)
        return {"main": 1 - passed.mean(), "term": kl}

    optimizer = torch.optim.AdamW(policy.parameters(), 1e-3, betas=(0.9, 0.95))
    warm_up = lr_scheduler.LinearLR(optimizer, 0.1, 1.0, 10)
    return Run(optimizer, batch_terms, full_terms, warm_up)


def hazard_navigation() -> Run:
    """A point robot heads for a goal behind a hazard, under a cap on its steps inside it.

    As in PPO-Lagrangian, the cap is on the episodes' mean cost and the loss is a cost surrogate.
    """
    policy = mlp(2, 32, 2, act=nn.Tanh)
    goal, hazard = torch.tensor([1.0, 0.0]), torch.tensor([0.0, -0.1])
    noise, horizon = 0.5, 16

    @torch.no_grad()
    def episodes(count):
        places, actions = [0.2 * torch.randn(count, 2) - goal], []
        for _ in range(horizon):
            actions.append(policy(places[-1]).tanh() + noise * torch.randn(count, 2))
            places.append(places[-1] + 0.2 * actions[-1])
        path = torch.stack(places)
        distance = (path[1:] - goal).norm(dim=2)
        inside = ((path[1:] - hazard).norm(dim=2) < 0.5).float()
        return path[:-1], torch.stack(actions), distance, inside

    def surrogate(costs, log_p):
        to_go = costs.flip(0).cumsum(0).flip(0)
        return ((to_go - to_go.mean(1, keepdim=True)) * ratio(log_p)).sum(0).mean()

    def batch_terms():
        places, actions, distance, inside = episodes(64)
        log_p = -0.5 * ((actions - policy(places).tanh()) / noise).square().sum(2)
        return {
            "main": surrogate(distance, log_p),
            "term": Proxy(surrogate(inside, log_p), inside.sum(0).mean()),
        }

    def full_terms():
        _, _, distance, inside = episodes(2048)
        return {"main": distance.sum(0).mean(), "term": inside.sum(0).mean()}

    optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
    return Run(optimizer, batch_terms, full_terms, lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 400))


def thinking_budget() -> Run:
    """Learn when to stop thinking and answer, within a budget of tokens and a floor on entropy.

    Each round of 64 tokens may solve the problem, and harder problems need more rounds. The
    policy sees noisy hints of the difficulty and of whether it has the answer yet.
    """
    rounds = 12
    policy = mlp(3, 32, 2, act=nn.Tanh)
    with torch.no_grad():
        policy[-1].bias.copy_(torch.tensor([0.7, -0.7]))
    clock = torch.linspace(-1, 1, rounds)[:, None]

    def terms(count):
        difficulty = torch.randn(count)
        solved = (torch.rand(rounds, count) < (-1 - difficulty).sigmoid()).cummax(0).values.float()
        hints = difficulty + 0.5 * torch.randn(count), 2 * solved - 1 + torch.randn(rounds, count)
        log_p = policy(torch.stack(torch.broadcast_tensors(clock, *hints), 2)).log_softmax(2)
        stops = choose(log_p)
        thinking = (stops.cumsum(0) - stops == 0).float()
        score = ratio((thinking * pick(log_p, stops)).sum(0))

        def expected(outcome):
            return outcome.mean() + ((outcome - outcome.mean()) * score).mean()

        entropy = -(log_p.exp() * log_p).sum(2)
        return {
            "main": -expected((thinking * solved).amax(0)),
            "term_0": expected(64 * thinking.sum(0)),
            "term_1": (thinking * entropy).sum() / thinking.sum(),
        }

    optimizer = torch.optim.RMSprop(policy.parameters(), 3e-3)
    return Run(optimizer, lambda: terms(256), lambda: terms(4096))


def sparse_autoencoder() -> Run:
    """Hold the count of active features on a classifier's activations, through an L1 penalty."""
    x = digit_classifier()[:2](digits()[0]).detach()
    x = (x - x.mean(0)) / x.var(0).mean().sqrt()
    encoder, decoder = nn.Linear(48, 128), nn.Linear(128, 48)
    with torch.no_grad():
        encoder.weight.copy_(decoder.weight.T)

    def terms(rows):
        features = encoder(x[rows]).relu()
        size = (features @ decoder.weight.norm(dim=0)).mean()
        return {
            "main": (decoder(features) - x[rows]).square().sum(1).mean(),
            "term": Proxy(size, (features > 0).float().sum(1).mean()),
        }

    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 4e-3)
    late_decay = lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (1800 - step) / 360))
    return sampled(optimizer, terms, len(x), 96, late_decay)


@same_for_all_seeds
def thermometers() -> tuple[Tensor, Tensor]:
    """Places and times on a cooling rod, and 40 noisy readings of its temperature in kelvins."""
    points = torch.rand(40, 2)
    place, time = points.T
    modes = ((1, 30.0), (2, 12.0))
    heat = sum(
        size * (n * math.pi * place).sin() * (-0.1 * (n * math.pi) ** 2 * time).exp()
        for n, size in modes
    )
    return points, heat + 2 * torch.randn(40)


def heat_assimilation() -> Run:
    """Obey the heat equation as well as possible, under a cap on the misfit to the readings."""
    points, readings = thermometers()
    field = mlp(2, 24, 24, 1, act=nn.Tanh)
    grid = torch.cartesian_prod(*2 * [torch.linspace(0.02, 0.98, 25)])
    h = 0.02
    stencil = h * torch.tensor([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])[:, None]

    def temperature(at):
        return 20 * field(4 * at - 2).squeeze(-1)

    def terms(at):
        here, right, left, later, earlier = temperature(at + stencil)
        residual = (later - earlier) / (2 * h) - 0.1 * (right - 2 * here + left) / h**2
        return {"main": residual.square().mean(), "term": F.mse_loss(temperature(points), readings)}

    optimizer = torch.optim.Adam(field.parameters(), 1e-2)
    decay = lr_scheduler.ExponentialLR(optimizer, 0.998)
    return Run(optimizer, lambda: terms(torch.rand(64, 2)), lambda: terms(grid), decay)


def expert_balance() -> Run:
    """A top-1 mixture of experts, with the load-balancing loss of Switch capped just above 1."""
    x, y = digits()
    count = 8
    router, experts = nn.Linear(64, count), nn.Linear(64, count * 10)

    def terms(rows):
        inputs = x[rows] + 0.2 * torch.randn(len(rows), 64)
        gates = router(inputs).softmax(1)
        routed = F.one_hot(gates.argmax(1), count).float()
        logits = ((routed * gates)[..., None] * experts(inputs).view(-1, count, 10)).sum(1)
        balance = count * routed.mean(0) @ gates.mean(0)
        return {"main": F.cross_entropy(logits, y[rows]), "term": balance}

    def warm_cosine(step):
        return min((step + 1) / 60, 0.55 + 0.45 * math.cos(math.pi * step / 1200))

    parameters = [*router.parameters(), *experts.parameters()]
    optimizer = torch.optim.AdamW(parameters, 1e-2, betas=(0.9, 0.95), weight_decay=0.1)
    return sampled(optimizer, terms, len(x), 256, lr_scheduler.LambdaLR(optimizer, warm_cosine))


@same_for_all_seeds
def clicks() -> tuple[Tensor, Tensor, Tensor]:
    """Users' tastes, the item that each clicked, and which of four sellers offers each item."""
    tastes, items = torch.randn(4096, 8), 0.5 * torch.randn(60, 8)
    seller = torch.arange(60) % 4
    appeal = torch.tensor([-1.3, -2.0, -3.0, 0.0])[seller]
    return tastes, choose(tastes @ items.T + appeal), F.one_hot(seller).float()


def seller_exposure() -> Run:
    """A recommender owes each of three small sellers a share of its recommendations."""
    tastes, clicked, sellers = clicks()
    ranker = mlp(8, 24, 60)

    def terms(rows):
        scores = ranker(tastes[rows])
        shares = scores.softmax(1).mean(0) @ sellers
        floors = dict(zip(EXPOSURE_FLOORS, shares[:3], strict=True))
        return {"main": F.cross_entropy(scores, clicked[rows]), **floors}

    return shuffled(torch.optim.Adagrad(ranker.parameters(), 0.1), terms, len(tastes), 64)


def certified_training() -> Run:
    """Cap the worst-case loss that interval bound propagation proves (Gowal et al., 2018)."""
    x, y = digits()
    first, last = nn.Linear(64, 48), nn.Linear(48, 10)

    def terms(rows):
        hidden, labels = first(x[rows] - 0.3), y[rows]
        reach = 0.08 * first.weight.abs().sum(1)
        low, high = (hidden - reach).relu(), (hidden + reach).relu()
        wrong = 1 - 2 * F.one_hot(labels, 10)
        worst = last((high + low) / 2) + wrong * ((high - low) / 2 @ last.weight.abs().T)
        return {
            "main": F.cross_entropy(last(hidden.relu()), labels),
            "term": F.cross_entropy(worst, labels),
        }

    parameters = [*first.parameters(), *last.parameters()]
    optimizer = torch.optim.SGD(parameters, 0.05, momentum=0.9, nesterov=True, weight_decay=5e-4)
    drops = lr_scheduler.MultiStepLR(optimizer, [750, 1125], 0.1)
    return shuffled(optimizer, terms, len(x), 64, drops)


@same_for_all_seeds
def covers() -> Tensor:
    """Patches of 6 x 6 pixels from scikit-image's photograph of coins, in [-0.5, 0.5]."""
    image = torch.tensor(images.coins(), dtype=torch.float32) / 255 - 0.5
    return image.unfold(0, 6, 6).unfold(1, 6, 6).reshape(-1, 36)


def watermark() -> Run:
    """Hide eight bits in a patch so that they survive noise, above a floor on PSNR in decibels."""
    x = covers()
    writer, reader = mlp(36 + 8, 48, 36, act=nn.SiLU), mlp(36, 48, 8, act=nn.SiLU)

    def terms(rows):
        bits = torch.randint(2, (len(rows), 8)).float()
        mark = 0.1 * writer(torch.cat([x[rows], 2 * bits - 1], 1))
        received = x[rows] + mark + 0.02 * torch.randn_like(mark)
        distortion = mark.square().mean()
        return {
            "main": F.binary_cross_entropy_with_logits(reader(8 * received), bits),
            "term": Proxy(-distortion, -10 * distortion.log10()),
        }

    optimizer = torch.optim.NAdam([*writer.parameters(), *reader.parameters()], 3e-3)
    return sampled(optimizer, terms, len(x), 32, lr_scheduler.CosineAnnealingLR(optimizer, 1000))


_PROBLEMS = [
    (150, {"term": Goal("hold", 0.05)}, verified_sorting),
    (400, {"term": Goal("at_most", 1.0)}, hazard_navigation),
    (250, {"term_0": Goal("at_most", 256.0), "term_1": Goal("at_least", 0.35)}, thinking_budget),
    (1800, {"term": Goal("hold", 12.0)}, sparse_autoencoder),
    (2000, {"term": Goal("at_most", 2.9)}, heat_assimilation),
    (1200, {"term": Goal("at_most", 1.1)}, expert_balance),
    (1280, EXPOSURE_FLOORS, seller_exposure),
    (1500, {"term": Goal("at_most", 1.2)}, certified_training),
    (1000, {"term": Goal("at_least", 32.0, scale=10.0)}, watermark),
]
BLIND = [Task(f"blind_{i}", *problem) for i, problem in enumerate(_PROBLEMS, 1)]
