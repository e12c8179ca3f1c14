"""What a goal's measurement finds: the engine's norms where it can see, and NaN where not."""

import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.measure.models import MODELS, Counted, engine_norm, goal_gradients, mlp, two_losses


def norms(main, goal, at=()):
    return goal_gradients([(main, 1.0)], [goal], at)[:2, 0].tolist()


def expected(main, goal, tensors, rel=1e-5):
    tensors = tensors if isinstance(tensors, torch.Tensor) else list(tensors)
    return pytest.approx([engine_norm(goal, tensors), engine_norm(main, tensors)], rel=rel)


def is_unseen(found):
    return all(map(math.isnan, found))


@pytest.fixture
def model():
    return mlp()


@pytest.fixture
def x():
    return torch.randn(32, 6)


@pytest.mark.parametrize(("dtype", "rel"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize("build", MODELS)
def test_the_norms_are_the_engines(build, dtype, rel):
    model, run = build()
    if dtype is torch.float64:
        model.double()
    main, goal = two_losses(run())
    assert norms(main, goal) == expected(main, goal, model.parameters(), rel)


def test_main_terms_are_weighted_and_each_goal_has_its_own_parameters(model, x):
    hidden = model[:2](x)
    first, second = two_losses(model[2](hidden))
    goals = [hidden.abs().mean(), model[2].weight.square().sum(), second]
    found = goal_gradients([(first, 3.0), (second, -0.5), (x.sum(), 1.0)], goals)
    reached = [model[0].parameters(), [model[2].weight], model.parameters()]
    for column, goal, parameters in zip(found.T, goals, reached, strict=True):
        assert column[:2].tolist() == expected(3 * first - 0.5 * second, goal, parameters)


def test_a_goals_own_head_is_left_out(model, x):
    output = model(x)
    main, goal = output.square().mean(), nn.Linear(6, 1)(output).mean()
    assert norms(main, goal) == expected(main, goal, model.parameters())


def test_losses_that_share_nothing_have_their_whole_norms():
    a, b = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(9))
    assert norms(a.sum(), 2 * b.sum()) == [6, 2]


def test_a_detached_loss_has_a_norm_of_0():
    a = nn.Parameter(torch.ones(4))
    assert norms(a.sum(), a.sum().detach()) == [0, 2]
    assert norms(a.sum().detach(), a.sum()) == [2, 0]
    assert goal_gradients([], [a.sum()])[:2, 0].tolist() == [2, 0]


def test_plain_tensors_count_only_for_a_goal_that_reaches_no_parameter():
    a, b = torch.ones(4, requires_grad=True), nn.Parameter(torch.ones(9))
    assert norms(a.sum(), 3 * a.sum()) == [6, 2]
    assert norms(a.sum() + b.sum(), 3 * (a.sum() + b.sum())) == [9, 3]
    assert norms(2 * a.sum() + b.sum(), a.sum()) == [2, 4]


def test_a_large_gradient_keeps_its_precision():
    weight, slope = nn.Parameter(torch.zeros(2000, 2000)), 1 + torch.rand(2000, 2000)
    loss = (weight * slope).sum()
    assert norms(loss, loss) == pytest.approx([slope.double().norm().item()] * 2, rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_autocast_in_any_units(model, x, dtype, unit):
    wanted = expected(*(unit * loss for loss in two_losses(model(x))), model.parameters(), 0.02)
    with torch.autocast("cpu", dtype):
        assert norms(*(unit * loss for loss in two_losses(model(x).float()))) == wanted


class Several(torch.autograd.Function):
    forward = staticmethod(lambda _, *tensors: tuple(x.clone() for x in tensors))
    backward = staticmethod(lambda _, *gradients: gradients)


def test_offloaded_errors_whose_mean_is_taken_are_not_taken_for_outputs(model, x):
    with torch.autograd.graph.save_on_cpu():
        output = model(x)
        assert is_unseen(norms(output.square().mean(), (1000 * output).abs().mean()))


class TestFrontier:
    @pytest.fixture(params=["function", "checkpoint", "reentrant", "offload", "compile"])
    def hide(self, request):
        def offloaded(module, x):
            with torch.autograd.graph.save_on_cpu():
                return module(x)

        def in_function(module, x):
            outputs = module(x)
            return (
                Several.apply(*outputs)
                if isinstance(outputs, tuple)
                else Counted.apply(outputs, [])
            )

        torch.compiler.reset()
        return {
            "function": in_function,
            "checkpoint": lambda module, x: checkpoint(module, x, use_reentrant=False),
            "reentrant": lambda module, x: checkpoint(
                module, x.requires_grad_(), use_reentrant=True
            ),
            "offload": offloaded,
            "compile": lambda module, x: torch.compile(module, backend="aot_eager")(x),
        }[request.param]

    def test_a_hidden_model_is_measured_at_its_output(self, hide, model, x):
        output = hide(model, x)
        main, goal = two_losses(output)
        assert norms(main, goal) == expected(main, goal, output)

    def test_the_parameters_in_front_of_it_count_too(self, hide, model, x):
        features = hide(model[:2], x)
        main, goal = two_losses(model[2](features))
        assert norms(main, goal) == expected(main, goal, [features, *model[2].parameters()])

    def test_decay_in_the_main_loss_does_not_stand_for_its_gradient(self, hide, model, x):
        features = model[:2](x)
        output, penalty = hide(model[2], features), model[0].weight.square().sum()
        main, goal = two_losses(output)
        assert is_unseen(norms(main, penalty))
        assert is_unseen(norms(main + 1e-6 * penalty, penalty))
        assert is_unseen(norms(main, goal + penalty))
        assert norms(main + penalty, goal) == expected(main, goal, output)

    def test_a_part_that_is_hidden_in_one_loss_only(self, hide, model, x):
        output = model(x)
        seen, hidden = output.square().mean(), hide(nn.Tanh(), output).mean()
        assert is_unseen(norms(hidden, seen))
        for other in hidden, hidden + 1e-6 * seen:
            assert is_unseen(norms(seen, other))

    def test_an_inner_state_is_compared_with_the_last_one(self, hide, model, x):
        inner = hide(model[:2], x)
        last = hide(model[2], inner)
        main, goal = last.square().mean(), inner.abs().mean()
        found = norms(main, goal)
        assert found == pytest.approx([inner.numel() ** -0.5, engine_norm(main, last)], rel=1e-5)

    def test_two_outputs_of_one_block_are_measured_each_at_its_own(self, hide, model, x):
        first, second = hide(lambda x: (x.sin(), x[:, :2].exp()), model(x))
        main, goal = first.square().mean(), second.square().sum()
        assert norms(main, goal) == pytest.approx(
            [engine_norm(goal, second), engine_norm(main, first)], rel=1e-5
        )

    def test_losses_from_inside_hidden_code_are_not_taken_for_outputs(self, hide, model, x):
        assert is_unseen(norms(*hide(lambda x: two_losses(model(x)), x)))

    def test_only_whole_gradients_count_where_the_main_loss_has_a_bypass(self, hide, model, x):
        code = model[:2](x)
        main, goal = two_losses(model[2](hide(nn.Tanh(), code)))
        main = main + code.square().mean()
        assert norms(main, goal) == expected(main, goal, model[2].parameters())


def test_one_hidden_goal_does_not_change_another(model, x):
    output = model(x)
    main, goal = two_losses(output)
    found = goal_gradients([(main, 1.0)], [Counted.apply(output, []).mean(), goal])
    assert is_unseen(found[:2, 0])
    assert found[:2, 1].tolist() == expected(main, goal, model.parameters())


def test_at_is_used_by_the_goals_that_reach_it(model, x):
    output = model(x)
    main, goal = two_losses(output)
    penalty = model[0].weight.square().sum()
    assert norms(main, goal, [output.double(), x]) == expected(main, goal, output)
    assert norms(main, penalty, [output]) == expected(main, penalty, model[0].weight)


def test_at_opens_no_frontier(model, x):
    calls = []
    output = Counted.apply(model(x), calls)
    main, goal = two_losses(output)
    assert norms(main, goal, list(model.parameters())) == expected(main, goal, output)
    assert not calls


@pytest.mark.parametrize("free", ["storage", "shape"])
@pytest.mark.parametrize("in_place", [False, True])
def test_freed_parameters_are_not_read(model, x, free, in_place):
    scale = nn.Parameter(torch.ones(6), requires_grad=False)
    output = model(x) * scale
    if in_place:
        output[0].mul_(scale)
    main, goal = two_losses(output)
    wanted = expected(main, goal, output)
    if free == "storage":
        scale.untyped_storage().resize_(0)
    else:
        scale.data = torch.empty(0)
    assert norms(main, goal) == wanted


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("how", ["unbind", "chunk", "uneven"])
def test_goals_that_are_parts_of_one_tensor(model, x, how, dim):
    output = model(x[:6])
    parts = {
        "unbind": output.unbind(dim),
        "chunk": output.chunk(4, dim),
        "uneven": output.split([1, 0, 3, 2], dim),
    }[how]
    main = output.square().mean()
    for goal in parts[0].exp().sum(), parts[-1].exp().sum() - parts[0].sum():
        assert norms(main, goal) == expected(main, goal, model.parameters())


def test_a_float16_bias_that_adds_up_a_million_elements():
    bias, scale = (nn.Parameter(torch.ones(1, dtype=torch.float16)) for _ in range(2))
    image = torch.full((4, 1, 480, 640), 3.0, dtype=torch.float16)
    output = torch.conv2d(image, scale.view(1, 1, 1, 1), bias).float()
    assert norms(output.mean(), 2 * output.mean()) == pytest.approx([40**0.5, 10**0.5], rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("hidden", [False, True])
def test_the_checksum_shows_the_least_move_of_the_goals_parameters(model, dtype, hidden):
    model.to(dtype)

    def checksum():
        features = model[:2](torch.randn(4, 6, dtype=dtype))
        features = Counted.apply(features, []) if hidden else features
        return goal_gradients([(model[2](features).sum(), 1.0)], [features.sum()])[2].item()

    before = checksum()
    model[2].weight.data.add_(1)
    assert checksum() == before
    element = model[0].weight.data[3, 3]
    element.copy_(element.nextafter(element + 1))
    assert abs(checksum() - before) >= 1


def test_an_input_does_not_stand_for_the_parameters_that_a_checkpoint_hides(model, x):
    main, goal = two_losses(checkpoint(model, x.requires_grad_(), use_reentrant=True))
    assert goal_gradients([(main, 1.0)], [goal])[2].isnan()
