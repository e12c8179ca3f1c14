"""Two tasks that fine-tune part of a pretrained model's last block.

All that comes before it is frozen, so its activations are computed once and kept on disk.
"""

from functools import cache, wraps
from pathlib import Path
from pydoc_data.topics import topics

import skimage.data
import torch
import torch.nn.functional as F
from torch import nn

from .task import Task, draw, held_out

WINDOWS, LENGTH, VOCABULARY = 96, 64, 512
PHOTOGRAPHS = ("astronaut", "brick", "camera", "chelsea", "coffee", "grass", "gravel", "rocket")
PATCH, PATCHES = 42, 70


def on_disk(compute):
    @cache
    @wraps(compute)
    def load():
        path = Path(torch.hub.get_dir(), "setpoint", f"{compute.__name__}.pt")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with torch.no_grad():
                torch.save(compute(), path)
        return torch.load(path)

    return load


def kept_inputs(module):
    """A list that will receive the input of each call of `module`."""
    inputs = []
    module.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    return inputs


@on_disk
def distilgpt2_activations():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    text = " ".join(" ".join(topics[x] for x in sorted(topics)).split())[:40_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    tokens = tokens[: WINDOWS * (LENGTH + 1)].view(WINDOWS, -1)
    model = AutoModelForCausalLM.from_pretrained(name).transformer
    hidden, stream = kept_inputs(model.h[-1].mlp.c_proj), kept_inputs(model.ln_f)
    model(tokens[:, :-1])
    common = tokens.flatten().bincount().argsort(descending=True, stable=True)[:VOCABULARY]
    label = torch.full((len(model.wte.weight),), -1).index_copy(0, common, torch.arange(VOCABULARY))
    head = model.ln_f.weight.data, model.ln_f.bias.data, model.wte.weight[common]
    return hidden[0], stream[0], label[tokens[:, 1:]], head


def language_model(seed):
    """DistilGPT2 on 32 passages of Python's help, and the KL divergence from its first self.

    A rank-16 adapter on the last block's output is trained. It predicts among the text's 512
    commonest tokens. The divergence starts at 0, with no gradient.
    """
    hidden, stream, label, (gain, bias, embeddings) = distilgpt2_activations()
    torch.manual_seed(seed)
    adapter = nn.Sequential(nn.Linear(3072, 16, bias=False), nn.Linear(16, 768, bias=False))
    nn.init.zeros_(adapter[1].weight)

    def tokens_of(windows):
        return [x[windows][label[windows] >= 0] for x in (hidden, stream, label)]

    def predict(stream):
        return (F.layer_norm(stream, (768,), gain, bias) @ embeddings.T).log_softmax(1)

    def judge(data, gen=None):
        h, s, y = draw(gen, 64, *data)
        return F.nll_loss(predict(s + adapter(h)), y)

    train, validation, test = map(tokens_of, torch.randperm(WINDOWS).split(32))
    reference = predict(train[1])

    def terms(gen):
        h, s, y, first = draw(gen, 64, *train, reference)
        own = predict(s + adapter(h))
        return [F.nll_loss(own, y), F.kl_div(own, first, reduction="batchmean", log_target=True)]

    held = (lambda gen: judge(validation, gen)), (lambda: judge(test))
    return Task(adapter, terms, *held, {"kl": 0}, 6e-3, 500)


@on_disk
def dinov2_activations():
    from transformers import AutoModel

    patches = []
    for name in PHOTOGRAPHS:
        image = torch.tensor(getattr(skimage.data, name)()) / 255
        grey = image.mean(2) if image.ndim == 3 else image
        tiles = grey.unfold(0, PATCH, PATCH).unfold(1, PATCH, PATCH).flatten(0, 1)
        patches.append(tiles[torch.linspace(0, len(tiles) - 1, PATCHES).long()])
    model = AutoModel.from_pretrained("facebook/dinov2-small")
    block = model.encoder.layer[-1]
    stream = kept_inputs(block.norm2)
    model(((torch.cat(patches) - 0.45) / 0.225).unsqueeze(1).expand(-1, 3, -1, -1))
    mlp = nn.Sequential(block.norm2, block.mlp.fc1, nn.GELU(), block.mlp.fc2)
    return stream[0][:, 0].clone(), mlp.state_dict(), block.layer_scale2.lambda1.data


def vision_backbone(seed):
    """DINOv2 tells which of 8 photographs a patch is from, with 12 labels each, a fifth wrong.

    The last block's MLP (1.2 million parameters) and a new head are trained. The second term keeps
    the features near the pretrained ones.
    """
    stream, pretrained, scale = dinov2_activations()
    torch.manual_seed(seed)
    mlp = nn.Sequential(
        nn.LayerNorm(384, 1e-6), nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384)
    )
    mlp.load_state_dict(pretrained)
    head = nn.Linear(384, len(PHOTOGRAPHS))

    def features(x):
        return F.layer_norm(x + scale * mlp(x), (384,))

    order = (
        torch.rand(len(PHOTOGRAPHS), PATCHES).argsort()
        + torch.arange(0, len(stream), PATCHES)[:, None]
    )
    train, *splits = [
        (stream[i.flatten()], i.flatten() // PATCHES) for i in order.split([12, 24, 34], 1)
    ]
    wrong = torch.rand(len(train[1])) < 0.2
    labels = torch.where(wrong, (train[1] + torch.randint_like(train[1], 1, 8)) % 8, train[1])
    first = features(train[0]).detach()

    def terms(gen):
        x, y, before = draw(gen, 16, train[0], labels, first)
        own = features(x)
        return [F.cross_entropy(head(own), y), F.mse_loss(own, before)]

    held = held_out(lambda x: head(features(x)), F.cross_entropy, *splits, batch=16)
    return Task(nn.ModuleList([mlp, head]), terms, *held, {"features": 0.5}, 3e-4, 400)
