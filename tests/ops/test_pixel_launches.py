"""How the memory-bound CUDA kernels use the card, by the emulator's count. It is no speed."""

import pytest
import torch

from emulator import harness
from torchragged._ops import norm, pool, reduce, resample

WINDOW = [3, 2, 1, 1, 1] * 2


def scaled(sizes, numerator, denominator=1):
    out_sizes = sizes * numerator // denominator
    return sizes, out_sizes, int(out_sizes.prod(1).sum())


OPS = {
    "mean": lambda x, s: reduce.global_avg_pool(x, None, s),
    "norm": lambda x, s: norm.normalize(x, None, None, s, 4, 1e-5, 4)[0],
    "batch norm": lambda x, s: norm.train_batch_norm(x, None, None, 1e-5, None, None, 0.1),
    "max pool": lambda x, s: pool.max_pool(x, *scaled(s, 1, 2), WINDOW),
    "avg pool": lambda x, s: pool.avg_pool(x, *scaled(s, 1, 2), WINDOW, True, None),
    "nearest": lambda x, s: resample.resize(x, *scaled(s, 2), "nearest", None, None),
    "bilinear": lambda x, s: resample.resize(x, *scaled(s, 2), "bilinear", None, None),
    "flip": lambda x, s: resample.reframe(x, *scaled(s, 1), s - 1, (-1, -1), "constant", 0),
    "unshuffle": lambda x, s: resample.pixel_unshuffle(x, *scaled(s, 1, 2), 2),
}
each_op = pytest.mark.parametrize("name", OPS)


def step(name, x, sizes):
    y = OPS[name](x.requires_grad_(), sizes)
    return y, torch.autograd.grad(y, x, y.detach())[0]


def launches_of(name, sizes, channels=64, dtype=torch.float32, **options):
    sizes = torch.tensor(sizes)
    x = torch.randn(int(sizes.prod(1).sum()), channels).to(dtype)
    with harness.emulated(**options), harness.recorded() as launches:
        step(name, x, sizes)
    return launches


def main_passes(launches):
    """Leaves out the kernels that work on a value per image or chunk, or on a tiny result."""
    return [one for one in launches if not any(k in one.kernel for k in ("item_", "merge_"))]


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_accesses_are_wide_and_fill_their_sectors(name, dtype):
    launches = main_passes(launches_of(name, [(12, 10), (2, 6), (16, 16)], dtype=dtype))
    assert len(launches) >= 2
    for launch in launches:
        assert launch.bytes_per_access == 16, launch
        assert launch.bank_conflicts == 0, launch
        assert launch.sector_use == 1, launch


@each_op
def test_launches_do_not_depend_on_the_image_count(name):
    few, many = (launches_of(name, [(2, 2)] * count, 16) for count in (100, 400))
    assert [launch.kernel for launch in few] == [launch.kernel for launch in many]


@each_op
@pytest.mark.parametrize("sizes", [[(64, 64)], [(4, 4)] * 256], ids=["one", "many"])
def test_any_batch_spreads_over_the_card(name, sizes):
    for launch in main_passes(launches_of(name, sizes, emulator_multiprocessors=8)):
        assert launch.blocks >= 8, launch


def test_batch_norm_takes_two_launches_each_way_at_any_size():
    x, running = torch.empty(3_000_000, 8, requires_grad=True), torch.ones(2, 8)
    with harness.dry_run() as launches:
        y = norm.train_batch_norm(x, None, None, 1e-5, *running, 0.1)
        torch.autograd.grad(y, x, y.detach())
    assert len(launches) == 4


@pytest.mark.parametrize("backwards", [0, 1])
def test_chunks_merge_in_trees_of_any_depth(backwards):
    """A chunk has 32 rows here. The second run needs the counters that the first left."""
    lengths = [32, 33, 0, 32 * 16, 32 * 16 + 1, 5, 32 * 256 + 1, 32 * 17]
    x, sizes = torch.randint(-9, 9, (sum(lengths), 33)).float(), torch.tensor(lengths)
    sizes = torch.stack([torch.ones_like(sizes), sizes], 1)
    expected = torch.stack([part.sum(0) for part in x.split(lengths)])
    with harness.emulated(emulator_reversed=backwards):
        for sign in 1, -1:
            assert torch.equal(reduce.image_sum(sign * x, None, sizes), sign * expected)


def test_threads_share_a_large_window():
    x, sizes = torch.randn(96 * 96, 64), torch.tensor([[96, 96]])
    with harness.emulated(emulator_multiprocessors=8), harness.recorded() as launches:
        pool.avg_pool(x, sizes, torch.tensor([[1, 2]]), 2)
    assert launches[0].blocks >= 8


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_order_of_threads_does_not_matter(name, dtype):
    x, sizes = torch.randn(520, 32).to(dtype), torch.tensor([[2, 4], [16, 32]])
    with harness.emulated():
        forwards = step(name, x, sizes)
    with harness.emulated(emulator_reversed=1):
        backwards = step(name, x, sizes)
    assert all(map(torch.equal, forwards, backwards))
