"""The nests of tuples, lists, dicts and dataclasses that hold arguments and results."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchragged._shape.dim import Size
from torchragged.data.structure import fields_of, rebuild

_LEAVES = (Tensor, int, float, str, type(None), torch.nn.Module)
_SIZES = (torch.Size, Size)


def branches(tree: Any) -> Mapping[Any, Any] | None:
    """A container's parts, and None for a leaf."""
    if isinstance(tree, _LEAVES):
        return None
    if isinstance(tree, (tuple, list, dict)) or dataclasses.is_dataclass(tree):
        return fields_of(tree)
    return None


def with_branches(tree: Any, parts: dict[Any, Any]) -> Any:
    values = list(parts.values())
    if isinstance(tree, _SIZES):
        return torch.Size(values) if all(type(size) is int for size in values) else Size(values)
    if hasattr(tree, "n_fields"):  # As `torch.max` returns.
        return type(tree)(values)
    if type(tree) not in (list, dict, OrderedDict):
        own = branches(tree) or {}
        if all(value is own[key] for key, value in parts.items()):
            return tree  # It may be a configuration, which cannot be copied or assigned to.
    return rebuild(tree, parts)


def leaves(tree: Any) -> list[Any]:
    parts = branches(tree)
    return [tree] if parts is None else [leaf for part in parts.values() for leaf in leaves(part)]


def kind_of(tree: Any) -> type:
    return tuple if isinstance(tree, _SIZES) else type(tree)


def outline(tree: Any) -> Hashable:
    """Equal for trees that differ only in their leaves."""
    parts = branches(tree)
    if parts is None:
        return None
    return kind_of(tree), tuple([(key, outline(part)) for key, part in parts.items()])


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    parts = branches(tree)
    if parts is None:
        return function(tree)
    return with_branches(tree, {key: mapped(function, part) for key, part in parts.items()})


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    remaining = iter(values)
    return mapped(lambda _: next(remaining), tree)


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def is_constant(value: Any) -> bool:
    """Whether it is of a kind that `==` compares by value."""
    kinds = (int, float, complex, str, bytes, type(None), torch.dtype, torch.device, range)
    return isinstance(value, kinds)


def same(first: Any, second: Any) -> bool:
    """Whether two leaves are one object, or equal constants."""
    return first is second or (
        type(first) is type(second) and is_constant(first) and first == second
    )
