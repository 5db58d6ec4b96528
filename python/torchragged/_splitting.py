"""Which arguments of a call have an entry for each image, and each image's own call."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchragged._batch import RaggedBatch

Name = str | int
Names = Name | Iterable[Name]
Call = tuple[tuple[Any, ...], dict[str, Any]]

_BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Parameters:
    """Gives an argument one name, whether it comes by position or by keyword."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        try:
            found = inspect.signature(fn.forward if isinstance(fn, torch.nn.Module) else fn)
        except ValueError:  # Functions written in C have none.
            found = inspect.signature(lambda *args, **kwargs: None)
        kinds = {name: parameter.kind for name, parameter in found.parameters.items()}
        self.positional = [name for name, kind in kinds.items() if kind in _BY_POSITION]
        self.known = None if inspect.Parameter.VAR_KEYWORD in kinds.values() else list(kinds)

    def name(self, key: Name) -> Name:
        return self.positional[key] if isinstance(key, int) and key < len(self.positional) else key

    def checked(self, names: Names, option: str) -> frozenset[Name]:
        listed = [names] if isinstance(names, (str, int)) else list(names)
        for name in listed:
            if not isinstance(name, str) and (type(name) is not int or name < 0):
                raise TypeError(f"{option} takes names and positions of arguments, not {name!r}")
            if isinstance(name, str) and self.known is not None and name not in self.known:
                raise ValueError(f"{option} names {name!r}, but the arguments are {self.known}")
        return frozenset(map(self.name, listed))

    def mapped(self, function: Callable[[Name, Any], Any], call: Call) -> Call:
        args = tuple(function(self.name(place), value) for place, value in enumerate(call[0]))
        return args, {name: function(name, value) for name, value in call[1].items()}


class Split:
    """Stands in a call for a value that has an entry for each image."""

    def __init__(self, whole: Any) -> None:
        self.whole = whole
        self.parts: Sequence[Any] | None = None

    def entry(self, index: int) -> Any:
        """As a batch of one. A tensor is a copy, which the callee may view and write to."""
        if not isinstance(self.whole, Tensor):
            return self.whole[index : index + 1]
        if self.parts is None:
            whole = self.whole
            self.parts = whole._items() if isinstance(whole, RaggedBatch) else whole.split(1)
        return self.parts[index].clone(memory_format=torch.contiguous_format)


def length_of(value: Any) -> int | None:
    """How many entries a value has, if it is of a kind that can have one for each image."""
    if isinstance(value, RaggedBatch):
        return value._geometry.count
    if isinstance(value, (Tensor, np.ndarray)):
        return len(value) if value.ndim else None
    is_sequence = isinstance(value, (list, tuple)) and not hasattr(value, "_fields")
    return len(value) if is_sequence else None


def named_split(value: Any, name: Name, count: int, what: str) -> Any:
    """For an argument that the user named in `split`. A dict has its values split."""
    if value is None:
        return None
    if isinstance(value, dict):
        return {
            key: named_split(own, f"{name}[{key!r}]", count, what) for key, own in value.items()
        }
    if length_of(value) != count:
        found = f"no length, as a {type(value).__name__}"
        raise ValueError(
            f"{what}: split names the argument {name!r}, which needs an entry for each of {count} "
            f"images, but has {found if length_of(value) is None else length_of(value)}"
        )
    return Split(value)
