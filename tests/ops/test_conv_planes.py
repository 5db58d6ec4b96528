"""The CPU's path for layers with few outputs in a group, whose vectors run along x."""

import random
from dataclasses import replace

import pytest
import torch
from ops import test_conv_volumes as volumes
from ops.test_conv import Layer, check_layer, random_layer
from ops.test_conv_cpu import make_case, on_each_instruction_set, restored_threads  # noqa: F401

from oracle import assert_close
from torchragged import _backends

# Across several patches either way, and lower and narrower than one.
SIZES = (5, 7), (1, 1), (37, 150), (1, 300), (19, 1), (9, 14)


def same(height, width):
    padding = (width // 2,) * 2 + (height // 2,) * 2
    return {"kernel": (height, width), "padding": padding, "sizes": SIZES}


LAYERS = {
    "blur": Layer(3, 3, groups=3, **same(11, 11)),
    "blur of many channels": Layer(21, 21, groups=21, **same(9, 5)),
    "along x": Layer(2, 2, groups=2, **same(1, 7)),
    "gradients": Layer(3, 6, groups=3, activation="relu", **same(3, 3)),
    "pyramid": Layer(4, 4, groups=4, stride=(2, 2), **same(5, 5)),
    "to grey": Layer(3, 1, **same(1, 1)),
    "head": Layer(19, 3, activation="silu", channels_last=True, **same(3, 3)),
    "dilated": Layer(
        5, 4, stride=(3, 2), dilation=(2, 3), **same(3, 3) | {"padding": (3, 3, 2, 2)}
    ),
}


@pytest.fixture(autouse=True)
def forced():
    with _backends.options(conv_planes=1):
        yield


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", LAYERS)
@on_each_instruction_set
def test_layer(backend, name, threads):
    torch.set_num_threads(threads)
    check_layer(LAYERS[name], backend, torch.float32)


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(30, 400))]
)
@on_each_instruction_set
def test_random_layer(backend, seed):
    rng = random.Random(seed)
    groups = rng.choice([1, 1, 3, 9, 20])
    channels = {"inputs": groups * rng.choice([1, 2, 4, 7]), "outputs": groups * rng.randint(1, 4)}
    layer = random_layer(rng)
    sizes = [(h + rng.choice([0, 20]), w + rng.choice([0, 140])) for h, w in layer.sizes]
    check_layer(replace(layer, groups=groups, sizes=sizes, **channels), backend, torch.float32)


@pytest.mark.parametrize("name", ["one output", "1x1x1", "depthwise", "negative padding"])
@on_each_instruction_set
def test_volumes(backend, name):
    volumes.Case(volumes.LAYERS[name]).check(exact=True)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@on_each_instruction_set
def test_a_value_that_is_not_finite_reaches_only_its_windows(backend, value):
    case = make_case(Layer(3, 3, groups=3, padding=(0,) * 4, sizes=((5, 7), (4, 9))))
    case.tensors[0][6, 1] = value
    for actual, expected in zip(case.run(), case.alone()):
        assert_close(actual, expected)
