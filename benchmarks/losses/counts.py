"""Operations launched and bytes moved by forward plus backward, counted on the meta device.

- Each aten operator or Triton kernel is one launch. Views and uninitialised allocations are none.
- An operator reads each input and writes each output once. An expanded tensor counts as the
  elements that it holds, and a look-up touches only the elements that it picks.
- `x[mask]` is two launches, `nonzero` and a gather, and makes the host wait for the device. Its
  backward is two more, zeros and a scatter. On a GPU each of these is several kernels, so the
  count favours the usual forms.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple
from unittest.mock import Mock, patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_FREE = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "_unsafe_view"}
_READ_NOTHING = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITE = {"fill_", "zero_", "copy_"}
_INDEX_BYTES = 8


class Counts(NamedTuple):
    operations: int
    bytes: int
    waits: int


def count(step, share):
    """What `step()` costs, if `share` of each boolean index is True."""
    kernels = import_module("setpoint.losses._ssim.by_triton") if find_spec("triton") else Mock()
    for _ in range(2):  # The first step makes the constants that later ones reuse.
        with _Counter(share) as counter, patch.object(kernels, "launch", counter.launch_kernel):
            step()
    return Counts(counter.operations, int(counter.bytes), counter.waits)


def _bytes(*values):
    tensors = {x for x in tree_leaves(values) if isinstance(x, torch.Tensor)}
    held = [[size for size, step in zip(x.shape, x.stride(), strict=True) if step] for x in tensors]
    return sum(torch.Size(s).numel() * x.itemsize for s, x in zip(held, tensors, strict=True))


def _is_mask(indices):
    return len(indices) == 1 and indices[0].dtype == torch.bool


class _Counter(TorchDispatchMode):
    def __init__(self, share):
        super().__init__()
        self.share = share
        self.operations = self.bytes = self.waits = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if name == "index" and _is_mask(args[1]):
            return self._pick(args[0], args[1][0])
        if "index_put" in name and _is_mask(args[1]):
            self._launch(2 * _bytes(args[2]) + self._index_bytes(args[1][0]))
            return args[0]
        result = operator(*args, **kwargs)
        if not operator.is_view and name not in _FREE:
            inputs = [value for key, value in kwargs.items() if key not in ("out", "grad_input")]
            self._launch(self._traffic(name, [*args, *inputs], result))
        return result

    def launch_kernel(self, kernel, planes, shape, plan, *arguments):
        self._launch(_bytes(arguments))

    def _traffic(self, name, inputs, result):
        if name in _READ_NOTHING:
            return _bytes(result)
        if name in _OVERWRITE:
            return _bytes(inputs[1:], result)
        if name in ("gather", "index_select"):
            return _bytes(inputs[1:], result) + min(_bytes(inputs[0]), _bytes(result))
        if name in ("scatter_", "scatter_add_"):
            touched = inputs[2].numel() * result.itemsize
            return _bytes(inputs[1:]) + 2 * min(touched, _bytes(result))
        if name.startswith("nll_loss"):
            scores, labels = inputs[:2] if name.endswith("forward") else inputs[1:3]
            return _bytes(labels, result) + labels.numel() * scores.itemsize
        return _bytes(inputs) + _bytes(result)

    def _pick(self, values, mask):
        picked = values.new_empty(round(self.share * mask.numel()), *values.shape[mask.ndim :])
        self._launch(_bytes(mask) + self._index_bytes(mask))
        self._launch(2 * _bytes(picked) + self._index_bytes(mask))
        self.waits += 1
        return picked

    def _index_bytes(self, mask):
        return self.share * mask.numel() * mask.ndim * _INDEX_BYTES

    def _launch(self, moved):
        self.operations += 1
        self.bytes += moved
