"""The terms of one call, checked and stacked."""

from collections.abc import Mapping, Sequence
from numbers import Real

import torch
from torch import Tensor

from setpoint.objective._term import Default, Term, Terms

# Compiled code cannot make a tensor that requires grad.
_ZERO_WITH_GRAD = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
_PLAIN, _WIDE = {Tensor}, (torch.float32, torch.float64)


class Batch:
    """One call's terms, by slot.

    Attributes:
        losses: Each loss, or None where it is absent.
        counted: Whether each is present and switched on.
        summed: The counted losses, and 0 for the others, as one differentiable vector.
        values: What to record, detached: broadcasts to the meter's (LOSS to FINITE, terms).
        counts: How much each term counts, or None if all count once.
        unmeasured: The slots that have a loss, but no new measurement.
    """

    losses: Sequence[Tensor | None]
    counts: Tensor | None = None
    unmeasured: tuple[int, ...] = ()

    def __init__(
        self, terms: Terms, names: tuple[str, ...], switched_on: list[bool], home: torch.device
    ) -> None:
        if torch.compiler.is_compiling() or not self._stack_plain(terms, names, switched_on):
            self._stack_any(terms, names, switched_on, home)

    def _stack_plain(self, terms: Terms, names: tuple[str, ...], switched_on: list[bool]) -> bool:
        """The usual case, with no Python loop: `torch.stack` itself checks shapes and devices."""
        if type(terms) is not dict or len(terms) != len(names) or not all(switched_on):
            return False
        losses = list(map(terms.get, names))
        if set(map(type, losses)) != _PLAIN:
            return False
        try:
            summed = torch.stack(losses)  # type: ignore[arg-type]
        except RuntimeError:
            return False
        self.losses, self.counted = losses, switched_on
        self.summed, self.values = summed, summed.detach()
        return summed.dim() == 1 and summed.dtype in _WIDE

    def _stack_any(
        self, terms: Terms, names: tuple[str, ...], switched_on: list[bool], home: torch.device
    ) -> None:
        _check_names(terms, names)
        losses: list[Tensor | None] = []
        annotated: list[tuple[int, Term]] = []
        accelerator = None
        for slot, name in enumerate(names):
            term = terms[name]
            if isinstance(term, Term):
                annotated.append((slot, term))
                term = term.loss
            loss = None if term is None else _as_loss(term, name)
            if loss is not None and not loss.is_cpu:
                accelerator = loss.device
            losses.append(loss)
        if accelerator is not None:
            losses = [x if x is None else x.to(accelerator) for x in losses]
        self.losses = losses
        self.counted = [x is not None and on for x, on in zip(losses, switched_on, strict=True)]

        if all(self.counted):
            self.summed = torch.stack(losses)  # type: ignore[arg-type]
            self.values = self.summed.detach()
        else:
            self._stack_some(home)
        if annotated:
            self._annotate(annotated, names)

    def _stack_some(self, home: torch.device) -> None:
        present = [loss for loss in self.losses if loss is not None]
        zero = torch.zeros((), dtype=torch.float32, device=present[0].device if present else home)
        # Leaving a term out of the graph is the only way to keep its NaN out of the gradient.
        kept = zip(self.losses, self.counted, strict=True)
        self.summed = torch.stack([x if x is not None and keep else zero for x, keep in kept])
        self.values = torch.stack([zero if x is None else x.detach() for x in self.losses])
        if len(present) < len(self.losses):
            one = zero + 1
            self.counts = torch.stack([zero if x is None else one for x in self.losses])
        if not any(self.counted):
            self.summed = self.summed + _ZERO_WITH_GRAD  # so that backward() still runs

    def _annotate(self, annotated: list[tuple[int, Term]], names: tuple[str, ...]) -> None:
        losses = self.values
        given = torch.ones_like(losses) if self.counts is None else self.counts
        measured, counts = list(losses.unbind()), list(given.unbind())
        for slot, term in annotated:
            argument = f"terms[{names[slot]!r}]"
            if term.measured is None:
                self.unmeasured += (slot,)
            elif not isinstance(term.measured, Default):
                measured[slot] = _as_number(term.measured, f"{argument}.measured", losses)
            if term.count is not None and term.loss is not None:
                counts[slot] = _as_number(term.count, f"{argument}.count", losses)
        values = torch.stack(measured)
        self.values = torch.stack([losses, values, losses + 0 * values])
        self.counts = torch.stack(counts).nan_to_num(0.0, 0.0).clamp(min=0)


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


def _as_loss(value: object, name: str) -> Tensor:
    """`value` as a 0-d tensor of at least float32 precision."""
    if not isinstance(value, Tensor):
        raise TypeError(
            f"terms[{name!r}] must be a scalar tensor, a Term or None, got "
            f"{type(value).__name__}. Pass the loss tensor itself, without .item()."
        )
    if type(value) is Tensor and value.dtype is torch.float32 and value.dim() == 0:
        return value
    loss = _as_scalar(value, f"terms[{name!r}]")
    return loss if loss.dtype is torch.float64 else loss.float()


def _as_number(value: object, argument: str, like: Tensor) -> Tensor:
    """A `Term`'s `measured` or `count` as a 0-d tensor with the dtype and device of `like`."""
    if isinstance(value, Tensor):
        return _as_scalar(value, argument).detach().to(like)
    if isinstance(value, (int, float)):  # torch 2.6 cannot compile `int | float`
        return like.new_ones(()) * value
    if isinstance(value, Real):
        return like.new_full((), float(value))
    raise TypeError(
        f"{argument} must be a number or a scalar tensor, got {type(value).__name__}. "
        "Reduce it to one number."
    )


def _as_scalar(value: Tensor, argument: str) -> Tensor:
    if value.numel() != 1:
        raise ValueError(
            f"{argument} must be a scalar, got shape {tuple(value.shape)}. "
            "Reduce it first, for example with .mean()."
        )
    if hasattr(value, "full_tensor"):  # a DTensor, such as a penalty on sharded parameters
        value = value.full_tensor()
    return value.reshape(())
