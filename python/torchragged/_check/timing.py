"""Times a layer's forward and backward pass beside torch's dense batch of as many pixels."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchragged._batch import RaggedBatch
from torchragged._check.oracle import PRECISIONS, Case

# In halves of a side. They have the pixels of four squares.
_SHAPES = (1, 1), (2, 3), (3, 1), (3, 2)
_ROUNDS = 3


class Workload(NamedTuple):
    precision: str
    images: int
    steps: int  # In a round.


WORKLOADS = {"cpu": Workload("float32", 4, 1), "cuda": Workload("bfloat16", 64, 10)}


def _step(case: Case, x: Tensor, parameters: list[Tensor]) -> Callable[[], object]:
    # A network's first layer needs no gradient for the image.
    inputs = [x.requires_grad_(), *parameters] if case.channels > 3 else parameters
    cotangent = torch.randn_like(case.function(x, *parameters))
    return lambda: torch.autograd.grad(case.function(x, *parameters), inputs, cotangent)


def _seconds(step: Callable[[], object], count: int, device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    start = now()
    for _ in range(count):
        step()
    return (now() - start) / count


def time_layer(case: Case, side: int, device: torch.device) -> tuple[float, float]:
    """Seconds for the ragged and the dense batch, in the best round after a warm-up."""
    precision, images, steps = WORKLOADS[device.type]

    def random(*shape: int) -> Tensor:
        values = torch.randn(shape, dtype=PRECISIONS[precision].dtype, device=device)
        return values.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else values

    parameters = [random(*shape).requires_grad_() for shape in case.parameters]
    sizes = [(side * h // 2, side * w // 2) for h, w in _SHAPES] * (images // len(_SHAPES))
    ragged = RaggedBatch.from_packed(random(images * side * side, case.channels), sizes)
    dense = random(images, case.channels, side, side)
    contenders = [_step(case, x, parameters) for x in (ragged, dense)]
    rounds = [[_seconds(step, steps, device) for step in contenders] for _ in range(1 + _ROUNDS)]
    ours, theirs = map(min, zip(*rounds[1:]))
    return ours, theirs
