"""From a list of samples to a batch. docs/data.md has the rules."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from torchragged import _compat
from torchragged._batch import RaggedBatch, wrap
from torchragged._metadata import Metadata
from torchragged._packing import NOUNS, pack_checked, spelling
from torchragged._subclass import Subclass
from torchragged.data import sources
from torchragged.data.sources import as_tensors, is_meta_tensor, is_pil, is_tv
from torchragged.data.structure import Fields, fields_of, is_sequence, rebuild

Name = str | int
Names = Name | Iterable[Name]
AxisOrder = Literal["CHW", "HWC"]

_MATRICES = {(2, 2), (2, 3), (3, 3), (3, 4), (4, 4)}  # Rotations and affine maps.


@dataclass
class _Column:
    """What the samples hold in one place."""

    path: str
    values: Sequence[Any]
    option: str | None  # The option that names it, or a container around it.
    source: str = "other"  # "tensor", "array" or "pil", if all values are of that kind.
    rank: int = 0  # The highest among the values.
    sides: int = 2  # How many it has if it holds images or masks.
    channels_last: bool = False
    result: Any = None

    def __str__(self) -> str:
        return f"field {self.path!r}" if self.path else "the samples"

    def sizes(self) -> list[tuple[int, ...]]:
        if self.source == "pil":
            return [image.size[::-1] for image in self.values]
        sides = slice(0, self.sides) if self.channels_last else slice(-self.sides, None)
        with _compat.as_packed():
            return [tuple(value.shape[sides]) for value in self.values]

    def shapes_agree(self, axes: slice = slice(None)) -> bool:
        with _compat.as_packed():
            return len({value.shape[axes] for value in self.values}) == 1

    def fits_images(self) -> bool:
        return self.rank == self.sides + 1

    def fits_masks(self) -> bool:
        return self.rank == self.sides

    def holds_matrices(self) -> bool:
        """They have the rank of signals."""
        is_candidate = (self.sides, self.rank, self.option) == (1, 2, None)
        return is_candidate and self.shapes_agree() and tuple(self.values[0].shape) in _MATRICES

    def is_tv(self, *names: str) -> bool:
        return any(is_tv(self.values[0], name) for name in names)


@dataclass
class _Branch:
    model: Any
    children: dict[Any, "_Branch | _Column"]


class Collate:
    """A DataLoader's `collate_fn` that packs images and masks into RaggedBatches.

    N images of `[C, H, W]` become `[N, C, H, W]`, and their masks of `[H, W]` become `[N, H, W]`.

    `ragged`, `stacked` and `listed` name the fields that must become a RaggedBatch, a plain tensor
    or a list: by key, position, or dotted path, as in "target.boxes" or "1.labels". `array_layout`
    and `tensor_layout` declare the axes of NumPy and torch images. With `pin_memory`, the main
    process packs into pinned memory when CUDA is there.

    `spatial_dims=3` packs volumes and their label maps in place of images, and 1 packs signals.
    With `join_lists`, a sample that is a list, such as the crops of one scan, gives the batch each
    of its entries as a sample.
    """

    # Pickles of earlier releases have neither.
    _sides = 2
    _join_lists = False

    def __init__(
        self,
        *,
        ragged: Names = (),
        stacked: Names = (),
        listed: Names = (),
        array_layout: AxisOrder = "HWC",
        tensor_layout: AxisOrder = "CHW",
        pin_memory: bool = True,
        spatial_dims: int = 2,
        join_lists: bool = False,
    ) -> None:
        if type(spatial_dims) is not int or spatial_dims not in NOUNS:
            raise ValueError(f"Collate: spatial_dims is 1, 2 or 3, not {spatial_dims!r}")
        self._sides, self._join_lists = spatial_dims, join_lists
        self._options: dict[str, str] = {}
        for option, names in (("ragged", ragged), ("stacked", stacked), ("listed", listed)):
            for name in [names] if isinstance(names, (str, int)) else names:
                if self._options.setdefault(str(name), option) != option:
                    raise ValueError(
                        f"Collate: {name!r} is {self._options[str(name)]} and {option}"
                    )
        for layout in (array_layout, tensor_layout):
            if layout not in ("CHW", "HWC"):
                raise ValueError(f"Collate: a layout is 'CHW' or 'HWC', not {layout!r}")
        self._layouts = {"array": array_layout, "tensor": tensor_layout, "pil": "HWC"}
        self._pin_memory = pin_memory

    def __call__(self, samples: Iterable[Any]) -> Any:
        """Gives one sample's structure, in which each field holds the whole batch, `[N, ...]`."""
        samples = list(samples)
        if not samples:
            raise ValueError("collate needs at least one sample, but the list is empty")
        if self._join_lists:
            samples = [one for own in samples for one in (own if isinstance(own, list) else [own])]
        kept = [sample for sample in samples if sample is not None]
        if len(kept) < len(samples):
            message = f"collate dropped {len(samples) - len(kept)} of {len(samples)} samples"
            warnings.warn(f"{message} that were None (torchragged)", stacklevel=2)
        if not kept:
            return None
        columns: list[_Column] = []
        paths: list[str] = []
        tree = self._split(kept, "", None, columns, paths)
        for name in self._options:
            if not any(_names(name, path) for path in paths):
                raise ValueError(f"Collate: no field is named {name!r}; there are {paths[1:]}")
        images = _find_images(columns)
        for column in columns:
            column.result = self._join(column, columns, images)
            if self._sides == 2 and _are_loose_volumes(column):
                warnings.warn(
                    f"torchragged: collate leaves the 4-D tensors of {column} in a list. To pack "
                    "volumes, use Collate(spatial_dims=3); to keep the list, name it in listed=",
                    stacklevel=2,
                )
        _keep_metadata(columns)
        return _assemble(tree, nested=False)

    def _split(
        self,
        values: Sequence[Any],
        path: str,
        option: str | None,
        columns: list[_Column],
        paths: list[str],
    ) -> _Branch | _Column:
        """Transposes containers down to columns, which it also adds to `columns`."""
        paths.append(path)
        names = [name for name in self._options if _names(name, path)]
        column = _Column(path, values, self._options[max(names, key=len)] if names else option)
        rows = None if column.option == "listed" else _rows(column)
        if rows is None:
            self._describe(column)
            columns.append(column)
            return column
        prefix = f"{path}." if path else ""
        children = {
            key: self._split(part, f"{prefix}{key}", column.option, columns, paths)
            for key, part in rows.items()
        }
        return _Branch(values[0], children)

    def _describe(self, column: _Column) -> None:
        values = column.values
        kinds = set(map(_source, dict(zip(map(type, values), values)).values()))
        if len(kinds) > 1:
            has_images = any(_rank(v) == (2 if is_pil(v) else self._sides) + 1 for v in values)
            if column.option != "listed" and has_images:
                index = next(i for i, v in enumerate(values) if _source(v) != _source(values[0]))
                raise TypeError(
                    f"collate: in {column}, sample {index} is a {type(values[index]).__name__} but "
                    f"sample 0 is a {type(values[0]).__name__}. Give all images one type, and "
                    "return None in place of a whole sample to drop it"
                )
            return
        column.source = kinds.pop()
        if column.source == "pil":
            column.rank = max(map(_rank, values))
        elif column.source != "other":
            with _compat.as_packed():
                column.rank = max([value.ndim for value in values])
        is_picture = column.source == "pil" or column.is_tv("Image")
        column.sides = 2 if is_picture else self._sides
        layout = self._layouts.get(column.source)
        column.channels_last = layout == "HWC" and not column.is_tv("TVTensor")

    def _join(self, column: _Column, columns: list[_Column], images: list[_Column]) -> Any:
        if column.option == "stacked":
            return _stack(column)
        if any(column is image for image in images):
            return self._pack(column, is_mask=False)
        if column.option == "ragged" or _is_mask(column, columns, images):
            return self._pack(column, is_mask=True)
        if column.option == "listed" or column.is_tv("BoundingBoxes", "KeyPoints", "Mask"):
            return _as_list(column.values)
        if column.source in ("tensor", "array"):
            return _stack(column) if column.shapes_agree() else _as_list(as_tensors(column.values))
        if all(isinstance(value, (Number, np.bool_)) for value in column.values):
            return default_collate(list(column.values))
        return _as_list(column.values)

    def _pack(self, column: _Column, is_mask: bool) -> RaggedBatch:
        sides, noun = column.sides, NOUNS[column.sides]
        if not column.fits_images() and not column.fits_masks():
            hint = " (see spatial_dims)" if column.rank else ""
            raise ValueError(
                f"collate: {column} cannot be ragged: it holds no {noun}s or masks{hint}"
            )
        values = column.values
        if column.source == "pil" and not is_mask:
            values = _in_one_mode(column)
        tensors, channels_last = as_tensors(values), column.channels_last
        is_grey = column.rank == tensors[0].ndim == sides and not is_mask
        if is_grey and column.source != "tensor":
            tensors = [plane.unsqueeze(-1 if channels_last else 0) for plane in tensors]
        if sides == 3 and column.is_tv("Video"):  # torchvision's are [T, C, H, W].
            tensors = [clip.transpose(0, 1) for clip in tensors]
        try:
            return wrap(*pack_checked(tensors, sides, channels_last, self._allocate))
        except (TypeError, ValueError) as error:
            hint = f"{column.source}_layout" if column.source != "pil" else "convert('RGB')"
            axes = spelling(sides, after="C") if channels_last else spelling(sides, "C")
            raise type(error)(
                f"collate: in {column}, {error}. {noun.title()}s are read as {axes} (see {hint}); "
                "name a field that holds none in Collate(listed=...) or Collate(stacked=...)"
            ) from None

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if get_worker_info() is not None:  # Even asking about CUDA is unsafe after a fork.
            return _compat.shared_empty(shape, dtype)
        pinned = self._pin_memory and torch.cuda.is_available()
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=pinned)


