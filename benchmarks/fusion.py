"""One model on ragged batches: eager, fused, compiled, and both."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

import torchragged
from benchmarks import networks, rivals
from benchmarks.measure import Contender, Step, race
from benchmarks.networks import INFERENCE, MODES, NETWORKS
from benchmarks.report import Row, Table, Target, show_time
from benchmarks.settings import Settings
from benchmarks.workloads import Workload


def _row(name: str, mode: str, compiled: bool, workload: Workload, settings: Settings) -> Row:
    model = networks.build(name, settings)
    variants: dict[str, Any] = {"eager": model}
    if mode == INFERENCE:
        variants["fused"] = torchragged.fuse(model)
    if compiled:
        torch.compiler.reset()
        variants["compiled"] = torch.compile(model)
        if mode == INFERENCE:
            variants["both"] = torch.compile(variants["fused"])
    error = networks.check_model([*variants.values()], model, mode, workload.batches[0], settings)

    def prepare(variant: str, index: int) -> Step:
        sizes = rivals.step_sizes(workload, "ragged", index, name)
        return networks.model_step(variants[variant], mode, "ragged", sizes, settings)

    contenders: dict[str, Contender] = {variant: partial(prepare, variant) for variant in variants}
    seconds = race(contenders, settings).seconds
    cells = {variant: show_time(times) for variant, times in seconds.items()}
    speed = {
        variant: float(np.median(seconds["eager"]) / np.median(seconds[variant]))
        for variant in variants
        if variant != "eager"
    }
    for variant, ratio in speed.items():
        cells[variant] += f" ({ratio:.2f}x)"
    bounds = dict.fromkeys(speed, 1.0)
    targets = [
        Target(key, speed[key], bound) for key, bound in settings.targets(bounds, bounds).items()
    ]
    return Row(cells, {"seconds": seconds, "speed": speed, "error": error}, targets)


def tables(settings: Settings) -> Iterator[Table]:
    # Compiling a model takes far longer than timing it.
    compiled = {"quick": 1, "default": 2, "long": len(NETWORKS)}[settings.effort]
    cases = []
    for index, name in enumerate(NETWORKS):
        workload = networks.affordable(name, settings.workloads[0], settings)
        for mode in MODES if settings.long or index < compiled else [INFERENCE]:
            measure = partial(_row, name, mode, index < compiled, workload, settings)
            cases.append((f"{name} {mode}, {workload}", measure))
    yield Table(
        "Fusion and compilation",
        "`torchragged.fuse(model)`, `torch.compile(model)` and both, on ragged batches of fresh "
        "sizes, with the speed relative to eager mode.",
        ["eager", "fused", "compiled", "both"],
        cases,
    )
