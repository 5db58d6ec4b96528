"""Whole models, in inference and training, against the rivals."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
import torch

from benchmarks import networks, rivals
from benchmarks.measure import Contender, Step, race, reused_memory
from benchmarks.networks import INFERENCE, MODES, NETWORKS, TRAINING
from benchmarks.report import Row, Table, speed_row
from benchmarks.rivals import CHANNELS_FIRST
from benchmarks.settings import Settings
from benchmarks.workloads import Workload, padding_ratio
from torchragged import _backends

Case = tuple[str, str, Workload]  # A model's name, a mode and a workload.

_RESNET_18_TARGETS = {
    ("photos", INFERENCE): {"yardstick": 1.2, "loop": 1.6},
    ("photos", TRAINING): {"yardstick": 1.1, "loop": 1.45},
    ("crops", INFERENCE): {"yardstick": 1.0, "loop": 2.0},
    ("crops", TRAINING): {"yardstick": 1.0, "loop": 1.6},
}


def _targets(name: str, mode: str, workload: Workload, settings: Settings) -> dict[str, float]:
    cpu, cuda = {}, {}
    if name == "ResNet-18":
        cpu = _RESNET_18_TARGETS.get((workload.name, mode), {})
    else:
        cpu = dict.fromkeys(rivals.RIVALS, 1.0)
    if (name, mode, workload.name) == ("ResNet-50", TRAINING, "photos"):
        cuda = {"yardstick": 0.75, "padded": 2.5, "loop": 3.0}
    return settings.targets(cpu, cuda)


def _row(
    name: str,
    mode: str,
    workload: Workload,
    fresh: bool,
    settings: Settings,
    against: Sequence[str] = rivals.RIVALS,
    allocator: Callable[[], AbstractContextManager[None]] = reused_memory,
) -> Row:
    model, label = networks.build(name, settings), f"{name} {mode} {fresh}"
    sizes = rivals.step_sizes(workload, "ragged", 0, label)
    error = networks.check_model([model], model, mode, sizes, settings)

    models = dict.fromkeys(["ragged", *against], model)
    headline = name == "ResNet-18" and workload is settings.workloads[0]
    is_main = fresh and against is rivals.RIVALS
    if is_main and not settings.cuda and (settings.long or (headline and not settings.quick)):
        models[CHANNELS_FIRST] = copy.deepcopy(model).to(memory_format=torch.contiguous_format)

    def prepare(rival: str, index: int) -> Step:
        sizes = rivals.step_sizes(workload, rival, index if fresh else 0, label)
        return networks.model_step(models[rival], mode, rival, sizes, settings)

    contenders: dict[str, Contender] = {rival: partial(prepare, rival) for rival in models}
    with allocator():
        timings = race(contenders, settings, memory=fresh, rounds=5)
    timings.peak_bytes.pop(CHANNELS_FIRST, None)
    padding = {
        "padded": float(np.median([padding_ratio(batch) for batch in workload.batches])),
        "bucketed": float(np.median([padding_ratio(batch) for batch in workload.buckets])),
    }
    row = speed_row(
        timings,
        _targets(name, mode, workload, settings) if is_main else {},
        model=name,
        mode=mode,
        workload=str(workload),
        fresh=fresh,
        padding=padding,
        error=error,
    )
    row.cells["padding"] = " / ".join(f"{ratio:.2f}" for ratio in padding.values())
    return row


def _without_winograd(case: Case, settings: Settings) -> Row:
    with _backends.options(conv_winograd=-1):
        row = _row(*case, True, settings, ("yardstick", "loop"))
    return Row(row.cells, row.figures | {"options": {"conv_winograd": -1}})


def _with_default_allocator(case: Case, settings: Settings) -> Row:
    row = _row(*case, True, settings, ("yardstick", "loop"), nullcontext)
    return Row(row.cells, row.figures | {"options": {"allocator": "default"}})


_VARIANTS = {
    "without Winograd": (_without_winograd, "without the method that torch's own kernels lack"),
    "with the default allocator": (_with_default_allocator, "but fresh results cost page faults"),
}


def tables(settings: Settings) -> Iterator[Table]:
    first, *others = settings.workloads
    pairs = [(name, networks.affordable(name, first, settings)) for name in NETWORKS]
    pairs[2:2] = [("ResNet-18", workload) for workload in others]
    fresh = [(name, mode, workload) for name, workload in pairs for mode in MODES]
    # Repeating sizes saves the time to set up for a shape, which short steps show best.
    short = networks.affordable("MobileNetV3", first, settings)
    repeated = [(name, INFERENCE, short) for name in ("ResNet-18", "MobileNetV3")]
    if settings.long:
        repeated = fresh

    def cases(rows: list[Case], fresh: bool) -> Iterator[tuple[str, Callable[[], Row]]]:
        for name, mode, workload in rows:
            yield f"{name} {mode}, {workload}", partial(_row, name, mode, workload, fresh, settings)

    columns = ["ragged", *rivals.RIVALS]
    yield Table(
        "Models, fresh sizes",
        "Every step has new sizes, and the allocator keeps freed memory. Training is forward, loss "
        "and backward. `padding` is padded "
        "over real pixels, for padded / bucketed. Peak memory is what a step adds to the model and "
        f"its input, for {' / '.join(columns)}.",
        [*columns, CHANNELS_FIRST, "padding", "peak MB"],
        cases(fresh, fresh=True),
    )
    yield Table(
        "Models, repeated sizes",
        "Every step has the same sizes, so every rival's shapes are warm.",
        columns,
        cases(repeated, fresh=False),
    )
    if settings.cuda:
        return
    for title, (measure, note) in _VARIANTS.items():
        yield Table(
            f"Models {title}",
            f"As in the first table, {note}.",
            ["ragged", "yardstick", "loop"],
            [
                (
                    f"{name} {mode}, {own}",
                    partial(measure, (name, mode, own), settings),
                )
                for name in ("ResNet-18", "ResNet-50")
                for own in [networks.affordable(name, first, settings)]
                for mode in MODES
            ],
        )
