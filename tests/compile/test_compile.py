import copy
import random
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from alone import assert_gradients_close, batch, check_alone, leaves
from distributed import distributed_gradients
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from unet import UNet
from zoo import build, enliven

import torchragged
from oracle import assert_close
from torchragged import RaggedBatch


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Small(nn.Module):
    """One of each kind of kernel."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))
        self.main, self.skip = nn.Conv2d(8, 8, 3, 2, 1), nn.Conv2d(8, 8, 1)
        self.norm = nn.GroupNorm(2, 8)

    def forward(self, x):
        x = self.stem(x)
        y = self.main(x)
        y += self.skip(F.max_pool2d(x, 2, ceil_mode=True))
        y = self.norm(y) * y.mean((2, 3), keepdim=True).sigmoid()
        return F.interpolate(y, size=x.shape[-2:], mode="bilinear") + x


def loss_of(model, x, target):
    outputs = leaves(model(x))
    loss = sum(output.square().mean() for output in outputs)
    if isinstance(outputs[0], RaggedBatch):
        loss = loss + F.cross_entropy(F.interpolate(outputs[0], target.shape[1:]), target)
    return outputs, loss


def check_one_graph(model, backend, fullgraph, least=4, batches=20, tolerance=1e-9, graphs=1):
    counter, twin, rng = CompileCounterWithBackend(backend), copy.deepcopy(model), random.Random(0)
    compiled = torch.compile(loss_of, backend=counter, fullgraph=fullgraph)
    for layer in twin.modules():
        if backend == "inductor" and isinstance(layer, nn.Hardsigmoid):
            # torch's eager gradient has its 1/6 in float32, also for float64. Inductor's is exact.
            layer.forward = lambda x: F.relu6(x + 3) / 6
    dtype = next(model.parameters()).dtype
    for _ in range(batches):
        sizes = [[least + rng.randint(0, 9) for _ in "hw"] for _ in range(rng.randint(2, 5))]
        x = batch(sizes, 3, dtype)
        target = RaggedBatch.from_images([torch.randint(2, size) for size in sizes])
        results = []
        for run, network in ((compiled, model), (loss_of, twin)):
            torch.manual_seed(1)
            outputs, loss = run(network, x, target)
            results.append((outputs, torch.autograd.grad(loss, list(network.parameters()))))
        for actual, expected in zip(results[0][0], results[1][0], strict=True):
            assert (type(actual), actual.dtype) == (type(expected), expected.dtype)
            for image, wanted in zip(actual, expected, strict=True):
                assert_close(image, wanted, tolerance)
        assert_gradients_close(results[0][1], results[1][1], tolerance)
    for ours, theirs in zip(model.buffers(), twin.buffers()):
        assert_close(ours, theirs, tolerance)
    assert graphs is None or counter.frame_count == graphs


@pytest.mark.parametrize("fullgraph", [True, False])
def test_inductor_compiles_once(fullgraph):
    check_one_graph(Small().double(), "inductor", fullgraph)


def model_named(name):
    if name == "unet":
        return UNet(width=4)
    if name == "torchvision/convnext":
        from torchvision.models.convnext import CNBlockConfig, ConvNeXt

        stages = [CNBlockConfig(8, 16, 2), CNBlockConfig(16, None, 1)]
        return ConvNeXt(stages, stochastic_depth_prob=0.3, layer_scale=0.5, num_classes=5)
    return build(name)


MODELS = [
    "unet",
    *(
        f"torchvision/{name}"
        for name in ("resnet18", "mobilenet_v3_small", "convnext", "FeaturePyramidNetwork")
    ),
]


@pytest.mark.parametrize("name", MODELS)
def test_models_compile_once(name):
    check_one_graph(model_named(name).double(), "aot_eager", True, least=32, batches=3)


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_models_compile_once_with_inductor(name, fullgraph):
    with torch._inductor.config.patch(fallback_random=True):
        check_one_graph(model_named(name).double(), "inductor", fullgraph, least=32)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torchvision/deeplabv3_mobilenet_v3_large", "smp/Unet"])
def test_models_that_need_graph_breaks(name):
    sizes = [(32, 96), (64, 32)]
    check_alone(enliven(build(name), sizes), batch(sizes, 3), tolerance=1e-9, run=traced)


def traced(function, fullgraph=False):
    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)


def whole(function):
    return traced(function, fullgraph=True)


@pytest.mark.parametrize("inner", ["eager", "aot_eager_decomp_partition"])
def test_relu_keeps_no_mask_on_the_cpu(inner):
    def function(x):
        y = x * 2
        y[:, 1:].relu_()
        return F.max_pool2d(F.relu(x.relu_() - y), 2).sum() + y.square().sum()

    def gradient(run):
        values = torch.randn(33, 3, generator=torch.Generator().manual_seed(0), requires_grad=True)
        x = RaggedBatch.from_packed(values * 1, [(4, 6), (3, 3)])
        return torch.autograd.grad(run(x) + x.sum(), values)[0]

    compiled, saved = torch.compile(function, backend=inner, fullgraph=True), set()
    assert_close(gradient(compiled), gradient(function))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t.dtype) or t, lambda t: t):
        gradient(compiled)
    assert torch.float32 in saved and torch.bool not in saved


def test_a_batch_of_one():
    compiled = whole(model := enliven(Small()).double())
    for sizes in ([(4, 5), (3, 3)], [(7, 2)], [(1, 1)]):
        x = batch(sizes, 3)
        assert_close(compiled(x).values(), model(x).values())


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        check_one_graph(Small(), "aot_eager", True, batches=3, tolerance=1.6e-2)


def test_a_fused_model():
    model = nn.Sequential(*Small().stem, nn.Conv2d(8, 4, 3), nn.SiLU(), nn.AdaptiveAvgPool2d(1))
    model, x = enliven(model).double(), batch(channels=3)
    assert_close(whole(torchragged.fuse(model))(x), model(x))


@pytest.mark.slow
def test_distributed_data_parallel(tmp_path):
    model, batches = (
        enliven(UNet(width=12)).double(),
        [batch([(9, 8)] * 3, 3), batch([(8, 11), (16, 9)], 3)],
    )
    for image in (image for x in batches for image in x):
        (model(image[None]).square().sum() / 2).backward()
    for grads in distributed_gradients(model, batches, tmp_path, "aot_eager"):
        assert_gradients_close(grads, [parameter.grad for parameter in model.parameters()])


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean((2, 3), keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.flatten(1).mean(1).view(-1, 1, 1, 1)


class Passing(Centre):
    @staticmethod
    def forward(ctx, x):
        return x


def branch(x):
    h, w = x.sin().shape[2:]
    return F.pad(x, (0, w % 2, h % 2, 0)) if h > 2 else x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: Centre.apply(x.sin()).cos(),
        lambda x: Passing.apply(x.sin()).cos(),
        lambda x: torchragged.per_image(lambda image: image.cumsum(2))(x.sin()).cos(),
        branch,
    ],
    ids=["Function", "identity Function", "per_image", "branch"],
)
def test_graph_breaks_keep_the_answer(function):
    check_alone(function, batch(), run=traced)


def test_a_plain_tensor_takes_a_batchs_sizes_in_a_full_graph():
    def function(x):
        return F.interpolate(x.mean((2, 3), keepdim=True), x.shape[2:], mode="bilinear") * x

    check_alone(function, batch(), run=whole)


def test_a_users_function_is_refused_in_a_full_graph():
    with pytest.raises(Exception, match=r"autograd\.Function"):
        whole(lambda x: Centre.apply(x).sum())(batch().requires_grad_())


@pytest.mark.parametrize("backend_name", ["aot_eager", "inductor"])
def test_size_errors_survive_compilation(backend_name):
    def function(x, y):
        return F.max_pool2d(x, 2).sum() + (x * y).sum()

    compiled = torch.compile(function, backend=backend_name, fullgraph=True)
    compiled(batch(), batch())
    with pytest.raises(RuntimeError, match="image 1 do not match: 2x3 and 3x2"):
        compiled(batch([(4, 4), (2, 3)]), batch([(4, 4), (3, 2)]))
    with pytest.raises(RuntimeError, match="image 1, which is 1x3 here, is too small"):
        compiled(batch([(4, 4), (1, 3)]), batch([(4, 4), (1, 3)]))


class Checkpointed(Small):
    def forward(self, x):
        return checkpoint(super().forward, x.sin(), use_reentrant=False).cos()


@pytest.mark.parametrize("fullgraph", [True, False])
def test_checkpoint(fullgraph):
    check_one_graph(enliven(Checkpointed()).double(), "aot_eager", fullgraph, batches=3)


class OverPlainTensors(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, values, sizes):
        output = self.model(RaggedBatch.from_packed(values, sizes))
        return output.values(), output.image_sizes


def test_export(tmp_path):
    model, x = enliven(Small()).double(), batch(channels=3)
    dynamic = [{0: torch.export.Dim.DYNAMIC}] * 2
    inputs = x.values(), x.image_sizes
    program = torch.export.export(
        OverPlainTensors(model), inputs, dynamic_shapes=dynamic, strict=True
    )
    torch.export.save(program, tmp_path / "model.pt2")
    other = batch([(3, 12), (8, 8), (2, 2), (7, 5)], 3)
    values, sizes = torch.export.load(tmp_path / "model.pt2").module()(
        other.values(), other.image_sizes
    )
    assert_close(values, model(other).values())
    assert torch.equal(sizes, other.image_sizes)


@pytest.mark.parametrize("copied", [False, True])
def test_the_default_mode_of_export_says_what_to_change(copied):
    x = batch(channels=3)
    inputs = x.values().clone() if copied else x.values(), x.image_sizes
    with pytest.raises(NotImplementedError, match=r"default mode.*Pass strict=True"):
        torch.export.export(OverPlainTensors(nn.ReLU()), inputs)


@pytest.mark.parametrize("strict", [False, True])
def test_a_batch_is_not_exported_as_a_constant(strict):
    with pytest.raises(RuntimeError, match=r"export a wrapper that takes x\.values"):
        torch.export.export(nn.ReLU(), (batch(),), strict=strict)


@pytest.mark.filterwarnings("ignore")
def test_the_tracing_exporter_of_onnx_is_refused(tmp_path):
    x = batch()
    with pytest.raises(NotImplementedError, match="ONNX has no operators"):
        inputs = x.values(), x.image_sizes
        torch.onnx.export(OverPlainTensors(nn.ReLU()), inputs, tmp_path / "x.onnx", dynamo=False)


def test_eager_mode_needs_no_private_api_of_the_compiler():
    script = """
import sys, torch
del torch._C._dynamo.eval_frame.set_code_exec_strategy, torch._guards.CompileContext.try_get
from torchragged import RaggedBatch
x = RaggedBatch.from_images([torch.ones(1, 2, 3)]).requires_grad_()
torch.nn.functional.conv2d(x, torch.ones(1, 1, 2, 2)).sum().backward()
assert x.grad.sum() == 8 and "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
