"""The calls of torch's CUDA kernels: on a card, on the stand-in device, and on host tensors."""

import random

import fused_attention
import pytest
import torch
import torch.nn.functional as F
from attention_cases import LINES, as_function, assert_near, check
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from oracle import TOLERANCE
from torchragged import RaggedBatch
from torchragged._check.cases import FAMILIES
from torchragged._check.oracle import PRECISIONS, largest_error
from torchragged._ops import attention
from torchragged._ops.attention import cuda, problem
from torchragged._ops.attention.problem import Kernel


@pytest.fixture(params=["host", "cuda"])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    fused_attention.install("CPU")
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    monkeypatch.setattr(attention.cpu, "kernel_for", cuda.kernel_for)
    return "cpu"


@pytest.fixture
def kernels(monkeypatch):
    """Those that forward passes choose."""
    chosen, choose = [], attention._kernel_for

    def record(problem):
        chosen.append(choose(problem))
        return chosen[-1]

    monkeypatch.setattr(attention, "_kernel_for", record)
    return chosen


@pytest.mark.parametrize("line", LINES)
def test_every_layout_in_float32(device, line):
    check(as_function(line), device=device, dtype=torch.float32)


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_the_cases_of_check_reach_every_kernel(device, kernels, precision):
    for case in FAMILIES["attention"].cases:
        error, place = largest_error(case, precision, torch.device(device))
        assert error <= PRECISIONS[precision].limit, (case.name, place)
    fused = {Kernel.EFFICIENT, Kernel.EFFICIENT_BY_RUNS}
    assert set(kernels) == (fused if precision == "float32" else fused | {Kernel.FLASH})


def random_problem(rng, dtype):
    """With empty and repeated lengths, odd widths, and operands at odd places in memory."""
    count, causal, heads = rng.randint(1, 7), rng.random() < 0.3, rng.choice([1, 2, 4])
    key_heads, width = rng.choice([1, heads]), rng.choice([3, 8, 16])
    choices = rng.choice([[1], [1, 5, 40], [0, 2, 2, 33]])
    queries = rng.choices(choices, k=count)
    keys = rng.choice([queries, rng.choices(choices, k=count)])

    def operand(lengths, heads, width):
        skipped = rng.choice([0, 1, 8])
        return torch.randn(sum(lengths), heads, skipped + width).to(dtype)[..., skipped:]

    widths = width, width, rng.choice([width, width, 24])
    operands = list(map(operand, (queries, keys, keys), (heads, key_heads, key_heads), widths))
    sides = [rng.choice([own, [1] * count]) for own in (queries, keys)]
    lengths = torch.tensor([queries, keys, *sides]).T.contiguous()
    mask = torch.randn(int(lengths[:, 2:].prod(1).sum()), rng.choice([1, heads])).to(dtype)
    return [*operands, rng.choice([None, None, mask, mask > -0.5])], lengths, causal


