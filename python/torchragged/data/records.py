"""From a batch, or a model's output, to one record for each sample."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchragged._batch import RaggedBatch
from torchragged._metadata import Metadata
from torchragged.data.structure import Fields, fields_of, is_sequence, rebuild


def decollate(batch: Any) -> list[Any]:
    """Splits a collated structure or a model's output into a record for each sample.

    Tensors and arrays split along their first dimension, so `[N, C, H, W]` gives N views of
    `[C, H, W]`, and lists hold an entry for each sample. Scalars come out as Python numbers. A lone
    number, string or None goes into every record.

    What `collate` packed from MONAI's MetaTensors comes out as MetaTensors again, and so does a
    model's output of the same sizes beside it.
    """
    if batch is None:  # What `collate` makes of samples that are all None.
        return []
    if isinstance(batch, list) and any(isinstance(item, (Tensor, np.ndarray)) for item in batch):
        batch = Fields(batch)  # As `default_collate` returns tuples.
    lengths: dict[str, int] = {}
    _measure(batch, "", lengths)
    if not lengths:
        raise ValueError("decollate found no tensor, array or list with an entry for each sample")
    if len(set(lengths.values())) > 1:
        raise ValueError(
            f"decollate: the fields differ in their number of samples: {lengths}. A list counts "
            "as one entry for each sample; hold several batches in a tuple or a dict"
        )
    return _split(batch, max(lengths.values()), _with_metadata(batch))


def _is_scalar(value: Any) -> bool:
    is_python = value is None or isinstance(value, (str, bytes, Number))
    return is_python or getattr(value, "ndim", None) == 0


def _fields(value: Any) -> Mapping[Any, Any] | None:
    """None for a sequence with an entry for each sample, as for anything but a container."""
    if isinstance(value, Fields) or hasattr(value, "_fields") or not is_sequence(value):
        return fields_of(value)
    if isinstance(value, tuple):  # `default_collate` gathers strings in tuples.
        per_sample = value and all(isinstance(item, (str, bytes, Number)) for item in value)
        return None if per_sample else fields_of(value)
    return fields_of(value) if any(isinstance(item, RaggedBatch) for item in value) else None


def _measure(value: Any, path: str, lengths: dict[str, int]) -> None:
    fields = _fields(value)
    if fields is not None:
        for key, part in fields.items():
            _measure(part, f"{path}.{key}" if path else str(key), lengths)
    elif not _is_scalar(value):
        if not is_sequence(value) and not hasattr(value, "tolist"):
            raise TypeError(f"decollate cannot split the {type(value).__name__} at {path!r}")
        lengths[path] = len(value)


def _with_metadata(value: Any) -> list[tuple[Tensor, Metadata]]:
    """The sizes and the metadata of each batch that has some."""
    if not isinstance(value, RaggedBatch):
        return [pair for part in (_fields(value) or {}).values() for pair in _with_metadata(part)]
    metadata = value._metadata
    return [(value.image_sizes, metadata)] if metadata and any(metadata.entries) else []


def _split(value: Any, count: int, known: list[tuple[Tensor, Metadata]]) -> list[Any]:
    fields = _fields(value)
    if fields is not None:
        columns = {key: _split(part, count, known) for key, part in fields.items()}
        rows = [{key: column[index] for key, column in columns.items()} for index in range(count)]
        return rows if isinstance(value, Mapping) else [rebuild(value, row) for row in rows]
    if _is_scalar(value):
        return [_python(value)] * count
    if is_sequence(value):
        return [_python(item) for item in value]
    if isinstance(value, RaggedBatch) and value._metadata is None:
        # In MONAI a model's output inherits its input's metadata, and `Invertd` relies on that.
        for sizes, metadata in known:
            if torch.equal(sizes, value.image_sizes):
                return list(metadata.given_to_all(value.unbind()))
    return value.tolist() if value.ndim == 1 else list(value)


def _python(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value
