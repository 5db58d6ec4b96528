"""Checks that the tests of the memory-bound ops share."""

import random

import torch

from oracle import assert_close, pack, random_images, sizes_of

SIZES = ((5, 7), (1, 1), (13, 9), (1, 6), (4, 2))


def random_sizes(rng: random.Random, smallest=1, largest=14):
    count = rng.randint(1, 5)
    return [(rng.randint(smallest, largest), rng.randint(smallest, largest)) for _ in range(count)]


def unpack(values, sizes):
    rows = values.split(sizes.prod(1).tolist())
    return [part.T.reshape(-1, h, w) for part, (h, w) in zip(rows, sizes.tolist())]


def geometry(images, outputs):
    """The `sizes, out_sizes, out_pixels` of an op that takes `images` to `outputs`."""
    out_sizes = sizes_of(outputs)
    return sizes_of(images), out_sizes, int(out_sizes.prod(1).sum())


def check_against(ours, alone, operands, backend):
    """Compares a function and its gradients with a float64 one of the same operands."""
    exact = [t.double().requires_grad_() for t in (t.detach() for t in operands)]
    given = [t.detach().to(backend.device).requires_grad_() for t in operands]
    actual, expected = ours(*given), alone(*exact)
    assert not actual._is_view()
    assert_close(actual, expected)
    grad = torch.randn_like(expected).to(actual.dtype)
    actual.mul_(1)  # The result must bear an in-place op.
    grads = torch.autograd.grad(actual, given, grad.to(backend.device))
    for got, wanted in zip(grads, torch.autograd.grad(expected, exact, grad.double())):
        assert_close(got, wanted)
    return actual


def check_map(ours, alone, images, backend):
    """Compares ours(x, sizes, out_sizes, out_pixels) with alone(image) for each image."""
    layout = geometry(images, [alone(image.double()) for image in images])
    actual = check_against(
        lambda x: ours(x, *layout),
        lambda x: pack([alone(image) for image in unpack(x, layout[0])]),
        [pack(images)],
        backend,
    )
    assert actual.dtype == images[0].dtype
    assert torch.equal(ours(pack(images).to(backend.device), *layout).isnan(), actual.isnan())


def check_isolation(ours, alone, backend, channels=8, sizes=((6, 5), (4, 7), (5, 5))):
    """An image of NaNs changes neither the other images' outputs nor their gradients."""
    images = random_images(sizes, channels, torch.float32)
    layout = geometry(images, [alone(image) for image in images])
    results = []
    for poison in (0.0, float("nan")):
        x = pack([images[0], images[1] + poison, images[2]]).to(backend.device).requires_grad_()
        y = ours(x, *layout)
        (grad,) = torch.autograd.grad(y, x, y.detach())
        results.append(unpack(y, layout[1])[::2] + unpack(grad, layout[0])[::2])
    assert y.isnan().any()
    assert all(torch.equal(clean, poisoned) for clean, poisoned in zip(*results))


def check_derivatives(function, *operands):
    operands = [t.double().requires_grad_() for t in operands]
    assert torch.autograd.gradcheck(function, operands, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, operands, fast_mode=True)
