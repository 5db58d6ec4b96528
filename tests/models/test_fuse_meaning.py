"""`fuse` on code that a graph cannot repeat: each model runs three times beside an unfused twin."""

import collections
import functools
import itertools
import math
import random
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from alone import batch, leaves
from torch import nn

import torchragged
from oracle import assert_close
from torchragged.nn import _bytecode


def stack():
    layers = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU())
    for tensor in (*layers[1].parameters(), *layers[1].buffers()):
        if tensor.is_floating_point():
            tensor.data.uniform_(0.5, 1.5)
    return layers


class Net(nn.Module):
    shared = None

    def __init__(self):
        super().__init__()
        self.conv, self.norm, _ = stack()
        self.block, self.side, self.pool = stack(), nn.Identity(), nn.MaxPool2d(1)
        self.table, self.log, self.seen, self.queue = {"n": 0}, [], set(), collections.deque()
        self.counter, self.items, self.rng = itertools.count(1), iter(range(9)), random.Random(1)
        self.box, self.array, self.scale = types.SimpleNamespace(n=1), np.ones(1), 1.0
        self.register_buffer("steps", torch.ones(()))
        self.plain = torch.ones(())

    def head(self, x):
        return self.norm(self.conv(x)).relu()


def make(body, setup=""):
    """A model whose `forward` has no source, and the globals that it runs in."""
    scope = {"Net": Net, "torch": torch, "F": F, "nn": nn, "np": np, "math": math, "time": time}
    scope |= {"random": random, "functools": functools, "G": [], "N": 1}
    lines = body.replace("; ", "\n").replace("\n", "\n        ")
    exec(f"class Model(Net):\n    def forward(self, x):\n        {lines}", scope)
    torch.manual_seed(0)
    scope["m"] = scope["Model"]().double().eval().requires_grad_(False)
    if ".view." in body + setup:
        scope["m"].view = scope["m"].conv.weight.detach()[0]
    exec(setup, scope)
    return scope.pop("m"), scope


def fused_layers(model):
    parts = [vars(module).get("forward", module) for module in model.modules()]
    layers = {layer for part in parts if isinstance(part, nn.Module) for layer in part.modules()}
    return sum(isinstance(layer, torchragged.nn.Conv2d) for layer in layers)


def history(model, scope, x, capsys):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    outputs = [leaves(model(x.clone())) for _ in range(3)]
    state = [model.table, model.log, list(model.queue), vars(model.box), scope["G"], scope["N"]]
    state += [sorted(model.seen), model.scale, model.array[0], capsys.readouterr().out]
    return leaves([outputs, state])


def check(body, setup, capsys):
    x = torch.linspace(-2, 2, 48, dtype=torch.float64).view(2, 3, 2, 4)
    expected = history(*make(body, setup), x, capsys)
    model, scope = make(body, setup)
    fused = torchragged.fuse(model)
    for actual, wanted in zip(history(fused, scope, x, capsys), expected, strict=True):
        assert type(actual) is type(wanted)
        if isinstance(wanted, torch.Tensor):
            torch.testing.assert_close(actual, wanted, rtol=1e-9, atol=1e-9)
        else:
            assert actual == wanted
    torch.testing.assert_close(model.state_dict(), make(body, setup)[0].state_dict())
    return fused


