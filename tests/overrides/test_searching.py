"""What lists or counts the elements of all images together."""

import pytest
import torch
import torch.nn.functional as F
from alone import SIZES, batch

from oracle import assert_close, random_images
from torchragged import RaggedBatch

VIEWS = {
    "images": lambda x: x,
    "masks": lambda x: x[:, 1],
    "tokens": lambda x: x.flatten(2).mT,
    "turned": lambda x: x.permute(0, 3, 1, 2),
    "one empty": lambda x: x[:, :, 4:],
    "heads": lambda x: x.view(x.shape[0] * 2, 2, *x.shape[2:]),
    "windows": lambda x: x.permute(0, 2, 3, 1).reshape(x.shape[0] * x.shape[2], -1, 4),
    "images second": lambda x: x.flatten(2).permute(2, 0, 1),
    "images last": lambda x: x.movedim(0, -1),
}


def labels(device="cpu"):
    return RaggedBatch.from_images([torch.randint(7, size, device=device) for size in SIZES])


def listed(view, x):
    """Each image's own coordinates, moved along the dimension that holds the images, and sorted."""
    axis, rows, start = view(x)._shape.batch_axis(), [], 0
    for image in x.cpu():
        alone = view(image[None].contiguous())
        found = alone.nonzero()
        found[:, axis] += start
        rows, start = rows + found.tolist(), start + alone.shape[axis]
    return sorted(rows)


@pytest.mark.parametrize("sizes", [SIZES, SIZES[:1]])
@pytest.mark.parametrize("name", VIEWS)
def test_nonzero_lists_coordinates_as_in_a_dense_batch(backend, name, sizes):
    x = batch(sizes).to(backend.device).relu()
    y, expected = VIEWS[name](x), listed(VIEWS[name], x)
    assert y.nonzero().tolist() == torch.argwhere(y).tolist() == expected
    for columns in (torch.where(y), torch.nonzero(y, as_tuple=True)):
        assert torch.stack(columns, 1).tolist() == expected


def test_coordinates_index_the_batch():
    x = batch()
    assert torch.equal(x[torch.where(x > 0.5)], x[x > 0.5])
    assert (x > 99).nonzero().shape == (0, 4)
    assert torch.equal(x.movedim(1, -1)[x[:, 0] > 0, 2], x[:, 2][x[:, 0] > 0])


def test_unique_spans_the_batch(backend):
    k = labels(backend.device).mT
    pooled = torch.cat([image.flatten() for image in k])
    values, inverse, counts = k.unique(return_inverse=True, return_counts=True)
    assert torch.equal(torch.unique(k), pooled.unique()) and torch.equal(values, pooled.unique())
    assert torch.equal(counts, pooled.unique(return_counts=True)[1])
    assert torch.equal(values[inverse], k)


def test_counts_and_order_statistics_span_the_batch():
    x, k, j = batch(), labels(), labels()
    pooled, shares = x.flatten(), torch.tensor([0.1, 0.8]).double()
    assert torch.equal(x.histc(5), pooled.histc(5))
    assert torch.aminmax(x) == (pooled.min(), pooled.max()) and x.median() == pooled.median()
    assert torch.equal(
        x.quantile(shares, keepdim=True), pooled.quantile(shares).view(2, 1, 1, 1, 1)
    )
    confusion = torch.zeros(7, 7).long().index_put_((k, j), torch.tensor(1), accumulate=True)
    assert torch.equal(confusion.flatten(), (k * 7 + j).flatten().bincount(minlength=49))


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["sum", "mean", "batchmean"])
def test_kl_div_reduces_over_real_pixels(backend, reduction):
    x, y = (batch().to(backend.device).requires_grad_() for _ in range(2))
    loss = torch.nn.KLDivLoss(reduction=reduction)(x.log_softmax(1), y.softmax(1))
    total = sum(F.kl_div(a.log_softmax(0), b.softmax(0), reduction="sum") for a, b in zip(x, y))
    expected = total / {"sum": 1, "mean": x.numel(), "batchmean": len(x)}[reduction]
    assert_close(loss, expected)
    for ours, wanted in zip(*[torch.autograd.grad(z, (x, y)) for z in (loss, expected)]):
        assert_close(ours.values(), wanted.values())


def test_one_graph_lists_and_counts():
    def function(x, k):
        divergence = F.kl_div(x, x.exp() / 2, reduction="batchmean")
        return (x > 0).nonzero(), torch.where(k == 2), k.unique(return_counts=True), divergence

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for x, k in ((batch(), labels()), (batch(SIZES[:2]), labels()[1:])):
        torch.testing.assert_close(compiled(x, k), function(x, k))


def test_a_counter_adds_the_real_pixels():
    n, c, h, w = (x := batch()).shape
    counter = torch.tensor(10)
    counter += n * c * (h - 1) * w
    assert counter == 10 + x[:, :, 1:].numel()
    with pytest.raises(NotImplementedError, match=r"factor.*for image 0 it is 35"):
        counter += h * w
    assert counter == 10 + x[:, :, 1:].numel()


def test_repeating_the_images_joins_copies_of_the_batch():
    x = batch()
    assert torch.equal(x.repeat(2, 3, 1, 1), torch.cat([x, x]).repeat(1, 3, 1, 1))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_from_images_takes_a_nested_tensor(layout, gradients):
    # A jagged tensor has one ragged dimension, which is its items' first unless it is transposed.
    sizes = SIZES if layout == torch.strided else [(h, 6) for h, _ in SIZES]
    images = [image.requires_grad_(gradients) for image in random_images(sizes, 3)]
    rows = [image.transpose(0, 1) for image in images]
    x = RaggedBatch.from_images(torch.nested.as_nested_tensor(rows, layout=layout).transpose(1, 2))
    masks = torch.nested.as_nested_tensor([image[0] for image in images], layout=layout)
    assert torch.equal(x, RaggedBatch.from_images(images))
    assert torch.equal(RaggedBatch.from_images(masks), x[:, 0])
    if gradients:
        for grad, image in zip(torch.autograd.grad(x.square().sum(), images), images):
            assert_close(grad, 2 * image)
