"""Has `FlopCounterMode` count our ops as it counts torch's on each image alone.

It counts none of the dense operations that our other ops stand for. Importing it takes longer than
importing this package, so the formulas are registered when the user's program imports it.
"""

import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torchragged._imports import when_imported
from torchragged._ops import attention  # noqa: F401  (its ops must exist before their formulas)
from torchragged._ops.products import multiplications

_COUNTER = "torch.utils.flop_counter"

Shape = Sequence[int]


def _forward(input: Shape, weight: Shape, *rest: Any, out_shape: Shape) -> int:
    _bias, _residual, _sizes, _out_sizes, out_pixels, *_ = rest
    return 2 * out_pixels * math.prod(weight)


def _input_grad(output_grad: Shape, weight: Shape, *rest: Any, out_shape: Shape) -> int:
    return 2 * output_grad[0] * math.prod(weight)


def _weight_grad(input: Shape, output_grad: Shape, *rest: Any, out_shape: Shape) -> int:
    """By torch's own formula, on images of one row, as its count ignores groups."""
    dense = sys.modules[_COUNTER].flop_registry[torch.ops.aten.convolution_backward]
    flat = (1,) * (len(out_shape) - 3)
    images = [(1, channels, *flat, pixels) for pixels, channels in (output_grad, input)]
    _sizes, _out_sizes, _window, groups, *_ = rest
    unread, transposed, wanted = None, False, (False, True, False)
    settings = unread, unread, unread, unread, transposed, unread, groups, wanted
    return dense(*images, out_shape, *settings, out_val=(None, out_shape, None))


def _products(*args: Any, out_val: Any) -> int:
    a, b, a_sizes, b_sizes, _sizes, left, right, *_ = args
    # The compiler asks too, for its estimates, with fake tensors that hold no sizes.
    return (
        2 * multiplications(a, b, a_sizes, b_sizes, left, right) if type(a_sizes) is Tensor else 0
    )


def _attention_pairs(query: Tensor, lengths: Tensor) -> int:
    known = type(lengths) is Tensor  # As above.
    return query.shape[1] * int(lengths.numpy()[:, :2].prod(1).sum()) if known else 0


def _attention(*args: Any, out_val: Any) -> int:
    _training, query, _key, value, _mask, lengths, *_ = args
    return 2 * _attention_pairs(query, lengths) * (query.shape[2] + value.shape[2])


def _attention_grad(*args: Any, out_val: Any) -> int:
    """The scores once more, and two products for each of those of the forward pass."""
    query, _key, value, _mask, lengths, *_ = args[7:]
    return 2 * _attention_pairs(query, lengths) * (3 * query.shape[2] + 2 * value.shape[2])


def _recurrence(
    inputs: Shape, weight: Shape, _bias: Any, projection: Any, *_: Any, **__: Any
) -> int:
    return 2 * inputs[0] * sum(math.prod(shape) for shape in (weight, projection) if shape)


def _recurrence_grad(grad: Shape, *rest: Any, **_: Any) -> int:
    return _recurrence(grad, rest[4], None, rest[5])


def _register(counter: ModuleType) -> None:
    ops = torch.ops.torchragged
    forward = [ops.conv2d, ops.conv2d_avg_pool, ops.conv3d, ops.conv3d_avg_pool]
    counter.register_flop_formula(forward)(_forward)
    counter.register_flop_formula([ops.conv2d_input_grad, ops.conv3d_input_grad])(_input_grad)
    counter.register_flop_formula([ops.conv2d_weight_grad, ops.conv3d_weight_grad])(_weight_grad)
    counter.register_flop_formula(ops.item_products, get_raw=True)(_products)
    counter.register_flop_formula(ops.attention, get_raw=True)(_attention)
    counter.register_flop_formula(ops.attention_grad, get_raw=True)(_attention_grad)
    counter.register_flop_formula(ops.recur)(_recurrence)
    counter.register_flop_formula(ops.recur_grad)(_recurrence_grad)


def register_formulas() -> None:
    when_imported(_COUNTER, _register)
