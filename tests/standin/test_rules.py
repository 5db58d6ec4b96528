"""torch's rules for a GPU. The stand-in is held to them here, and a card shows them true."""

import pytest
import torch

pytestmark = pytest.mark.gpu


@pytest.fixture
def x():
    return torch.arange(6.0).view(2, 3).cuda()


@pytest.fixture
def no_waiting(x):
    torch.cuda.set_sync_debug_mode("error")
    yield
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "mixed",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x, torch.ones(2, 3)]),
        lambda x: x @ torch.ones(3, 3),
        lambda x: x.index_select(0, torch.tensor([1])),
        lambda x: torch.ones(()).add_(x.sum()),
    ],
)
def test_devices_do_not_mix(x, mixed):
    with pytest.raises(RuntimeError, match="device"):
        mixed(x)


@pytest.mark.parametrize(
    "waiting",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.nonzero(),
        lambda x: x[x > 2],
        lambda x: x[torch.tensor([1, 0])],
        lambda x: x.repeat_interleave(x[:, 0].long(), 0),
        lambda x: torch.ones(3).cuda(),
        lambda x: torch.tensor([1, 2], device="cuda"),
    ],
)
def test_what_waits(x, no_waiting, waiting):
    with pytest.raises(RuntimeError, match="synchronizing"):
        waiting(x)


def test_what_does_not_wait(x, no_waiting):
    order = torch.tensor([1, 0]).pin_memory()
    assert order[1:].is_pinned() and not order.clone().is_pinned()
    order = order.to("cuda", non_blocking=True)
    result = (x[order] * torch.tensor(2.0)).repeat_interleave(order + 1, 0, output_size=3)
    torch.cuda.set_sync_debug_mode("default")
    assert result.tolist() == [[6, 8, 10], [6, 8, 10], [0, 2, 4]]


def test_views_share_memory_and_an_output_grows(x):
    x.T[1:].mul_(2)
    out = x.new_empty(0)
    assert torch.cumsum(x, 1, out=out) is out
    assert out.is_cuda and out.tolist() == [[0, 2, 6], [3, 11, 21]]
    with pytest.raises(TypeError, match="cuda"):
        out.numpy()
