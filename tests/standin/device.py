"""Gives a CPU-only torch the stand-in `cuda` device. python.py has each interpreter call `install`.

The CUDA sources serve it, on an emulated H100. STANDIN_KERNELS=cpu has the CPU kernels serve it,
which is quick enough for whole models.
"""

import ctypes
import os
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

COUNTS = "operators", "uploads", "pageable_uploads", "waits"
CARD = SimpleNamespace(
    name="a stand-in for a GPU, not hardware",
    major=9,
    minor=0,
    multi_processor_count=132,
    shared_memory_per_block_optin=227 << 10,
    total_memory=80 << 30,
)


class State(ctypes.Structure):
    """As in device.h."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "dry_run",
            "refuse_waits",
            *COUNTS,
            "shaping_nanoseconds",
            "bytes",
            "peak_bytes",
        )
    )


state = None  # Of the device, once it is installed.
kernels = None  # The path of the library that serves it.


class Event:
    """Work is done when its call returns, so the host's clock is the device's."""

    def __init__(self, enable_timing=False):
        self.time = None

    def record(self, stream=None):
        self.time = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return 1e3 * (end.time - self.time)


def _answer_for_cuda(torch):
    """Replaces the functions of torch.cuda that a CPU-only build cannot answer."""

    def set_sync_debug_mode(mode):
        state.refuse_waits = mode in ("error", 2)

    def reset_peak_memory_stats(device=None):
        state.peak_bytes = state.bytes

    def constant(value):
        return lambda *arguments, **keywords: value

    def clone_storage(storage):
        as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return as_bytes.clone().untyped_storage()

    torch.UntypedStorage.clone = clone_storage  # Its constructor has no case for CUDA.
    vars(torch.cuda).update(
        stand_in=True,
        _lazy_init=constant(None),
        _sleep=constant(None),
        synchronize=constant(None),
        is_available=constant(True),
        is_bf16_supported=constant(True),
        is_current_stream_capturing=constant(False),
        device_count=constant(1),
        set_device=constant(None),
        current_device=constant(0),
        _exchange_device=constant(0),
        _maybe_exchange_device=constant(0),
        get_device_properties=constant(CARD),
        get_device_name=constant(CARD.name),
        get_device_capability=constant((CARD.major, CARD.minor)),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda new_state, device=None: torch.set_rng_state(new_state),
        memory_allocated=lambda device=None: state.bytes,
        max_memory_allocated=lambda device=None: state.peak_bytes,
        reset_peak_memory_stats=reset_peak_memory_stats,
        set_sync_debug_mode=set_sync_debug_mode,
        Event=Event,
    )


@contextmanager
def _as_a_kernel():
    """What a kernel that is written in Python copies to the host and back is not counted."""
    before = {name: getattr(state, name) for name in ("refuse_waits", *COUNTS)}
    state.refuse_waits = False
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(state, name, value + (name == "operators"))


def install(tree, emulator):
    global state, kernels
    if state is not None:  # A virtual environment reads its .pth files twice.
        return
    # Before torch, which looks for the hooks of a device only once.
    library = ctypes.CDLL(str(Path(tree, "libtorch_cuda.so")))
    state = State.in_dll(library, "standin_state")
    import torch

    _answer_for_cuda(torch)
    # torchvision's own library needs CUDA's, and its import needs these two schemas.
    for name in "nms", "qnms":
        torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")

    import fused_attention

    from torchragged import _C, _backends

    torch.backends.cuda.is_flash_attention_available = lambda: True
    fused_attention.install("CUDA", _as_a_kernel)
    choices = {"emulator": Path(emulator), "cpu": Path(tree, "libcpu_kernels.so")}
    kernels, built = choices[os.environ.get("STANDIN_KERNELS", "emulator")], _backends.library
    _backends.library = lambda name: kernels if name == "cuda" else built(name)
    _backends.use_defaults()
    _C.CUDA_BUILD = "for the stand-in"
    _C.set_option("emulator_multiprocessors", CARD.multi_processor_count)


@contextmanager
def dry_run():
    """No kernel runs, ours or torch's, so only the host's work is left. Values mean nothing."""
    from torchragged import _backends

    state.dry_run = True
    try:
        with _backends.options(emulator_dry_run=1):
            yield
    finally:
        state.dry_run = False


def host_clock():
    """Seconds, less those that dry runs spent on what only they need."""
    return time.perf_counter() - state.shaping_nanoseconds / 1e9


@contextmanager
def counted():
    """Gives a Counter that holds COUNTS, and `launches` of ours, once the block has ended."""
    from emulator import harness

    counts, before = Counter(), {name: getattr(state, name) for name in COUNTS}
    with harness.recorded(traffic=False) as launches:
        yield counts
    counts.update({name: getattr(state, name) - before[name] for name in COUNTS})
    counts["launches"] = len(launches)
