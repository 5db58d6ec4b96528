# ruff: noqa: E501
"""Layers on tokens and windows, and tables for each image, in the terms of tests/idioms.py."""

import pytest
import torch
import torch.nn.functional as F
from alone import batch
from idioms import SIZES, check_idiom, check_one_graph

from oracle import assert_close

NORMS = """
(s := x.flatten(2)), F.group_norm(s, 2, matrix[0], matrix[1]), F.instance_norm(s, weight=matrix[0]), F.group_norm(t.mT * 2, 1)
F.batch_norm(x.flatten(2), matrix[0].detach(), matrix[1].detach().abs(), matrix[2]), F.batch_norm(p, token.detach()[0, 0], token.detach()[0, 0].abs())
F.group_norm(p, 2), F.instance_norm(p.mT), F.group_norm(p[:, 0], 1), F.group_norm(x.view(n * 2, 2, h, w), 1), F.group_norm(x.mT, 2)
F.group_norm(x.view(n, 2, 2, h, w), 2), F.instance_norm(x.view(n, 2, 2, -1))
x + F.group_norm(F.interpolate(grid, (h, w)), 2), F.conv2d(F.instance_norm(F.interpolate(grid, (h, w))), grid, padding=1)
F.layer_norm(t, t.shape[1:]), F.layer_norm(x, x.shape[2:], torch.ones(h, w).cumsum(0) * token[0, :, :1], torch.ones(h, w).double())
F.rms_norm(x, x.shape[1:]), F.rms_norm(t, t.shape[1:], eps=0.1), F.layer_norm(p, [4, 4], matrix), F.layer_norm(x[..., :2], [2], matrix[0, :2])
"""
ANGLES = "(a := torch.outer(torch.ones(h * w, dtype=x.dtype).cumsum(0) - 1, matrix[0, :2]))"
TABLES = f"""
{ANGLES}, (e := torch.cat([a, a], -1)), t * e.cos() + torch.cat([-t[..., 2:], t[..., :2]], -1) * e.sin()
{ANGLES}, (q := t.view(n, 1, -1, 4)), q * a.repeat_interleave(2, -1).cos() + torch.stack([-q[..., 1::2], q[..., ::2]], -1).reshape(q.shape) * a.repeat_interleave(2, -1).sin()
{ANGLES}, torch.view_as_real(torch.view_as_complex(t.reshape(n, -1, 2, 2).contiguous()) * torch.polar(torch.ones_like(a), a)).flatten(2)
{ANGLES}, (z := torch.complex(t[..., :2], t[..., 2:]) * (a * 1j).exp()).real, z.imag, z.conj().imag, (z @ z.mH).abs()
(g := torch.stack(torch.meshgrid(torch.ones(h).cumsum(0), torch.ones(w).cumsum(0), indexing="ij"), -1)), t * (g.double().unsqueeze(-1) * matrix[0, :2]).flatten(2).flatten(0, 1).sin()
torch.meshgrid([torch.ones(h).cumsum(0), torch.ones(w).cumsum(0)], indexing="xy"), torch.meshgrid(torch.ones(h).cumsum(0), matrix[0].float().detach(), indexing="ij")
x + F.interpolate(grid, (h, w), mode="bicubic", antialias=True), F.interpolate(F.interpolate(grid, (h * 2, w * 2)), None, 0.5, "bilinear", antialias=True) * y
"""
LAYERS = """
(s := x.flatten(2)), F.avg_pool1d(s, 4, 4), F.max_pool1d(s, 3, 2, 1), F.adaptive_avg_pool1d(s, 1), F.adaptive_max_pool1d(t.mT, 3), F.avg_pool1d(t, 2)
F.conv1d(t.mT, grid.view(3, 4, 3), padding=1).mT, F.conv1d(x.flatten(2), grid[0, :, :1], matrix[0], 2, 2, 2, 4), F.conv1d(p, grid.view(3, 4, 3)), F.max_pool1d(p, 2)
(z := p.mT.reshape(-1, 4, 2, 2)), F.conv2d(z, grid, padding=1), F.interpolate(z, scale_factor=2.0), F.avg_pool2d(z, 2), F.pixel_shuffle(z, 2), F.conv_transpose2d(z[:, :1], grid)
p.view(p.size(0) // (h * w // 4), h // 2, w // 2, 2, 2, c).transpose(2, 3).reshape(p.size(0) // (h * w // 4), h, w, c) + x.movedim(1, 3)
(m := torch.ones(h * w // 4, 4, 4).cumsum(0)), ((p @ p.mT).view(-1, m.shape[0], 4, 4) + m).view(-1, 4, 4) @ p, p + m[None].expand(p.shape[0] // m.shape[0], -1, -1, -1).reshape(-1, 4, 4)
x + grid[..., :2, :2].tile((h // 2, w // 2)), x * matrix[:2, :2].repeat(h // 2, w // 2)
"""
LINES = (NORMS.rstrip() + LAYERS.rstrip() + TABLES).strip().splitlines()


@pytest.mark.parametrize("line", LINES)
def test_on_each_back_end(backend, line):
    check_idiom(line, device=backend.device)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("line", LINES)
def test_where_n_equals_another_size(line, count):
    check_idiom(line, [*SIZES, (4, 4)][-count:])


@pytest.mark.parametrize("shape", [(4, -1), (2, 2, -1), (2, -1, 2)])
def test_batch_norm_in_training_spans_all_positions(backend, shape):
    x = batch(SIZES).to(backend.device).requires_grad_()
    images = [image.detach().cpu().requires_grad_() for image in x]
    ours, theirs = [torch.nn.BatchNorm1d(shape[0]).double() for _ in range(2)]
    ours = ours.to(backend.device)
    statistics = ours.running_mean, ours.running_var, ours.weight, ours.bias
    actual = F.batch_norm(x.reshape(len(x), *shape), *statistics, training=True).flatten(2)
    expected = theirs(torch.cat([image.reshape(1, shape[0], -1) for image in images], 2))
    assert_close(torch.cat(actual.unbind(), 1), expected[0])
    assert_close(ours.running_var, theirs.running_var)
    actual.sin().sum().backward()
    expected.sin().sum().backward()
    assert_close(ours.weight.grad, theirs.weight.grad)
    for grad, image in zip(x.grad, images, strict=True):
        assert_close(grad, image.grad)


@pytest.mark.slow
@pytest.mark.parametrize("line", LINES[::2])  # Each takes seconds to trace.
def test_compiled_as_one_graph_for_any_sizes(line):
    check_one_graph(line)
