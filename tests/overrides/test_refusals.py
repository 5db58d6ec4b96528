"""What has no right answer on packed values must raise."""

import pytest
import torch
import torch.nn.functional as F
from alone import batch

UNSUPPORTED = """
torch.fft.fft2(x)
x.cumsum(2)
x.softmax(-1)
x.mean(0)
x.amax(2)
x.argmax()
x.transpose(2, 3)
x.view(-1)
x.view(n, 4, 5, 7)
x.squeeze()
x[:, :, 0]
x[x > 0]
x[None]
x.numpy()
x.tolist()
bool(x)
torch.where(x > 0)
torch.add(x, 1, out=x)
x.as_subclass(torch.Tensor)
F.linear(x, torch.ones(4, 4).double())
F.layer_norm(x, [4])
F.max_pool2d(x, 2, return_indices=True)
F.interpolate(x, (2, 2), mode="bilinear", antialias=True)
F.conv2d(x.permute(0, 2, 3, 1), torch.ones(4, 4, 1, 1).double())
F.conv2d(torch.ones(1, 4, 9, 9), x)
torch.ones(105, 4).view_as(x)
torch.cat([x, x.values()], 1)
int(h)
float(h)
range(h)
torch.ones(9)[:h]
x.sum() / h
"""
MISMATCHES = {
    "x * torch.ones(4)": r"shape \[4\] does not broadcast",
    "x + x.values()": r"shape \[105, 4\] does not broadcast",
    "x.clamp(min=torch.ones(4))": "does not broadcast",
    "x * torch.ones(1, 1, 4, 1, 1)": "does not broadcast",
    "x * torch.ones(2, 4, 1, 1)": "for 2 images, but there are 3",
    "x * x[:, 0]": r"unsqueeze\(1\)",
    "x + x[1:]": "3 and 2 images",
    "x.flatten(1) + x[:, :1].flatten(1)": "differ in length",
    "x.view(n, 4, w, h)": "image 0 do not match: 5x7 and 7x5",
    "torch.ones(105, 4).double().add_(x)": "cannot take a RaggedBatch in place",
    "exec('d = torch.ones(3, 4, 1, 1); d += x')": "cannot take a RaggedBatch in place",
    "exec('x.data = x.flip(0)')": "do not match",
    "exec('x.grad = x.values()')": "must be a RaggedBatch",
    "x.requires_grad_().sin().backward(x.flip(0))": "do not match",
    "x.requires_grad_().sin().backward(x.values())": "must be a RaggedBatch",
    "F.interpolate(x[1:], (h, w))": "sizes of 3 images for 2 images",
    "F.interpolate(torch.ones(2, 1, 1, 1), (h, w))": "sizes of 3 images for 2 images",
    "F.conv2d(x, torch.ones(1, 4, 5, 5).double())": "image 1, which is 4x4 here, is too small",
    "F.conv2d(x, torch.ones(1, 3, 1, 1).double())": "the batch has 4 channels",
    "F.conv2d(x, torch.ones(1, 4, 1, 1))": "weight has dtype Float",
    "F.max_pool2d(x, 5)": "image 1, which is 4x4 here, is too small",
    "F.pad(x, (4, 0, 0, 0), 'reflect')": "image 1",
    "F.pad(x, (0, h / 2))": "whole numbers",
    "F.pixel_unshuffle(x, 2)": "image 0 is 5x7, which 2 does not divide",
    "F.interpolate(x, scale_factor=1e9)": "image 0.* grows past",
    "max(h, 5)": "holds for image 1 but not for image 0",
}


def evaluate(line):
    x = batch()
    n, _, h, w = x.shape
    eval(line, {"x": x, "n": n, "h": h, "w": w, "F": F, "torch": torch})


@pytest.mark.parametrize("line", UNSUPPORTED.strip().splitlines())
def test_unsupported_operations_point_to_per_image(line):
    with pytest.raises(NotImplementedError, match=r"torchragged\.per_image"):
        evaluate(line)


def test_a_size_is_not_a_scalar_argument():
    with pytest.raises((TypeError, NotImplementedError)):
        evaluate("torch.arange(h)")


def test_the_error_names_the_operation():
    with pytest.raises(NotImplementedError, match=r"^grid_sample is not supported"):
        evaluate("F.grid_sample(x, torch.ones(3, 1, 1, 2), align_corners=False)")


@pytest.mark.parametrize("line", MISMATCHES)
def test_mismatches_name_their_cause(line):
    with pytest.raises(RuntimeError, match=MISMATCHES[line]):
        evaluate(line)
