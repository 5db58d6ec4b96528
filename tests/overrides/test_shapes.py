"""What a batch of any shape shows of itself, what it refuses, and which type a result has."""

import contextlib
import copy
import io
import math
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from alone import batch, check_alone

import torchragged
from oracle import assert_close
from torchragged import RaggedBatch

SIZES = [(4, 6), (2, 4), (6, 2)]


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def windows(x):
    n, c, h, w = x.shape
    return x.view(n, c, h // 2, 2, w // 2, 2).permute(0, 2, 4, 3, 5, 1).reshape(-1, 4, c)


# Each view, how it prints, its ragged dimensions, and the dimension that holds the images.
VIEWS = {
    "tokens": (tokens, "[3, H*W, 4]", [1], 0),
    "flattened": (lambda x: x.flatten(2), "[3, 4, H*W]", [2], 0),
    "heads": (lambda x: tokens(x).unflatten(2, (2, 2)).transpose(1, 2), "[3, 2, H*W, 2]", [2], 0),
    "sequence first": (lambda x: x.flatten(2).permute(2, 0, 1), "[H*W, 3, 4]", [0], 1),
    "class token": (lambda x: torch.cat([tokens(x)[:, :1], tokens(x)], 1), "[3, L, 4]", [1], 0),
    "swapped sides": (lambda x: x.transpose(2, 3), "[3, 4, H, W]", [2, 3], 0),
    "one row": (lambda x: x[:, :, 0], "[3, 4, L]", [2], 0),
    "channels in rows": (lambda x: x.flatten(1, 2), "[3, 4*H, W]", [1, 2], 0),
    "split sides": (lambda x: x.unflatten(3, (-1, 2)), "[3, 4, H, W, 2]", [2, 3], 0),
    "empty items": (lambda x: x[:, :, 3:], "[3, 4, H, W]", [2, 3], 0),
}
each_view = pytest.mark.parametrize(
    ("view", "shown", "ragged", "batch_axis"), VIEWS.values(), ids=list(VIEWS)
)


@each_view
def test_what_a_view_shows(view, shown, ragged, batch_axis):
    x = batch(SIZES)
    y, alone = view(x), [view(image[None]) for image in x]
    assert repr(y).startswith(f"RaggedBatch({shown}, sizes=[")
    for dim in range(-y.dim(), y.dim()):
        assert y.lengths(dim).tolist() == [item.shape[dim] for item in alone]

    padded = y.to_padded(fill=math.inf)
    for canvas, item in zip(padded.split(1, batch_axis), alone, strict=True):
        corner = canvas[tuple(map(slice, item.shape))]
        assert torch.equal(corner, item)
        assert canvas.isinf().sum() == canvas.numel() - item.numel()
    assert all(padded.shape[dim] == y.lengths(dim).max() for dim in ragged)

    rows = [
        item.movedim(ragged, list(range(len(ragged)))).flatten(0, len(ragged) - 1) for item in alone
    ]
    assert y.offsets().diff().tolist() == [len(part) for part in rows]
    assert y.image_sizes.prod(1).tolist() == [len(part) for part in rows]
    assert torch.equal(y.values().flatten(), torch.cat(rows).flatten())


def test_what_was_a_batch_of_images_keeps_its_sizes():
    x = batch(SIZES)
    for y in x.flatten(2), tokens(x), x.flatten(1), x.permute(0, 2, 3, 1), x[:, 0]:
        assert torch.equal(y.image_sizes, x.image_sizes)
        assert torch.equal(y.offsets(), x.offsets())
    for y in x.flatten(2), tokens(x), x.flatten(1):
        assert torch.equal(y.values(), x.values())
        assert y.values().data_ptr() == x.data_ptr()


def test_a_height_of_one_flattens_away():
    x = batch(SIZES).mean(2, keepdim=True)
    for y in x.flatten(1, 2), x.reshape(3, -1, x.shape[3]):
        assert y.shape[1] == 4 and y.image_sizes.tolist() == [[1, 6], [1, 4], [1, 2]]
        assert torch.equal(y.mean(2), x.mean((2, 3)))


def test_windows_show_themselves():
    x = batch(SIZES)
    y, alone = windows(x), [windows(image[None]) for image in x]
    assert y.shape[0].tolist() == [18, 6, 9]
    assert y.lengths(0).tolist() == [6, 2, 3]
    assert torch.equal(y.values(), torch.cat(alone))
    assert y.to_padded().shape == (18, 4, 4)
    assert torch.equal(y.to_padded()[6:8], alone[1])
    with pytest.raises(NotImplementedError, match=r"len\(\) of a ragged dimension"):
        len(y)


def test_a_tensor_without_a_batch_axis_shows_itself():
    h, w = batch(SIZES).shape[2:]
    table = torch.ones(1, h, w, 1)
    assert repr(table).startswith("RaggedBatch([1, H, W, 1], sizes=[4x6, 2x4, 6x2]")
    assert table.shape[0] == 1
    assert table.lengths(2).tolist() == [6, 4, 2]
    assert table.to_padded().sum((1, 2, 3)).tolist() == [24, 8, 12]
    assert table.values().shape[0] == 44


def saved(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


OTHER_VIEWS = [windows, lambda x: torch.ones(*x.shape[2:]).cumsum(0), lambda x: x[:, :, 9:]]


@pytest.mark.parametrize("restore", [saved, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("view", [*[entry[0] for entry in VIEWS.values()], *OTHER_VIEWS])
def test_any_shape_is_saved(view, restore):
    x = view(batch(SIZES))
    y = restore(x)
    assert repr(y) == repr(x)
    assert torch.equal(y.to_padded(), x.to_padded())
    assert torch.equal(y + x, 2 * x)


def test_format_2_is_only_for_what_format_1_cannot_say():
    x = batch(SIZES)
    views = x, x[:, 0], tokens(x), x.flatten(1), x.flatten(2), x.mT, windows(x), x[:, :, 3:]
    assert [y.__reduce_ex__(2)[1][0] for y in views] == [1, 1, 1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (2, [4, 6, 2, 4, 6], "not a row of lengths"),
        (2, [4, 6, 2, 4, 6, -2], "not a row of lengths"),
        (2, [4, 6, 2, 4, 6, 3], "add up to 50 pixels"),
        (3, 10**9, "not a row of lengths"),
        (4, "N,a,0,0", "axes do not fit"),
        (4, "N,N,a,1,0", "axes do not fit"),
        (4, "N,,a,1,0", "axes do not fit"),
        (5, [4, 0], "constant is not"),
        (5, (0, 0), "wrong types"),
    ],
)
def test_a_corrupt_file_in_format_2(place, value, message):
    fields = list(batch(SIZES).mT.__reduce_ex__(2)[1])
    fields[place] = value
    with pytest.raises(ValueError, match=message):
        torchragged._rebuild_batch(*fields)


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("x.view(n, c, 4, 6)", NotImplementedError, r"\[3, 4, 4, 6\].* shape \[3, 4, H, W\]"),
        ("x.view(2, -1, h, w)", NotImplementedError, r"\[2, -1, Dim, Dim\].* \[3, 4, H, W\]"),
        ("x.view(n, c, h // 4, 4, w)", RuntimeError, r"\[3, 4, H, W\] cannot be .* image 1"),
        ("x.squeeze()", NotImplementedError, r"squeeze without a dimension.* \[3, 4, H, W\]"),
        ("x.squeeze(2)", NotImplementedError, "must be 1, but is 4 in image 0"),
        ("x.cumsum(0)", NotImplementedError, r"cumsum along dimension 0.* \[3, 4, H, W\]"),
        ("x[:, :, 3]", IndexError, "index 3 is out of range for dimension 2.* 2 long in image 1"),
        ("x[:, :, [0, 2], [1, 1]]", IndexError, "out of range in image 1"),
        ("x[:, [0, 1], [0, 1]]", NotImplementedError, "not one for each ragged dimension"),
        ("x.unfold(2, 3, 1)", RuntimeError, "3 or more along dimension 2, but image 1 has 2"),
        ("x.topk(3, 3)", RuntimeError, "3 or more along dimension 3, but image 2 has 2"),
        ("x[:, :, 3:].amax(2)", IndexError, "image 1 is empty"),
        ("torch.cat([x, x.mT], 2)", RuntimeError, "dimension 3, with 6 and 4 in image 0"),
        (
            "F.linear(x, torch.ones(2, 6).double())",
            NotImplementedError,
            "6 features.* image 1 is 4",
        ),
    ],
)
def test_a_refusal_says_why(line, error, message):
    x = batch(SIZES)
    with pytest.raises(error, match=message):
        eval(line, {"x": x, "torch": torch, "F": F, **dict(zip("nchw", x.shape))})


def test_linear_on_a_ragged_axis_of_one_length():
    check_alone(torch.nn.Linear(5, 2), batch([(4, 5), (2, 5), (1, 5)]))


@pytest.mark.parametrize("interpolation", ["linear", "lower", "higher", "nearest", "midpoint"])
@pytest.mark.parametrize("function", [torch.quantile, torch.nanquantile])
def test_quantiles_beside_nans(function, interpolation):
    x = batch(SIZES)
    x[x > 0.5] = math.nan
    x[:, :, :, 0] = math.nan
    for actual, image in zip(function(x, 0.4, 2, interpolation=interpolation), x):
        assert_close(actual, function(image, 0.4, 1, interpolation=interpolation))


@pytest.mark.parametrize("dim", [1, 2])
def test_gumbel_softmax_chooses_one_along_a_dimension(dim):
    x = batch(SIZES).requires_grad_()
    chosen = F.gumbel_softmax(x * 1e9, hard=True, dim=dim)
    assert torch.equal(chosen, (x == x.amax(dim, True)).double())
    soft, hard = [F.gumbel_softmax(x, 2, hard, dim=dim) for hard in (False, True)]
    assert_close(soft.sum(dim).values(), torch.ones_like(hard.sum(dim)).values())
    assert torch.autograd.grad((hard * x.detach()).sum(), x)[0].any()


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


both_modes = pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])