def collate(samples: Iterable[Any]) -> Any:
    """A DataLoader's `collate_fn` that packs images and masks into RaggedBatches.

    N images of `[C, H, W]` become `[N, C, H, W]`, and their masks of `[H, W]` become `[N, H, W]`.

    It keeps the samples' structure, and treats other fields as `default_collate` does, except that
    those of varying shape stay lists. Samples that are None are dropped with a warning; if all
    are, the result is None. `Collate` takes options.
    """
    return _DEFAULT(samples)


def _names(name: str, path: str) -> bool:
    """A name is a field's path or the end of it, but a position counts from the top."""
    return path == name or (not name.isdigit() and path.endswith(f".{name}"))


def _source(value: Any) -> str:
    if isinstance(value, Tensor):
        return "other" if isinstance(value, Subclass) else "tensor"
    return "array" if sources.is_numeric_array(value) else "pil" if is_pil(value) else "other"


def _rank(value: Any) -> int:
    if is_pil(value):
        return 3 if len(value.getbands()) > 1 else 2
    return 0 if _source(value) == "other" else value.ndim


def _rows(column: _Column) -> dict[Any, Sequence[Any]] | None:
    """The samples' values for each part of a container, or None if it is not to be taken apart."""
    values = column.values
    first = fields_of(values[0])
    if first is None:
        return None
    # Tuples are by far the most common, and need no dict for each sample.
    if set(map(type, values)) == {tuple} and set(map(len, values)) == {len(first)} and first:
        return dict(enumerate(zip(*values)))
    containers: list[Any] = [fields_of(value) for value in values]
    for index, fields in enumerate(containers):
        if fields is not None and fields.keys() == first.keys():
            continue
        if column.path and not column.option and (fields is None or is_sequence(values[0])):
            return None
        found = f"is a {type(values[index]).__name__}" if fields is None else f"has {list(fields)}"
        raise ValueError(
            f"collate: in {column}, sample 0 has the fields {list(first)} but sample {index} "
            f"{found}. Give all samples the same fields, or name this one in Collate(listed=...)"
        )
    return {key: [fields[key] for fields in containers] for key in first} or None