def alone(query, key, value, mask, lengths, causal):
    queries, keys, rows, columns = lengths.T.tolist()
    masks = mask.split(lengths[:, 2:].prod(1).tolist()) if mask is not None else [None] * len(keys)
    outputs = []
    for q, k, v, own, *sides in zip(
        query.split(queries), key.split(keys), value.split(keys), masks, rows, columns
    ):
        bias = q.new_zeros(len(q), len(k))
        if causal:
            bias = torch.full_like(bias, -torch.inf).triu(1)
        if own is not None:
            own = own.T.unflatten(1, sides)
            bias = bias.where(own, -torch.inf) if own.dtype == torch.bool else bias + own
        heads = [x.transpose(0, 1) for x in (q, k, v)]
        with sdpa_kernel(SDPBackend.MATH):
            output = F.scaled_dot_product_attention(*heads, bias, scale=0.3, enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


def compare_random_problems(device, dtype, count=60):
    rng = random.Random(0)
    for _ in range(count):
        operands, lengths, causal = random_problem(rng, dtype)
        learns = [x is not None and x.is_floating_point() for x in operands]
        ours = [
            x if x is None else x.to(device).requires_grad_(y) for x, y in zip(operands, learns)
        ]
        wide = [x.detach().double().requires_grad_() if y else x for x, y in zip(operands, learns)]
        outputs = attention.attend(*ours, lengths, 0.3, 0.0, causal), alone(*wide, lengths, causal)
        assert_near(*outputs, TOLERANCE[dtype])
        cotangent = torch.randn(outputs[1].shape).to(dtype)
        grads = [
            torch.autograd.grad(
                output,
                [x for x, y in zip(inputs, learns) if y],
                cotangent.to(output),
                materialize_grads=True,
            )
            for output, inputs in zip(outputs, (ours, wide))
        ]
        for actual, wanted in zip(*grads):
            assert actual.is_contiguous()  # As the op's fake says.
            assert_near(actual, wanted, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_random_problems(device, dtype):
    compare_random_problems(device, dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_random_problems_with_the_cpus_kernel(dtype):
    compare_random_problems("cpu", dtype)


def test_more_segments_than_a_grid_holds(device, monkeypatch):
    for module in cuda, problem:
        monkeypatch.setattr(module, "MAX_SEGMENTS", 2)
    compare_random_problems(device, torch.bfloat16, 30)


def tokens(lengths, device, dtype):
    x = RaggedBatch.from_images([torch.randn(32, 1, length) for length in lengths])
    return x.to(device, dtype).flatten(2).unflatten(1, (2, 16)).mT.detach().requires_grad_()


@pytest.mark.parametrize("device", ["host"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_batch_is_one_call_each_way(device, dtype):
    x = tokens(range(1, 30), device, dtype)
    fused_attention.calls.clear()
    F.scaled_dot_product_attention(x, x, x).sum().backward()
    name = "flash" if dtype == torch.float16 else "efficient"
    assert fused_attention.calls == {f"_{name}_attention_{way}ward": 1 for way in ("for", "back")}


def test_torchs_switches_choose_the_kernel(device, kernels):
    x = tokens([3, 9], device, torch.float16)
    for allowed in SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH:
        with sdpa_kernel(allowed):
            F.scaled_dot_product_attention(x, x, x)
    assert kernels == [Kernel.FLASH, Kernel.EFFICIENT, Kernel.EXPLICIT]


def test_a_kernels_dropout_has_no_second_derivative(device):
    x = tokens([3, 9], device, torch.float16)
    output = F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)
    (grad,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="attention_grad has no derivative"):
        grad.sum().backward()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("dropout", [0, 0.1])
@pytest.mark.parametrize("masked", [False, True])
def test_a_step_never_waits(dtype, dropout, masked):
    x = tokens([3, 70, 70, 9], "cuda", dtype)
    torch.cuda.set_sync_debug_mode("error")
    try:
        mask = x.mT[:, :1, :1] > 0 if masked else None
        F.scaled_dot_product_attention(x, x, x, mask, dropout).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


class AgainstFakes(TorchDispatchMode):
    """Holds the stand-ins' results to the shapes that torch's own fakes give."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **kwargs or {})
        # The fake of the last of the four has other parameters than its schema.
        if "_attention_" in func.name() and "_efficient_attention_backward" not in func.name():
            with FakeTensorMode() as mode:
                fakes = func(*tree_map_only(torch.Tensor, mode.from_tensor, args), **kwargs)
            for real, fake in zip(results[: 2 if "forward" in func.name() else 3], fakes):
                assert (real.shape, real.dtype) == (fake.shape, fake.dtype)
            self.seen.add(func.name())
        return results


@pytest.mark.parametrize("device", ["host"], indirect=True)
def test_the_calls_suit_torchs_fakes(device):
    lengths = torch.tensor([[3, 5, 1, 5], [40, 2, 1, 2]])
    query, key, value = (torch.randn(rows, 2, 8).half() for rows in (43, 7, 7))
    with AgainstFakes() as mode:
        for kernel in Kernel.FLASH, Kernel.EFFICIENT, Kernel.EFFICIENT_BY_RUNS:
            mask = torch.randn(7, 1).half() if kernel == Kernel.EFFICIENT_BY_RUNS else None
            given = problem.Problem(query, key, value, mask, lengths, None, 0.3, 0.0, False)
            kept = problem.Kept.blank(query, lengths, True)
            output = cuda.forward(given, kernel, kept)
            cuda.backward(given, kernel, output, output, kept, mask is not None)
    assert len(mode.seen) == 3
