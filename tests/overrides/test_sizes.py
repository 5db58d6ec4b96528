import math

import pytest
import torch
from alone import batch

SIZES = [(5, 7), (4, 4), (4099, 1)]


@pytest.mark.parametrize(
    "function",
    [
        lambda h, w: (h + 1, 1 - h, h * w, h // 2, 100 // h, h % 3, -h % 8, h**2, 2**w, abs(-h)),
        lambda h, w: (h / 3, 1 / h, h * 0.1, h**-1, h / w, h // 1.5, h >> 1, h & 1, *divmod(h, w)),
        lambda h, w: (6 & h, 1 | h, 3 ^ h),
        lambda h, w: (math.ceil(h / 2), math.floor(h * 0.7), round(h / 3), h < w, h == 4),
    ],
)
def test_arithmetic_is_that_of_python_numbers(function):
    results = function(*batch(SIZES, 1).shape[2:])
    for index, size in enumerate(SIZES):
        assert [result.tolist()[index] for result in results] == list(function(*size))


def test_a_side_is_immutable():
    x = batch(SIZES, 1)
    h = original = x.shape[2]
    h //= 2
    h += 1
    assert h.tolist() == [3, 3, 2050]
    assert original.tolist() == x.image_sizes[:, 0].tolist() == [5, 4, 4099]


def test_conditions_hold_where_all_images_agree():
    x = batch(SIZES, 1)
    assert x.shape[2] > 3
    assert not x.shape[3] > 7
    assert x.shape == (x + 1).shape
    assert x.shape[2] != None  # noqa: E711
    assert f"{x.shape[3]}" == "Dim(7, 4, 1)"


def test_an_assertion_names_the_image():
    h = batch(SIZES, 1).shape[2]
    torch._assert(h > 3, "too short")
    with pytest.raises(AssertionError, match="image 1: too short"):
        torch._assert(h > 4, "too short")
