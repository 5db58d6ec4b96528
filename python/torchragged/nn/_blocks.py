"""Runs neighbouring layers of a fused model as one kernel, for inference on the CPU in float32.

Each function computes what its layers do in turn, and calls them so wherever its kernel does not
apply: with hooks, gradients, plain tensors, other dtypes or devices.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchragged import _C, _compat
from torchragged._batch import RaggedBatch, contents, unwrap, wrap
from torchragged._ops.activation import ACTIVATIONS, activation_code
from torchragged._overrides import wide_linear
from torchragged._overrides.along_channels import wrap_results
from torchragged._overrides.conv import convolved_geometry
from torchragged._shape.geometry import Geometry
from torchragged._shape.shape import IMAGES
from torchragged.nn._rewrite import fold
from torchragged.nn.layers import Conv2d

# A fused layer, and the tensors that it is passed if it holds none.
Step = tuple[Any, Any]

_POINTWISE = 1, 1, 1, 0, 0, 1, 1, 1, 0, 0
_ORDINARY = Tensor, nn.Parameter
_block = torch.ops.torchragged.conv2d_block.default
_gated = torch.ops.torchragged.conv2d_gated.default


class _Layer(NamedTuple):
    weight: Any = None
    bias: Any = None
    activation: int = 0
    groups: int = 1
    window: tuple[int, ...] = _POINTWISE
    target: Any = None


def _call(step: Step | None, x: Tensor, *residual: Tensor) -> Tensor:
    if step is None:
        return x
    layer, tensors = step
    return layer(x, *residual) if tensors is None else layer(x, *residual, tensors=tensors)


def _is_plain(tensor: Any, kinds: Any = _ORDINARY) -> bool:
    if tensor is None:
        return True
    if type(tensor) not in kinds or tensor.dtype != torch.float32 or not tensor.is_cpu:
        return False
    return not (tensor.requires_grad and torch.is_grad_enabled())


def _holds_images(batch: Any) -> bool:
    if type(batch) is not RaggedBatch or batch._shape[:2] != IMAGES[:2]:
        return False
    return _is_plain(batch, (RaggedBatch,))


def _is_unobserved(module: nn.Module) -> bool:
    return not _compat.has_hooks(module) and "forward" not in vars(module)


def may_run() -> bool:
    """Whether nothing in the process asks for the layers one by one."""
    if torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu"):
        return False
    if _compat.has_global_hooks() or _compat.has_dispatch_mode() or _compat.in_forward_ad():
        return False
    return not (_C.get_option("exact") or _C.get_option("emulated"))


def is_fused_convolution(module: Any) -> bool:
    return (
        isinstance(module, Conv2d)
        and type(module)._convolve is Conv2d._convolve
        and (type(module).__module__.startswith("torchragged."))
    )


def _opened(step: Step | None, source: Geometry) -> _Layer | None:
    if step is None:
        return _Layer(target=source)
    module, tensors = step
    if not (is_fused_convolution(module) and _is_unobserved(module)):
        return None
    weight, bias = (module.weight, module.bias) if tensors is None else fold(tensors, module.eps)
    if module.padding_mode != "zeros" or not (_is_plain(weight) and _is_plain(bias)):
        return None
    window, target = convolved_geometry(
        source, weight, module.stride, module.padding, module.dilation
    )
    return _Layer(weight, bias, activation_code(module.activation), module.groups, window, target)


def _summand(residual: tuple[Any, ...], last: _Layer) -> tuple[bool, Tensor | None]:
    """Whether the epilogue can add it, and its values."""
    if not residual:
        return True, None
    (batch,) = residual
    fits = _holds_images(batch) and batch.shape[1] == last.weight.shape[0]
    if not fits or (
        batch._geometry is not last.target and not batch._geometry.sizes.equal(last.target.sizes)
    ):
        return False, None
    return True, unwrap(batch)


def _run_block(
    steps: tuple[Step | None, ...], x: Any, residual: tuple[Any, ...], averaged: bool
) -> tuple[RaggedBatch, Tensor] | None:
    if not _holds_images(x):
        return None
    layers, geometry = [], x._geometry
    for step in steps:
        if (layer := _opened(step, geometry)) is None:
            return None
        layers.append(layer)
        geometry = layer.target
    expand, depthwise, project = layers
    fits, summand = _summand(residual, project)
    is_depthwise = depthwise.weight.shape[:2] == (depthwise.groups, 1)
    if not (
        fits
        and is_depthwise
        and expand.groups == project.groups == 1
        and project.window == _POINTWISE
    ):
        return None
    output, means = _block(
        unwrap(x),
        *expand[:2],
        *depthwise[:2],
        *project[:2],
        summand,
        x._geometry.sizes,
        expand.target.sizes,
        geometry.sizes,
        expand.target.pixels,
        geometry.pixels,
        expand.window,
        depthwise.window,
        [layer.activation for layer in layers],
        averaged,
    )
    return (wrap(output, geometry, IMAGES), means) if len(output) else None


def block(
    expand: Step | None, depthwise: Step, project: Step | None, x: Tensor, *residual: Tensor
) -> Tensor:
    with _compat.as_packed():
        result = _run_block((expand, depthwise, project), x, residual, False)
    return result[0] if result else _call(project, _call(depthwise, _call(expand, x)), *residual)


def squeezed(expand: Step | None, depthwise: Step, x: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and its global average as `[N, C, 1, 1]`."""
    with _compat.as_packed():
        result = _run_block((expand, depthwise, None), x, (), True)
    if result is not None:
        return result[0], result[1].view(*result[1].shape, 1, 1)
    output = _call(depthwise, _call(expand, x))
    return output, output.mean((-2, -1), keepdim=True)


def gated(project: Step, first: Any, second: Any, *residual: Tensor) -> Tensor:
    """A 1x1 layer on `first * second`, of which one may be a gate, `[N, C, 1, 1]`."""
    x, gate = (first, second) if type(first) is RaggedBatch else (second, first)
    with _compat.as_packed():
        fits = _holds_images(x) and gate is not None and _is_plain(gate)
        if fits and gate.shape == (x._geometry.count, x.shape[1], 1, 1):
            layer = _opened(project, x._geometry)
            if layer is not None and layer.window == _POINTWISE and layer.groups == 1:
                fits, summand = _summand(residual, layer)
                if fits:
                    operands = unwrap(x), gate.flatten(1), layer.weight, layer.bias, summand
                    output = _gated(*operands, x._geometry.sizes, layer.activation)
                    return wrap(output, x._geometry, IMAGES)
    return _call(project, first * second, *residual)


def activated_linear(linear: Any, x: Tensor, activation: str) -> Tensor:
    code = activation_code(activation)
    if type(x) is RaggedBatch and type(linear) is nn.Linear and _is_unobserved(linear):
        with _compat.as_packed():
            packed, weight, bias = contents(x), linear.weight, linear.bias
            fits = packed.shape.is_channel(packed.shape.rank - 1) and _is_plain(x, (RaggedBatch,))
            if (
                fits
                and _is_plain(weight)
                and _is_plain(bias)
                and wide_linear.takes(packed.values, weight, bias)
            ):
                output = wide_linear.linear(
                    packed.values, weight, bias, packed.geometry.sizes, code
                )
                return wrap_results(output, packed, (packed.shape.rank - 1,))
    return ACTIVATIONS[code].function(linear(x))
