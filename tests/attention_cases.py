# ruff: noqa: E501
"""Attention as it is written for dense batches, and its comparison with each image alone.

In a line, x and y are [N, 8, H, W] of different sizes, with even sides, and n, c, h and w are x's.
q, k and v are x as [N, 2, L, 4], and m and z are y's keys and values. t and u are x and y as
[N, L, 8], and p is x in 2 x 2 windows, [N * windows, 2, 4, 4]. own is a plain [N, 2, 3, 4] and
shared a plain [1, 2, 4, 4].
"""

import copy

import torch
import torch.nn.functional as F
from idioms import items_of

from oracle import TOLERANCE, random_images
from torchragged import RaggedBatch

SIZES = [(4, 6), (2, 4), (4, 2), (2, 2), (6, 2)]

LAYOUTS = """
sdpa(q, k, v), sdpa(q, m, z, scale=0.3).transpose(1, 2).reshape(n, -1, 8) + t
sdpa(*t.repeat(1, 1, 3).reshape(n, -1, 3, 2, 4).permute(2, 0, 3, 1, 4)[:2].unbind(0), v)
sdpa(t, u, u), sdpa(t[:, None], u[:, None], u[:, None]), sdpa(t[:, 1:], t, t)
sdpa(q.flatten(0, 1), m.flatten(0, 1), z.flatten(0, 1)), sdpa(q.flatten(0, 1), *[own.flatten(0, 1)] * 2)
sdpa(*[a.unflatten(3, (2, 2)).transpose(2, 3) for a in (q, m, z)]), sdpa(q[:, :, None], m[:, None], z[:, None])
sdpa(*[a.transpose(0, 1) for a in (q, m, z)]).transpose(0, 1), sdpa(q.contiguous(), k, v).contiguous()
sdpa(own, k, v), sdpa(q, own, own * 2), sdpa(shared, k, v), sdpa(q, shared, shared), sdpa(q, shared[0, 0], shared[0, 1])
sdpa(q, m[:, :1], z[:, :1]), sdpa(q[:, :1], m, z), sdpa(q, m[:, :1], z), sdpa(q, m, z[..., :3]), sdpa(q, m, z.repeat(1, 1, 1, 2))
sdpa(q[:, :, :1], m, z), sdpa(q, m[:, :, :1], z[:, :, :1]), sdpa(q.mean(2, True), k, v), sdpa(q, k[:, :, [0, 1]], v[:, :, [1, 0]])
sdpa(*[x.mT.flatten(2).mT] * 2, t), sdpa(*[x.view(n, 2, 4, -1).mT] * 3), sdpa(x.view(n, -1, 2), t[..., :2], t)
sdpa(q[..., :0], k[..., :0], v), sdpa(q[:, :0], k[:, :0], v[:, :0]), sdpa(q[:, :, 6:], k, v), sdpa(q, k[:, :, 6:], v[:, :, 6:]), sdpa(q[:, :, 99:], k[:, :, 99:], v[:, :, 99:])
sdpa(*[x.permute(0, 2, 3, 1)] * 3), sdpa(*[x.permute(0, 3, 2, 1).reshape(n * w, h, c)] * 3)
sdpa(x.permute(0, 2, 3, 1), u[:, None], u[:, None]), sdpa(t[:, None], *[y.permute(0, 2, 3, 1)] * 2), sdpa(x.permute(0, 2, 3, 1), shared[0, 0].view(2, 8), shared[0, 1].view(2, 8))
sdpa(x.new_ones(1, 2, h * w, 4).cumsum(2).sin(), k, v), sdpa(shared, *[x.new_ones(h, 4).cumsum(0).sin()] * 2)
"""
OPTIONS = """
sdpa(q, k, v, is_causal=True), sdpa(q, m, z, is_causal=True), sdpa(own, m, z, is_causal=True), sdpa(q, shared, shared, is_causal=True)
sdpa(q.repeat(1, 2, 1, 1).cumsum(1), m, z, enable_gqa=True), sdpa(q, m[:, :1], z[:, :1], enable_gqa=True)
sdpa(q.repeat(1, 2, 1, 1).cumsum(1), m, z[:, :1], enable_gqa=True), sdpa(q.repeat(1, 3, 1, 1).cumsum(1), m, z[..., :3], enable_gqa=True)
sdpa(query=q, key=m, value=z, attn_mask=None, dropout_p=0, scale=1), sdpa(q, m, z, None, 1.0)
"""
MASKS = """
sdpa(q, m, z, u[:, None, None, :, 0] > 0), sdpa(q, m, z, t[:, None, :, :1] > 0), sdpa(q, m, z, (q[..., :1] + m.mT[:, :, :1]) > 0)
sdpa(q, m, z, u[:, None, None, :, 0]), sdpa(q, m, z, q[..., :1] * m.mT[:, :, :1]), sdpa(q, m, z, (q[..., :1] * m.mT[:, :, :1]).detach())
sdpa(q, k, v, (q[..., :1] * k.mT[:, :, 1:2]).mT), sdpa(t, u, u, t[..., :1] * u.mT[:, :1]), sdpa(q, m, z, own[:, :, :1, :1])
sdpa(q, own, own, own[:, :1, None, :, 0] > 0), sdpa(q, shared, shared, shared[:, :, :1]), sdpa(q, shared, shared, q), sdpa(own, m, z, m.mT[:, :, :3])
sdpa(q, k, v, x.new_ones(h * w, h * w).cumsum(0).cumsum(1).sin()), sdpa(q, k, v, x.new_ones(1, 1, 1, h * w).cumsum(3).sin() > 0)
sdpa(q, k, v, shared[0, :, :1, :1] * x.new_ones(h * w, h * w).cumsum(1).sin()), sdpa(q[:, :, 6:], k, v, k.mT[:, :, :1])
sdpa(*[a.flatten(0, 1) for a in (q, m, z, m.mT[:, :, :1])]), sdpa(*[x.permute(0, 2, 3, 1)] * 3, x[:, :1].transpose(1, 2) > 0)
"""
WINDOWS = """
sdpa(p, p * 2, p + 1), sdpa(p, p, p, shared), sdpa(p, p, p, shared[0, 0] > 0), sdpa(p, p, p, p.mT), sdpa(p, p, p, is_causal=True)
sdpa(p, shared, shared), sdpa(shared, p, p), sdpa(p[:, 0], p[:, 1], p[:, 1]), sdpa(p, p[:, :1], p[:, 1:], enable_gqa=True)
sdpa(*[p.view(n, -1, 2, 4, 4)] * 3, x.new_ones(h * w // 4, 1, 4, 4).cumsum(0).cumsum(3).sin()), sdpa(p.view(n, -1, 2, 4, 4), own[:, None], own[:, None])
sdpa(p.view(n, -1, 2, 4, 4), m[:, None], z[:, None]), sdpa(*[t.unflatten(2, (2, 4))] * 3)
"""
BETWEEN_CHANNELS = """
sdpa(q.mT, k.mT, v.mT), sdpa(q.mT, k.mT, z.mT, scale=0.2, is_causal=True), sdpa(q.mT, k.mT, v.mT, shared > 0.3), sdpa(own, shared, v.mT, shared[:, :, :3])
"""
LINES = "".join(
    part.rstrip() for part in (LAYOUTS, OPTIONS, MASKS, WINDOWS, BETWEEN_CHANNELS)
).splitlines()[1:]

