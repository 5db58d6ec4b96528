"""Patches, Fourier transforms, scatters, masks and small matrices, against each image alone.

The names in each line are those of expressions.py.
"""

import pytest
import torch
import torch.nn.functional as F
from alone import batch, check_alone
from expressions import check_line, evaluate_refused

from torchragged import RaggedBatch

PATCHES = """
F.unfold(x, 3), F.unfold(x, (2, 3), 1, (0, 2), (3, 2)), F.unfold(x, 2, dilation=(3, 2), stride=4)
F.unfold(k[:, None].double(), 1), F.unfold(x.mT, 3, padding=1).mT, F.unfold(x[:, :2], 4, stride=3)
F.fold(F.unfold(x, 3, 1, 1, 2), (h, w), 3, 1, 1, 2)
F.fold(x.flatten(2), (h * 2, w * 2), 2, stride=2)
F.fold(kernel.flatten(1)[:, :12].T[:, :4] @ x.flatten(2), (h + 2, w + 1), (3, 2))
F.fold(F.unfold(x.view(n * 2, 2, h, w), 2), x.shape[2:], 2).view(n, 4, h, w)
F.fold(F.unfold(x[..., :4, :3], 2), (4, 3), 2)
F.conv2d(x.view(1, -1, h, w), s.view(-1, 1, 1, 1) * kernel[0, 0], groups=n * 4).view(n, 4, -1)
F.conv2d(x.view(1, -1, h, w), own, s.flatten(), (2, 1), (1, 2), (1, 2), n).view(n, 4, -1)
F.conv2d(x.view(1, -1, h, w), own[:, :2], padding="same", groups=n * 2).view(n, 4, h, w)
F.conv1d(x.reshape(1, n * 4, h * w), own[..., 0], stride=2, groups=n).view(n, 4, -1)
F.conv3d(x.view(1, n * 2, 2, h, w), own[:, :2, None], groups=n).view(n, 4, -1)
"""
FOURIER = """
parts(fft.fft2(x)), parts(fft.ifft2(torch.complex(x, y), norm="ortho")), parts(fft.rfft2(x))
fft.irfft2(fft.rfft2(x, norm="forward") * c, s=x.shape[-2:]), fft.irfft2(torch.complex(x, y))
parts(fft.fft(x)), parts(fft.rfft(x, dim=2)), parts(fft.ifft(x, dim=1)), fft.irfft(x, 5, 1)
parts(fft.fftn(x, dim=(1, 2, 3))), parts(fft.rfftn(x, dim=(3, 1))), fft.irfftn(x, (3, h), (1, 2))
parts(fft.rfft2(x, (2 * h, w - 1))), fft.irfft2(torch.complex(x, y), (h - 1, w + 3), norm="ortho")
parts(fft.fft2(x, (6, 5))), parts(fft.rfftn(x, (-1, 6))), fft.irfft2(x, (3, 3))
parts(fft.fft2(x.permute(0, 2, 3, 1), dim=(1, 2))), parts(fft.fft2(x.flatten(2).mT))
fft.fft2(x.mT).abs()
parts(fft.rfft2(x) * fft.rfft2(kernel[0], (h, w)).conj()), fft.irfft2(s, (h, w)) + x
fft.fftshift(x, (-2, -1)), fft.ifftshift(x, dim=(1, 3)), fft.fftshift(fft.fft2(x), 2).real
fft.fft2(y).imag
"""
SCATTERS = """
x.new_zeros(n, 4).scatter_add(1, k.flatten(1), m.flatten(1)), s.flatten(1).gather(1, k.flatten(1))
(z := s.flatten(1) * 1).scatter_add_(1, k.flatten(1), m.flatten(1)) * 1, z
(s.flatten(1) * 1).scatter_reduce_(1, k.flatten(1), m.flatten(1), "amax", include_self=False)
x.new_zeros(n, 5, 4).scatter_reduce(1, k.view(n, -1, 1).expand(-1, -1, 4), x.flatten(2).mT, "mean")
k.new_zeros(n, 6).scatter_(1, k.flatten(1), 1), (x * 1).scatter_add_(1, k[:, None], m)
(x * 1).flatten(2).scatter_add_(2, k.view(n, 1, -1).expand(-1, 4, -1), y.flatten(2))
x.index_add(1, pair, y[:, :2], alpha=2), (x * 1).index_copy_(3, pair, y[..., 1:3])
x.index_fill(2, pair - 1, 5), (x * 1).index_fill_(1, pair, c.sum())
"""
MASKS = """
put(x, x > 0, lambda chosen: chosen * 2), put(x.movedim(1, -1), k > 1, lambda chosen: c.flatten())
put(x.movedim(1, -1), (k > 1, 2), lambda chosen: chosen.sin()), put(x.mT, y.mT > 0, torch.exp)
put(x.movedim(1, -1), (k > 1, slice(1, 3)), lambda chosen: 7)
put(x, (y > 0, ...), lambda chosen: 0)
x.masked_scatter(m > 0, y.masked_select(m > 0)), (x * 1).masked_scatter_(y > 0, y[y > 0])
kernel[:, :, 0, 0][k, k.flip(2)], kernel[k, 3 - k, :, 1:], kernel[k, ...]
torch.isin(k, pair), torch.bucketize(x.detach(), c.flatten().sort().values)
"""
MATRICES = """
torch.linalg.inv(a), torch.linalg.det(a), torch.linalg.slogdet(a), a.inverse()
torch.linalg.svdvals(a)
torch.linalg.solve(a, a.mT + 1), torch.linalg.solve(a, a[..., 0].sin())
torch.linalg.solve(kernel[0, 0, :2], a)
torch.linalg.cholesky(a @ a.mT), torch.linalg.eigvalsh(a @ a.mT), torch.linalg.pinv(a)
torch.linalg.matrix_exp(a)
torch.cross(x[:, :3], y[:, 1:], dim=1)
torch.linalg.cross(x[:, :3].movedim(1, -1), c.flatten()[None, None, None, :3])
"""
OTHERS = """
F.kl_div(x.log_softmax(1), y.softmax(1), reduction="none")
F.kl_div(x, s, reduction="none", log_target=True)
x.flatten(1).aminmax(dim=1), x.aminmax(dim=3, keepdim=True), x.flatten(2).median(2)
x.quantile(0.3, 2)
x.where(x < 1, math.nan).flatten(1).nanquantile(0.7, 1, True)
x.quantile(0.4, 1, interpolation="lower")
"""
LINES = "".join([PATCHES, FOURIER, SCATTERS, MASKS, MATRICES, OTHERS]).split("\n")
LINES = [line for line in LINES if line]
PRELUDE = {
    "fft": "fft = torch.fft; parts = lambda z: torch.view_as_real(z.resolve_conj())",
    "own": "own = (s[..., None] * kernel).flatten(0, 1)",
    "pair": "pair = torch.tensor([2, 0], device=x.device)",
    "linalg": "a = x.movedim(1, -1).unflatten(3, (2, 2)) / 9 + torch.eye(2, device=x.device)",
    "put(": "def put(x, index, value): x = x * 1; x[index] = value(x[index]); return x",
}


