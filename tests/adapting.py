"""Comparing an adapted model with its images alone, and small models to do it with."""

import copy

import torch
from torch import nn

from oracle import assert_close, random_images
from torchragged import RaggedBatch
from torchragged._adapt import trees

SIZES = [(6, 9), (8, 5), (4, 4), (7, 10)]
# One image, equal sizes, one side equal, as many images as channels, and a first image of 1x1.
LATER_SIZES = [[(5, 7)], [(6, 6)] * 2, [(5, 4), (5, 8)], SIZES[:3], [(1, 1), (12, 3), *SIZES]]


def batch(sizes=SIZES, channels=3, dtype=torch.float64):
    return RaggedBatch.from_images(random_images(sizes, channels, dtype))


def conv(inputs=3, outputs=3):
    return nn.Conv2d(inputs, outputs, 3, padding=1).double()


def ramp(x):
    """Needs a real int, so that whatever calls it runs for each image."""
    return x + torch.arange(x.shape[-1], dtype=x.dtype) / 10


class Model(nn.Module):
    """A module from a function of `self` and the arguments, and its members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def _around(self, x):
    return ramp(self.child(ramp(x)))


def around(child):
    """Code for each image on both sides of a child."""
    return Model(_around, child=child)


def packed(adapted):
    return {entry.name for entry in adapted.report() if entry.packed}


def reason(adapted, name):
    (found,) = {entry.reason for entry in adapted.report() if entry.name == name}
    return found


def _pairs(joined, alone):
    """Each tensor that an image got alone, with its part of the joined result."""
    first = alone[0]
    if isinstance(first, torch.Tensor) and first.dim() == 0:
        yield joined, torch.stack(alone).mean()
    elif isinstance(first, torch.Tensor):
        assert len(joined) == len(alone)
        yield from zip(joined, alone if isinstance(joined, list) else [own[0] for own in alone])
    elif isinstance(first, list) and len(first) == 1 and isinstance(first[0], dict):
        for entry, own in zip(joined, alone, strict=True):
            assert entry.keys() == own[0].keys()
            yield from zip(entry.values(), own[0].values())
    elif trees.branches(first) is not None:
        assert type(joined) is type(first)
        assert trees.branches(joined).keys() == trees.branches(first).keys()
        for key, part in trees.branches(joined).items():
            yield from _pairs(part, [trees.branches(own)[key] for own in alone])


def assert_as_alone(adapted, model, x, split=None, tolerance=None, **shared):
    """Results, and the gradients of the parameters and the images. Returns the result."""
    split, x = split or {}, x.detach().requires_grad_()
    images = [image.detach().clone().requires_grad_() for image in x]
    alone = []
    for index, image in enumerate(images):
        own = {name: copy.deepcopy(value[index : index + 1]) for name, value in split.items()}
        alone.append(model(image[None].clone(), **own, **shared))
    result = adapted(x.clone(), **split, **shared)
    pairs = list(_pairs(result, alone))
    assert pairs
    losses = [0, 0]
    for ours, theirs in pairs:
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if theirs.numel():
            assert_close(ours, theirs, tolerance)
        if theirs.requires_grad:
            weight = torch.randn_like(theirs)
            losses = [losses[0] + (ours * weight).sum(), losses[1] + (theirs * weight).sum()]
    if isinstance(losses[1], torch.Tensor):
        weights = list(model.parameters()) if isinstance(model, nn.Module) else []
        found = []
        for loss in losses:
            loss.backward()
            found.append([torch.zeros_like(w) if w.grad is None else w.grad for w in weights])
            for weight in weights:
                weight.grad = None
        if weights:  # Together, since some are zero but for rounding.
            assert_close(*[torch.cat([g.flatten() for g in grads]) for grads in found], tolerance)
        for ours, image in zip(x.grad, images):
            assert_close(ours, image.grad, tolerance)
    return result
