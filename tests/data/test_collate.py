import collections
import dataclasses
import warnings
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision import tv_tensors

from torchragged import Collate, RaggedBatch, collate, decollate

SIZES = [(5, 7), (1, 3), (6, 2)]
Sample = collections.namedtuple("Sample", "image label")


@dataclasses.dataclass(frozen=True)
class Record:
    image: torch.Tensor
    extras: dict


def tensors(channels=(3,), sizes=SIZES):
    return [torch.randint(0, 256, (*channels, *size), dtype=torch.uint8) for size in sizes]


def arrays(channels=3):
    return [image.permute(1, 2, 0).contiguous().numpy() for image in tensors((channels,))]


def boxes(count):
    return tv_tensors.BoundingBoxes(torch.rand(count, 4), format="XYWH", canvas_size=(5, 7))


def assert_holds(batch, images):
    assert isinstance(batch, RaggedBatch)
    for actual, image in zip(batch, images, strict=True):
        assert type(actual) is torch.Tensor
        torch.testing.assert_close(actual, torch.as_tensor(image), rtol=0, atol=0)


def channels_first(images):
    return [np.array(image).transpose(2, 0, 1).copy() for image in images]


@pytest.mark.parametrize(
    "make",
    [
        lambda image, label: (image, label),
        lambda image, label: [image, label],
        Sample,
        lambda image, label: collections.OrderedDict(label=label, image=image),
        lambda image, label: Record(image, {"pair": (label, [label, "x", 0.5])}),
    ],
)
def test_structure_is_kept_there_and_back(make):
    samples = [make(image, label) for label, image in enumerate(tensors())]
    batch = collate(samples)
    assert type(batch) is type(samples[0])
    records = [dict(sample) for sample in samples] if isinstance(batch, dict) else samples
    assert repr(decollate(batch)) == repr(records)


def test_other_fields_collate_as_usual():
    fields = {
        "int": 3,
        "float": 0.1,
        "bool": True,
        "numpy": np.float32(2),
        "numpy_bool": np.True_,
        "scalar": torch.tensor(1),
        "vector": np.arange(4),
        "matrix": torch.eye(4),
        "video": torch.ones(2, 3, 4, 4),
        "size": [3, 4],
    }
    batch = collate([{"image": image, "name": "a", **fields} for image in tensors()])
    del batch["image"]
    assert batch.pop("name") == ["a"] * 3
    torch.testing.assert_close(batch, default_collate([fields] * 3), rtol=0, atol=0)


def test_what_cannot_be_stacked_is_listed():
    columns = [[Path("a")] * 3, [None, 1, 2], [[1], [], [2, 3]], [[]] * 3, [{"a": 1}, None, None]]
    assert list(collate(zip(tensors(), *columns))[1:]) == columns


def test_images_of_one_size_are_ragged_too():
    for images in (tensors(sizes=[(4, 4)] * 3), tensors(sizes=[(4, 4)])):
        assert_holds(collate(images), images)


def test_the_layout_is_declared_and_never_guessed():
    images = [np.zeros((1, 1000, 3), np.uint8), np.zeros((3, 5, 3), np.uint8)]
    assert collate(images).image_sizes.tolist() == [[1, 1000], [3, 5]]
    images = tensors()
    assert_holds(Collate(array_layout="CHW")([image.numpy() for image in images]), images)
    last = Collate(tensor_layout="HWC")
    assert_holds(last([image.permute(1, 2, 0) for image in images]), images)
    assert_holds(last([tv_tensors.Image(image) for image in images]), images)


def read_only(array):
    array.flags.writeable = False
    return array


def in_records(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", "<f4")])
    records["value"] = array
    return records["value"]


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a,
        lambda a: a[..., ::-1],
        lambda a: a[::-1, ::-1],
        lambda a: a[::-1],
        lambda a: a[:, ::2],
        lambda a: a > 99,
        lambda a: a.astype(np.uint16) * 257,
        lambda a: a.astype(">u2"),
        lambda a: a.astype(">f4"),
        np.asfortranarray,
        read_only,
        in_records,
    ],
)
def test_arrays_as_they_come(change):
    images = [change(array) for array in arrays()]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batch = collate(images)
    assert_holds(batch, channels_first(a.astype(a.dtype.newbyteorder("=")) for a in images))


