"""Each line is evaluated on a batch and on each image alone.

x and y are [N, 4, H, W], m is [N, 1, H, W], k is [N, H, W] labels, s is [N, 4, 1, 1] and t is
[N, 1, 1, 1]; c is a [4, 1, 1] that all images share. n, h and w are x's sizes.
"""

import math

import torch
import torch.nn.functional as F
from alone import SIZES, batch, check_alone

from torchragged import RaggedBatch

POINTWISE = """
x + y, x - y, x * y, x / y, x**2, 2**x, -x, abs(x), 1 - x, 1 / x, x % 0.7, (x * 3).detach() // 2
x < y, x >= 0, x == x, x != y, (x > 0) & (y > 0), (x > 0) | (m > 0), ~(x > 0), (x > 0) ^ (s > 0)
x * c, c * x, c - x, x / c[None], x + c.sum(), torch.add(x, c, alpha=2), torch.atan2(c, x)
x * s, s * x, x + s, s + x, x - s, s - x, x / s, s / x, torch.maximum(x, s), torch.min(s, x)
x * t, t + x, x - t, t / x, m * s, s + m, m - s, m * t, m * c
x * m, m - x, torch.where(m > 0, x, y), torch.where(s > 0, x, 0.0), x.where(y > 0, c)
x.clamp(min=s), x.clamp(c, c + 1), x.clamp(max=m), x.masked_fill(m > 0, -1), x.lerp(y, s)
torch.addcmul(c, x, s), torch.addcmul(s, x, y, value=2), x.max(y), torch.mul(input=x, other=s)
x.clone().add_(y), x.clone().mul_(s), x.clone().sub_(c).relu_(), x.clone().copy_(m)
F.relu(x * 1, inplace=True), F.hardswish(x * 1, inplace=True), F.silu(x), F.gelu(x), F.mish(x)
F.leaky_relu(x, 0.2), F.elu(x), F.softplus(x), F.relu6(x), F.hardsigmoid(x).detach() > 0.5, x.erf()
F.prelu(x, c.flatten()), F.prelu(x, c.flatten()[:1]), F.threshold(x, 0.1, 2), F.logsigmoid(x)
x.long(), x.bool(), k.to(x), c.type_as(x) * x, x.contiguous(memory_format=torch.channels_last)
torch.zeros_like(x), torch.full_like(k, 3), x.new_ones(x.shape), x.new_zeros((n, 2, 1, 1))
torch.ones(n, 2, h, w, dtype=torch.long), torch.full((n, h, w), 2), s.new_ones(n, h, w, 3)
F.dropout(x, 0.5, False), F.dropout2d(x, 0.5, False), F.dropout2d(x, 1.0)
"""
CHANNELS = """
torch.cat([x, m, y], 1), torch.cat((x, y), dim=-3), torch.stack([x, y], 1), torch.stack([k, k], -1)
torch.stack([x, y]).sum(0), torch.stack([x, y]).max(dim=0), torch.stack([x, y])[1]
(torch.stack([x, y]) * c[:2, None, None] + y).mean(0), (2 * torch.stack([k, k])).unbind()
x.split(3, 1), x.split([1, 3], dim=1), x.chunk(2, 1), torch.tensor_split(x, 3, 1), x.unbind(1)
x[:, 0], x[:, 1:3], x[:, ::2], x[:, [2, 0, 0]], x[:, None], x[..., None], x[:, -1, None], x[...]
x.chunk(2, axis=1), x.tensor_split(2, axis=1), torch.stack([x, y], axis=1), x.cumsum(axis=1)
x.unbind(axis=1), x.max(axis=1, keepdims=True), x[:, (2, 0)], torch.linalg.norm(x, 1, 1)
F.channel_shuffle(z := x * 1, 1).relu_(), z
torch.zeros_like(x).scatter_(1, k[:, None], 1), x.scatter(1, k[:, None], src=m), c[:, 0][k]
x.gather(1, k[:, None], sparse_grad=False), torch.stack([x, y]).mean([0]), k.view(dtype=torch.int64)
torch.layer_norm(x.movedim(1, -1), [4]), c.flatten()[k] * x[:, 0]
x.narrow(1, 1, 2), x.select(1, 2), x.index_select(1, torch.tensor([3, 1], device=x.device))
x.softmax(1), F.log_softmax(x, dim=1), x.argmax(1), x.argmin(1, keepdim=True), x.max(1), x.cumsum(1)
x.topk(2, 1), x.sort(1), x.gather(1, k[:, None]), F.normalize(x), F.glu(x, 1), x.prod(1)
F.cosine_similarity(x, y), F.one_hot(k, 4), F.channel_shuffle(x, 2), x.repeat_interleave(2, 1)
x.permute(0, 2, 3, 1), x.movedim(1, -1).movedim(-1, 1), x.permute(0, 2, 3, 1) * c.flatten()
F.linear(x.permute(0, 2, 3, 1), c[:, 0] * c[:, 0].T, c.flatten()).permute(0, 3, 1, 2)
F.layer_norm(x.permute(0, 2, 3, 1), [4], c.flatten(), c.flatten()), x.movedim(1, 3) @ c[:, 0]
x.permute(0, 2, 3, 1)[..., 1], x.permute(0, 2, 3, 1) * s.permute(0, 2, 3, 1)
x.view(n, 2, 2, h, w).transpose(1, 2).contiguous().view(n, -1, h, w), x.unflatten(1, (2, 2))
x.reshape(n, 2, -1, h, w).sum(1), x.view(-1, 2, 2, h, w).flatten(1, 2), x.view_as(y)
x.view(n, 2, 2, h, w) * s.view(n, 2, 2, 1, 1), x.view(n, 2, 2, h, w).var((2, 3, 4), keepdim=True)
k.unsqueeze(1), m.squeeze(1), x.squeeze(1), x.unsqueeze(-1).squeeze(-1), x.flip(1)
m.expand_as(x), s.expand_as(x), c.expand(n, 4, h, w), m.expand(-1, 3, -1, -1), t.expand(-1, 2, h, w)
m.repeat(1, 3, 1, 1), s.repeat(1, 2, h, w), F.pad(x, (0, 0, 0, 0, 1, 2), value=3)
x.flatten(2), x.flatten(1), x.view(n, 4, h * w), x.reshape(n, 2, -1), x.flatten(2).view(x.shape)
F.layer_norm(x.flatten(2).transpose(1, 2), [4]).transpose(1, 2).reshape(n, 4, h, w)
"""
REDUCTIONS = """
x.mean([2, 3]), x.mean((-1, -2), keepdim=True), x.sum((2, 3)), x.mean((1, 2, 3)), x.sum([1, 2, 3])
x.mean(1), x.sum(1, keepdim=True), x.var(1), x.std(1, unbiased=False), x.norm(dim=1), x.amax(1)
x.var((2, 3)), x.std((2, 3), False, True), x.var((1, 2, 3), correction=2), torch.var_mean(x, (2, 3))
torch.std_mean(x, dim=(1, 2, 3), keepdim=True), (x * 0).std((2, 3)), x.mean(axis=(2, 3))
x.norm(dim=(2, 3)), x.norm(1, (1, 2, 3), True), x.norm(math.inf, (2, 3)), (x * 0).norm(2, (2, 3))
x.permute(0, 2, 3, 1).norm(p=2, dim=(1, 2), keepdim=True), torch.linalg.vector_norm(x, 3, (2, 3))
x.amax((2, 3)), x.amin((1, 2, 3), keepdim=True), x.round().amax((2, 3)), x.clamp(max=0).amax((2, 3))
k.sum((1, 2)), k.amax((1, 2)), (x > 2).any((2, 3)), (x > -2).all((1, 2, 3)), k.count_nonzero((1, 2))
x.flatten(2).max(-1), x.flatten(2).min(2, True), k.flatten(1).argmax(1)
x.logsumexp((2, 3)), x.flatten(2).softmax(-1), x.flatten(1).log_softmax(1)
x.flatten(2).mean(-1), x.reshape(n, -1).norm(2, dim=1), x.reshape(n, 2, -1).var(-1, keepdim=True)
x.mean(3).mean(2), x.sum(2).sum(-1), x.mean(2, keepdim=True), x.sum(3, keepdim=True), x.mean(3)
k.sum(2), (x > 0).sum(-1).sum(-1), k.double().sum(1) == k.sum(1), k.sum(1, True, dtype=torch.int32)
x * x.mean(3, True).mean(2, True), x.sum(-2, True).sigmoid().sum(-1), x.sum(3, True).sum(3)
torch.linalg.norm(x, dim=(2, 3)), F.normalize(x.flatten(1)), F.normalize(x, 1, (2, 3))
k.int() * h, k.byte() + w, (k > 1) * h, k.int() < h, x * ((h > 4) + (w > 4))
x.mean((1, 2)), x.sum((1, 3), True), x.movedim(1, -1).sum((2, 3)), x.nansum(1, dtype=torch.float64)
x.where(x < 1, math.nan).nanmean((2, 3)), x.where(x < 1, math.nan).nansum(1), x.nanmean(1)
x.sum((2, 3)) / (h * w), x / (h * w) ** 0.5, x * h + w
F.group_norm(x, 2, c.flatten(), c.flatten()), F.instance_norm(x), F.layer_norm(x, x.shape[1:])
F.layer_norm(x, x.shape[2:]), F.batch_norm(x, c.flatten(), c.flatten().abs())
"""
SPATIAL = """
F.max_pool2d(x, 2), F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, 2, (1, 3), 1, 2, True)
F.max_pool2d(x[:, 0], 3, 1), F.avg_pool2d(x, 2, ceil_mode=True)
F.avg_pool2d(x, 3, 2, 1, True, False)
F.avg_pool2d(x, (2, 3), 3, 1, True), F.avg_pool2d(x, 3, 1, 1, divisor_override=2)
F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 7)), F.adaptive_avg_pool2d(x, (None, 2))
F.adaptive_max_pool2d(x, 1), F.adaptive_max_pool2d(x, (2, 3)), F.adaptive_avg_pool2d(x, (h // 2, w))
F.avg_pool2d(x, x.shape[2:]), F.max_pool2d(x, (h, w)), F.avg_pool2d(x, (h // 2, 3), ceil_mode=True)
F.max_pool2d(x, (h, 1), (1, 1)), F.max_pool2d(x, 3, 2, (h % 2, w % 2))
F.pad(x, (1, 2, 0, 3)), F.pad(x, (-1, 2, 1, -2), value=-math.inf), F.pad(x, (1, 1))
F.pad(k, (1, 0))
F.pad(x, (3, 2, 1, 0), "reflect"), F.pad(x, (5, -1, 2, 2), "replicate")
F.pad(x, (1,) * 4, "circular")
F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 2, 2, 1)), F.pad(x, (0, -w % 4, 0, -h % 4), "reflect")
F.pad(x, (0, (8 - w % 8) % 8, 0, math.ceil(h / 8) * 8 - h))[..., :h, :w] + y
x[:, :, 1:, :-1], x[..., ::2, 1::3], x[:, 1:, h // 2 :, : w - 1], k[:, -3:], x[..., :100, -100:]
(z := x * 1)[..., 1:, 1:].contiguous().relu_(), z
x.flip(-1), x.flip([2, 3]), torch.flip(x, (1, 2)), k.flip(1)
F.interpolate(x, scale_factor=2), F.interpolate(x, scale_factor=(1.7, 0.6), mode="nearest-exact")
F.interpolate(x, scale_factor=1.5, mode="bilinear"), F.interpolate(x, (3, 8), mode="bicubic")
F.grid_sample(x, y[:, :2].permute(0, 2, 3, 1), "bicubic", "reflection", True)
F.affine_grid(torch.cat([s, s], 1)[:, :6].view(n, 2, 3), x.shape, False)
F.interpolate(x, scale_factor=1.5, mode="bilinear", recompute_scale_factor=True)
F.interpolate(x, scale_factor=0.7, mode="bicubic", align_corners=True), F.interpolate(x, 6)
F.interpolate(F.max_pool2d(x, 2), y.shape[-2:], mode="bilinear", align_corners=True) + y
F.interpolate(s, (h, w), mode="bilinear") + y, F.interpolate(s, x.size()[2:])
F.interpolate(x, (h * 2, 3))
F.interpolate(x, (2, 3), mode="bilinear", antialias=True)
F.interpolate(x, None, 0.6, "bicubic", antialias=True)
F.interpolate(F.adaptive_avg_pool2d(x, 7), (h, w), mode="bicubic", antialias=True) + y
F.interpolate(F.adaptive_avg_pool2d(x, 3), size=(h, w), mode="bicubic", align_corners=False)
F.interpolate(x, scale_factor=0.5, mode="area"), F.adaptive_avg_pool2d(s, (h, w))
F.pixel_shuffle(x, 2), F.pixel_unshuffle(F.interpolate(x, scale_factor=3), 3)
F.conv2d(x, kernel, padding="same"), F.conv2d(x, kernel, None, 2, "valid")
F.conv2d(x, kernel[:, :2], c.flatten(), (2, 1), (1, 2), (1, 2), 2), F.conv_transpose2d(x, kernel)
F.conv_transpose2d(x, kernel[:, :2], c.flatten(), 2, 1, 1, 2)
F.conv_transpose2d(x, kernel, None, 1, 0, 1, 1, 2)
F.conv_transpose2d(x, kernel, stride=2, output_padding=(h % 2, w % 2))
"""
LOSSES = """
F.mse_loss(x, y, reduction="none"), F.l1_loss(x, y, reduction="none")
F.smooth_l1_loss(x, y, reduction="none", beta=0.5), F.huber_loss(x, y, reduction="none")
F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid(), c.abs(), reduction="none")
F.binary_cross_entropy_with_logits(x, y.sigmoid(), s.detach(), pos_weight=c, reduction="none")
F.cross_entropy(x, k, c.flatten().abs(), ignore_index=1, label_smoothing=0.1, reduction="none")
F.cross_entropy(x, y.softmax(1), reduction="none"), F.nll_loss(x, k, reduction="none")
"""


