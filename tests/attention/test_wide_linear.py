import pytest
import torch
import torch.nn.functional as F
from alone import batch, check_alone
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from oracle import assert_close
from torchragged._overrides import wide_linear

SIZES = [(9, 7), (1, 1), (5, 12)]


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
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
        (grad,) = torch.autograd.grad(F.linear(*inputs).square().sum(), inputs[0], create_graph=True)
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


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_all_sizes(compiler):
    layer, counter = nn.Linear(64, 64), CompileCounterWithBackend(compiler)
    compiled = torch.compile(lambda x: layer(x.flatten(2).mT), backend=counter, fullgraph=True)
    for sizes in SIZES, [(1, 1), (1, 2)]:
        x = batch(sizes, 64, torch.float32)
        outputs = compiled(x).values(), layer(x.values())
        assert_close(*outputs)
        assert_close(*[torch.autograd.grad(y.square().sum(), layer.weight)[0] for y in outputs])
    assert counter.frame_count == 1 and "conv2d" in counter.graphs[0].code