@pytest.mark.parametrize(
    ("mode", "colour", "pixel"),
    [
        ("RGB", (1, 2, 3), torch.tensor([1, 2, 3], dtype=torch.uint8)),
        ("RGBA", (1, 2, 3, 4), torch.tensor([1, 2, 3, 4], dtype=torch.uint8)),
        ("L", 77, torch.tensor([77], dtype=torch.uint8)),
        ("P", (9, 8, 7), torch.tensor([9, 8, 7], dtype=torch.uint8)),
        ("1", 255, torch.tensor([True])),
        ("I;16", 40000, torch.tensor([40000], dtype=torch.uint16)),
        ("I;16B", 40000, torch.tensor([40000], dtype=torch.uint16)),
        ("I", -5, torch.tensor([-5], dtype=torch.int32)),
        ("F", 0.5, torch.tensor([0.5])),
    ],
)
def test_pil_modes(mode, colour, pixel):
    batch, _ = collate([(Image.new(mode, (w, h), colour), 0) for h, w in SIZES])
    assert_holds(batch, [pixel[:, None, None].expand(-1, *size) for size in SIZES])
    assert torch.equal(batch.values()[0].view(torch.uint8), pixel.view(torch.uint8))


def test_grey_images_without_a_channel_axis():
    planes = tensors(())
    images, masks, matrices = collate([(p.numpy(), p.numpy() > 9, np.eye(2)) for p in planes])
    assert_holds(images, [plane[None] for plane in planes])
    assert_holds(masks, [plane > 9 for plane in planes])
    assert matrices.shape == (3, 2, 2)
    assert_holds(collate([(plane, 0) for plane in planes])[0], planes)


def as_palette(mask):
    image = Image.fromarray(mask.numpy())
    image.putpalette([200] * 768)
    return image


@pytest.mark.parametrize(
    "convert",
    [
        torch.clone,
        torch.Tensor.numpy,
        tv_tensors.Mask,
        as_palette,
        lambda m: Image.fromarray(m.numpy()),
    ],
)
@pytest.mark.parametrize("sizes", [SIZES, [(4, 6)] * 2])
def test_masks(convert, sizes):
    images, masks = tensors(sizes=sizes), tensors((), sizes)
    batch = collate([{"mask": convert(m), "image": x / 255} for x, m in zip(images, masks)])
    assert_holds(batch["mask"], masks)


def test_a_second_grey_picture_of_another_size_is_an_image():
    pairs = [(Image.new("L", (w, h)), Image.new("L", (2 * w, 2 * h))) for h, w in SIZES]
    assert [batch.ndim for batch in collate(pairs)] == [4, 4]


def test_boxes_stay_lists():
    for make in (torch.zeros, np.zeros):
        _, listed = collate(zip(tensors(), [make((count, 4)) for count in (0, 2, 2)]))
        assert type(listed) is list and [len(item) for item in listed] == [0, 2, 2]
    given = [boxes(4), boxes(4)]
    _, listed = collate(zip(tensors(sizes=[(4, 4)] * 2), given))
    assert type(listed) is list and all(a is b for a, b in zip(listed, given))


def test_masks_with_a_plane_for_each_object():
    single = [tv_tensors.Mask(mask) for mask in tensors((1,))]
    assert_holds(collate(zip(tensors(), single))[1], [m.as_subclass(torch.Tensor) for m in single])
    assert type(collate(zip(tensors(), single, [boxes(1)] * 3))[1]) is list
    varying = [tv_tensors.Mask(torch.ones(count, *size)) for count, size in enumerate(SIZES)]
    assert type(collate(zip(tensors(), varying))[1]) is list


