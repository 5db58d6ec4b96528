"""Long runs, threads, failures and devices."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import unet
from alone import batch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import build

from torchragged import _C, RaggedBatch, _backends
from torchragged._overrides import autocast


def test_memory_stays_flat_over_fresh_sizes():
    script = """
import resource, torch
from torchragged import RaggedBatch
layers = torch.nn.Conv2d(3, 8, 3, 2, 1), torch.nn.BatchNorm2d(8), torch.nn.ReLU(True)
model, peaks = torch.nn.Sequential(*layers), []
torch.set_num_threads(1)
for step in range(2500):
    sizes = torch.randint(1, 4, (400, 2))
    x = RaggedBatch.from_packed(torch.randn(int(sizes.prod(1).sum()), 3), sizes)
    torch.nn.functional.interpolate(model(x), x.shape[2:]).mean((2, 3)).sum().backward()
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
print(peaks[-1] - peaks[499])
"""
    growth = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout
    assert int(growth) < 4096  # Kilobytes. One size table kept per step would be 12,500.


def test_a_step_leaves_no_reference_cycles():
    """In a process of its own, where no other test's threads or leftovers make garbage."""
    script = """
import gc, torch, unet
from torchragged import RaggedBatch
model = unet.UNet(width=2)
def step():
    model(RaggedBatch.from_images([torch.rand(3, 9, 8), torch.rand(3, 8, 13)])).mean().backward()
step()
while gc.collect():
    pass
gc.disable()
step()
assert gc.collect() == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(unet.__file__).parent)


def test_two_threads_run_one_model():
    model = unet.UNet(width=4).double().eval()
    batches = [batch(torch.randint(8, 30, (3, 2)).tolist(), 3) for _ in range(8)] * 3

    def run(x):
        y = model(x)
        return y.values(), torch.autograd.grad(y.square().sum(), model.stem[0].weight)[0]

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(run, batches))
    torch.testing.assert_close(together, [run(x) for x in batches], rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    "failing",
    [
        lambda x, norm: x.add_(x.flip(0)),
        lambda x, norm: x.mul_(torch.ones(3, 5, 1, 1)),
        lambda x, norm: x[:, :, 1:].copy_(x),
        lambda x, norm: F.batch_norm(x, norm.running_mean, norm.running_var[:3], training=True),
        lambda x, norm: F.instance_norm(x, norm.running_mean, norm.running_var[:3]),
    ],
)
def test_a_failed_op_leaves_its_inputs(failing):
    x, norm = batch(), torch.nn.BatchNorm2d(4).double()
    before = x.clone()
    with pytest.raises(RuntimeError):
        failing(x, norm)
    assert torch.equal(x, before)
    assert norm.running_mean.tolist() == [0] * 4


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (torch.ones(1, 2, dtype=torch.int64).expand(_C.MAX_IMAGES + 1, 2), "1 to 16777216 images"),
        (torch.ones(1, 2, dtype=torch.int32).expand(2**40, 2), "1 to 16777216 images"),
        ([(_C.MAX_SIDE + 1, 1)], "a side must be 1 to 16777216"),
        ([(50_000, 40_001)], "at most 2000000000 pixels"),
    ],
    ids=["images", "far too many images", "side", "pixels"],
)
def test_limits(sizes, message):
    with pytest.raises(ValueError, match=message):
        RaggedBatch.from_packed(torch.ones(1, 1), sizes)


def test_batches_at_the_limits_are_accepted():
    for size in ((_C.MAX_SIDE, 1), (50_000, 40_000)):
        x = RaggedBatch.from_packed(torch.ones(1, 1).expand(size[0] * size[1], 1), [size])
        assert x[0].shape == (1, *size)


class DeviceWatch(TorchDispatchMode):
    """A meta tensor has no values, so reading one back raises. This checks where operands are."""

    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torchragged":
            self.ops.add(op)
            for argument, value in zip(op._schema.arguments, args):
                if torch.is_tensor(value):
                    assert value.device.type == ("cpu" if "sizes" in argument.name else "meta")
        return op(*args, **(kwargs or {}))


def test_a_training_step_never_reads_the_device():
    model = build("torchvision/resnet18").to("meta")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    x = batch([(40, 50), (33, 70)], 3, torch.float32).to("meta", non_blocking=True)
    with DeviceWatch() as watch:
        F.cross_entropy(model(x), torch.zeros(2, dtype=torch.long, device="meta")).backward()
        optimizer.step()
    assert torch.ops.torchragged.conv2d_weight_grad.default in watch.ops


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_training_step_never_waits_for_the_gpu(backend):
    model = build("torchvision/resnet18").cuda()
    x = batch([(40, 50), (33, 70)], 3, torch.float32).pin_memory()
    torch.cuda.set_sync_debug_mode("error")
    try:
        model(x.to("cuda", non_blocking=True)).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert model.conv1.weight.grad.isfinite().all()


UNDER_AUTOCAST = {
    "group_norm": lambda x: F.group_norm(x, 2),
    "instance_norm": F.instance_norm,
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "interpolate": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "reflect": lambda x: F.pad(x, (1,) * 4, "reflect"),
    "replicate": lambda x: F.pad(x, (1,) * 4, "replicate"),
    "constant": lambda x: F.pad(x, (1,) * 4),
    "max_pool2d": lambda x: F.max_pool2d(x, 2),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
    "adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, 2),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "sum": lambda x: x.sum((2, 3)),
    "mean": lambda x: x.mean((2, 3)),
    "var": lambda x: x.var((2, 3)),
    "amax": lambda x: x.amax((2, 3)),
    "logsumexp": lambda x: x.logsumexp((2, 3)),
    "norm": lambda x: torch.linalg.vector_norm(x, dim=(2, 3)),
    "softmax": lambda x: x.flatten(2).softmax(2),
}


@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_autocast_gives_the_dense_dtype(backend, name):
    x = batch([(4, 4)] * 2, dtype=torch.bfloat16).to(backend.device)
    with torch.autocast(backend.device, torch.bfloat16):
        assert UNDER_AUTOCAST[name](x).dtype == UNDER_AUTOCAST[name](x.to_padded()).dtype


@pytest.mark.skipif(torch.version.cuda is None, reason="fake CUDA tensors need a CUDA build")
@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_cuda_autocast_policy_on_fake_tensors(name):
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            result = UNDER_AUTOCAST[name](torch.empty(2, 4, 4, 4, dtype=torch.half, device="cuda"))
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert (result.dtype == torch.float32) == (name in autocast.IN_FLOAT32["cuda"])


def test_a_build_without_cuda_kernels_names_the_fix():
    _C.set_backend(cuda=False, path="")  # The same look-up serves CUDA tensors.
    try:
        with pytest.raises(RuntimeError, match=r"built without CUDA kernels.*nvcc"):
            F.max_pool2d(batch(), 2)
    finally:
        _backends.use_defaults()
