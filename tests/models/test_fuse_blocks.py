"""The kernels that run several layers of a fused model at once, and when they stand aside."""

import copy
import random

import pytest
import torch
from alone import batch, check_alone
from ops.test_conv_cpu import on_each_instruction_set, restored_threads  # noqa: F401
from torch import nn
from zoo import with_random_norms

import torchragged
from oracle import assert_close

SIZES = (5, 7), (1, 1), (37, 29), (1, 23), (19, 1), (2, 2), (9, 430)
ACTIVATIONS = nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish, nn.Sigmoid, nn.Identity


def unit(inputs, outputs, kernel, activation, stride=1, padding=None, **options):
    padding = kernel // 2 if padding is None else padding
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class Excite(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.down, self.up = nn.Conv2d(channels, 5, 1), nn.Conv2d(5, channels, 1)

    def forward(self, x):
        return x * self.up(self.down(x.mean((2, 3), keepdim=True)).relu()).sigmoid()


class Block(nn.Module):
    def __init__(
        self, inputs=12, wide=40, kernel=3, stride=1, first=1, excite=False, activation=nn.ReLU6,
        **options,
    ):  # fmt: skip
        super().__init__()
        wide = wide if first else inputs
        self.adds = stride == 1 and first < 2 and "padding" not in options
        self.layers = nn.Sequential(
            unit(inputs, wide, first, activation, min(first, 2)) if first else nn.Identity(),
            unit(wide, wide, kernel, activation, stride, groups=wide, **options),
            Excite(wide) if excite else nn.Identity(),
            unit(wide, inputs, 1, nn.Identity),
        )

    def forward(self, x):
        return (self.layers(x) + x).relu() if self.adds else self.layers(x)


class Opaque(Block):
    def forward(self, x):
        return self.layers(x) if isinstance(x, torch.Tensor) else None


def ops_of(function, *args):
    with torch.no_grad(), torch.profiler.profile() as profile:
        result = function(*args)
    names = [event.name for event in profile.events() if event.name.startswith("torchragged::")]
    return result, [name.removeprefix("torchragged::") for name in names]


def check(model, x, fused=None):
    """Returns our ops that ran."""
    output, ops = ops_of(fused or torchragged.fuse(model), x)
    reference = copy.deepcopy(model).double()
    for actual, image in zip(output, x, strict=True):
        assert_close(actual, reference(image[None].double())[0])
    return ops


def images(channels=12, sizes=SIZES):
    return batch(sizes, channels, torch.float32)


@pytest.mark.parametrize("excite", [False, True])
@pytest.mark.parametrize("first", [0, 1, 3])
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (7, 2)])
@on_each_instruction_set
def test_block(backend, kernel, stride, first, excite):
    model = with_random_norms(Block(12, 40, kernel, stride, first, excite))
    assert check(model, images()) == ["conv2d_block", "conv2d_gated"][: 1 + excite]


@pytest.mark.parametrize(
    "seed", [*range(25), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(25, 300))]
)
@on_each_instruction_set
def test_random_block(backend, seed):
    rng = random.Random(seed)
    torch.set_num_threads(rng.choice([1, 2, 5]))
    kernel, inputs = rng.choice([3, 5, 7]), rng.choice([2, 8, 19, 70])
    padding = rng.randrange(kernel), rng.randrange(kernel)
    model = Block(
        inputs, rng.choice([3, 16, 72, 200]), kernel, rng.choice([1, 2]), rng.choice([0, 1, 3]),
        rng.random() < 0.5, rng.choice(ACTIVATIONS), padding=padding, bias=rng.random() < 0.5,
    )  # fmt: skip
    least, more = [max(2 * (kernel - 2 * own), 1) for own in padding], rng.choice([3, 40])
    sizes = [[side + rng.randrange(more) for side in least] for _ in range(rng.randint(1, 9))]
    assert check(with_random_norms(model), images(inputs, sizes))[0] == "conv2d_block"


@pytest.mark.parametrize("options", [{"kernel": 9}, {"stride": 3}, {"dilation": 2, "padding": 2}])
def test_other_windows_run_layer_by_layer(options):
    assert check(with_random_norms(Block(**options)), images()).count("conv2d") == 3


@pytest.mark.parametrize("excite", [False, True])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@on_each_instruction_set
def test_a_value_that_is_not_finite_spreads_as_it_does_alone(backend, value, excite):
    x = images(sizes=((6, 5), (9, 8), (4, 4)))
    x[1][3, 8, 7] = value
    check(with_random_norms(Block(excite=excite)), x)


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (5, 2), (7, 1)])
@on_each_instruction_set
def test_a_depthwise_layer_on_its_own(backend, kernel, stride):
    layer = nn.Conv2d(43, 43, kernel, stride, (kernel // 2, kernel - 1), groups=43)
    check_alone(layer, batch(SIZES, 43), dtype=torch.float32)


def test_a_partly_fused_model_has_them_too():
    assert check(with_random_norms(Opaque(excite=True)), images()) == [
        "conv2d_block",
        "conv2d_gated",
    ]


@pytest.mark.parametrize("kind", [Block, Opaque])
def test_weights_are_followed(kind):
    model, x = with_random_norms(kind()), images()
    fused = torchragged.fuse(model)
    check(model, x, fused)
    other = with_random_norms(kind())
    fused.load_state_dict(other.state_dict())
    check(other, x, fused)
    for own in fused, other:
        next(p for p in own.parameters() if p.shape == (40, 1, 3, 3)).data.neg_()
    if kind is Block:  # Its folded bias has the norm's mean in it, which does not turn.
        assert_close(fused(x).values(), fused.double()(x.double()).values())
    else:
        check(other, x, fused)


def test_a_hook_sees_its_layer_and_keeps_what_it_saw():
    model, x = with_random_norms(Block()), images()
    fused, seen = torchragged.fuse(model), []
    check(model, x, fused)
    fused.fused_1.register_forward_hook(lambda module, inputs, output: seen.append(output))
    assert check(model, x, fused) == ["conv2d"] * 3
    kept = seen[0].clone()
    fused(-x)
    assert torch.equal(seen[0].values(), kept.values())


def test_gradients_exact_mode_and_plain_tensors_run_layer_by_layer():
    model, x = with_random_norms(Block(excite=True)), images()
    fused = torchragged.fuse(model)
    check_alone(lambda x: fused.to(x.dtype)(x), batch(SIZES[:2], 12), dtype=torch.float32)
    fused = torchragged.fuse(model)
    with torchragged.exact_mode():
        assert "conv2d_block" not in check(model, x, fused)
    assert_close(fused(x[0][None]), model(x[0][None]))


def test_a_residual_that_broadcasts():
    class Shifted(Block):
        def forward(self, x):
            return self.layers(x) + x[:, :1]

    check(with_random_norms(Shifted()), images())


@pytest.mark.parametrize("activation", [nn.GELU, nn.ReLU, nn.SiLU])
def test_a_linear_layer_takes_its_activation(activation):
    class Mixer(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide = nn.Sequential(nn.Linear(64, 72), activation())

        def forward(self, x):
            return self.wide(x.permute(0, 2, 3, 1))

    model, x = Mixer(), images(64)
    fused = torchragged.fuse(model)
    assert type(fused) is Mixer and fused.state_dict().keys() == model.state_dict().keys()
    check(model, x, fused)
    with torch.no_grad(), torch.profiler.profile() as profile:
        fused(x)
    assert not any(event.name[6:] in ("gelu", "relu", "silu") for event in profile.events())
