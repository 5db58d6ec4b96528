"""Time, memory and the check of outputs, on any device."""

import contextlib
import ctypes
import gc
import itertools
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from benchmarks.settings import Settings
from benchmarks.workloads import STEPS
from torchragged import _backends

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler logs between the rows of a table.

Step = Callable[[], Any]
Contender = Callable[[int], Step]  # Builds a round's input, which is not timed.

_FEWEST_ROUNDS = {"quick": 2, "default": 3, "long": 7}
_SECONDS_A_ROW = {"quick": 0.0, "default": 0.2, "long": 2.0}


@dataclass
class Timings:
    seconds: dict[str, list[float]]
    peak_bytes: dict[str, int] = field(default_factory=dict)


@contextlib.contextmanager
def reused_memory() -> Iterator[None]:
    """Has glibc keep freed memory for everyone, as our cache does for our results.

    Otherwise luck decides whose output lands on new pages, and faulting them in takes several
    times as long as a memory-bound operation.
    """
    libc = ctypes.CDLL(None)
    trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, -1)
    try:
        yield
    finally:  # To where glibc's own tuning ends up under large tensors.
        libc.mallopt(mmap_max, 65536)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 64 << 20)
        libc.malloc_trim(0)


def wall_time(step: Step, device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    start = time.perf_counter()
    result = step()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    seconds = time.perf_counter() - start
    del result  # Only now: whoever consumes a result pays for freeing it.
    return seconds


def kernel_time(step: Step, device: torch.device) -> float:
    """On a GPU, the time with the host a millisecond ahead, as it is inside a model.

    There the layers share their tables of sizes, so a first call uploads them before the clock.
    """
    if device.type != "cuda":
        return wall_time(step, device)
    step()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize(device)
    torch.cuda._sleep(2_000_000)
    start.record()
    step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def allocated(step: Step, device: torch.device) -> tuple[int, int, Any]:
    """The most bytes that a step had from torch's allocator, those it still has, and its result."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        result = step()
        peak, held = torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device)
        return peak - before, held - before, result
    uncached = _backends.options(cache_bytes=0)  # The profiler would miss memory that is reused.
    with uncached, torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    levels = [0, *itertools.accumulate(event.nbytes() for event in events)]
    return max(levels), levels[-1], result


def race(
    contenders: dict[str, Contender],
    settings: Settings,
    clock: Callable[[Step, torch.device], float] = wall_time,
    memory: bool = False,
    rounds: int = 0,
) -> Timings:
    """Times the contenders in turn, round after round. Round 0 warms up and measures memory."""
    device, timings = settings.device, Timings({name: [] for name in contenders})

    def timed(name: str, index: int) -> Callable[[], float]:
        # cuDNN may search for the best kernel where the shape is warm; on fresh ones it would lose.
        torch.backends.cudnn.benchmark = name.startswith("yardstick")
        step = contenders[name](index)
        return lambda: clock(step, device)

    names, order = list(contenders), random.Random(0)
    gc.disable()
    try:
        for name in contenders:
            if not memory:
                timed(name, 0)()
                continue
            if settings.cuda:
                timed(name, STEPS - 1)()  # cuDNN's search takes memory that no later step needs.
            timings.peak_bytes[name] = allocated(timed(name, 0), device)[0]
        if memory and not settings.cuda:
            timed(names[0], STEPS - 1)()  # Measuring left our cache of memory cold.
        deadline = time.perf_counter() + _SECONDS_A_ROW[settings.effort]
        fewest = max(_FEWEST_ROUNDS[settings.effort], 0 if settings.quick else rounds)
        for index in range(1, STEPS - 1):
            if index > fewest and time.perf_counter() > deadline:
                break
            order.shuffle(names)  # Nobody always inherits the same neighbour's caches and heap.
            for name in names:
                timings.seconds[name].append(timed(name, index)())
    finally:
        torch.backends.cudnn.benchmark = False
        gc.enable()
    return timings


class WrongOutput(Exception):
    pass


def error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest error in any element, as a share of the largest expected element."""
    if [tensor.shape for tensor in actual] != [tensor.shape for tensor in expected]:
        raise WrongOutput("the output has the wrong shape")
    errors = [(one.float() - other.float()).abs().max() for one, other in zip(actual, expected)]
    largest = torch.stack([tensor.abs().max() for tensor in expected]).max()
    return (torch.stack(errors).max() / largest).item()


def check(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> float:
    found = error(actual, expected)
    if not found <= tolerance:  # A NaN fails too.
        raise WrongOutput(f"off by {found:.1e} of the largest value; {tolerance:.1e} is allowed")
    return found