_HEADS = {"q": "t", "k": "t.sin()", "v": "t.cos()", "m": "u", "z": "u.sin()"}
_PRELUDE = {name: f"{own}.view(n, -1, 2, 4).transpose(1, 2)" for name, own in _HEADS.items()}
_PRELUDE["p"] = (
    "x.permute(0, 2, 3, 1).view(n, h // 2, 2, w // 2, 2, c).transpose(2, 3)"
    ".reshape(-1, 4, c).view(-1, 4, 2, 4).transpose(1, 2)"
)


def as_function(line):
    """A real function, as `torch.compile` cannot look into `eval`."""
    names = {"F": F, "torch": torch, "sdpa": F.scaled_dot_product_attention}
    names["causal"] = torch.nn.Transformer.generate_square_subsequent_mask
    used = compile(line, "line", "eval").co_names
    steps = [
        "def function(layer, x, y, own, shared):",
        "n, c, h, w = x.shape",
        "t, u = x.flatten(2).transpose(1, 2), y.flatten(2).transpose(1, 2)",
        *[f"{name} = {value}" for name, value in _PRELUDE.items() if name in used],
        f"return {line}",
    ]
    exec("\n  ".join(steps), names)
    return names["function"]


def lively(layer):
    """With no parameter left at 0 or 1, where it would hide a mistake."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return layer


def leaves(tree):
    if isinstance(tree, (tuple, list)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [tree]


def assert_near(actual, expected, tolerance):
    """The operands are about 1, and so is the least scale: some gradients are zero in theory."""
    assert actual.shape == expected.shape
    scale = max([1, *expected.detach().abs().flatten().tolist()])
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=tolerance * scale)


def check(function, layer=None, sizes=SIZES, device="cpu", dtype=torch.float64, order=1):
    """Compares each output, and derivatives up to this order, with those of each image alone.

    `function` may be a pair: one for the batch, such as a compiled one, and one for an image.
    """
    function, reference = function if isinstance(function, tuple) else (function, function)
    count, other_sizes = len(sizes), [(w + 2 * (i % 2), 2) for i, (_, w) in enumerate(sizes)]
    images = [[x.double() for x in random_images(own, 8, dtype)] for own in (sizes, other_sizes)]
    own, shared = [
        torch.randn(shape).to(dtype).double() for shape in [(count, 2, 3, 4), (1, 2, 4, 4)]
    ]
    inputs = [tensor.requires_grad_() for tensor in (*images[0], *images[1], own, shared)]
    layer = torch.nn.Identity() if layer is None else layer.to(device, dtype)
    twin = copy.deepcopy(layer).to("cpu", torch.float64)
    ours = [x.to(device, dtype) for x in (*map(RaggedBatch.from_images, images), own, shared)]
    outputs = leaves(function(layer, *ours))
    results, losses = [items_of(output, count) for output in outputs], [0, 0]
    for index, (x, y) in enumerate(zip(*images)):
        expected = leaves(reference(twin, x[None], y[None], own[index, None], shared))
        for parts, wanted in zip(results, expected, strict=True):
            assert parts[index].dtype == dtype
            assert_near(parts[index], wanted, TOLERANCE[dtype])
            weights = torch.randn(wanted.shape, dtype=torch.float64)
            losses[0] = losses[0] + (parts[index].cpu() * weights).sum()
            losses[1] = losses[1] + (wanted * weights).sum()
    for further in reversed(range(order)):
        grads = [
            torch.autograd.grad(
                loss, [*inputs, *net.parameters()], create_graph=further > 0, materialize_grads=True
            )
            for loss, net in zip(losses, (layer, twin))
        ]
        for actual, wanted in zip(*grads, strict=True):
            assert_near(actual, wanted, TOLERANCE[dtype])
        losses = [sum(grad.cpu().square().sum() for grad in side) for side in grads]
