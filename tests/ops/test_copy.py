import math
import random

import pytest
import torch

from torchragged import _C, RaggedBatch
from torchragged._ops.copy import strided_copy

TYPES = [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def row(source, result):
    """The plan's row that copies one view of a buffer to a view, of the same shape, of another."""
    return [[0, *source.shape], *([v.storage_offset(), *v.stride()] for v in (source, result))]


def flipped(plan_row, loop, side):
    extents, fields = plan_row[0], plan_row[side]
    fields[0] += (extents[1 + loop] - 1) * fields[1 + loop]
    fields[1 + loop] *= -1


def places(extents, fields):
    place = torch.tensor(fields[0])
    for extent, stride in zip(extents[1:], fields[1:], strict=True):
        place = place[..., None] + torch.arange(extent) * stride
    return place.flatten()


def expected(sources, plans, size):
    result = sources[0].new_zeros(size)
    for source, plan in zip(sources, plans, strict=True):
        for extents, read, written in plan.tolist():
            result[places(extents, written)] = source.flatten()[places(extents, read)]
    return result


def noise(size, dtype):
    if dtype == torch.bool:
        return torch.rand(size) < 0.5
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(size, dtype=dtype)
    return torch.randint(1, 256, (size,), dtype=dtype)


def check(backend, sources, plans, size):
    result = strided_copy([source.to(backend.device) for source in sources], plans, size)
    assert result.dtype == sources[0].dtype
    assert torch.equal(result.cpu(), expected(sources, plans, size))


def plan_of(shapes, rearrange):
    """For images of these shapes, laid end to end: the plan, and the size of each buffer."""
    rows, read, written = [], 0, 0
    for shape in shapes:
        view = rearrange(torch.empty(read + math.prod(shape), device="meta")[read:].view(shape))
        target = torch.empty(written + view.numel(), device="meta")[written:].view(view.shape)
        rows.append(row(view, target))
        read, written = read + math.prod(shape), written + view.numel()
    return torch.tensor(rows), read, written


def squares(x, side):
    return x.unflatten(1, (-1, side)).unflatten(0, (-1, side))


# From an [H, W, C] image to a view of it, which is copied in order.
IDIOMS = {
    "same": lambda x: x,
    "swap sides": lambda x: x.transpose(0, 1),
    "windows": lambda x: squares(x, 2).transpose(1, 2),
    "crop": lambda x: x[1:, 1:-1],
    "every other": lambda x: x[::2, ::2],
    "planes": lambda x: x.permute(2, 0, 1),
    "from planes": lambda x: x.view(x.shape[2], -1).T,
    "space to depth": lambda x: squares(x, 2).permute(0, 2, 4, 1, 3),
    "reversed axes": lambda x: x.permute(2, 1, 0),
}
SIZES = (6, 10), (2, 2), (34, 18), (4, 2)


@pytest.mark.parametrize("name", IDIOMS)
def test_idioms(backend, name):
    cases = [(channels, torch.float32) for channels in (1, 2, 3, 4, 5, 20, 64)]
    for channels, dtype in cases + [(c, dtype) for c in (3, 18) for dtype in TYPES]:
        plan, read, written = plan_of([(*s, channels) for s in SIZES], IDIOMS[name])
        check(backend, [noise(read, dtype)], [plan], written)
        check(backend, [noise(written, dtype)], [plan[:, [0, 2, 1]]], read)


@pytest.mark.parametrize("name", IDIOMS)
def test_threads_share_one_large_image(backend, name):
    for shape in (150, 230, 3), (36, 38, 70):
        plan, read, written = plan_of([shape], IDIOMS[name])
        check(backend, [noise(read, torch.float32)], [plan], written)


@pytest.mark.parametrize("backend", _C.instruction_sets(), indirect=True)
@pytest.mark.parametrize("name", ["swap sides", "windows", "every other"])
def test_a_result_that_is_stored_past_the_cache(backend, name):
    # The second image starts off a cache line, and the third on one again.
    shapes = (260, 258, 128), (2, 2, 2), (2, 2, 14), (6, 10, 16)
    plan, read, written = plan_of(shapes, IDIOMS[name])
    source = torch.arange(read, dtype=torch.int32)
    images = [part.view(s) for part, s in zip(source.split(list(map(math.prod, shapes))), shapes)]
    wanted = torch.cat([IDIOMS[name](image).flatten() for image in images])
    assert torch.equal(strided_copy([source], [plan], written), wanted)


def test_a_flip_that_is_stored_past_the_cache():
    images = [torch.rand(64, 190, 180), torch.rand(64, 3, 5)]
    for actual, image in zip(RaggedBatch.from_images(images).flip(3), images):
        assert torch.equal(actual, image.flip(2))


def random_side(rng, extents, base, keep_last):
    """A base and strides that use no place twice, and where the space that they take ends."""
    order = rng.sample(range(len(extents)), len(extents))
    if keep_last:
        order.sort(key=lambda loop: loop != len(extents) - 1)
    strides, pitch = [0] * len(extents), 1
    for loop in order:
        strides[loop] = pitch * rng.choice([1] * 7 + [2])
        pitch = strides[loop] * max(extents[loop], 1) + rng.choice([0] * 7 + [1])
    return [base, *strides], base + pitch


def random_case(rng, dtype):
    sources, plans, size = [], [], 0
    for _ in range(rng.randint(1, 3)):
        loops, rows, read = rng.randint(0, 5), [], 0
        for _ in range(rng.randint(0, 4)):
            extents = [rng.choice([1, 1, 2, 2, 3, 4, 5, 8, 16, 17, 33, 70]) for _ in range(loops)]
            while math.prod(extents) > 6000:
                extents[rng.randrange(loops)] = rng.choice([0, 1, 1, 2, 2, 2, 3, 3])
            keep_last = rng.random() < 0.4
            source, read = random_side(rng, extents, read, keep_last)
            result, size = random_side(rng, extents, size, keep_last)
            rows.append([[-7, *extents], source, result])
            for loop in range(loops):
                if rng.random() < 0.2:
                    flipped(rows[-1], loop, rng.choice([1, 2]))
        skipped = rng.choice([0, 0, 1])  # Leaves the source unaligned.
        sources.append(noise(read + skipped, dtype)[skipped:])
        plans.append(torch.tensor(rows, dtype=torch.int64).view(-1, 3, 1 + loops))
    return sources, plans, size


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_random_plans(backend, dtype):
    rng = random.Random(TYPES.index(dtype))
    for _ in range(40):
        check(backend, *random_case(rng, dtype))


def test_sixteen_loops_that_do_not_merge(backend):
    plan, read, written = plan_of([(2,) * 16], lambda x: x.permute(*reversed(range(16))))
    check(backend, [noise(read, torch.float32)], [plan], written)


def test_thousands_of_rows(backend):
    sides = torch.randint(0, 5, (3000, 2))
    heights, widths = sides.unbind(1)
    ends, ones = (sides.prod(1) * 3).cumsum(0), torch.ones_like(heights)
    starts = ends - sides.prod(1) * 3
    fields = ones, heights, widths, 3 * ones, starts, 3 * widths, 3 * ones, ones
    plan = torch.stack([*fields, starts, 3 * ones, 3 * heights, ones], 1).view(-1, 3, 4)
    check(backend, [noise(int(ends[-1]), torch.float32)], [plan], int(ends[-1]))


def test_a_source_is_read_as_its_contiguous_elements(backend):
    plan = torch.tensor([[[0, 6], [0, 1], [5, -1]]])
    check(backend, [torch.randn(2, 3).T], [plan], 6)
    check(backend, [torch.randn(1).expand(6)], [plan], 6)
    check(backend, [torch.randn(6, dtype=torch.complex64).conj()], [plan], 6)
    check(backend, [torch.tensor(2.0)], [torch.tensor([[[0], [0], [1]]])], 3)


def test_nothing_to_copy(backend):
    empty_row = torch.tensor([[[0, 2**62, 0, 2**62], [-5, 0, 0, 9], [2**62, 0, 1, 1]]])
    for plan in empty_row, empty_row[:0]:
        for elements, size in (0, 0), (0, 3), (3, 0):
            source = torch.ones(elements, device=backend.device)
            assert strided_copy([source], [plan], size).tolist() == [0] * size


def joined():
    """A token, then a transposed part of a map, with a gap after them."""
    plans = [[[[0, 3], [0, 1], [0, 1]]], [[[0, 3, 2], [1, 4, 1], [3, 1, 3]]]]
    sources = [torch.randn(shape, dtype=torch.float64) for shape in ((1, 3), (3, 4))]
    return [source.requires_grad_() for source in sources], [*map(torch.tensor, plans)], 11


def test_derivatives(backend):
    sources, plans, size = joined()
    sources = [source.to(backend.device) for source in sources]

    def squared(*sources):
        return strided_copy(sources, plans, size) ** 2

    assert torch.autograd.gradcheck(squared, sources)
    assert torch.autograd.gradgradcheck(squared, sources)
    assert torch.autograd.gradcheck(squared, [sources[0].detach(), sources[1]])


def test_a_plan_from_inference_mode_serves_training():
    with torch.inference_mode():
        plan = torch.tensor([[[0, 2], [1, 1], [0, 1]]])
    x = torch.randn(3, requires_grad=True)
    strided_copy([x], [plan], 2).sum().backward()
    assert x.grad.tolist() == [0, 1, 1]


def test_opcheck():
    sources, plans, size = joined()
    torch.library.opcheck(torch.ops.torchragged.strided_copy, (sources, plans, size, False))


def test_compiles_once_for_all_sizes():
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    @torch.compile(backend=keep, fullgraph=True, dynamic=True)
    def reverse(x, plan):
        return strided_copy([x], [plan], x.shape[0] + 1)

    for size in 5, 9:
        x = torch.randn(size, requires_grad=True)
        y = reverse(x, torch.tensor([[[0, size], [0, 1], [size, -1]]]))
        y.backward(torch.arange(size + 1.0))
        assert y.tolist() == [0, *x.flip(0).tolist()]
        assert x.grad.tolist() == list(range(size, 0, -1))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[[0, 4], [3, 1], [0, 1]]], "row 0 reaches outside the source of 6"),
        ([[[0, 4], [2, -1], [0, 1]]], "outside the source"),
        ([[[0, 1], [0, 1], [0, 1]], [[0, 4], [0, 1], [2, 2]]], "row 1 reaches outside the result"),
        ([[[0], [0], [-1]]], "outside the result"),
        ([[[0, 5], [0, 2**62], [0, 1]]], "outside the source"),
        ([[[0, 2, 2], [0, 1, 2], [2, 2**63 - 1, 2**63 - 1]]], "outside the result"),
        ([[[0, 3], [0, -(2**63)], [0, 1]]], "outside the source"),
        ([[[0, -1, 0], [0, 1, 1], [0, 1, 1]]], "negative extent"),
        ([[[0, 2], [0, 0], [0, 1]]], "stride of 0 in the source"),
        ([[[0, 2], [0, 1], [0, 0]]], "stride of 0 in the result"),
        ([[[0, 3, 3], [0, 1, 1], [0, 1, 1]]], "more elements"),
        ([[[0, 4], [0, 1], [0, 1]], [[0, 4], [0, 1], [4, 1]]], "more elements"),
        ([[[1] * 18] * 3], "at most 16 loops"),
        ([[[0, 1], [0, 1]]], "shape"),
        ([[[0.0], [0], [0]]], "int64"),
    ],
)
def test_wrong_plans(rows, message):
    with pytest.raises(RuntimeError, match=message):
        strided_copy([torch.ones(6)], [torch.tensor(rows)], 8)


def test_bad_arguments():
    x, plan = torch.ones(2), torch.tensor([[[0, 2], [0, 1], [0, 1]]])
    for arguments, message in [
        (([x, x.double()], [plan, plan], 4), "dtype Double"),
        (([x, x], [plan], 4), "a plan for each"),
        (([x, x], [plan, plan], 3), "more elements"),
        (([x], [plan], -1), "negative"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            strided_copy(*arguments)
