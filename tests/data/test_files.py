import sys
import warnings

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps
from torch.utils.data import DataLoader

from torchragged import ImageFolder, collate, read_image


def noise(height=20, width=30):
    return Image.fromarray(torch.randint(0, 256, (height, width, 3), dtype=torch.uint8).numpy())


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or noise()).save(path, **options)
    return path


def oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("name", "mode", "colour", "options", "pixel"),
    [
        ("a.png", "L", 77, {}, [77, 77, 77]),
        ("a.jpg", "L", 77, {}, [77, 77, 77]),
        ("a.png", "LA", (77, 9), {}, [77, 77, 77]),
        ("a.png", "1", 1, {}, [255, 255, 255]),
        ("a.jpg", "CMYK", (0, 255, 255, 0), {"quality": 100}, [255, 0, 0]),
        ("a.tif", "CMYK", (0, 255, 255, 0), {}, [255, 0, 0]),
        ("a.gif", "P", (10, 20, 30), {}, [10, 20, 30]),
        ("a.png", "P", (10, 20, 30), {"transparency": b"\x80"}, [10, 20, 30]),
        ("a.png", "RGBA", (10, 20, 30, 40), {}, [10, 20, 30]),
        ("a.png", "I;16", 40000, {}, [156, 156, 156]),
        ("a.tif", "I;16B", 40000, {}, [156, 156, 156]),
        ("a.pgm", "I", 40000, {}, [156, 156, 156]),
        ("a.tif", "F", 0.2, {}, [51, 51, 51]),
        ("a.jpg", "L", 77, {"exif": b"Exif\0\0garbled data"}, [77, 77, 77]),
        ("a.png", "L", 77, {"exif": b"Exif\0\0garbled data"}, [77, 77, 77]),
        ("a.png", "L", 77, {"exif": b"Exif\0\0MM\0*"}, [77, 77, 77]),
        ("really_a.jpg", "RGB", (1, 2, 3), {"format": "PNG"}, [1, 2, 3]),
    ],
)
def test_colours(tmp_path, name, mode, colour, options, pixel):
    path = save(tmp_path / name, Image.new(mode, (3, 2), colour), **options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        image = read_image(path)
    assert image.dtype == torch.uint8 and image.shape == (3, 2, 3)
    assert image.flatten(1).T.tolist() == [pixel] * 6


@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_orientation(tmp_path, extension, orientation):
    path = save(tmp_path / f"a.{extension}", noise(2, 3), exif=oriented(orientation))
    with Image.open(path) as image:
        upright = torch.from_numpy(np.array(ImageOps.exif_transpose(image))).permute(2, 0, 1)
    size = [3, 2] if 5 <= orientation <= 8 else [2, 3]
    assert list(upright.shape[1:]) == size
    assert torch.equal(read_image(path), upright)
    assert ImageFolder(tmp_path).image_sizes.tolist() == [size]


def test_the_longest_side(tmp_path):
    ramp = Image.linear_gradient("L")
    save(tmp_path / "a.jpg", ramp.resize((1001, 403)), exif=oriented(6))
    save(tmp_path / "b.png", ramp.resize((3000, 1)))
    save(tmp_path / "c.png")
    save(tmp_path / "d.tif", ramp.resize((200, 100)), exif=oriented(8))
    folder = ImageFolder(tmp_path, max_side=50)
    assert folder.image_sizes.tolist() == [[50, 20], [1, 50], [20, 30], [50, 25]]
    assert [list(image.shape[1:]) for image, _ in folder] == folder.image_sizes.tolist()
    whole = read_image(tmp_path / "a.jpg").float()
    expected = torch.nn.functional.adaptive_avg_pool2d(whole, (50, 20))
    torch.testing.assert_close(folder[0][0].float(), expected, rtol=0, atol=2)
    with pytest.raises(ValueError, match="max_side"):
        ImageFolder(tmp_path, max_side=0)


def test_sizes_come_from_the_headers(tmp_path, monkeypatch):
    for extension in ("jpg", "png", "tif", "webp", "gif", "bmp"):
        save(tmp_path / f"a.{extension}")
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded pixels"))
    assert ImageFolder(tmp_path).image_sizes.tolist() == [[20, 30]] * 6


def test_a_flat_folder(tmp_path):
    names = ["B.JPG", "a b.png", "été.Jpeg"]
    for name in names:
        save(tmp_path / name)
    for stray in ("notes.txt", "._B.JPG", "Thumbs.db"):
        (tmp_path / stray).write_text("no image")
    (tmp_path / "empty.png").mkdir()
    folder = ImageFolder(tmp_path, return_paths=True, transform=lambda image: image[:1])
    images, labels, paths = next(iter(DataLoader(folder, 3, collate_fn=collate)))
    assert paths == folder.paths == [str(tmp_path / name) for name in names]
    assert labels.tolist() == [-1] * 3 and folder.classes == [] and images.shape[1] == 1


def test_a_folder_for_each_class(tmp_path):
    for name in ("dog/1.png", "cat/young/2.png", "cat/3.png", ".cache/4.png", "__MACOSX/5.png"):
        save(tmp_path / name)
    (tmp_path / "cow").mkdir()
    (tmp_path / "cat" / "loop").symlink_to(tmp_path)
    folder = ImageFolder(tmp_path)
    assert folder.classes == ["cat", "cow", "dog"]
    assert [label for _, label in folder] == folder.labels == [0, 0, 2]
    save(tmp_path / "preview.png")
    with pytest.raises(ValueError, match=r"preview.png.*by_class"):
        ImageFolder(tmp_path)
    assert ImageFolder(tmp_path, by_class=True).labels == [0, 0, 2]
    assert ImageFolder(tmp_path, by_class=False).labels == [-1] * 4


def test_bad_files_are_named_or_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 5000)
    for name in ("cut.jpg", "cut.png"):
        path = save(tmp_path / name, noise(60, 60))
        path.write_bytes(path.read_bytes()[:1500])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "gone.png").symlink_to(tmp_path / "nowhere")
    save(tmp_path / "huge.png", Image.new("L", (200, 200)))
    save(tmp_path / "metres.tif", Image.new("F", (2, 2), 8848.0))
    bad = sorted(path.name for path in tmp_path.iterdir())
    good = save(tmp_path / "whole.png")
    strict = ImageFolder(tmp_path)
    for index, name in enumerate(bad):
        with pytest.raises(OSError, match=name):
            strict[index]
    with pytest.warns(UserWarning) as caught:
        folder = ImageFolder(tmp_path, skip_unreadable=True, return_paths=True)
        _, _, paths = collate(list(folder))
    assert paths == [str(good)] and len(folder.image_sizes) == len(folder) == 4
    assert all(any(name in str(warning.message) for warning in caught) for name in bad)


def test_a_folder_pickled_by_release_0_1_0(tmp_path):
    path = save(tmp_path / "a.png", Image.new("L", (8, 4), 77))
    state = {"transform": None, "classes": [], "paths": [str(path)], "labels": [-1]}
    state |= {"_max_side": 4, "_return_paths": False, "_skip": False}
    folder = ImageFolder.__new__(ImageFolder)
    vars(folder).update(state)
    assert folder.image_sizes.tolist() == [[2, 4]]
    assert torch.equal(folder[0][0], torch.full((3, 2, 4), 77, dtype=torch.uint8))


def test_no_images(tmp_path):
    with pytest.raises(FileNotFoundError, match="no readable image"):
        ImageFolder(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        ImageFolder(tmp_path / "absent")


def test_a_missing_decoder_names_the_extra(tmp_path, monkeypatch):
    save(tmp_path / "a.png")
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match=r"torchragged\[images\]"):
        ImageFolder(tmp_path, skip_unreadable=True)
