"""What a model's step asks of the host when its tensors are on a GPU: time, launches and copies.

On the stand-in device (docs/cuda.md) no kernel runs, and calls are counted.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from benchmarks import networks, rivals
from benchmarks.measure import Contender, Step, race, reused_memory
from benchmarks.networks import MODES, TRAINING
from benchmarks.report import Row, Table, Target, show_time
from benchmarks.settings import Settings
from benchmarks.workloads import STEPS, Workload

_MODELS = "ResNet-18", "ResNet-50", "MobileNetV3"
_COUNTS = {
    "our launches": ("ragged", "launches"),
    "torch's ops": ("ragged", "operators"),
    "uploads": ("ragged", "uploads"),
    "waits": ("ragged", "waits"),
    "yardstick's ops": ("yardstick", "operators"),
}
_ROUNDS = 15
_SHRINK_ON_A_CARD = 4  # Or its queue of launches would fill, and hold up the host.


def _time_to_queue(now: Callable[[], float], step: Step, device: torch.device) -> float:
    torch.cuda.synchronize(device)
    start = now()
    step()
    return now() - start


def _race(contenders: dict[str, Contender], settings: Settings) -> dict[str, list[float]]:
    if not settings.stand_in:
        return race(contenders, settings, partial(_time_to_queue, time.perf_counter)).seconds
    from standin import device

    with device.dry_run():
        clock = partial(_time_to_queue, device.host_clock)
        return race(contenders, settings, clock, rounds=_ROUNDS).seconds


@reused_memory()  # As a card's allocator does.
def _row(name: str, mode: str, workload: Workload, settings: Settings) -> Row:
    def prepare(rival: str, index: int) -> Step:
        sizes = rivals.step_sizes(workload, rival, index, f"{name} {mode}")
        return networks.model_step(model, mode, rival, sizes, settings)

    model, counts = networks.build(name, settings), {}
    contenders: dict[str, Contender] = {
        rival: partial(prepare, rival) for rival in ("ragged", "yardstick")
    }
    seconds = _race(contenders, settings)
    if settings.stand_in:
        from standin import device

        for rival in contenders:
            with device.dry_run():
                step = prepare(rival, STEPS - 1)  # No round has had these sizes.
                with device.counted() as counts[rival]:
                    step()
    ratio = float(np.median(seconds["ragged"]) / np.median(seconds["yardstick"]))
    cells = {rival: show_time(times) for rival, times in seconds.items()}
    cells["ratio"] = f"{ratio:.2f}x"
    if counts:
        cells |= {column: str(counts[rival][kind]) for column, (rival, kind) in _COUNTS.items()}
    targets, has_targets = [], settings.dtype == torch.bfloat16 and not settings.quick
    if (name, mode) == ("ResNet-50", TRAINING) and has_targets:
        targets.append(Target("ratio", ratio, 2, at_most=True))
        if counts:
            launches = counts["ragged"]["launches"]
            targets.append(Target("launches", launches, 450, at_most=True, unit=""))
    return Row(cells, {"seconds": seconds, "ratio": ratio, "counts": counts}, targets)


def tables(settings: Settings) -> Iterator[Table]:
    if not settings.cuda:
        return
    shrink = 1 if settings.stand_in else _SHRINK_ON_A_CARD
    first, *others = (workload.but(stride=shrink) for workload in settings.workloads)
    pairs = [(name, first) for name in _MODELS] + [("ResNet-18", other) for other in others]
    note = "The time until a step with fresh sizes is queued. The ratio is of times."
    if settings.stand_in:
        note += (
            " No kernel runs, and there is no driver or cuDNN, so a host with a card takes longer."
            " torch's ops leave out views and allocations, and most would be one launch."
        )
    yield Table(
        "The host's part of a step",
        note,
        ["ragged", "yardstick", "ratio", *(_COUNTS if settings.stand_in else ())],
        [
            (f"{name} {mode}, {workload}", partial(_row, name, mode, workload, settings))
            for name, workload in pairs
            for mode in MODES
        ],
    )
