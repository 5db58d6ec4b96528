from functools import partial

import pytest
import torch
from attention_cases import LINES, SIZES, as_function, check
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

from benchmarks.measure import allocated
from torchragged import RaggedBatch
from torchragged._ops.attention import attend, explicit


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("line", LINES)
def test_each_image_gets_what_it_would_alone(line, count):
    check(as_function(line), sizes=SIZES[:count])


@pytest.mark.parametrize("line", LINES)
def test_in_small_blocks_and_to_the_second_derivative(line, monkeypatch):
    monkeypatch.setitem(explicit.MAX_SCORES, "cpu", 70)
    with sdpa_kernel(SDPBackend.MATH):
        check(as_function(line), sizes=[(4, 4), (2, 2), (2, 2), (2, 2), (2, 6)], order=2)


def heads(lengths, width=4, dtype=torch.float64):
    """[N, 2, L, width], a leaf."""
    x = RaggedBatch.from_images([torch.randn(2 * width, 1, n, dtype=dtype) for n in lengths])
    return x.flatten(2).unflatten(1, (2, width)).mT.detach().requires_grad_()


@pytest.mark.parametrize("dropout", [0, 0.4])
def test_derivatives_against_finite_differences(dropout):
    """To the second, which torch's fused kernel lacks. Each call drops the same weights."""
    lengths = torch.tensor([[2, 3, 2, 3], [0, 1, 0, 1], [3, 2, 1, 2]])
    shapes = (5, 2, 2), (6, 1, 2), (6, 1, 2), (8, 1)
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def function(*operands):
        torch.manual_seed(1)
        return attend(*operands, lengths, 0.7, dropout, False)

    assert torch.autograd.gradcheck(function, operands)
    assert torch.autograd.gradgradcheck(function, operands)


@pytest.mark.parametrize("masked", [False, True])
def test_the_op_suits_the_compiler(masked):
    lengths = torch.tensor([[2, 3, 2, 3], [4, 2, 1, 2]])
    operands = [torch.randn(rows, 2, 4, requires_grad=True) for rows in (6, 5, 5)]
    mask = torch.randn(8, 1, requires_grad=True) if masked else None
    arguments = True, *operands, mask, lengths, None, 0.5, 0.0, False
    torch.library.opcheck(torch.ops.torchragged.attention, arguments)


def test_dropout_drops_its_share_afresh_and_repeats_with_the_seed():
    query = heads([200, 200, 90]).detach() * 0
    identity = RaggedBatch.from_images([torch.eye(200)[:, None, :n] for n in (200, 200, 90)])
    value = identity.double().flatten(2).mT[:, None]

    def weights():
        return sdpa(query, query, value, dropout_p=0.25)

    torch.manual_seed(1)
    first, second = weights(), weights()
    for image in first:
        length = image.shape[1]
        kept = image[..., :length] != 0
        assert abs(kept.double().mean() - 0.75) < 0.02
        torch.testing.assert_close(image[..., :length], kept.double() / (0.75 * length))
    assert not torch.equal(first[0], first[1]) and not torch.equal(first[0], second[0])
    torch.manual_seed(1)
    assert torch.equal(weights().values(), first.values())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_drops_the_same_weights_again(reentrant):
    x, grads = heads([5, 9]), []
    for run in (lambda f, x: f(x), partial(checkpoint, use_reentrant=reentrant)):
        torch.manual_seed(1)
        run(lambda x: sdpa(x, x, x, dropout_p=0.5), x).square().sum().backward()
        grads.append(x.grad.values())
        x.grad = None
    torch.testing.assert_close(*grads)


def test_no_image_sees_another():
    x = heads([4, 4, 3]).detach()
    x[1] = torch.nan
    for options in {}, {"dropout_p": 0.1}, {"is_causal": True}:
        finite = [image.isfinite().all() for image in sdpa(x, x, x, **options)]
        assert finite == [True, False, True]


@pytest.mark.parametrize("line", [LINES[0], LINES[19], LINES[25]])
def test_autocast(line):
    function = as_function(line)

    def under_autocast(layer, *operands):
        with torch.autocast("cpu", torch.bfloat16):
            outputs = function(layer, *[x.float() for x in operands])
        assert outputs[0].dtype == torch.bfloat16
        return [output.bfloat16() for output in outputs]

    check((under_autocast, function), dtype=torch.bfloat16, order=0)


def test_a_float32_bias_beside_float64_scores():
    x = heads([24, 24])
    bias = torch.randn(24, 24)
    windows = x[:, None, :, list(range(24))] * x[:, 0, :, :1, None, None]
    for query in x, windows:
        actual, expected = (sdpa(query, query, query, own) for own in (bias, bias.double()))
        torch.testing.assert_close(actual.values(), expected.values())


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.name())
        return func(*args, **kwargs or {})


