"""Ways to see a loss misbehave without the checker.

A trigger takes a loss and its batch. An `edit` takes the batch and returns other arguments.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def unchanged(*batch):
    return batch


def _as_leaves(batch):
    return tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(t.requires_grad), batch)


def _predictions(batch):
    return [t for t in tree_leaves(batch) if isinstance(t, torch.Tensor) and t.requires_grad]


def gradients(loss, *batch):
    """The gradient of each input that requires one, with zeros where none arrives."""
    batch = _as_leaves(batch)
    value, predictions = loss(*batch), _predictions(batch)
    if not value.requires_grad:
        return [torch.zeros_like(prediction) for prediction in predictions]
    return torch.autograd.grad(value.sum(), predictions, materialize_grads=True)


def nonfinite_on(edit):
    def trigger(loss, *batch):
        batch = edit(*batch)
        return not all(t.isfinite().all() for t in (loss(*batch), *gradients(loss, *batch)))

    return trigger


def raises_on(edit, error, text):
    def trigger(loss, *batch):
        batch = edit(*batch)
        try:
            loss(*batch)
        except error as raised:
            return text in str(raised)
        return False

    return trigger


def changes_with(edit):
    """For an edit that should leave the value as it is."""
    return lambda loss, *batch: not torch.allclose(loss(*batch), loss(*edit(*batch)), atol=1e-6)


def stays_high_on(edit):
    """For an edit that makes the prediction perfect, in a loss whose minimum is 0."""
    return lambda loss, *batch: loss(*edit(*batch)).abs() > 1e-3


def rises_on(edit):
    """For an edit that makes the prediction better."""
    return lambda loss, *batch: loss(*edit(*batch)) > loss(*batch)


def leaves_a_prediction_untrained(loss, *batch):
    return any(gradient.abs().max() < 1e-7 for gradient in gradients(loss, *batch))


def perfect(prediction, target, *rest):
    return target.clone().reshape(prediction.shape).requires_grad_(), target, *rest


def all_masked(*batch):
    """For a batch that ends in its mask, or in labels whose padding is 0."""
    return *batch[:-1], torch.zeros_like(batch[-1])


def repeated(*batch):
    return tree_map_only(torch.Tensor, lambda t: torch.cat([t, t]), batch)


def on_meta(*batch):
    """Stands in for a GPU: the meta device also refuses to mix with CPU tensors."""
    return tree_map_only(torch.Tensor, lambda t: t.to("meta"), batch)
