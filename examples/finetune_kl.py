"""Fine-tune distilgpt2 with the Hugging Face Trainer, within a KL budget to the original model.

The budget is in nats per token, and `AtMost` finds the weight that spends it and no more. Only the
last two blocks are trained, so that it runs on a CPU. The first run downloads the model (350 MB).

The text is Python's language reference, which Python ships for `help()`.
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

import setpoint as sp
from setpoint.integrations.transformers import ObjectiveTrainer

MODEL = "distilbert/distilgpt2"
KL_BUDGET = 0.15
LENGTH = 32
PROMPT = "When a function is called,"


def load_text(tokenizer):
    """Shuffled pieces of `LENGTH` tokens: those to train on, and 32 that are held out."""
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    prose = [p for p in dict.fromkeys(paragraphs) if len(p) > 150 and p.endswith(".")]
    rows = [ids for ids in tokenizer(prose).input_ids if len(ids) >= LENGTH]
    pieces = torch.cat([torch.tensor(ids).unfold(0, LENGTH, LENGTH) for ids in rows])
    pieces = pieces[torch.randperm(len(pieces))]
    return pieces[32:], pieces[:32]


def load_models():
    # With dropout, a model would differ from its own copy.
    model = AutoModelForCausalLM.from_pretrained(MODEL, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    original = copy.deepcopy(model.requires_grad_(False))
    model.transformer.h[-2:].requires_grad_(True)
    return model, original


def fine_tune(model, original, objective, pieces, steps):
    def compute_terms(outputs, inputs):
        before = original(inputs["input_ids"]).logits.log_softmax(-1).flatten(0, 1)
        now = outputs.logits.log_softmax(-1).flatten(0, 1)
        kl = F.kl_div(now, before, reduction="batchmean", log_target=True)
        return {"text": outputs.loss, "kl": kl}

    arguments = TrainingArguments(
        "outputs/finetune_kl",
        max_steps=steps,
        per_device_train_batch_size=2,
        learning_rate=2e-4,
        lr_scheduler_type="constant",
        logging_steps=50,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    original.to(arguments.device)
    dataset = [{"input_ids": piece, "labels": piece} for piece in pieces]
    ObjectiveTrainer(
        model, arguments, train_dataset=dataset, objective=objective, compute_terms=compute_terms
    ).train()


@torch.no_grad()
def describe(model, tokenizer, held_out):
    """The loss on the held-out text, and how the model goes on from the prompt."""
    model.eval()
    held_out = held_out.to(model.device)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    ids = model.generate(
        **prompt, max_new_tokens=14, no_repeat_ngram_size=2, pad_token_id=tokenizer.eos_token_id
    )
    text = " ".join(tokenizer.decode(ids[0]).split())
    return f'held-out loss {model(held_out, labels=held_out).loss:.2f}   "{text}"'


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--output", type=Path, default=Path("outputs/finetune_kl.png"))
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    pieces, held_out = load_text(tokenizer)
    model, original = load_models()

    objective = sp.Objective({"text": 1.0, "kl": sp.AtMost(KL_BUDGET)})
    fine_tune(model, original, objective, pieces, args.steps)
    summary = f"before: {describe(original, tokenizer, held_out)}\n"
    summary += f"after:  {describe(model, tokenizer, held_out)}"
    print(objective.report(), summary, sep="\n")

    figure = objective.plot()
    figure.suptitle(summary, x=0.01, ha="left", family="monospace", size=9, parse_math=False)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.output, dpi=80)
    print(f"Saved {args.output}")
    return objective


if __name__ == "__main__":
    main()
