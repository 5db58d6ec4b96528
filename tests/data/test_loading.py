"""Batches on their way through workers, shared memory and pinned memory."""

import os
import pickle

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import tv_tensors

from torchragged import Collate, RaggedBatch, collate
from torchragged.data import collation


def samples(count):
    return [(torch.rand(3, 2 + index % 5, 9 - index % 7), index) for index in range(count)]


def assert_loads(batches, expected):
    assert all(isinstance(images, RaggedBatch) for images, _ in batches)
    loaded = [(x, int(label)) for images, labels in batches for x, label in zip(images, labels)]
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers(method):
    data, options = samples(6), Collate(listed=1)
    loader = DataLoader(data, 4, num_workers=1, collate_fn=options, multiprocessing_context=method)
    batches = list(loader)
    assert_loads(batches, data)
    assert batches[0][0].is_shared() and batches[0][1] == [0, 1, 2, 3]


def test_the_function_pickles_too():
    assert pickle.loads(pickle.dumps(collate)) is collate


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_a_field_is_one_file_descriptor():
    def boxes(count):
        return tv_tensors.BoundingBoxes(torch.rand(count, 4), format="XYWH", canvas_size=(5, 7))

    data = [(image, boxes(index % 3)) for image, index in samples(128)]
    before = len(os.listdir("/proc/self/fd"))
    kept = list(DataLoader(data, 32, num_workers=1, collate_fn=collate))
    assert len(os.listdir("/proc/self/fd")) - before <= 4 * 2 + 4  # The loader's own pipes.
    for arrived, (_, given) in zip(kept[0][1], data):
        assert torch.equal(arrived, given)
        assert (arrived.format, arrived.canvas_size) == (given.format, (5, 7))


def test_a_worker_packs_into_shared_memory_and_leaves_cuda_alone(monkeypatch):
    monkeypatch.setattr(collation, "get_worker_info", object)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("asked about CUDA"))
    assert collate(samples(3))[0].is_shared()


@pytest.mark.parametrize(("cuda", "option"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("sides", [1, 2, 3])
def test_the_main_process_asks_for_one_pinned_buffer(monkeypatch, cuda, option, sides):
    data = [(torch.rand(3, *[length] * sides), length) for length in (5, 2)]
    empty, pinned = torch.empty, []

    def spy(*args, pin_memory=False, **kwargs):
        tensor = empty(*args, **kwargs)
        pinned.extend([tensor.data_ptr()] if pin_memory else [])
        return tensor

    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch, "empty", spy)
    images, _ = Collate(pin_memory=option, spatial_dims=sides)(data)
    assert pinned == ([images.data_ptr()] if cuda and option else [])


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("workers", [0, 1])
def test_pinned_batches_reach_the_gpu_without_a_wait(backend, workers):
    data = samples(6)
    loader = DataLoader(data, 4, num_workers=workers, pin_memory=workers > 0, collate_fn=collate)
    batches = list(loader)
    assert all(images.is_pinned() for images, _ in batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = [(images.to("cuda", non_blocking=True), labels) for images, labels in batches]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_loads([(images.cpu(), labels) for images, labels in moved], data)
