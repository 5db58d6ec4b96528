"""Runs a function on RaggedBatches and on each image alone, and compares the two."""

import copy

import torch

from oracle import assert_close, random_images
from torchragged import RaggedBatch

SIZES = [(5, 7), (4, 4), (9, 6)]


def batch(sizes=SIZES, channels=4, dtype=torch.float64):
    return RaggedBatch.from_images(random_images(sizes, channels, dtype))


def leaves(tree):
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, (tuple, list)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def _gradients(outputs, cotangents, inputs):
    pairs = [pair for pair in zip(outputs, cotangents) if pair[0].requires_grad]
    if not pairs:
        return [None] * len(inputs)
    roots, grads = zip(*pairs)
    return torch.autograd.grad(roots, inputs, grads, materialize_grads=True)


def check_alone(function, *operands, device="cpu", dtype=torch.float64, tolerance=None, run=None):
    """Compares every output, and the gradient of every operand and parameter.

    An operand is a float64, integer or boolean RaggedBatch, or a tensor with a row per image.
    `run` wraps the function for the ragged side, as `torch.compile` does.
    """
    is_module = isinstance(function, torch.nn.Module)
    reference = copy.deepcopy(function).double() if is_module else function
    parameters = []
    if is_module:
        function = copy.deepcopy(function).to(device, dtype)
        reference.load_state_dict(function.state_dict())
        parameters = list(function.parameters())

    def prepared(tensor, device, dtype):
        if not tensor.is_floating_point():
            return tensor.to(device, copy=True)
        return tensor.detach().to(device, dtype, copy=True).requires_grad_()

    ours = [prepared(operand, device, dtype) for operand in operands]
    outputs = leaves((run(function) if run else function)(*ours))
    cotangents = [torch.randn_like(y) if y.requires_grad else None for y in outputs]
    floats = [x for x in ours if x.requires_grad]
    grads = _gradients(outputs, cotangents, floats + parameters)

    totals = [0] * len(parameters)
    for index in range(len(operands[0])):
        alone = [prepared(x[index][None].contiguous(), "cpu", torch.float64) for x in ours]
        expected = leaves(reference(*alone))
        for actual, wanted in zip(outputs, expected, strict=True):
            assert actual.requires_grad == wanted.requires_grad
            assert actual.dtype == (dtype if wanted.dtype == torch.float64 else wanted.dtype)
            assert_close(actual[index][None], wanted, tolerance)
        own = [g if g is None else g[index][None].contiguous().cpu().double() for g in cotangents]
        inputs = [x for x in alone if x.requires_grad]
        wanted = _gradients(
            expected, own, inputs + list(reference.parameters() if is_module else ())
        )
        for actual, grad in zip(grads, wanted[: len(inputs)]):
            if grad is not None:
                assert_close(actual[index][None], grad, tolerance)
        totals = [total + grad for total, grad in zip(totals, wanted[len(inputs) :])]
    assert_gradients_close(grads[len(floats) :], totals, tolerance)
    return outputs


def assert_gradients_close(actual, expected, tolerance=None):
    """A gradient that is zero in theory, as a bias has before a norm, has no scale of its own."""
    if expected:
        floor = 1e-3 * max(grad.abs().max() for grad in expected).reshape(1).cpu()
        for got, wanted in zip(actual, expected, strict=True):
            padded = [
                torch.cat([t.detach().cpu().flatten(), floor.to(t.dtype)]) for t in (got, wanted)
            ]
            assert_close(*padded, tolerance)
