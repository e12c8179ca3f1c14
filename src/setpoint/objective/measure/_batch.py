"""The terms of one call, checked and put in the layout's columns."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from setpoint._counts import any_counted
from setpoint.objective._layout import Layout
from setpoint.objective._per_element import Shape, as_array
from setpoint.objective._term import Default, Term, Terms, brought_count
from setpoint.objective.measure._division_guard import guard_quotients

# Compiled code cannot make a tensor that requires grad.
_ZERO_WITH_GRAD = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
_PLAIN, _WIDE = {Tensor}, (torch.float32, torch.float64)


class Batch:
    """One call's terms.

    Attributes:
        losses: By slot, each loss, or None where it is absent. An absent element is 0.
        counted: By slot, whether each is present and switched on.
        summed: The counted losses, and 0 for the others, as one differentiable vector of columns.
        values: What to record, detached: broadcasts to the accumulator's (LOSS to FINITE, columns).
        counts: How much each column counts, or None if all count once.
        unmeasured: The slots that have a loss, but no new measurement.
    """

    losses: Sequence[Tensor | None]
    counts: Tensor | None = None
    unmeasured: tuple[int, ...] = ()

    def __init__(
        self, terms: Terms, layout: Layout, switched_on: list[bool], home: torch.device
    ) -> None:
        self._names, self._shapes, self._scalars = layout.names, layout.shapes, layout.scalars
        self._spans = layout.spans
        if torch.compiler.is_compiling() or not self._stack_plain(terms, switched_on):
            self._stack_any(terms, switched_on, home)
            self._take_brought_counts(terms)
        elif any_counted(self.losses):
            self._take_brought_counts(terms)

    def _take_brought_counts(self, terms: Terms) -> None:
        brought = [brought_count(terms[name]) for name in self._names]
        if known := [(slot, count) for slot, count in enumerate(brought) if count is not None]:
            counts = torch.ones_like(self.summed) if self.counts is None else self.counts
            for slot, count in known:
                counts[self._spans[slot]] = _in_columns(count, self._shapes[slot])
            # A sum of weights can be negative, or NaN along with its loss.
            self.counts = counts.nan_to_num(1.0, 1.0, 1.0).abs()

    def _stack_plain(self, terms: Terms, switched_on: list[bool]) -> bool:
        """The usual case, with no loop over scalars: `torch.stack` checks shapes and devices."""
        if type(terms) is not dict or len(terms) != len(self._names) or not all(switched_on):
            return False
        losses: list = list(map(terms.get, self._names))
        if set(map(type, losses)) != _PLAIN:
            return False
        for slot in range(self._scalars, len(losses)):
            if losses[slot].shape != self._shapes[slot]:
                return False
        try:
            summed = self._join(losses)
        except RuntimeError:
            return False
        self.losses, self.counted = losses, switched_on
        self.summed, self.values = summed, summed.detach()
        return summed.dim() == 1 and summed.dtype in _WIDE

    def _join(self, parts: list[Tensor]) -> Tensor:
        """One vector of columns, from a tensor for each slot."""
        scalars = self._scalars
        if scalars == len(parts):
            return torch.stack(parts)
        stacked = [torch.stack(parts[:scalars])] if scalars else []
        return torch.cat(stacked + [part.flatten() for part in parts[scalars:]])

    def _stack_any(self, terms: Terms, switched_on: list[bool], home: torch.device) -> None:
        _check_names(terms, self._names)
        losses: list[Tensor | None] = []
        annotated: dict[int, Term] = {}
        accelerator = None
        for slot, name in enumerate(self._names):
            term = terms[name]
            if isinstance(term, Term):
                annotated[slot] = term
                term = term.loss
            loss = None if term is None else _as_loss(term, name, self._shapes[slot])
            if loss is not None and not loss.is_cpu:
                accelerator = loss.device
            losses.append(loss)
        if accelerator is not None:
            losses = [x if x is None else x.to(accelerator) for x in losses]
        counts = self._take_counts(annotated, losses)
        self.losses = losses
        self.counted = [x is not None and on for x, on in zip(losses, switched_on, strict=True)]

        if all(self.counted):
            self.summed = self._join(losses)  # type: ignore[arg-type]
            self.values = self.summed.detach()
        else:
            self._stack_some(home)
        if annotated:
            self._annotate(annotated, counts)

    def _take_counts(
        self, annotated: dict[int, Term], losses: list[Tensor | None]
    ) -> dict[int, Tensor]:
        """The counts that were given, by slot. It puts 0 in `losses` for each absent element."""
        counts = {}
        for slot, term in annotated.items():
            if term.count is None or (loss := losses[slot]) is None:
                continue
            argument, shape = f"terms[{self._names[slot]!r}].count", self._shapes[slot]
            counts[slot] = _as_count(term.count, argument, shape, loss)
            if shape:
                losses[slot] = torch.where(counts[slot] > 0, loss, 0.0)
                if not torch.compiler.is_compiling():
                    guard_quotients(term.loss)
        return counts

    def _stack_some(self, home: torch.device) -> None:
        present = [loss for loss in self.losses if loss is not None]
        zero = torch.zeros((), dtype=torch.float32, device=present[0].device if present else home)
        zeros = [zero.expand(shape) if shape else zero for shape in self._shapes]
        pairs = list(zip(self.losses, zeros, strict=True))
        # Leaving a term out of the graph is the only way to keep its NaN out of the gradient.
        kept = zip(pairs, self.counted, strict=True)
        self.summed = self._join([x if x is not None and keep else no for (x, no), keep in kept])
        self.values = self._join([no if x is None else x.detach() for x, no in pairs])
        if len(present) < len(self.losses):
            one = zero + 1
            ones = [one.expand(shape) if shape else one for shape in self._shapes]
            self.counts = self._join(
                [no if x is None else ones[i] for i, (x, no) in enumerate(pairs)]
            )
        if not any(self.counted):
            self.summed = self.summed + _ZERO_WITH_GRAD  # so that backward() still runs

    def _annotate(self, annotated: dict[int, Term], given_counts: dict[int, Tensor]) -> None:
        losses = self.values
        measured = self._split(losses)
        counts = self._split(torch.ones_like(losses) if self.counts is None else self.counts)
        for slot, term in annotated.items():
            if term.measured is None:
                self.unmeasured += (slot,)
            elif not isinstance(term.measured, Default):
                argument = f"terms[{self._names[slot]!r}].measured"
                measured[slot] = _as_numbers(term.measured, argument, self._shapes[slot], losses)
            if slot in given_counts:
                counts[slot] = given_counts[slot]
        values = self._join(measured)
        self.values = torch.stack([losses, values, losses + 0 * values])
        self.counts = self._join(counts).nan_to_num(0.0, 0.0).clamp(min=0)

    def _split(self, columns: Tensor) -> list[Tensor]:
        """The inverse of `_join`, but for the shapes of vectors."""
        if self._scalars == len(self._shapes):
            return list(columns.unbind())
        sizes = [math.prod(shape) for shape in self._shapes[self._scalars :]]
        scalars, *vectors = columns.split([self._scalars, *sizes])
        return [*scalars.unbind(), *vectors]


def _in_columns(count: Tensor | int, shape: Shape) -> Tensor | int:
    """The count that a built-in loss brought. Unreduced, it has one for each element."""
    if not isinstance(count, Tensor) or count.dim() == 0:
        return count
    return count.flatten() if shape else count.sum()


def _check_names(terms: Terms, names: tuple[str, ...]) -> None:
    """Raise unless `terms` has exactly the keys `names`."""
    if not isinstance(terms, Mapping):
        raise TypeError(
            f"terms must be a dict from name to loss, got {type(terms).__name__}. "
            f"Pass a dict with the keys {list(names)}."
        )
    if len(terms) == len(names) and all([name in terms for name in names]):  # noqa: C419
        return
    unknown = [name for name in terms if name not in names]
    missing = [name for name in names if name not in terms]
    if unknown:
        raise ValueError(
            f"terms has the unknown names {unknown}; this objective has {list(names)}"
            + (f", and {missing} are missing" if missing else "")
            + ". Correct the name, or add a rule for it (a weight of 0 only reports it)."
        )
    raise ValueError(
        f"terms is missing {missing}, got only {list(terms)}. "
        "Pass None for a term that is absent from this batch."
    )


def _as_loss(value: object, name: str, shape: Shape) -> Tensor:
    """`value` as a tensor of `shape`, and of at least float32 precision."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"terms[{name!r}] must be a {'' if shape else 'scalar '}tensor, a Term or None, got "
            f"{type(value).__name__}. Pass the loss tensor itself, without .item()."
        )
    if not shape and type(value) is Tensor and value.dtype is torch.float32 and value.dim() == 0:
        return value
    loss = as_shaped(value, f"terms[{name!r}]", shape)
    return loss if loss.dtype is torch.float64 else loss.float()


