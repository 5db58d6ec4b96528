# ruff: noqa: E501
import pytest
import torch
from attention_cases import SIZES, as_function, check, lively
from torch import nn

# With batch_first. `causal(L)` is torch's square mask.
CALLS = """
layer(t, t, t, need_weights=False), layer(t, u, u, need_weights=False), layer(t, u, u.sin(), need_weights=False)
layer(t, t, t), layer(t, u, u, average_attn_weights=False), layer(t + 1, t + 1, t)
layer(own.view(n, 3, 8), t, t), layer(t, *[own.view(n, 3, 8)] * 2), layer(shared.view(1, 4, 8), u, u, need_weights=False)
layer(t, u, u, (u[..., 0] > 0) & (u[..., 0] > u[:, :1, 0])), layer(t, u, u, u[..., 0], False), layer(own.view(n, 3, 8), u, u, u[..., 0] > 0, False)
layer(t, u, u, attn_mask=(q[..., :1] * m.mT[:, :, :1]).flatten(0, 1)), layer(t, u, u, u[..., 0], False, (q[..., :1] * m.mT[:, :, :1]).flatten(0, 1))
layer(t, t, t, attn_mask=causal(h * w, dtype=x.dtype)), layer(t, t, t, None, False, causal(h * w) < 0, is_causal=True), layer(t, t, t, t[..., 0], False, causal(h * w).to(x.dtype), is_causal=True)
layer(*[p.transpose(1, 2).flatten(2)] * 3), layer(*[p.transpose(1, 2).flatten(2)] * 3, need_weights=False, attn_mask=shared[0, 0])
layer(*[x.permute(0, 2, 3, 1).reshape(n * h, w, c)] * 3, need_weights=False), layer(t[:, 6:], u, u, need_weights=False)
""".strip().splitlines()
OPTIONS = [{}, {"bias": False}, {"add_bias_kv": True, "add_zero_attn": True}]


def attention(**options):
    return lively(nn.MultiheadAttention(8, 2, **{"batch_first": True} | options))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("line", CALLS)
def test_every_kind_of_call(line, count, options):
    check(as_function(line), attention(**options), SIZES[:count])


@pytest.mark.parametrize("count", [1, 4])
def test_sequence_first(count):
    line = (
        "layer(*[x.flatten(2).permute(2, 0, 1)] * 3), "
        "layer(own.view(n, 3, 8).transpose(0, 1), *[u.transpose(0, 1)] * 2)[0].transpose(0, 1)"
    )
    check(as_function(line), attention(batch_first=False), SIZES[:count])


def test_keys_and_values_of_other_widths():
    line = "layer(t, u[..., :3], u[..., 3:]), layer(t, u[..., :3], u[..., 3:], need_weights=False)"
    check(as_function(line), attention(kdim=3, vdim=5))


def test_tables_are_unbatched_inputs():
    check(
        as_function("layer(*[x.new_ones(h * w, 8).cumsum(0).sin() * shared.view(4, 8)[0]] * 3)"),
        attention(),
    )


def transformer(**options):
    return lively(nn.Transformer(8, 2, 2, 2, 12, dropout=0, **options))


STACKS = """
layer(t, u), layer(t, own.view(n, 3, 8)), layer.encoder.layers[0](t), layer.decoder.layers[0](t, u)
layer(t, u, tgt_mask=causal(u.size(1), dtype=x.dtype)), layer.encoder(t, causal(h * w, dtype=x.dtype))
layer(t, u, src_key_padding_mask=(hidden := t[..., 0] > t[:, :1, 0]), memory_key_padding_mask=hidden, tgt_key_padding_mask=u[..., 0] > u[:, :1, 0])
layer.encoder(t, (q[..., :1] * k.mT[:, :, :1]).flatten(0, 1)), layer.encoder(t, causal(h * w, dtype=x.dtype).mT + 1)
""".strip().splitlines()


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("norm_first", [True, False])
@pytest.mark.parametrize("line", STACKS)
def test_transformer_layers_and_stacks(line, norm_first, training):
    layer = transformer(batch_first=True, norm_first=norm_first).train(training)
    check(as_function(line), layer, SIZES[:4])


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_sequence_first_transformer():
    line = "layer(x.flatten(2).permute(2, 0, 1), u.transpose(0, 1))"
    check(as_function(line), transformer(activation="gelu"))


@pytest.mark.parametrize("line", STACKS[:2])
def test_where_an_image_alone_takes_the_fast_path(line):
    with torch.no_grad():
        check(as_function(line), transformer(batch_first=True).eval(), order=0)
