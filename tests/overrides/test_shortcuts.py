"""A shortcut gives just what its handler gives, and the commonest calls take one."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torchragged
from torchragged import RaggedBatch
from torchragged._subclass import BATCH_OVERRIDES, SHORTCUTS


def numbers(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.5


def channels(x):
    return x.shape[1]


def batch_norm(x, training):
    running = numbers(channels(x)), numbers(channels(x))
    y = F.batch_norm(x, *running, numbers(channels(x)), numbers(channels(x)), training)
    return y, *running


CALLS = {
    "relu": F.relu,
    "sigmoid": lambda x: x.sigmoid(),
    "hardswish in place": lambda x: F.hardswish(x, inplace=True),
    "sum": lambda x: x + x.relu(),
    "difference": lambda x: torch.sub(x.relu(), x),
    "sum in place": lambda x: x.add_(x.sigmoid()),
    "scale by image": lambda x: numbers(len(x), channels(x), 1, 1) * x,
    "conv": lambda x: F.conv2d(x, numbers(4, channels(x), 3, 3), numbers(4), 2, 1),
    "conv with lists": lambda x: F.conv2d(x, numbers(4, channels(x), 3, 1), padding=[1, 0]),
    "batch norm, evaluating": lambda x: batch_norm(x, False),
    "batch norm, training": lambda x: batch_norm(x, True),
    "global pool": lambda x: F.adaptive_avg_pool2d(x, (1, 1)),
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "mean": lambda x: x.mean((2, 3)),
    "mean that keeps its axes": lambda x: torch.mean(x, dim=[-2, -1], keepdim=True),
    "tokens": lambda x: x.flatten(2).transpose(1, 2),
    "transpose": lambda x: x.transpose(0, -1),
    "cat": lambda x: torch.cat([x, x.relu()], dim=1),
}
SOURCES = {
    "images": ([(3, 4, 5), (3, 2, 7), (3, 1, 1)], lambda x: x),
    "one grey image": ([(1, 4, 5)], lambda x: x),
    "rows": ([(2, 1, 5), (2, 1, 3)], lambda x: x),
    "a crop": ([(3, 4, 5), (3, 3, 7)], lambda x: x[:, :, 1:]),
    "some channels": ([(3, 4, 5), (3, 3, 7)], lambda x: x[:, 1:]),
    "turned": ([(3, 4, 5), (3, 3, 7)], lambda x: x.transpose(2, 3)),
}


def outcome(call, source):
    """All that can be seen of the results, of the gradient, and of what a write reaches."""
    sizes, view = SOURCES[source]
    images = [(numbers(*size) - 1).requires_grad_() for size in sizes]
    base = RaggedBatch.from_images(images)
    results = call(view(base))
    first, *others = results if isinstance(results, tuple) else [results]
    values = first.values() if isinstance(first, RaggedBatch) else first
    gradients = torch.autograd.grad(values.sin().sum(), images)
    facts = [type(first), getattr(first, "torchragged_rows", None)]
    if isinstance(first, RaggedBatch):
        facts += [first._shape, first._geometry.ones, first.image_sizes.tolist()]
    tensors = [values.clone(), *others, *gradients]
    with torch.no_grad():
        first.mul_(2)
    return facts, [tensor.tolist() for tensor in [*tensors, base.values()]]


@pytest.mark.parametrize("name", CALLS)
def test_a_shortcut_changes_nothing(name):
    for source in SOURCES:
        with mock.patch.dict(SHORTCUTS, clear=True):
            expected = outcome(CALLS[name], source)
        assert outcome(CALLS[name], source) == expected, source


@pytest.mark.parametrize("name", CALLS)
def test_common_calls_reach_no_handler(name):
    x = RaggedBatch.from_images([numbers(*size) for size in SOURCES["images"][0]])
    handler = mock.Mock()
    with mock.patch.dict(BATCH_OVERRIDES, dict.fromkeys(SHORTCUTS, handler)):
        CALLS[name](x)
    handler.assert_not_called()


def test_every_shortcut_has_a_handler():
    assert set(SHORTCUTS) <= set(BATCH_OVERRIDES)


def test_exact_mode_gives_batch_norm_the_same_bits_in_a_small_and_a_large_batch():
    x = RaggedBatch.from_images([torch.randn(3, 9, 9), torch.randn(3, 120, 120)])
    with torchragged.exact_mode():
        assert torch.equal(batch_norm(x, False)[0][0], batch_norm(x[:1], False)[0][0])
