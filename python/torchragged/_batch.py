"""RaggedBatch, and the step between it and its packed tensor."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _compat, _dynamo, _loans, _saving
from torchragged._matching import held_like
from torchragged._ops.pack import pack_into
from torchragged._origin import Origin, count_write, refresh, with_copy, write_back
from torchragged._packed import (
    Packed,
    arranged,
    arranged_geometry,
    as_matrix,
    item_view,
    padded,
    region,
    to_plain,
)
from torchragged._shape.arrangement import for_users
from torchragged._shape.dim import lengths
from torchragged._shape.geometry import Geometry
from torchragged._shape.shape import Shape, hides_channels, image_shape, spatial_shape
from torchragged._subclass import BATCH_OVERRIDES, Subclass, become, plain

_HELD_AS = "how torchragged holds this output"
_TRAITS = operator.attrgetter("dtype", "is_cpu", "requires_grad", "ndim")


class RaggedBatch(Subclass):
    """A batch of images of different sizes, which stands for `[N, C, H_i, W_i]`.

    Every operation gives each image what it would get alone, or raises. Make one with
    `from_images`, `from_packed`, `from_padded` or `torchragged.collate`.
    """

    _overrides = BATCH_OVERRIDES

    _geometry: Geometry
    _shape: Shape
    _origin: Origin | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a RaggedBatch with from_images, from_packed or from_padded")

    @staticmethod
    def from_images(images: Sequence[Tensor]) -> RaggedBatch:
        """Packs `[C, H, W]` images, or `[H, W]` masks, into a new buffer. Differentiable."""
        return pack_checked(list(images))

    @staticmethod
    def from_volumes(volumes: Sequence[Tensor]) -> RaggedBatch:
        """Packs `[C, D, H, W]` volumes, or `[D, H, W]` label maps. Differentiable."""
        return pack_images(list(volumes), 3)

    @staticmethod
    def from_signals(signals: Sequence[Tensor]) -> RaggedBatch:
        """Packs `[C, L]` signals, or `[L]` ones. Differentiable."""
        return pack_images(list(signals), 1)

    @staticmethod
    def from_packed(values: Tensor, image_sizes: Any) -> RaggedBatch:
        """Views `[P, C]` values, or `[P]` for masks, as images of these `[N, 2]` sizes. No copy."""
        if isinstance(values, Subclass) or not isinstance(values, Tensor):
            raise TypeError(f"values must be a plain tensor, not a {type(values).__name__}")
        if values.dim() not in (1, 2):
            raise ValueError(f"values must be [pixels, channels], not {list(values.shape)}")
        geometry = Geometry.parse(image_sizes)
        return _view(values, geometry, spatial_shape(values.dim() - 1, len(geometry.ones)))

    @staticmethod
    def from_padded(padded: Tensor, image_sizes: Any) -> RaggedBatch:
        """Takes each image from the top left of `[N, C, H, W]` or `[N, H, W]`. Differentiable."""
        if isinstance(padded, Subclass) or padded.dim() not in (3, 4):
            raise ValueError("padded must be a plain [N, C, H, W] or [N, H, W] tensor")
        geometry = Geometry.parse(image_sizes)
        if geometry.count != padded.shape[0]:
            raise ValueError(f"got {geometry.count} sizes for {padded.shape[0]} padded images")
        height, width = padded.shape[-2:]
        too_large = (geometry.sizes[:, 0] > height) | (geometry.sizes[:, 1] > width)
        if too_large.any():
            index = int(too_large.int().argmax())
            h, w = geometry.sizes[index].tolist()
            raise ValueError(f"image {index} is {h}x{w}, larger than the padded {height}x{width}")
        rows = padded.movedim(1, -1).flatten(0, 2) if padded.dim() == 4 else padded.flatten()
        canvas = Packed(
            rows, geometry.uniform("from_padded", height, width), image_shape(rows.dim() - 1)
        )
        corner = torch.zeros_like(geometry.sizes)
        return wrap(*region(canvas, corner, geometry, (1, 1)).unlinked())

    def values(self) -> Tensor:
        """The packed pixels, `[P, C]`, or `[P]` for masks: a plain, differentiable view.

        Its rows run over the ragged dimensions in their order. Where they lie otherwise in memory,
        as after `transpose(2, 3)`, this is a copy.
        """
        with _compat.as_packed():
            own = parts(self)
            packed = arranged(own, for_users(own.shape))
            values = as_matrix(packed.values) if hides_channels(packed.shape) else packed.values
            return _loans.lend(
                alias(values), None if packed.origin is own.origin else packed.origin
            )

    def offsets(self) -> Tensor:
        """Int64 CPU `[N + 1]`: image `i` is `values()[offsets[i]:offsets[i + 1]]`."""
        return self._shown_geometry().offsets()

    @property
    def image_sizes(self) -> Tensor:
        """Int64 CPU `[N, 2]`, H then W, or in general a column for each ragged side. A copy."""
        return self._shown_geometry().sizes.clone()

    def lengths(self, dim: int) -> Tensor:
        """Int64 CPU `[N]`: the length of a dimension in each image alone."""
        with _compat.as_packed():
            axis = self._shape.axis(dim)
            return lengths(self._geometry, self._shape, plain(self).shape, axis).clone()

    def to_padded(self, fill: float = 0) -> Tensor:
        """A plain tensor as large as the tallest and widest image, with each at its top left."""
        _dynamo.break_graph("to_padded, whose shape depends on the sizes")
        with _compat.as_packed():
            return padded(parts(self), fill)

    def _shown_geometry(self) -> Geometry:
        with _compat.as_packed():
            packed = Packed(plain(self), self._geometry, self._shape)
            return arranged_geometry(packed, for_users(self._shape))

    def _consume(self) -> None:
        if _loans.OPEN:
            _loans.settle(self)
        if not self.requires_grad:
            return
        node: Any = self.grad_fn
        if node is not None and not torch.is_grad_enabled():  # As in an autograd.Function.
            node.metadata[_HELD_AS, self.output_nr] = self._geometry, self._shape, self.shape
        if isinstance(node, _compat.PythonNode) and not hasattr(node, "takes_packed_gradients"):
            _give_ragged_gradients(node, self)

    def _items(self, split: Callable[..., Any] = Tensor.split) -> list[Tensor]:
        """Each item as a dense batch of one: to be read, unless `split` copies the rows."""
        with _compat.as_packed():
            packed, geometry = contents(self), self._geometry
            pairs = zip(split(packed.values, geometry.areas().tolist()), geometry.sizes.tolist())
            views = [item_view(packed, rows, sizes) for rows, sizes in pairs]
            return [atoms.reshape(sizes) for atoms, sizes in views]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def __repr__(self) -> str:  # type: ignore[override]
        sizes = self.image_sizes
        shown = ["x".join(map(str, size)) for size in sizes[:6].tolist()]
        shown += ["..."] * (len(sizes) > 6)
        with _compat.as_packed():
            parts = [Packed(self, self._geometry, self._shape).describe()]
            parts.append(f"sizes=[{', '.join(shown)}]" if sizes.numel() else f"items={len(sizes)}")
            parts.append(f"dtype={self.dtype}")
            if self.device.type != "cpu":
                parts.append(f"device='{self.device}'")
            if self.requires_grad:
                parts.append("requires_grad=True")
        return f"RaggedBatch({', '.join(parts)})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        with _compat.as_packed():
            return _rebuild_batch, (*_saving.fields(parts(self)), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> RaggedBatch:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the autograd graph can be deep-copied: detach() it")
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        if self.grad is not None:
            twin.grad = copy.deepcopy(self.grad)
        return twin  # type: ignore[return-value]


def _rebuild_batch(version: int, *fields: Any) -> RaggedBatch:
    """Saved batches name this function as `torchragged._rebuild_batch`. Files are not trusted."""
    packed, requires_grad = _saving.restore(version, fields)
    batch = _view(packed.values, packed.geometry, packed.shape)
    return batch.detach().requires_grad_(requires_grad)  # type: ignore[return-value]


_rebuild_batch.__module__ = "torchragged"
torch.serialization.add_safe_globals([_rebuild_batch])


def alias(values: Tensor) -> Tensor:
    return values.view_as(values)


def wrap(
    values: Tensor, geometry: Geometry, shape: Shape, origin: Origin | None = None
) -> RaggedBatch:
    """Makes a batch of an op's result, which nobody else may hold."""
    if type(values) is RaggedBatch:  # The op returned its own input.
        if values._geometry is geometry and values._shape == shape:
            return values
        values = alias(values)
    if origin is not None and origin.copy is values:
        origin = with_copy(origin, None)
    batch = become(values, RaggedBatch)
    batch._geometry = geometry
    batch._shape = shape
    if origin is not None or is_dynamo_compiling():  # It does not find the class's default.
        batch._origin = origin
    return batch


