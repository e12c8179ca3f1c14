"""However a custom `autograd.Function` is written, a fault in it is laid at its `backward`."""

import pytest
import torch
from torch.autograd import Function

from setpoint.checks import check


def classic(factor):
    class Square(Function):
        @staticmethod
        def forward(ctx, x, unused=None):
            ctx.save_for_backward(x)
            return x.detach().square()

        @staticmethod
        def backward(ctx, grad):
            return factor * ctx.saved_tensors[0] * grad

    return Square


def with_setup_context(factor):
    class Square(Function):
        @staticmethod
        def forward(x):
            return x.detach().square()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return factor * ctx.saved_tensors[0] * grad

    return Square


def decorated(factor):
    class Square(classic(factor)):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, *tensors):
            ctx.save_for_backward(*tensors)
            with torch.enable_grad():
                return tensors[0].detach().square()

    return Square


@pytest.mark.parametrize("make", [classic, with_setup_context, decorated])
def test_functions_that_share_a_forward_are_told_apart(make):
    right, wrong = make(2).apply, make(3).apply
    pred, target = torch.randn(2, 4, 6)
    assert check(lambda p, t: right(p - t).mean(), pred, target).ok
    (error,) = check(lambda p, t: wrong(p - t).mean(), pred, target).errors
    assert error.message.startswith("`Square.backward` is not the derivative")