WITH_KERNELS = f"{POINTWISE.strip()}{REDUCTIONS.rstrip()}{SPATIAL.rstrip()}".splitlines()
ON_PACKED_VALUES = f"{CHANNELS.strip()}{LOSSES.rstrip()}".splitlines()

# What has no right answer on packed values, and so must raise.
UNSUPPORTED = """
torch.fft.fftn(x)
x.mean(0)
x.view(n, 4, 5, 7)
x.squeeze()
torch.ones(9)[x > 0]
F.conv2d(x, torch.ones(4, 4, 1, 1).double(), padding=(h % 2, 0))
x[:, [[0, 1]]]
torch.linalg.norm(x, 2, (2, 3))
x.numpy()
x.tolist()
bool(x)
torch.add(x, 1, out=x)
x.as_subclass(torch.Tensor)
F.linear(x, torch.ones(4, 4).double())
F.layer_norm(x, [4])
F.conv2d(x.permute(0, 2, 3, 1), torch.ones(4, 4, 1, 1).double())
F.conv2d(torch.ones(1, 4, 9, 9), x)
torch.ones(105, 4).view_as(x)
torch.cat([x, x.values()], 1)
int(h)
float(h)
range(h)
torch.ones(9)[:h]
x.sum() / h
""".strip().splitlines()
MISMATCHES = {
    "x * torch.ones(4)": r"shape \[4\] does not broadcast",
    "x + x.values()": r"shape \[105, 4\] does not broadcast",
    "x.clamp(min=torch.ones(4))": "does not broadcast",
    "x * torch.ones(2, 4, 1, 1)": "for 2 images, but there are 3",
    "x * x[:, 0]": r"unsqueeze\(1\)",
    "x + x[1:]": "3 and 2 images",
    "x.flatten(1) + x[:, :1].flatten(1)": "differ in length",
    "x.view(n, 4, w, w)": r"\[3, 4, H, W\] cannot be viewed as \[3, 4, Dim, Dim\]: for image 0",
    "torch.ones(105, 4).double().add_(x)": "cannot take a RaggedBatch in place",
    "d = torch.ones(3, 4, 1, 1); d += x": "cannot take a RaggedBatch in place",
    "x.data = x.flip(0)": "do not match",
    "x.grad = x.values()": "must be a RaggedBatch",
    "x.requires_grad_().sin().backward(x.flip(0))": "do not match",
    "x.requires_grad_().sin().backward(x.values())": "must be a RaggedBatch",
    "F.interpolate(x[1:], (h, w))": "sizes of 3 images for 2 images",
    "F.interpolate(torch.ones(2, 1, 1, 1), (h, w))": "sizes of 3 images for 2 images",
    "F.conv2d(x, torch.ones(1, 4, 5, 5).double())": "image 1, which is 4x4 here, is too small",
    "F.conv2d(x, torch.ones(1, 3, 1, 1).double())": "the batch has 4 channels",
    "F.conv2d(x, torch.ones(1, 4, 1, 1))": "weight has dtype Float",
    "F.max_pool2d(x, 5)": "image 1, which is 4x4 here, is too small",
    "F.pad(x, (4, 0, 0, 0), 'reflect')": "image 1",
    "F.pad(x, (0, h / 2))": "whole numbers",
    "F.pixel_unshuffle(x, 2)": "image 0 is 5x7, which 2 does not divide",
    "F.interpolate(x, scale_factor=1e9)": "image 0.* grows past",
    "2**-h": "exponent must not be negative",
    "max(h, 5)": "holds for image 1 but not for image 0",
}


def _as_function(line, operands, run):
    """A real function, as `torch.compile` cannot look into `eval`."""
    names = {"F": F, "math": math, "torch": torch}
    statement = line if " = " in line or " += " in line else f"return {line}"
    exec(f"def function({operands}):\n  n, _, h, w = x.shape\n  {statement}", names)
    return run(names["function"]) if run else names["function"]


def check_line(line, device="cpu", run=None):
    shared = torch.randn(4, 1, 1).double(), torch.randn(4, 4, 3, 2).double()
    labels = RaggedBatch.from_images([torch.randint(4, size) for size in SIZES])
    rows = [torch.randn(len(SIZES), channels, 1, 1).double() for channels in (4, 1)]
    ours, alone = (_as_function(line, "x, y, m, k, s, t, c, kernel", how) for how in (run, None))

    def evaluate(x, *others):
        function = ours if isinstance(x, RaggedBatch) else alone
        return function(x, *others, *(tensor.to(x.device) for tensor in shared))

    check_alone(evaluate, batch(), batch(), batch(channels=1), labels, *rows, device=device)


def evaluate_refused(line, run=None):
    _as_function(line, "x", run)(batch())
