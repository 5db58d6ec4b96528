import copy
import pickle
from itertools import combinations

import numpy as np
import pytest
import torch

from torchragged import PixelBudgetSampler


def plans(sizes, budget, ranks, **options):
    samplers = [
        PixelBudgetSampler(sizes, budget, num_replicas=ranks, rank=rank, **options)
        for rank in range(ranks)
    ]
    batches = [list(sampler) for sampler in samplers]
    assert [len(sampler) for sampler in samplers] == [len(batches[0])] * ranks
    assert len({len(own) for own in batches}) == 1
    return batches


def indices(batches):
    return sorted(index for own in batches for batch in own for index in batch)


def pixels(sizes, batches):
    areas = sizes.prod(1)
    return np.array([[areas[batch].sum() for batch in own] for own in batches])


def test_in_order_and_an_image_over_the_budget_goes_alone():
    sizes = [(2, 2), (2, 3), (1, 1), (9, 9), (1, 5), (1, 5), (1, 1)]
    assert list(PixelBudgetSampler(sizes, 10, shuffle=False)) == [[0, 1], [2], [3], [4, 5], [6]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_five_batches_on_two_ranks(shuffle):
    even = plans([(2, 2)] * 10, 8, 2, shuffle=shuffle)
    assert len(even[0]) == 3 and indices(even) == list(range(10))
    dropped = plans([(2, 2)] * 10, 8, 2, shuffle=shuffle, drop_last=True)
    assert len(dropped[0]) == 2 and len(set(indices(dropped))) == 8
    singles = plans([(2, 2)] * 5, 4, 2, shuffle=shuffle)
    assert len(singles[0]) == 3 and set(indices(singles)) == set(range(5))


def test_random_plans_keep_the_budget_and_every_image():
    random = np.random.default_rng(0)
    for seed in range(200):
        sizes = random.integers(1, 20, (random.integers(1, 120), 2))
        budget, ranks = int(random.integers(1, 1500)), int(random.integers(1, 6))
        batches = plans(sizes, budget, ranks, seed=seed, shuffle=seed % 3 > 0)
        lengths = np.array([[len(batch) for batch in own] for own in batches])
        assert lengths.min() >= 1
        assert ((pixels(sizes, batches) <= budget) | (lengths == 1)).all()
        assert set(indices(batches)) == set(range(len(sizes)))
        assert lengths.sum() == len(sizes) or lengths.max() == 1


@pytest.mark.parametrize(("count", "ranks"), [(20000, 4), (700, 8)])
def test_steps_are_full_and_ranks_are_level(count, ranks):
    sizes = np.random.default_rng(0).integers(100, 500, (count, 2))
    loads = pixels(sizes, plans(sizes, 3_000_000, ranks))
    assert loads.mean() > 0.8 * 3_000_000
    assert loads.sum(1).min() > 0.9 * loads.sum(1).max()
    assert loads.max(0).sum() < 1.05 * loads.mean(0).sum()  # The time spent waiting.


def test_the_order_follows_seed_and_epoch():
    def order(seed, epoch):
        sampler = PixelBudgetSampler(torch.full((50, 2), 3), 40, seed=seed)
        assert len(sampler) == 13
        sampler.set_epoch(epoch)
        return repr(list(sampler))

    assert order(0, 1) == order(0, 1)
    assert len({order(0, 0), order(0, 1), order(1, 0), order(-1, 0)}) == 4


def test_a_million_sizes():
    sizes = np.random.default_rng(0).integers(50, 1000, (1_000_000, 2), dtype=np.int16)
    sampler = PixelBudgetSampler(sizes, 4_000_000, num_replicas=8, rank=3)
    share = sizes.astype(np.int64).prod(1)[np.concatenate(list(sampler))].sum()
    assert share == pytest.approx(sizes.astype(np.int64).prod(1).sum() / 8, rel=1e-3)


def test_torchrun_sets_the_rank_before_there_is_a_group(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(PixelBudgetSampler([(1, 1)] * 2, 1, shuffle=False)) == [[1]]
    assert list(PixelBudgetSampler([(1, 1)] * 2, 1, shuffle=False, num_replicas=1)) == [[0], [1]]


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ([], {}, r"\[N, 2\]"),
        ([(2, 3, 4, 4)], {}, r"\[N, 2\]"),
        ([(1.5, 2)], {}, "integers"),
        ([(1, 1), (0, 2)], {}, "image 1 is 0x2"),
        ([(2**40, 2**40)], {}, "a side must be"),
        ([(1, 1)], {"max_pixels": 0}, "max_pixels"),
        ([(1, 1)], {"num_replicas": 2}, "needs a rank"),
        ([(1, 1)], {"num_replicas": 2, "rank": 2}, "rank 2"),
    ],
)
def test_bad_arguments(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        PixelBudgetSampler(sizes, **{"max_pixels": 9, **options})


def epochs_of(sizes, budget, ranks, count, **options):
    """For each epoch, each rank's batches."""
    samplers = [
        PixelBudgetSampler(sizes, budget, num_replicas=ranks, rank=rank, **options)
        for rank in range(ranks)
    ]
    length = len(samplers[0])
    for epoch in range(count):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        batches = [list(sampler) for sampler in samplers]
        assert {len(each) for each in (*samplers, *batches)} == {length}
        yield batches


@pytest.mark.parametrize("drop_last", [False, True])
def test_every_epoch_is_as_long_and_keeps_the_budget(drop_last):
    random = np.random.default_rng(1)
    for seed in range(150):
        kinds = random.integers(1, 20, (random.choice([2, 3, 100]), 2))
        sizes = random.choice(kinds, random.integers(1, 80))
        budget, ranks = int(random.integers(1, 700)), int(random.integers(1, 5))
        for batches in epochs_of(sizes, budget, ranks, 6, seed=seed, drop_last=drop_last):
            lengths = np.array([[len(batch) for batch in own] for own in batches])
            assert (lengths >= 1).all()
            assert ((pixels(sizes, batches) <= budget) | (lengths == 1)).all()
            seen = indices(batches)
            assert len(set(seen)) == len(seen) or (lengths.max() == 1 and not drop_last)
            assert set(seen) == set(range(len(sizes))) or (drop_last and ranks > 1)


def test_a_length_that_few_orders_reach():
    # Only pairs that add up to the budget fill 12 batches, and seed 0 happens to draw them.
    widths = np.empty(24, int)
    drawn = np.random.default_rng([0, 0]).permutation(24)
    widths[drawn] = [width for small in range(30, 42) for width in (small, 100 - small)]
    sizes = np.stack([np.ones(24, int), widths], 1)
    epochs = list(epochs_of(sizes, 100, 1, 5))
    assert all(pixels(sizes, batches).tolist() == [[100] * 12] for batches in epochs)
    assert len(set(map(repr, epochs))) == 5


@pytest.mark.parametrize("ranks", [1, 4])
def test_later_epochs_are_as_full_and_as_mixed(ranks):
    sizes = np.random.default_rng(0).integers(100, 500, (20000, 2))
    met = set()
    for batches in epochs_of(sizes, 600_000, ranks, 6):
        assert np.percentile(pixels(sizes, batches), 1) > 0.6 * 600_000
        pairs = {pair for own in batches for b in own for pair in combinations(sorted(b), 2)}
        assert len(pairs & met) < 0.01 * len(pairs)
        met |= pairs


def test_an_epoch_does_not_depend_on_those_before_it():
    sizes = np.random.default_rng(0).integers(1, 20, (200, 2))
    for epoch, (batches,) in enumerate(epochs_of(sizes, 500, 1, 8)):
        resumed = PixelBudgetSampler(sizes, 500)
        resumed.set_epoch(epoch)
        resumed = pickle.loads(pickle.dumps(resumed))
        started = iter(resumed)
        resumed.set_epoch(99)
        assert list(started) == batches


def test_the_inner_sampler_follows_copies_and_can_be_assigned():
    original = PixelBudgetSampler([(1, 1)], 1)
    original.sampler.set_epoch(1)
    twin = copy.copy(original)
    twin.sampler.set_epoch(2)
    assert (original.epoch, twin.epoch) == (1, 2)
    twin.sampler = original
    assert twin.sampler is original


def test_a_sampler_made_before_the_group_warns(monkeypatch):
    early = PixelBudgetSampler([(1, 1)] * 2, 1, shuffle=False)
    whole = PixelBudgetSampler([(1, 1)] * 2, 1, shuffle=False, num_replicas=1)
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    with pytest.warns(UserWarning, match="torchragged.*init_process_group") as caught:
        assert list(early) == list(whole) == [[0], [1]]
    assert len(caught) == 1
