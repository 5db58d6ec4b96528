"""Products: random equations, errors, dtypes, counting, and how many calls they take."""

import random

import pytest
import torch
import torch.nn.functional as F
from alone import batch, check_alone
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from oracle import FLOAT_TYPES, TOLERANCE, assert_close
from torchragged import RaggedBatch
from torchragged._ops.products import item_products

SIZES = [(4, 6), (2, 4), (6, 2)]


def heads(x):
    return x.flatten(2).unflatten(1, (2, -1)).mT


def windows(x):
    n, c, h, w = x.shape
    return x.view(n, c, h // 2, 2, w // 2, 2).permute(0, 2, 4, 3, 5, 1).reshape(-1, 4, c)


PRODUCTS = {
    "attention": lambda x: (heads(x) @ heads(x).mT).softmax(-1) @ heads(x),
    "linear attention": lambda x: heads(x) @ (heads(x).mT @ heads(x)),
    "Gram": lambda x: torch.einsum("nchw,ndhw->ncd", x, x),
    "windows": lambda x: (windows(x) @ windows(x).mT).view(len(x), -1, 4, 4),
    "shared": lambda x: torch.einsum("nchw,dc->ndhw", x, x.new_ones(5, 4)),
    "baddbmm": lambda x: torch.baddbmm(x.flatten(2), x.flatten(2) @ x.flatten(2).mT, x.flatten(2)),
    "nothing summed": lambda x: torch.einsum("nchw,nc->nhwc", x, x.mean((2, 3))),
}
each_product = pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)


@pytest.mark.parametrize("seed", range(150))
def test_random_equations(seed):
    """h and w are the sides of one batch, and i and j those of another."""
    rng = random.Random(seed)
    count, lengths = rng.choice([1, 2, 3]), {"a": 2, "b": 3, "c": 1}
    sides = {name: [rng.randint(1, 4) for _ in range(count)] for name in "hwij"}
    terms, operands = [], []
    for place in range(rng.randint(1, 3)):
        channels = rng.sample("abc", rng.randint(0, 2))
        shape = [rng.choice([lengths[name]] * 4 + [1]) for name in channels]
        kind = rng.choice(["hw", "hw", "wh", "ij", "hj", "n", ""][: 7 if place else 5])
        if len(kind) == 2:
            sizes = list(zip(*[sides[name] for name in kind]))
            x = batch(sizes, torch.Size(shape).numel())
            operands.append(x.unflatten(1, shape) if shape else x[:, 0])
            names = ["n", *channels, *kind]
        else:
            operands.append(torch.randn([count] * len(kind) + shape, dtype=torch.float64))
            names = [*kind, *channels]
        terms.append(names)
    orders = [rng.sample(range(len(names)), len(names)) for names in terms]
    used = sorted({name for names in terms for name in names} - {"n"})
    output = "n" + "".join(rng.sample(used, rng.randint(0, len(used))))
    given = ["".join(names[k] for k in order) for names, order in zip(terms, orders)]
    shared = {k: operands[k] for k, names in enumerate(terms) if "n" not in names}

    def function(*batches):
        rest = iter(batches)
        tensors = [shared[k] if k in shared else next(rest) for k in range(len(terms))]
        permuted = [tensor.permute(order) for tensor, order in zip(tensors, orders)]
        return torch.einsum(f"{','.join(given)}->{output}", *permuted)

    check_alone(function, *[x for k, x in enumerate(operands) if k not in shared])


@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@each_product
def test_dtypes(backend, product, dtype):
    x = batch(SIZES).to(dtype).double() / 2
    check_alone(product, x, device=backend.device, dtype=dtype)


def test_integers():
    x = (batch(SIZES) * 2**20).long()
    check_alone(lambda x: (x @ x.mT, torch.einsum("nchw,ndiw->ncd", x, x)), x)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@each_product
def test_autocast_gives_the_dense_dtype(product, device):
    x = batch(SIZES, dtype=torch.float32).to(device).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        result, alone = product(x), product(x[0][None])
    assert result.dtype == alone.dtype
    assert_close(result[0], alone[0], TOLERANCE[torch.bfloat16])
    assert torch.autograd.grad(result.sum(), x)[0].dtype == torch.float32


@each_product
def test_flops_are_those_of_the_images_alone(product):
    def count(x):
        with FlopCounterMode(display=False) as counter:
            product(x.detach().requires_grad_()).sum().backward()
        return counter.get_total_flops()

    x = batch(SIZES)
    assert count(x) == sum(count(image[None]) for image in x)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__.partition(".")[0])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "calls"),
    [("windows", ["bmm"]), ("shared", ["bmm"]), ("attention", ["item_products"] * 2)],
)
def test_calls(name, calls):
    x = batch(SIZES)
    with Calls() as seen:
        PRODUCTS[name](x)
    assert [name for name in seen.names if name in ("bmm", "mm", "item_products")] == calls


@pytest.mark.parametrize("dim", [2, 3])
def test_second_derivatives(dim):
    x = batch([(2, 2), (1, 3)])

    def function(values):
        q = heads(RaggedBatch.from_packed(values, x.image_sizes))
        return ((q @ q.mT).softmax(dim) @ q).values()

    assert torch.autograd.gradgradcheck(function, x.values().requires_grad_())


def test_opcheck():
    sizes = torch.tensor([[3], [0], [2]])
    a, b = (torch.randn(5, n, dtype=torch.float64, requires_grad=True) for n in (2, 4))
    arguments = a, b, sizes, sizes, sizes[:, :0], [0, 1], [0, 2], [1, 2], [3, 2, 4]
    torch.library.opcheck(torch.ops.torchragged.item_products, arguments)
    lines = torch.tensor([[1, 3, 1], [2, 0, 1], [1, 1, 2]])
    torch.library.opcheck(torch.ops.torchragged.item_softmax, (a, lines))
    with pytest.raises(RuntimeError, match="do not add up to 4 rows"):
        item_products(a[:4], *arguments[1:])


