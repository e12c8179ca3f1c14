"""Keep TRL's `GRPOTrainer` within a KL budget, beside Ziegler's adaptive KL and a constant beta.

A tiny language model is rewarded for words that have no "e". One call of `steer` has the
trainer's `beta` follow the KL.

The model first learns Python's language reference, which Python ships for `help()`.
"""

import argparse
import re
import tempfile
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import matplotlib.pyplot as plt
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from tqdm import tqdm, trange
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    PrinterCallback,
    TrainerCallback,
)
from trl import GRPOConfig, GRPOTrainer

import setpoint as sp
from setpoint.integrations.trl import steer

STEPS = 600
TARGET = 0.15  # nats a token
FIRST_BETA = 0.04  # DeepSeekMath's (Shao et al., 2024)
WORDS, PROMPT, COMPLETION = 256, 2, 8


class Setpoint:
    """Starts from the trainer's own `beta`."""

    def attach(self, trainer):
        self.steerer = steer(trainer, beta=sp.AtMost(TARGET))


class AdaptiveKL(TrainerCallback):
    """The controller of Ziegler et al. (2019), at the paper's gain. It needs `logging_steps=1`."""

    def __init__(self, gain=0.1):
        self.gain, self.weight = gain, FIRST_BETA

    def attach(self, trainer):
        self.trainer = trainer
        trainer.add_callback(self)

    def update(self, kl):
        self.weight *= 1 + self.gain * min(max(kl / TARGET - 1, -0.2), 0.2)
        return self.weight

    def on_log(self, args, state, control, logs, **kwargs):
        if "kl" in logs:
            self.trainer.beta = self.update(logs["kl"])


ARMS = {
    "setpoint": lambda steps: Setpoint(),
    "adaptive KL": lambda steps: AdaptiveKL(),
    "constant": lambda steps: AdaptiveKL(gain=0),
}


class Curves(TrainerCallback):
    """Keeps what the picture shows, and moves the progress bar."""

    def __init__(self, trainer, progress):
        self.trainer, self.progress, self.rows = trainer, progress, []

    def on_log(self, args, state, control, logs, **kwargs):
        if "kl" in logs:
            row = {"KL": logs["kl"], "beta": self.trainer.beta, "reward": logs["reward"]}
            self.rows.append(row)
            self.progress.update()


def without_e(completions, **kwargs):
    """The reward: how many of a completion's places hold a word with no "e"."""
    return [sum("e" not in word for word in text.split()) / COMPLETION for text in completions]


def prepare(steps):
    """A small GPT-2 that knows the commonest words, its tokenizer, and prompts."""
    text = re.findall("[a-z]{2,}", " ".join(topics.values()).lower())
    common = [word for word, _ in Counter(text).most_common(WORDS - 1)]
    vocabulary = {word: index for index, word in enumerate(["<eos>", *common])}
    words = Tokenizer(models.WordLevel(vocabulary, "<eos>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<eos>", eos_token="<eos>"
    )
    length = PROMPT + COMPLETION
    pieces = torch.tensor([vocabulary[w] for w in text if w in vocabulary]).unfold(0, length, 1)

    sizes = {"n_positions": length, "n_embd": 64, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=WORDS, bos_token_id=0, eos_token_id=0, **sizes))
    optimizer = torch.optim.Adam(model.eval().parameters(), lr=3e-3)  # `eval` ends the dropout
    for _ in trange(steps, desc="pretraining"):
        batch = pieces[torch.randint(len(pieces), (64,))]
        optimizer.zero_grad()
        logits = model(batch[:, :-1]).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()
        optimizer.step()
    prompts = tokenizer.batch_decode(pieces[::10, :PROMPT])
    return model, tokenizer, Dataset.from_dict({"prompt": prompts})


def train(arm, controller, prepared, steps, seed):
    model, tokenizer, prompts = prepared
    with tempfile.TemporaryDirectory() as folder, tqdm(total=steps, desc=arm) as progress:
        model.save_pretrained(folder)  # TRL loads the policy and its reference from here
        config = GRPOConfig(
            folder,
            beta=FIRST_BETA,
            max_steps=steps,
            per_device_train_batch_size=64,
            max_completion_length=COMPLETION,
            learning_rate=5e-4,
            lr_scheduler_type="constant",
            disable_dropout=True,
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            disable_tqdm=True,
            save_strategy="no",
            seed=seed,
        )
        trainer = GRPOTrainer(folder, without_e, config, prompts, processing_class=tokenizer)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(curves := Curves(trainer, progress))
        controller.attach(trainer)
        trainer.train()
    return {key: torch.tensor([row[key] for row in curves.rows]) for key in curves.rows[0]}


def draw(logs):
    figure, panels = plt.subplot_mosaic([["KL", "beta", "reward"]], figsize=(10, 3.2))
    for key, axes in panels.items():
        for arm, log in logs.items():
            axes.plot([x.mean() for x in log[key].tensor_split(min(len(log[key]), 100))], label=arm)
        axes.set(title=key, xlabel="% of the run")
    panels["KL"].axhline(TARGET, color="k", linestyle="--")
    panels["reward"].legend(frameon=False)
    panels["beta"].set_yscale("log")
    figure.tight_layout()
    return figure


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("outputs/grpo_kl.png"))
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)
    prepared = prepare(args.steps)
    arms = {arm: make(args.steps) for arm, make in ARMS.items()}
    logs = {arm: train(arm, arms[arm], prepared, args.steps, args.seed) for arm in arms}
    for arm, log in logs.items():
        kl, reward = (log[key][-args.steps // 10 :].mean() for key in ("KL", "reward"))
        print(f"{arm}: KL {kl:.3f} (budget {TARGET}), reward {reward:.3f}")
    print(arms["setpoint"].steerer.report())

    args.output.parent.mkdir(parents=True, exist_ok=True)
    draw(logs).savefig(args.output, dpi=80)
    print(f"Saved {args.output}")
    return arms["setpoint"].steerer


if __name__ == "__main__":
    main()
