"""RaggedBatch, and the step between it and its packed tensor."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged import _compat, _dynamo
from torchragged._geometry import Geometry
from torchragged._layout import NCHW, PIXELS_FIRST, Layout
from torchragged._ops.pack import pack_into
from torchragged._ops.resample import reframe
from torchragged._subclass import (
    BATCH_OVERRIDES,
    Subclass,
    become,
    plain,
    unsupported,
)

FORMAT_VERSION = 1
_TRAITS = operator.attrgetter("dtype", "is_cpu", "requires_grad", "ndim")


class RaggedBatch(Subclass):
    """A batch of images of different sizes, which stands for `[N, C, H_i, W_i]`.

    Every operation gives each image what it would get alone, or raises. Make one with
    `from_images`, `from_packed`, `from_padded` or `torchragged.collate`.
    """

    _overrides = BATCH_OVERRIDES

    _geometry: Geometry
    _layout: Layout
    # For a crop, which is a view in a dense tensor and a copy here: where writes to it also go.
    _crop_of: tuple[Any, ...] | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("make a RaggedBatch with from_images, from_packed or from_padded")

    @staticmethod
    def from_images(images: Sequence[Tensor]) -> RaggedBatch:
        """Packs `[C, H, W]` images, or `[H, W]` masks, into a new buffer. Differentiable."""
        return pack_checked(list(images))

    @staticmethod
    def from_packed(values: Tensor, image_sizes: Any) -> RaggedBatch:
        """Views `[P, C]` values, or `[P]` for masks, as images of these `[N, 2]` sizes. No copy."""
        if isinstance(values, Subclass) or not isinstance(values, Tensor):
            raise TypeError(f"values must be a plain tensor, not a {type(values).__name__}")
        if values.dim() not in (1, 2):
            raise ValueError(f"values must be [pixels, channels], not {list(values.shape)}")
        return _view(values, Geometry.parse(image_sizes), Layout(values.dim() - 1))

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
        canvas = geometry.uniform("from_padded", height, width)
        return wrap(
            cut(rows, canvas, geometry), geometry, NCHW if rows.dim() == 2 else PIXELS_FIRST
        )

    def values(self) -> Tensor:
        """The packed pixels, `[P, C]`, or `[P]` for masks: a plain, differentiable view."""
        with _compat.as_packed():
            return alias(unwrap(self))

    def offsets(self) -> Tensor:
        """Int64 CPU `[N + 1]`: image `i` is `values()[offsets[i]:offsets[i + 1]]`."""
        return self._geometry.offsets()

    @property
    def image_sizes(self) -> Tensor:
        """Int64 CPU `[N, 2]`, H then W. A copy."""
        return self._geometry.sizes.clone()

    def to_padded(self, fill: float = 0) -> Tensor:
        """A plain tensor as large as the tallest and widest image, with each at its top left."""
        _dynamo.break_graph("to_padded, whose shape depends on the sizes")
        if self._layout.flat:
            unsupported("to_padded after flattening H and W")
        geometry = self._geometry
        height, width = geometry.sizes.amax(0).tolist()
        canvas = geometry.uniform("to_padded", height, width)
        rows = cut(self.values(), geometry, canvas, fill=fill)
        return to_dense(rows, geometry.count, height, width, self._layout)

    def _consume(self) -> None:
        node = self.grad_fn
        if isinstance(node, _compat.PythonNode) and not hasattr(node, "takes_packed_gradients"):
            _give_ragged_gradients(node, self)

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def __repr__(self) -> str:  # type: ignore[override]
        sizes = self._geometry.sizes
        shown = [f"{h}x{w}" for h, w in sizes[:6].tolist()] + ["..."] * (len(sizes) > 6)
        with _compat.as_packed():
            axes = [str(size) for size in self.shape[1:]]
            lead = self._layout.lead
            if self._layout.flat:
                axes[lead] = "H*W" if axes[lead] == "1" else f"{axes[lead]}*H*W"
            else:
                axes[lead:lead] = ["H", "W"]
            parts = [f"[{len(sizes)}, {', '.join(axes)}]", f"sizes=[{', '.join(shown)}]"]
            parts.append(f"dtype={self.dtype}")
            if self.device.type != "cpu":
                parts.append(f"device='{self.device}'")
            if self.requires_grad:
                parts.append("requires_grad=True")
        return f"RaggedBatch({', '.join(parts)})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        values = self.values().detach()
        if values.untyped_storage().nbytes() > values.nbytes:
            values = values.clone()  # A slice would take its whole storage along.
        # As a list, the sizes stay on the host under any `map_location`.
        sizes = self._geometry.sizes.flatten().tolist()
        return _rebuild_batch, (FORMAT_VERSION, values, sizes, *self._layout, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> RaggedBatch:
        if not self.is_leaf:
            raise RuntimeError("only a leaf of the autograd graph can be deep-copied: detach() it")
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        if self.grad is not None:
            twin.grad = copy.deepcopy(self.grad)
        return twin  # type: ignore[return-value]


def _rebuild_batch(version: int, *fields: Any) -> RaggedBatch:
    """Saved batches name this function as `torchragged._rebuild_batch`. Files are not trusted."""
    if type(version) is not int or version != FORMAT_VERSION:
        raise ValueError(
            f"this RaggedBatch was saved in format {version!r}, and this release of torchragged "
            f"reads format {FORMAT_VERSION}: upgrade torchragged"
        )
    if [type(field) for field in fields] != [Tensor, list, int, bool, bool]:
        raise ValueError("this saved RaggedBatch is corrupt: its fields have the wrong types")
    values, sizes, lead, flat, requires_grad = fields
    if values.layout != torch.strided or not 0 <= lead < values.dim() - flat:
        raise ValueError("this saved RaggedBatch is corrupt: its axes do not fit its values")
    if len(sizes) % 2 or not all(type(side) is int for side in sizes):
        raise ValueError("this saved RaggedBatch is corrupt: its sizes are not pairs of integers")
    geometry = Geometry.parse(list(zip(sizes[::2], sizes[1::2])))
    batch = _view(values.detach(), geometry, Layout(lead, flat))
    return batch.detach().requires_grad_(requires_grad)  # type: ignore[return-value]


_rebuild_batch.__module__ = "torchragged"
torch.serialization.add_safe_globals([_rebuild_batch])


def alias(values: Tensor) -> Tensor:
    return values.view_as(values)


def wrap(values: Tensor, geometry: Geometry, layout: Layout) -> RaggedBatch:
    """Makes a batch of an op's result, which nobody else may hold."""
    if type(values) is RaggedBatch:  # The op returned its own input.
        if values._geometry is geometry and values._layout == layout:
            return values
        values = alias(values)
    batch = become(values, RaggedBatch)
    batch._geometry = geometry
    batch._layout = layout
    if is_dynamo_compiling():  # It does not find the class's default.
        batch._crop_of = None
    return batch


