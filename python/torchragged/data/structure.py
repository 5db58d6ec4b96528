"""The containers that samples and batches are made of."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any


class Fields(list[Any]):
    """A list with an entry per field. Any other list inside a batch has an entry per sample."""


def is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes, bytearray))


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """A container's parts by key, name or position, and None for anything else."""
    if isinstance(value, Mapping):
        return value
    if is_sequence(value):
        return dict(zip(getattr(value, "_fields", range(len(value))), value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def rebuild(model: Any, fields: dict[Any, Any]) -> Any:
    """A container of the model's kind that holds these parts."""
    if isinstance(model, MutableMapping):
        mapping = copy.copy(model)
        for key, value in fields.items():
            mapping[key] = value
        return mapping
    if isinstance(model, Mapping):
        return fields
    if isinstance(model, tuple):
        return type(model)(**fields) if hasattr(model, "_fields") else tuple(fields.values())
    if is_sequence(model):
        return list(fields.values())
    # Not through __init__, whose checks and conversions were written for the other shape.
    instance = copy.copy(model)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance
