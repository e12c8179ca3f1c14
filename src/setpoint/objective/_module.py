"""What `Objective` and `Controller` share: a `Steering`, its report, and how torch saves it."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from setpoint._messages import SetpointWarning
from setpoint.objective import checkpoint
from setpoint.objective._layout import Layout, Rules
from setpoint.objective._pickles import pickled_rules
from setpoint.objective._steering import Steering
from setpoint.objective.measure._accumulator import Accumulator, Group
from setpoint.objective.report._diagnosis import diagnose, new_warnings
from setpoint.objective.report._plot import plot_history
from setpoint.objective.report._report import Report
from setpoint.objective.rules._rule import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SteeredModule(nn.Module):
    """A module whose whole state is a `Steering`, and the tally of the step under way."""

    _is_controller = False

    def __init__(self, rules: Rules, *, process_group: Group = None) -> None:
        super().__init__()
        self.process_group = process_group
        self._build(Steering(Layout(rules, self._is_controller), {}).begin(), torch.device("cpu"))

    def report(self) -> Report:
        """A printable table of each term's value, target, weight and status, with advice."""
        return diagnose(self._steering)

    def plot(self) -> "Figure":
        """A matplotlib figure of each term against its target, and its weight (`plot` extra)."""
        return plot_history(self._steering)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """Restore what `state_dict()` returned. A state that is refused changes nothing.

        With `strict=False` it keeps the terms that match. New terms, and terms under another rule,
        start afresh and are named in `missing_keys`. A model that holds this module treats terms
        as it does parameters: it loads those that match, and if strict, then raises for the rest.
        """
        if strict and isinstance(state_dict, Mapping) and state_dict:  # torch refuses the rest
            checkpoint.require_same_terms(self._steering, checkpoint.arrays_in(state_dict))
        return super().load_state_dict(state_dict, strict, assign)

    def get_extra_state(self) -> Tensor:
        """The whole state as one tensor, which is how a model's `state_dict()` holds it."""
        return checkpoint.pack(checkpoint.save(self._steering, self._accumulator.host_tally()))

    def set_extra_state(self, state: Tensor) -> None:
        """Restore what `get_extra_state` returned."""
        self.load_state_dict({checkpoint.PACKED: state})

    # Accelerate's FSDP2 loader reads each key of a model's state as an attribute. `from_pretrained`
    # assigns uninitialised memory to a key that its checkpoint lacks, which must change nothing.
    _extra_state = property(get_extra_state, lambda self, unset: None)

    def _build(self, steering: Steering, device: torch.device) -> None:
        """Set up a new module, or an unpickled one."""
        with torch.inference_mode(False):  # tensors made in that mode cannot be updated outside it
            self._accumulator = Accumulator(steering.layout, device)
        self._adopt(steering, self._accumulator.host_tally())

    def _adopt(self, steering: Steering, tally: Array) -> None:
        """Go on from a checkpoint."""
        self._steering = steering
        self._accumulator.tally.copy_(torch.from_numpy(tally).to(self._accumulator.tally.dtype))
        self._accumulator.set_weights(steering.weights)

    def _warn(self, messages: Iterable[str] = ()) -> None:
        """Warn the caller of a step of `messages`, and of the goals that have gone wrong."""
        for message in (*messages, *new_warnings(self._steering)):
            warnings.warn(message, SetpointWarning, stacklevel=3)

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        # `torch.distributed.checkpoint` and `from_pretrained` look each key of a model up as an
        # attribute. Besides parameters and buffers they know only the extra state.
        if prefix:
            destination[prefix + checkpoint.PACKED] = self.get_extra_state()
        else:
            arrays = checkpoint.save(self._steering, self._accumulator.host_tally())
            destination.update({key: torch.from_numpy(x.copy()) for key, x in arrays.items()})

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
            # Up to 0.3 a controller was no module, so its holder's checkpoint knows nothing of it.
            if local_metadata or not (prefix and self._is_controller):
                missing_keys.extend(self.state_dict(prefix=prefix))
            return
        # `strict` is always True here. The caller's decides whether these keys are an error.
        steering, tally, missing, unused = checkpoint.load(
            self._steering, checkpoint.arrays_in(own)
        )
        self._adopt(steering, tally)
        missing_keys.extend(prefix + key for key in missing)
        unexpected_keys.extend(prefix + key for key in unused)

    def __getstate__(self) -> dict[str, Any]:
        # Live tensors would be shared among the ranks that `torch.multiprocessing` sends them to.
        state = super().__getstate__() | {"process_group": None}
        steering = state.pop("_steering")
        marker = torch.empty(0, device=state.pop("_accumulator").device)  # for `map_location`
        packed = self.get_extra_state().numpy().tobytes()
        state["_saved"] = steering.layout.given, marker, packed
        state["_changed_targets"] = steering.evaluator.changed
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        rules, marker, packed = state.pop("_saved")
        changed = state.pop("_changed_targets", {})
        super().__setstate__(state)
        layout = Layout(pickled_rules(rules), self._is_controller)
        self._build(Steering(layout, changed), marker.device)
        self._adopt(*checkpoint.load(self._steering, checkpoint.unpacked(packed))[:2])

    def __deepcopy__(self, memo: dict[int, Any]) -> "SteeredModule":
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.process_group = self.process_group
        return twin
