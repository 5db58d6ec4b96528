"""Random chains of views, indexing, writes and reductions, against each item alone."""

import random

import pytest
import torch

from oracle import assert_close, random_images
from torchragged import RaggedBatch
from torchragged._shape.shape import is_image_like

# Each step gives a line written for a dense `x`, and the axis that then holds the batch.


def swap(rng, rank, batch):
    order = rng.sample(range(rank), rank)
    return f"x.permute({order})", order.index(batch)


def merge(rng, rank, batch):
    start = rng.randrange(rank)
    stop = min(start + rng.choice([1, 1, 2]), rank - 1)
    if start <= batch <= stop:
        return "x.contiguous()", batch
    length = rng.choice(["-1", f"x.shape[{start}:{stop + 1}].numel()"])
    sizes = f"(*x.shape[:{start}], {length}, *x.shape[{stop + 1}:])"
    line = rng.choice([f"x.flatten({start}, {stop})", f"x.reshape({sizes})"])
    return line, batch - (stop - start) * (batch > stop)


def other_axis(rng, rank, batch):
    return rng.choice([axis for axis in range(rank) if axis != batch])


def split(rng, rank, batch):
    axis = other_axis(rng, rank, batch)
    half = rng.choice(["-1", f"x.shape[{axis}] // 2"])
    sizes = rng.choice([f"2, {half}", f"{half}, 2"])
    line = f"x.reshape(*x.shape[:{axis}], {sizes}, *x.shape[{axis + 1}:])"
    return line, batch + (batch > axis)


def regroup(rng, rank, batch):
    axis = other_axis(rng, rank, batch)
    if axis + 1 in (batch, rank):
        return f"x.unsqueeze({axis})", batch + (batch >= axis)
    sizes = f"x.shape[{axis + 1}], x.shape[{axis}]"
    return f"x.reshape(*x.shape[:{axis}], {sizes}, *x.shape[{axis + 2}:])", batch


def index(rng, rank, batch):
    axis = other_axis(rng, rank, batch)
    item = rng.choice(["1:", ":-1", "::2", ":1", "-2:", "0", "-1", "[0, -1]", "None"])
    moved = {"0": -1, "-1": -1, "None": 1}.get(item, 0)
    return f"x[{':, ' * axis}{item}]", batch + moved * (batch > axis)


def along(rng, rank, batch):
    line = rng.choice(
        "x.flip(K); x.roll(1, K); x.cumsum(K); x.softmax(K); x.sort(K)[0];"
        "torch.cat([x, x * 2], K); x - x.mean(K, True); x * x.narrow(K, 0, 1);"
        "x.repeat_interleave(2, K); x.cummax(K)[0]; x + x.flip(K).contiguous(); x.sum(K, True);"
        "x.amax(K, True); x.clone()".split(";")
    )
    return line.strip().replace("K", str(other_axis(rng, rank, batch))), batch


def reduce(rng, rank, batch):
    axes = sorted({other_axis(rng, rank, batch) for _ in range(2)})
    name = rng.choice(["sum", "mean", "amax", "logsumexp"])
    return f"x.{name}({axes})", batch - sum(axis < batch for axis in axes)


def write(rng, rank, batch):
    axis = other_axis(rng, rank, batch)
    return (
        f"assigned(x * 1, ({'slice(None), ' * axis}{rng.choice(['0', 'slice(1, None, 2)'])},))",
        batch,
    )


def assigned(x, key):
    x[key] += 1
    return x


VIEWS = [swap, swap, merge, merge, split, split, regroup, index, index]


def assert_near(actual, expected):
    """On the scale of the inputs, since `x - x.mean()` may sum to nothing but rounding."""
    assert_close(*[torch.cat([side.flatten(), torch.ones(1)]) for side in (actual, expected)])


class Chain:
    """`values` are the batch, each item alone, and a dense batch in which no size is small."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        count = self.rng.randint(1, 4)
        sizes = [[2 * self.rng.randint(1, 4) for _ in "hw"] for _ in range(count)]
        self.images = [image.requires_grad_() for image in random_images(sizes, 4)]
        alone = [image[None] * 1 for image in self.images]
        large = torch.randn(5, 4, 16, 24, dtype=torch.float64)
        self.roots = self.values = [RaggedBatch.from_images(self.images) * 1, *alone, large]
        self.batch_axis, self.lines, self.moved_channels = 0, [], False

    def items(self):
        ours = self.values[0]
        return ours._items() if isinstance(ours, RaggedBatch) else ours.split(1, self.batch_axis)

    def step(self, steps):
        before = self.values[0]
        if not isinstance(before, RaggedBatch) or before.dim() < 2:
            return
        line, batch_axis = self.rng.choice(steps)(self.rng, before.dim(), self.batch_axis)
        names = {"torch": torch, "assigned": assigned}
        try:
            dense = [eval(line, {"x": x, **names}) for x in self.values[1:]]
        except (RuntimeError, IndexError):
            return
        if dense[0].dim() > 6 or not all(x.numel() for x in dense):
            return
        self.lines.append(line)
        ours = eval(line, {"x": before, **names})
        copies = dense[-1].untyped_storage() is not self.values[-1].untyped_storage()
        self.moved_channels |= copies and is_image_like(before._shape)
        self.values, self.batch_axis = [ours, *dense], batch_axis
        for actual, expected in zip(self.items(), dense[:-1], strict=True):
            assert actual.shape == expected.shape, self.lines
            assert_near(actual, expected)


def seeds(quick, many):
    slow = [pytest.param(first, marks=pytest.mark.slow) for first in range(quick, many, 50)]
    return pytest.mark.parametrize("first", [*range(0, quick, 50), *slow])


@seeds(200, 2000)
def test_values_and_gradients(first):
    for seed in range(first, first + 50):
        chain = Chain(seed)
        for _ in range(8):
            chain.step([*VIEWS, along, along, along, reduce, write])
        weights = [torch.randn(x.shape, dtype=torch.float64) for x in chain.values[1:-1]]
        grads = [
            torch.autograd.grad(side, chain.images, weights)
            for side in (chain.items(), chain.values[1:-1])
        ]
        actual, expected = [torch.cat([grad.flatten() for grad in side]) for side in grads]
        assert_near(actual, expected)


@seeds(200, 2000)
@torch.no_grad()
def test_a_write_at_the_end_reaches_the_batch_if_it_does_alone(first):
    for seed in range(first, first + 50):
        chain = Chain(seed)
        for _ in range(5):
            chain.step(VIEWS)
        pairs = zip(chain.values[1:], chain.roots[1:])
        views = {x.untyped_storage() is root.untyped_storage() for x, root in pairs}
        if views == {True} or (views == {False} and not chain.moved_channels):
            for x in chain.values:
                x.add_(1)
            for actual, expected in zip(chain.roots[0]._items(), chain.roots[1:]):
                assert torch.equal(actual, expected), (seed, chain.lines)
