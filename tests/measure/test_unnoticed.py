"""A goal's measurement changes no gradient, and none of the user's code can tell that it ran."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.measure.models import MODELS, Counted, assert_unnoticed, goal_gradients, mlp, two_losses


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("build", MODELS)
def test_gradients_buffers_and_random_state_are_the_same_bit_for_bit(build, autocast):
    if autocast and build.__name__ in ("complex_numbers", "recurrent"):
        pytest.skip("not every CPU runs this model in bfloat16")
    assert assert_unnoticed(lambda _: build(), autocast=autocast).isfinite().all()


def hooked(calls):
    model = mlp()

    def note(name):
        return lambda *_: calls.append(name)

    model[2].register_full_backward_hook(note("module"))
    model[2].register_full_backward_pre_hook(note("before module"))
    model[0].weight.register_hook(note("parameter"))
    model[0].weight.register_post_accumulate_grad_hook(note("accumulated"))

    def run():
        hidden = model[0](torch.randn(8, 6))
        hidden.retain_grad()
        hidden.register_hook(lambda _: calls.append(("retained", hidden.grad)))
        hidden.grad_fn.register_hook(note("node"))
        hidden.grad_fn.register_prehook(note("before node"))
        output = model[1:](hidden)
        torch.autograd.graph.register_multi_grad_hook([hidden, output], note("both"))
        return output

    return model, run


def test_no_hook_fires_and_the_pass_still_gets_to_the_parameters():
    found = assert_unnoticed(hooked)
    torch.manual_seed(0)
    main, goal = two_losses(mlp()(torch.randn(8, 6)))
    assert_close(found, goal_gradients([(main, 1.0)], [goal]))


class DoubleInPlace(Counted):
    @staticmethod
    def forward(ctx, x, calls):
        ctx.calls, ctx.slope = calls, torch.full_like(x, 2)
        ctx.mark_dirty(x)
        return x.mul_(2)


def noting_hooks(calls):
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: calls.append("pack") or x.detach(), lambda x: calls.append("unpack") or x
    )


def function(block, x, calls):
    return Counted.apply(block(x), calls)


def function_on_a_view(block, x, calls):
    output = block(x).clone()
    DoubleInPlace.apply(output[0], calls)
    return output


def checkpointed(block, x, calls):
    return checkpoint(block, x, use_reentrant=False, preserve_rng_state=False)


def reentrant(block, x, calls):
    return checkpoint(block, x, use_reentrant=True, preserve_rng_state=False)


def offloaded(block, x, calls):
    with noting_hooks(calls):
        return block(x)


def offloaded_on_a_view(block, x, calls):
    output = block(x).clone()
    with noting_hooks(calls):
        output[0].relu_()
    return output


def compiled(block, x, calls):
    return torch.compile(block.forward, backend="aot_eager")(x)


@pytest.mark.parametrize(
    "wrap",
    [
        function,
        function_on_a_view,
        checkpointed,
        reentrant,
        offloaded,
        offloaded_on_a_view,
        compiled,
    ],
)
def test_what_may_not_be_repeatable_runs_only_once(wrap):
    def build(calls):
        block = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Tanh())
        block.register_forward_pre_hook(lambda *_: calls.append("forward"))
        model = nn.Sequential(nn.Linear(6, 6), block, nn.Linear(6, 6))
        return model, lambda: model[2](wrap(block, model[0](torch.randn(8, 6)), calls))

    torch.compiler.reset()
    if wrap in (function_on_a_view, offloaded_on_a_view):
        torch.manual_seed(0)
        main, goal = two_losses(build(calls := [])[1]())
        before = list(calls)
        with pytest.raises(RuntimeError, match="in-place operation on a view"):
            goal_gradients([(main, 1.0)], [goal])
        assert calls == before
    else:
        assert_unnoticed(build)


def test_a_flop_counter_and_saved_tensor_hooks_around_it_see_nothing():
    main, goal = two_losses(mlp()(torch.randn(8, 6)))
    with FlopCounterMode(display=False) as counter, noting_hooks(calls := []):
        found = goal_gradients([(main, 2.0)], [goal])
    assert (counter.get_total_flops(), calls) == (0, [])
    assert found.isfinite().all()


def test_a_tensor_subclass_sees_nothing():
    calls = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    output = mlp()(torch.randn(8, 6).as_subclass(Watched))
    main, goal = two_losses(output.as_subclass(torch.Tensor))
    calls.clear()
    assert goal_gradients([(main, 2.0)], [goal]).isfinite().all()
    assert not calls
