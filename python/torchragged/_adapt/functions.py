"""Meetings at functions, for code that uses weights or batch norm without calling a module."""

from typing import Any

import greenlet
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode

from torchragged import _dynamo
from torchragged._adapt import batch_norm
from torchragged._adapt.lockstep import ALONE, Image
from torchragged._adapt.rehearsal import batch_norm_arguments

_NORMS = {F.batch_norm, torch.batch_norm}
_HEAVY = {F.linear, F.conv1d, F.conv2d, F.conv3d}
_HEAVY |= {F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d}
_HEAVY_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED_LAYERS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class FunctionMeetings(TorchFunctionMode):
    """torch takes a mode off while it runs, so it puts itself back for the other images."""

    @_dynamo.never_a_frame
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, result = kwargs or {}, ALONE
        if func in _NORMS or (func in _HEAVY and not torch.compiler.is_dynamo_compiling()):
            image = greenlet.getcurrent()
            if isinstance(image, Image):
                with self:
                    result = (_at_norm if func in _NORMS else _at_weight)(image, func, args, kwargs)
        return func(*args, **kwargs) if result is ALONE else result


def _at_weight(image: Image, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    weight = args[1] if len(args) > 1 else kwargs.get("weight")
    module = image.innermost()
    has_met = isinstance(module, _HEAVY_LAYERS + _TRANSPOSED_LAYERS)
    if has_met or not isinstance(weight, Parameter) or image.obstacle():
        return ALONE
    return image.meet((func, id(weight)), module, func, (args, kwargs))


def _at_norm(image: Image, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = batch_norm_arguments(func, args, kwargs)
    if not given["training"]:
        return ALONE
    if image.obstacle():
        raise batch_norm.cannot_span(image.obstacle())
    input, weight, bias = given["input"], given.pop("weight"), given.pop("bias")
    result = image.meet((id(given["running_mean"]), input.shape[1]), image.innermost(), None, given)
    if result is ALONE:
        return ALONE
    channels = (-1, *[1] * (input.dim() - 2))  # Each image may have a weight of its own.
    result = result if weight is None else result * weight.view(channels)
    return (result if bias is None else result + bias.view(channels)).to(input.dtype)
