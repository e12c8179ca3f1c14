"""Random training problems, and a loop that trains them all at once.

Each is drawn with a constant weight, and its target is wherever that weight takes the term. So the
weight that a sweep would find is known, and runs are judged as in the steering benchmark.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import numpy as np

from setpoint.objective.law import Constants, Law, Observation

from .landscapes import LANDSCAPES, NEGATED, Shape, evaluate

PARAMETERS = 6
TOLERANCE = 0.05
# Adam works in other axes than the landscape's, so one term's gradient slows the other's progress.
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(PARAMETERS, PARAMETERS)))[0].astype(
    "f"
)


@dataclass(frozen=True)
class Problems:
    """The last axis of every array runs over the problems."""

    steps: int
    tolerance: float
    kind: np.ndarray  # an index into LANDSCAPES, in rising order
    shape: np.ndarray  # the fields of a `Shape`
    lr: np.ndarray
    momentum: np.ndarray
    forgetting: np.ndarray  # 1 - Adam's beta2, or 0 for SGD
    decay: np.ndarray  # how much of the learning rate a cosine schedule takes away
    warm_up: np.ndarray
    gradient_noise: np.ndarray  # of the main loss and of the term
    value_noise: np.ndarray  # relative
    skew: np.ndarray  # the sigma of log-normal noise on the term and its gradient
    period: np.ndarray  # steps between measurements
    smoothing: np.ndarray  # below 1, the measurement lags behind the model
    fragility: np.ndarray  # see `shortfall`
    side: np.ndarray
    weight: np.ndarray  # the constant one
    main: np.ndarray  # where that weight ends
    target: np.ndarray

    def __getitem__(self, chosen: np.ndarray) -> Problems:
        arrays = [field.name for field in fields(self)[2:]]
        return replace(self, **{name: getattr(self, name)[..., chosen] for name in arrays})

    def __len__(self) -> int:
        return len(self.kind)


@np.errstate(all="ignore")  # some constant weights diverge
def draw(steps: int, count: int, seed: int, *, exact: bool = False) -> Problems:
    """Those of `count` random problems whose goal binds, and that their constant weight lands.

    `exact` ones have full batches and a constant learning rate, so nothing hides their ringing.
    """
    rng = np.random.default_rng(seed)

    def between(low, high, shape=count):
        return np.exp(rng.uniform(np.log(low), np.log(high), shape))

    def sometimes(chance, value, otherwise):
        return np.where(rng.random(count) < chance, value, otherwise)

    size = (PARAMETERS, count)
    a, b = (
        between(1 if exact else 3, 3 if exact else 300, count) ** -rng.random(size)
        for _ in range(2)
    )
    start = rng.normal(size=size) * between(0.1, 1.5)
    adam, momentum = rng.random(count) < (0.35 if exact else 0.75), sometimes(0.75, 0.9, 0.0)
    lr = (
        np.where(adam, between(3, 40), between(15, 300) * (1 + 2 * exact))
        / steps
        * (steps / 1000) ** 0.3
    )
    problems = Problems(
        steps=steps,
        tolerance=0.01 if exact else TOLERANCE,
        kind=np.sort(rng.integers(len(LANDSCAPES), size=count)),
        shape=np.stack([a, b, 1.2 * rng.normal(size=size), start]).astype(np.float32),
        lr=np.minimum(lr, np.where(adam, 0.1, 0.3 + momentum)),
        momentum=momentum,
        forgetting=adam * sometimes(0.8, 0.001, 0.01),
        decay=sometimes(0.45, rng.uniform(0.7, 1, count), 0.0),
        warm_up=sometimes(0.25, steps * between(0.03, 0.3), 1.0),
        gradient_noise=between(0.03, 0.7) * np.stack([np.ones(count), between(0.1, 3.0)]),
        value_noise=sometimes(0.85, between(0.01, 0.03 * steps**0.5), 0.0),
        skew=sometimes(0.25, rng.uniform(0.2, 1.4, count), 0.0),
        period=sometimes(0.08, between(2, steps / 50).astype(int), 1),
        smoothing=sometimes(0.06, between(20 / steps, 0.5), 1.0),
        fragility=sometimes(0.5 * (not exact), between(0.02, 0.3), 0.0),
        side=sometimes(0.7, 1.0, 0.0),
        weight=between(0.02, 3.0),
        main=np.zeros(count),
        target=np.zeros(count),
    )
    if exact:
        quiet = ("gradient_noise", "value_noise", "skew", "decay")
        problems = replace(problems, **{name: 0 * getattr(problems, name) for name in quiet})
    main, target, _ = train(problems, seed)
    problems = replace(problems, main=main, target=target)
    _, free, _ = train(replace(problems, weight=np.zeros(count)), seed)
    _, heavier, _ = train(replace(problems, weight=2 * problems.weight), seed)
    _, longer, _ = train(replace(problems, steps=steps * 3 // 2), seed)
    again = shortfall(problems, *train(problems, seed + 1))
    # A miss of 5% must be measurable in half of the run.
    noise = np.hypot(problems.value_noise, np.sqrt(np.expm1(problems.skew**2)))
    measurable = noise / np.sqrt(steps / problems.period / 2) < 0.045
    binds = (free - target > 0.3 * abs(target)) & (target - heavier > 0.08 * abs(target))
    has_converged = abs(longer - target) < 0.15 * abs(target)
    return problems[binds & has_converged & measurable & (again < 0.6)]


@np.errstate(all="ignore")
def shortfall(
    problems: Problems, main: np.ndarray, value: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """The larger of the miss and the excess main loss, in tolerances: a run lands up to 1.

    In a network, too much weight does lasting harm, such as dead units, that these landscapes lack.
    So a fragile problem is charged for how far the weight's RMS was above the constant one.
    """
    p = problems
    error = (value - p.target) / abs(p.target)
    counts = (p.side == 0) | (error >= -0.05)
    cost = main - p.main + counts * p.weight * (value - p.target)
    excess = cost / np.maximum(abs(p.main), abs(p.weight * p.target))
    excess = np.maximum(excess, p.fragility * np.log(weight / p.weight))
    return np.nan_to_num(
        np.maximum(counts * abs(error) / p.tolerance, excess / 0.05), nan=1e3, posinf=1e3
    )


@np.errstate(all="ignore")
def train(
    problems: Problems, seed: int, constants: Constants | None = None, copies: int = 1
) -> tuple[np.ndarray, ...]:
    """Train under the law, or else the constant weight.

    Returns the main loss and the term over the last tenth, and the weight's RMS over the run.
    Each run of `copies` neighbours draws the same noise, so that constants are compared fairly.
    """
    p, count, rng = problems, len(problems), np.random.default_rng(seed)
    sign = np.where(NEGATED[p.kind], -1.0, 1.0)
    law = constants and Law(sign * p.side, np.zeros(count), np.full(count, np.inf), constants)
    shape = Shape(*p.shape)
    x, velocity, square = shape.start.copy(), *np.zeros_like(p.shape[:2])
    momentum, forgetting, gradient_noise = (
        array.astype(np.float32) for array in (p.momentum, p.forgetting, p.gradient_noise)
    )
    ends, in_flight, measured, squares, target = [], None, 0.0, 0.0, sign * p.target
    for step in range(p.steps):
        noise = rng.standard_normal((2 * PARAMETERS + 2, count // copies), np.float32)
        noise = noise.repeat(copies, 1)
        main, main_gradient, term, term_gradient = evaluate(x, shape, p.kind)
        main, term = main.sum(0), term.sum(0)
        if step >= 0.9 * p.steps:
            ends.append((main, term))
        factor = np.exp(p.skew * noise[-1] - p.skew**2 / 2).astype(np.float32)
        # As in a network, part of the noise fades with the gradient.
        main_gradient += (
            gradient_noise[0] * (0.3 * shape.a + abs(main_gradient)) * noise[:PARAMETERS]
        )
        term_gradient += (
            gradient_noise[1] * (0.1 * shape.b + abs(term_gradient)) * noise[PARAMETERS:-2]
        )
        term_gradient *= factor
        weight = sign * law.weight if law else p.weight
        squares += weight * weight
        gradient = ROTATION @ (main_gradient + weight.astype(np.float32) * term_gradient)

        if law:
            measured += (term - measured) * (p.smoothing if step else 1.0)
            value = sign * measured * factor * (1 + p.value_noise * noise[-2])
            seen = Observation(np.where(step % p.period, np.nan, value), target, value, main)
            if (asked := law.wants_gradients).any():
                found = np.linalg.norm([term_gradient, main_gradient], axis=1)
                found = np.where(asked, [*found, x.sum(0, float)], np.nan)
                seen = Observation(*seen[:4], *found)
            if in_flight:
                law.update(in_flight)
            in_flight = seen

        velocity += (1 - momentum) * (gradient - velocity)
        square += np.maximum(forgetting, 1 / (step + 1)) * (gradient * gradient - square)
        schedule = 1 - p.decay * np.sin(np.pi / 2 * step / p.steps) ** 2
        lr = (p.lr * schedule * np.minimum((step + 1) / p.warm_up, 1)).astype(np.float32)
        update = np.where(forgetting > 0, velocity / (np.sqrt(square) + 1e-8), velocity)
        x -= ROTATION.T @ (lr * update)
    main, term = np.mean(ends, 0, float)
    if p.tolerance < TOLERANCE:  # judged at the worst step
        term += (np.abs(np.array(ends)[:, 1] - term).max(0)) * np.sign(term - p.target)
    return main, term, np.sqrt(squares / p.steps)
