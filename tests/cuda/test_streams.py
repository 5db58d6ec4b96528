"""What only a card can show: the order of work on streams, and graph capture."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from ops.test_conv import LAYERS
from ops.test_conv_cuda import PASSES, Case

pytestmark = [pytest.mark.gpu, pytest.mark.hardware]

BUSY_CYCLES = 400_000_000  # About a fifth of a second.
WIDTHS = itertools.count(100)


def fresh_case(name="3x3 stride 2", device="cuda"):
    """A case whose tables are in no cache."""
    return Case(replace(LAYERS[name], sizes=((3, next(WIDTHS)), (2, 2))), "bfloat16", device)


def run_all(case):
    return [case.run(name) for name in PASSES]


def all_equal(actual, expected):
    return all(torch.equal(one, other) for one, other in zip(actual, expected, strict=True))


@pytest.mark.parametrize("name", ["3x3 stride 2", "stem", "depthwise"])
def test_work_queues_on_the_current_stream_without_waiting(name):
    case, stream = fresh_case(name), torch.cuda.Stream()
    expected, operands = run_all(case), case.tensors
    with torch.cuda.stream(stream):
        run_all(fresh_case(name))  # Loading a kernel or growing a memory pool may wait.
    case.tensors = [torch.zeros_like(tensor) for tensor in operands]
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)
        for late, tensor in zip(case.tensors, operands):
            late.copy_(tensor)
        actual = run_all(case)
        assert not stream.query()
    stream.synchronize()
    assert all_equal(actual, expected)


def test_a_table_still_on_its_way_to_one_stream_is_not_used_on_another():
    case, busy = fresh_case(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(busy):
        torch.cuda._sleep(BUSY_CYCLES)
        run_all(case)
    case.check()
    busy.synchronize()


def test_tables_outlive_their_place_in_the_cache():
    cases = [
        Case(replace(LAYERS["1x1"], sizes=((width, 1),)), "bfloat16", "cuda")
        for width in range(1, 300)
    ]
    torch.cuda._sleep(BUSY_CYCLES)
    queued = [case.run("forward") for case in cases]
    torch.cuda.synchronize()
    assert all_equal(queued, [case.run("forward") for case in cases])


def test_each_card_works_from_a_new_thread():
    for index in range(torch.cuda.device_count()):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(fresh_case("3x3", f"cuda:{index}").check).result()
    assert torch.cuda.current_device() == 0


def test_graph_capture_is_refused_and_leaves_no_table_behind():
    case, stream = fresh_case(), torch.cuda.Stream()
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
        case.tensors[0].neg()  # An empty graph would warn.
        with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
            case.run("forward")
    with torch.cuda.stream(stream):
        case.check()
