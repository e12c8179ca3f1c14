"""Which inputs are masks, which way round they are, and which elements they cover."""

from dataclasses import dataclass

import torch
from torch import Tensor

from setpoint.checks._outcome import Inputs, Outcome
from setpoint.checks._roles import is_binary, is_named_as_target, noise, words
from setpoint.checks._subject import Subject
from setpoint.checks._trace import Call, Trace, ancestors

_MASK_WORDS = {"mask", "masks", "msk", "m", "valid", "validity", "keep"}
_NEGATING_WORDS = {"pad", "padding", "ignore", "ignored", "invalid", "missing", "exclude"}
# With any other word, as in `edge_mask`, it may mark a region that is only treated differently.
_PLAIN_WORDS = _MASK_WORDS | _NEGATING_WORDS | {"loss", "is", "attention", "pixel", "depth"}
_COMPLEMENTS = {"invert", "logical_not", "bitwise_not"}


@dataclass(frozen=True)
class Mask:
    """An input that switches elements off.

    Attributes:
        keeps: The value that marks a valid element.
        certain: Whether it is surely meant as a mask, rather than just acting like one.
        surprising: Whether it keeps the opposite of what its name suggests.
    """

    name: str
    keeps: bool
    certain: bool
    surprising: bool

    def valid(self, inputs: Inputs) -> Tensor:
        return inputs[self.name].bool() == self.keeps

    def over(self, inputs: Inputs, name: str) -> Tensor | None:
        """Where the input `name` is valid, or `None` if the mask does not cover it."""
        return _spread(self.valid(inputs), inputs[name].shape)

    def replaced(self, inputs: Inputs, valid: Tensor) -> Inputs:
        return {**inputs, self.name: (valid == self.keeps).to(inputs[self.name].dtype)}

    def thinned(self, inputs: Inputs) -> Inputs:
        """`inputs` with one corner of the mask switched off, which leaves whole windows valid."""
        valid = self.valid(inputs).clone()
        valid[tuple(slice(max(1, size // 3)) for size in valid.shape)] = False
        return self.replaced(inputs, valid)


def _spread(mask: Tensor, shape: torch.Size) -> Tensor | None:
    """Expand `mask` to `shape`, lining it up as a loss would."""
    missing = len(shape) - mask.ndim
    if missing < 0:
        return _spread(mask[:, 0], shape) if mask.ndim > 1 and mask.shape[1] == 1 else None
    ones = (1,) * missing
    trailing, channels = (*mask.shape, *ones), (*mask.shape[:1], *ones, *mask.shape[1:])
    layouts = (channels, trailing) if mask.ndim > 2 else (trailing, channels)
    for layout in (*layouts, (*ones, *mask.shape)):
        if all(size in (1, full) for size, full in zip(layout, shape, strict=True)):
            return mask.reshape(layout).expand(shape)
    return None


def find_masks(subject: Subject, inputs: Inputs, outcome: Outcome, trace: Trace) -> list[Mask]:
    """A binary input is a mask if it is named so, or if it silences the gradient."""
    others = [name for name in inputs if name not in subject.predictions]
    masks = []
    for name in others:
        tensor, own = inputs[name], words(name)
        named, boolean = bool(own & (_MASK_WORDS | _NEGATING_WORDS)), tensor.dtype == torch.bool
        # In `dice(pred, mask)` the mask is the target.
        in_target_position = name == others[0] and name not in subject.keywords
        if in_target_position and not (named and boolean):
            continue
        if not named and (is_named_as_target(name) or own & {"weight", "weights"}):
            continue
        fitting = (n for n in subject.predictions if _spread(tensor, inputs[n].shape) is not None)
        pred = next(fitting, None)
        if pred is None or not tensor.ndim or not tensor.numel() or not is_binary(tensor):
            continue
        observed = _side_with_gradient(subject, inputs, outcome, name, pred)
        if (observed is None or not named) and _scores_both_sides(trace, name):
            continue
        is_map = boolean and tensor.ndim == inputs[pred].ndim > 1
        if observed is None and not (named or is_map):
            continue
        if observed is None and len(others) == 1 and _is_pulled_to(subject, inputs, name, pred):
            continue
        plain, expected = named and own <= _PLAIN_WORDS, not own & _NEGATING_WORDS
        keeps = expected if observed is None else observed
        acts_so = observed is not None and (named or is_map)
        masks.append(Mask(name, keeps, plain or acts_so, plain and keeps != expected))
    return masks


def _scores_both_sides(trace: Trace, name: str) -> bool:
    """Whether the input `name` chooses between two terms, as in inpainting or a pair loss."""
    sides = set()
    for call in trace.calls:
        own = next((value for value in call.operands if value.sources == {name}), None)
        if own is not None and call.live and call.name in ("mul", "getitem", "where"):
            if call.name == "where" and len(call.live) > 1:
                return True
            if call.name != "where":
                makers = [value.call for value in ancestors(own) if value.call]
                sides.add(any(_is_complement(maker) for maker in makers))
    return len(sides) == 2


def _is_complement(call: Call) -> bool:
    compared = call.arguments.get(1)
    return call.name in _COMPLEMENTS or (call.name, compared) in (("rsub", 1), ("eq", 0))


def _side_with_gradient(
    subject: Subject, inputs: Inputs, outcome: Outcome, name: str, pred: str
) -> bool | None:
    """The value of the input `name` under which alone `pred` gets a gradient."""
    mask = inputs[name].bool()
    if mask.all() or not mask.any():
        mask = noise(mask) < 0.5
        outcome = subject.run({**inputs, name: mask.to(inputs[name].dtype)})
    spread = _spread(mask, inputs[pred].shape)
    if pred not in outcome.gradients or spread is None:
        return None
    moves = outcome.gradients[pred].nan_to_num(0, 0, 0) != 0
    under_true, under_false = bool((moves & spread).any()), bool((moves & ~spread).any())
    return under_true if under_true != under_false else None


def _is_pulled_to(subject: Subject, inputs: Inputs, name: str, pred: str) -> bool:
    """Whether the loss prefers a prediction equal to the input `name`, as it would a target."""
    if inputs[name].shape != inputs[pred].shape:
        return False
    near = inputs[name].to(inputs[pred].dtype) * 0.8 + 0.1
    same, opposite = (subject.run({**inputs, pred: p}, backward=False) for p in (near, 1 - near))
    flipped = {**inputs, name: (inputs[name] == 0).to(inputs[name].dtype)}
    flipped_same, flipped_opposite = (
        subject.run({**flipped, pred: p}, backward=False) for p in (1 - near, near)
    )
    return same.total < 0.7 * opposite.total and flipped_same.total < 0.7 * flipped_opposite.total
