"""The module that weights the terms and records them."""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS

from setpoint import _torch
from setpoint.objective._lbfgs import calling_lbfgs, forget_last_move
from setpoint.objective._module import SteeredModule
from setpoint.objective._recording import record_gradients
from setpoint.objective._requests import ASKED
from setpoint.objective._steering import Steering
from setpoint.objective._term import Terms
from setpoint.objective._usage_warnings import LOADER, UsageWatch
from setpoint.objective.measure._at_argument import At
from setpoint.objective.measure._batch import Batch
from setpoint.objective.measure._validation import Validation
from setpoint.objective.report._gradient_view import GradientView, compare_gradients
from setpoint.objective.report._metrics import latest_metrics
from setpoint.objective.rules._rule import Array
from setpoint.objective.targets._target import TargetLike

_REPLICA_LOCK = threading.Lock()  # `nn.DataParallel` runs each replica in a thread


class Objective(SteeredModule):
    """A weighted sum of named terms, whose weights are steered by rules.

    Calling it returns the sum and records the terms; `step()` moves the weights. In `eval()` or
    without grad it records nothing.

    Args:
        rules: For each term's name, a fixed weight or a rule such as `Hold(5.0)`. A rule that
            balances a group of terms takes a tuple of their names as its key.
        process_group: The ranks that `step()` pools over. By default all of them, if
            `torch.distributed` is initialised. It is shared by a deep copy and not pickled.
    """

    _lent_validation: Validation | None = None  # an adapter's, for calls that bring none
    _is_validating = False
    _lbfgs: LBFGS | None = None  # the optimizer that has called it since the last step

    def forward(
        self, terms: Terms, *, at: At = None, validation: Validation | None = None
    ) -> Tensor:
        """The weighted sum of `terms`, as a scalar of at least float32 precision.

        Args:
            terms: For every name in the rules, a scalar tensor, a `Term`, or None if the term is
                absent from this batch. A vector goal's tensor has the goal's shape.
            at: Where `Share` and `GradNorm` measure gradients: tensors, parameters or modules
                that the terms depend on. Goals need none, but use it if given. `Tune` uses
                the parameters among them, or else all.
            validation: For `Tune`, a function that returns the loss on a held-out batch, with its
                graph. If it calls this objective, only the main terms are summed.
        """
        batch, weights = self._observe(terms, at, validation)
        return torch.dot(batch.summed, weights)

    def weighted_terms(
        self, terms: Terms, *, at: At = None, validation: Validation | None = None
    ) -> dict[str, Tensor]:
        """Like a call, but returns each term that is present and switched on, times its weight.

        Each is a scalar: a vector goal's weighted elements are added up.
        """
        batch, weights = self._observe(terms, at, validation)
        layout, products = self._steering.layout, batch.summed * weights
        vectors = [products[span].sum() for span in layout.spans[layout.scalars :]]
        weighted = zip(
            layout.names, [*products[: layout.scalars], *vectors], batch.counted, strict=True
        )
        return layout.in_given_order({name: term for name, term, counts in weighted if counts})

    def step(self) -> None:
        """Pool what was recorded since the last step, and move the weights.

        Call it once for each optimizer step, and on every rank. After the first, the weights
        respond to the step before this one, so that a GPU is never waited for.
        """
        steering = self._steering
        reading = steering.step(partial(self._accumulator.send, self.process_group))
        self._accumulator.set_weights(steering.weights)
        if self._lbfgs:
            if (steering.weights != steering.applied).any():
                forget_last_move(self._lbfgs)
            self._lbfgs = None
        fallbacks, steering.requests.warnings = steering.requests.warnings, []
        self._warn(fallbacks + self._usage.stepped(steering, reading))

    def set_target(self, name: str, target: TargetLike) -> None:
        """Give the term `name` another target from now on. Call it on every rank.

        A checkpoint keeps the new target, unless the rule is later built with another one. Of a
        function, or a `Target` other than a constant or a straight line, it keeps the last value.

        Args:
            name: A term whose rule has a target.
            target: As for the rule. A moving target is given the objective's own step. Under
                `over=`, it is approached from the target now in force.
        """
        layout = self._steering.layout
        aimed = [
            own for own, x in zip(layout.names, layout.rules, strict=True) if x.target is not None
        ]
        if name not in aimed:
            raise ValueError(
                f"name must be that of a term with a target, got {name!r}. Pass one of {aimed}, or "
                "build the objective with a goal for it and load the state with strict=False."
            )
        self._steering.set_target(layout.names.index(name), target)

    @property
    def weights(self) -> dict[str, Any]:
        """The signed weight that the next call applies to each term.

        It is a float, or for a vector goal a tensor of its shape, on the terms' device. The run's
        first batch is an exception: it finds a weight of its own for a bound that it misses.
        """
        layout = self._steering.layout
        weights = self._steering.weights[: layout.scalars].tolist()
        for slot in layout.vector_slots:
            weights.append(
                self._accumulator.weights[layout.spans[slot]].view(layout.shapes[slot]).clone()
            )
        return layout.in_given_order(dict(zip(layout.names, weights, strict=True)))

    def metrics(self, *, averaged: bool = False) -> dict[str, float]:
        """The latest step, for any logger. On a GPU it waits for that step's forward pass.

        Args:
            averaged: Give the values and losses as means over the steps since the last such call.

        Returns:
            `"<term>/value"`, `"<term>/loss"` (which differs only under `Term.measured`) and
            `"<term>/weight"`, the weight that was applied to that loss. A goal adds
            `"<term>/target"`, `"<term>/error"`, the value minus the target, and `"<term>/missed"`:
            1 while the report finds it off its target, and else 0. A `Share` adds
            `"<term>/share"`. An absent term keeps its last value, and a key is left out
            until it has one. A term that has diverged gives NaN. A vector goal gives the `value`,
            `target` and `error` of its worst element, then `mean_value`, the mean `weight`,
            `largest_weight`, and `active`, the number of weights that are not 0.
        """
        return latest_metrics(self._steering, self._accumulator.means(), averaged)

    def gradients(self, terms: Terms, at: At = None) -> GradientView:
        """A printable table of each weighted term's gradient norm, its share, and their cosines.

        Call it before `backward()`. It records nothing, and leaves `.grad` and the graph alone.
        It stops in front of code that must not run twice, and each row then says so.

        Args:
            terms: As for a call.
            at: Where to compare: modules, parameters or activations. By default, the parameters
                that the terms reach.
        """
        steering = self._steering
        batch = Batch(terms, steering.layout, steering.switched_on, self._accumulator.device)
        return compare_gradients(steering.layout, self.weights, batch, at)

    def _adopt(self, steering: Steering, tally: Array) -> None:
        super()._adopt(steering, tally)
        self._usage = UsageWatch(steering.layout.main_slots)

    def _observe(self, terms: Terms, at: At, validation: Validation | None) -> tuple[Batch, Tensor]:
        """Check and record `terms`. Returns them with the weights to apply."""
        steering, accumulator = self._steering, self._accumulator
        counted = steering.switched_on
        if self._is_validating:
            counted = [
                on and x.is_main for on, x in zip(counted, steering.layout.rules, strict=True)
            ]
        batch = Batch(terms, steering.layout, counted, accumulator.device)
        summed = batch.summed
        is_dry_run = self._is_validating or summed.is_meta or _torch.is_inferring_shapes()
        if not self.training or not torch.is_grad_enabled() or is_dry_run:
            # The cast is made on the side that is sure to have the dtype.
            weights = accumulator.weights.cpu() if summed.is_cpu else accumulator.weights
            return batch, weights.to(summed, copy=True)
        validation = self._lent_validation if validation is None else validation
        if steering.layout.validated_slots and callable(validation):
            validation = partial(self._validate, validation)
        if _torch.is_replica(self):
            self._record_replica(batch, at, validation)
        else:
            accumulator.move(summed.device)
            is_first = not (torch.compiler.is_compiling() or steering.steps)
            is_first = is_first and ASKED in steering.requests.standing.values()
            record_gradients(steering, accumulator, batch, at, validation)
            accumulator.record_terms(batch)
            if is_first:  # the one call that waits for the device
                accumulator.set_weights(steering.first_weights(accumulator.means()))
        if not torch.compiler.is_compiling():
            self._usage.called()
            self._lbfgs = self._lbfgs or calling_lbfgs()
        return batch, accumulator.weights.to(summed, copy=True)

    def _validate(self, validation: Validation) -> Tensor:
        self._is_validating = True
        try:
            return validation()
        finally:
            self._is_validating = False

    def _record_replica(self, batch: Batch, at: At, validation: Validation | None) -> None:
        """The shared accumulator takes every replica's terms, and its own device's gradients."""
        accumulator = self._accumulator
        with _REPLICA_LOCK:
            if accumulator.device.type == "cpu":
                accumulator.move(batch.summed.device)
            if accumulator.device == batch.summed.device:
                record_gradients(self._steering, accumulator, batch, at, validation)
            accumulator.record_terms(batch)

    def extra_repr(self) -> str:
        layout = self._steering.layout
        return "\n".join(
            f"{', '.join(repr(layout.names[slot]) for slot in slots)}: {rule!r}"
            for rule, slots in layout.entries
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Objective":
        # Follow `.to(device)` and `.cuda()`, but no change of dtype.
        device = fn(torch.empty(0, device=self._accumulator.device)).device
        if device.type != "meta":
            with torch.inference_mode(False):
                self._accumulator.move(device)
        return super()._apply(fn, recurse)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        self._usage.was_passed_over |= _torch.is_called_from(LOADER)
        return super().named_buffers(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | dict.fromkeys(["_usage", "_lent_validation", "_lbfgs"])
