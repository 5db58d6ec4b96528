"""The forms in which programs call grid_sample, affine_grid and RoIAlign, and read keypoints."""

import pytest
import torch
import torch.nn.functional as F
from alone import SIZES, batch, check_alone
from ops.test_sample import boxes_in, grids, points, sampler, volumes
from torch._dynamo.testing import CompileCounterWithBackend
from torchvision.ops import RoIAlign, roi_align
from torchvision.transforms import v2

import torchragged
from oracle import assert_close
from torchragged import RaggedBatch, coordinates
from torchragged.nn import Resize

sample = sampler()
on_each_device = pytest.mark.parametrize("device", ["cpu", "cuda"])


def warp(x, flow):
    _, _, h, w = x.shape
    moved = coordinates(x) + flow
    grid = torch.stack([2 * moved[:, 0] / (w - 1) - 1, 2 * moved[:, 1] / (h - 1) - 1], -1)
    return F.grid_sample(x, grid, padding_mode="border", align_corners=True)


def in_groups(x, grid):
    n, c, h, w = x.shape
    both = torch.stack([grid, grid.flip(-1)], 1).flatten(0, 1)
    return sample(x.reshape(n * 2, c // 2, h, w), both).unflatten(0, (n, 2))


def soft_argmax(x):
    weights = x.flatten(2).softmax(2)
    return (weights[:, :, None] * coordinates(x, normalized=True).flatten(2)[:, None]).sum(3)


def turned(x, theta):
    return sample(x, F.affine_grid(theta, x.size(), align_corners=False))


def on_a_new_canvas(x, theta):
    n, c, h, _ = x.shape
    return sample(x, F.affine_grid(theta, [n, c, 2 * h, 3], align_corners=False))


def ragged_grid():
    return grids([(3, 4), (1, 1), (2, 6)])


# A function, and what makes its operands.
FORMS = {
    "a plain grid": (sample, lambda: (batch(), points(3, 2, 5, 2))),
    "a plain input": (sample, lambda: (torch.randn(3, 2, 4, 5).double(), ragged_grid())),
    "a plain volume": (
        lambda x, g: sample(x, g.movedim(1, -1)),
        lambda: (torch.randn(4, 2, 3, 4, 5).double(), volumes()),
    ),
    "keypoints in a row": (
        lambda x, g: sample(x, g.flatten(1, 2).unsqueeze(1)).squeeze(2),
        lambda: (batch(), ragged_grid()),
    ),
    "several for each point": (
        lambda x, g: sample(x, torch.stack([g.flatten(1, 2), -g.flatten(1, 2)], 2)),
        lambda: (batch(), ragged_grid()),
    ),
    "swapped sides": (
        lambda x, g: sample(x.transpose(2, 3), g.transpose(1, 2)),
        lambda: (batch(), ragged_grid()),
    ),
    "groups, a plain grid": (in_groups, lambda: (batch(), points(3, 2, 5, 2))),
    "groups, a ragged grid": (in_groups, lambda: (batch(), ragged_grid())),
    "a write to the result": (lambda x, g: sample(x, g).mul_(2), lambda: (batch(), ragged_grid())),
    "a view of the result": (
        lambda x, g: sample(x, g).view(len(x), -1),
        lambda: (batch(), points(3, 2, 5, 2)),
    ),
    "torch's own function": (
        lambda x, g: torch.grid_sampler(x, g, 2, 1, True),
        lambda: (batch(), ragged_grid()),
    ),
    "flow": (warp, lambda: (batch(), batch(channels=2))),
    "CoordConv": (lambda x: torch.cat([x, coordinates(x, normalized=True)], 1), lambda: (batch(),)),
    "soft argmax": (soft_argmax, lambda: (batch(),)),
    "channels last": (lambda x: coordinates(x.movedim(1, 3), dims=(1, 2)), lambda: (batch(),)),
    "tokens": (lambda x: coordinates(x.flatten(2).mT, dims=[1]), lambda: (batch(),)),
    "a spatial transformer": (turned, lambda: (batch(), torch.randn(3, 2, 3).double())),
    # The least of this shape's sizes is C for one image, H for another and W for the third.
    "sides shorter than N and C": (
        turned,
        lambda: (batch([(5, 7), (1, 4), (9, 2)]), torch.randn(3, 2, 3).double()),
    ),
    "a new canvas": (on_a_new_canvas, lambda: (batch(), torch.randn(3, 2, 3).double())),
    "a turned volume": (turned, lambda: (volumes(), torch.randn(4, 3, 4).double())),
}


@on_each_device
@pytest.mark.parametrize("count", [None, 1])
@pytest.mark.parametrize("name", FORMS)
def test_form(name, count, device):
    function, operands = FORMS[name]
    check_alone(function, *[operand[:count] for operand in operands()], device=device)


def test_a_table_is_sampled_for_each_image():
    table, theta = torch.randn(1, 4, 3, 3).double(), torch.randn(1, 2, 3).double()

    def function(x):
        return x + sample(table, F.affine_grid(theta, (1, *x.shape[1:]), align_corners=False))

    check_alone(function, batch())


def test_coordinates_of_masks():
    masks = batch()[:, 0] > 0
    assert coordinates(masks).dtype == torch.float32
    assert torch.equal(coordinates(masks), coordinates(batch().float()))


def test_results_are_plain_where_the_grid_is():
    assert type(sample(batch(), points(3, 2, 5, 2))) is torch.Tensor
    assert type(sample(torch.ones(3, 1, 2, 2).double(), ragged_grid())) is RaggedBatch


def test_autocast_gives_torchs_dtypes():
    x, theta = batch(dtype=torch.bfloat16), torch.randn(3, 2, 3)
    with torch.autocast("cpu"):
        results = [
            (
                sample(own, points(3, 2, 2, 2).float()),
                F.affine_grid(theta, own.shape, False),
                roi_align(own, boxes_in(SIZES, 4).float(), 2),
            )
            for own in (x, x.to_padded())
        ]
    assert [y.dtype for y in results[0]] == [y.dtype for y in results[1]]


def test_the_default_alignment_warns():
    with pytest.warns(UserWarning, match="torchragged.*align_corners=False"):
        actual = F.grid_sample(x := batch(), grid := points(3, 1, 2, 2))
    assert torch.equal(actual, sample(x, grid))


@pytest.mark.hardware  # The stand-in cannot load torchvision's library.
@on_each_device
def test_boxes_in_a_list(device):
    x, layer = batch(), RoIAlign((2, 3), 0.5, 2, aligned=True)
    boxes = [boxes_in([size], count)[:, 1:] for size, count in zip(SIZES, (2, 0, 3))]
    expected = torch.cat([layer(image[None], [own]) for image, own in zip(x, boxes)])
    assert_close(layer(x.to(device), [own.to(device) for own in boxes]), expected)


REFUSED = {
    "sample(x, points(2, 1, 1, 2))": (RuntimeError, "for 2 images, but there are 3"),
    "sample(x, grids())": (RuntimeError, "3 and 5 images"),
    "sample(torch.ones(1, 1, 2, 2).double(), ragged_grid())": (RuntimeError, "for 1 images"),
    "sample(x, points(3, 1, 1, 3))": (RuntimeError, "grid must end in 2"),
    "sample(x, x)": (NotImplementedError, "takes 2 features"),
    "sample(x, points(3, 1, 2))": (RuntimeError, "they have 4 and 3"),
    "sample(x, points(3, 1, 1, 2).float())": (RuntimeError, "the grid has torch.float32"),
    "sample(x.long(), points(3, 1, 1, 2).long())": (RuntimeError, "expected dtype float32"),
    "sample(x[:, :, 4:], points(3, 1, 1, 2))": (RuntimeError, "image 1 is empty"),
    "sample(x.movedim(1, 3), points(3, 1, 1, 2))": (NotImplementedError, "H, W"),
    "sampler('bicubic')(volumes(), points(4, 1, 1, 1, 3))": (RuntimeError, "no volumes"),
    "sampler('cubic')(x, points(3, 1, 1, 2))": (ValueError, "unknown mode"),
    "F.affine_grid(torch.ones(2, 2, 3), x.shape, False)": (ValueError, r"not \[2, 2, 3\]"),
    "roi_align(x, torch.tensor([[3.0, 0, 0, 1, 1]]), 2)": (RuntimeError, "box 0 is for image 3"),
    "roi_align(x, torch.tensor([[-1.0, 0, 0, 1, 1]]), 2)": (RuntimeError, "is for image -1"),
    "roi_align(x, torch.zeros(1, 5), 0)": (RuntimeError, "output size must be"),
    "roi_align(x, torch.zeros(9, 5), 2**15)": (RuntimeError, "more than 2000000000 bins"),
    "coordinates(x, indexing='yx')": (ValueError, "'xy' or 'ij'"),
    "coordinates(x, normalized=True, dtype=torch.int64)": (ValueError, "floating-point"),
    "coordinates(x, dims=(0, 2))": (NotImplementedError, "along dimension 0"),
    "coordinates(x.transpose(0, 1))": (NotImplementedError, "dimension 0 is not N"),
    "coordinates(torch.ones(3, 4))": (ValueError, "1 to 3 dimensions"),
}


@pytest.mark.parametrize("line", REFUSED)
def test_bad_input(line):
    with pytest.raises(REFUSED[line][0], match=REFUSED[line][1]):
        eval(line, globals(), {"x": batch()})


def by_image(x, ys, xs):
    return x[torch.arange(len(x), device=ys.device)[:, None], :, ys, xs]


def by_gather(x, ys, xs):
    index = ys * x.shape[3] + xs
    return x.flatten(2).gather(2, index[:, None].expand(-1, x.shape[1], -1))


def by_token(x, ys, xs):
    index = ys * x.shape[3] + xs
    return x.flatten(2).mT.gather(1, index[..., None].expand(-1, -1, x.shape[1]))


def by_head(x, ys, xs):
    index = torch.stack([ys * x.shape[3] + xs, xs], 1)
    return x.flatten(2).unflatten(1, (2, 2)).gather(3, index[:, :, None].expand(-1, -1, 2, -1))


def by_first_channels(x, ys, xs):
    return x.flatten(2).gather(2, xs[:, None].expand(-1, 2, -1))


def by_peaks(x, ys, xs):
    peaks = x[:, 0].flatten(1).topk(3).indices
    return by_image(x, peaks // x.shape[3], peaks % x.shape[3])


def keypoints():
    columns = [[torch.randint(side, (6,)) for side in size] for size in SIZES]
    return [torch.stack(column) for column in zip(*columns)]


@on_each_device
@pytest.mark.parametrize(
    "read", [by_image, by_gather, by_token, by_head, by_first_channels, by_peaks]
)
def test_keypoints(read, device):
    check_alone(read, batch(), *keypoints(), device=device)


@on_each_device
def test_keypoints_in_one_list(device):
    x, (ys, xs) = batch().to(device), keypoints()
    owners = torch.tensor([2, 0, 2, 1])
    ys, xs = ys[owners, torch.arange(4)], xs[owners, torch.arange(4)] - 4
    expected = torch.stack([x[int(n)][:, y, z] for n, y, z in zip(owners, ys, xs)])
    assert_close(x[owners.to(device), :, ys.to(device), xs.to(device)], expected)
    assert_close(x[2, :, ys, xs], x[2][:, ys, xs])


@pytest.mark.parametrize(("y", "x"), [(4, 0), (0, 4), (-5, 0), (0, -5), (2**62, 0)])
def test_a_keypoint_outside_its_image_reads_no_neighbour(y, x):
    images, (ys, xs) = batch(), keypoints()
    ys[1, 2], xs[1, 2] = y, x
    with pytest.raises(IndexError, match="out of range in image 1"):
        by_image(images, ys, xs)
    with pytest.raises(IndexError, match="out of bounds"):
        images[1, :, ys[1], xs[1]]
    for outside in -1, 16:
        with pytest.raises(RuntimeError, match="out of bounds"):
            images.flatten(2).gather(2, torch.tensor([0, outside, 0]).view(3, 1, 1).expand(3, 4, 1))


class Everything(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fit = Resize(6, max_size=11, multiple_of=2)
        self.square, self.theirs = Resize((3, 3), interpolation="bicubic"), v2.Resize((4, 3))

    def forward(self, x, theta, grid, boxes):
        y = turned(self.fit(x), theta)
        y = warp(y, y[:, :2])
        ys, xs = (grid.detach().flatten(1, 2).abs() * 1.4).long().unbind(2)
        read = by_image(x, ys, xs), by_gather(x, ys, xs), self.fit(x.new_ones(3, 2, 4, 5))
        pixels = (x.detach().abs() * 60).to(torch.uint8)
        resized = self.square(x), self.theirs(x), self.fit(pixels), self.fit(pixels[:, 0])
        return (
            y,
            sample(y, grid),
            roi_align(y, boxes, 2),
            sample(resized[0], y.movedim(1, 3)[..., :2]),
            *resized,
            *read,
        )


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_one_graph_serves_every_batch(compiler):
    torch.compiler.reset()
    model, counter = Everything(), CompileCounterWithBackend(compiler)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for sizes in [(5, 7), (4, 3), (9, 6)], [(8, 11), (4, 5), (7, 7)]:
        inputs = batch(sizes), torch.randn(3, 2, 3).double(), points(3, 2, 2, 2)
        for tensor in inputs:
            tensor.requires_grad_()
        results = []
        for run in compiled, model:
            outputs = run(*inputs, boxes_in(sizes, 5))
            total = sum(y.square().sum() for y in outputs if y.requires_grad)
            results.append([*outputs, *torch.autograd.grad(total, inputs)])
        for actual, expected in zip(*results, strict=True):
            assert type(actual) is type(expected)
            for one, other in zip(actual, expected, strict=True):
                assert_close(one, other)
    assert counter.frame_count == 1


def test_adapt_and_fuse_keep_the_results():
    model = (
        torch.nn.Sequential(Resize(6), torch.nn.Conv2d(4, 2, 3), torch.nn.ReLU()).double().eval()
    )
    x = batch()
    for wrapped in torchragged.adapt(model), torchragged.fuse(model):
        assert_close(wrapped(x).values(), model(x).values())
