"""The function behind `nn.MultiheadAttention`, and so behind the layers of `nn.Transformer`.

Those modules leave their fused paths for any tensor that has an override, and come here.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchragged import _compat
from torchragged._batch import RaggedBatch, contents, wrap
from torchragged._overrides.arguments import within_items
from torchragged._overrides.composing import call, rank_of, size_of, values_of
from torchragged._overrides.registry import Function, override
from torchragged._packed import holding, permute
from torchragged._shape import shape as shapes
from torchragged._shape.arrangement import MERGE
from torchragged._shape.dim import count_of, has_dim, table
from torchragged._shape.tables import require

WHAT = "MultiheadAttention"


def _projected(x: Tensor, weight: Tensor, bias: Any, count: int, heads: int) -> list[Tensor]:
    """[L, N, E] as so many projections of [N, heads, L, d], from one product."""
    x = call(F.linear, x, weight, bias)
    values = values_of(x).unflatten(-1, (count, heads, -1))
    pieces = values.unbind(-3) if count > 1 else [values.squeeze(-3)]
    if not isinstance(x, RaggedBatch):
        return [piece.permute(1, 2, 0, 3) for piece in pieces]
    packed = contents(x)
    shape = shapes.appending(packed.shape, 1)
    return [wrap(*permute(packed.view(piece, shape), (1, 2, 0, 3))) for piece in pieces]


def _projections(inputs: list[Tensor], weights: Any, bias: Any, heads: int) -> list[Tensor]:
    """`weights` is a list of three, or one matrix. Then identical inputs share a product."""
    query, key, value = inputs
    counts = [1, 1, 1]
    if isinstance(weights, Tensor):
        counts = counts if key is not value else [3] if query is key else [1, 2]
        rows = [count * weights.shape[0] // 3 for count in counts]
        weights = weights.split(rows) if len(counts) > 1 else [weights]
    rows = [weight.shape[0] for weight in weights]
    biases = [bias] * len(counts) if bias is None or len(counts) == 1 else bias.split(rows)
    parts = [_projected(*own, heads) for own in zip(inputs, weights, biases, counts)]
    return [projection for part in parts for projection in part]


def _joined_heads(x: Tensor) -> Tensor:
    """[N, heads, L, d] as [L, N, E]."""
    if not isinstance(x, RaggedBatch):
        return x.permute(2, 0, 1, 3).flatten(2)
    packed = holding(permute(contents(x), (2, 0, 1, 3)), MERGE, 2, 3)
    shape = shapes.without(packed.shape.contiguous(), (3,), False)
    return wrap(packed.values.flatten(-2), packed.geometry, shape)


def _require_size(given: Any, wanted: Any, name: str, unit: str) -> None:
    """These masks do not broadcast."""
    if has_dim((given, wanted)):
        own, other = table((given, wanted), count_of((given, wanted)), WHAT).unbind(1)
        message = f"{WHAT}: {name} is for {{}} {unit}, but {{image}} has {{}}"
        require(own == other, message, own, other)
    elif given != wanted:
        raise RuntimeError(f"{WHAT}: {name} is for {given} {unit}, but there are {wanted}")


def _check_lengths(query: Tensor, key: Tensor, value: Tensor) -> None:
    for x in query, key, value:
        if isinstance(x, RaggedBatch):
            within_items(contents(x), 2, WHAT)
    sizes = size_of(key, 2), size_of(value, 2)
    if has_dim(sizes):
        keys, values = table(sizes, count_of(sizes), WHAT).unbind(1)
        require(keys == values, f"{WHAT}: {{image}} has {{}} keys but {{}} values", keys, values)


def _by_heads(x: Tensor, heads: int) -> Tensor:
    """[N * heads, ...] as [N, heads, ...]."""
    first, *others = [size_of(x, axis) for axis in range(3)]
    items = call(Tensor.__floordiv__, first, heads) if has_dim([first]) else first // heads
    return call(Tensor.reshape, x, items, heads, *others)


def _as_bias(mask: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Here True hides a key."""
    values = values_of(mask)
    if values.is_floating_point():
        return mask
    if values.dtype != torch.bool:
        raise AssertionError(f"{WHAT}: {name} must be bool or floating point, not {values.dtype}")
    return call(Tensor.masked_fill, call(torch.zeros_like, mask, dtype=dtype), mask, -torch.inf)


def _one_mask(attn_mask: Any, padding: Any, query: Tensor, key: Tensor, dtype: torch.dtype) -> Any:
    """Both masks as one that `scaled_dot_product_attention` adds, or None."""
    masks = []
    if attn_mask is not None:
        _require_size(size_of(attn_mask, -2), size_of(query, 2), "attn_mask", "queries")
        _require_size(size_of(attn_mask, -1), size_of(key, 2), "attn_mask", "keys")
        mask = _as_bias(attn_mask, dtype, "attn_mask")
        masks.append(mask if rank_of(mask) == 2 else _by_heads(mask, size_of(query, 1)))
    if padding is not None:
        _require_size(size_of(padding, -1), size_of(key, 2), "key_padding_mask", "keys")
        mask = _as_bias(padding, dtype, "key_padding_mask")
        masks.append(call(torch.unsqueeze, call(torch.unsqueeze, mask, -2), -2))
    return call(torch.add, *masks) if len(masks) == 2 else masks[0] if masks else None