HELPERS = """
def keep(y, into=G):
    into.append(y)
def bump():
    global N
    N += 1
    return N
def counting():
    n = 0
    def step():
        nonlocal n
        n += 1
        return n
    return step
step, push = counting(), G.append
def remembers(y, past=[]):
    past.append(1)
    return y * len(past)
@functools.lru_cache
def cached():
    return 2
def guarded(y):
    try:
        return y.view(7, 11)
    except RuntimeError:
        return y
"""
# Each runs between `y = self.head(x)` and `return self.block(y)`.
LINES = """
self.table["y"] = y
self.table["n"] += 1; y = y * self.table["n"]
self.table.update(y=y)
self.table.setdefault("y", y)
self.log.append(y)
log = self.log; log += [y]
self.log[:] = [y]
[self.log][0].extend([y])
list.append(self.log, y)
dict(self.table, a=self.log)["a"].insert(0, y)
self.seen.add(len(self.seen))
self.queue.append(y)
setattr(self, "scale", self.scale + 1)
self.__dict__["scale"] = y
vars(self.box).update(n=y)
object.__setattr__(self.box, "n", y)
self.array[0] += 1
G.append(y)
keep(y)
push(y)
functools.partial(push, y)()
list(map(keep, [y]))
sorted([1], key=keep)
(lambda: keep(y))()
functools.partial(keep, y)()
globals()["N"] += 1
y = y * bump()
y = y * step()
y = remembers(y)
y = y * cached()
y = guarded(y)
print("called")
y = y * next(self.counter)
y = y * next(self.items)
for n in self.items:;  y = y * n;  break
y = y * next(zip(self.items, [1]))[0]
y = y * random.uniform(1, 2)
y = y * self.rng.choice([1, 2, 3, 4, 5])
y = y * np.random.uniform()
y = y + torch.normal(0.0, 1.0, ())
y = y + torch.rand_like(y)
y = F.dropout(y, 0.5)
self.seen.add(len({time.perf_counter_ns() for _ in "a"}) + len(self.seen))
y = y * (2 if x.dtype is torch.float64 else 3)
y = y * (2 if type(x) is torch.Tensor else 3)
y = y * (2 if x.__class__ is torch.Tensor else 3)
y = y * (2 if type(self.conv.weight) is nn.Parameter else 3)
y = y * (2 if x.contiguous() is x else 3)
y = y * (2 if id(x.contiguous()) == id(x) else 3)
y = y * (2 if x.grad is None else 3)
y = y * (2 if callable(x) else 3)
y = y * (2 if getattr(x, "nothing", None) is None else 3)
y = y * (2 if x.dtype in (torch.float64,) else 3)
y = y * {torch.float64: 2}.get(x.dtype, 3)
y = y * (2 if "64" in str(x.dtype) else 3)
y = y * (2 if f"{x.dtype}" == "torch.float64" else 3)
y = y * (2 if [x.shape[1]] == [3] else 3)
match x:;  case torch.Tensor(): y = y * 2
y = y * max(x.shape[1], 2) * math.sqrt(x.shape[1])
self.conv.weight.data.mul_(0.5)
self.conv.weight.data.clamp_(-0.1, 0.1)
self.conv.bias.detach().view(-1)[0] = 5
self.norm.running_mean.add_(1)
self.view.mul_(0.5)
self.block[0].weight.data.mul_(0.5)
self.block[1].running_var.numpy()[:] += 1
torch.mul(self.block[0].bias, 2, out=self.block[0].bias)
for p in self.block.parameters(): p.data.mul_(0.5)
nn.init.constant_(self.block[1].bias, 0.25)
F.batch_norm(y, self.norm.running_mean, self.norm.running_var, training=True)
self.block[1].train()
self.block[1].eps *= 100
self.block[2] = nn.Tanh()
y = y * self.conv.weight.sum() * self.norm.running_var[0]
y = y * self.steps.add_(1) * self.plain.mul_(2)
z = self.conv(y); F.relu(y, True); y = z + y
z = self.conv(x); F.dropout(x, 0.5, True, True); y = z + y
z = self.conv(x); x.view(-1)[0] = 7; y = z + y
z = self.conv(y); self.conv.bias.add_(1); y = self.norm(z)
torch.sigmoid(self.conv(x), out=y)
(x.unbind() + (self.conv.weight,))[-1].mul_(0.5)
(self.conv.weight.unbind() * 2)[0].mul_(0.5)
y = y * (-2.0) ** (x.shape[1] - 1) * (-1) ** (x * 0 + 2)
y = y * (2 if x.__setitem__(0, 1) is None else 3)
y = y * (2 if torch._assert(x.shape[1] == 3, "") is None else 3)
"""


@pytest.mark.parametrize("line", LINES.strip().split("\n"))
def test_forward_keeps_its_meaning(line, capsys):
    fused = check(f"y = self.head(x); {line}; return self.block(y)", HELPERS, capsys)
    assert fused_layers(fused) > 0


