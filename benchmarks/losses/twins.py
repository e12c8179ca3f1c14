"""Time every hand-derived gradient against the plain formula of the same loss.

    python -m benchmarks.losses.twins [name ...]

A twin is found by its node in a loss's graph. It is worth keeping if it gains 1.5 times or more
at full size, as a geometric mean over the inputs that reach it.
"""

import contextlib
import inspect
import statistics
import sys
import time
from functools import partial
from unittest import mock

import torch

from setpoint import depth, losses
from setpoint.losses._core import fusing

WORTH_KEEPING = 1.5
SIZES = [(8, 240, 320), (12, 512, 512)]
CLASSES = 19
REQUIRED = {"data_range": 1.0, "intrinsics": (260.0, 260.0, 160.0, 120.0)}


def public_losses():
    for area in (losses, depth):
        for name in area.__all__:
            if name.endswith(("_loss", "_entropy", "_variation", "_penalty")):
                function = getattr(area, name)
                name = f"{area.__name__.removeprefix('setpoint.')}.{name}"
                yield name, function, False
                if "logits" in inspect.signature(function).parameters:
                    yield f"{name}, binary", function, True


def calls(function, size, binary):
    """Each way of calling `function` at one size, with the tensors to differentiate."""
    parameters = inspect.signature(function).parameters
    if "model_or_parameters" in parameters:
        # The weights and biases of 100 linear layers.
        width = size[1] // 4
        weights = [
            torch.randn(shape, requires_grad=True) for shape in [(width, width), width] * 100
        ]
        yield partial(function, weights), weights
        return
    batch, *sides = size
    if "logits" in parameters:
        pred = torch.randn(batch if binary else batch // 4, 1 if binary else CLASSES, *sides)
        others = [torch.randint(2 if binary else CLASSES, (len(pred), *sides))]
    else:
        pred = 0.5 + torch.rand(
            (batch // 2, 3, *sides) if "dim" in parameters else (batch, 1, *sides)
        )
        names = [
            name for name, p in parameters.items() if p.default is p.empty and name not in REQUIRED
        ][1:]
        others = [0.5 + torch.rand_like(pred[:, :1] if n == "confidence" else pred) for n in names]
    options = {name: value for name, value in REQUIRED.items() if name in parameters}
    pred.requires_grad_()
    for mask in (None, torch.rand_like(pred[:, :1]) > 0.2):
        yield partial(function, pred, *others, mask=mask, **options), [pred]


def has_twin(value):
    nodes, seen = [value.grad_fn], set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [child for child, _ in node.next_functions]
    return any("Fused" in type(node).__name__ for node in seen)


def gain(call, leaves, repeats=4):
    """The plain formula's best time over the twin's, forward and backward."""
    plain = mock.patch.object(fusing, "is_plain_eager", lambda: False)
    times = {plain: [], contextlib.nullcontext(): []}
    for _ in range(repeats):
        for path, taken in times.items():
            with path:
                # A first run, so that neither path pays for the memory that the other gave back.
                torch.autograd.grad(call(), leaves)
                start = time.process_time()
                torch.autograd.grad(call(), leaves)
                taken.append(time.process_time() - start)
    slow, fast = map(min, times.values())
    return slow / fast


def main(names):
    torch.manual_seed(0)
    print("| Loss | Gain on each input | Geometric mean | Twin |\n| --- | --- | --- | --- |")
    for name, function, binary in public_losses():
        if names and not any(part in name for part in names):
            continue
        cases = (case for size in SIZES for case in calls(function, size, binary))
        gains = [gain(call, leaves) for call, leaves in cases if has_twin(call())]
        if gains:
            mean = statistics.geometric_mean(gains)
            verdict = "keep" if mean >= WORTH_KEEPING else "**delete**"
            each = ", ".join(f"{x:.2f}×" for x in gains)
            print(f"| `{name}` | {each} | {mean:.2f}× | {verdict} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
