"""Work along one axis: torch's own on a channel axis, and over lines on a ragged one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchragged._batch import RaggedBatch, contents, for_writing, result_of, wrap, written
from torchragged._matching import joinable
from torchragged._ops import cpu_only, scan
from torchragged._overrides import autocast, image_reductions
from torchragged._overrides.along_channels import wrap_results
from torchragged._overrides.arguments import along_channel, batch_of, dense, refuse, within_items
from torchragged._overrides.lines import Lines, checked_rows, lines_along
from torchragged._overrides.registry import Function, named, override
from torchragged._packed import (
    Packed,
    as_constant,
    as_matrix,
    from_plain,
    to_plain,
    with_channels_of,
)
from torchragged._shape import shape as shapes
from torchragged._shape.dim import Dim, has_dim
from torchragged._subclass import name_of, unsupported


def _ragged_lines(input: Any, dim: Any, what: str) -> Lines | None:
    """None for a dimension of constant length."""
    packed = contents(batch_of(input, what))
    if dim is None or isinstance(dim, (tuple, list, Tensor)):
        unsupported(f"{what} without one named dimension")
    axis = packed.shape.axis(dim)
    return lines_along(packed, axis, what) if packed.shape.is_ragged(axis) else None


def _on_channel(input: RaggedBatch, dim: int, what: str, run: Callable[..., Any]) -> Any:
    packed, axis = along_channel(contents(input), dim, what)
    return wrap_results(run(packed.values, packed.shape.packed_axis(axis)), packed, (axis,))


def _whole(lines: Lines, values: Tensor) -> Tensor:
    return wrap(values, lines.packed.geometry, lines.packed.shape.contiguous())


def _scanned(what: str, values: Tensor, lengths: Tensor, dtype: torch.dtype | None) -> Tensor:
    values = autocast.for_op("scan", values) if dtype is None else values.to(dtype)
    if what == "logcumsumexp" and not values.is_floating_point():
        raise RuntimeError(f"logcumsumexp: expected a floating-point dtype, got {values.dtype}")
    if values.is_complex():
        if what != "cumsum":
            unsupported(f"{what} of complex values along a ragged dimension")
        return torch.complex(
            *[_scanned(what, x, lengths, None) for x in (values.real, values.imag)]
        )
    matrix = as_matrix(values if values.is_floating_point() else values.long())
    result = with_channels_of(getattr(scan, what)(matrix, lengths), values)
    return result if dtype is None else result.to(dtype)


@override(*named("cumsum cumprod logcumsumexp"))
def cumulative(func: Function, input: Any, dim: Any, **kwargs: Any) -> Tensor:
    what = name_of(func)
    lines = _ragged_lines(input, dim, what)
    if lines is None:
        return _on_channel(input, dim, what, lambda values, place: func(values, place, **kwargs))
    return _whole(lines, _scanned(what, lines.packed.values, lines.lengths(), kwargs.get("dtype")))


@override(*named("cummax cummin"))
def running_extreme(func: Function, input: Any, dim: Any) -> Any:
    what = name_of(func)
    lines = _ragged_lines(input, dim, what)
    if lines is None:
        return _on_channel(input, dim, what, func)
    values = lines.packed.values
    keys = as_matrix(values.detach() if values.is_floating_point() else values.long())
    index = with_channels_of(scan.running_extreme(keys, lines.lengths(), what == "cummax"), values)
    found = values.gather(0, index + lines.at_rows(lines.starts()))
    return getattr(torch.return_types, what)((_whole(lines, found), _whole(lines, index)))


def _sorted_rows(lines: Lines, descending: bool) -> Tensor:
    """The rows of each line in stable order: all are sorted by value, and then by line."""
    values = lines.packed.values.detach()
    order = values.argsort(dim=0, descending=descending, stable=True)
    line = lines.at_rows(lines.starts()).flatten()
    return order.gather(0, line[order].argsort(dim=0, stable=True))


@override(*named("sort argsort"))
def sort(
    func: Function, input: Any, dim: Any = -1, descending: bool = False, stable: Any = False
) -> Any:
    what = name_of(func)
    lines = _ragged_lines(input, dim, what)
    if lines is None:
        options = {"descending": descending, "stable": bool(stable)}
        return _on_channel(
            input, dim, what, lambda values, place: func(values, dim=place, **options)
        )
    rows = _sorted_rows(lines, descending)
    index = _whole(lines, rows - lines.at_rows(lines.starts()))
    if what == "argsort":
        return index
    return torch.return_types.sort((_whole(lines, lines.packed.values.gather(0, rows)), index))


def _pair(what: str, lines: Lines, rows: Tensor, finish: Callable[[Tensor], Tensor]) -> Any:
    """The values and indices at [lines, k, *channels] rows."""
    values = lines.packed.values.gather(0, rows.flatten(0, 1)).view(rows.shape)
    index = rows - lines.starts().unsqueeze(1)
    return getattr(torch.return_types, what)((finish(values), finish(index)))


@override(*named("topk"))
def topk(
    func: Function, input: Any, k: Any, dim: Any = -1, largest: bool = True, sorted: bool = True
) -> Any:
    if isinstance(dense(k, "topk"), Dim):
        unsupported("topk with a k for each image (sort and slice instead)")
    lines = _ragged_lines(input, dim, "topk")
    if lines is None:
        return _on_channel(input, dim, "topk", lambda x, place: func(x, k, place, largest, sorted))
    if k < 0:
        raise RuntimeError(f"topk: k must not be negative, but is {k}")
    lines.require_length(k, "topk")
    starts = lines.starts().view(-1, 1)
    rows = _sorted_rows(lines, largest)[starts + torch.arange(k, device=starts.device)]
    return _pair("topk", lines, rows, lambda x: result_of(lines.with_length(x, k)))


def _median_places(lines: Lines, skip_nans: bool) -> Tensor:
    """NaNs sort last. The median is the first of them, unless they are skipped."""
    values, lengths = lines.packed.values, lines.column(lines.lengths())
    numbers = image_reductions.total(~values.isnan(), lines.geometry, [], None)
    if skip_nans:
        return (numbers - 1).clamp(min=0) // 2
    return torch.where(numbers < lengths, numbers, (lengths - 1) // 2)


def _mode_places(lines: Lines, rows: Tensor) -> Tensor:
    """The end of the first of the longest runs of equal values."""
    ordered = lines.packed.values.detach().gather(0, rows)
    places = torch.arange(ordered.shape[0], device=ordered.device).view(-1, *[1] * (rows.dim() - 1))
    opens = (ordered != ordered.roll(1, 0)) | (places == lines.at_rows(lines.starts()))
    run = places - torch.where(opens, places, 0).cummax(0).values
    return image_reductions.first_extreme(run.int(), lines.geometry, True)[1]


def order_statistic(what: str, lines: Lines, k: int = 0) -> tuple[Tensor, Tensor]:
    """The [lines, *channels] values and indices of a median, a mode, or the `k`-th smallest."""
    lines.require_length(max(k, 1), what)
    rows, starts = _sorted_rows(lines, False), lines.starts()
    if what == "kthvalue":
        places = torch.full_like(starts, k - 1)
    else:
        places = (
            _mode_places(lines, rows) if what == "mode" else _median_places(lines, what != "median")
        )
    chosen = rows.gather(0, (starts + places).expand(starts.shape[0], *rows.shape[1:]))
    return lines.packed.values.gather(0, chosen), chosen - starts


def quantiles(lines: Lines, q: Tensor, skip_nans: bool, interpolation: str) -> Tensor:
    """[len(q), lines, *channels]. As in torch, ranks are computed in the values' dtype."""
    lines.require_length(1, "quantile")
    values, lengths = lines.packed.values, lines.column(lines.lengths())
    numbers = image_reductions.total(~values.isnan(), lines.geometry, [], None)
    ranks = q.view(-1, *[1] * values.dim()) * (numbers - 1).clamp(min=0)
    ranks = ranks if skip_nans else torch.where(numbers < lengths, lengths - 1, ranks)
    ordered, starts = values.gather(0, _sorted_rows(lines, False)), lines.starts()

    def at(places: Tensor) -> Tensor:
        return ordered.gather(0, (starts + places.long()).flatten(0, 1)).view(ranks.shape)

    if interpolation in ("lower", "higher", "nearest"):
        roundings = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
        return at(roundings[interpolation](ranks))
    weights = ranks - ranks.floor() if interpolation == "linear" else 0.5
    return at(ranks.floor()).lerp(at(ranks.ceil()), weights)


