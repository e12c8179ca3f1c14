"""Reads `at=`, which says where gradients are measured."""

from collections.abc import Iterable

from torch import Tensor, nn

At = nn.Module | Tensor | Iterable[nn.Module | Tensor] | None
REMEDY = "Pass at=output with the model's output, or a layer that the terms depend on."


class ModelOutputs(tuple):
    """An adapter's `at`, for a user who cannot give one. Rules then find a place as goals do."""


def tensors_in(at: At) -> list[Tensor]:
    """The distinct tensors of `at` that require grad. A module stands for its parameters."""
    given: list[Tensor] = []
    is_several = isinstance(at, Iterable) and not isinstance(at, Tensor | nn.Module | str)
    for item in at if is_several else [at]:  # type: ignore[union-attr]
        if not isinstance(item, Tensor | nn.Module):
            kind = "None" if item is None else type(item).__name__
            raise (ValueError if at is None else TypeError)(
                "at must be the tensors or modules where gradients are measured, got "
                f"{f'{type(at).__name__} of {kind}' if is_several else kind}. {REMEDY}"
            )
        given += item.parameters() if isinstance(item, nn.Module) else [item]
    if any(hasattr(x, "full_tensor") for x in given):
        raise TypeError(
            "at must hold ordinary tensors, got a sharded one (a DTensor). Under FSDP, pass "
            "at=output with the model's output."
        )
    if tensors := {id(x): x for x in given if x.requires_grad}:
        return list(tensors.values())
    received = "only detached or frozen ones" if given else "none (a generator works only once)"
    raise ValueError(f"at must hold a tensor that requires grad, got {received}. {REMEDY}")
