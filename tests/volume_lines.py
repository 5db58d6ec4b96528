# ruff: noqa: E501
"""Each line is evaluated on signals, images or volumes, and on each item alone.

x and y are [N, 4, ...], m is [N, 1, ...], k is [N, ...] labels and s is a plain [N, 4, 2, ...]; c is
a [4] that all items share. `sides` is x.shape[2:], `axes` their numbers, and d how many they are.
A "#" in a line stands for that number, as in F.max_pool#d.
"""

import math

import torch
import torch.nn.functional as F
from alone import check_alone
from torch._dynamo.testing import CompileCounterWithBackend

from torchragged import RaggedBatch

SIZES = (5, 4, 7), (4, 6, 4), (6, 5, 5)

POOLS = """
F.max_pool#d(x, 2), F.max_pool#d(x, 3, 2, 1, ceil_mode=True), F.max_pool#d(x, 2, 3, 1, 2, True), torch.max_pool#d(k.double(), 3, 1)
F.avg_pool#d(x, 2), F.avg_pool#d(x, 3, 2, 1, True, False), F.avg_pool#d(x, (1, 2, 3)[-d:], 3, 0, True), F.avg_pool#d(x, 3, 1, 1)
F.adaptive_avg_pool#d(x, 1), F.adaptive_avg_pool#d(x, (3, 1, 9)[-d:]), F.adaptive_avg_pool#d(x, [n // 2 for n in sides])
F.adaptive_max_pool#d(x, 1), F.adaptive_max_pool#d(x, (2, 7, 3)[-d:])
F.avg_pool#d(x, sides), F.max_pool#d(x, sides), F.max_pool#d(x, [n // 2 for n in sides], 2), F.avg_pool#d(x, 3, 2, [n % 2 for n in sides])
F.max_pool#d(x, 3, 2, 1, return_indices=True), F.max_pool#d(x.round(), 2, 1, 0, 2, True, True), F.max_pool#d_with_indices(x, sides)
F.adaptive_max_pool#d(x, 3, True), F.adaptive_max_pool#d(x.round(), 1, True), F.adaptive_max_pool#d(x, [n - 1 for n in sides], return_indices=True)
F.max_unpool#d(*F.max_pool#d(x, 3, 1, return_indices=True), 3, 1), F.max_unpool#d(*F.max_pool#d(x, 3, 2, 1, return_indices=True), 3, 2, 1, x.shape) + y
F.max_unpool#d(F.max_pool#d(y, 2), F.max_pool#d(x, 2, return_indices=True)[1], 2, output_size=sides)
F.lp_pool#d(x, 2, 2), F.lp_pool#d(x.abs(), 1.5, 3, 2, True), F.lp_pool#d(x.relu(), 2, 1), F.lp_pool#d(x, 1, 2, 1)
"""
RESIZING = """
F.interpolate(x, scale_factor=2), F.interpolate(x, scale_factor=(1.7, 0.6, 1.3)[:d], mode="nearest-exact"), F.interpolate(x, 3)
F.interpolate(x, scale_factor=2, mode=linear), F.interpolate(x, (3, 8, 1)[:d], mode=linear, align_corners=True)
F.interpolate(x, scale_factor=(1.5, 0.7, 1)[:d], mode=linear), F.interpolate(x, None, 1.5, linear, recompute_scale_factor=True)
F.interpolate(F.max_pool#d(x, 2), y.shape[2:], mode=linear, align_corners=True) + y, F.interpolate(F.avg_pool#d(x, 2), size=sides) + y
F.interpolate(s, sides, mode=linear) + y, F.interpolate(s, x.size()[2:]), F.interpolate(s, sides, mode="nearest-exact")
F.interpolate(c[None, :, None].expand(1, 4, 3**d).cumsum(2).view(1, 4, *[3] * d), sides, mode=linear) * x
F.interpolate(x, scale_factor=0.5, mode="area"), F.interpolate(x, 3, mode="area"), F.interpolate(s, sides, mode="area")
F.interpolate(k[:, None].byte(), scale_factor=2.0), F.interpolate(x, [n * 2 - 1 for n in sides], mode=linear, align_corners=False)
"""
MOVING = """
F.pad(x, (1, 2, 0, 3, 2, 1)[: 2 * d]), F.pad(x, (-1, 2, 1, -2, -1, 1)[: 2 * d], value=-math.inf), F.pad(x, (1, 1)), F.pad(k, (1, 0) * d, value=9)
F.pad(x, (3, 2, 1, 0, 2, 3)[: 2 * d], "reflect"), F.pad(x, (5, -1, 2, 2, 0, 6)[: 2 * d], "replicate"), F.pad(x, (1, 2) * d, "circular")
F.pad(x, (2, -1, -1, 1, 0, 2)[: 2 * d], "circular"), F.pad(x, [p for n in sides[::-1] for p in (n % 2, 1)], "circular")
F.pad(x, [p for n in sides[::-1] for p in (0, -n % 4)], "reflect"), F.pad(x, (0, 0) * d + (1, 2), value=3), F.pad(x.movedim(1, -1), (0, 0, 1, 2))
x.flip(2), x.flip(-1), x.flip(axes), torch.flip(x, (1, 2)), k.flip(1), x.roll(2, 2), x[..., 1:-1], x.rot90(1, (1, 2))
"""
NORMS = """
F.group_norm(x, 2, c, c), F.group_norm(x, 1), F.instance_norm(x), F.instance_norm(x, weight=c, bias=c), F.batch_norm(x, c, c.abs(), c, c)
F.layer_norm(x, x.shape[1:]), F.layer_norm(x, sides), F.layer_norm(x.movedim(1, -1), [4], c, c), F.rms_norm(x, x.shape[1:])
F.local_response_norm(x, 2), F.local_response_norm(x, 3, 0.5, 0.6, 2), F.normalize(x), F.prelu(x, c), F.prelu(x, c[:1])
F.dropout#d(x, 0.5, False), F.dropout#d(x, 1.0), F.feature_alpha_dropout(x, 0.5, False), F.channel_shuffle(x, 2)
x.mean(axes), x.sum(axes, keepdim=True), x.var(axes), x.amax(axes), x * x.mean(axes, keepdim=True), x.flatten(2).mean(-1)
"""
LOSSES = """
F.mse_loss(x, y, reduction="none"), F.l1_loss(x, y, reduction="none"), F.smooth_l1_loss(x, y, reduction="none"), F.huber_loss(x, y, reduction="none")
F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid(), reduction="none"), F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=c.view(4, *[1] * d), reduction="none")
F.cross_entropy(x, k, c.abs(), ignore_index=1, label_smoothing=0.1, reduction="none"), F.cross_entropy(x, y.softmax(1), reduction="none"), F.nll_loss(x, k, reduction="none")
F.poisson_nll_loss(x, y.abs(), reduction="none"), F.hinge_embedding_loss(x, y.detach().sign(), reduction="none"), F.margin_ranking_loss(x, y, m.detach().sign(), reduction="none")
F.soft_margin_loss(x, y.detach().sign(), reduction="none")
torch.zeros_like(x).scatter_(1, k[:, None], 1), torch.zeros(x.shape).scatter_(1, k[:, None], 1), F.one_hot(k, 4).movedim(-1, 1) * x
x.argmax(1), x.argmax(1, keepdim=True), x.max(1), x.softmax(1), x.log_softmax(1), x.flatten(2).argmax(2), x.gather(1, k[:, None])
"""
WITH_KERNELS = f"{POOLS}{RESIZING}{MOVING}".replace("\n\n", "\n").strip().splitlines()
ON_PACKED_VALUES = f"{NORMS}{LOSSES}".replace("\n\n", "\n").strip().splitlines()
# torch's own code for these breaks a graph.
EAGER_ONLY = """
F.adaptive_avg_pool#d(s, sides) + x, F.gaussian_nll_loss(x, y, m.exp(), reduction="none"), F.gaussian_nll_loss(x, y, 0.5, reduction="none")
x[[slice(None), slice(1, 3), slice(1, None)]], x[[..., slice(-2)]], x[[slice(None), 0, None]]
""".strip().splitlines()
# Where 1-D pooling differs.
BEYOND_SIGNALS = """
F.avg_pool#d(x, 3, 1, 1, divisor_override=2), F.avg_pool#d(x, sides, divisor_override=3), F.avg_pool#d(x, 2, 3, 1, True, True, -2)
F.adaptive_avg_pool#d(x, (None, 1, 1)[:d]), F.adaptive_max_pool#d(x, (2, None, 3)[:d], True), F.adaptive_avg_pool#d(x, (1, None, None)[:d])
""".strip().splitlines()


