# ruff: noqa: E501
import pytest
import torch
from alone import batch
from attention_cases import SIZES, as_function, check, lively
from torch import nn

# With batch_first. `causal(L)` is torch's square mask.
CALLS = """
layer(t, t, t, need_weights=False), layer(t, u, u, need_weights=False), layer(t, u, u.sin(), need_weights=False)
layer(t, t, t), layer(t, u, u, average_attn_weights=False), layer(t + 1, t + 1, t)
layer(own.view(n, 3, 8), t, t), layer(t, *[own.view(n, 3, 8)] * 2), layer(shared.view(1, 4, 8), u, u, need_weights=False)
layer(t, u, u, (u[..., 0] > 0) & (u[..., 0] > u[:, :1, 0])), layer(t, u, u, u[..., 0], False), layer(own.view(n, 3, 8), u, u, u[..., 0] > 0, False)
layer(t, u, u, attn_mask=(q[..., :1] * m.mT[:, :, :1]).flatten(0, 1)), layer(t, u, u, u[..., 0], False, (q[..., :1] * m.mT[:, :, :1]).flatten(0, 1))
layer(t, u, u, attn_mask=(t @ u.mT).repeat_interleave(2, 0)), layer(t, t, t, attn_mask=causal(h * w, dtype=x.dtype)), layer(t, t, t, None, False, causal(h * w) < 0, is_causal=True), layer(t, t, t, t[..., 0], False, causal(h * w).to(x.dtype), is_causal=True)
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


def test_autocast_gives_the_dtypes_of_an_image_alone():
    layer, x = attention(), batch(SIZES, 8, torch.float32).flatten(2).mT
    with torch.autocast("cpu"):
        together, alone = (layer(t, t, t, t[..., 0] > 2) for t in (x, x[0][None]))
    assert [y.dtype for y in together] == [y.dtype for y in alone] == [torch.bfloat16] * 2


def test_static_keys_and_values():
    line = (
        "F.multi_head_attention_forward(*[t.transpose(0, 1)] * 3, 8, 2, layer.in_proj_weight, "
        "None, None, None, False, 0.0, layer.out_proj.weight, None, "
        "static_k=m.flatten(0, 1), static_v=z.flatten(0, 1))"
    )
    check(as_function(line), attention())


def test_dropout_acts_in_training_only():
    layer, t = attention(dropout=0.5), batch(SIZES, 8, torch.float32).flatten(2).mT
    for weights in True, False:
        for training in True, False:
            outputs = [layer.train(training)(t, t, t, need_weights=weights)[0] for _ in range(2)]
            assert torch.equal(*outputs) != training


MISTAKES = {
    "layer(t, t, u)": "image 0 has 24 keys but 12 values",
    "layer(t, t, u, need_weights=False)": "image 0 has 24 keys but 12 values",
    "layer(t, t, t, u[..., 0])": "key_padding_mask is for 12 keys, but image 0 has 24",
    "layer(t, t, t, attn_mask=causal(24))": "attn_mask is for 24 queries, but image 1 has 8",
    "layer(t, t, t, attn_mask=x.new_zeros(h * w, 1))": "is for 1 keys, but image 0 has 24",
    "layer(t, t, t, is_causal=True)": "needs an attn_mask",
    "layer(t, t, t, t[..., 0].long())": "bool and floating",
    "layer(t[..., :4], t, t)": "expected 8 features, but the query has 4",
    "layer(x, x, x)": "must all be 2-D or 3-D",
    "layer(*[t.transpose(0, 1)] * 3, need_weights=False)": "which holds the images",
    "layer(*[t.transpose(0, 1)] * 3)": "which holds the images",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_mistakes_are_named(line):
    with pytest.raises((RuntimeError, AssertionError), match=MISTAKES[line]):
        check(as_function(line), attention())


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
