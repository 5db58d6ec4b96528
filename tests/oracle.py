"""Plain PyTorch on each image alone, in float64: what every result is compared with."""

import torch

# The largest error allowed in any element, as a share of the largest expected element.
TOLERANCE = {torch.float64: 1e-11, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
FLOAT_TYPES = list(TOLERANCE)


def random_images(sizes, channels, dtype=torch.float64):
    return [torch.randn(channels, h, w, dtype=torch.float64).to(dtype) for h, w in sizes]


def pack(images):
    """[C, H, W] images as packed [P, C] values."""
    return torch.cat([image.flatten(1).T for image in images]).contiguous()


def sizes_of(images):
    return torch.tensor([image.shape[-2:] for image in images])


def assert_close(actual, expected, tolerance=None):
    """Compares element by element; non-finite values must match exactly."""
    if not expected.is_floating_point() or not expected.numel():
        torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0)
        return
    tolerance = TOLERANCE[actual.dtype] if tolerance is None else tolerance
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    largest = expected.nan_to_num(0, 0, 0).abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * largest, equal_nan=True)
