"""The terms of one call, checked and put in the layout's columns."""

import torch
from torch import Tensor

from setpoint._counts import count_of, presence_of
from setpoint.objective import _term
from setpoint.objective._layout import Layout, Span
from setpoint.objective._term import Default, Term, Terms
from setpoint.objective.measure._accumulator import upload

# Compiled code cannot make a tensor that requires grad.
_ZERO_WITH_GRAD = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)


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

    def __init__(
        self, terms: Terms, layout: Layout, switched_on: list[bool], home: torch.device
    ) -> None:
        _term.check_names(terms, layout.names)
        self._layout, given = layout, [terms[name] for name in layout.names]
        losses = list(map(_term.loss_of, given, layout.names, layout.shapes))
        present = [x for x in losses if x is not None]
        if (far := next((x for x in present if not x.is_cpu), None)) is not None:
            losses = [x if x is None else x.to(far.device, non_blocking=x.is_cpu) for x in losses]
        self._device = far.device if far is not None else torch.device("cpu") if present else home
        self.losses = losses
        counts = {slot: self._count(slot, term) for slot, term in enumerate(given)}
        self.counted = [x is not None and on for x, on in zip(losses, switched_on, strict=True)]
        # Leaving a term out of the graph is the only way to keep its NaN out of the gradient.
        self.summed = self._join(
            [x if keep else None for x, keep in zip(losses, self.counted, strict=True)]
        )
        self.values = (self.summed if all(self.counted) else self._join(losses)).detach()
        if not any(self.counted):
            self.summed = self.summed + _ZERO_WITH_GRAD  # so that backward() still runs
        self.counts: Tensor | None = None
        if known := {slot: count for slot, count in counts.items() if count is not None}:
            columns = torch.ones_like(self.values)
            for slot, count in known.items():
                put(columns, layout.spans[slot], count)
            # A built-in loss's sum of weights can be negative, or NaN along with the loss.
            self.counts = columns.nan_to_num(1.0, 1.0, 1.0).abs()
        annotated = {slot: term for slot, term in enumerate(given) if isinstance(term, Term)}
        self.unmeasured = [slot for slot, term in annotated.items() if term.measured is None]
        self._take_measurements(annotated)

    def _count(self, slot: int, term: Tensor | Term | None) -> Tensor | int | None:
        """The term's count, if it is not 1. It puts 0 in `losses` for each absent element."""
        loss, name, shape = self.losses[slot], self._layout.names[slot], self._layout.shapes[slot]
        if loss is None:
            return 0
        if not isinstance(term, Term) or term.count is None:
            if (bare := _term.bare_loss(term)) is None:
                return None
            if (count := count_of(bare)) is None:
                return presence_of(bare)
            return count.sum() if isinstance(count, Tensor) and count.dim() and not shape else count
        count = _beside(_term.as_count(term.count, f"terms[{name!r}].count", shape), loss)
        if shape:
            self.losses[slot] = torch.where(count > 0, loss, 0.0)
        return count.nan_to_num(0.0, 0.0).clamp(min=0)

    def _take_measurements(self, annotated: dict[int, Term]) -> None:
        layout, losses, values = self._layout, self.values, None
        for slot, term in annotated.items():
            if term.measured is not None and not isinstance(term.measured, Default):
                argument = f"terms[{layout.names[slot]!r}].measured"
                measured = _term.as_numbers(term.measured, argument, layout.shapes[slot])
                values = losses.clone() if values is None else values
                put(values, layout.spans[slot], _beside(measured, losses))
        if values is not None:
            self.values = torch.stack([losses, values, losses + 0 * values])

    def _join(self, losses: list[Tensor | None]) -> Tensor:
        """One vector of columns, from each slot's tensor, or 0 for None."""
        scalars = self._layout.scalars
        parts = [
            torch.zeros(shape, dtype=torch.float32, device=self._device) if x is None else x
            for x, shape in zip(losses, self._layout.shapes, strict=True)
        ]
        if scalars == len(parts):
            return torch.stack(parts)
        stacked = [torch.stack(parts[:scalars])] if scalars else []
        return torch.cat(stacked + [part.flatten() for part in parts[scalars:]])


def put(columns: Tensor, span: Span, value: Tensor | float) -> None:
    """`columns[span] = value`, which for a number would upload a tensor and make a GPU wait."""
    if isinstance(value, Tensor):
        columns[span].copy_(upload(value.flatten() if value.dim() else value, columns))
    else:
        columns[span].fill_(value)


def _beside(value: Tensor | float, like: Tensor) -> Tensor:
    """`value` with the dtype and device of `like`. Compiled code keeps a factor as a variable."""
    return upload(value, like) if isinstance(value, Tensor) else like.new_ones(()) * value
