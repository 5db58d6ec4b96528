"""Convolution and pooling along the tokens of [N, C, L], which are an image of one row."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged._batch import RaggedBatch, contents, result_of, wrap
from torchragged._overrides import pool
from torchragged._overrides.arguments import along_channel, batch_of, refuse
from torchragged._overrides.registry import Function, override
from torchragged._overrides.views import dropping
from torchragged._packed import unsqueeze
from torchragged._subclass import Handler, name_of, unsupported


def _as_row(input: Any, what: str) -> RaggedBatch:
    packed = contents(batch_of(input, what))
    if packed.shape.rank != 3:
        refuse(f"{what} of anything but [N, C, L]", packed)
    return wrap(*unsqueeze(packed, 2))


def _as_tokens(row: Tensor) -> Tensor:
    if not isinstance(row, RaggedBatch):
        return row.squeeze(2)
    return result_of(dropping(contents(row), (2,)).unlinked())


def _along_row(setting: Any, across: int) -> Any:
    if not isinstance(setting, (tuple, list)):
        return setting if setting is None or isinstance(setting, str) else (across, setting)
    if len(setting) > 1:
        raise RuntimeError(f"expected one value, for L, but got {len(setting)}")
    return (across, setting[0]) if setting else None


def _or_along_channels(handler: Handler) -> Handler:
    """For pooling, which treats all but its last dimension alike. If that is constant, torch's own
    runs on the packed values."""

    @functools.wraps(handler)
    def either(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
        packed, what = contents(batch_of(input, name_of(func))), name_of(func)
        if kwargs.get("return_indices"):
            unsupported(f"{what} with return_indices")
        if packed.shape.rank != 3 or packed.shape.is_ragged(2):
            return handler(func, input, *args, **kwargs)
        packed = along_channel(packed, 2, what)[0]
        values = packed.values
        pooled = func(values.flatten(0, -2).unsqueeze(1), *args, **kwargs)
        return wrap(*packed.like(pooled.view(*values.shape[:-1], pooled.shape[2])))

    return either


@override(F.avg_pool1d)
@_or_along_channels
def avg_pool1d(
    func: Function,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    window = _along_row(kernel_size, 1), _along_row(stride, 1), _along_row(padding, 0)
    row = _as_row(input, "avg_pool1d")
    return _as_tokens(pool.avg_pool2d(F.avg_pool2d, row, *window, ceil_mode, count_include_pad))


@override(F.max_pool1d, torch.max_pool1d)
@_or_along_channels
def max_pool1d(
    func: Function,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    window = _along_row(kernel_size, 1), _along_row(stride, 1), _along_row(padding, 0)
    rest = _along_row(dilation, 1), ceil_mode, return_indices
    return _as_tokens(pool.max_pool2d(F.max_pool2d, _as_row(input, "max_pool1d"), *window, *rest))


@override(F.adaptive_avg_pool1d, F.adaptive_max_pool1d)
@_or_along_channels
def adaptive_pool1d(
    func: Function, input: Any, output_size: Any, return_indices: bool = False
) -> Tensor:
    what = name_of(func)
    row, size = _as_row(input, what), _along_row(output_size, 1)
    if func is F.adaptive_avg_pool1d:
        return _as_tokens(pool.adaptive_avg_pool2d(F.adaptive_avg_pool2d, row, size))
    return _as_tokens(pool.adaptive_max_pool2d(F.adaptive_max_pool2d, row, size, return_indices))
