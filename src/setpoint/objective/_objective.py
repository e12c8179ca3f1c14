"""The module that weights the terms and records them."""

import copy
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from setpoint import _torch
from setpoint._messages import SetpointWarning
from setpoint.objective import checkpoint
from setpoint.objective._layout import Layout, Rules
from setpoint.objective._steering import Plan, Steering
from setpoint.objective._term import Terms
from setpoint.objective._usage_warnings import UsageWatch
from setpoint.objective.checkpoint._migration import pickled_rules
from setpoint.objective.checkpoint._packing import to_bytes, to_tensor
from setpoint.objective.measure._accumulator import Accumulator
from setpoint.objective.measure._at_argument import At
from setpoint.objective.measure._batch import Batch
from setpoint.objective.measure._recording import record_gradients
from setpoint.objective.report._diagnosis import diagnose, new_warnings
from setpoint.objective.report._gradient_comparison import compare_gradients
from setpoint.objective.report._gradient_view import GradientView
from setpoint.objective.report._metrics import latest_metrics
from setpoint.objective.report._plot import plot_history
from setpoint.objective.report._report import Report
from setpoint.objective.targets._evaluator import Evaluator
from setpoint.objective.targets._target import TargetLike, as_followed

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch.distributed import ProcessGroup

_REPLICA_LOCK = threading.Lock()  # `nn.DataParallel` runs each replica in a thread