MOVED = "z = self.conv(x); return self.block(z + self.side(x) + self.pool(x)) * self.scale"
HOOKS = """
m.side.register_forward_hook(lambda _, args, output: output.mul_(2))
m.side.register_forward_pre_hook(lambda _, args: args[0].add_(1))
m.side = nn.MaxPool2d(1); m.side.register_forward_pre_hook(lambda _, args: args[0].add_(1))
m.side = nn.MaxPool2d(1); m.side.forward = lambda x: x.add_(1)
m.side = nn.LeakyReLU(inplace=True)
m.conv.register_forward_pre_hook(lambda conv, _: (conv.weight.data.mul_(0.5), None)[1])
m.block.register_forward_pre_hook(lambda b, _: (b[0].weight.data.mul_(0.5), None)[1])
m.register_forward_hook(lambda m, *_: (m.block[1].running_mean.add_(1), None)[1])
m.side.register_forward_hook(lambda *_, m=m: (m.block[0].bias.data.add_(1), None)[1])
m.side.register_forward_hook(lambda *_, m=m: setattr(m, "scale", m.scale + 1))
(lambda m: m.side.register_forward_hook(lambda *call: m.log.append(call[2] * 1)))(m)
(lambda w: m.side.register_forward_hook(lambda *_: w.data.mul_(0.5).sum() + _[2]))(m.conv.weight)
m.side.w = m.view.view(-1); m.side.register_forward_hook(lambda s, _, y: y + s.w.mul_(0.5).sum())
m.block[0].register_forward_hook(lambda *call: G.append(call[2].clone()))
m.side = torch.jit.script(nn.Conv2d(3, 3, 1).double())
nn.utils.parametrizations.weight_norm(m.block[0])
m.side.__class__ = type("Called", (nn.Identity,), {"__call__": lambda _, x: x.mul_(2)})
"""


@pytest.mark.parametrize("setup", HOOKS.strip().split("\n"))
def test_hooks_keep_their_meaning(setup, capsys):
    check(MOVED, setup, capsys)


@pytest.mark.parametrize(
    ("body", "setup"),
    [
        ("y = self.side(self.head(x)); return y * N", "lambda *_: (bump(), None)[1]"),
        ("y = self.side(self.head(x)); return y * len(G)", "lambda *_: G.append(1)"),
        ("ys = [self.head(x)]; self.side(ys); return ys[-1]", "lambda _, i, o: o.append(o[0] * 2)"),
        ("y = self.head(x); return y * (2 if self.side(y) is None else 3)", "lambda *_: None"),
    ],
)
def test_what_a_hook_changes_is_read_again(body, setup, capsys):
    check(body, f"{HELPERS}\nm.side.register_forward_hook({setup})", capsys)


def test_a_hook_for_all_modules_sees_them_all(capsys):
    def double(module, _, output):
        return output * 2 if isinstance(module, nn.BatchNorm2d) else None

    with nn.modules.module.register_module_forward_hook(double):
        check("return self.block(self.head(x))", "", capsys)


@pytest.mark.parametrize(
    "line",
    [
        "parts = [y * i for i in range(3)]; parts.append(y); y = sum(p for p in parts)",
        "named = {'a': y}; named['b'] = y * 2; y = torch.cat(list(named.values()))",
        "_, c, *_ = 1, 2, 3; n, _, h, w = y.shape; y = y * c * h / math.sqrt(w)",
        "for i, layer in enumerate(self.block): y = layer(y) if i else y",
        "y = y * self.box.n * self.table['n'] if self.conv.bias is not None else y",
        "y = y if torch.compiler.is_compiling() else self.side(y)",
        "y = y.to(self.conv.weight.dtype) * y.max(1, keepdim=True).values",
    ],
)
def test_plain_python_is_fused_whole(line, capsys):
    fused = check(f"y = self.head(x); {line}; return self.block(y)", "", capsys)
    assert isinstance(fused, torch.fx.GraphModule)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fused.modules())


def test_a_branch_on_being_compiled_is_taken():
    model = make("return self.block(x) * (2 if torch.compiler.is_compiling() else 3)")[0]
    fused, x = torchragged.fuse(model), torch.rand(1, 3, 2, 2, dtype=torch.float64)
    assert_close(fused(x), model(x))
    assert_close(torch.compile(fused, backend="eager", fullgraph=True)(x), model.block(x) * 2)


def test_a_sum_in_place_keeps_its_dtype():
    model = make("y = self.conv(x); y += x; return y.relu()")[0].float()
    fused, x = torchragged.fuse(model), batch(channels=3, dtype=torch.float32)
    with torch.autocast("cpu"):
        actual, expected = fused(x)[0], model(x[0][None])[0]
    assert actual.dtype == expected.dtype == torch.bfloat16
    assert_close(actual, expected.double())


def test_the_interpreter_agrees_with_python():
    script = Path(__file__).with_name("interpreted.py")
    subprocess.run([sys.executable, script, _bytecode.__file__], check=True)