def check(line, device="cpu", run=None):
    steps = [statement for name, statement in PRELUDE.items() if name in line]
    check_line("\n  ".join([*steps, "_ = None", f"return {line}"]), device, run)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("line", LINES)
def test_each_image_gets_what_it_gets_alone(backend, line):
    check(line, backend.device)


def whole_graph(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


QUICK = [PATCHES.splitlines()[3], FOURIER.splitlines()[2], SCATTERS.splitlines()[2]]


@pytest.mark.parametrize(
    "line",
    [line if line in QUICK else pytest.param(line, marks=pytest.mark.slow) for line in LINES],
)
def test_compiled(line):
    check(line, run=whole_graph)


@pytest.mark.parametrize("seed", range(25))
def test_any_window_unfolds_and_folds(seed):
    torch.manual_seed(seed)
    kernel, dilation, stride = (torch.randint(1, most, (2,)).tolist() for most in (6, 4, 7))
    window = kernel, dilation, torch.randint(3, (2,)).tolist(), stride
    sizes = torch.randint(13, 20, (1 + seed % 3, 2)).tolist()

    def both(x):
        columns = F.unfold(x, *window)
        return columns, F.fold(columns.sin(), x.shape[2:], *window)

    check_alone(both, batch(sizes, 1 + seed % 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fft.irfft2(torch.fft.rfft2(x) ** 2, [side + 1 for side in x.shape[2:]]),
        lambda x: F.fold(F.unfold(x, 2) ** 2, x.shape[2:], 2),
        lambda x: F.conv2d(x.view(1, 2, *x.shape[2:]), x.mean((1, 2, 3), True) ** 2, groups=2),
    ],
)
def test_second_derivatives(function):
    sizes = [(3, 4), (2, 3)]
    values = torch.randn(18, 1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda values: function(RaggedBatch.from_packed(values, sizes)).values(), values
    )


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.float32, torch.complex64])
def test_transforms_have_the_dtypes_of_torch(dtype):
    x = RaggedBatch.from_images([torch.randint(9, (2, 3, w)).to(dtype) for w in (4, 5)])
    for transform in (torch.fft.fft2, torch.fft.irfft2):
        for ours, image in zip(transform(x), x):
            torch.testing.assert_close(ours, transform(image))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_transform_under_autocast(dtype):
    x = batch(dtype=dtype)
    with torch.autocast("cpu", dtype):
        for ours, image in zip(torch.fft.rfft2(x), x):
            torch.testing.assert_close(ours, torch.fft.rfft2(image))


