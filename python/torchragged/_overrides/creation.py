"""Making batches: like another, from a shape that has Dims, or by expanding and repeating."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchragged import _compat
from torchragged._batch import RaggedBatch, alias, contents, parts, result_of, wrap, wrap_like
from torchragged._matching import broadcast
from torchragged._ops import columns
from torchragged._overrides.arguments import (
    along_channel,
    batch_of,
    dense,
    spread,
    within_items,
)
from torchragged._overrides.broadcast import align_all
from torchragged._overrides.joining import joined
from torchragged._overrides.registry import Function, methods, named, override
from torchragged._overrides.reshape import flattened
from torchragged._packed import (
    Packed,
    as_tables,
    holding,
    loosened,
    unsqueeze,
    with_batch_at,
    with_rank,
)
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import CHANNEL
from torchragged._shape.dim import (
    Dim,
    atoms_of,
    column_of,
    count_of,
    geometry_from,
    has_dim,
    is_inferred,
    make_dim,
    show_sizes,
)
from torchragged._shape.geometry import Geometry
from torchragged._shape.shape import BATCH, Shape
from torchragged._shape.tables import require
from torchragged._subclass import DIM_OVERRIDES, name_of, plain, unsupported


@override(*named("empty_like full_like ones_like rand_like randint_like randn_like zeros_like"))
def like(
    func: Function, input: Any, *args: Any, memory_format: Any = None, **kwargs: Any
) -> Tensor:
    others = [dense(argument, name_of(func)) for argument in args]
    return wrap_like(func(plain(batch_of(input, name_of(func))), *others, **kwargs), input)


def _parse(sizes: Sequence[Any], what: str) -> tuple[Geometry, Shape, list[int]]:
    """The geometry, shape and channels of sizes among which are Dims. Only a leading N is the
    batch; without it, each image has a whole tensor."""
    axes: list[str] = []
    count, sides, channels = count_of(sizes), [], []
    for place, size in enumerate(sizes):
        if isinstance(size, Dim):
            folded = BATCH in atoms_of(size) and BATCH not in "".join(axes)
            axes.append(BATCH + "#" if folded else "#")
            sides.append(make_dim(column_of(size, count, what) // count) if folded else size)
        elif place == 0 and size == count:
            axes.append(BATCH)
        else:
            axes.append(".")
            channels.append(size)
    return geometry_from(sides, count, what), shapes.spelled(axes, [0] * len(sides)), channels


def _create(make: Function, what: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    if "size" in kwargs:
        kwargs = dict(kwargs)
        shape, rest = tuple(kwargs.pop("size")), args
    elif args and isinstance(args[0], (tuple, list)):
        shape, rest = tuple(args[0]), args[1:]
    else:
        shape, rest = args, ()
    if has_dim(rest) or has_dim(list(kwargs.values())):
        unsupported(f"{what} filled with a size")
    if not has_dim(shape):
        return make(shape, *rest, **kwargs)
    geometry, axes, channels = _parse(shape, what)
    return wrap(make((geometry.pixels, *channels), *rest, **kwargs), geometry, axes)


@override(*named("empty full ones rand randn zeros", [torch]), table=DIM_OVERRIDES)
def from_shape(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    return _create(func, name_of(func), args, kwargs)


_NEW = methods("new_empty new_full new_ones new_zeros")


@override(*_NEW)
@override(*_NEW, table=DIM_OVERRIDES)
def new(func: Function, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    model = plain(input) if isinstance(input, (RaggedBatch, Dim)) else input
    return _create(getattr(model, name_of(func)), name_of(func), args, kwargs)


@override(Tensor.new_tensor)
def new_tensor(func: Function, input: Any, data: Any, **kwargs: Any) -> Tensor:
    if has_dim(data if isinstance(data, (tuple, list)) else [data]):
        unsupported("new_tensor of sizes")
    return func(plain(input), dense(data, "new_tensor"), **kwargs)


def _outline(sizes: Sequence[Any], device: torch.device, what: str) -> Packed:
    """What an operand is broadcast against to get these sizes."""
    geometry, shape, channels = _parse(sizes, what)
    values = torch.empty((), dtype=torch.bool, device=device).expand(geometry.pixels, *channels)
    return Packed(values, geometry, shape)


def _expand_plain(input: Tensor, sizes: Sequence[Any], what: str) -> Packed:
    own = (1,) * (len(sizes) - input.dim()) + tuple(input.shape)
    if len(own) > len(sizes):
        raise RuntimeError(f"{what}: got {len(sizes)} sizes for {len(own)} dimensions")
    sizes = [kept if is_inferred(size) else size for size, kept in zip(sizes, own)]
    like, (blank, values), _ = align_all(
        (_outline(sizes, input.device, what), input), {}, what, into=True
    )
    return like.like(values.expand(blank.shape))


def _expanded(packed: Packed, sizes: Sequence[Any]) -> Packed:
    if len(sizes) < packed.shape.rank:
        raise RuntimeError(f"expand: got {len(sizes)} sizes for a batch of {packed.describe()}")
    packed, count = with_rank(packed, len(sizes)), packed.geometry.count
    stretched = []
    for axis, size in enumerate(sizes):
        if is_inferred(size):
            continue
        if (
            isinstance(size, Dim)
            and packed.is_one(axis)
            and atoms_of(size, packed.geometry) != packed.shape.axes[axis]
        ):
            stretched.append(axis)
        elif (
            (packed.shape.is_ragged(axis) and not packed.is_one(axis))
            or BATCH in packed.shape.axes[axis]
            or isinstance(size, Dim)
        ):
            packed = _kept_along(packed, axis, size)
        else:
            packed = packed if packed.shape.is_channel(axis) else holding(packed, CHANNEL, axis)
            if (
                axis == 0
                and packed.shape.batch_axis() is None
                and packed.is_one(0)
                and size == count
            ):
                packed = with_batch_at(packed, 0)
            else:
                place, values = packed.shape.packed_axis(axis), packed.values
                wanted = [size if k == place else -1 for k in range(values.dim())]
                packed = packed.view(values.expand(wanted), packed.shape)
    if not stretched:
        return packed
    outline = [size if axis in stretched else 1 for axis, size in enumerate(sizes)]
    blank = _outline(outline, packed.values.device, "expand")
    if blank.shape.axes[0] == BATCH:  # A leading 1, which a batch of one took for N.
        blank = loosened(blank)
    return broadcast([packed, blank], "expand")[0]


def _kept_along(packed: Packed, axis: int, size: Any) -> Packed:
    """Checks the size given for an axis that cannot stretch. At N = 1, the batch axis can."""
    count, own = packed.geometry.count, packed.size(axis)
    if not has_dim([own, size]):
        if own == size:
            return packed
        loose = within_items(packed, axis, "expand")
        return _expanded(loose, [size if k == axis else -1 for k in range(packed.shape.rank)])
    if atoms_of(size, packed.geometry) != packed.shape.axes[axis]:
        own, given = column_of(own, count, "expand"), column_of(size, count, "expand")
        message = f"expand: the sizes of {{image}} do not match in dimension {axis}: {{}} and {{}}"
        require(own == given, message, own, given)
    return packed


def _expand(input: Any, sizes: Sequence[Any]) -> Tensor:
    if isinstance(input, Dim):
        unsupported("expand of a size")
    if isinstance(input, RaggedBatch):
        packed = parts(input)
        expanded = _expanded(packed, sizes)
        return input if expanded is packed else result_of(expanded)
    return wrap(*_expand_plain(input, sizes, "expand"))


@override(*named("expand broadcast_to"))
@override(*named("expand broadcast_to"), table=DIM_OVERRIDES)
def expand(func: Function, input: Tensor, *args: Any, size: Any = None) -> Tensor:
    return _expand(input, spread(args, size))


@override(Tensor.expand_as)
def expand_as(func: Function, input: Tensor, other: Any) -> Tensor:
    if not isinstance(other, RaggedBatch):
        return _expand(input, tuple(other.shape))
    if isinstance(input, (RaggedBatch, Dim)):
        return _expand(input, contents(other).sizes())
    like, (own, values), _ = align_all((other, input), {}, "expand_as", into=True)
    return wrap(*like.like(values.expand(own.shape)))


@override(torch.broadcast_tensors)
def broadcast_tensors(func: Function, *tensors: Any) -> tuple[Tensor, ...]:
    if has_dim(tensors):
        unsupported("broadcast_tensors of a size")
    like, operands, _ = align_all(tensors, {}, "broadcast_tensors")
    return tuple([wrap(*like.like(alias(values))) for values in func(*operands)])


@override(torch.meshgrid, _compat.meshgrid_of_list)
def meshgrid(func: Function, *tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    tensors = spread(tensors)
    order = list(range(len(tensors)))
    order = [*order[1::-1], *order[2:]] if indexing == "xy" else order
    if has_dim(tensors):
        unsupported("meshgrid of a size")
    lines: list[Any] = []
    for axis, tensor in zip(order, tensors):
        line: Any = contents(tensor) if isinstance(tensor, RaggedBatch) else tensor
        if (line.shape.rank if isinstance(line, Packed) else line.dim()) > 1:
            raise RuntimeError("meshgrid: each tensor must have at most one dimension")
        line = with_rank(line, 1) if isinstance(line, Packed) else line.reshape(-1)
        for _ in order[axis + 1 :]:
            line = unsqueeze(line, 1) if isinstance(line, Packed) else line.unsqueeze(1)
        lines.append(line)
    return broadcast_tensors(torch.broadcast_tensors, *lines)


def _repeated(packed: Packed, axis: int, times: Any, inside: bool) -> Packed:
    """An axis so many times over, or with each element so many times, as a merge with a new one."""
    if not inside:  # Each element may repeat along the images, since that mixes none.
        packed = within_items(packed, axis, "repeating")
    sizes = [times if k == axis + inside else -1 for k in range(packed.shape.rank + 1)]
    wide = _expanded(unsqueeze(packed, axis + inside), sizes)
    values = wide.values.clone(memory_format=torch.contiguous_format)
    return flattened(Packed(values, wide.geometry, wide.shape.contiguous()), axis, axis + 2)  # type: ignore[return-value]


def _is_positive(times: Any) -> bool:
    return not isinstance(times, Dim) and times > 0


def _repeat(input: Tensor, counts: Sequence[Any]) -> Tensor:
    if isinstance(input, Dim):
        unsupported("repeat of a size")
    if any(not isinstance(times, Dim) and times < 0 for times in counts):
        raise RuntimeError(f"repeat: a count is negative in {show_sizes(counts)}")
    if isinstance(input, RaggedBatch):
        packed = contents(input)
    else:
        tiled = input.repeat([1 if isinstance(count, Dim) else count for count in counts])
        if all(n == 1 for count, n in zip(counts, tiled.shape) if isinstance(count, Dim)):
            sizes = [
                count if isinstance(count, Dim) else n for count, n in zip(counts, tiled.shape)
            ]
            expanded = _expand_plain(tiled, sizes, "repeat")
            return wrap(*expanded.like(expanded.values.clone()))
        packed = as_tables(input, count_of(counts))
    if len(counts) < packed.shape.rank:
        raise RuntimeError(f"repeat: got {len(counts)} counts for a batch of {packed.describe()}")
    packed = source = with_rank(packed, len(counts))
    for axis, times in enumerate(counts):
        if not isinstance(times, Dim) and times == 1:
            continue
        if packed.shape.axes[axis] == BATCH and packed.geometry.count > 1 and _is_positive(times):
            packed = joined([packed] * times, axis, "repeat")
            continue
        lone = axis == 0 and packed.shape.batch_axis() is None and packed.is_one(0)
        if lone and not isinstance(times, Dim):  # Times N, it becomes the batch axis.
            packed = _expanded(packed, [times, *[-1] * (len(counts) - 1)])
            packed = packed.like(packed.values.clone())
        elif packed.shape.is_channel(axis) and not isinstance(times, Dim):
            place, values = packed.shape.packed_axis(axis), packed.values
            packed = packed.like(columns.repeat(values, place, times))
        else:
            packed = _repeated(packed, axis, times, inside=False)
    values = packed.values.clone() if packed is source else packed.values
    return wrap(values, packed.geometry, packed.shape.contiguous())


@override(Tensor.repeat)
@override(Tensor.repeat, table=DIM_OVERRIDES)
def repeat(func: Function, input: Tensor, *args: Any, repeats: Any = None) -> Tensor:
    return _repeat(input, spread(args, repeats))


@override(*named("tile"))
@override(*named("tile"), table=DIM_OVERRIDES)
def tile(func: Function, input: Any, *args: Any, dims: Any = None) -> Tensor:
    counts = spread(args, dims)
    rank = input._shape.rank if isinstance(input, RaggedBatch) else input.dim()
    return _repeat(input, (1,) * (rank - len(counts)) + counts)


@override(*named("repeat_interleave"))
def repeat_interleave(
    func: Function, input: Any, repeats: Any = None, dim: Any = None, **kwargs: Any
) -> Tensor:
    what, packed = "repeat_interleave", contents(batch_of(input, "repeat_interleave"))
    if dim is None:
        unsupported(f"{what} without one named dimension")
    axis = packed.shape.axis(dim)
    uneven = packed.shape.is_ragged(axis) or axis == packed.shape.batch_axis()
    if isinstance(repeats, Dim) or (uneven and not isinstance(repeats, Tensor)):
        result = _repeated(packed, axis, repeats, inside=True)
        return result if isinstance(result, Tensor) else wrap(*result)  # Rows of pixels are plain.
    packed, axis = along_channel(packed, axis, what)
    place = packed.shape.packed_axis(axis)
    return wrap(*packed.like(func(packed.values, dense(repeats, what), place, **kwargs)))
