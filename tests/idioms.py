"""Idioms that rearrange, written for dense batches. Each line is evaluated on a batch and on each
image alone.

x and y are [N, 4, H, W] with even sides, and n, c, h and w their sizes. t is x as tokens,
[N, L, 4], and p is x in 2 x 2 windows, [N * windows, 4, 4]. token is a shared [1, 1, 4], grid a
shared [1, 4, 3, 3] and matrix a shared [4, 4].
"""
# ruff: noqa: E501

import einops
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

from oracle import assert_close, random_images
from torchragged import RaggedBatch

SIZES = [(4, 6), (2, 4), (6, 2)]

TOKENS = """
t, t.transpose(1, 2).reshape(n, c, h, w), t.view(n, h, w, -1), t.mT, t.reshape(n, -1), t.flip(1)
t.repeat(1, 1, 3).reshape(n, t.shape[1], 3, 2, 2).permute(2, 0, 3, 1, 4).unbind(0)
t.reshape(n, -1, 2, 2).permute(2, 0, 1, 3)[1], t.view(n, h * w, 2, -1).transpose(1, 2)
(q := t.view(n, -1, 2, 2).transpose(1, 2).reshape(n * 2, -1, 2)), q.softmax(1), q.mean(1)
t.view(n, -1, 2, 2).transpose(1, 2).reshape(n * 2, -1, 2).view(n, 2, -1, 2).transpose(1, 2).flatten(2)
(s := x.flatten(2).permute(2, 0, 1)), s.permute(1, 2, 0).view(n, c, h, w), F.linear(s, matrix)
t.transpose(0, 1).contiguous().view(h * w, n * 2, 2).transpose(0, 1), t.transpose(0, 1).mean(0).view(n, c)
F.linear(t.transpose(0, 1).reshape(-1, c), matrix).view(h * w, n, c).transpose(0, 1) + t
(s := torch.cat([token.expand(n, -1, -1), t], 1)), s[:, 0], s[:, 1:] + t, F.layer_norm(s, [4])
torch.cat([t[:, :1], t], 1)[:, 1:].transpose(1, 2).reshape(n, c, h, w) * y, t[:, -1], t[:, [0, -1, 0]]
torch.cat([t, F.max_pool2d(y, 2).flatten(2).mT], 1).split([h * w, h * w // 4], 1), t.chunk(2, 1)
t - t.mean(1, keepdim=True), t[:, :1] * t, t.split([1, t.shape[1] - 1], 1)[0] + t, t.tensor_split(3, 1)
F.pad(t, (0, 0, 1, 2)), F.pad(t.mT, (1, 1), "reflect"), t[:, :3] + matrix[:3], t.narrow(1, 1, 2)
"""
SIDES = """
x[:, :, 0, 0], x[:, :, -1], x[..., 1], x[:, 1, h // 2], x[:, :, [1, 0]], x.select(3, 0), x[None]
torch.cat([x, y], 3), torch.cat([x, y[:, :, :1]], 2), torch.cat([x.transpose(2, 3), y.mT], 2)
x.transpose(2, 3), x.mT + y.mT.contiguous(), F.conv2d(x.mT, grid, padding=1), F.avg_pool2d(x.mT, 2)
x.rot90(1, (2, 3)), torch.rot90(x, 2, (2, 3)), x.rot90(-1, (3, 1)), x.flatten(1).flip(1)
x.roll((1, -2), (2, 3)), x.roll(3, 1), x.roll((h // 2, 1), (2, 1)), t.roll(-5, 1)
x.reshape(n, c * h, w), x.view(n, c * h, -1).view(x.shape), x.reshape(n, c, w, h), x.view(n, -1, 2)
(z := x.reshape(n * c, 1, h, w)), F.conv2d(z, grid[:, :1], padding=1).view(n, c, h, w), z.amax((2, 3))
x[:, :, :1].squeeze(2), x.mean(2, keepdim=True).squeeze(2).unsqueeze(3), x.unsqueeze(3), x[:, :, None]
(z := x * 1).unsqueeze_(1), z.transpose_(1, 4).squeeze_(4) * 2
x.view(n, 1, 2, 2, h, w).permute(0, 1, 4, 2, 5, 3).reshape(n, 1, h * 2, w * 2) + F.pixel_shuffle(y, 2)
x.view(n, c, h // 2, 2, w // 2, 2).permute(0, 1, 3, 5, 2, 4).reshape(n, -1, h // 2, w // 2)
x.view(n, c, h // 2, 2, w // 2, 2).mean((3, 5)), x.unflatten(3, (-1, 2)).amax(-1), x.unflatten(2, (2, -1))
x.permute(0, 2, 1, 3).reshape(n * h, c, w).softmax(2).view(n, h, c, w), x.permute(3, 1, 0, 2)
x.unfold(2, 2, 2).unfold(3, 2, 2), x.unfold(3, 2, 1), t.unfold(1, 3, 4), x.unfold(1, 2, 1), x.mT.unfold(2, 1, 3)
t[torch.arange(n), torch.arange(n) * 0 - 1], x[:, :, [0, -1], [1, 0]], x[:, [1, 2], 1, [0, 1]], t[:, torch.tensor([[0], [2]])]
x[torch.arange(n)[:, None], :, [0, 1], [-1]], x[:, [3], None, [0, 1], [1]].transpose(0, 1), x[:, [0, 1], 0, 0][:, [1]]
torch.hstack([x, y]), torch.dstack([x, y]), x.dsplit(2), x.hsplit([1]), x.take_along_dim(y[:, :1].argsort(2), 2)
t.take_along_dim(t[..., :1].topk(2, 1).indices, 1), x[:, :1].take_along_dim(y.argsort(3), 3)
x.repeat_interleave(3, 0), p.repeat_interleave(2, 0), t.transpose(0, 1).repeat_interleave(2, 1)
x.repeat(1, 1, 2, 3), x.repeat_interleave(2, 3), x.tile(2), x.mean(2, True).expand(-1, -1, h, -1)
x[:, :, 3:], x[:, :, 3:].softmax(2), x[:, :, 3:].cumsum(3), x[:, :, 3:].sum((2, 3)), x[:, :, 3:].sum(2), torch.cat([x[..., :3], x[..., 3:]], 3)
"""
WINDOWS = """
p, p.softmax(1), F.linear(p, matrix), p.mean(1), p[:, 0], p + matrix, p.transpose(1, 2).contiguous()
p.view(n, h // 2, w // 2, 2, 2, -1).permute(0, 1, 3, 2, 4, 5).contiguous().view(n, h, w, -1)
F.conv2d(p.view(-1, h // 2, w // 2, 2, 2, c).permute(0, 5, 1, 3, 2, 4).reshape(n, c, h, w), grid, padding=1)
p.view(p.size(0) // (h * w // 4), h * w // 4, 4, c) + torch.ones(1, h * w // 4, 4, 1)
x.permute(0, 2, 3, 1).view(n, h // 2, 2, w // 2, 2, -1).transpose(2, 3).reshape(n * h * w // 4, 4, c)
einops.rearrange(x, "n c h w -> n (h w) c"), einops.rearrange(t, "n (h w) c -> n c h w", h=h, w=w)
einops.rearrange(x, "n c (h a) (w b) -> n (h w) (a b c)", a=2, b=2), einops.reduce(x, "n c h w -> n c", "max")
einops.rearrange(t, "n l (k d) -> (n k) l d", k=2), einops.repeat(x, "n c h w -> n c (h 2) w")
einops.reduce(x, "n c (h 2) (w 2) -> n c h w", "mean"), einops.rearrange(x, "n (a b) h w -> n (h a) (w b)", a=2)
F.linear(x.permute(0, 2, 3, 1).reshape(-1, c), matrix).view(n, h, w, -1), x.view(-1).view(n, c, h, w) + y
(matrix @ x.transpose(0, 1).reshape(c, -1)).view(c, n, h, w).transpose(0, 1), x.flatten().view_as(y)
"""
ALONG_AXES = """
x.sum(2), x.amax(2), x.amin((1, 3), True), x.var(3), x.std((1, 2)), x.logsumexp(2), x.norm(dim=3)
x.max(2), x.min(3, True), x.argmax(2), x.flatten(1).argmin(1), (x > 0).any(2), (x > 0).all(3), x.prod(2)
x.median(2), x.nanmedian(3), x.kthvalue(2, 3), x.round().mode(2).values, x.detach().aminmax(dim=2), x.amax(2).amax(2)
x.cumsum(2), x.cumsum(3), x.cumprod(3), x.logcumsumexp(2), x.cummax(2), x.cummin(3), (x > 0).cumsum(2)
x.flatten(1).cumsum(1), x.sort(2), x.sort(3, True), t.argsort(1), x.topk(2, 2), x.flatten(1).topk(3)
x.softmax(2), x.log_softmax(3), F.softmin(x, 2) + y, x.diff(dim=2), x.diff(2), F.normalize(x, dim=2)
x.quantile(0.3, 2), t.quantile(0.9, 1, True), x.quantile(0.5, 1), x.nanquantile(0.6, 3, interpolation="nearest")
x.quantile(torch.tensor([0.25, 1]).double(), 3, interpolation="midpoint"), x.scatter_add(2, y.argsort(2) // 2, y)
x.gather(2, y.argsort(2)), t.gather(1, t.topk(2, 1).indices), x.scatter(3, y.argsort(3), y)
x.mean(3, True) * x.mean(2, True), x[..., :1] - y[:, :, :1], x - x.amax(2, True), x[:, :1, :1] / y
F.cosine_similarity(x, y, 2), F.layer_norm(x, x.shape[3:]), x.diff(dim=3, prepend=y[..., :1])
F.linear(F.adaptive_avg_pool2d(x, (None, 4)), matrix), F.linear(x[:, :, :2, :2].flatten(2), matrix)
x / x.shape[2:].numel(), x.shape[1:].numel() * x, x.sum((2, 3)) / x.shape[2:].numel()
"""
WITHOUT_BATCH_AXIS = """
x + torch.ones(1, 1, h, w).cumsum(3), x.permute(0, 2, 3, 1) * torch.ones(1, h, w, 1).cumsum(1)
x + F.interpolate(grid, (h, w), mode="bicubic"), t + F.interpolate(grid, (h, w)).flatten(2).transpose(1, 2)
t * torch.ones(h * w, 4).cumsum(0), x * torch.ones(h, 1).cumsum(0) * torch.ones(w).cumsum(0)
torch.cat([x, grid[..., :1, :1].expand(1, 4, h, w).expand(n, -1, -1, -1)], 1), x * torch.ones(h, w).sum()
t + torch.cat([token, F.conv2d(F.interpolate(grid, (h, w)), grid.repeat(4, 1, 1, 1), padding=1).flatten(2).mT], 1)[:, 1:]
"""
LINES = "".join(
    part.rstrip() for part in (TOKENS, SIDES, WINDOWS, ALONG_AXES, WITHOUT_BATCH_AXIS)
).splitlines()[1:]