def _as_count(value: object, argument: str, shape: Shape, like: Tensor) -> Tensor:
    """A `Term`'s `count`. A single number counts for each element."""
    is_mask = isinstance(value, np.ndarray) and value.dtype == bool
    value = _array_as_tensor(value * 1.0 if is_mask else value, argument)  # type: ignore[operator]
    is_single = not isinstance(value, Tensor) or value.dim() == 0
    count = _as_numbers(value, argument, () if is_single else shape, like)
    # Reading a count would stall an accelerator, so there a negative one is taken for 0.
    if not torch.compiler.is_compiling() and (not isinstance(value, Tensor) or value.is_cpu):
        least = value if is_single else value.min()  # type: ignore[attr-defined]
        if least < 0:  # type: ignore[operator]
            raise ValueError(
                f"{argument} must not be negative, got {float(least):g}. "  # type: ignore[arg-type]
                "Pass how many elements the mean was over, or 0 for none."
            )
    return count.expand(shape) if shape else count


def _as_numbers(value: object, argument: str, shape: Shape, like: Tensor) -> Tensor:
    """A `Term`'s `measured` or `count`, with `shape` and the dtype and device of `like`."""
    value = _array_as_tensor(value, argument)
    if isinstance(value, Tensor):
        return as_shaped(value, argument, shape).detach().to(like)
    if shape:
        raise TypeError(
            f"{argument} must be a tensor of shape {shape}, got {type(value).__name__}. "
            "Pass one number for each element of the goal."
        )
    if isinstance(value, (int, float)):  # torch 2.6 cannot compile `int | float`
        return like.new_ones(()) * value
    if isinstance(value, Real):
        return like.new_full((), float(value))
    raise TypeError(
        f"{argument} must be a number or a tensor, got {type(value).__name__}. "
        "Convert it with float() or torch.as_tensor()."
    )


def _array_as_tensor(value: object, argument: str) -> object:
    """Scores from NumPy or scikit-learn come as arrays and lists."""
    is_array = isinstance(value, (np.ndarray, list, tuple))
    return torch.from_numpy(as_array(value, argument)) if is_array else value


def as_shaped(value: Tensor, argument: str, shape: Shape) -> Tensor:
    """`value` as an ordinary tensor of `shape`. One element may come in any shape."""
    if value.shape != shape and (value.numel() != 1 or math.prod(shape) != 1):
        found = tuple(value.shape)
        raise ValueError(
            f"{argument} must have its goal's shape {shape}, got shape {found}. Pass one number "
            "for each element, or build the goal with another shape=."
            if shape
            else f"{argument} must be a scalar, got shape {found}. Reduce it first, for example "
            f"with .mean(), or steer each element with a goal that has shape={found}."
        )
    if hasattr(value, "full_tensor"):  # a DTensor, such as a penalty on sharded parameters
        value = value.full_tensor()
    return value if value.shape == shape else value.reshape(shape)