def products(lines: Lines, dtype: torch.dtype | None) -> Tensor:
    """The [lines, *channels] product, which is where each line's running one ends."""
    running = _scanned("cumprod", lines.packed.values, lines.lengths(), dtype)
    running = torch.cat([running.new_ones(1, *running.shape[1:]), running])
    lengths = lines.column(lines.lengths())
    return running[torch.where(lengths > 0, lines.starts() + lengths, 0).flatten()]


def _indexed_lines(packed: Packed, others: list[Any], axis: int, what: str) -> list[Packed]:
    """The input, and operands that differ from it only along the axis, all held alike."""
    if has_dim(others):
        unsupported(f"{what} with a size in this position")
    packed = within_items(packed, axis, what)
    operands = [packed]
    for other in others:
        if isinstance(other, RaggedBatch):
            operands.append(within_items(contents(other), axis, what))
        elif other.dim() != packed.shape.rank:
            raise RuntimeError(f"{what}: the index must have as many dimensions as the input")
        else:
            operands.append(from_plain(other, packed, True, what))
    return joinable(operands, axis, what)


def _rows_for(source: Lines, index: Lines) -> Tensor:
    source.packed.geometry.first(source.kept()).assume_same(
        index.packed.geometry.first(index.kept())
    )
    if index.packed.values.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"expected int32 or int64 indices, got {index.packed.values.dtype}")
    values, starts = index.packed.values, index.at_rows(source.starts())
    if cpu_only.is_large(values):  # Reading its ends makes nothing wait on the CPU.
        low, high = values.aminmax()
        if low >= 0 and high < source.lengths().min():
            return starts.add_(values) if starts.shape == values.shape else starts + values
    lengths = index.at_rows(source.column(source.lengths()))
    return checked_rows(values, starts, lengths, source.packed.geometry.pixels)


