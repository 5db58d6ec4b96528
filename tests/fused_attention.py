"""Stand-ins for torch's four fused CUDA attention ops, which compute on the host in float64.

They insist on what the real ones check or silently assume, and have their known quirks, as read in
torch's sources. They are no evidence of what a card does.
"""

import itertools
from collections import Counter
from contextlib import nullcontext

import torch

calls = Counter()
_FLASH_TYPES = torch.float16, torch.bfloat16


def _check_aligned(*tensors):
    for tensor in tensors:
        steps = [step for step, size in zip(tensor.stride()[:-1], tensor.shape) if size > 1]
        assert tensor.stride(-1) == 1
        assert all(step % 8 == 0 for step in (tensor.storage_offset(), *steps)), tensor.stride()


def _segments(starts_q, starts_k, most_q, most_k, query, key):
    spans = []
    for starts, most, rows in (starts_q, most_q, query), (starts_k, most_k, key):
        assert (starts.dtype, starts.device, starts.stride()) == (torch.int32, rows.device, (1,))
        bounds = starts.tolist()
        assert bounds[0] == 0 and bounds[-1] == rows.shape[-3] and 1 < len(bounds) <= 2**16
        spans.append([slice(*pair) for pair in itertools.pairwise(bounds)])
        assert all(0 < span.stop - span.start <= most <= bounds[-1] for span in spans[-1])
    return list(zip(*spans, strict=True))


def _host(tensor):
    """[length, heads, features] as [heads, length, features]."""
    return tensor.cpu().double().transpose(0, 1)


def _scores(query, key, bias, scale, diagonal):
    scores = query @ key.repeat_interleave(len(query) // len(key), 0).mT * scale
    if diagonal is not None:
        later = torch.ones(scores.shape[1:], dtype=torch.bool).triu(diagonal + 1)
        scores = scores.masked_fill(later, -torch.inf)
    return scores if bias is None else scores + bias.cpu().double()


def _kept(shape, dropout, seed):
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(seed % 2**62))
    return (noise >= dropout).double() / (1 - dropout)


