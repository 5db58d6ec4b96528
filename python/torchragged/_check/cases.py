"""The table of what `check` runs. A new kernel adds a case here, or a family of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchragged import _C
from torchragged._check import sampling
from torchragged._check.oracle import PRECISIONS, Case
from torchragged._ops import norm
from torchragged.nn import Normalize, functional
from torchragged.nn.fusion import fuse

_WITHOUT_TF32 = tuple(name for name in PRECISIONS if name != "tf32")
_CONV_SIZES = (9, 11), (1, 1), (16, 7), (2, 21), (4, 4)
_VOLUMES = (5, 7, 6), (3, 3, 3), (9, 4, 11)
_SHORT = (3, 7), (2, 3), (1, 12)
_MANY_CHUNKS = (150, 141), (2, 3), (31, 17)


@dataclass(frozen=True)
class Family:
    cases: list[Case]
    precisions: tuple[str, ...] = _WITHOUT_TF32
    runs_on: Callable[[torch.device], bool] = lambda device: True
    options: dict[str, int] = field(default_factory=dict)  # For `_backends.options`.

    def precisions_on(self, device: torch.device) -> list[str]:
        return [name for name in self.precisions if name != "tf32" or device.type == "cuda"]


def _is_card(device: torch.device) -> bool:
    return device.type == "cuda"


def _is_cpu(device: torch.device) -> bool:
    return device.type == "cpu"


def _has_wgmma(device: torch.device) -> bool:
    built = _is_card(device) and "sm_90a" in _C.CUDA_BUILD
    return built and torch.cuda.get_device_capability(device) == (9, 0)


def conv(inputs: int, outputs: int, kernel: int, **options: int) -> Case:
    settings = "".join(f", {name} {value}" for name, value in options.items())
    padding = kernel // 2 * options.get("dilation", 1)
    return Case(
        f"{kernel}x{kernel} from {inputs} to {outputs} channels{settings}",
        partial(F.conv2d, padding=padding, **options),
        inputs,
        ((outputs, inputs // options.get("groups", 1), kernel, kernel), (outputs,)),
        _CONV_SIZES,
    )


def _conv3d(inputs: int, outputs: int, **options: int) -> Case:
    settings = "".join(f", {name} {value}" for name, value in options.items())
    return Case(
        f"3x3x3 from {inputs} to {outputs} channels{settings}",
        partial(F.conv3d, padding=1, **options),
        inputs,
        ((outputs, inputs // options.get("groups", 1), 3, 3, 3), (outputs,)),
        _VOLUMES,
    )


def _large(case: Case, pixels: int) -> Case:
    """With so many input pixels that a card chooses the tiles of a real batch."""
    sizes = (7, 9), (5, 4), (12, 8)
    copies = pixels // sum(map(math.prod, sizes))
    return replace(case, name=f"{case.name}, {pixels} pixels", sizes=sizes, copies=copies)


def _wide_and_narrow(name: str, function: Callable[..., Tensor], **fields: Any) -> list[Case]:
    """Kernels move 16 bytes at a time if the channels allow it, and otherwise one element."""
    return [Case(f"{name}, {count} channels", function, count, **fields) for count in (16, 3)]


def _transposed(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv_transpose2d(x, weight, bias, stride=2, padding=1)


def _epilogue(activation: str, backward: bool) -> Case:
    return replace(
        conv(16, 16, 3),
        name=f"residual and {activation}",
        function=lambda x, w, b: functional.conv2d(
            x, w, b, 1, 1, residual=x, activation=activation
        ),
        reference=lambda x, w, b: getattr(F, activation)(F.conv2d(x, w, b, 1, 1) + x),
        backward=backward,
    )


def _layer(weight: Tensor, bias: Tensor, groups: int = 1) -> nn.Module:
    kind, kernel = nn.Conv3d if weight.dim() == 5 else nn.Conv2d, weight.shape[2]
    channels = weight.shape[1] * groups, len(weight)
    layer = kind(*channels, kernel, padding=kernel // 2, groups=groups, device="meta")
    layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
    return layer


class _Gate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * x.mean((2, 3), keepdim=True).sigmoid()


def _mobile_block(gated: bool) -> Case:
    def model(*p: Tensor) -> nn.Module:
        layers = _layer(p[0], p[1]), nn.ReLU6(), _layer(p[2], p[3], 40), nn.SiLU()
        return nn.Sequential(*layers, *[_Gate()] * gated, _layer(p[4], p[5]))

    return replace(
        conv(16, 40, 1),
        name="gated block" if gated else "block",
        function=lambda x, *p: fuse(model(*p))(x),
        reference=lambda x, *p: model(*p)(x),
        parameters=((40, 16, 1, 1), (40,), (40, 1, 3, 3), (40,), (24, 40, 1, 1), (24,)),
        backward=False,
    )


def _fused_average(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    pool = nn.AdaptiveAvgPool3d(1) if weight.dim() == 5 else nn.AdaptiveAvgPool2d(1)
    return fuse(nn.Sequential(_layer(weight, bias), nn.ReLU(), pool))(x)


_FUSED_AVERAGE = replace(
    conv(16, 40, 1),
    name="relu and global average",
    function=_fused_average,
    reference=lambda x, w, b: F.conv2d(x, w, b).relu().mean((2, 3), keepdim=True),
    backward=False,
)


_FUSED_VOLUME_AVERAGE = replace(
    _conv3d(8, 16),
    name="relu and global average of volumes",
    function=_fused_average,
    reference=lambda x, w, b: F.conv3d(x, w, b, padding=1).relu().mean((2, 3, 4), keepdim=True),
    backward=False,
)


def _group_norm(channels: int, groups: int, activation: str) -> Case:
    return Case(
        f"{groups} groups of {channels // groups} channels, and {activation}",
        lambda x, w, b: functional.sample_norm(x, groups, w, b, activation=activation),
        channels,
        ((channels,),) * 2,
        reference=lambda x, w, b: getattr(F, activation)(F.group_norm(x, groups, w, b)),
    )


def _batch_norm(channels: int, **fields: Any) -> Case:
    def function(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, weight, bias, training=True)

    name, parameters = f"batch norm, {channels} channels", ((channels,),) * 2
    return Case(name, function, channels, parameters, spans_batch=True, **fields)


def _running_statistics(x: Tensor) -> Tensor:
    mean, variance = (torch.ones(x.shape[1], dtype=x.dtype, device=x.device) for _ in range(2))
    F.batch_norm(x, mean, variance, training=True, momentum=0.75)
    return torch.cat([mean, variance])[None]


def _running_statistics_apart(x: Tensor) -> Tensor:
    """By the two ops that compiled code calls."""
    values = x.values()
    running = values.new_ones(2, values.shape[1])
    _, mean, variance = norm.normalize(values, None, None, None, values.shape[1], 1e-5, 0)
    norm.update_running_stats(running[0], running[1], mean, variance, len(values), 0.75)
    return running.view(1, -1)


def _masked_mean(x: Tensor) -> Tensor:
    return functional.global_avg_pool2d(x, x[:, :1].detach().abs())


def _weighted_mean(x: Tensor) -> Tensor:
    weights = x[:, :1].detach().abs()
    return (x * weights).sum((2, 3)) / weights.sum((2, 3))


def _as_bytes(x: Tensor) -> Tensor:
    return (x.abs() * 32).to(torch.uint8)


def _normalize(x: Tensor, dtype: torch.dtype) -> Tensor:
    return Normalize(0.25, 0.5, dtype=dtype)(x)


def _resize(mode: str, scale: float, antialias: bool = False) -> list[Case]:
    resize = partial(F.interpolate, scale_factor=scale, mode=mode, antialias=antialias)
    return _wide_and_narrow(f"antialiased {mode}" if antialias else mode, resize)


def _on_volumes(name: str, function: Callable[..., Tensor], **options: Any) -> list[Case]:
    return _wide_and_narrow(name, partial(function, **options), sizes=_VOLUMES)


def _unpooled(x: Tensor) -> Tensor:
    return F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), [2] * 3, output_size=x.shape)


def _attention(x: Tensor) -> Tensor:
    heads = x.flatten(2).unflatten(1, (2, -1))
    scores = (heads.mT @ heads / 16).softmax(-1)
    return (heads @ scores.mT).reshape(x.shape)


def _sdpa(name: str, width: int = 32, key_heads: int = 2, keys: int = 0, **options: Any) -> Case:
    """Two heads of queries. With `keys`, so many of the first tokens are no keys."""

    def function(x: Tensor) -> Tensor:
        heads = x.flatten(2).unflatten(1, (-1, width)).mT
        query, key, value = heads[:, :2], heads[:, 2:4, keys:], heads[:, 4:6, keys:]
        mask = options.get("attn_mask", lambda _: None)(heads[:, 6:, keys:].mT[:, :, :1])
        settings: Any = options | {"attn_mask": mask, "enable_gqa": key_heads == 1}
        return F.scaled_dot_product_attention(
            query, key[:, :key_heads], value[:, :key_heads], **settings
        )

    return Case(name, function, 7 * width)


def _dropout_is_repeated(x: Tensor) -> Tensor:
    """1 if both passes drop the same weights, since the output is linear in the values."""
    query, key, value = x.detach().flatten(2).unflatten(1, (3, 2, -1)).mT.unbind(1)
    with torch.enable_grad():
        value = value.clone().requires_grad_()
        output = F.scaled_dot_product_attention(query, key, value, dropout_p=0.5)
        (grad,) = torch.autograd.grad(output, value, output.detach())
    products = (grad.double() * value).sum((1, 2, 3)), output.double().square().sum((1, 2, 3))
    return products[0] / products[1]


def _ctc(x: Tensor) -> Tensor:
    """In float32 at least, which is all that torch has."""
    wide = torch.promote_types(x.dtype, torch.float32)
    scores, count = x.flatten(2).permute(2, 0, 1).to(wide).log_softmax(2), len(x)
    targets = torch.tensor([[1, 3, 3, 2]] * count, device=x.device)
    lengths: list[Any] = [[scores.size(0)] * count, [4] * count]
    return F.ctc_loss(scores, targets, lengths[0], lengths[1], reduction="none")


def _recurrent(name: str, gates: int, hidden: int = 20) -> Case:
    def function(x: Tensor, *weights: Tensor) -> Tensor:
        h = x.new_zeros(2, len(x), hidden)
        settings = True, 1, 0.0, True, True, True  # One layer, with biases, in both directions.
        layer = getattr(torch, name)
        return layer(x.flatten(2).mT, (h, h) if name == "lstm" else h, weights, *settings)[0]

    rows = gates * hidden
    return Case(name, function, 16, ((rows, 16), (rows, hidden), (rows,), (rows,)) * 2, _SHORT)


# Between them, these launch every tile that a ResNet-50 step does on 132 multiprocessors.
_RESNET_LAYERS = [
    _large(conv(3, 64, 7, stride=2), 200_000),
    _large(conv(64, 64, 1), 8_400),
    _large(conv(64, 64, 1), 16_800),
    _large(conv(64, 64, 3), 67_500),
    _large(conv(64, 256, 1), 33_700),
    _large(conv(256, 64, 1), 33_700),
    _large(conv(128, 128, 3, stride=2), 50_000),
    _large(conv(256, 256, 3), 16_800),
    _large(conv(256, 1024, 1), 12_500),
    _large(conv(1024, 256, 1), 8_400),
    _large(conv(512, 512, 3), 3_100),
    _large(conv(512, 2048, 1), 800),
]

# fmt: off
FAMILIES = {
    "convolution": Family([
        conv(32, 32, 3),
        conv(24, 72, 1),
        conv(16, 24, 3, stride=2),
        conv(16, 32, 3, groups=2, dilation=2),
        conv(11, 13, 3),
        replace(conv(10, 16, 5), channels_last=False),
        Case("transposed", _transposed, 16, ((16, 12, 4, 4), (12,)), _CONV_SIZES),
    ], tuple(PRECISIONS)),
    "volume convolution": Family([
        _conv3d(16, 40),
        _conv3d(1, 8, stride=2),
        _conv3d(8, 8, groups=8),
        Case("transposed", partial(F.conv_transpose3d, stride=2), 8, ((8, 8, 2, 2, 2),), _VOLUMES),
    ], tuple(PRECISIONS)),
    "few channels": Family([
        conv(3, 64, 7, stride=2),
        replace(conv(3, 16, 3), channels_last=False),
        conv(32, 2, 3),
    ], tuple(PRECISIONS)),
    "depthwise": Family([
        conv(16, 16, 3, groups=16),
        conv(24, 24, 5, groups=24, stride=2),
        conv(8, 8, 7, groups=8),
        conv(3, 6, 3, groups=3),
    ]),
    "fused convolution": Family([
        _epilogue("sigmoid", backward=True),
        *(_epilogue(name, backward=False) for name in "relu relu6 silu gelu hardswish".split()),
        _FUSED_AVERAGE,
        _FUSED_VOLUME_AVERAGE,
    ], tuple(PRECISIONS)),
    "mobile blocks": Family([_mobile_block(False), _mobile_block(True)], ("float32",), _is_cpu),
    "planes": Family([
        conv(3, 3, 11, groups=3), conv(5, 2, 3, stride=2),
    ], ("float32",), _is_cpu, {"conv_planes": 1}),
    "large tiles": Family(_RESNET_LAYERS, tuple(PRECISIONS), _is_card, {"wgmma": 0}),
    "wgmma": Family(_RESNET_LAYERS[1:], ("float16", "bfloat16"), _has_wgmma, {"wgmma": 1}),
    "pooling": Family([
        *_wide_and_narrow("maximum", lambda x: F.max_pool2d(x, 3, 2, 1)),
        *_wide_and_narrow("average", lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)),
        *_wide_and_narrow("adaptive maximum", lambda x: F.adaptive_max_pool2d(x, (2, 3))),
        Case("large windows", lambda x: F.adaptive_avg_pool2d(x, (1, 2)), 8, sizes=_MANY_CHUNKS),
    ]),
    "norms": Family([
        _group_norm(16, 4, "silu"),
        _group_norm(3, 3, "gelu"),
        _batch_norm(64),
        _batch_norm(3, sizes=_MANY_CHUNKS),
        Case("running statistics", _running_statistics, backward=False, spans_batch=True),
        Case("running statistics, as compiled", _running_statistics_apart, backward=False,
             spans_batch=True, reference=_running_statistics),
    ]),
    "reductions": Family([
        *_wide_and_narrow("mean", lambda x: x.mean((2, 3))),
        *_wide_and_narrow("variance", lambda x: x.var((2, 3))),
        *_wide_and_narrow("maximum", lambda x: F.adaptive_max_pool2d(x, 1)),
        *_wide_and_narrow("masked mean", _masked_mean, reference=_weighted_mean),
        *_wide_and_narrow("scale by image", lambda x: x * x.mean((2, 3), keepdim=True)),
        Case("sum of a large image", lambda x: x.sum((2, 3)), 8, sizes=_MANY_CHUNKS),
    ]),
    "resizing": Family([
        *_resize("nearest", 2),
        *_resize("bilinear", 1.5),
        *_resize("bicubic", 0.75),
        *_resize("bilinear", 0.7, antialias=True),
        *_resize("bicubic", 1.6, antialias=True),
        *sampling.RESIZING,
    ]),
    "volume layers": Family([
        *_on_volumes("maximum", F.max_pool3d, kernel_size=3, stride=2, padding=1),
        *_on_volumes("average", F.avg_pool3d, kernel_size=2, ceil_mode=True),
        *_on_volumes("unpooling", _unpooled),
        Case("large windows", lambda x: F.adaptive_avg_pool3d(x, (1, 2, 1)), 8,
             sizes=((40, 6, 30), (2, 2, 3))),
        *_on_volumes("nearest", F.interpolate, scale_factor=2),
        *_on_volumes("trilinear", F.interpolate, scale_factor=1.5, mode="trilinear"),
        *_on_volumes("reflect", F.pad, pad=(2, 1, 1, 0, 1, 2), mode="reflect"),
    ]),
    "sampling": Family(sampling.CASES),
    "products": Family([
        Case("attention's scores", _attention),
        Case("Gram matrix", lambda x: x.flatten(2) @ x.flatten(2).mT),
        Case("shared matrices", lambda x, w: torch.einsum("nchw,dc->ndhw", x, w), 16, ((8, 16),)),
    ]),
    "attention": Family([
        _sdpa("heads of 32"),
        _sdpa("heads of 12, causal", 12, is_causal=True),
        _sdpa("heads of 200", 200),
        _sdpa("grouped heads", key_heads=1),
        _sdpa("fewer keys, causal", keys=2, is_causal=True),
        _sdpa("an image without keys", keys=6),
        _sdpa("boolean mask", attn_mask=lambda row: row > 0),
        _sdpa("trained bias", attn_mask=lambda row: row),
        Case("dropout", _dropout_is_repeated, 96, backward=False),
    ]),
    "moving pixels": Family([
        *_wide_and_narrow("pad", lambda x: F.pad(x, (1, 2, 0, 3), value=0.5)),
        *_wide_and_narrow("reflect", lambda x: F.pad(x, (2, 1, 1, 0), "reflect")),
        *_wide_and_narrow("slice and flip", lambda x: x[..., 1:, ::2].flip(3)),
        Case("flip bytes", lambda x: _as_bytes(x).flip(2).to(x.dtype), 3, backward=False),
        Case("pixel shuffle, 32 channels", lambda x: F.pixel_shuffle(x, 2), 32),
        Case("pixel shuffle, 27 channels", lambda x: F.pixel_shuffle(x, 3), 27),
    ]),
    "copies": Family([
        *_wide_and_narrow("swap the sides", lambda x: x.mT.flatten(2).unflatten(2, x.shape[2:])),
        *_wide_and_narrow("join", lambda x: torch.cat([x, x[:, :, :1]], 2)),
        Case("channels into rows", lambda x: x.reshape(len(x), 1, -1, x.shape[3]), 8),
    ]),
    "scans": Family([
        *_wide_and_narrow("sum", lambda x: x.cumsum(2)),
        Case("sum of a long line", lambda x: x.flatten(2).cumsum(2), 4, sizes=_MANY_CHUNKS),
        Case("product", lambda x: x.cumprod(3), 4),
        Case("logcumsumexp", lambda x: x.logcumsumexp(3), 4),
        Case("maximum", lambda x: x.cummax(3).values, 4),
    ]),
    "CTC": Family([Case(f"{count} classes", _ctc, count, sizes=_SHORT) for count in (5, 70)]),
    # A card runs torch's own.
    "recurrent layers": Family([
        _recurrent("lstm", 4), _recurrent("gru", 3), _recurrent("rnn_tanh", 1),
    ], ("float64", "float32"), _is_cpu),
    "Normalize": Family([
        Case("floats", lambda x: _normalize(x, x.dtype), 3, reference=lambda x: 2 * x - 0.5),
        Case("bytes", lambda x: _normalize(_as_bytes(x), x.dtype), 3, backward=False,
             reference=lambda x: _as_bytes(x).double() / 127.5 - 0.5),
    ]),
}
# fmt: on

# What is timed, and the side of a square image that reaches such a layer in a ResNet-50.
TIMED = [
    (conv(3, 64, 7, stride=2), 224),
    (conv(64, 64, 3), 56),
    (conv(256, 1024, 1), 14),
    (conv(128, 128, 3, groups=128), 28),
    (_batch_norm(256), 56),
    (Case("max pooling, 64 channels", lambda x: F.max_pool2d(x, 3, 2, 1), 64), 112),
]