@both_modes
def test_sizes_do_not_divide_what_spans_the_batch(run):
    def channel_means(x):
        n, _, h, w = x.shape
        return x.sum((0, 2, 3)) / (n * h * w)

    with pytest.raises(RuntimeError, match=r"shape \[3\] spans the batch"):
        run(channel_means)(batch(SIZES, 3))


@both_modes
def test_sizes_divide_each_images_own_sum(run):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torchragged")
        check_alone(lambda x: x.sum((2, 3)) / x.shape[2:].numel(), batch(SIZES, 3), run=run)


@pytest.mark.parametrize(("channels", "warns"), [(3, True), (4, False)])
def test_rows_that_may_be_channels_get_a_warning(channels, warns):
    h = batch(SIZES, channels).shape[2]
    warning = pytest.warns(UserWarning, match="torchragged: .* 3 images of 3 channels")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with warning if warns else contextlib.nullcontext():
            assert (torch.ones(3) * h).tolist() == [4, 2, 6]


@both_modes
def test_the_order_of_operands_does_not_decide_a_type(run):
    def function(x):
        a, b = x.mean(2, keepdim=True), x[:, :, :1]
        return (a * b).sum(3), (b * a).sum(3), (a * a).sum(3), x.sum(2).sum(2), x.sum(3).amax(2)

    types = [type(y) for y in check_alone(function, batch(SIZES), run=run)]
    assert types == [RaggedBatch] * 2 + [torch.Tensor] * 3


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return (2 * x * grad).mT.contiguous().mT


@each_view
def test_a_function_may_return_its_gradient_held_in_another_way(view, shown, ragged, batch_axis):
    x = batch(SIZES).requires_grad_()
    (actual,) = torch.autograd.grad(Square.apply(view(x)).sum(), x)
    (expected,) = torch.autograd.grad(view(x).square().sum(), x)
    assert_close(actual.values(), expected.values())
