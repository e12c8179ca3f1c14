"""Train a sparse autoencoder to a target L0, beside a multiplicative tuner and a constant weight.

The number of active features has no gradient, so the L1 penalty is weighted and the L0 is
measured. The inputs are distilgpt2's residual stream after two blocks. The first run downloads
the model (350 MB).

The text is Python's language reference, which Python ships for `help()`.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
from torch import nn
from tqdm import tqdm, trange
from transformers import AutoModel, AutoTokenizer

import setpoint as sp

MODEL = "distilbert/distilgpt2"
STEPS = 2100
TARGET = 32.0  # active features for each token
FIRST_WEIGHT = 2.0
WIDTH, FEATURES, BATCH, TOKENS, CONTEXT = 768, 1024, 128, 32_768, 64


class L0Tuner:
    """SynthSAEBench's autotuner, called as an `Objective` is. It takes over after a warm-up.

    Its published gain is 3e-4, for runs that are about 100 times as long as this one.
    """

    def __init__(self, warm_up, gain=0.03):
        self.warm_up, self.gain = warm_up, gain
        self.steps, self.smoothed, self.trend, self.weights = 0, None, 0.0, {"L0": 0.0}

    def __call__(self, terms):
        self.l0 = terms["L0"].measured.item()
        return terms["error"] + self.weights["L0"] * terms["L0"].loss

    def step(self):
        self.steps += 1
        before = self.l0 if self.smoothed is None else self.smoothed
        self.smoothed = before + 0.01 * (self.l0 - before)
        self.trend += 0.05 * (self.smoothed - before - self.trend)
        error = self.smoothed / TARGET - 1
        if self.steps <= self.warm_up:
            self.weights["L0"] = FIRST_WEIGHT * self.steps / self.warm_up
        else:
            damping = 0.01 if error * self.trend < 0 else 1  # while the gap closes by itself
            self.weights["L0"] *= 1 + self.gain * damping * math.tanh(10 * error)


ARMS = {
    "setpoint": lambda steps: sp.Objective(
        {"error": 1.0, "L0": sp.AtMost(TARGET, over=steps * 3 // 4)}
    ),
    "L0 tuner": lambda steps: L0Tuner(steps // 3),
    "constant": lambda steps: L0Tuner(steps // 3, gain=0),
}


class SparseAutoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        directions = 0.1 * nn.functional.normalize(torch.randn(FEATURES, WIDTH))
        self.encoder, self.decoder = nn.Parameter(directions), nn.Parameter(directions.clone())
        self.thresholds = nn.Parameter(torch.zeros(FEATURES))

    def forward(self, inputs):
        """The reconstruction, and how much of each feature is in it."""
        codes = (inputs @ self.encoder.T - self.thresholds).relu()
        return codes @ self.decoder, codes * self.decoder.norm(dim=1)


@torch.no_grad()
def prepare(steps):
    """Activations with a mean of 0, and a mean square of 1."""
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    rows = AutoTokenizer.from_pretrained(MODEL)(
        list(dict.fromkeys(paragraphs)), verbose=False
    ).input_ids
    tokens = torch.tensor([token for row in rows for token in row][: min(TOKENS, steps * BATCH)])
    model = AutoModel.from_pretrained(MODEL)
    model.h, model.ln_f = model.h[:2], nn.Identity()
    batches = tqdm(tokens.view(-1, CONTEXT).split(16), desc="activations")
    # The first position's activation is an outlier, whatever the token.
    inputs = torch.cat([model(x).last_hidden_state[:, 1:].flatten(0, 1) for x in batches])
    inputs -= inputs.mean(0)
    return inputs / inputs.square().mean().sqrt()


def train(arm, objective, inputs, steps, seed):
    torch.manual_seed(seed)
    model, log = SparseAutoencoder(), []
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    decay = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 5 - 5 * step / steps))
    last_fired = torch.zeros(FEATURES)
    for step in trange(steps, desc=arm):
        batch = inputs[torch.randint(len(inputs), (BATCH,))]
        reconstruction, features = model(batch)
        error = (reconstruction - batch).square().sum() / BATCH
        l1, l0 = features.sum() / BATCH, features.count_nonzero() / BATCH
        optimizer.zero_grad()
        objective({"error": error, "L0": sp.Term(l1, measured=l0)}).backward()
        optimizer.step()
        decay.step()

        last_fired[features.detach().amax(0) > 0] = step
        dead = (step - last_fired > TOKENS / BATCH).float().mean()
        log.append((l0.item(), objective.weights["L0"], error.item() / WIDTH, dead.item()))
        objective.step()
    keys = "L0", "weight", "unexplained variance", "dead features"
    return dict(zip(keys, torch.tensor(log).T, strict=True))


def draw(logs):
    layout = [["L0", "weight"], ["unexplained variance", "dead features"]]
    figure, panels = plt.subplot_mosaic(layout, figsize=(10, 5), layout="constrained")
    for key, axes in panels.items():
        for arm, log in logs.items():
            axes.plot([x.mean() for x in log[key].tensor_split(min(len(log[key]), 100))], label=arm)
        axes.set(title=key, xlabel="% of the run")
    panels["L0"].axhline(TARGET, color="k", linestyle="--", label="target")
    panels["L0"].set_yscale("log")
    panels["L0"].legend(frameon=False)
    panels["dead features"].set_ylim(-0.001, max(panels["dead features"].get_ylim()[1], 0.02))
    panels["dead features"].yaxis.set_major_formatter("{x:.1%}")
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("outputs/sparse_autoencoder.png"))
    args = parser.parse_args(argv)

    inputs = prepare(args.steps)
    arms = {arm: make(args.steps) for arm, make in ARMS.items()}
    logs = {arm: train(arm, arms[arm], inputs, args.steps, args.seed) for arm in arms}
    for arm, log in logs.items():
        l0, _, error, dead = (curve[-args.steps // 10 :].mean() for curve in log.values())
        print(f"{arm}: L0 {l0:.1f} (target {TARGET:g}), {error:.1%} unexplained, {dead:.1%} dead")
    print(arms["setpoint"].report())

    args.output.parent.mkdir(parents=True, exist_ok=True)
    draw(logs).savefig(args.output, dpi=80)
    print(f"Saved {args.output}")
    return arms["setpoint"]


if __name__ == "__main__":
    main()