def wrap_like(values: Tensor, batch: RaggedBatch) -> RaggedBatch:
    return wrap(values, batch._geometry, batch._shape.fresh())


def result_of(packed: Packed) -> Tensor:
    """A batch, or a plain tensor if nothing in the shape differs from image to image."""
    if 0 in packed.shape.fixed or (packed.shape.batch_axis() is None and packed.geometry.count > 1):
        return wrap(*packed)
    return _loans.lend(*to_plain(packed))


def parts(batch: RaggedBatch) -> Packed:
    """For a handler that may return a view. Valid under the guard only."""
    values, origin = unwrap(batch), batch._origin
    if origin is not None and origin.copy is None:
        origin = with_copy(origin, values)
    return Packed(values, batch._geometry, batch._shape, origin)


def contents(batch: RaggedBatch) -> Packed:
    """For a handler that only reads, so that its graph serves slices and whole batches alike."""
    return Packed(unwrap(batch), batch._geometry, batch._shape)


def for_writing(batch: RaggedBatch) -> Packed:
    """For a handler that writes, and then calls `written`."""
    origin = batch._origin
    if origin is not None and origin.copy is not None and is_graph_input(batch):
        _dynamo.break_graph("a write to a view of a slice that was made outside the graph")
    packed = parts(batch)
    if origin is not None:
        if not is_dynamo_compiling() and _loans.OPEN:
            _loans.settle_sources(packed.origin)
        refresh(packed.origin)
    return packed


