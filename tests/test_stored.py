"""What users stored with a release opens whole and runs. fixtures/write.py wrote the files."""

import copy
import io
from pathlib import Path

import pytest
import torch

import torchragged
from fixtures.write import LAYOUTS
from oracle import assert_close
from torchragged import RaggedBatch

RELEASE = Path(__file__).parent / "fixtures" / "release_0_1_0"


def assert_each_close(actual, expected):
    for ours, alone in zip(actual, expected, strict=True):
        assert (ours.shape, ours.dtype) == (alone.shape, alone.dtype)
        assert_close(ours, alone)


def saved_again(value, weights_only):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


@pytest.fixture(scope="module")
def batches():
    return torch.load(RELEASE / "batches.pt", weights_only=True)


@pytest.mark.parametrize("line", LAYOUTS)
def test_a_batch_opens_in_every_layout(batches, line):
    batch, images = batches[line]["batch"], batches[line]["images"]
    assert isinstance(batch, RaggedBatch) and batch.dim() == images[0].dim() + 1
    assert torch.equal(batch.image_sizes, batches[line]["sizes"])
    assert_each_close(batch.unbind(), images)
    assert_each_close(saved_again(batch, weights_only=True).unbind(), images)
    squares = batch.double().square().sum(list(range(1, batch.dim())))
    assert_close(squares, torch.stack([image.double().square().sum() for image in images]))


@pytest.mark.parametrize("line", LAYOUTS)
def test_a_stored_batch_meets_a_new_one(batches, line):
    new = eval(line, {"x": batches["x"]["batch"]})
    products = [image * image for image in batches[line]["images"]]
    assert_each_close((batches[line]["batch"] * new).unbind(), products)


@pytest.mark.parametrize("name", ["fused", "partly fused", "per_image", "per_image, plain"])
def test_a_whole_model_opens(name):
    saved = torch.load(RELEASE / "models.pt", weights_only=False)[name]
    model, batch = saved["model"], RaggedBatch.from_images(saved["inputs"])
    for twin in model, copy.deepcopy(model), saved_again(model, weights_only=False):
        assert_each_close(twin(batch).unbind(), saved["outputs"])
    assert_close(model(saved["inputs"][0][None])[0], saved["outputs"][0])
    assert_each_close(model.float()(batch.float()).unbind(), [y.float() for y in saved["outputs"]])


def test_a_partly_fused_model_is_still_fused():
    model = torch.load(RELEASE / "models.pt", weights_only=False)["partly fused"]["model"]
    assert any(isinstance(layer, torchragged.nn.Conv2d) for layer in model.body.forward.modules())


def test_an_exported_program_runs_on_other_sizes():
    program = torch.export.load(RELEASE / "program.pt2")
    saved = torch.load(RELEASE / "program_results.pt", weights_only=True)
    batch = RaggedBatch.from_images(saved["inputs"])
    values, sizes, rows = program.module()(batch.values(), batch.image_sizes)
    assert_each_close(RaggedBatch.from_packed(values, sizes).unbind(), saved["images"])
    assert_each_close(rows, saved["rows"])
    odd = RaggedBatch.from_images([torch.rand(3, 4, 4).double(), torch.rand(3, 5, 4).double()])
    with pytest.raises(RuntimeError, match=r"image 1|Runtime assertion"):
        program.module()(odd.values(), odd.image_sizes)


def test_a_sampler_keeps_its_epoch_and_its_batches():
    saved = torch.load(RELEASE / "loading.pt", weights_only=False)
    sampler, orders = saved["sampler"], saved["orders"]
    assert (list(sampler), len(sampler)) == (orders[3], len(orders[3]))
    # Epoch 4 took one step more, and is now packed into as many as the saved epoch.
    other_rank = copy.copy(sampler)
    other_rank.rank = 0
    sampler.epoch = other_rank.epoch = 4
    assert len(list(sampler)) == len(sampler) == len(orders[3]) == len(orders[4]) - 1
    assert sorted(index for batch in [*sampler, *other_rank] for index in batch) == list(range(24))


def test_a_collate_keeps_its_options():
    collate = torch.load(RELEASE / "loading.pt", weights_only=False)["collate"]
    shapes = {"depth": (2, 2), "grid": (5, 5, 3), "box": (4,)}
    samples = [
        {"image": torch.rand(*size, 3), **{key: torch.rand(shape) for key, shape in shapes.items()}}
        for size in [(5, 6), (7, 2)]
    ]
    batch = collate(samples)
    assert_each_close(batch["image"], [sample["image"].permute(2, 0, 1) for sample in samples])
    for key, kind in {"depth": RaggedBatch, "grid": torch.Tensor, "box": list}.items():
        assert type(batch[key]) is kind
        assert_each_close(batch[key], [sample[key] for sample in samples])