@pytest.mark.slow
def test_inductor_compiles_one_graph_for_all_batches():
    def function(x):
        n, c, h, w = x.shape
        x = torch.fft.irfft2(torch.fft.rfft2(x) * 2, s=(h, w))
        x = F.fold(F.unfold(x, 2).sin(), (h, w), 2)
        bins = x.new_zeros(n, 2).scatter_add_(1, (x > 0).long().flatten(1), x.flatten(1))
        kernels = x.mean((2, 3)).view(n * c, 1, 1, 1)
        return bins, F.conv2d(x.view(1, n * c, h, w), kernels, groups=n * c).view(n, c, h, w)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True)
    check_alone(function, batch(), run=lambda _: compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        check_alone(
            function, batch([(3, 8), (6, 2), (4, 5), (7, 7), (2, 3)]), run=lambda _: compiled
        )


def test_a_constant_length_gives_a_plain_tensor():
    x = batch()
    assert type(torch.fft.rfft2(x, (4, 6))) is torch.Tensor
    assert torch.fft.fftn(x, dim=(1, 2)).shape[1] == 4


REFUSALS = {
    "torch.fft.fftn(x)": "fftn along dimension 0, which holds the images",
    "torch.fft.fftshift(x)": r"without dim=\(-2, -1\).*reorder the images",
    "torch.fft.fft(x[..., 4:])": "fft: image 1 has a length of 0",
    "torch.fft.rfft2(torch.fft.fft2(x))": "expects a real input",
    "F.unfold(x, 5)": "unfold with this kernel: image 1, which is 4x4 here, is too small",
    "F.unfold(x, 2, stride=0)": "must be positive",
    "F.unfold(x, (h, 1))": "needs one number",
    "F.unfold(x[:, 0], 2)": r"anything but \[N, C, H, W\]",
    "F.fold(x.flatten(2), (h, w), 2)": "image 0 has room for 24 patches, but it has 35",
    "F.fold(x.flatten(2), (h, w), 3, padding=1)": "no multiple of the kernel's 9 taps",
    "torch.zeros(2, 4).scatter_(1, x.long().flatten(1), 1)": "for 2 images, but there are 3",
    "torch.zeros(3, 4).scatter_(1, x.long().flatten(1) * 0 + 4, 1)": "out of bounds",
    "x.index_add(1, torch.tensor([0]), x)": "does not fit the index and image 0",
    "torch.linalg.inv(x)": "along dimension 2, which is ragged",
    "x.unique(dim=1)": "unique along a dimension is not supported",
    "torch.ones(1, h, w).unique()": "without a batch axis",
}


@pytest.mark.parametrize("line", REFUSALS)
def test_refusals_name_their_cause(line):
    with pytest.raises(RuntimeError, match=REFUSALS[line]):
        evaluate_refused(line)
