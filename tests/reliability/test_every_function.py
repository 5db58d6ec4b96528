"""Every function that torch lets a subclass override matches each image alone, or is refused."""

import linecache
import traceback
from pathlib import Path

import pytest
import torch
from alone import SIZES, batch, leaves

import torchragged
from oracle import assert_close
from torchragged import RaggedBatch
from torchragged._subclass import name_of

ROW = torch.linspace(0.2, 0.8, 4).double()  # As long as the channel axis, which it must not meet.
ARGUMENTS = [
    *[(value,) for value in (0, 1, 2, 3, -1, 0.5, (2, 3), (1, 2, 3), ROW, ROW[:, None, None])],
    *[(), (1, 2), (2, 1), (1, 1), (2, 3), (1, True), (ROW, ROW)],
    *[("y",), ("y", "y"), ("y", 1), ("y", 0.5)],
]
# Facts about the whole batch, its order or its memory, which have no counterpart for one image.
NOT_PER_IMAGE = """
    __deepcopy__ __dir__ __format__ __hash__ __iter__ __len__ __reduce_ex__ __repr__ _version
    chunk data_ptr empty_like grad_fn is_contiguous nbytes nelement new_empty new_full new_ones
    new_tensor new_zeros numel shape size split split_with_sizes tensor_split unbind untyped_storage
    T values __getitem__ __setitem__ __reversed__
"""
# With no dimension, or with 0 or -1, these do not leave a result for each image in dimension 0.
SPANS_IMAGES = """
    argmax argmin fft_fftshift fft_ifftshift flatten flip ravel reshape tile topk unsqueeze
    unsqueeze_ view where
"""
ACTS_ON_DIMENSION_0 = "argwhere flipud histc nanquantile nonzero quantile rot90 unique vsplit"


def call(function, x, y, arguments):
    x, y = x.clone(), y.clone()
    return function(x, *[y if isinstance(argument, str) else argument for argument in arguments])


def by_name(method):
    def function(x, *args):
        return getattr(x, method.__name__)(*args)

    function.__name__ = method.__name__
    return function


def one_long_image(x):
    return torch.cat([image.flatten(1) for image in x], 1)[None, :, None]


def is_our_refusal(error):
    """Raised on purpose: by a `raise` statement in the package, or by a check in its C++."""
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    path = frame.f_code.co_filename
    if Path(torchragged.__file__).parent in Path(path).parents:
        return linecache.getline(path, line).lstrip().startswith("raise ")
    return "torchragged" in str(error)


def raises_alone(function, x, y, arguments):
    for i in range(len(x)):
        try:
            call(function, x[i][None].contiguous(), y[i][None].contiguous(), arguments)
        except Exception:
            return True
    return False


def compare_with_dense(function, arguments):
    """For what spans the images or moves their axis: a batch of equal sizes is a dense one."""
    x, y = (batch([(5, 7)] * 3).sigmoid() for _ in range(2))
    results = [
        call(function, *pair, arguments) for pair in ((x, y), (x.to_padded(), y.to_padded()))
    ]
    for actual, expected in zip(*map(leaves, results), strict=True):
        actual = actual.to_padded() if isinstance(actual, RaggedBatch) else actual
        assert_close(actual, expected)


def compare(function, x, y, arguments, result):
    name = name_of(function)
    if name in SPANS_IMAGES.split() and arguments in ((), (0,), (-1,)):
        return compare_with_dense(function, arguments)
    if name in ACTS_ON_DIMENSION_0.split():
        return compare_with_dense(function, arguments)
    alone = [
        leaves(call(function, x[i][None].contiguous(), y[i][None].contiguous(), arguments))
        for i in range(len(x))
    ]
    for place, actual in enumerate(leaves(result)):
        expected = [outputs[place] for outputs in alone]
        if not isinstance(actual, torch.Tensor):
            assert [actual] * len(x) == expected
        elif actual.dim() == 0:  # Spans the batch.
            whole = leaves(call(function, one_long_image(x), one_long_image(y), arguments))
            assert_close(actual, whole[place])
        else:
            assert len(actual) == len(x)
            for image, wanted in zip(actual, expected):
                assert image.dtype == wanted.dtype
                if name.startswith("fft_") and wanted.is_complex():  # It is not exact.
                    image, wanted = (torch.stack([z.real, z.imag], -1) for z in (image, wanted))
                assert_close(image[None], wanted)


@pytest.mark.filterwarnings("ignore")
def test_each_function_matches_or_raises():
    x, y = (batch(SIZES).sigmoid() for _ in range(2))
    functions = [f for group in torch.overrides.get_overridable_functions().values() for f in group]
    methods = [getattr(torch.Tensor, name) for name in dir(torch.Tensor) if name[0] != "_"]
    methods = [method for method in methods if callable(method)]
    # Called by name, these also reach what the subclass defines itself.
    functions = [by_name(f) for f in methods] + [f for f in functions if f not in methods]
    wrong, obscure, compared = [], {}, set()
    for function in functions:
        if name_of(function) in NOT_PER_IMAGE.split():
            continue
        for arguments in ARGUMENTS:
            state = torch.get_rng_state()
            try:
                result = call(function, x, y, arguments)
            except Exception as error:
                if not is_our_refusal(error) and not raises_alone(function, x, y, arguments):
                    obscure[name_of(function)] = f"{arguments}: {error!r:.120}"
                continue
            if not torch.equal(state, torch.get_rng_state()):
                assert isinstance(result, RaggedBatch), function
                continue
            try:
                compare(function, x, y, arguments, result)
                compared.add(function)
            except TypeError:  # torch is stricter about a flag given as 1, or an axis as True.
                assert any(isinstance(argument, (int, torch.Tensor)) for argument in arguments)
            except Exception as error:
                wrong.append(f"{name_of(function)}{arguments}: {str(error)[:80]!r}")
    assert not wrong, "\n".join(wrong)
    assert not obscure, obscure
    assert len(compared) > 450