def items(sizes, channels=4, dtype=torch.float64):
    """A batch of any rank."""
    values = torch.randn(sum(map(math.prod, sizes)), channels, dtype=torch.float64)
    return RaggedBatch.from_packed(values.to(dtype), sizes)


def _as_function(line, sides):
    """A real function, as `torch.compile` cannot look into `eval`."""
    names = {"F": F, "math": math, "torch": torch, "d": sides}
    names |= {"axes": (2, 3, 4)[:sides], "linear": ("linear", "bilinear", "trilinear")[sides - 1]}
    line = line.replace("#", str(sides))
    exec(f"def function(x, y, m, k, s, c):\n  sides = x.shape[2:]\n  return {line}", names)
    return names["function"]


def check_line(line, sides=3, sizes=SIZES, device="cpu", compiled=None):
    sizes, shared = [size[-sides:] for size in sizes], torch.randn(4).double()
    alone = _as_function(line, sides)

    def evaluate(x, *others):
        function = compiled if compiled and isinstance(x, RaggedBatch) else alone
        return function(x, *others, shared.to(x.device))

    labels, plain = items(sizes).argmax(1), torch.randn(len(sizes), 4, *[2] * sides).double()
    operands = items(sizes), items(sizes), items(sizes, 1), labels, plain
    check_alone(evaluate, *operands, device=device)


def check_one_graph(line, sides=3, compiler="aot_eager"):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(compiler)
    compiled = torch.compile(_as_function(line, sides), backend=counter, fullgraph=True)
    for sizes in SIZES, [(7, 4, 5), (4, 4, 4), (5, 9, 6)]:
        check_line(line, sides, sizes, compiled=compiled)
    assert counter.frame_count == 1
