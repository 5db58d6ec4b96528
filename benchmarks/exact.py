"""What exact mode costs a model."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import torchragged
from benchmarks import networks, rivals
from benchmarks.measure import Step, race
from benchmarks.networks import MODES, NETWORKS
from benchmarks.report import Row, Table, show_time
from benchmarks.settings import Settings
from benchmarks.workloads import Workload


def _row(name: str, mode: str, workload: Workload, settings: Settings) -> Row:
    model = networks.build(name, settings)
    with torchragged.exact_mode():
        error = networks.check_model([model], model, mode, workload.batches[0], settings)

    def default(index: int) -> Step:
        sizes = rivals.step_sizes(workload, "ragged", index, name)
        return networks.model_step(model, mode, "ragged", sizes, settings)

    def exact(index: int) -> Step:
        return torchragged.exact_mode()(default(index))

    seconds = race({"default": default, "exact": exact}, settings).seconds
    cost = float(np.median(seconds["exact"]) / np.median(seconds["default"]))
    cells = {variant: show_time(times) for variant, times in seconds.items()}
    cells["exact"] += f" ({cost:.2f}x)"
    return Row(cells, {"seconds": seconds, "cost": cost, "error": error}, [])


def tables(settings: Settings) -> Iterator[Table]:
    cases = []
    for name in NETWORKS:
        workload = networks.affordable(name, settings.workloads[0], settings)
        for mode in MODES:
            cases.append(
                (f"{name} {mode}, {workload}", partial(_row, name, mode, workload, settings))
            )
    yield Table(
        "Exact mode",
        "A step on ragged batches of fresh sizes, and how many times as long it takes under "
        "`torchragged.exact_mode()`.",
        ["default", "exact"],
        cases,
    )