def peak_bytes(length, **options):
    x = heads([length, length // 2, 3], 16, torch.float32)
    mask = x.mT[:, :1, :1] > 0 if options.pop("masked", False) else None
    value = x[..., : options.pop("width", 16)]
    peak, _, _ = allocated(lambda: sdpa(x, x, value, mask, **options).sum().backward(), x.device)
    return peak


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"masked": True}, {"dropout_p": 0.1}, {"width": 8}],
    ids=str,
)
def test_memory_grows_with_the_tokens_and_not_their_square(options, monkeypatch):
    monkeypatch.setitem(explicit.MAX_SCORES, "cpu", 2**16)
    short, long = peak_bytes(512, **options), peak_bytes(2048, **options)
    assert long < 5 * short  # The square would make it 16.
    assert long < 2048 * 2048 * 4  # One head's scores.


def test_windows_are_one_dense_call_and_heads_join_without_a_copy():
    x = RaggedBatch.from_images([torch.randn(24, *size) for size in SIZES])
    n, _, h, w = x.shape
    windows = x.permute(0, 2, 3, 1).view(n, h // 2, 2, w // 2, 2, 24).transpose(2, 3)
    for tokens, kernel in (
        (windows.reshape(-1, 4, 24), "aten::"),
        (x.flatten(2).mT, "torchragged::"),
    ):
        count, length, _ = tokens.shape
        with Calls() as calls:
            output = sdpa(*tokens.reshape(count, length, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0))
            output.transpose(1, 2).reshape(count, length, 8)
        (name,) = [name for name in calls.names if "attention" in name]
        assert name.startswith(kernel)
        assert not [name for name in calls.names if "copy" in name or "clone" in name]


def test_flops_are_those_of_torchs_formulas_for_each_image():
    query, key = heads([5, 9]), heads([7, 2])
    shapes = [[(1, 2, q, 4), (1, 2, k, 4), (1, 2, k, 3)] for q, k in [(5, 7), (9, 2)]]
    with FlopCounterMode(display=False) as counter:
        output = sdpa(query, key, key[..., :3])
        forward = counter.get_total_flops()
        output.sum().backward()
    assert forward == sum(sdpa_flop_count(*own) for own in shapes)
    backward = sum(sdpa_backward_flop_count((*own[0][:3], 3), *own) for own in shapes)
    assert counter.get_total_flops() == forward + backward


def test_triangles():
    scores = "(s := q[..., :1] * m.mT[:, :, :1])"
    line = f"{scores}.triu(), s.tril(-1), s.mT.triu(2), x.tril(), t.triu(1), p.tril()"
    check(as_function(line + ", (s * 1).triu_(1), torch.tril(x, 2), x[:, :, 3:].triu()"))


MISTAKES = {
    "sdpa(q, k, z)": "image 0 has 24 keys but 12 values",
    "sdpa(q, k, own)": "image 0 has 24 keys but 3 values",
    "sdpa(q, k, v, m.mT[:, :, :1])": "mask of image 0 is for 12 keys, but there are 24",
    "sdpa(q, k, v, torch.ones(24, 24) > 0)": "mask of image 1 is for 24 queries, but there are 8",
    "sdpa(*[a.permute(0, 2, 3, 1) for a in (x, y, y)])": "with 4 and 6 in image 0",
    "sdpa(q, k[:2], v[:2])": "batches of 5 and 2 images",
    "sdpa(q, own[:3], own[:3])": "for 3 images, but there are 5",
    "sdpa(q, k[..., :3], v)": "queries have 4 features, but keys have 3",
    "sdpa(q.repeat(1, 2, 1, 1), k, v)": r"heads of sizes \[4\] and \[2\] do not broadcast",
    "sdpa(q[:, :1].repeat(1, 3, 1, 1), k, v, enable_gqa=True)": "must divide the query's 3",
    "sdpa(q, k.float(), v)": "the same floating-point dtype",
    "sdpa(q, k, v, torch.ones(1, 1).int())": "attn_mask must be bool",
    "sdpa(q, k, v, dropout_p=1.5)": "dropout_p must be from 0 to 1",
    "sdpa(*[t.transpose(0, 1)] * 3)": "which holds the images",
    "sdpa(q, k.transpose(0, 1), v)": "do not have their images and sides in the same dimensions",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_mistakes_are_named(line):
    with pytest.raises(RuntimeError, match=MISTAKES[line]):
        check(as_function(line))