def _find_images(columns: list[_Column]) -> list[_Column]:
    """The columns that hold images, as opposed to masks or anything else."""
    candidates = [
        column
        for column in columns
        if column.option in (None, "ragged")
        and not column.is_tv("Mask", "BoundingBoxes", "KeyPoints")
        and not column.holds_matrices()
    ]
    images = [column for column in candidates if column.fits_images()]
    planes = [column for column in candidates if column.fits_masks()]
    others = [c for c in columns if not c.is_tv("Mask", "KeyPoints") and not c.holds_matrices()]
    if not any(column.fits_images() for column in others):
        # A waveform and its transcript are both 1-D, and may come in either order.
        planes.sort(key=lambda column: column.sides == 1 and not _is_floating(column.values[0]))
        images, planes = planes[:1], planes[1:]
    for column in planes:
        is_picture = column.source == "pil" and column.values[0].mode not in ("P", "1")
        if is_picture and not _has_size_of_image(column, images):
            images.append(column)
    # Where nothing else could be a signal, what looks like a matrix is a short one.
    return images or [column for column in columns if column.holds_matrices()][:1]


def _is_floating(value: Any) -> bool:
    return value.is_floating_point() if isinstance(value, Tensor) else value.dtype.kind == "f"


def _are_loose_volumes(column: _Column) -> bool:
    return column.rank == 4 and column.option is None and isinstance(column.result, list)