def test_options_fix_each_fields_type():
    small = tensors((), [(2, 2)] * 3)
    samples = [
        (image, {"boxes": torch.ones(2, 4), "heat": torch.ones(2, 3, 3), "depth": depth})
        for image, depth in zip(tensors(), small)
    ]
    _, target = Collate(listed="boxes", stacked=["1.heat"], ragged=["depth"])(samples)
    assert type(target["boxes"]) is list
    assert type(target["heat"]) is torch.Tensor and target["heat"].shape == (3, 2, 3, 3)
    assert_holds(target["depth"], small)
    _, targets = Collate(listed=1)(samples)
    assert all(target is sample[1] for target, sample in zip(targets, samples, strict=True))
    _, target = Collate(stacked=1, listed="boxes")(samples)
    assert [type(field) for field in target.values()] == [list, torch.Tensor, torch.Tensor]
    (stacked,) = Collate(stacked=0)([(Image.new("RGB", (3, 2), (1, 2, 3)),)] * 4)
    assert stacked.shape == (4, 3, 2, 3) and stacked[0, :, 0, 0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("layout", ["CHW", "HWC"])
def test_gradients_reach_the_images(layout):
    images = [torch.randn(3, side, 3, requires_grad=True) for side in (2, 5)]
    Collate(tensor_layout=layout)(images).square().sum().backward()
    assert all(torch.equal(image.grad, 2 * image) for image in images)


def test_none_samples_are_dropped():
    first, second, _ = tensors()
    with pytest.warns(UserWarning, match="1 of 3"):
        images, labels = collate([(first, 0), None, (second, 2)])
    assert_holds(images, [first, second])
    assert labels.tolist() == [0, 2]
    with pytest.warns(UserWarning, match="2 of 2"):
        assert collate([None, None]) is None
    assert decollate(None) == []


RGB, GREY = torch.ones(3, 2, 2), torch.ones(1, 2, 2)


@pytest.mark.parametrize(
    ("options", "samples", "message"),
    [
        ({}, [], "empty"),
        ({}, [{"photo": RGB}, {"photo": GREY}], "'photo', image 1 .* same number of channels"),
        ({}, [np.ones((2, 2, 3)), np.ones((2, 2))], "image 1 .* same number of channels"),
        ({}, [np.ones((3, 2, 4)), np.ones((3, 4, 2))], "array_layout"),
        ({}, [Image.new("RGB", (1, 1)), Image.new("L", (1, 1))], r"image 1 .*convert\('RGB'\)"),
        ({}, [Image.new("RGBA", (1, 1)), Image.new("CMYK", (1, 1))], "CMYK"),
        ({}, [RGB, RGB.byte()], "image 1 has dtype"),
        ({}, [RGB, torch.ones(3, 0, 2)], "image 1 is 0x2"),
        ({}, [(RGB, 0), (None, 1)], "field '0', sample 1 is a NoneType"),
        ({}, [(RGB, 0), (RGB,)], "sample 1 has"),
        ({}, [{"a": RGB}, {"a": RGB, "b": 1}], r"sample 1 has \['a', 'b'\]"),
        ({"listed": "boxs"}, [{"boxes": RGB}], r"'boxs'; there are \['boxes'\]"),
        ({"stacked": 0}, [(RGB,), (GREY,)], "field '0' cannot be stacked: sample 1"),
        ({"ragged": 1}, [(RGB, 1)], "field '1' cannot be ragged"),
        ({"ragged": 1, "listed": 1}, [], "ragged and listed"),
        ({"array_layout": "NHWC"}, [], "'CHW' or 'HWC'"),
    ],
)
def test_bad_input(options, samples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Collate(**options)(samples)


def test_records_are_ready_for_pandas():
    scores = torch.tensor([0.5, 0.25], requires_grad=True)
    batch = {"id": ("a", "b"), "score": scores, "n": np.array([1, 2]), "loss": scores.sum()}
    records = decollate({**batch, "model": "m", "row": pandas.Series([7, 8], index=[5, 0])})
    assert records[1] == {"id": "b", "score": 0.25, "n": 2, "loss": 0.75, "model": "m", "row": 8}
    assert pandas.DataFrame(records).dtypes[["score", "n"]].tolist() == ["float64", "int64"]


def test_decollate_is_not_misled_by_two_of_everything():
    samples = [(image, torch.rand(2, 4), [3, 4]) for image in tensors(sizes=SIZES[:2])]
    torch.testing.assert_close(decollate(Collate(listed=1)(samples)), samples)
    assert decollate(default_collate([(1, "a"), (2, "b")])) == [[1, "a"], [2, "b"]]


def test_decollate_refuses_what_does_not_line_up():
    with pytest.raises(ValueError, match="'id': 2, 'score': 3"):
        decollate({"id": ["a", "b"], "score": torch.ones(3)})
    with pytest.raises(ValueError, match="found no tensor"):
        decollate({"loss": 1.0})
    with pytest.raises(TypeError, match="set at 'id'"):
        decollate({"id": {1, 2}})
