"""Compares gradients with that of a validation loss, whose forward pass must leave no trace."""

import random
import reprlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from setpoint.objective.measure._backward import WeightedSum, norm
from setpoint.objective.measure._count_sketch import as_rows, summary
from setpoint.objective.measure._gradients import BLOCK, Loss
from setpoint.objective.measure._nodes import Edge, edge_of

Validation = Callable[[], Tensor]
REMEDY = (
    "Pass validation=lambda: loss(model(x), y), which runs the model being trained on a held-out "
    "batch (x, y), without torch.no_grad(), .detach() or .item(). Under Lightning, add "
    "ObjectiveCallback() and return such a loss from validation_step."
)


def summaries(
    sums: Sequence[WeightedSum], at: Sequence[Tensor], validation: Validation, step: int
) -> list[Tensor | None]:
    """The `summary` of each of `sums`, along the validation gradient."""
    losses = [Loss(sums[0])]
    losses += [Loss(parts, beside=losses[0]) for parts in sums[1:]]
    ends = {edge_of(x): x for x in at} or {e: x for loss in losses for e, x in loss.trained.items()}
    for loss in losses:
        _require_whole(loss, ends, bool(at))
    with _without_trace(step):
        value = validation()
    if not (isinstance(value, Tensor) and value.numel() == 1 and value.requires_grad):
        raise ValueError(
            f"validation must return one loss with its graph, got {reprlib.repr(value)}. {REMEDY}"
        )
    _require_whole(held_out := Loss([(value, 1.0)]), ends, bool(at))
    if (rows := as_rows(held_out, ends)) is None:
        raise ValueError(f"validation's loss does not depend on what is trained. {REMEDY}")
    direction = rows.div_(norm(rows)).flatten()  # NaN if it has none, and nothing is recorded
    return [summary(loss, ends, step, direction) for loss in losses]


def _require_whole(loss: Loss, ends: dict[Edge, Tensor], is_chosen: bool) -> None:
    if loss.incomplete & ends.keys() if is_chosen else loss.opaque:
        raise RuntimeError(
            f"Tune compares gradients at the parameters, and the way there passes through {BLOCK}. "
            "Turn that off, or pass the layers that come after it as `at`. If it is an autograd."
            "Function whose backward changes nothing, set `setpoint_repeatable = True` on it."
        )


@contextmanager
def _without_trace(step: int) -> Iterator[None]:
    """Give the pass random streams of its own, and copies of the buffers of all that it calls."""
    seen: set[nn.Module] = set()

    def protect(called: nn.Module, inputs: object) -> None:
        for module in set() if called in seen else set(called.modules()) - seen:
            seen.add(module)
            for name, buffer in list(module.named_buffers(recurse=False)):
                undo.callback(_put_back, module, name, buffer)
                setattr(module, name, buffer.clone())
            if isinstance(module, nn.parallel.DistributedDataParallel):
                for name in "require_backward_grad_sync", "require_forward_param_sync":
                    undo.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, False)

    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
    with ExitStack() as undo:
        for generator in generators:
            undo.callback(generator.set_state, generator.get_state())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        # Each step gets another held-out batch, and a resumed run gets the same ones.
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
        seed = hash((step, rank)) % 2**32
        random.seed(seed)
        np.random.seed(seed)
        for generator in generators:
            generator.manual_seed(seed)
        undo.enter_context(register_module_forward_pre_hook(protect))
        yield


def _put_back(module: nn.Module, name: str, buffer: Tensor) -> None:
    if getattr(module, name).shape == buffer.shape:  # else it is a cache that has grown
        setattr(module, name, buffer)
