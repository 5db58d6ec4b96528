import pytest
import torch
import torch.nn.functional as F
from attention_cases import as_function, check, lively
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from torchragged import RaggedBatch

BATCHES = [(4, 6), (2, 4), (6, 2)], [(2, 2), (8, 4), (2, 2), (4, 4), (2, 6)], [(4, 2), (2, 10)]
COMPILED = [
    "sdpa(q.flatten(0, 1), m.flatten(0, 1), z.flatten(0, 1), is_causal=True), sdpa(own, k, v)",
    "sdpa(q, m[:, :1], z[:, :1], enable_gqa=True), sdpa(q, shared, shared, shared[:, :, :1] > 0)",
    "sdpa(q, k, v, x.new_ones(h * w, h * w).triu()), sdpa(*[x.permute(0, 2, 3, 1)] * 3)",
    "sdpa(p, p, p, shared), sdpa(q.mT, k.mT, v.mT)",
]


def check_one_graph(line, layer=None, compiler="aot_eager", **options):
    torch.compiler.reset()
    function, counter = as_function(line), CompileCounterWithBackend(compiler)
    compiled = torch.compile(function, backend=counter, fullgraph=True)

    def run(layer, x, y, own, shared):
        torch._dynamo.maybe_mark_dynamic(own, 0)  # Or its rows would make N a constant.
        return compiled(layer, x, y, own, shared)

    for sizes in BATCHES:
        check((run, function), layer, sizes, **options)
    assert counter.frame_count == 1


def test_attention_is_one_graph_for_all_sizes():
    check_one_graph("sdpa(q, m, z, u[:, None, None, :, 0]).transpose(1, 2).reshape(n, -1, 8) + t")


@pytest.mark.slow
@pytest.mark.parametrize("line", COMPILED)
def test_layouts(line):
    check_one_graph(line)


def attention(**options):
    return lively(nn.MultiheadAttention(8, 2, batch_first=True, **options))


def transformer(**options):
    return lively(nn.Transformer(8, 2, 1, 1, 12, dropout=0, batch_first=True, **options))


def test_an_encoder_layer():
    check_one_graph("layer(t)", transformer().encoder.layers[0].eval())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "layer"),
    [
        ("layer(t, t, t), layer(own.view(n, 3, 8), u, u, need_weights=False)", attention),
        ("layer(t, u, u, u[..., 0] > 0, False)", lambda: attention(add_bias_kv=True)),
        ("layer(t, u, u, None, False, (q[..., :1] * m.mT[:, :, :1]).flatten(0, 1))", attention),
        ("layer(t, u, src_key_padding_mask=t[..., 0] > t[:, :1, 0])", transformer),
        ("layer(t, u, None, causal(u.size(1), dtype=x.dtype), tgt_is_causal=True)", transformer),
    ],
)
def test_modules(line, layer):
    check_one_graph(line, layer())


@pytest.mark.slow
def test_inference_where_an_image_alone_takes_the_fast_path():
    with torch.no_grad():
        check_one_graph("layer(t, own.view(n, 3, 8))", transformer().eval(), order=0)


@pytest.mark.slow
def test_inductor():
    line = "layer(t), sdpa(q, m, z, is_causal=True), sdpa(p, p, p, shared)"
    check_one_graph(line, transformer().encoder.layers[0], "inductor")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.hardware)]
)
def test_on_a_card(compiler):
    layer = transformer().encoder.layers[0]
    check_one_graph("layer(t)", layer, compiler, device="cuda", dtype=torch.float32)


@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_each_call_draws_its_own_dropout_and_a_checkpoint_repeats_it(compiler):
    def attend(x, value):
        return F.scaled_dot_product_attention(x, x, value, dropout_p=0.5).sin()

    def thrice(x, value, other):
        return attend(x, value), attend(x, value), checkpoint(attend, x, other, use_reentrant=False)

    torch.compiler.reset()
    x = RaggedBatch.from_images([torch.randn(4, 1, n).double() for n in (30, 9)]).flatten(2).mT
    values = [(x * 0.01).requires_grad_() for _ in range(2)]
    twin, *outputs = torch.compile(thrice, backend=compiler, fullgraph=True)(x, *values)
    assert not torch.equal(twin.values(), outputs[0].values())
    squares = [output.asin().square().sum() for output in outputs]  # Quadratic in the values.
    for square, value, grad in zip(squares, values, torch.autograd.grad(squares, values)):
        torch.testing.assert_close((grad * value).sum(), 2 * square)