def _keep_metadata(columns: list[_Column]) -> None:
    """All batches get entries if one does, so that `decollate` tells them from a model's output."""
    packed = [column for column in columns if isinstance(column.result, RaggedBatch)]
    if any(is_meta_tensor(column.values[0]) for column in packed):
        for column in packed:
            entries = [
                (type(v), dict(vars(v))) if is_meta_tensor(v) else None for v in column.values
            ]
            column.result._metadata = Metadata(entries)


def _has_size_of_image(column: _Column, images: list[_Column]) -> bool:
    sizes = column.sizes()
    return any(image.sizes() == sizes for image in images)


def _is_mask(column: _Column, columns: list[_Column], images: list[_Column]) -> bool:
    if column.option is not None or column.is_tv("BoundingBoxes", "KeyPoints"):
        return False
    if column.source == "pil":
        return True
    if column.is_tv("Mask") and column.fits_images():
        # Beside boxes, these are one plane for each object, however many there happen to be.
        has_boxes = any(other.is_tv("BoundingBoxes") for other in columns)
        return (
            not has_boxes
            and column.shapes_agree(slice(-column.sides))
            and len(column.values[0]) > 0
        )
    return column.fits_masks() and (column.is_tv("Mask") or _has_size_of_image(column, images))


def _in_one_mode(column: _Column) -> list[Any]:
    images = [sources.without_palette(image) for image in column.values]
    for index, image in enumerate(images):
        if image.getbands() != images[0].getbands():
            raise ValueError(
                f"collate: in {column}, image {index} has the channels {image.mode} but image 0 "
                f"has {images[0].mode}: convert all images to one mode, as with .convert('RGB')"
            )
    return images


def _stack(column: _Column) -> Tensor:
    values = column.values
    if column.source == "pil":
        values = [torch.atleast_3d(t).permute(2, 0, 1) for t in as_tensors(_in_one_mode(column))]
    elif column.source == "array":
        values = as_tensors(values)
    with _compat.as_packed():
        for index, value in enumerate(values if column.source != "other" else ()):
            if value.shape != values[0].shape:
                raise ValueError(
                    f"collate: {column} cannot be stacked: sample {index} is {list(value.shape)} "
                    f"but sample 0 is {list(values[0].shape)}"
                )
    if all(map(is_meta_tensor, values)):
        return sources.stack_meta_tensors(values)
    return default_collate(list(values))


def _as_list(values: Sequence[Any]) -> list[Any]:
    """In a worker, tensors move into one shared block: each block costs a file descriptor."""
    if get_worker_info() is None or not all(_source(value) == "tensor" for value in values):
        return list(values)
    with _compat.as_packed():
        kinds = {(t.dtype, t.is_cpu and t.layout == torch.strided, t.requires_grad) for t in values}
        counts = [tensor.numel() for tensor in values]
        if kinds != {(values[0].dtype, True, False)} or not any(counts):
            return list(values)
        parts = _compat.shared_empty((sum(counts),), values[0].dtype).split(counts)
        moved = []
        for part, tensor in zip(parts, values):
            twin = part.view(tensor.shape).copy_(tensor).as_subclass(type(tensor))
            vars(twin).update(vars(tensor))  # A box's format and canvas.
            moved.append(twin)
    return moved


def _assemble(node: _Branch | _Column, nested: bool) -> Any:
    if isinstance(node, _Column):
        return node.result
    parts = {key: _assemble(child, nested=True) for key, child in node.children.items()}
    container = rebuild(node.model, parts)
    return Fields(container) if nested and isinstance(container, list) else container


_DEFAULT = Collate()
