"""How the strided copy and the scans use the card, by the emulator's count. It is no speed."""

import pytest
import torch
from ops.test_conv_cuda import after_zeros
from ops.test_copy import IDIOMS, plan_of

from emulator import harness
from torchragged._ops import scan
from torchragged._ops.copy import strided_copy


def launches_of(name, shapes, dtype=torch.float32):
    """The copy's launch, then its gradient's."""
    plan, read, written = plan_of(shapes, IDIOMS[name])
    x = torch.randn(read).to(dtype).requires_grad_()
    with harness.emulated(), harness.recorded() as launches:
        y = strided_copy([x], [plan], written)
        y.backward(y.detach())
    assert len(launches) == 2
    return launches


@pytest.mark.parametrize("name", ["same", "swap sides", "windows", "crop", "every other"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_whole_pixels_move_in_wide_accesses(name, dtype):
    for launch in launches_of(name, [(12, 10, 64), (2, 6, 64), (16, 70, 64)], dtype):
        assert launch.bytes_per_access == 16, launch
        assert launch.sector_use == 1, launch
        assert launch.shared_requests == 0, launch


@pytest.mark.parametrize("name", ["planes", "swap sides", "space to depth"])
@pytest.mark.parametrize("channels", [1, 3, 4, 64])
def test_transposes_fill_their_sectors(name, channels):
    for launch in launches_of(name, [(32, 64, channels), (64, 32, channels)]):
        assert launch.sector_use == 1, launch
        # Runs of three do not divide the banks evenly.
        allowed = launch.shared_requests // 2 if channels == 3 else 0
        assert launch.bank_conflicts <= allowed, launch


def test_offsets_beyond_32_bits(backend):
    tail = torch.arange(1, 13, dtype=torch.uint8)
    source = after_zeros(2**32 + 5, tail[:, None], backend.device)
    source[:4, 0] = tail[:4] + 100
    # The first row's stride is too long for one tile. The second row starts far in.
    plan = [[[0, 4, 2], [0, 1, 2**32 + 5], [0, 2, 1]], [[0, 2, 3], [2**32 + 11, 1, 2], [8, 3, 1]]]
    result = strided_copy([source], [torch.tensor(plan)], 14)
    assert result.tolist() == [101, 1, 102, 2, 103, 3, 104, 4, 7, 9, 11, 8, 10, 12]


def test_a_result_beyond_32_bits():
    head, size = torch.arange(200, dtype=torch.uint8), 2**32 + 200
    source = after_zeros(2**32, head[:, None], "cpu")
    source[:200, 0] = head + 1
    with harness.emulated(emulator_last_blocks=1):
        result = strided_copy([source], [torch.tensor([[[0, size], [size - 1, -1], [0, 1]]])], size)
    assert torch.equal(result[-200:], (head + 1).flip(0))


@pytest.mark.parametrize("channels", [1, 4, 64])
@pytest.mark.parametrize("lengths", [[8192], [2] * 4096], ids=["one", "many"])
def test_scans_spread_and_fill_their_sectors(channels, lengths):
    x = torch.randn(8192, channels)
    with harness.emulated(), harness.recorded() as launches:
        scan.cumsum(x, torch.tensor(lengths))
    assert len(launches) <= 5
    assert launches[-1].blocks == channels
    assert launches[-1].sector_use > 0.99


def test_order_of_threads_does_not_matter():
    x, lengths = torch.randn(3000, 5), torch.tensor([700, 2, 2298])
    plan, _, size = plan_of([(50, 60, 5)], IDIOMS["planes"])
    results = []
    for backwards in 0, 1:
        with harness.emulated(emulator_reversed=backwards):
            results.append((scan.cumsum(x, lengths), strided_copy([x], [plan], size)))
    assert all(map(torch.equal, *results))
