# ruff: noqa: E501
"""Products, in the terms of tests/idioms.py. u is y pooled to other lengths, as tokens."""

import pytest
from idioms import SIZES, check_idiom, check_one_graph

U = "(u := F.avg_pool2d(y, 2).flatten(2).mT)"
HEADS = "(q := t.view(n, -1, 2, 2).transpose(1, 2)), (k := u.view(n, -1, 2, 2).transpose(1, 2))"
LINES = f"""
t @ t.mT, (t @ t.mT).softmax(-1) @ t, t.mT @ t, torch.bmm(x.flatten(2), y.flatten(2).mT) / (h * w)
{U}, {HEADS}, (a := (q @ k.mT * 0.5).softmax(-1)), (a @ k).transpose(1, 2).reshape(n, -1, c) + t, a.mT @ q
{U}, {HEADS}, (a := q @ k.mT) + matrix[0, :2, None, None], a.softmax(2), a.log_softmax(3), a.mean(1), a[:, 1], a.amax(-1)
{U}, {HEADS}, q @ (k.mT @ k), q @ k.sum(2).unsqueeze(-1), q @ k[:, :1].mT, (q @ k.mT).permute(0, 2, 3, 1) @ matrix[:2]
{U}, {HEADS}, (a := torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT)), torch.bmm(a.softmax(2), k.flatten(0, 1)), a.view(n, 2, h * w, -1)
{U}, torch.baddbmm(torch.empty(n, h * w, u.shape[1], dtype=x.dtype), t, u.mT, beta=0, alpha=0.5), (t @ u.mT).baddbmm(t, u.mT, beta=2)
torch.baddbmm(matrix, t.mT, t), torch.baddbmm(t, t, t.mT @ t, alpha=3), torch.baddbmm(matrix[0], batch1=t, batch2=t.mT @ t)
matrix @ x.flatten(2), t @ matrix[None], token @ t.mT, t @ matrix[0], matrix[0] @ t.mT, t @ token.expand(n, 3, 4).mT
x @ y.mT, x.mT @ y, x @ y.mT @ x, x[:, :1] @ y.mT, x.flatten(2)[:, None] @ y[:, :1].flatten(2).softmax(2)[..., None]
x[:, :, :2, :2] @ matrix[:2], matrix[:, :2] @ x[:, :, :2], x[..., :1] @ y[:, :, :1], x[:, :, 3:].mT @ y[:, :, 3:], x[:, :, 3:] @ y.mT
p @ p.mT, (p @ p.mT + matrix).softmax(-1) @ p, matrix @ p, torch.bmm(p.mT, p), p.view(-1, 4, 2, 2).transpose(1, 2) @ grid[0, :2, :2]
(r := torch.ones(h * w, 4).cumsum(0) * matrix[0]), t @ r.T, r.T @ t, x[:, 0].flatten(1) @ r, r.mm(matrix), r.T.mm(r), r.mv(matrix[0])
(r := torch.ones(h).cumsum(0) * token[0, 0, :1]), torch.outer(r, matrix[0]), r.outer(r), r @ x, r.dot(r)[None], torch.addmm(r, r[:, None], r[None])
torch.einsum("nchw,ndhw->ncd", x, y), torch.einsum("nchw,ncij->nhwij", x, y), torch.einsum("nchw,nchw->nhw", x, y)
torch.einsum("nchw,dc->ndhw", x, matrix), torch.einsum("nchw,nc->nhw", x, y.mean((2, 3))), torch.einsum("nchw,nc->nchw", x, y.mean((2, 3)))
torch.einsum("...lc,...ld->...cd", t, t), torch.einsum("n...,n...->n", x, y), torch.einsum("nlc, cd", t, matrix).movedim(-1, 0)
torch.einsum("nlc,nmc,nmd,de->nle", t, t, t, matrix), torch.einsum("ab,bc,nlc->nla", matrix, matrix, t), torch.einsum("nchw->nwc", x)
torch.einsum("nchw->nhwc", x), torch.einsum("nii->ni", t @ t.mT), torch.einsum("ncii->nc", x @ y.mT), torch.einsum("cc,nlc->nl", matrix, t)
torch.einsum("nchw,ndiw->nc", x, y), torch.einsum("nch,ncw->nchw", x.sum(3), y.sum(2)), torch.einsum("nchw,nchw->nch", x, y[:, :, :1])
torch.einsum(t, [0, 1, 2], t, [0, 1, 3], [0, 2, 3]), torch.einsum("nlc,nlc->nl", [t, t]), torch.einsum("nchw,ncwh->nhw", x, y.mT)
einops.einsum(t, t, "n i c, n j c -> n i j"), torch.tensordot(x, matrix, ([1], [0])), torch.tensordot(t, matrix, 1)
(a := (t @ matrix).softmax(2)), F.normalize(torch.einsum("nlk,nlc->nkc", a, t) - a.sum(1)[..., None] * matrix, dim=2)
(t @ t.mT).baddbmm_(t, t.mT, beta=2), (t.mT @ t).baddbmm_(t.mT, t), t.inner(matrix), (t @ t.mT).diagonal(0, 1, 2), (x @ y.mT).diagonal(dim1=-1, dim2=-2), t.view(n, -1, 2, 2).diagonal(0, 2, 3)
""".strip().splitlines()


@pytest.mark.parametrize("line", LINES)
def test_on_each_back_end(backend, line):
    check_idiom(line, device=backend.device)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("line", LINES)
def test_where_n_equals_another_size(line, count):
    check_idiom(line, [*SIZES, (4, 4)][-count:])


@pytest.mark.parametrize(
    "line",
    [
        pytest.param(line, marks=[] if number == 1 else pytest.mark.slow)
        for number, line in enumerate(LINES)
        if number % 3 != 2  # Each takes seconds to trace.
    ],
)
def test_compiled_as_one_graph_for_any_sizes(line):
    check_one_graph(line)
