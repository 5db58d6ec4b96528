import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from alone import batch, check_alone
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from oracle import assert_close
from torchragged._ops import cpu_only, pages
from torchragged._overrides import wide_linear

SIZES = [(9, 7), (1, 1), (5, 12)]


@pytest.fixture(autouse=True)
def on_any_processor_and_small_batches(monkeypatch):
    monkeypatch.setattr(wide_linear, "MIN_MULTIPLICATIONS", 0)
    monkeypatch.setattr(wide_linear, "_HAS_WIDE_VECTORS", True)
    torch.compiler.reset()


class OnTokens(nn.Linear):
    def forward(self, x):
        tokens = x.flatten(2).mT
        halves = tokens.unflatten(2, (2, -1)).transpose(1, 2)
        inputs = tokens[..., :64], tokens[:, 1:, 64:], halves
        return [F.linear(own, self.weight, self.bias).relu_() for own in inputs]


def convolutions(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_flop_counts()["Global"].get(torch.ops.torchragged.conv2d, 0)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("longest", [wide_linear.MAX_SIDE, 62, 50])
def test_each_image_gets_what_it_would_alone(bias, longest, monkeypatch):
    monkeypatch.setattr(wide_linear, "MAX_SIDE", longest)
    layer, x = OnTokens(64, 70, bias), batch([*SIZES[::2], (1, 2)], 128)
    check_alone(layer, x, dtype=torch.float32)
    assert convolutions(lambda: layer(x.float())) == 2 * 64 * 70 * (125 + 122 + 250)


def test_second_derivatives():
    x, weight = batch(SIZES, 64).flatten(2).mT, torch.randn(64, 64).double()
    grads = []
    for dtype in torch.float32, torch.float64:
        inputs = [tensor.to(dtype).detach().requires_grad_() for tensor in (x, weight.T)]
        (grad,) = torch.autograd.grad(
            F.linear(*inputs).square().sum(), inputs[0], create_graph=True
        )
        grads.append(torch.autograd.grad(grad.square().sum(), inputs[1])[0])
    assert_close(*grads)


def test_what_the_kernel_lacks_stays_torchs():
    x, weight = batch(SIZES, 64, torch.float32).flatten(2).mT, torch.randn(64, 64)
    with torch.autocast("cpu"):
        assert F.linear(x, weight).dtype == torch.bfloat16
    with forward_ad.dual_level():
        output = F.linear(x, forward_ad.make_dual(weight, weight)).values()
        assert_close(*forward_ad.unpack_dual(output))
    assert convolutions(lambda: F.linear(x, weight, torch.ones(1))) == 0
    assert F.linear(x[:, 99:], weight).values().shape == (0, 64)
    with pytest.raises(RuntimeError, match="same dtype"):
        F.linear(x, weight.double())
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        F.linear(x, torch.randn(64, 128))


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_one_graph_serves_all_sizes(compiler):
    layer, counter = nn.Linear(64, 64), CompileCounterWithBackend(compiler)
    compiled = torch.compile(lambda x: layer(x.flatten(2).mT), backend=counter, fullgraph=True)
    for sizes in SIZES, [(2, 1), (1, 2)]:
        x = batch(sizes, 64, torch.float32)
        outputs = compiled(x).values(), layer(x.values())
        assert_close(*outputs)
        assert_close(*[torch.autograd.grad(y.square().sum(), layer.weight)[0] for y in outputs])
    assert counter.frame_count == 1 and "conv2d" in counter.graphs[0].code


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_on_huge_pages_has_torchs_bits(approximate, monkeypatch):
    monkeypatch.setattr(pages, "MIN_BYTES", 0)
    monkeypatch.setattr(cpu_only, "MIN_ELEMENTS", 0)
    x = batch(SIZES, 8).requires_grad_()
    values = x.values().detach().requires_grad_()
    output, expected = (F.gelu(own, approximate=approximate) for own in (x, values))
    assert output.grad_fn.name() == "ActivationBackward" and torch.equal(output.values(), expected)
    for further in False, True:
        grad, wanted = [
            torch.autograd.grad(y.square().sum(), own, retain_graph=True, create_graph=further)[0]
            for y, own in [(output, x), (expected, values)]
        ]
        assert_close(grad.values(), wanted)
    seconds = [torch.autograd.grad(g.sum(), own)[0] for g, own in [(grad, x), (wanted, values)]]
    assert_close(seconds[0].values(), seconds[1])


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no such pages"
)
def test_a_large_result_asks_for_huge_pages():
    tensor = pages.empty(torch.empty(0), (pages.MIN_BYTES,))
    middle = tensor.data_ptr() + tensor.nbytes // 2
    smaps = Path("/proc/self/smaps").read_text()
    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", smaps, re.MULTILINE | re.DOTALL)
    (flags,) = [own for start, stop, own in regions if int(start, 16) <= middle < int(stop, 16)]
    assert "hg" in flags.split()
