"""`F.unfold` and `F.fold`: sliding patches as columns, and columns summed into images."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import contents, result_of, wrap
from torchragged._ops import pages
from torchragged._ops.copy import strided_copy
from torchragged._overrides.arguments import along_channel, batch_of, pair, refuse, stacks
from torchragged._overrides.composing import call
from torchragged._overrides.registry import Function, override
from torchragged._overrides.windows import dense_on_windows
from torchragged._packed import Packed, as_matrix, as_sides, from_uniform, merged
from torchragged._shape import shape as shapes
from torchragged._shape.dim import geometry_from, has_dim, refuse_one_number
from torchragged._shape.geometry import Geometry, window_rule
from torchragged._shape.patches import Taps, patch_plan
from torchragged._shape.plans import reversed_plan
from torchragged._shape.tables import require


def _window(what: str, *settings: Any) -> tuple[Taps, Taps, int, int]:
    """From the kernel, stride, dilation and padding: the taps and padding of each side."""
    y, x = zip(*[pair(setting) for setting in settings])
    if has_dim([*y, *x]):
        refuse_one_number(f"{what}'s kernel, stride, dilation or padding")
    if min([*y[:3], *x[:3]]) < 1 or min(y[3], x[3]) < 0:
        raise RuntimeError(
            f"{what}: the kernel, stride and dilation must be positive, and the padding at least 0"
        )
    return Taps(*y[:3]), Taps(*x[:3]), y[3], x[3]


def _counts(what: str, padded: Geometry, y: Taps, x: Taps) -> Geometry:
    return padded.affine(f"{what} with this kernel", window_rule(*y, 0), window_rule(*x, 0))


def _padded(images: Packed, top: int, left: int) -> Packed:
    if top == 0 and left == 0:
        return images
    return contents(call(F.pad, wrap(*images), (left, left, top, top)))


@override(F.unfold)
@dense_on_windows
def unfold(
    func: Function,
    input: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    y, x, top, left = _window("unfold", kernel_size, stride, dilation, padding)
    images = _padded(stacks(input, "unfold"), top, left)
    values, counts = as_matrix(images.values), _counts("unfold", images.geometry, y, x)
    plan = patch_plan(images.geometry.sizes, counts.sizes, values.shape[1], list(y), list(x))
    layers = pages.stacked(values, y.layers() * x.layers())
    channels = *images.values.shape[1:-1], images.values.shape[-1] * y.kernel * x.kernel
    columns = strided_copy([layers], [plan], counts.pixels * values.shape[1] * y.kernel * x.kernel)
    shape = shapes.spelled([shapes.unnamed(images.shape.axes[0]), ".", "##"], (0, 0))
    return wrap(columns.view(counts.pixels, *channels), counts, shape)


def _columns(input: Any) -> Packed:
    """[N, C * taps, L], with L as its only side."""
    packed = contents(batch_of(input, "fold"))
    if packed.shape.rank != 3 or packed.shape.is_ragged(0):
        refuse("fold of anything but [N, C * kh * kw, L]", packed)
    packed = merged(as_sides(along_channel(packed, 1, "fold")[0], 2))
    if shapes.BATCH in packed.shape.axes[2]:
        refuse("fold of columns from several images", packed)
    return packed


@override(F.fold)
@dense_on_windows
def fold(
    func: Function,
    input: Any,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Tensor:
    y, x, top, left = _window("fold", kernel_size, stride, dilation, padding)
    columns, sides, taps = _columns(input), pair(output_size), y.kernel * x.kernel
    values, given = columns.values, columns.geometry
    if values.shape[-1] % taps != 0:
        raise RuntimeError(
            f"fold: dimension 1 of {columns.describe()} is no multiple of the kernel's {taps} taps"
        )
    target = geometry_from(sides, given.count, "fold", images=True)
    padded = target.affine("fold", (1, 2 * top, 1), (1, 2 * left, 1))
    counts = _counts("fold", padded, y, x)
    message = "fold: the output size of {image} has room for {} patches, but it has {}"
    require(counts.areas() == given.areas(), message, counts.areas(), given.areas())
    channels = *values.shape[1:-1], values.shape[-1] // taps
    width, layers = as_matrix(values).shape[1] // taps, y.layers() * x.layers()
    plan = reversed_plan(patch_plan(padded.sizes, counts.sizes, width, list(y), list(x)))
    sums = strided_copy([values], [plan], layers * padded.pixels * width)
    sums = sums.view(layers, padded.pixels, *channels)
    sums = pages.added_up(sums) if layers > 1 else sums.squeeze(0)
    shape = shapes.spelled([shapes.unnamed(columns.shape.axes[0]), ".", "#", "#"], (0, 0))
    images = _padded(Packed(sums, padded, shape), -top, -left)
    target.assume_same(images.geometry)
    images = Packed(images.values, target, shape)
    return (
        wrap(*images) if has_dim(sides) else result_of(from_uniform(images.values, images, sides))
    )