def wrap_like(values: Tensor, batch: RaggedBatch) -> RaggedBatch:
    return wrap(values, batch._geometry, batch._layout)


def unwrap(batch: RaggedBatch) -> Tensor:
    """A batch's packed tensor, for an op to consume. Valid under the guard only."""
    if is_dynamo_compiling():
        return plain(batch)
    if batch.requires_grad:
        batch._consume()
    elif _compat.saved_tensor_hooks(True):
        # A checkpoint keeps such an input as it is, and later reads its shape without the guard.
        return alias(batch)
    return batch


def _give_ragged_gradients(node: Any, batch: RaggedBatch) -> None:
    """Has the autograd.Function that returned a batch get a batch as its gradient.

    Reentrant checkpoints and modules' backward hooks are such Functions too.
    """
    if not hasattr(node, "ragged_outputs"):
        outputs: dict[int, tuple[Geometry, Layout]] = {}
        node.ragged_outputs = outputs

        def wrap_incoming(grads: tuple[Any, ...]) -> tuple[Any, ...]:
            with _compat.as_packed():
                return tuple(
                    wrap(alias(grad), *outputs[index])
                    if index in outputs and grad is not None
                    else grad
                    for index, grad in enumerate(grads)
                )

        def unwrap_outgoing(grads: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
            return tuple(grad.values() if isinstance(grad, RaggedBatch) else grad for grad in grads)

        node.register_prehook(wrap_incoming)
        node.register_hook(unwrap_outgoing)
        node.__class__ = _with_ragged_saved_outputs(node.__class__)
    node.ragged_outputs[batch.output_nr] = batch._geometry, batch._layout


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


def _view(values: Tensor, geometry: Geometry, layout: Layout) -> RaggedBatch:
    _dynamo.check_traceable()
    _dynamo.assume(values.shape[0] == geometry.pixels)
    if values.shape[0] != geometry.pixels:
        raise ValueError(
            f"the image sizes add up to {geometry.pixels} pixels, but values has {values.shape[0]}"
        )
    return wrap(alias(values), geometry, layout)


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
    return pack_images(images, Layout(images[0].dim() - 2))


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
    return wrap(values, geometry, Layout(rank - 2))


def pack_images(images: Sequence[Tensor], layout: Layout) -> RaggedBatch:
    """Packs tensors that have `layout.lead` axes before their H and W. Differentiable."""
    lead = layout.lead
    geometry = Geometry.parse([image.shape[lead : lead + 2] for image in images])
    with _compat.as_packed():  # Subclasses such as torchvision's have overrides of their own.
        rows = [image.flatten(lead, lead + 1).movedim(lead, 0) for image in images]
        return wrap(torch.cat(rows).contiguous(), geometry, layout)


def as_matrix(values: Tensor) -> Tensor:
    """Packed values with their channel axes as one, which is how kernels take them."""
    if values.dim() == 2:
        return values
    return values.reshape(values.shape[0], math.prod(values.shape[1:]))


def with_channels_of(matrix: Tensor, values: Tensor) -> Tensor:
    """Undoes `as_matrix(values)` on a kernel's result."""
    return matrix if values.dim() == 2 else matrix.view(matrix.shape[0], *values.shape[1:])


def cut(
    values: Tensor,
    source: Geometry,
    target: Geometry,
    origin: Any = (0, 0),
    step: tuple[int, int] = (1, 1),
    mode: str = "constant",
    fill: float = 0,
) -> Tensor:
    """Reads each target image from its source image, which it may reach beyond."""
    matrix = as_matrix(values)
    result = reframe(matrix, source.sizes, target.sizes, target.pixels, origin, step, mode, fill)
    return with_channels_of(result, values)


def to_dense(values: Tensor, count: int, height: int, width: int, layout: Layout) -> Tensor:
    """Packed images of one size as a contiguous plain tensor."""
    grid = values.view(count, height, width, *values.shape[1:])
    return grid.movedim((1, 2), layout.pixel_axes()).contiguous()
