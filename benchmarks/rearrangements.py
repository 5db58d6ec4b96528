"""Idioms that move every pixel and compute nothing, as they are written for dense batches."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torchragged import _compat

WINDOW = 4  # Every side is a multiple of it.


@dataclass(frozen=True)
class Rearrangement:
    name: str
    run: Callable[[Tensor], Tensor]
    prepare: Callable[[Tensor], Tensor] = lambda x: x  # From [N, C, H, W], before the clock.


class KernelCalls(TorchDispatchMode):
    """Records the calls of our kernels, so that they can be timed without their planning."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "torchragged":
            self.calls.append(partial(op, *args))
        with _compat.as_packed():
            return op(*args, **(kwargs or {}))

    def replay(self) -> list[Tensor]:
        with _compat.as_packed():
            return [call() for call in self.calls]


def _squares(x: Tensor) -> Tensor:
    n, c, h, w = x.shape
    return x.permute(0, 2, 3, 1).view(n, h // WINDOW, WINDOW, w // WINDOW, WINDOW, c)


def _swap_middle(x: Tensor) -> Tensor:
    return x.permute(0, 1, 3, 2, 4, 5).contiguous()


def _join_token(x: Tensor) -> Tensor:
    tokens = x.flatten(2).transpose(1, 2)
    token = torch.ones(1, 1, x.shape[1], dtype=x.dtype, device=x.device)
    return torch.cat([token.expand(x.shape[0], -1, -1), tokens], 1)


def _planes(x: Tensor) -> Tensor:
    n, c, h, w = x.shape
    return x.reshape(n, h, c, w)  # Merging C and H alone would stay a view.


def _depth_to_space(x: Tensor) -> Tensor:
    n, c, h, w = x.shape
    return x.view(n, c // 4, 2, 2, h, w).permute(0, 1, 4, 2, 5, 3).reshape(n, c // 4, 2 * h, 2 * w)


SWAP_SIDES = Rearrangement("swap H and W", lambda x: x.transpose(2, 3).contiguous())
CROP = Rearrangement("crop", lambda x: x[:, :, 1:, 1:])
FLIP = Rearrangement("flip", lambda x: x.flip(3))
PARTITION = Rearrangement("partition into windows", _swap_middle, _squares)
PLANES = Rearrangement("channels to planes", _planes)
# These move a pixel's channels together.
WHOLE_PIXELS = [
    SWAP_SIDES,
    PARTITION,
    Rearrangement("merge windows", _swap_middle, lambda x: _swap_middle(_squares(x))),
    CROP,
    Rearrangement("join a class token", _join_token),
    FLIP,
]
TRANSPOSES = [
    PLANES,
    Rearrangement("depth to space by reshape", _depth_to_space),
    Rearrangement("pixel shuffle", lambda x: F.pixel_shuffle(x, 2)),
]
