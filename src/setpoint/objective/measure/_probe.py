"""Extra backward passes that measure a gradient, and leave the real one as it would have been."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from setpoint.objective.measure._graph import inspect_graph
from setpoint.objective.measure._sketch import sketch

# In float16 a scaled norm below 1 loses elements to underflow, and one element of 65504 overflows.
SMALLEST_NORM, IDEAL_NORM = 1.0, 64.0
RESCALINGS = 6


class Probe:
    """Measures gradients at `tensors`. Building it refuses a graph that this would damage."""

    def __init__(
        self, tensors: list[Tensor], losses: list[Tensor], dtype: torch.dtype, step: int
    ) -> None:
        self._tensors, self._dtype, self._step = tensors, dtype, step
        self._in_float16 = torch.float16 in inspect_graph(losses, tensors)
        self._at_parameters = all(isinstance(x, nn.Parameter) for x in tensors)

    def measure(self, loss: Tensor) -> Tensor | None:
        """The norm of `loss`'s gradient, then its sketch at parameters; None if it has none."""
        with _shielded(self._tensors), torch.autocast(loss.device.type, enabled=False):
            return self._rescaled_pass(loss) if self._in_float16 else self._pass(loss, 1.0)

    def _rescaled_pass(self, loss: Tensor) -> Tensor | None:
        """Search for a scale that float16 can carry. Like `GradScaler`, it waits for the device."""
        size = abs(loss.item())
        if not math.isfinite(size):
            return self._pass(loss, math.nan)
        # The gradient of a mean over n elements has a norm of about the mean / sqrt(n).
        elements = 1 if self._at_parameters else sum(x.numel() for x in self._tensors)
        scale = IDEAL_NORM * math.sqrt(elements or 1) / (size or 1.0)
        too_small, too_large, best = 0.0, math.inf, None
        for _ in range(RESCALINGS):
            scale = 2.0 ** round(min(math.log2(scale), 120))  # a power of two rounds nothing
            if (summary := self._pass(loss, scale)) is None:
                return None
            norm = summary[0].item()
            if not math.isfinite(norm):
                too_large, factor = scale, 2.0**-8
            else:
                best = summary / scale
                if norm >= SMALLEST_NORM:
                    break
                too_small, factor = scale, IDEAL_NORM / norm if norm else 2.0**16
            if too_large <= 2 * too_small:
                break
            scale *= factor
            if not too_small < scale < too_large:
                scale = math.sqrt(too_small * too_large)
        return summary if best is None else best

    def _pass(self, loss: Tensor, scale: float) -> Tensor | None:
        gradients = torch.autograd.grad(
            loss, self._tensors, torch.full_like(loss, scale), retain_graph=True, allow_unused=True
        )
        if all(gradient is None for gradient in gradients):
            return None
        parts = [
            _plain(torch.zeros_like(tensor) if gradient is None else gradient).to(loss.device)
            for tensor, gradient in zip(self._tensors, gradients, strict=True)
            if gradient is not None or self._at_parameters  # a sketch needs each part in its place
        ]
        norms = torch.stack([torch.linalg.vector_norm(part, dtype=self._dtype) for part in parts])
        norm = torch.linalg.vector_norm(norms, dim=0, keepdim=True)
        return torch.cat([norm, sketch(parts, self._step)]) if self._at_parameters else norm


def _plain(gradient: Tensor) -> Tensor:
    """`gradient` as dense, real numbers."""
    dense = gradient.to_dense()
    return torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense


@contextmanager
def _shielded(tensors: list[Tensor]) -> Iterator[None]:
    """Hide a pass from the tensors' hooks and `retain_grad()`, which `autograd.grad` would run."""
    hooks = [(x._backward_hooks, dict(x._backward_hooks)) for x in tensors if x._backward_hooks]
    retained = [(x, x.grad) for x in tensors if x.retains_grad]
    for registered, _ in hooks:
        registered.clear()
    for tensor, _ in retained:
        tensor.grad = None
    try:
        yield
    finally:
        for registered, saved in hooks:
            registered.update(saved)
        for tensor, gradient in retained:
            tensor.grad = gradient
