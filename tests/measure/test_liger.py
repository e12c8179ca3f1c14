"""Liger's kernels overwrite what they saved, so a second backward pass spoils the real one."""

import importlib.util
import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn

import setpoint as sp

RULES = {"goal": lambda: sp.AtMost(0.1), "Share": lambda: sp.Share(0.5), "gradients": lambda: 0.5}


def real_gradient(kernel, way):
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    torch.manual_seed(0)
    model, x = nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), torch.randn(4, 8)
    hidden = LigerSiLUMulFunction.apply(model[0](x), model[1](x))
    if kernel == "swiglu":
        main = model[2](hidden).square().mean()
    else:
        main = LigerFusedLinearCrossEntropyFunction.apply(hidden, model[2].weight, torch.arange(4))[
            0
        ]
    terms = {"main": main, "size": hidden.abs().mean()}
    if way is not None:
        objective = sp.Objective({"main": 0.5, "size": RULES[way]()})
        try:
            objective.gradients(terms) if way == "gradients" else objective(terms, at=model)
        except RuntimeError as error:
            # The fused loss leaves no tensor that both terms can be measured at.
            assert kernel == "cross-entropy" and way != "goal" and "`at`" in str(error)
    (0.5 * main + 0.1 * terms["size"]).backward()
    return [p.grad for p in model.parameters()]


def test_the_real_gradient_is_the_same_bit_for_bit():
    if importlib.util.find_spec("liger_kernel") is None:
        pytest.skip("needs Liger-Kernel")
    # Triton reads this when it is imported.
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


def pass_floats_as_compiled_kernels_get_them():
    """Triton's interpreter leaves a float argument as it is, and SwiGLU calls `.to` on one."""
    from triton.runtime import interpreter

    class Float(float):
        def to(self, dtype):
            return float(self)

    convert = interpreter._implicit_cvt
    interpreter._implicit_cvt = lambda x: Float(x) if type(x) is float else convert(x)


if __name__ == "__main__":
    pass_floats_as_compiled_kernels_get_them()
    warnings.simplefilter("error", sp.SetpointWarning)
    for kernel in "swiglu", "cross-entropy":
        expected = real_gradient(kernel, None)
        for way in RULES:
            torch.testing.assert_close(real_gradient(kernel, way), expected, rtol=0, atol=0)
