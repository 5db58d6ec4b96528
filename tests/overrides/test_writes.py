"""No write that dense code keeps is lost or undone, and none is kept that dense code drops."""
# ruff: noqa: E501

import gc

import pytest
import torch
import torch.nn.functional as F

from oracle import assert_close, random_images
from torchragged import RaggedBatch, _loans

SIZES = [(4, 6), (2, 4), (6, 2)]

WRITES = """
top, left = x[:, :, :2], x[:, :, :, :2]; top += 1; left += 1
s = x[..., 1:]; x *= 2; s.neg_(); x += 1; F.relu(s, inplace=True)
s = x[:, :, 1:]; s.data.add_(1); s.detach().mul_(2); s[:, 1].zero_(); s.permute(0, 2, 3, 1).sub_(3)
s = x[:, :, 1:]; a, b = s[..., :1], s[..., :2]; a += 1; b *= 2; s.chunk(2, 1)[1].neg_()
x[:, :, :1].flatten(2).add_(1); x[..., :1].unsqueeze(1).mul_(3); x[:, :, 0].zero_()
x[:, :, 0] = 1; x[:, 1, -1, 0] = 2; x[:, [0, 2]] = x[:, :2] * 2; x[:, :, [1, 0], 1:] = 4
x[..., :1] = x[..., -1:].clone(); x[:, :, :2] = torch.ones(2, 1); x[:, 0, h // 2] = 5
x.transpose(2, 3).add_(x.mT.contiguous()); x.mT[..., :1] = 0; x.mT[x.mT > 1] = 3
x.view(n, c * h, w)[:, 1] = 0; x.view(n, c * h, w).mul_(2); x.reshape(n * c, 1, h, w).add_(1)
x.view(n, -1, 2)[..., 0] = 7; x.view(n, 2, h * 2, w).add_(1); x.flatten(1)[:, 3:9].zero_()
x.view(n, c, h // 2, 2, w // 2, 2)[:, :, :, 0, :, 1] = 0; x.unflatten(3, (-1, 2)).mul_(torch.arange(2))
x.flatten(2).transpose(1, 2)[:, 0] = 1; x.flatten(2).split([1, h * w - 1], 2)[1].mul_(2)
x[:, :, [0, 1], [1, 0]] = 2; x[torch.arange(n), 1, -1, torch.arange(n) * 0] += 1; x[:, [0, 1], 0, [1, 0]] *= 3
x.unfold(2, 2, 2)[..., 0] = 1; x.unfold(3, 1, 2).mul_(2); x.unfold(1, 2, 2)[..., 1].neg_()
x[..., ::2].flatten(2).add_(1); x[:, :4].flatten(1).mul_(2); x[:, :, None][:, :, 0].flatten(1).neg_()
x.add_(x.mean(2, True)); x.sub_(x[..., :1].clone()); x.scatter_(2, x.argmax(2, True), 0.0)
x[:, :, 1:].unsqueeze_(1).add_(1); x[x[:, :, :, :] > 0] = 0; x.permute(0, 2, 3, 1)[x[:, 0] < 0] = 1
""".strip().splitlines()
# Dense code has a copy here.
COPIES = """
x.transpose(2, 3).contiguous().zero_(); x.mT.flatten(2).zero_(); x.mT.reshape(n, c, h, w).zero_()
x[..., 1:].flatten(2).zero_(); x[..., 1:].contiguous().zero_(); x[:, :, [0]].zero_(); x[:, [0]].zero_()
x.permute(0, 2, 1, 3).reshape(n, h, c * w).zero_(); x.transpose(0, 1).reshape(c * n, h, w).zero_()
x.view(n, c, h // 2, 2, w // 2, 2).permute(0, 2, 4, 3, 5, 1).reshape(-1, 4, c).zero_()
x.view(n, 1, 2, 2, h, w).permute(0, 1, 4, 2, 5, 3).reshape(n, 1, h * 2, w * 2).zero_()
x[:, ::2].reshape(n, 2 * h, w).zero_(); x.flip(2).zero_(); x.roll(0, 2).zero_(); x.repeat(1, 1, 1, 1).zero_()
x[..., 0].contiguous().zero_(); x[..., ::2].contiguous().zero_(); x[:, :, 0].flatten(1).zero_()
F.pad(x, (0, 0)).zero_(); x.rot90(0, (2, 3)).zero_(); torch.cat([x], 2).zero_(); x.diff(0).zero_()
""".strip().splitlines()
# Here the write goes to a plain tensor.
PLAIN_WRITES = """
x.view(-1).add_(1); x.flatten()[:].mul_(2); x[:, :, 0, 0].zero_()
v = x.view(-1); v += 1; x *= 2
[image.zero_() for image in x[:, :, 1:]]; [image[0].add_(1) for image in x[..., :1].unbind()]
s = x[..., 1:]; [s[i].add_(1) for i in range(n)]; s *= 2; [s[i][1:].neg_() for i in range(n)]
[x.flatten(1)[i].add_(1) for i in range(n)]; [image.mul_(2) for image in x.view(n, c * h, w)]
x.flatten(2).transpose(1, 2)[:, 0].neg_(); x.transpose(0, 1).flatten(1)[:0].zero_()
""".strip().splitlines()


