"""What RaggedBatch and Dim share: the override tables, and changing a tensor's class."""

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _compat

Handler = Callable[..., Any]
Table = dict[Callable[..., Any], Handler]

# From a torch function to its handler, which is called as handler(function, *args, **kwargs) and
# sees batches as their packed tensors. `overrides/` fills these.
BATCH_OVERRIDES: Table = {}
DIM_OVERRIDES: Table = {}
# Handlers that may run the user's code, and so run outside the guard.
UNGUARDED_OVERRIDES: Table = {}


class Subclass(Tensor):
    _plain = _compat.PlainAlias()


_compat.mark_rows_dynamic(Subclass)
Derived = TypeVar("Derived", bound=Subclass)


def plain(tensor: Subclass) -> Tensor:
    """The tensor as handlers pass it to torch. In eager mode their guard is all it takes."""
    if not is_dynamo_compiling():
        return tensor
    alias = tensor._plain
    return torch.ops.aten.alias(tensor) if alias is None else alias


def become(fresh: Tensor, cls: type[Derived]) -> Derived:
    """Changes the class of a tensor that nobody else holds."""
    if is_dynamo_compiling():
        traced = fresh.as_subclass(cls)
        traced._plain = None
        return traced
    # `as_subclass` would make a view, and in-place ops on views are slow to differentiate.
    fresh.__class__ = cls
    return fresh  # type: ignore[return-value]


def name_of(function: Callable[..., Any]) -> str:
    name = getattr(function, "__name__", str(function))
    return function.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


def unsupported(what: str) -> NoReturn:
    # Not a TypeError, which Python's operators would swallow.
    raise NotImplementedError(
        f"{what} is not supported on a RaggedBatch. torchragged.per_image(fn) runs a function or "
        "module on each image in turn; .values() gives the packed [pixels, channels] tensor"
    )