class Objective(nn.Module):
    """A weighted sum of named terms, whose weights are steered by rules.

    Calling it returns the sum and records the terms; `step()` moves the weights. In `eval()` or
    without grad it records nothing.

    Args:
        rules: For each term's name, a fixed weight or a rule such as `Hold(5.0)`. A rule that
            balances a group of terms takes a tuple of their names as its key.
        process_group: The ranks that `step()` pools over. By default all of them, if
            `torch.distributed` is initialised. It is shared by a deep copy and not pickled.
    """

    _is_standalone = False

    def __init__(self, rules: Rules, *, process_group: "ProcessGroup | None" = None) -> None:
        super().__init__()
        self.process_group = process_group
        self._allocate(rules, torch.device("cpu"))

    def forward(self, terms: Terms, *, at: At = None) -> Tensor:
        """The weighted sum of `terms`, as a scalar of at least float32 precision.

        Args:
            terms: For every name in the rules, a scalar tensor, a `Term`, or None if the term is
                absent from this batch. A vector goal's tensor has the goal's shape.
            at: Where `Share` and `GradNorm` measure gradients: tensors, parameters or modules
                that the terms depend on. Goals need none, but use it if given.
        """
        batch, weights = self._observe(terms, at)
        return torch.dot(batch.summed, weights)

    def weighted_terms(self, terms: Terms, *, at: At = None) -> dict[str, Tensor]:
        """Like a call, but returns each term that is present and switched on, times its weight.

        Each is a scalar: a vector goal's weighted elements are added up.
        """
        batch, weights = self._observe(terms, at)
        layout, products = self._steering.layout, batch.summed * weights
        vectors = [products[span].sum() for span in layout.spans[layout.scalars :]]
        weighted = zip(
            layout.names, [*products[: layout.scalars], *vectors], batch.counted, strict=True
        )
        return layout.in_given_order({name: term for name, term, counts in weighted if counts})

    def step(self) -> None:
        """Pool what was recorded since the last step, and move the weights.

        Call it once for each optimizer step, and on every rank. The weights respond to the step
        before this one, so that a GPU is never waited for.
        """
        plan = self._steering.plan()
        self._advance(plan, self._usage, stacklevel=3)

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
        slot = layout.names.index(name)
        self._steering.set_target(slot, as_followed(target, "target", layout.shapes[slot]))

    @property
    def weights(self) -> dict[str, Any]:
        """The signed weight that the next call applies to each term.

        It is a float, or for a vector goal a tensor of its shape, on the terms' device.
        """
        layout = self._steering.layout
        weights = self._steering.weights[: layout.scalars].tolist()
        for slot in layout.vector_slots:
            weights.append(
                self._accumulator.weights[layout.spans[slot]].view(layout.shapes[slot]).clone()
            )
        return layout.in_given_order(dict(zip(layout.names, weights, strict=True)))

    def metrics(self) -> dict[str, float]:
        """The latest step, for any logger. On a GPU it waits for that step's forward pass.

        Returns:
            `"<term>/value"`, `"<term>/loss"` (which differs only under `Term.measured`) and
            `"<term>/weight"`, the weight that was applied to that loss. A goal adds
            `"<term>/target"` and `"<term>/error"`, the value minus the target, and a `Share`
            adds `"<term>/share"`. An absent term keeps its last value, and a key is left out
            until it has one. A term that has diverged gives NaN. A vector goal gives the `value`,
            `target` and `error` of its worst element, then `mean_value`, the mean `weight`,
            `largest_weight`, and `active`, the number of weights that are not 0.
        """
        return latest_metrics(self._steering, self._accumulator)

    def report(self) -> Report:
        """A printable table of each term's value, target, weight and status, with advice."""
        return diagnose(self._steering)

    def plot(self) -> "Figure":
        """A matplotlib figure of each term against its target, and its weight (`plot` extra)."""
        return plot_history(self._steering)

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

    def _advance(self, plan: Plan, usage: UsageWatch | None, stacklevel: int) -> None:
        steering, accumulator = self._steering, self._accumulator
        steering.advance(plan, accumulator.send(self.process_group))
        accumulator.set_weights(steering.weights)
        misuses = [] if usage is None else usage.stepped(steering, plan.reading)
        fallbacks, steering.requests.warnings = steering.requests.warnings, []
        for message in fallbacks + misuses + new_warnings(steering):
            warnings.warn(message, SetpointWarning, stacklevel=stacklevel)

    def _allocate(self, rules: Rules, device: torch.device) -> None:
        layout = Layout(rules, self._is_standalone)
        with torch.inference_mode(False):  # tensors made in that mode cannot be updated outside it
            self._steering = Steering(layout)
            self._accumulator = Accumulator(layout, device)
        self._accumulator.set_weights(self._steering.weights)
        self._usage = UsageWatch(layout.main_slots)

    def _observe(self, terms: Terms, at: At) -> tuple[Batch, Tensor]:
        """Check and record `terms`. Returns them with the weights to apply."""
        steering, accumulator = self._steering, self._accumulator
        batch = Batch(terms, steering.layout, steering.switched_on, accumulator.device)
        summed = batch.summed
        is_dry_run = summed.is_meta or _torch.is_inferring_shapes()
        if not self.training or not torch.is_grad_enabled() or is_dry_run:
            # The cast is made on the side that is sure to have the dtype.
            weights = accumulator.weights.cpu() if summed.is_cpu else accumulator.weights
            return batch, weights.to(summed, copy=True)
        if _torch.is_replica(self):
            self._record_replica(batch, at)
        else:
            accumulator.move(summed.device)
            record_gradients(steering, accumulator, batch, at)
            accumulator.record_terms(batch)
        if not torch.compiler.is_compiling():
            self._usage.called()
        return batch, accumulator.weights.to(summed, copy=True)

    def _record_replica(self, batch: Batch, at: At) -> None:
        """The shared accumulator takes every replica's terms, and its own device's gradients."""
        accumulator = self._accumulator
        with _REPLICA_LOCK:
            if accumulator.device.type == "cpu":
                accumulator.move(batch.summed.device)
            if accumulator.device == batch.summed.device:
                record_gradients(self._steering, accumulator, batch, at)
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
        self._usage.asked_for_buffers()
        return super().named_buffers(*args, **kwargs)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Restore what `state_dict()` returned. A state that is refused changes nothing.

        With `strict=False` it keeps the terms that match. New terms, and terms under another rule,
        start afresh and are named in `missing_keys`. A model that holds the objective treats terms
        as it does parameters: it loads those that match, and if strict, then raises for the rest.
        """
        if strict and isinstance(state_dict, Mapping) and state_dict:  # torch refuses the rest
            checkpoint.require_same_terms(
                self._steering, self._accumulator, checkpoint.arrays_in(state_dict)
            )
        return super().load_state_dict(state_dict, strict, assign)

    def get_extra_state(self) -> Tensor:
        """The whole state as one tensor, which is how a model's `state_dict()` holds it."""
        return checkpoint.save_packed(self._steering, self._accumulator)

    def set_extra_state(self, state: Tensor) -> None:
        """Restore what `get_extra_state` returned."""
        saved = checkpoint.unpacked(state)
        checkpoint.require_same_terms(self._steering, self._accumulator, saved)
        checkpoint.load(self._steering, self._accumulator, saved)

    # Accelerate's FSDP2 loader reads each key of a model's state as an attribute. `from_pretrained`
    # assigns uninitialised memory to a key that its checkpoint lacks, which must change nothing.
    _extra_state = property(get_extra_state, lambda self, unset: None)

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        # `torch.distributed.checkpoint` and `from_pretrained` look each key of a model up as an
        # attribute. Besides parameters and buffers they know only the extra state.
        if prefix:
            destination[prefix + checkpoint.PACKED] = self.get_extra_state()
        else:
            destination.update(checkpoint.save(self._steering, self._accumulator))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if not own:
            missing_keys.extend(self.state_dict(prefix=prefix))
            return
        # `strict` is always True here. The caller's decides whether these keys are an error.
        missing, unexpected = checkpoint.load(
            self._steering, self._accumulator, checkpoint.arrays_in(own)
        )
        self._usage.was_passed_over = False
        missing_keys.extend(prefix + key for key in missing)
        unexpected_keys.extend(prefix + key for key in unexpected)

    def __getstate__(self) -> dict[str, Any]:
        # Live tensors would be shared among the ranks that `torch.multiprocessing` sends them to.
        state = super().__getstate__() | {"process_group": None}
        steering, accumulator, _ = map(state.pop, ("_steering", "_accumulator", "_usage"))
        # The weights only mark the device, so that `map_location` applies to it.
        state["_saved"] = (
            steering.layout.given,
            accumulator.weights,
            to_bytes(self.get_extra_state()),
        )
        state["_changed_targets"] = steering.evaluator.changed
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        rules, marker, packed = state.pop("_saved")
        changed = state.pop("_changed_targets", {})
        super().__setstate__(state)
        self._allocate(pickled_rules(rules), marker.device)
        self._steering.evaluator = Evaluator(self._steering.layout, changed)
        self.set_extra_state(to_tensor(packed))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Objective":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.process_group = self.process_group
        return twin
