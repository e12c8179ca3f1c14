"""What earlier releases saved still opens, and the run goes on as it would have."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import setpoint as sp
from tests.objective import released
from tests.objective.problems import assert_same_state, steered
from tests.objective.released import GOALS, MORE_STEPS, SAVED_AT, Model

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(scope="module", params=released.FIXTURES)
def saved(request):
    return released.load(request.param)


def inside_a_model(saved, _):
    model = Model()
    model.load_state_dict(saved["model"])
    return model


def alone(saved, _):
    model = Model()
    model.x.data.copy_(saved["model"]["x"])
    model.objective.load_state_dict(saved["objective"])
    return model


def pickled(saved, _):
    model, report = torch.load(io.BytesIO(saved["pickle"].numpy()), weights_only=False)
    assert report.steps == SAVED_AT
    return model


def distributed(route):
    def convert(saved, folder):
        dcp.save({key: saved[key] for key in ("model", "objective")}, checkpoint_id=folder)
        dcp_to_torch_save(folder, folder / "whole.pt")
        return route(torch.load(folder / "whole.pt"), None)

    return convert


ROUTES = {
    "inside a model": inside_a_model,
    "alone": alone,
    "pickled": pickled,
    "saved again": lambda saved, _: copy.deepcopy(pickled(saved, _)),
    "distributed, inside a model": distributed(inside_a_model),
    "distributed, alone": distributed(alone),
}


@pytest.fixture(scope="module", params=ROUTES)
def later(request, saved, tmp_path_factory):
    """Each term's weights after resuming, and those of the run that was not interrupted."""
    model = ROUTES[request.param](saved, tmp_path_factory.mktemp("checkpoint"))
    assert model.objective.weights == saved["weights"]
    report = model.objective.report()
    assert report.steps == SAVED_AT and [report[name].status for name in GOALS] == ["met"] * 3
    runs = released.train(model, range(SAVED_AT, SAVED_AT + MORE_STEPS)), saved["later"]
    return {name: [[step[name] for step in run] for run in runs] for name in saved["weights"]}


def test_goals_go_on_with_no_jolt(later):
    for name, multiplier in GOALS.items():
        assert later[name][0] == pytest.approx([multiplier] * MORE_STEPS, rel=0.1), name


def test_the_other_rules_go_on_as_they_would_have(later, saved):
    is_format_1 = saved["objective"]["format"] == 1
    for name in later.keys() - GOALS:
        ours, theirs = later[name]
        loses_a_measurement = is_format_1 and name.startswith("GradNorm")
        tolerance = 0.05 if loses_a_measurement else 1e-9
        # `Share` now averages over fewer steps, so it follows this run's ripple more closely.
        assert ours == pytest.approx(theirs, rel=0.1 if name == "Share" else tolerance), name


@pytest.mark.parametrize("is_pickled", [False, True])
def test_a_vector_goal_and_a_controller_go_on_with_no_jolt(is_pickled):
    saved = released.load(3)["elements"]
    if is_pickled:
        elements = torch.load(io.BytesIO(saved["pickle"].numpy()), weights_only=False)
    else:
        objective, controller, x = elements = released.make_elements()
        objective.load_state_dict(saved["states"][0])
        controller.load_state_dict(saved["states"][1])
        x.data.copy_(saved["states"][2])
    assert released.steer_elements(*elements, 0) == saved["weights"]
    assert [owner.report().steps for owner in elements[:2]] == [SAVED_AT] * 2
    for _ in range(MORE_STEPS):
        assert released.steer_elements(*elements, 1) == pytest.approx([1, 3, 2], rel=0.1)


def test_released_checkpoint_still_opens():
    saved = torch.load(Path(__file__).with_name("format_1.pt"))  # `bowl` after 600 steps
    run = steered(sp.Hold(1.0), start=1.0)
    run.objective.load_state_dict(saved)
    assert run.objective.report().steps == 600 and run.row.status == "met"
    assert run.train(100).weights == pytest.approx([1] * 100, rel=0.1)


@pytest.mark.parametrize("rule", [0.5, sp.AtLeast(1.0), sp.Share(0.5)], ids=repr)
def test_another_kind_of_rule_is_refused(rule):
    saved = torch.load(Path(__file__).with_name("format_1.pt"))
    with pytest.raises(ValueError, match="another kind of rule for 'goal'"):
        sp.Objective({"main": 1.0, "goal": rule}).load_state_dict(saved)


def test_the_rules_as_built_win():
    objective = sp.Objective({"main": 3.0, "goal": sp.AtMost(2.0, max_weight=0.1)})
    objective.load_state_dict(torch.load(Path(__file__).with_name("format_1.pt")))
    assert objective.weights == {"main": 3.0, "goal": 0.1}
    assert objective.metrics()["goal/target"] == 2


@pytest.mark.parametrize("form", ["model", "objective"])
@pytest.mark.parametrize("damage", [lambda x: x.float(), lambda x: x[: len(x) // 2]])
def test_cast_or_truncated_state_is_refused(form, damage, saved):
    model = Model()
    state = {key: damage(x) if x.numel() > 3 else x for key, x in saved[form].items()}
    before = model.objective.state_dict()
    with pytest.raises(ValueError, match="averaged, cast or truncated"):
        (model if form == "model" else model.objective).load_state_dict(state)
    assert_same_state(model.objective.state_dict(), before)


def test_packed_state_with_one_byte_changed_is_refused(saved):
    state = copy.deepcopy(saved["model"])
    packed = state["objective._extra_state"]
    packed[len(packed) // 2] ^= 1
    with pytest.raises(ValueError, match="averaged"):
        Model().load_state_dict(state)
