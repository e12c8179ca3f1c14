"""Each private torch name in `setpoint._torch` still exists, and still means what it did."""

import importlib.metadata
import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn

import setpoint as sp
from setpoint import _torch


def run_python(source):
    subprocess.run([sys.executable, "-c", textwrap.dedent(source)], check=True)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        Double.saw_batched = _torch.is_legacy_batched(grad)
        return 2 * grad


@pytest.mark.parametrize("constant", [name for name in vars(_torch) if name.isupper()])
def test_the_name_is_found(constant):
    assert _torch.find(getattr(_torch, constant)) is not None


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap, torch.func.jacfwd])
def test_transforms_are_seen(transform):
    seen = []
    transform(lambda x: (seen.append(_torch.are_transforms_active()), x.sum())[1])(torch.ones(2))
    assert seen == [True]
    assert not _torch.are_transforms_active()


@pytest.mark.parametrize("batched", [False, True])
def test_batched_gradients_are_seen(batched):
    x = torch.ones(2, requires_grad=True)
    upstream = torch.eye(2) if batched else torch.ones(2)
    torch.autograd.grad(Double.apply(x), x, upstream, is_grads_batched=batched)
    assert Double.saw_batched is batched


def test_the_version_counter_counts_writes_through_views():
    x = torch.ones(3)
    before = _torch.version_counter(x)
    x[:2].mul_(1)
    assert _torch.version_counter(x) == before + 1


def test_a_view_knows_its_base():
    x = torch.ones(2, 3)
    assert _torch.view_base(x[0][1:]) is x
    assert _torch.view_base(x) is None


def test_a_custom_forward_is_seen():
    class Asks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + _torch.is_in_custom_forward()

    assert Asks.apply(torch.zeros(())) == 1
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not _torch.is_in_custom_forward()


def test_a_dispatch_mode_sees_which_operators_write():
    seen = []

    class Watch(_torch.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(_torch.is_mutating(func))
            return func(*args, **(kwargs or {}))

    x = torch.ones(2)
    with Watch():
        torch.add(x, x), x.add_(x), torch.add(x, x, out=x)
    assert seen == [False, True, True]


def test_importing_loads_neither_the_checker_nor_the_compiler():
    run_python("""
        import sys, torch, setpoint as sp
        assert "setpoint.checks" not in sys.modules and not sp._torch.is_compiler_loaded()
        assert "check" in dir(sp) and sp.checks.check is sp.check
        torch.compile(torch.sin, backend="eager")
        assert sp._torch.is_compiler_loaded()
    """)


def test_the_version_is_the_installed_one():
    assert sp.__version__ == importlib.metadata.version("setpoint")


def test_without_the_private_names_it_works_and_says_what_it_lost():
    run_python("""
        import pytest, torch, torch._dynamo
        del torch._C._functorch.is_legacy_batchedtensor
        del torch.utils._python_dispatch.TorchDispatchMode
        import setpoint as sp

        x, labels = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 1, 2, 0])
        with pytest.warns(sp.SetpointWarning, match="is_legacy_batchedtensor"):
            sp.losses.dice_loss(x, labels).backward()
        p, y = x.softmax(1), torch.eye(3)[labels]
        dice = 1 - (2 * (p * y).sum(0) / (p + y).sum(0)).mean()
        assert torch.allclose(x.grad, torch.autograd.grad(dice, x)[0], atol=1e-6)

        report = sp.check(lambda pred, target: (pred - target).norm().sqrt(), x, torch.ones(4, 3))
        assert [item.code for item in report.skipped if item.crashed] == ["wrong-gradient"], report
        assert "nonfinite" in {item.code for item in report.findings}, report
    """)


def test_only_torchs_own_nodes_are_built_in():
    x = torch.ones(2, requires_grad=True)
    view = x.clone()
    view[0].relu_()
    copies = [x.double(), x.clone(), x[...]]
    assert {_torch.builtin_node_name(y.grad_fn) for y in copies} == _torch.copy_nodes
    assert _torch.builtin_node_name(view.grad_fn) == "CopySlices"
    assert _torch.builtin_node_name(x.sin().grad_fn.next_functions[0][0]) == "AccumulateGrad"
    assert _torch.builtin_node_name(Double.apply(x).grad_fn) is None
    assert _torch.node_function(Double.apply(x).grad_fn) is Double


@pytest.mark.parametrize("name", sorted(x for x in _torch.wrappers if x.startswith("torch.")))
def test_a_wrapper_is_where_it_was(name):
    module, _, attribute = name.rpartition(".")
    function = _torch.find(f"{module}:{attribute}")
    assert issubclass(function, torch.autograd.Function) and function.__module__ == module


def test_a_node_knows_its_gradients_and_its_age():
    x = torch.ones(3, 2, dtype=torch.float64, requires_grad=True)
    first = x.split(2)[0]
    found = [(y.shape, y.dtype, y.device) for y in _torch.gradient_metadata(first.grad_fn)]
    assert found == [([2, 2], x.dtype, x.device), ([1, 2], x.dtype, x.device)]
    assert _torch.sequence_number(first.sin().grad_fn) > _torch.sequence_number(first.grad_fn)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(None, y)
        return x * y


@pytest.mark.parametrize("operation", [torch.mul, lambda x, y: x[y.long()], Product.apply])
def test_saved_tensors_are_shown_unless_they_have_hooks(operation):
    x, y, calls = torch.ones(2, requires_grad=True), torch.ones(2), []
    result = operation(x, y)
    assert any(saved.tolist() == [1, 1] for saved in _torch.saved_tensors(result.grad_fn))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: calls.append(x)):
        result = operation(x, y)
    assert _torch.saved_tensors(result.grad_fn) is None
    assert not calls


def test_python_that_is_called_from_cpp_is_stopped():
    calls, tracer = [], sys.gettrace()
    assert _torch.call_without_python(torch.ones, 2).tolist() == [1, 1]
    with pytest.raises(_torch.PythonCalledError):
        _torch.call_without_python(torch.ones(2).apply_, lambda x: calls.append(x))
    assert not calls and sys.gettrace() is tracer


def test_a_compiled_node_is_seen():
    torch.compiler.reset()
    x = torch.ones(2, requires_grad=True)
    assert _torch.is_compiled_node(torch.compile(torch.sin, backend="aot_eager")(x).grad_fn)
    assert not any(_torch.is_compiled_node(y.grad_fn) for y in (x.sin(), Double.apply(x)))


def test_a_split_shows_its_axis_and_where_each_part_begins():
    x = torch.ones(6, 6, requires_grad=True)
    nodes = [parts[0].grad_fn for parts in (x.unbind(-1), x.chunk(3, 1), x.split([1, 4, 1]))]
    assert {_torch.builtin_node_name(node) for node in nodes} == _torch.split_nodes
    assert [_torch.split_place(node, 2) for node in nodes] == [(-1, 2), (1, 4), (0, 5)]


def test_autocast_is_switched_off():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        with _torch.without_autocast():
            assert (x @ x).dtype is torch.float32
        assert (x @ x).dtype is torch.bfloat16


def test_a_replica_is_seen():
    module = nn.Identity()
    assert _torch.is_replica(module._replicate_for_data_parallel())
    assert not _torch.is_replica(module)
