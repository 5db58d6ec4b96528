"""torch.compile on a GPU, where Inductor writes Triton and the sizes stay on the host."""

import copy

import pytest
import torch
import torch.nn.functional as F
from alone import assert_gradients_close, batch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import torchragged
from oracle import assert_close

pytestmark = pytest.mark.gpu
each_compiler = pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.hardware)]
)
BATCHES = [(5, 7), (9, 4), (6, 6)], [(8, 11), (4, 5)], [(7, 4), (12, 9), (5, 5), (4, 13)]


class Small(nn.Module):
    """Our kernels, with pointwise work for Inductor between them."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.SiLU(), nn.MaxPool2d(2)
        )
        self.head = nn.Sequential(nn.Conv2d(16, 3, 1), nn.GroupNorm(1, 3))

    def forward(self, x):
        features = self.down(x)
        gated = features * features.mean((2, 3), keepdim=True).tanh()
        return x + F.interpolate(self.head(gated), x.shape[2:], mode="bilinear")


def compiled(model, compiler):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    return torch.compile(model, backend=counter, fullgraph=True), counter


@each_compiler
def test_training_compiles_once_and_agrees_with_the_cpu(compiler):
    reference = Small().double()
    model = copy.deepcopy(reference).cuda()
    run, counter = compiled(model, compiler)
    for sizes in BATCHES:
        x = batch(sizes, 3)
        outputs = run(x.cuda()), reference(x)
        assert_close(*(output.values() for output in outputs), 1e-9)
        gradients = [
            torch.autograd.grad(output.square().sum(), list(network.parameters()))
            for output, network in zip(outputs, (model, reference))
        ]
        assert_gradients_close(*gradients, 1e-9)
    assert counter.frame_count == 1


@each_compiler
def test_fused_inference_under_autocast_never_waits(compiler):
    reference = Small().eval()
    run, counter = compiled(torchragged.fuse(copy.deepcopy(reference).cuda()), compiler)
    reference.double()
    for index, sizes in enumerate(BATCHES):
        x = batch(sizes, 3)
        on_card = x.float().cuda()
        torch.cuda.set_sync_debug_mode("error" if index else "default")  # Compiling may wait.
        try:
            with torch.no_grad(), torch.autocast("cuda", torch.float16):
                output = run(on_card)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        for actual, image in zip(output, x, strict=True):
            assert_close(actual, reference(image[None])[0], 1e-2)
    assert counter.frame_count == 1