def test_a_nan_stays_in_its_image():
    images = list(batch(SIZES).clone())
    images[1][0, 0, 0] = torch.nan
    result = PRODUCTS["attention"](RaggedBatch.from_images(images))
    assert [bool(item.isnan().any()) for item in result] == [False, True, False]


def test_a_sum_over_the_images_spans_the_batch():
    x, mixing = batch(SIZES), torch.randn(3, 2, dtype=torch.float64)
    pixels = x.values()
    assert_close(torch.einsum("nchw,ndhw->cd", x, x), pixels.T @ pixels)
    assert_close(torch.einsum("nchw,nchw", x, x), pixels.square().sum())
    assert_close(torch.einsum("nchw,nm->mc", x, mixing), mixing.T @ x.sum((2, 3)))


def test_a_plain_tensor_of_all_windows():
    p = windows(batch(SIZES))
    rows = torch.randn(int(p.lengths(0).sum()), 4, 3, dtype=torch.float64)
    assert_close(torch.cat((p @ rows)._items()), torch.cat(p._items()) @ rows)


def test_a_write_to_a_view_from_einsum_reaches_its_source():
    def function(x):
        scores, moved = x @ x.mT, x * 1
        torch.einsum("ncii->nci", scores).zero_()
        torch.einsum("nchw->nwch", moved).mul_(2)
        return scores, moved

    check_alone(function, batch(SIZES))


def test_baddbmm_ignores_its_input_at_beta_zero():
    def function(x):
        t = x.flatten(2)
        return torch.baddbmm(t.new_full((1, 1, 1), torch.nan), t.mT, t, beta=0)

    check_alone(function, batch(SIZES))


@pytest.mark.gpu
@each_product
def test_nothing_waits_for_the_card(product):
    x = batch(SIZES, dtype=torch.float32).cuda().requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        product(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    twin = x.detach().cpu().requires_grad_()
    product(twin).sum().backward()
    assert_close(x.grad.values(), twin.grad.values())


MISTAKES = {
    "x @ y.mT": "dimension 3 of .* dimension 2 of .* for image 1 they are 4 and 5 long",
    "torch.bmm(t.mT, y.flatten(2).mT)": "bmm: .* for image 1 they are 8 and 10 long",
    "torch.einsum('nchw,nchw->nc', x, y)": "einsum: .* for image 1 they are 4 and 5 long",
    "torch.einsum('ncii->nc', x)": "for image 0 they are 4 and 6 long",
    "x @ torch.ones(6, 2).double()": "for image 1 they are 6 and 4 long",
    "x[..., :1] @ x": "for image 0 they are",
    "torch.baddbmm(y.flatten(2), t.mT @ t, t.mT)": "for image 1 they are 10 and 8 long",
    "torch.baddbmm(torch.ones(3), t.mT, t)": "they are 3 and 4 long",
    "t.mT @ t[1:]": "batches of 3 and 2 images",
    "t @ torch.ones(2, 4, 4).double()": "operand for 2 images, but there are 3",
    "torch.bmm(t, torch.ones(1, 4, 4).double())": "operand for 1 images, but there are 3",
    "t @ torch.ones(3, 5, 4).double()": "dimension 2 of .* does not match dimension 1",
    "torch.ones(3, 4, 5).double() @ t.mT": r"dimension 2 of \[3, 4, 5\] does not match",
    "torch.bmm(x, x.mT)": "bmm takes 3 and 3 dimensions, but got 4 and 4",
    "t.mT @ t.float()": "dtypes torch.float64 and torch.float32",
    "x.flatten(1) @ x.flatten(1).T": "pairs each image with the others.*per_image",
    "torch.einsum('nchw->chw', x)": "over the images.*per_image",
    "torch.einsum('nch,nch', x, x)": "does not fit an operand of 4",
    "torch.einsum('nchw->nk', x)": "must be an operand's",
    "torch.einsum('nchw,nc', x)": "names 2 operands",
    "torch.einsum('nc.w', x)": "only letters",
    "heads(x).flatten(0, 1) @ heads(x).transpose(0, 1).flatten(0, 1).mT": "different orders",
    "torch.einsum('rc,rc->r', *[z.permute(2, 0, 3, 1).flatten(0, 2) for z in (x, x.mT)])": "orders",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_mistakes_name_their_cause(line):
    x, y = batch(SIZES), batch([(4, 6), (2, 5), (6, 2)])
    with pytest.raises(RuntimeError, match=MISTAKES[line]):
        eval(line, {**globals(), "x": x, "y": y, "t": x.flatten(2).mT})


def test_a_compiled_product_checks_the_lengths_of_each_batch():
    torch.compiler.reset()
    product = torch.compile(lambda x, y: x @ y.mT, backend="aot_eager", fullgraph=True)
    x = batch(SIZES)
    assert_close(product(x, batch([(1, 6), (7, 4), (3, 2)]) * 0).values().sum(), torch.zeros(()))
    with pytest.raises(RuntimeError, match="for image 1 they are 4 and 5 long"):
        product(x, batch([(4, 6), (2, 5), (6, 2)]))


@pytest.mark.parametrize("mode", ["nearest", "area"])
def test_antialias_needs_a_mode_that_has_it(mode):
    with pytest.raises(ValueError, match="antialias"):
        F.interpolate(batch(SIZES), 2, mode=mode, antialias=True)
