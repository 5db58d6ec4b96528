"""All the memory-bound ops in a row: traced, on unaligned buffers, and past 2^31 elements."""

import pytest
import torch

from oracle import assert_close
from torchragged._ops import norm, pool, reduce, resample

WINDOW = [3, 2, 1, 1, 1] * 2


def count(sizes):
    pixels = sizes.prod(1).sum().item()
    torch._check(pixels > 1)
    return pixels


def chain(values, sizes, running):
    """Under Dynamo no row count in here is known."""
    pixels, doubled = count(sizes), count(2 * sizes)
    x = reduce.image_expand(values, sizes, pixels)
    x = resample.reframe(x, sizes, sizes, pixels, (-1, 1), (1, 1), "constant", 0.5)
    x = resample.resize(x, sizes, 2 * sizes, doubled, "bicubic", False, (2.0, 2.0))
    x, mean, variance = norm.normalize(x, values[0], None, None, 4, 1e-5, 4)
    norm.update_running_stats(*running, mean, variance, doubled, 0.1)
    x = resample.pixel_unshuffle(x, 2 * sizes, sizes, pixels, 2)
    x = resample.pixel_shuffle(x.sin(), sizes, 2 * sizes, doubled, 2)
    x = pool.max_pool(x, 2 * sizes, sizes, pixels, WINDOW) + pool.avg_pool(
        x, 2 * sizes, sizes, pixels, WINDOW, False, None
    )
    x = norm.normalize(reduce.image_affine(x, values, values, sizes), None, None, sizes, 2, 1.0, 0)[
        0
    ]
    pooled = reduce.global_avg_pool(x, x.sigmoid(), sizes) + reduce.global_avg_pool(x, None, sizes)
    spread = reduce.image_moments(x, sizes)[1] + reduce.image_sum(x, x, sizes)
    return pooled + spread + reduce.image_max(x, sizes)[0]


def test_one_graph_serves_every_batch():
    compiled = torch.compile(chain, backend="aot_eager", fullgraph=True)
    for images, stance in ((3, "default"), (5, "fail_on_recompile")):
        values, sizes = torch.randn(images, 4).double(), torch.randint(2, 7, (images, 2))
        for tensor in (values.requires_grad_(), sizes):
            torch._dynamo.mark_dynamic(tensor, 0)
        results = []
        for function in (compiled, chain):
            running = torch.zeros(4), torch.ones(4)
            with torch.compiler.set_stance(stance):
                output = function(values, sizes, running)
            results.append((output, *torch.autograd.grad(output.sum(), values), *running))
        for actual, expected in zip(*results):
            assert_close(actual, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_buffers_aligned_to_one_element(backend, dtype):
    sizes, halved = torch.tensor([[4, 6], [2, 2]]), torch.tensor([[2, 3], [1, 1]])
    shifted = torch.randn(1 + 28 * 16).to(backend.device, dtype)[1:].view(28, 16)
    scale = torch.randn(33, device=backend.device)[1:].view(2, 16)
    for function in (
        lambda x: reduce.image_sum(x.clone(), x, sizes),
        lambda x: reduce.image_affine(
            x.clone(), scale if x is shifted else scale.clone(), None, sizes
        ),
        lambda x: norm.normalize(x, None, None, sizes, 2, 1e-5, 0)[0],
        lambda x: pool.max_pool(x, sizes, halved, 7, WINDOW),
        lambda x: resample.resize(x, sizes, halved, 7, "nearest", None, None),
        lambda x: resample.pixel_unshuffle(x, sizes, halved, 7, 2),
    ):
        assert_close(function(shifted), function(shifted.clone()))


@pytest.mark.slow
@pytest.mark.hardware
def test_offsets_beyond_31_bits(backend):
    if backend.name == "emulator":
        pytest.skip("would take hours")
    sizes = torch.tensor([[2048, 2048], [2, 2]])
    values = torch.tensor([[1.0], [3.0]], device=backend.device).bfloat16().expand(2, 512)
    x = reduce.image_expand(values, sizes, 2**22 + 4)
    x[-1] = 7
    assert reduce.global_avg_pool(x, None, sizes)[:, -1].tolist() == [1, 4]
    layout = sizes, torch.ones_like(sizes), 2
    assert pool.max_pool(x, *layout, torch.tensor([[2, 2048, 1, 0, 0] * 2] * 2))[
        :, -1
    ].tolist() == [1, 7]
    assert resample.resize(x, *layout, "bilinear", False, None)[:, -1].tolist() == [1, 4]
    assert reduce.image_affine(x, values.float(), None, sizes)[-2:, -1].tolist() == [9, 21]
