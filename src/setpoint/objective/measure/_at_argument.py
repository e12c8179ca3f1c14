"""Reads `at=`, which says where gradients are measured."""

from collections.abc import Iterable

from torch import Tensor, nn

At = Tensor | Iterable[Tensor] | None
AtOrModules = nn.Module | Tensor | Iterable[nn.Module | Tensor] | None


def tensors_for_goals(at: At) -> list[Tensor]:
    """Goals can do without `at`, so nothing is refused."""
    return [x for x in _listed(at) if isinstance(x, Tensor)]


def tensors_for_rules(at: At) -> list[Tensor]:
    """Where `Share` and `GradNorm` measure."""
    remedy = "Call objective(terms, at=output) with the model's output, or at=layer.parameters()."
    given = _listed(at)
    for item in given:
        if not isinstance(item, Tensor):
            raise (ValueError if at is None else TypeError)(
                "at must be a tensor or several, where Share and GradNorm measure gradients, got "
                f"{_describe(item, at)}. {remedy}"
            )
        if hasattr(item, "full_tensor"):
            raise TypeError(
                "at must hold ordinary tensors, got a sharded one (a DTensor). Under FSDP, call "
                "objective(terms, at=output) with the model's output."
            )
    return _differentiable(given, remedy)


def tensors_for_comparison(at: AtOrModules) -> list[Tensor]:
    """Where `Objective.gradients` measures. A module stands for its parameters."""
    remedy = "Leave it out, or pass a module, its parameters, or a tensor that the terms depend on."
    given: list[Tensor] = []
    for item in _listed(at):
        if not isinstance(item, Tensor | nn.Module):
            raise TypeError(f"at must be modules or tensors, got {_describe(item, at)}. {remedy}")
        given += item.parameters() if isinstance(item, nn.Module) else [item]
    return _differentiable(given, remedy)


def _listed(at: AtOrModules) -> list:
    is_several = isinstance(at, Iterable) and not isinstance(at, Tensor | str)
    # A `Sequential` is one module, but a `ParameterList` is several tensors.
    is_several &= not isinstance(at, nn.Module) or isinstance(at, nn.ParameterList)
    return list(at) if is_several else [at]  # type: ignore[arg-type]


def _differentiable(given: list[Tensor], remedy: str) -> list[Tensor]:
    """The distinct tensors that require grad. There must be one."""
    if tensors := {id(x): x for x in given if x.requires_grad}:
        return list(tensors.values())
    received = "only detached or frozen ones" if given else "none (a generator works only once)"
    raise ValueError(f"at must hold a tensor that requires grad, got {received}. {remedy}")


def _describe(item: object, at: object) -> str:
    kind = "None" if item is None else type(item).__name__
    return kind if item is at else f"{type(at).__name__} of {kind}"