def _forward(operands, bias, scale, diagonal, dropout, seed):
    query, key, value = map(_host, operands)
    scores = _scores(query, key, bias, scale, diagonal)
    normalizers = scores.logsumexp(2).nan_to_num(neginf=0)
    weights = (scores - normalizers[..., None]).exp() * _kept(scores.shape, dropout, seed)
    output = weights @ value.repeat_interleave(len(query) // len(key), 0)
    return output.transpose(0, 1), normalizers


def _backward(operands, normalizers, bias, scale, diagonal, dropout, seed):
    """From the saved output and normalizers, so that wrong ones show."""
    grad, query, key, value, output = map(_host, operands)
    group, scores = len(query) // len(key), _scores(query, key, bias, scale, diagonal)
    weights = (scores - normalizers.cpu()[..., None]).exp()
    kept = _kept(scores.shape, dropout, seed)
    spread = grad @ value.repeat_interleave(group, 0).mT * kept
    scores_grad = weights * (spread - (grad * output).sum(2, keepdim=True))
    grads = (
        scores_grad @ key.repeat_interleave(group, 0) * scale,
        (scores_grad.mT @ query * scale).unflatten(0, (-1, group)).sum(1),
        ((weights * kept).mT @ grad).unflatten(0, (-1, group)).sum(1),
    )
    return *[own.transpose(0, 1) for own in grads], scores_grad


def _check_flash(query, key, value):
    _check_aligned(query, key, value)
    assert query.dtype == key.dtype == value.dtype and query.dtype in _FLASH_TYPES
    assert query.dim() == 3 and key.shape == value.shape and query.shape[1] % key.shape[1] == 0
    assert query.shape[2] == key.shape[2] <= 256 and query.shape[2] % 8 == 0


def _from_last_key(causal, queries, keys):
    return (keys.stop - keys.start) - (queries.stop - queries.start) if causal else None


def _flash_forward(
    query, key, value, starts_q, starts_k, most_q, most_k, dropout, causal, _, scale
):
    _check_flash(query, key, value)
    assert most_q > 1 or query.shape[1] == key.shape[1], "the normalizers would be reordered"
    seed, results = int(torch.randint(2**62, ())) if dropout else 0, []
    for rows, keys in _segments(starts_q, starts_k, most_q, most_k, query, key):
        settings = scale, _from_last_key(causal, rows, keys), dropout, seed + rows.start
        results.append(_forward((query[rows], key[keys], value[keys]), None, *settings))
    outputs, normalizers = zip(*results)
    state = torch.tensor([seed, 0]).to(query.device).view(torch.uint64)
    return (
        torch.empty_like(query).copy_(torch.cat(outputs)),
        torch.cat(normalizers, 1).to(query.device, torch.float32),
        *(state, state.new_empty(()), query.new_empty(0)),
    )


def _flash_backward(grad, query, key, value, output, normalizers, *rest, scale):
    *extents, dropout, causal, state, _ = rest
    _check_flash(query, key, value)
    _check_aligned(grad.contiguous(), output.contiguous())
    assert grad.shape == output.shape == query.shape and grad.dtype == output.dtype == query.dtype
    assert normalizers.shape == query.shape[1::-1] and normalizers.is_contiguous()
    assert (state.dtype, state.device) == (torch.uint64, query.device)
    seed, results = state.view(torch.int64).tolist()[0], []
    for rows, keys in _segments(*extents, query, key):
        operands = grad[rows], query[rows], key[keys], value[keys], output[rows]
        settings = scale, _from_last_key(causal, rows, keys), dropout, seed + rows.start
        results.append(_backward(operands, normalizers[:, rows], None, *settings))
    pairs = zip((query, key, value), zip(*results))
    return tuple(torch.empty_like(like).copy_(torch.cat(grads)) for like, grads in pairs)


def _efficient_segments(query, key, value, bias, extents):
    """For each, an index of its queries, one of its keys, and its bias."""
    _check_aligned(query, key, value, *([] if bias is None else [bias]))
    assert query.dtype == key.dtype == value.dtype != torch.float64
    assert query.dim() == 4 and key.shape[:3] == value.shape[:3] and len(query) == len(key) < 2**16
    assert query.shape[2:] == key.shape[2:] and query.shape[3] % 8 == value.shape[3] % 8 == 0
    if extents[0] is not None:
        assert len(query) == 1 and bias is None
        return [((0, rows), (0, keys), None) for rows, keys in _segments(*extents, query, key)]
    if bias is not None:
        assert bias.shape == (len(query), query.shape[2], query.shape[1], key.shape[1])
        assert bias.dtype == query.dtype
    return [(item, item, None if bias is None else bias[item]) for item in range(len(query))]


def _efficient_forward(query, key, value, bias, *rest, scale):
    extents, (dropout, causal, *normalize) = rest[:4], rest[4:]
    segments = _efficient_segments(query, key, value, bias, extents)
    seed = int(torch.randint(2**62, ())) if dropout else 0
    longest = extents[2] or query.shape[1]
    output = query.new_empty(*query.shape[:3], value.shape[3])
    width = -(-longest // 32) * 32 if any(normalize) else 0
    normalizers = torch.full((len(segments), query.shape[2], width), torch.nan)
    for number, (rows, keys, own) in enumerate(segments):
        # Given lengths, it numbers its random draws otherwise than the backward pass does.
        draws = seed + (number if extents[0] is None else 0)
        settings = scale, 0 if causal else None, dropout, draws
        mixed, logs = _forward((query[rows], key[keys], value[keys]), own, *settings)
        output[rows].copy_(mixed)
        normalizers[number, :, : logs.shape[1]] = logs[:, :width]
    states = torch.tensor(seed), torch.tensor(0)
    return output, normalizers.to(query.device), *states, longest, extents[3] or key.shape[1]


def _efficient_backward(grad, query, key, value, bias, output, *rest, scale):
    extents, (normalizers, dropout, seed, offset, causal, for_bias) = rest[:4], rest[4:]
    segments = _efficient_segments(query, key, value, bias, extents)
    _check_aligned(grad.contiguous(), output, normalizers)
    assert output.is_contiguous() and grad.shape == output.shape and seed.is_cpu and offset.is_cpu
    assert normalizers.shape == (len(segments), query.shape[2], -(-extents[2] // 32) * 32)
    grads = [x.new_empty(x.shape) for x in (query, key, value, *([bias] if for_bias else []))]
    for number, (rows, keys, own) in enumerate(segments):
        operands = grad[rows], query[rows], key[keys], value[keys], output[rows]
        logs, padding = normalizers[number].cpu().tensor_split([len(operands[0])], 1)
        assert (padding == torch.inf).all()
        settings = scale, 0 if causal else None, dropout, int(seed) + number
        results = _backward(operands, logs, own, *settings)
        for total, index, result in zip(grads, (rows, keys, keys, rows), results):
            total[index].copy_(result)
    return *grads[:3], grads[3] if for_bias else query.new_empty(0)


_OPS = {
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
    "_efficient_attention_forward": _efficient_forward,
    "_efficient_attention_backward": _efficient_backward,
}
_libraries = {}


def install(key, context=nullcontext):
    """For a dispatch key for which torch has no kernels of these names."""

    def kernel(name):
        def run(*args, **kwargs):
            calls[name] += 1
            with context(), torch.device("cpu"):
                return _OPS[name](*args, **kwargs)

        return run

    if key not in _libraries:
        _libraries[key] = torch.library.Library("aten", "IMPL")
        for name in _OPS:
            _libraries[key].impl(name, kernel(name), key)