def as_function(line):
    names = {"F": F, "torch": torch}
    exec(f"def function(x):\n  n, c, h, w = x.shape\n  {line}\n  return x * 1", names)
    return names["function"]


def check_writes(line, run=None, needs_gradient=False):
    images = [image.requires_grad_(needs_gradient) for image in random_images(SIZES, 4)]
    function = as_function(line)
    x = RaggedBatch.from_images(images) * 1
    result = (run(function) if run else function)(x)
    expected = RaggedBatch.from_images([function(image[None] * 1)[0] for image in images])
    assert_close(result.values(), expected.values())
    assert_close(x.values(), expected.values())
    if needs_gradient:
        grads = [torch.autograd.grad(y.sin().sum(), images) for y in (result, expected)]
        assert_close(*[RaggedBatch.from_images(grad).values() for grad in grads])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("line", WRITES + PLAIN_WRITES)
def test_as_each_image_alone(line, mode):
    with mode():
        check_writes(line)


@pytest.mark.parametrize("line", COPIES)
def test_a_copy_is_not_an_alias(line):
    x = batch()
    before = x.clone()
    assert torch.equal(as_function(line)(x), before)


# Dense code refuses a gradient through these too, or gives none.
WITHOUT_GRADIENT = ".data", "chunk", "split", "image"


@pytest.mark.parametrize(
    "line",
    [
        *[line for line in WRITES if not any(word in line for word in WITHOUT_GRADIENT)],
        "x[:, :, 0, 0] += x.mean((2, 3)); x.view(-1).mul_(2); x[:, :, -1, -1].relu_()",
        "s = x[..., 1:]; [s[i].mul_(3) for i in range(n)]; s += s.clone().sin()",
    ],
)
def test_gradients(line):
    check_writes(line, needs_gradient=True)


def captured(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize(
    "line", [WRITES[0], *(pytest.param(line, marks=pytest.mark.slow) for line in WRITES[1:])]
)
def test_compiled(line):
    check_writes(line, run=captured)


def batch():
    return RaggedBatch.from_images(random_images(SIZES, 4))


def test_a_compiled_write_to_a_plain_copy_raises():
    with pytest.raises(Exception, match="torchragged: a write to this copy"):
        captured(lambda x: x.view(-1).add_(1))(batch())


def test_assignment_to_chosen_images():
    x, y = batch(), batch()
    expected = [y[0], x[1].clone() + 1, y[2] * 2]
    x[[0, 2]] = y[[0, 2]]
    x[torch.tensor([False, True, False])] += 1
    x[2::5].mul_(2)
    assert torch.equal(x, RaggedBatch.from_images(expected))
    with pytest.raises(RuntimeError, match="sizes of image 0 do not match"):
        x[[0, 2]] = y[[2, 0]]


def test_a_slice_does_not_show_later_writes():
    x = batch()
    part, expected = x[..., :1], [image[..., :1].clone() for image in x]
    x += 1
    assert torch.equal(part, RaggedBatch.from_images(expected))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("keep", [True, False])
def test_a_write_to_a_stale_plain_copy_raises_and_undoes_nothing(mode, keep):
    with mode():
        x = batch()
        flat, expected = x.view(-1), x + 1
        x += 1
        flat.zero_()
        if not keep:
            del flat
        with pytest.raises(RuntimeError, match="had changed since the copy"):
            x.sum()
        assert torch.equal(x, expected)


def test_a_write_whose_gradient_cannot_be_carried_over_raises():
    x = batch().requires_grad_() * 1
    x.view(-1)[:5].mul_(2)
    with pytest.raises(RuntimeError, match="gradient is gone"):
        x.sum()
    with pytest.raises(RuntimeError, match="modified inplace"):
        batch().view(-1).mul_(torch.ones((), requires_grad=True))


def test_plain_copies_are_plain_and_leave_nothing_behind():
    gc.collect()
    x, before = batch().requires_grad_(), len(_loans.OPEN)
    copies = [x.view(-1), x[:, :, 0, 0], x[..., 1:][0], *x[::2], x.mT.values()]
    assert {type(copy) for copy in copies} == {torch.Tensor}
    assert len(_loans.OPEN) > before
    del copies
    assert len(_loans.OPEN) == before


def test_views_that_were_aliases_still_are():
    x = batch()
    pixels = x.permute(0, 2, 3, 1)
    rows = pixels.reshape(-1, 4)
    assert type(rows) is torch.Tensor
    for view in rows, pixels.contiguous(), pixels.flatten(1, 2), x.contiguous(), x.flatten(1):
        assert view.data_ptr() == x.data_ptr()
    assert rows.view(3, *x.shape[2:], -1).data_ptr() == x.data_ptr()
