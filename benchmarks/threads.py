"""Two CPU threads against one, also when one image holds most of the pixels."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from benchmarks import layers, networks
from benchmarks.layers import FORWARD, PASSES, Layer
from benchmarks.measure import Contender, Step, Timings, race, reused_memory
from benchmarks.report import Row, Table, speed_row
from benchmarks.settings import Settings
from benchmarks.workloads import Sizes

Prepare = Callable[[str, Sizes], Step]


def _row(prepare: Prepare, sizes: Sizes, dense: Sizes, settings: Settings) -> Row:
    def with_threads(threads: int, rival: str, _: int) -> Step:
        step = prepare(rival, dense if rival == "yardstick" else sizes)
        torch.set_num_threads(threads)
        return step

    contenders: dict[str, Contender] = {
        "two threads": partial(with_threads, 2, "ragged"),
        "one thread": partial(with_threads, 1, "ragged"),
        "dense, two": partial(with_threads, 2, "yardstick"),
        "dense, one": partial(with_threads, 1, "yardstick"),
    }
    previous = torch.get_num_threads()
    try:
        seconds = race(contenders, settings).seconds
    finally:
        torch.set_num_threads(previous)
    gain = float(np.median(seconds.pop("dense, one")) / np.median(seconds.pop("dense, two")))
    row = speed_row(Timings(seconds), settings.targets({"one thread": 1.7}, {}), dense_gain=gain)
    row.cells["yardstick's gain"] = f"{gain:.2f}x"
    return row


@reused_memory()
def _layer_row(layer: Layer, which: str, sizes: Sizes, dense: Sizes, settings: Settings) -> Row:
    module = layer.build(settings)
    sizes, dense = -(-sizes // layer.depth), -(-dense // layer.depth)
    layers.check_layer(layer, module, which, sizes, settings)
    prepare = partial(layers.layer_step, layer, module, which, settings=settings)
    return _row(prepare, sizes, dense, settings)


def _model_row(sizes: Sizes, dense: Sizes, settings: Settings) -> Row:
    model = networks.build("ResNet-18", settings)
    networks.check_model([model], model, networks.INFERENCE, sizes, settings)
    prepare = partial(networks.model_step, model, networks.INFERENCE, settings=settings)
    return _row(prepare, sizes, dense, settings)


def tables(settings: Settings) -> Iterator[Table]:
    if settings.cuda:
        return
    workload = settings.workloads[0]
    workload = workload.but(count=min(workload.count, 6))
    dense = workload.yardstick
    # As many pixels again, nine tenths of them in the first image.
    shares = np.array([0.9, *[0.1 / (len(dense) - 1)] * (len(dense) - 1)])
    lopsided = np.ceil(dense * np.sqrt(shares * len(dense))[:, None]).astype(np.int64)
    passes = [(layers.RESNET_3X3[0], which) for which in PASSES]
    passes += [(layer, FORWARD) for layer in (layers.DEPTHWISE, layers.MAX_POOL, layers.GROUP_NORM)]
    cases: list[tuple[str, Callable[[], Row]]] = []
    for name, sizes in (str(workload), workload.batches[0]), ("90% in one image", lopsided):
        for layer, which in passes:
            measure = partial(_layer_row, layer, which, sizes, dense, settings)
            cases.append((f"{layer.name}, {which}, {name}", measure))
        cases.append((f"ResNet-18 inference, {name}", partial(_model_row, sizes, dense, settings)))
    yield Table(
        "Threads",
        "The last figure is what the yardstick gains from the second thread on this machine.",
        ["two threads", "one thread", "yardstick's gain"],
        cases,
    )
