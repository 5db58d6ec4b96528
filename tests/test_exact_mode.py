"""The switch for exact mode. tests/ops/test_exact.py checks what the kernels do in it."""

import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.data import DataLoader

import torchragged
from torchragged import RaggedBatch, exact_mode, is_exact_mode_enabled, set_exact_mode


@pytest.fixture(autouse=True)
def left_off():
    yield
    set_exact_mode(False)
    assert not is_exact_mode_enabled()


def batch():
    return RaggedBatch.from_images([torch.randn(32, 24, 20), torch.randn(32, 2, 3)])


def winograd_layer():
    return nn.Conv2d(32, 32, 3, padding=1)


def in_both_modes(function):
    """The two results, which differ."""
    with exact_mode():
        exact = function()
    default = function()
    assert not torch.equal(exact, default)
    return exact, default


def test_blocks_nest_and_outlast_the_setting():
    assert not is_exact_mode_enabled()
    with exact_mode():
        with pytest.raises(KeyError), exact_mode():
            raise KeyError
        set_exact_mode(False)
        assert is_exact_mode_enabled()
    assert not is_exact_mode_enabled()
    assert exact_mode()(is_exact_mode_enabled)()
    set_exact_mode(True)
    with exact_mode():
        set_exact_mode(True)
    assert is_exact_mode_enabled()


def test_the_setting_takes_only_a_bool():
    with pytest.raises(TypeError, match="True or False"):
        set_exact_mode("off")


def test_blocks_may_overlap_in_two_threads():
    entered, left = threading.Event(), threading.Event()

    @exact_mode()
    def outlast():
        entered.set()
        left.wait()
        return is_exact_mode_enabled()

    with ThreadPoolExecutor() as pool:
        with exact_mode():
            still_exact = pool.submit(outlast)
            entered.wait()
        left.set()
    assert still_exact.result()


def test_a_backward_pass_follows_the_mode_in_any_thread():
    layer = winograd_layer()
    loss = layer(batch()).values().square().sum()

    def gradient():
        return torch.autograd.grad(loss, layer.weight, retain_graph=True)[0]

    with ThreadPoolExecutor() as pool:
        elsewhere = in_both_modes(lambda: pool.submit(gradient).result())
    assert all(map(torch.equal, elsewhere, in_both_modes(gradient)))


def test_forked_workers_inherit_the_mode():
    loader = DataLoader(
        [0],
        collate_fn=lambda _: is_exact_mode_enabled(),
        num_workers=1,
        multiprocessing_context="fork",
    )
    with exact_mode():
        assert list(loader) == [True]
    assert list(loader) == [False]


def test_the_environment_variable():
    script = """
import os, runpy, torchragged
print(torchragged.is_exact_mode_enabled(), flush=True)
os.environ["TORCHRAGGED_EXACT"] = "yes"
runpy.run_path(torchragged._exact.__file__)
"""
    environment = {**os.environ, "TORCHRAGGED_EXACT": "1"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert result.stdout == "True\n"
    assert "TORCHRAGGED_EXACT=yes: expected 0 or 1" in result.stderr


def test_one_compiled_graph_serves_both_modes():
    torch.compiler.reset()
    layer, x, counter = winograd_layer(), batch(), CompileCounterWithBackend("aot_eager")

    def step(model):
        output = model(x).values()
        return torch.cat(
            [output.flatten(), *torch.autograd.grad(output.sum(), layer.weight)[0].flatten(1)]
        )

    compiled = torch.compile(lambda x: layer(x), backend=counter, fullgraph=True)
    results = in_both_modes(lambda: step(compiled))
    assert all(map(torch.equal, results, in_both_modes(lambda: step(layer))))
    assert counter.frame_count == 1


class WithBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = winograd_layer()

    def forward(self, x):
        with exact_mode():
            y = self.conv(x)
        return y.relu()


class Decorated(WithBlock):
    @exact_mode()
    def forward(self, x):
        return self.conv(x).relu()


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
@pytest.mark.parametrize("kind", [WithBlock, Decorated])
def test_a_switch_inside_a_model_is_kept_or_refused(kind):
    torch.compiler.reset()
    model, x = kind().eval(), batch()
    expected, _ = in_both_modes(lambda: model.conv(x).relu().values())
    fused = pickle.loads(pickle.dumps(torchragged.fuse(model)))
    for variant in model, fused, torch.compile(model, backend="aot_eager"):
        for _ in range(2):
            assert torch.equal(variant(x).values(), expected)
            assert not is_exact_mode_enabled()
    with pytest.raises(RuntimeError, match="cannot switch exact mode"):
        torch.export.export(model, (torch.randn(1, 32, 4, 4),))


@torch.no_grad()
def test_a_fused_network_gives_an_image_the_same_bits_alone():
    layers = winograd_layer(), nn.BatchNorm2d(32), nn.SiLU(), nn.MaxPool2d(2), winograd_layer()
    fused = torchragged.fuse(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1)).eval())
    x = batch()
    together, _ = in_both_modes(lambda: fused(x))
    with exact_mode():
        assert torch.equal(together, torch.cat([fused(x[:1]), fused(x[1:])]))
