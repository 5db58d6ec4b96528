"""Reductions from [P, C] to [N, C] over each image's pixels, and the broadcasts that undo them.

"Wide" is the type in which sums accumulate: float32, or float64 for float64 values.

But for `masked_sum`, these ops take empty images, none at all, no channels, and sides as long as a
batch. So any lines that are to be reduced can stand for the images. The sum of an empty one is 0,
and its mean and variance are NaN.
"""

from typing import Any

import torch
from torch import Tensor

from torchragged._ops.linear import by_parts
from torchragged._ops.registration import Gradients, Saved, register


def wide_type(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_complex:
        return torch.complex128 if dtype == torch.complex128 else torch.complex64
    return torch.float64 if dtype == torch.float64 else torch.float32


def _per_image(x: Tensor, sizes: Tensor, dtype: torch.dtype) -> Tensor:
    return x.new_empty(sizes.shape[0], x.shape[1], dtype=dtype)


def _fake_sum(x: Tensor, factor: Tensor | None, sizes: Tensor, average: bool) -> Tensor:
    return _per_image(x, sizes, x.dtype if average else wide_type(x.dtype))


def _save_sum(ctx: Any, inputs: Saved, output: Tensor) -> None:
    x, factor, sizes, ctx.average = inputs
    ctx.pixels, ctx.dtype = x.shape[0], x.dtype
    ctx.save_for_backward(None if factor is None else x, factor, sizes)


def _sum_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    x, factor, sizes = saved
    if ctx.average:
        grad = _divide_by_pixels(grad, sizes, ctx.pixels)
    if factor is None:
        return (image_expand(grad.to(ctx.dtype), sizes, ctx.pixels),)
    grad = grad.to(wide_type(x.dtype))
    return tuple(
        image_affine(other, grad, None, sizes) if needed else None
        for other, needed in zip((factor, x), ctx.needs_input_grad)
    )


def _fake_masked(x: Tensor, mask: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    return _per_image(x, sizes, wide_type(x.dtype)), _per_image(x, sizes, wide_type(x.dtype))


def _save_masked(ctx: Any, inputs: Saved, output: Saved) -> None:
    x, mask, sizes = inputs
    ctx.dtype = x.dtype
    ctx.save_for_backward(x if mask.requires_grad else None, mask, sizes)


def _masked_backward(ctx: Any, saved: Saved, sum_grad: Tensor, weight_grad: Tensor) -> Gradients:
    x, mask, sizes = saved
    x_grad = mask_grad = None
    if ctx.needs_input_grad[0]:
        x_grad = (image_expand(sum_grad, sizes, mask.shape[0]) * mask).to(ctx.dtype)
    if ctx.needs_input_grad[1]:
        # A finite pixel of weight 0 does have a say in the gradient of its weight.
        skipped = (mask == 0) & ~x.isfinite()
        finite = x.masked_fill(skipped, 0).to(mask.dtype)
        mask_grad = image_affine(finite, sum_grad, weight_grad, sizes).masked_fill(skipped, 0)
        mask_grad = mask_grad.sum(1, keepdim=True) if mask.shape[1] == 1 else mask_grad
    return x_grad, mask_grad


def _fake_moments(x: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    return _per_image(x, sizes, torch.float64), _per_image(x, sizes, torch.float64)


def _save_moments(ctx: Any, inputs: Saved, output: Saved) -> None:
    ctx.save_for_backward(*inputs, output[0].detach().clone())


def _moments_backward(ctx: Any, saved: Saved, mean_grad: Tensor, var_grad: Tensor) -> Gradients:
    x, sizes, mean = saved
    if torch.is_grad_enabled():
        mean = image_moments(x, sizes)[0]
    scale, shift = (_divide_by_pixels(g, sizes, x.shape[0]) for g in (2 * var_grad, mean_grad))
    return (centered_affine(x, mean, scale, shift, sizes).to(x.dtype),)


def centered_affine(x: Tensor, mean: Tensor, scale: Tensor, shift: Tensor, sizes: Tensor) -> Tensor:
    """The wide (x - mean) * scale + shift for float64 [N, C] operands, however large the mean."""
    wide = wide_type(x.dtype)
    center = mean.detach().to(wide)
    centered = image_affine(x.to(wide), None, -center, sizes)
    return image_affine(centered, scale.to(wide), (shift - (mean - center) * scale).to(wide), sizes)


def _fake_max(x: Tensor, sizes: Tensor, *flags: bool) -> tuple[Tensor, Tensor]:
    return _per_image(x, sizes, x.dtype), _per_image(x, sizes, torch.int64)


def _save_max(ctx: Any, inputs: Saved, output: Saved) -> None:
    x, sizes, *_ = inputs
    ctx.pixels = x.shape[0]
    ctx.save_for_backward(sizes, output[1])


def _max_backward(ctx: Any, saved: Saved, grad: Tensor, _: Tensor) -> Gradients:
    sizes, indices = saved
    return (_pick(grad, indices, sizes, ctx.pixels, True),)


def _fake_pick(x: Tensor, indices: Tensor, sizes: Tensor, pixels: int, transposed: bool) -> Tensor:
    return x.new_empty(pixels if transposed else sizes.shape[0], x.shape[1])


def _save_pick(ctx: Any, inputs: Saved, output: Tensor) -> None:
    _, indices, sizes, ctx.pixels, ctx.transposed = inputs
    ctx.save_for_backward(indices, sizes)


def _pick_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    return (_pick(grad, *saved, ctx.pixels, not ctx.transposed),)


def _fake_expand(values: Tensor, sizes: Tensor, pixels: int) -> Tensor:
    return values.new_empty(pixels, values.shape[1])


def _save_sizes(ctx: Any, inputs: Saved, output: Tensor) -> None:
    _, sizes, ctx.pixels = inputs
    ctx.save_for_backward(sizes)


def _expand_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    return (by_parts(lambda part: image_sum(part, None, *saved), grad).to(grad.dtype),)


def _divide_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    return (_divide_by_pixels(grad, *saved, ctx.pixels),)


def _fake_same_shape(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save_affine(ctx: Any, inputs: Saved, output: Tensor) -> None:
    x, scale, _, sizes = inputs
    ctx.save_for_backward(x if scale is not None and scale.requires_grad else None, scale, sizes)


def _affine_backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
    x, scale, sizes = saved
    needs = ctx.needs_input_grad
    return (
        image_affine(grad, scale, None, sizes) if needs[0] and scale is not None else grad,
        image_sum(grad, x, sizes) if needs[1] else None,
        image_sum(grad, None, sizes) if needs[2] else None,
    )


_sum = register("image_sum", _fake_sum, _save_sum, _sum_backward)
_masked_sum = register("masked_sum", _fake_masked, _save_masked, _masked_backward)
_divide_by_pixels = register("divide_by_pixels", _fake_same_shape, _save_sizes, _divide_backward)
_pick = register("image_pick", _fake_pick, _save_pick, _pick_backward)
# (x, sizes) -> float64 mean and biased variance.
image_moments = register("image_moments", _fake_moments, _save_moments, _moments_backward)
# (x, sizes, last_nan=False, allow_empty=False) -> the first or last NaN or else the first maximum,
# and its int64 row within the image. An empty image is refused, or if allowed gives -inf.
image_max = register("image_max", _fake_max, _save_max, _max_backward)
# (values, sizes, pixels) -> each image's row of values at every one of its pixels; any dtype.
image_expand = register("image_expand", _fake_expand, _save_sizes, _expand_backward)
# (x, scale, shift, sizes) -> x * scale[image] + shift[image]; each operand is wide or None.
image_affine = register("image_affine", _fake_same_shape, _save_affine, _affine_backward)


def image_sum(x: Tensor, factor: Tensor | None, sizes: Tensor) -> Tensor:
    """The wide sum of x, or of x * factor."""
    return _sum(x, factor, sizes, False)


def global_avg_pool(x: Tensor, mask: Tensor | None, sizes: Tensor) -> Tensor:
    """The mean in x's dtype, weighted by a wide [P, 1] or [P, C] mask; 0 where that sums to 0."""
    if mask is None:
        return _sum(x, None, sizes, True)
    total, weight = _masked_sum(x, mask, sizes)
    empty = weight == 0
    return (total / weight.masked_fill(empty, 1)).masked_fill(empty, 0).to(x.dtype)
