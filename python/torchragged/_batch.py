"""RaggedBatch, and the step between it and its packed tensor."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _compat, _dynamo, _loans, _saving
from torchragged._matching import held_like
from torchragged._metadata import Metadata
from torchragged._origin import Origin, count_write, refresh, with_copy, write_back
from torchragged._packed import (
    Packed,
    arranged,
    arranged_geometry,
    as_matrix,
    item_view,
    padded,
    to_plain,
)
from torchragged._packing import listed, pack_checked, unpadded
from torchragged._shape.arrangement import for_users
from torchragged._shape.dim import lengths
from torchragged._shape.geometry import Geometry, Sizes
from torchragged._shape.shape import Shape, hides_channels, spatial_shape
from torchragged._subclass import BATCH_OVERRIDES, SHORTCUTS, Subclass, become, plain

_HELD_AS = "how torchragged holds this output"


class RaggedBatch(Subclass):
    """A batch of images of different sizes, which stands for `[N, C, H_i, W_i]`.

    Every operation gives each image what it would get alone, or raises. Make one with
    `from_images`, `from_packed`, `from_padded` or `torchragged.collate`. `from_volumes` makes
    `[N, C, D_i, H_i, W_i]`, and `from_signals` makes `[N, C, L_i]`.
    """

    _overrides = BATCH_OVERRIDES
    _shortcuts = SHORTCUTS

    _geometry: Geometry
    _shape: Shape
    _origin: Origin | None = None
    _metadata: Metadata | None = None  # From `collate`. Only conversions pass it on.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a RaggedBatch with from_images, from_packed or from_padded")

    @staticmethod
    def from_images(images: Sequence[Tensor] | Tensor) -> RaggedBatch:
        """Packs `[C, H, W]` images, or `[H, W]` masks, into a new buffer. Differentiable.

        They come as a sequence, or as a nested tensor of either layout.
        """
        return wrap(*pack_checked(listed(images)))

    @staticmethod
    def from_volumes(volumes: Sequence[Tensor] | Tensor) -> RaggedBatch:
        """Packs `[C, D, H, W]` volumes, or `[D, H, W]` label maps. Differentiable."""
        return wrap(*pack_checked(listed(volumes), 3))

    @staticmethod
    def from_signals(signals: Sequence[Tensor] | Tensor) -> RaggedBatch:
        """Packs `[C, L]` signals, or `[L]` ones. Differentiable."""
        return wrap(*pack_checked(listed(signals), 1))

    @staticmethod
    def from_packed(values: Tensor, image_sizes: Sizes) -> RaggedBatch:
        """Views `[P, C]` values, or `[P]` for masks, as images of these `[N, 2]` sizes. No copy.

        Sizes of `[N, 3]` make volumes, and those of `[N, 1]` signals.
        """
        if isinstance(values, Subclass) or not isinstance(values, Tensor):
            raise TypeError(f"values must be a plain tensor, not a {type(values).__name__}")
        if values.dim() not in (1, 2):
            raise ValueError(f"values must be [pixels, channels], not {list(values.shape)}")
        geometry = Geometry.parse(image_sizes)
        return _view(values, geometry, spatial_shape(values.dim() - 1, len(geometry.ones)))

    @staticmethod
    def from_padded(padded: Tensor, image_sizes: Sizes) -> RaggedBatch:
        """Takes each image from the top left of `[N, C, H, W]` or `[N, H, W]`. Differentiable.

        `image_sizes` is `[N, 2]`. Sizes of `[N, 3]` make volumes, and those of `[N, 1]` signals.
        """
        return wrap(*unpadded(padded, image_sizes))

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
        """A plain `[N, C, max(H), max(W)]` copy, with `fill` around each image. Differentiable.

        In general, each ragged dimension is as long as its longest, with each item at its start.
        """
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
        if self.requires_grad:
            self._follow_node()

    def _follow_node(self) -> None:
        """Sees to it that a user's autograd.Function gets and gives gradients as batches."""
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
            call = _rebuild_batch, (*_saving.fields(parts(self)), self.requires_grad)
        # `torch.save` writes protocol 2, and with metadata `weights_only` would refuse the file.
        if self._metadata is None or protocol <= 2:
            return call
        return _with_metadata, (*call, self._metadata)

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


def _with_metadata(
    rebuild: Callable[..., RaggedBatch], fields: tuple[Any, ...], metadata: Metadata
) -> RaggedBatch:
    """Pickles name this function."""
    batch = rebuild(*fields)
    batch._metadata = metadata
    return batch


def keeping_metadata(result: RaggedBatch, source: RaggedBatch) -> RaggedBatch:
    if not is_dynamo_compiling() and source._metadata is not None:
        result._metadata = source._metadata
    return result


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


def wrap_new(values: Any, geometry: Geometry, shape: Shape) -> RaggedBatch:
    """`wrap` in eager mode, for a tensor that an op has just made."""
    values.__class__ = RaggedBatch
    values._geometry = geometry
    values._shape = shape
    return values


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
    if _loans.OPEN:  # Settling one may give the batch a history.
        _loans.settle(batch)
    if batch.requires_grad:
        batch._follow_node()
    elif _compat.saved_tensor_hooks(True):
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
