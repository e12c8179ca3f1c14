"""Every way to copy or save a model carries the objective inside it."""

import copy
import io
import pickle
from operator import attrgetter

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.optim.swa_utils import AveragedModel

import setpoint as sp
from tests.stacks.problem import Holder, assert_same, make_batches, reference, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def loaded(state):
    model = Holder()
    model.load_state_dict(state)
    return model


def through_file(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def through_distributed_checkpoint(model, folder):
    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    state = get_model_state_dict(fresh := Holder())
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(fresh, state)
    return fresh


def through_safetensors(model, folder):
    safetensors.torch.save_model(model, folder / "model.safetensors")
    safetensors.torch.load_model(fresh := Holder(), folder / "model.safetensors")
    return fresh


def objective_through_safetensors(model, _):
    fresh = Holder()
    fresh.net = model.net
    saved = safetensors.torch.save(model.objective.state_dict())
    fresh.objective.load_state_dict(safetensors.torch.load(saved))
    return fresh


ROUTES = {
    "deepcopy": lambda model, _: copy.deepcopy(model),
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "whole model": lambda model, _: through_file(model, weights_only=False),
    "state_dict": lambda model, _: loaded(through_file(model.state_dict(), weights_only=True)),
    "distributed checkpoint": through_distributed_checkpoint,
    "safetensors": through_safetensors,
    "objective alone": objective_through_safetensors,
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_resumed_run_equals_an_unbroken_one(route, tmp_path):
    model, batches = Holder(), make_batches()
    train(model, model.objective, batches[:7], model)
    resumed = ROUTES[route](model, tmp_path)
    model.objective.step()  # the copy shares nothing with the original
    assert_same(train(resumed, resumed.objective, batches[7:], resumed), reference())


def test_equal_states_compare_equal_and_hold_no_nan():
    model = Holder()
    train(model, model.objective, make_batches(3), model)
    model.objective(dict.fromkeys(model.objective.weights, torch.tensor(torch.nan)))
    model.objective.step()
    for module in (model, model.objective):
        state, again = module.state_dict(), copy.deepcopy(module).state_dict()
        assert all(torch.equal(state[key], again[key]) for key in state)
        assert all(tensor.isfinite().all() for tensor in state.values())


def test_every_key_of_a_models_state_is_an_attribute():
    model = Holder()
    for key, tensor in model.state_dict().items():
        assert torch.equal(attrgetter(key)(model), tensor)


def test_a_cast_checkpoint_is_refused():
    model = Holder()
    state = {key: tensor.half() for key, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match="Do not cast"):
        model.load_state_dict(state)


def test_a_checkpoint_without_the_objective_loads_unless_strict():
    state = {key: x for key, x in Holder().state_dict().items() if key.startswith("net.")}
    assert Holder().load_state_dict(state, strict=False).missing_keys == ["objective._extra_state"]
    with pytest.raises(RuntimeError, match="Missing key"):
        loaded(state)


def test_a_distributed_checkpoint_carries_a_targets_growing_state(tmp_path):
    class Counting(sp.Target):
        def __init__(self):
            self.asked = []

        def get_target(self, *, step):
            self.asked.append(step)
            return 1.0

        def state_dict(self):
            return {"asked": self.asked} if self.asked else {}

        def load_state_dict(self, state):
            self.asked = state["asked"]

    targets = Counting(), Counting()
    first, second = (sp.Objective({"a.b": sp.Hold(target)}) for target in targets)
    for _ in range(50):
        first({"a.b": torch.tensor(1.0)})
        first.step()
    dcp.save({"objective": first}, checkpoint_id=tmp_path)
    dcp.load({"objective": second}, checkpoint_id=tmp_path)
    assert targets[1].asked == list(range(50))


def test_weight_averaging_does_not_touch_the_objective():
    model = Holder()
    average = AveragedModel(model, use_buffers=True)

    def loss_of(rows):
        average.update_parameters(model)
        return model(rows)

    assert_same(train(model, model.objective, make_batches(), loss_of), reference())