_PRELUDE = {
    "t": "x.flatten(2).transpose(1, 2)",
    "p": "x.permute(0, 2, 3, 1).view(n, h // 2, 2, w // 2, 2, c).permute(0, 1, 3, 2, 4, 5)"
    ".contiguous().view(-1, 4, c)",
}


def as_function(line):
    """A real function, as `torch.compile` cannot look into `eval`."""
    used = compile(line, "line", "eval").co_names
    prelude = "".join(f"  {name} = {value}\n" for name, value in _PRELUDE.items() if name in used)
    names = {"F": F, "einops": einops, "torch": torch}
    source = f"def function(x, y, token, grid, matrix):\n  n, c, h, w = x.shape\n{prelude}"
    exec(f"{source}  return {line}", names)
    return names["function"]


def leaves(tree):
    return [x for part in tree for x in leaves(part)] if isinstance(tree, tuple) else [tree]


def items_of(result, count):
    """Each image's part of a result, as a batch of one. A plain result has its images first."""
    return result._items() if isinstance(result, RaggedBatch) else result.chunk(count)


def check_idiom(line, sizes=SIZES, device="cpu", run=None):
    """Compares each output, and the gradient of each input, with those of each image alone."""
    function = as_function(line)
    images = [[image.requires_grad_() for image in random_images(sizes, 4)] for _ in "xy"]
    shapes = (1, 1, 4), (1, 4, 3, 3), (4, 4)
    shared = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    inputs = [*images[0], *images[1], *shared]
    ours = [tensor.to(device) for tensor in (*map(RaggedBatch.from_images, images), *shared)]
    with torch.device(device):
        outputs = leaves((run(function) if run else function)(*ours))
    results = [items_of(output, len(sizes)) for output in outputs]
    actual_loss, expected_loss = 0 * shared[0].sum(), 0 * shared[0].sum()
    for index, (x, y) in enumerate(zip(*images)):
        expected = leaves(function(x[None], y[None], *shared))
        for parts, wanted in zip(results, expected, strict=True):
            actual = parts[index].cpu()
            assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
            assert actual.requires_grad == wanted.requires_grad
            assert_close(actual, wanted)
            weights = torch.randn(wanted.shape, dtype=torch.float64)
            actual_loss = actual_loss + (actual * weights).sum()
            expected_loss = expected_loss + (wanted * weights).sum()
    grads = [
        torch.autograd.grad(loss, inputs, materialize_grads=True)
        for loss in (actual_loss, expected_loss)
    ]
    assert_close(*[torch.cat([grad.flatten() for grad in side]) for side in grads])


def check_one_graph(line):
    torch.compiler.reset()
    counter, compiled = CompileCounterWithBackend("aot_eager"), []

    def run(function):
        compiled.append(torch.compile(function, backend=counter, fullgraph=True))
        return compiled[0]

    check_idiom(line)  # einops fills a cache, on which Dynamo guards.
    check_idiom(line, run=run)
    check_idiom(line, [(8, 4), (4, 4), (2, 6), (6, 10), (4, 2)], run=run)
    assert counter.frame_count == 1