def _beside(input: Tensor, index: Any, what: str) -> Packed:
    """A plain input, such as a histogram, that has a part for each image of a ragged index."""
    if isinstance(input, Dim):
        unsupported(f"{what} of a size")
    like = contents(batch_of(index, what))
    if input.dim() != like.shape.rank:
        raise RuntimeError(f"{what}: the index must have as many dimensions as the input")
    return from_plain(input, like, True, what)


def _without_repeats(index: Tensor, packed: Packed, axis: int) -> tuple[Tensor, list[int]]:
    """A plain index of points that is expanded over channels, with those axes as 1; and the axes.
    Each point's row is then found once."""
    shape, repeated = packed.shape, []
    if isinstance(index, (RaggedBatch, Dim)) or index.dim() != shape.rank:
        return index, []
    for other in shapes.channel_axes(shape) if shape.is_ragged(axis) else []:
        if index.stride(other) == 0 and 1 < index.shape[other] == packed.size(other):
            index = index.narrow(other, 0, 1)
            repeated.append(other)
    return index, repeated


def _at_rows(packed: Packed, rows: Tensor, repeated: list[int]) -> Tensor:
    values, places = packed.values, packed.shape.packed_axes(repeated)
    whole_rows = values.is_cpu and 0 < len(places) == values.dim() - 1
    if whole_rows and not is_dynamo_compiling() and (rows < values.shape[0]).all():
        return values.index_select(0, rows.flatten())  # Twice as fast, but with another error.
    sizes = [size if k in places else -1 for k, size in enumerate(values.shape)]
    return values.gather(0, rows.expand(sizes))