def _with_token(x: Tensor, token: Tensor) -> Tensor:
    """[N, heads, L, d] with one more position, which all items share."""
    heads, width = size_of(x, 1), size_of(x, 3)
    token = token.view(1, heads, 1, width).to(values_of(x).dtype)
    return call(torch.cat, [x, call(Tensor.expand, token, size_of(x, 0), heads, 1, width)], 2)


def _check_shapes(inputs: list[Tensor], attn_mask: Any, padding: Any, width: int) -> None:
    ranks = [rank_of(x) for x in inputs]
    if ranks not in ([2, 2, 2], [3, 3, 3]):
        raise AssertionError(f"{WHAT}: query, key and value must all be 2-D or 3-D, not {ranks}")
    if attn_mask is not None and rank_of(attn_mask) not in (2, 3):
        raise AssertionError(f"{WHAT}: attn_mask must be 2-D or 3-D, not {rank_of(attn_mask)}-D")
    if padding is not None and rank_of(padding) != ranks[0] - 1:
        raise AssertionError(f"{WHAT}: key_padding_mask must be {ranks[0] - 1}-D")
    features = size_of(inputs[0], -1)
    if not has_dim([features]) and features != width:
        raise AssertionError(f"{WHAT}: expected {width} features, but the query has {features}")


@override(F.multi_head_attention_forward)
def multi_head_attention(
    func: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Any,
    bias_k: Any,
    bias_v: Any,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Any,
    training: bool = True,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Any = None,
    k_proj_weight: Any = None,
    v_proj_weight: Any = None,
    static_k: Any = None,
    static_v: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    inputs, dtype = [query, key, value], values_of(query).dtype
    _check_shapes(inputs, attn_mask, key_padding_mask, embed_dim_to_check)
    if is_causal and attn_mask is None:
        raise RuntimeError(f"{WHAT}: is_causal is only a hint, and needs an attn_mask")
    if (bias_k is None) != (bias_v is None):
        raise AssertionError(f"{WHAT}: bias_k and bias_v must be given together")
    unbatched = rank_of(query) == 2
    if unbatched:
        inputs = [call(torch.unsqueeze, x, 1) for x in inputs]
    separate = [q_proj_weight, k_proj_weight, v_proj_weight]
    weights = separate if use_separate_proj_weight else in_proj_weight
    query, key, value = _projections(inputs, weights, in_proj_bias, num_heads)
    key = key if static_k is None else _by_heads(static_k, num_heads)
    value = value if static_v is None else _by_heads(static_v, num_heads)

    if need_weights:  # The products would find these too, but not say them in these terms.
        _check_lengths(query, key, value)
    causal = is_causal and key_padding_mask is None and not need_weights
    mask = None if causal else _one_mask(attn_mask, key_padding_mask, query, key, dtype)
    tokens = [] if bias_k is None else [(bias_k, bias_v)]
    if add_zero_attn:
        tokens.append((out_proj_weight.new_zeros(embed_dim_to_check),) * 2)
    for key_token, value_token in tokens:
        key, value = _with_token(key, key_token), _with_token(value, value_token)
        mask = None if mask is None else call(F.pad, mask, (0, 1))

    dropout, shown = dropout_p if training else 0.0, None
    if need_weights:
        query = call(torch.mul, query, 1 / math.sqrt(size_of(query, 3)))
        scores = call(torch.matmul, query, call(torch.transpose, key, 2, 3))
        if mask is not None:  # Autocast leaves the mask wider than the scores.
            scores = call(torch.add, scores, call(Tensor.to, mask, values_of(scores).dtype))
        shown = call(torch.softmax, scores, -1)
        shown = call(F.dropout, shown, dropout) if dropout > 0 else shown
        mixed = call(torch.matmul, shown, value)
        shown = call(torch.mean, shown, 1) if average_attn_weights else shown
        shown = call(torch.squeeze, shown, 0) if unbatched else shown
    else:
        mixed = call(F.scaled_dot_product_attention, query, key, value, mask, dropout, causal)
    output = call(F.linear, _joined_heads(mixed), out_proj_weight, out_proj_bias)
    return call(torch.squeeze, output, 1) if unbatched else output, shown


@override(_compat.mask_suits_nested_tensors)
def suits_nested_tensors(func: Function, *args: Any) -> bool:
    """`nn.TransformerEncoder` asks this before it looks for an override."""
    return False
