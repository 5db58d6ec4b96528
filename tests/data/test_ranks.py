"""Making, storing and loading batches of volumes and of signals."""

import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

import torchragged
from oracle import assert_close, pack
from torchragged import Collate, RaggedBatch

SIZES = {1: [(7,), (3,), (12,)], 3: [(2, 5, 3), (4, 4, 4), (3, 1, 6)]}
MAKE = {1: RaggedBatch.from_signals, 3: RaggedBatch.from_volumes}
both_ranks = pytest.mark.parametrize("sides", [1, 3])


def items_of(sides, channels=(2,)):
    return [torch.randn(*channels, *size, dtype=torch.float64) for size in SIZES[sides]]


def same(batch, items):
    assert isinstance(batch, RaggedBatch)
    for actual, expected in zip(batch, items, strict=True):
        assert actual.dtype == expected.dtype and torch.equal(actual, expected)


def saved(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@both_ranks
@pytest.mark.parametrize("channels", [(2,), ()])
def test_round_trips(sides, channels):
    items = items_of(sides, channels)
    x = MAKE[sides](items)
    assert x.image_sizes.tolist() == [list(size) for size in SIZES[sides]]
    padded = x.to_padded(-1)
    for canvas, item in zip(padded, items):
        room = [n for own, all in zip(item.shape[::-1], canvas.shape[::-1]) for n in (0, all - own)]
        assert torch.equal(canvas, F.pad(item, room, value=-1))
    same(RaggedBatch.from_padded(padded, SIZES[sides]), items)
    same(RaggedBatch.from_packed(x.values(), x.image_sizes), items)
    for clone in (saved, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
        same(clone(x), items)
    same(torch.cat([x[[2]], x[:2]]), [items[2], *items[:2]])
    assert torch.equal(x[-2], items[1])


def test_printing():
    volumes, signals = (MAKE[sides](items_of(sides)).float() for sides in (3, 1))
    assert "([3, 2, D, H, W], sizes=[2x5x3, 4x4x4, 3x1x6], " in repr(volumes)
    assert "([3, 2, L], sizes=[7, 3, 12], " in repr(signals)


@both_ranks
def test_constructors_are_differentiable(sides):
    def round_trip(*items):
        x = MAKE[sides](items)
        return RaggedBatch.from_padded(x.to_padded().sin(), x.image_sizes).unbind()

    items = [item.requires_grad_() for item in items_of(sides)]
    assert torch.autograd.gradcheck(round_trip, items, fast_mode=True)


ONE = torch.ones(())


@pytest.mark.parametrize(
    ("sides", "shapes", "message"),
    [
        (3, [], "at least one volume"),
        (3, [(1, 2, 2, 2), (2, 2, 2)], r"volume 1 is \[2, 2, 2\].*dimensions"),
        (3, [(1, 2, 2, 2), (2, 2, 2, 2)], r"volume 1 is \[2, 2, 2, 2\].*channels"),
        (3, [(2, 2, 2), (2, 2)], r"volume 1 is \[2, 2\], not \[C, D, H, W\]"),
        (3, [(2, 2, 2), (2, 0, 2)], "image 1 is 2x0x2"),
        (3, [(2, 2, 2), (2000, 2000, 2000), (1, 1, 1)], "image 1, which is 2000x2000x2000"),
        (3, [(2, 2, 2), (2**22, 2**20, 2**20)], "at most 2000000000 pixels.*image 1"),
        (1, [(1, 5), (1, 1, 5)], r"signal 1 is \[1, 1, 5\], not \[C, L\] or \[L\]"),
        (1, [(1, 5), (2, 5)], r"signal 1 is \[2, 5\].*channels"),
        (1, [(5,), (2**24 + 1,)], "image 1 is 16777217; a side must be"),
    ],
)
def test_bad_items(sides, shapes, message):
    with pytest.raises(ValueError, match=message):
        MAKE[sides]([ONE.expand(shape) for shape in shapes])


def test_bad_padding():
    with pytest.raises(ValueError, match="volume 1 is 3x1x1, larger than the padded 2x4x4"):
        RaggedBatch.from_padded(torch.ones(2, 1, 2, 4, 4), [(2, 4, 4), (3, 1, 1)])
    with pytest.raises(ValueError, match=r"plain \[N, C, L\] or \[N, L\] tensor"):
        RaggedBatch.from_padded(torch.ones(2, 1, 4, 4), [[4], [2]])


@both_ranks
@pytest.mark.parametrize("workers", [0, 1])
def test_collate(sides, workers):
    items = items_of(sides)
    samples = [
        {"affine": torch.eye(4), "turn": np.eye(3), "image": item, "label": item[0] > 0, "id": k}
        for k, item in enumerate(items)
    ]
    collate = Collate(spatial_dims=sides)
    (batch,) = DataLoader(samples, 3, collate_fn=collate, num_workers=workers)
    same(batch["image"], items)
    same(batch["label"], [item[0] > 0 for item in items])
    assert type(batch["affine"]) is torch.Tensor and batch["affine"].shape == (3, 4, 4)
    assert type(batch["turn"]) is torch.Tensor and batch["turn"].shape == (3, 3, 3)
    assert torch.equal(torchragged.decollate(batch)[1]["image"], items[1])


@both_ranks
def test_arrays_have_their_channels_last_unless_told(sides):
    items = items_of(sides)
    same(Collate(spatial_dims=sides)([item.movedim(0, -1).numpy() for item in items]), items)
    same(Collate(spatial_dims=sides, array_layout="CHW")([item.numpy() for item in items]), items)
    grey = Collate(spatial_dims=sides)([item[0].numpy() for item in items])
    same(grey, [item[:1] for item in items])


def test_a_waveform_is_told_from_its_transcript_and_from_a_matrix():
    waves = items_of(1, ())
    samples = [(torch.arange(k + 1), torch.eye(3), wave) for k, wave in enumerate(waves)]
    transcripts, matrices, batch = Collate(spatial_dims=1)(samples)
    same(batch, waves)
    assert [len(own) for own in transcripts] == [1, 2, 3] and type(matrices) is torch.Tensor
    same(Collate(spatial_dims=1, ragged=1)(samples)[1], [torch.eye(3)] * 3)
    same(Collate(spatial_dims=1)([torch.eye(3)] * 2), [torch.eye(3)] * 2)


def test_torchvision_says_what_its_tensors_are():
    tv = pytest.importorskip("torchvision.tv_tensors")
    clips, stills = items_of(3), [torch.rand(3, 2, k + 1) for k in range(3)]
    samples = [(tv.Video(c.transpose(0, 1)), tv.Image(s)) for c, s in zip(clips, stills)]
    batch = Collate(spatial_dims=3)(samples)
    same(batch[0], clips)
    same(batch[1], stills)


def test_the_default_collate_names_the_option():
    items = items_of(3)
    with pytest.warns(UserWarning, match=r"torchragged.*'scan'.*Collate\(spatial_dims=3\)"):
        batch = torchragged.collate([{"scan": item} for item in items])
    assert all(own is item for own, item in zip(batch["scan"], items, strict=True))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torchragged.collate([items[0]] * 2).shape == (2, *items[0].shape)
        assert len(Collate(listed="scan")([{"scan": item} for item in items])["scan"]) == 3


def test_collate_names_a_bad_item():
    samples = [{"scan": torch.ones(1, 2, 2, 2)}, {"scan": torch.ones(2, 2, 2)}]
    with pytest.raises(ValueError, match=r"'scan', volume 1 is \[2, 2, 2\].*\[C, D, H, W\]"):
        Collate(spatial_dims=3)(samples)
    with pytest.raises(ValueError, match="spatial_dims is 1, 2 or 3, not 4"):
        Collate(spatial_dims=4)


def test_lists_of_crops_are_joined():
    items = items_of(3)
    crops = [{"image": item, "id": k} for k, item in enumerate(items)]
    batch = Collate(spatial_dims=3, join_lists=True)([crops[:2], [], crops[2:]])
    same(batch["image"], items)
    assert batch["id"].tolist() == [0, 1, 2]


@both_ranks
def test_the_sampler_counts_every_side(sides):
    sizes = np.random.default_rng(0).integers(1, 9, (60, sides))
    budget = 8**sides
    batches = list(torchragged.PixelBudgetSampler(sizes, budget, shuffle=False))
    assert np.concatenate(batches).tolist() == list(range(60))
    filled = [sizes[batch].prod(1).sum() for batch in batches]
    assert max(filled) <= budget
    assert all(own + sizes[later[0]].prod() > budget for own, later in zip(filled, batches[1:]))


def test_the_sampler_names_a_volume_past_the_limit():
    with pytest.raises(ValueError, match="volume 1 is 16777216x16777216x16777216"):
        torchragged.PixelBudgetSampler([(1, 1, 1), (2**24,) * 3], 10)


@both_ranks
def test_statistics_and_normalize(sides):
    items = [(item * 40 + 120).to(torch.uint8) for item in items_of(sides, (5,))]
    x = MAKE[sides](items)
    mean, std = torchragged.channel_stats([(x[:1, 0], x[:1]), x[1:]], progress=False)
    values = pack(items).double() / 255
    assert_close(mean, values.mean(0))
    assert_close(std, values.std(0, correction=0))
    normalize = torchragged.nn.Normalize(mean, std, dtype=torch.float64)
    expected = (values - mean) / std
    assert_close(normalize(x).values(), expected)
    assert_close(pack([normalize(item[None])[0] for item in items]), expected)
    with pytest.raises(ValueError, match="Normalize needs real"):
        normalize(x[:, 0])


@both_ranks
def test_normalize_is_told_the_rank_of_a_plain_tensor(sides):
    x = torch.rand([2] * (sides + 2))
    normalized = torchragged.nn.Normalize([0, 1], [1, 2], spatial_dims=sides)(x)
    assert_close(normalized, torch.stack([x[:, 0], (x[:, 1] - 1) / 2], 1))


@both_ranks
@pytest.mark.parametrize("wrap", [torchragged.per_image, torchragged.adapt])
@pytest.mark.parametrize("chosen", [[0, 1, 2], [1, 1], [2]])
def test_code_that_runs_for_each_item(sides, wrap, chosen):
    def function(x):
        return x * int(x.shape[-1]), x.flatten(2).sum(2)

    items = items_of(sides)
    items = [items[k] for k in chosen]
    scaled, sums = wrap(function)(MAKE[sides](items))
    same(scaled, [item * item.shape[-1] for item in items])
    assert scaled.image_sizes.tolist() == [list(item.shape[1:]) for item in items]
    assert type(sums) is torch.Tensor and sums.shape == (len(items), 2)


def test_volumes_stay_volumes_where_a_side_agrees():
    items = [torch.randn(2, depth, 3, 3) for depth in (2, 5)]
    result = torchragged.adapt(lambda x: x * int(x.shape[2]))(RaggedBatch.from_volumes(items))
    assert result.image_sizes.tolist() == [[2, 3, 3], [5, 3, 3]]


def test_sequences_may_come_back_with_their_channels_last_or_with_none():
    items = items_of(1)
    tokens, waves = torchragged.per_image(lambda x: (x.mT, x[:, 0]))(MAKE[1](items))
    same(tokens, [item.T for item in items])
    same(waves, [item[0] for item in items])


@both_ranks
def test_compiled(sides):
    normalize, graphs = torchragged.nn.Normalize([0.5, 1], [2, 4]), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def function(*items):
        return normalize(MAKE[sides](items)).relu()

    items = items_of(sides)
    result = torch.compile(function, backend=backend, fullgraph=True)(*items)
    assert len(graphs) == 1
    same(result, function(*items))
