"""Random inputs. Each function returns a loss's arguments, and the leaves among them."""

import torch
from torch import nn


def _noise(shape, device, requires_grad=False):
    return torch.rand(shape, device=device).requires_grad_(requires_grad)


def images(shape, holes, device):
    target = _noise(shape, device)
    pred = (0.8 * target + 0.2 * _noise(shape, device)).requires_grad_()
    return (pred, target, *([_noise(shape, device) > holes] if holes else [])), [pred]


def one_image(shape, holes, device):
    image = _noise(shape, device, requires_grad=True)
    return (image,), [image]


def two_views(shape, holes, device):
    views = [_noise(shape, device, requires_grad=True) for _ in range(2)]
    return (views, _noise(shape, device)), views


def depths(shape, holes, device):
    pred, target = (0.5 + 9 * _noise(shape, device) for _ in range(2))
    return (pred.requires_grad_(), target * (_noise(shape, device) > holes)), [pred]


def confident_depths(shape, holes, device):
    arguments, leaves = depths(shape, holes, device)
    confidence = (1 + _noise(shape, device)).requires_grad_()
    return (*arguments, confidence), [*leaves, confidence]


def depth_and_image(shape, holes, device):
    (pred, _), leaves = depths(shape, holes, device)
    return (pred, _noise((shape[0], 3, *shape[2:]), device)), leaves


def classes(shape, holes, device):
    logits = torch.randn(shape, device=device, requires_grad=True)
    labels = torch.randint(shape[1], logits[:, 0].shape, device=device)
    return (logits, labels.where(_noise(labels.shape, device) >= holes, -100)), [logits]


def binary(shape, holes, device):
    logits = torch.randn(shape, device=device, requires_grad=True)
    return (logits, (_noise(shape, device) > 0.7).float()), [logits]


def soft(shape, holes, device):
    logits = torch.randn(shape, device=device, requires_grad=True)
    return (logits, torch.randn(shape, device=device).softmax(1)), [logits]


def vectors(shape, holes, device):
    pred, target = (torch.randn(shape, device=device) for _ in range(2))
    return (pred.requires_grad_(), target, _noise(pred[:, 0].shape, device) > holes), [pred]


def confident_points(shape, holes, device):
    pred, target = (torch.randn(shape, device=device) for _ in range(2))
    leaves = [pred.requires_grad_(), (1 + _noise(shape[:-1], device)).requires_grad_()]
    return (pred, target, leaves[1], _noise(shape[:-1], device) > holes), leaves


def model(shape, holes, device):
    layers, *sides = shape
    network = nn.Sequential(*[nn.Linear(*sides, device=device) for _ in range(layers)])
    return (network,), list(network.parameters())
