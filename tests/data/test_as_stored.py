"""`as_stored` in formats other than TIFF, and with the other options."""

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torch.utils.data import DataLoader

from torchragged import ImageFolder, collate, read_image


def noise(bands, dtype, top=None, size=(40, 50)):
    top = top or np.iinfo(dtype).max
    return np.random.default_rng(0).integers(0, top, (*size, bands), dtype, endpoint=True)


def assert_stored(path, pixels, **options):
    image = read_image(path, as_stored=True, **options).permute(1, 2, 0)
    assert image.is_contiguous()
    np.testing.assert_array_equal(image.numpy(), pixels, strict=True)


@pytest.mark.parametrize("bands", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("extension", "dtype", "top", "options"),
    [
        ("png", np.uint8, None, {}),
        ("png", np.uint16, None, {}),
        ("jp2", np.uint8, None, {"reversible": True}),
        ("jp2", np.uint16, 4095, {"reversible": True, "bitspersample": 12}),
        ("avif", np.uint16, 1023, {"level": 100, "bitspersample": 10, "speed": 10}),
    ],
)
def test_bands_and_depth_are_kept(tmp_path, extension, dtype, top, options, bands):
    pixels, path = noise(bands, dtype, top), tmp_path / f"a.{extension}"
    imagecodecs.imwrite(path, pixels.squeeze(), **options)
    assert_stored(path, pixels)


def test_formats_that_pillow_decodes(tmp_path):
    for name, pixels in {
        "a.bmp": noise(3, np.uint8),
        "a.tga": noise(4, np.uint8),
        "a.ppm": noise(3, np.uint8),
        "a.pgm": noise(1, np.uint16),
        "a.pbm": noise(1, np.uint8) > 127,
        "a.png": noise(1, np.uint8) > 127,
        "a.jpg": np.full((8, 8, 1), 77, np.uint8),
    }.items():
        Image.fromarray(pixels.squeeze()).save(tmp_path / name)
        assert_stored(tmp_path / name, pixels)
    Image.new("P", (3, 2), (10, 20, 30)).save(tmp_path / "a.gif")
    assert_stored(tmp_path / "a.gif", np.full((2, 3, 3), (10, 20, 30), np.uint8))


@pytest.mark.parametrize("header", [b"P6 1 1 65535 ", b"P5 3 1 1023 "])
def test_values_that_pillow_would_rescale_are_refused(tmp_path, header):
    (tmp_path / "a.pnm").write_bytes(header + bytes([1] * 6))
    with pytest.raises(OSError, match=r"a\.pnm.*rescale"):
        read_image(tmp_path / "a.pnm", as_stored=True)


@pytest.mark.parametrize("extension", ["png", "jpg", "avif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(tmp_path, extension, orientation):
    exif, path = Image.Exif(), tmp_path / f"a.{extension}"
    exif[0x0112] = orientation
    Image.fromarray(noise(3, np.uint8, size=(4, 6))).save(path, exif=exif)
    assert torch.equal(read_image(path, as_stored=True), read_image(path))


@pytest.mark.parametrize("dtype", ["bool", "u1", "u2", "i2", "u4", "i8", "f2", "f4", "f8", "c8"])
@pytest.mark.parametrize(
    ("size", "shrunk"), [((40, 50), (16, 20)), ((100, 2), (20, 1)), ((2, 100), (1, 20))]
)
def test_shrinking_keeps_the_dtype(tmp_path, dtype, size, shrunk):
    top = 1 if dtype == "bool" else 255
    pixels = noise(5, np.uint8, 1, size) * top  # Sharp edges overshoot.
    options = {"photometric": "minisblack", "planarconfig": "separate"}
    tifffile.imwrite(tmp_path / "a.tif", pixels.astype(dtype).transpose(2, 0, 1), **options)
    image = read_image(tmp_path / "a.tif", as_stored=True, max_side=20).numpy()
    planes = [Image.fromarray(plane) for plane in pixels.astype("f4").transpose(2, 0, 1)]
    expected = np.stack([plane.resize(shrunk[::-1], Image.Resampling.BICUBIC) for plane in planes])
    if image.dtype.kind in "bu":
        expected = expected.clip(0, 1 if dtype == "bool" else np.iinfo(dtype).max)
    assert image.dtype == dtype and image.shape == expected.shape
    tolerance = 0.501 if image.dtype.kind in "biu" else 0.07 if dtype == "f2" else 1e-3
    assert np.abs(image - expected).max() <= tolerance


def test_shrinking_does_not_wrap_around(tmp_path):
    edge = np.repeat(np.array([[0, 65535]] * 8, np.uint16), 16, 1)
    tifffile.imwrite(tmp_path / "a.tif", edge)
    row = read_image(tmp_path / "a.tif", as_stored=True, max_side=8)[0, 0].tolist()
    assert row == sorted(row) and (row[0], row[-1]) == (0, 65535)


def test_a_folder_of_many_bands(tmp_path):
    scenes = [noise(13, np.uint16, size=size) for size in [(5, 9), (7, 4)]]
    for index, scene in enumerate(scenes):
        options = {"photometric": "minisblack", "planarconfig": "contig"}
        tifffile.imwrite(tmp_path / f"été {index}.tif", scene, **options)
    folder = ImageFolder(tmp_path, as_stored=True)
    images, _ = next(iter(DataLoader(folder, 2, collate_fn=collate)))
    assert torch.equal(folder.image_sizes, images.image_sizes)
    for image, scene in zip(images, scenes, strict=True):
        np.testing.assert_array_equal(image.permute(1, 2, 0).numpy(), scene, strict=True)