def written(packed: Packed) -> None:
    count_write(packed.values)
    write_back(packed.origin)


def is_graph_input(batch: RaggedBatch) -> bool:
    return is_dynamo_compiling() and batch._plain is not None


def unwrap(batch: RaggedBatch) -> Tensor:
    """A batch's packed tensor, for an op to consume. Valid under the guard only."""
    if is_dynamo_compiling():
        return plain(batch)
    if batch.requires_grad or _loans.OPEN:
        batch._consume()
    if not batch.requires_grad and _compat.saved_tensor_hooks(True):
        # A checkpoint keeps such an input as it is, and later reads its shape without the guard.
        return alias(batch)
    return batch


def _give_ragged_gradients(node: Any, batch: RaggedBatch) -> None:
    """Has the autograd.Function that returned a batch get a batch as its gradient.

    Reentrant checkpoints and modules' backward hooks are such Functions too.
    """
    if not hasattr(node, "ragged_outputs"):
        outputs: dict[int, tuple[Geometry, Shape]] = {}
        node.ragged_outputs = outputs
        edges = node.next_functions

        def wrap_incoming(grads: tuple[Any, ...]) -> tuple[Any, ...]:
            with _compat.as_packed():
                return tuple(
                    wrap(alias(grad), *outputs[index])
                    if index in outputs and grad is not None
                    else grad
                    for index, grad in enumerate(grads)
                )

        def unwrap_outgoing(grads: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
            with _compat.as_packed():
                return tuple(_packed_gradient(*pair) for pair in zip(grads, edges))

        node.register_prehook(wrap_incoming)
        node.register_hook(unwrap_outgoing)
        node.__class__ = _with_ragged_saved_outputs(node.__class__)
    node.ragged_outputs[batch.output_nr] = batch._geometry, batch._shape.fresh()


def _packed_gradient(grad: Any, edge: tuple[Any, int]) -> Any:
    """What a Function's backward returned, held as the input that it belongs to is."""
    if not isinstance(grad, RaggedBatch):
        return grad
    node, number = edge
    leaf = getattr(node, "variable", None)
    held = None if node is None else node.metadata.get((_HELD_AS, number))
    if isinstance(leaf, RaggedBatch):
        held = leaf._geometry, leaf._shape, leaf.shape
    if held is None:
        return grad.values()
    like = Packed(grad.new_empty(()).expand(held[2]), *held[:2])
    return alias(held_like(contents(grad), like, "a Function's gradient"))


@functools.cache
def _with_ragged_saved_outputs(context: type) -> type:
    """Autograd rebuilds a saved output as a plain tensor; this `ctx` makes a batch of it again."""

    def saved_tensors(node: Any) -> tuple[Any, ...]:
        saved, outputs = list(context.saved_tensors.__get__(node)), node.ragged_outputs  # type: ignore[attr-defined]
        with _compat.as_packed():
            for place, tensor in enumerate(saved):
                if (
                    type(tensor) is Tensor
                    and tensor.grad_fn is node
                    and tensor.output_nr in outputs
                ):
                    saved[place] = wrap(tensor, *outputs[tensor.output_nr])
        return tuple(saved)

    return type(context.__name__, (context,), {"saved_tensors": property(saved_tensors)})


def _view(values: Tensor, geometry: Geometry, shape: Shape) -> RaggedBatch:
    _dynamo.check_traceable()
    _dynamo.assume(values.shape[0] == geometry.pixels)
    if values.shape[0] != geometry.pixels:
        raise ValueError(
            f"the image sizes add up to {geometry.pixels} pixels, but values has {values.shape[0]}"
        )
    return wrap(alias(values), geometry, shape)


def check_images(images: Sequence[Any], channels_last: bool) -> None:
    """Raises unless these are `[C, H, W]` or `[H, W]` tensors that differ only in H and W."""
    if not images:
        raise ValueError("a RaggedBatch needs at least one image, but the list is empty")
    first, channels = images[0], slice(2, None) if channels_last else slice(-2)
    for index, image in enumerate(images):
        if isinstance(image, Subclass) or not isinstance(image, Tensor):
            raise TypeError(f"image {index} is a {type(image).__name__}, not a plain tensor")
        if image.dim() not in (2, 3):
            raise ValueError(f"image {index} is {list(image.shape)}, not [C, H, W] or [H, W]")
        if image.shape[channels] != first.shape[channels]:
            raise ValueError(
                f"image {index} is {list(image.shape)} but image 0 is {list(first.shape)}: "
                "convert all images to the same number of channels"
            )
        if image.dtype != first.dtype:
            raise ValueError(f"image {index} has dtype {image.dtype} but image 0 has {first.dtype}")
        if image.device != first.device:
            raise ValueError(
                f"image {index} is on device {image.device} but image 0 is on {first.device}"
            )


def _on_host(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def pack_checked(
    images: list[Any], channels_last: bool = False, allocate: Callable[..., Tensor] = _on_host
) -> RaggedBatch:
    """Packs a user's images or masks. `allocate(shape, dtype)` gives the buffer for CPU ones."""
    if not torch.compiler.is_compiling() and not _compat.in_forward_ad():
        with _compat.as_packed():
            batch = _copy_in(images, channels_last, allocate)
        if batch is not None:
            return batch
    check_images(images, channels_last)
    if channels_last and images[0].dim() == 3:
        images = [image.permute(2, 0, 1) for image in images]
    return pack_images(images)


def _copy_in(
    images: list[Any], channels_last: bool, allocate: Callable[..., Tensor]
) -> RaggedBatch | None:
    """Packs alike CPU images that need no gradient, with one copy each; otherwise None."""
    types = set(map(type, images))
    if not types or not all(issubclass(t, Tensor) and not issubclass(t, Subclass) for t in types):
        return None
    (dtype, is_cpu, needs_grad, rank), *others = set(map(_TRAITS, images))
    if others or not is_cpu or (needs_grad and torch.is_grad_enabled()) or rank not in (2, 3):
        return None
    axes = list(zip(*[image.shape for image in images]))
    channels = set(axes.pop(2 if channels_last else 0)) if rank == 3 else None
    if channels is not None and (len(channels) > 1 or 0 in channels):
        return None
    geometry = Geometry.of(torch.from_numpy(np.array(axes, dtype=np.int64).T))
    values = allocate((geometry.pixels, *(channels or ())), dtype)
    with _compat.below_autograd():
        pack_into(as_matrix(values), images, geometry.sizes, channels_last)
    return wrap(values, geometry, image_shape(rank - 2))


def pack_images(images: Sequence[Tensor], sides: int = 2) -> RaggedBatch:
    """Packs tensors whose last dimensions are their sides. Differentiable."""
    geometry = Geometry.parse([image.shape[-sides:] for image in images])
    with _compat.as_packed():  # Subclasses such as torchvision's have overrides of their own.
        rows = [image.flatten(-sides).movedim(-1, 0) for image in images]
        shape = spatial_shape(images[0].dim() - sides, sides)
        return wrap(torch.cat(rows).contiguous(), geometry, shape)
