"""What is done to a fused model has the effect that it has on the model, or raises."""

import collections
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from alone import batch
from torch import nn
from zoo import enliven

import torchragged
from fixtures.stored import Branching
from oracle import assert_close

GAIN = 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3)
        self.group, self.pool = nn.GroupNorm(1, 3), nn.MaxPool2d(1)
        self.register_buffer("shift", torch.rand(()))
        self.scale, self.normed = 1, True

    def forward(self, x):
        y = self.norm(self.conv(x)) if self.normed else self.conv(x)
        y += self.pool(x)
        return F.silu(self.group(y.relu())) * self.scale + self.shift * 2


class Whole(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(3, 3)
        self.scale, self.options, self.squash = 1, {"gain": 1}, False

    def forward(self, x):
        y = F.max_pool2d(self.block(x * GAIN), 1).mean((2, 3))
        y = self.head(y) * self.scale * self.options["gain"]
        return y.tanh() if self.squash else y


class Partly(Whole):
    def forward(self, x, unused=None):
        return super().forward(x)


both = pytest.mark.parametrize("kind", [Whole, Partly])
COPIES = {
    "itself": lambda fused: fused,
    "deepcopy": copy.deepcopy,
    "pickle": lambda fused: pickle.loads(pickle.dumps(fused)),
}
copies = pytest.mark.parametrize("how", COPIES)


def pair(kind, how="itself"):
    model = enliven(kind()).double()
    return model, COPIES[how](torchragged.fuse(model))


def assert_same(fused, model, tolerance=1e-9):
    x = batch(channels=3)
    assert_close(fused(x), torch.cat([model(image[None]) for image in x]), tolerance)


def is_fused(fused):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused(torch.rand(2, 3, 4, 4, dtype=torch.float64))
    return not any("batch_norm" in event.name for event in profile.events())


@both
@copies
@pytest.mark.parametrize("assign", [False, True])
def test_loads_the_keys_of_the_model_and_its_own(kind, how, assign):
    fused = pair(kind, how)[1]
    for source in 0, 1:
        other = pair(kind)
        outer = nn.ModuleDict({"net": fused})
        outer.load_state_dict(other[source].state_dict(prefix="net."), assign=assign)
        assert_same(fused, other[0])
    assert is_fused(fused)


def test_leftovers_of_a_folded_norm_are_ignored():
    """Release 0.1.0 kept them where the norm had a child that stayed in the graph."""
    fused, (model, other) = pair(Whole)[1], pair(Whole)
    fused.load_state_dict(other.state_dict() | model.block.norm.state_dict(prefix="block.norm."))
    assert_same(fused, model)


def test_half_of_a_folded_pair_is_refused():
    model, fused = pair(Whole)
    state = pair(Whole)[0].state_dict()
    del state["block.norm.running_var"]
    with pytest.raises(RuntimeError, match=r"block\.norm\.running_var"):
        fused.load_state_dict(state, strict=False)
    assert_same(fused, model)


@both
def test_a_copy_is_on_its_own(kind):
    model, fused = pair(kind)
    twin = copy.deepcopy(fused)
    twin.scale = twin.block.scale = 3
    for parameter in twin.parameters():
        parameter.data.mul_(2)
    assert_same(fused, model)


CHANGES = [
    "m.scale = 2",
    "m.squash = True",
    "m.block.scale = 2.5",
    "m.options['gain'] = 2",
    "m.options = {'gain': 3}",
    "m.head = nn.Identity()",
    "m.add_module('head', nn.Tanh())",
    "m.block.add_module('pool', nn.LeakyReLU(0.5, True))",
    "m.head.weight.data.mul_(2)",
    "m.block.shift.add_(1)",
    "m.block.shift = torch.tensor(3.0)",
    "m.block.pool.register_forward_pre_hook(lambda _, args: args[0].mul_(1).add(1))",
    "m.note = 'new'",
]


@both
@copies
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_has_its_effect(kind, how, change):
    model, fused = pair(kind, how)
    assert_same(fused, model)
    exec(change, {"m": model, "nn": nn, "torch": torch})
    built_in = any(word in change for word in ("scale", "squash", "options", "hook", "Leaky"))
    if kind is Whole and how == "pickle" and built_in:
        with pytest.raises(RuntimeError, match="fuse it again"):
            exec(change, {"m": fused, "nn": nn})
            fused(batch(channels=3))
    else:
        exec(change, {"m": fused, "nn": nn, "torch": torch})
        assert_same(fused, model)
        assert_same(copy.deepcopy(fused), model)


@pytest.mark.parametrize(
    "change",
    [
        "m.block.conv.weight.data.mul_(2)",
        "m.block.norm.running_var.data = m.block.norm.running_var + 1",
        "m.block.conv.bias = nn.Parameter(torch.ones(3).double())",
        "m.block.norm = nn.Identity()",
        "m.block.norm.eps = 0.5",
        "m.block.normed = False",
        "m.block.conv.register_forward_hook(lambda *call: call[2] + 1)",
    ],
)
def test_a_partly_fused_model_follows_its_layers(change):
    model, fused = pair(Partly)
    assert_same(fused, model)
    for m in model, fused:
        exec(change, {"m": m, "nn": nn, "torch": torch})
    assert_same(fused, model)


def test_a_change_that_needs_unfolded_weights_is_refused_and_undone():
    model, fused = pair(Whole)
    with pytest.raises(RuntimeError, match=r"block\.normed"):
        fused.block.normed = False
    with pytest.raises(RuntimeError, match=r"block\.norm"):
        fused.block.add_module("norm", nn.Identity())
    assert fused.block.normed
    fused.scale = model.scale = 2
    assert_same(fused, model)


def test_a_later_hook_for_all_modules_sees_those_of_a_partly_fused_model():
    def double(module, _, output):
        return output * 2 if isinstance(module, nn.BatchNorm2d) else None

    model, fused = pair(Partly)
    with nn.modules.module.register_module_forward_hook(double):
        assert_same(fused, model)


@both
def test_a_global_is_read_on_each_call(kind, monkeypatch):
    model, fused = pair(kind)
    monkeypatch.setitem(globals(), "GAIN", 4)
    assert_same(fused, model)


@both
def test_converts_and_then_follows_a_change(kind):
    model = enliven(kind())
    fused = torchragged.fuse(model).double()
    fused.scale = model.scale = 2
    assert_same(fused, model.double(), 1e-5)  # The weights were folded in float32.
    assert is_fused(fused)


def test_a_whole_model_stays_in_eval_mode():
    model, fused = pair(Whole)
    with pytest.warns(UserWarning, match="torchragged.fuse stays in eval mode"):
        fused.train()
    assert not any(module.training for module in fused.modules())
    assert_same(fused, model)


def test_a_partly_fused_model_trains_as_the_model_does():
    model, fused = pair(Partly)
    x = torch.rand(4, 3, 5, 5, dtype=torch.float64)
    assert_close(fused.train()(x), model.train()(x), 1e-9)
    assert_same(fused.eval(), model.eval())
    assert is_fused(fused)


@both
def test_compiled_code_sees_a_change(kind):
    model, fused = pair(kind)
    graphs = []
    compiled = torch.compile(fused, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    assert_same(compiled, model)
    assert "batch_norm" not in graphs[0].code
    fused.block.scale = model.block.scale = 2
    assert_same(compiled, model)


@both
def test_fusing_twice_changes_nothing(kind):
    model, fused = pair(kind)
    assert_same(torchragged.fuse(fused), model)
    assert_same(torchragged.fuse(nn.Sequential(fused)), model)


Outputs = collections.namedtuple("Outputs", "named size")


class Structured(Whole):
    def forward(self, x):
        return Outputs(collections.OrderedDict(y=self.block(x)[:, : x.shape[1] - 1]), x.shape[1:])


@copies
def test_outputs_keep_their_types(how):
    model, fused = pair(Structured, how)
    x = torch.rand(2, 3, 4, 4, dtype=torch.float64)
    actual, expected = fused(x), model(x)
    assert isinstance(fused, torch.fx.GraphModule)
    assert [type(actual), *map(type, actual)] == [Outputs, collections.OrderedDict, torch.Size]
    torch.testing.assert_close(actual, expected)


@copies
@pytest.mark.parametrize(
    "hook", [name for name in dir(nn.Module) if "ward" in name and name.startswith("register")]
)
def test_a_hook_that_would_never_run_is_refused(how, hook):
    with pytest.raises(RuntimeError, match="a new hook on block"):
        getattr(pair(Whole, how)[1].block, hook)(print)


class Norms(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 1), nn.InstanceNorm2d(3, affine=True)

    def forward(self, x):
        y = self.conv(x).relu()
        pooled = F.adaptive_avg_pool2d(self.conv(y) + y, 1) + self.conv(y).mean((-1, -2), True)
        return self.norm(y).relu() + self.norm(y) * F.instance_norm(y).relu() + pooled


@copies
@pytest.mark.parametrize("kind", [Norms, lambda: Branching(Norms(), nn.Identity())])
def test_an_image_without_a_batch_axis(how, kind):
    model = enliven(kind()).double()
    fused, x = COPIES[how](torchragged.fuse(model)), torch.rand(3, 3, 5, dtype=torch.float64)
    assert_close(fused(x), model(x), 1e-9)


def test_a_batch_norm_refuses_an_image_without_a_batch_axis():
    fused = torchragged.fuse(nn.Sequential(nn.Conv2d(3, 3, 1), nn.ReLU(), nn.BatchNorm2d(3)))
    with pytest.raises(ValueError, match="expected 4D input"):
        fused(torch.rand(3, 3, 5))
