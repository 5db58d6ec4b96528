"""Finding torch's functions by name, and registering handlers for them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._subclass import BATCH_OVERRIDES, Handler, Table

Function = Callable[..., Any]


def named(names: str, spaces: Sequence[Any] = (torch, Tensor, F, torch.special)) -> list[Function]:
    """Every function and method of these names. A name that torch drops simply finds nothing."""
    found = [getattr(space, name, None) for name in names.split() for space in spaces]
    return [function for function in found if callable(function)]


def methods(names: str) -> list[Function]:
    return named(names, [Tensor])


def getters(names: str) -> list[Function]:
    return [getattr(Tensor, name).__get__ for name in names.split() if hasattr(Tensor, name)]


def override(
    *functions: Function | str, table: Table = BATCH_OVERRIDES
) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for function in functions:
            if table.setdefault(function, handler) is not handler:
                raise AssertionError(f"{function} has two handlers")
        return handler

    return register