@override(*named("gather"))
def gather(func: Function, input: Any, dim: int, index: Any, sparse_grad: bool = False) -> Tensor:
    packed = contents(input) if isinstance(input, RaggedBatch) else _beside(input, index, "gather")
    axis = packed.shape.axis(dim)
    if not isinstance(index, Tensor):
        raise TypeError(f"gather: the index must be a tensor, not a {type(index).__name__}")
    index, repeated = _without_repeats(index, packed, axis)
    packed, chosen = _indexed_lines(packed, [index], axis, "gather")
    if not packed.shape.is_ragged(axis):
        values = packed.values.gather(packed.shape.packed_axis(axis), chosen.values)
        return result_of(Packed(values, packed.geometry, packed.shape.contiguous()))
    source, target = lines_along(packed, axis, "gather"), lines_along(chosen, axis, "gather")
    values = _at_rows(source.packed, _rows_for(source, target), repeated)
    length = contents(index).size(axis) if isinstance(index, RaggedBatch) else index.shape[axis]
    if isinstance(length, Dim):
        return _whole(target, values)
    count = target.geometry.count
    return result_of(target.with_length(values.view(count, length, *values.shape[1:]), length))


@override(*named("scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_"))
def scatter(func: Function, input: Any, dim: int, index: Any, *args: Any, **kwargs: Any) -> Tensor:
    what = name_of(func)
    if isinstance(input, RaggedBatch):
        given = for_writing(input) if what.endswith("_") else contents(input)
        packed = _scattered(func, given, dim, index, args, kwargs)
        if not what.endswith("_"):
            return wrap(*packed)
        written(packed)
        return input
    if not isinstance(index, RaggedBatch):
        unsupported(f"{what} of a batch into a plain tensor by a plain index")
    given = _beside(input.clone() if what.endswith("_") else input, index, what)
    if given.shape.batch_axis() is None and given.geometry.count > 1:
        refuse(f"{what} into one plain tensor, by an index without a batch axis", contents(index))
    packed = _scattered(getattr(Tensor, what.rstrip("_")), given, dim, index, args, kwargs)
    for axis in range(input.dim()):
        if packed.shape.is_ragged(axis):
            packed = as_constant(packed, axis, input.shape[axis])
    result = to_plain(packed)[0]
    return input.copy_(result) if what.endswith("_") else result


def _scattered(
    func: Function, given: Packed, dim: int, index: Any, args: Any, kwargs: dict[str, Any]
) -> Packed:
    """The result, or for a function that works in place, what it has written to."""
    what = name_of(func)
    axis, source = given.shape.axis(dim), kwargs.get("src", args[0] if args else None)
    if not isinstance(index, Tensor):
        raise TypeError(f"scatter: the index must be a tensor, not a {type(index).__name__}")
    has_source = isinstance(source, Tensor)
    packed, chosen, *rest = _indexed_lines(
        given, [index, source] if has_source else [index], axis, what
    )
    if packed.shape.is_ragged(axis):
        lines, target = lines_along(packed, axis, what), lines_along(chosen, axis, what)
        rest = [lines_along(joinable([chosen, p], None, what)[1], axis, what).packed for p in rest]
        for operand in rest:
            target.packed.geometry.assume_same(operand.geometry)
        packed, place, where = lines.packed, 0, _rows_for(lines, target)
    else:
        place, where = packed.shape.packed_axis(axis), chosen.values
    if has_source:
        args, kwargs = (rest[0].values, *args[1:]), {k: v for k, v in kwargs.items() if k != "src"}
    result = func(packed.values, place, where, *args, **kwargs)
    return packed if what.endswith("_") else packed.like(result)
