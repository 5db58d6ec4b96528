"""Every kind of TIFF file, against the pixels that were written."""

import itertools
import sys
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from data.tiff_writer import DEFLATE, LZW, PACKBITS, RAW, write_tiff
from torchragged import ImageFolder, read_image

WHITE_IS_ZERO, GREY, RGB, PALETTE, CMYK, YCBCR, LAB = 0, 1, 2, 3, 5, 6, 8
MODES = {RGB: "RGB", CMYK: "CMYK", YCBCR: "YCbCr", LAB: "LAB"}
OTHER, PREMULTIPLIED, ALPHA, UNDECLARED = 0, 1, 2, None
SIZE = 18, 21


@dataclass
class Kind:
    photometric: int
    dtype: str
    bits: int
    extras: tuple = ()

    def __str__(self):
        return "-".join(map(str, [self.photometric, self.dtype, self.bits, *self.extras[:3]]))

    def sample(self):
        """The samples to write, tags to write with them, and the RGB that they stand for."""
        random = np.random.default_rng(0)
        mode = MODES.get(self.photometric, "L")
        count, depth = Image.getmodebands(mode), min(self.bits, 16)
        shape = *SIZE, count + len(self.extras)
        if self.dtype[0] == "f":
            levels = random.integers(0, 256, shape)
            samples = levels / 255
        else:
            samples = random.integers(0, 2 ** min(depth, self.bits - (self.dtype[0] == "i")), shape)
            levels = samples >> depth - 8 if depth >= 8 else samples * 255 // (2**depth - 1)
        if PREMULTIPLIED in self.extras:
            white = 1 if self.dtype[0] == "f" else 2**depth - 1
            alpha = random.uniform(0.7, 1, SIZE)
            samples = samples * alpha[..., None]
            samples[..., count] = alpha * white
        samples = samples.astype(self.dtype)
        if self.photometric == PALETTE:
            table = random.integers(0, 65536, (3, 2**depth))
            return samples, {320: table.ravel()}, table.T[samples[..., 0]] >> 8
        levels = levels[..., :count].astype(np.uint8)
        levels = 255 - levels if self.photometric == WHITE_IS_ZERO else levels
        rgb = np.asarray(Image.frombytes(mode, SIZE[::-1], levels.tobytes()).convert("RGB"))
        return samples, {530: [1, 1]} if self.photometric == YCBCR else {}, rgb

    def write(self, path, samples, **layout):
        extras = [extra for extra in self.extras if extra is not UNDECLARED]
        return write_tiff(path, samples, self.photometric, self.bits, extras, **layout)


SMALL = [("u1", 1), ("u1", 2), ("u1", 4)]
USUAL = [("u1", 8), ("u2", 16), ("f4", 32)]
RARE = [("u2", 10), ("u2", 12), ("u2", 14), ("u4", 32), ("f2", 16), ("f8", 64)]
SIGNED = [("i1", 8), ("i2", 16), ("i4", 32)]
EXTRAS = [(OTHER,), (PREMULTIPLIED,), (ALPHA,), (UNDECLARED,), (ALPHA, OTHER), (OTHER,) * 12]
KINDS = [
    *(Kind(p, *d) for p in (WHITE_IS_ZERO, GREY, RGB) for d in SMALL + USUAL + RARE + SIGNED),
    *(Kind(p, *d, extras) for p in (GREY, RGB) for d in USUAL for extras in EXTRAS),
    *(Kind(PALETTE, *d) for d in SMALL + USUAL[:2]),
    *(Kind(p, *d) for p in (CMYK, YCBCR, LAB) for d in USUAL[:2]),
    *(Kind(p, "u1", 8, (e,)) for p in (WHITE_IS_ZERO, PALETTE, CMYK) for e in (OTHER, ALPHA)),
]


def layouts(**choices):
    return [dict(zip(choices, values)) for values in itertools.product(*choices.values())]


BOTH = False, True
QUICK = layouts(order="<>", planar=BOTH, compression=[RAW, DEFLATE])
FULL = [
    *layouts(order="<>", planar=BOTH, compression=[RAW, LZW], tiled=BOTH, fill_order=[1, 2]),
    *layouts(order="<>", planar=BOTH, compression=[RAW, PACKBITS], big=[True]),
]


@contextmanager
def without_the_extra():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "tifffile", None)
        patch.setitem(sys.modules, "imagecodecs", None)
        yield


def read(path, **options):
    return read_image(path, **options).permute(1, 2, 0).numpy()


def distance(first, second):
    return np.abs(first.astype(float) - second).max() if first.shape == second.shape else np.inf


def pillow_reads(path, rgb, tolerance):
    """Whether Pillow gives these colours, once its wide modes are scaled."""
    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            image = Image.open(file)
            if image.mode[0] in "IF":
                grey = np.asarray(image, float)
                grey = np.rint(grey * 255) if image.mode == "F" else grey // 256
                return distance(np.dstack([grey] * 3), rgb) <= tolerance
            return distance(np.asarray(image.convert("RGB")), rgb) <= tolerance
    except (OSError, ValueError):
        return False


def check(path, rgb, tolerance=0, warns=False):
    """The file reads right, and needs the extra only if Pillow cannot read it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert distance(read(path), rgb) <= tolerance
        assert [path.name in str(warning.message) for warning in caught] == [True] * warns
        with without_the_extra():
            if pillow_reads(path, rgb, tolerance):
                assert distance(read(path), rgb) <= tolerance
            else:
                with pytest.raises(OSError, match=rf"{path.name}.*torchragged\[bands\]"):
                    read(path)


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("choices", [QUICK, pytest.param(FULL, marks=pytest.mark.slow)], ids=len)
def test_every_kind_in_every_layout(tmp_path, kind, choices):
    samples, tags, rgb = kind.sample()
    stored = np.dstack([rgb, samples[..., 1:]]) if kind.photometric == PALETTE else samples
    dtype = "u1" if kind.photometric == PALETTE else bool if kind.bits == 1 else kind.dtype
    for layout in choices:
        name = "_".join(f"{key}{value}" for key, value in layout.items())
        path = kind.write(tmp_path / f"{name}.tif", samples, tags=tags, **layout)
        # Premultiplying rounds, and dividing by an alpha of 0.7 makes that up to two levels.
        # Pillow's two conversions from YCbCr round differently.
        tolerance = 2 if PREMULTIPLIED in kind.extras else int(kind.photometric == YCBCR)
        check(path, rgb, tolerance, warns=bool({OTHER, UNDECLARED} & set(kind.extras)))
        np.testing.assert_array_equal(read(path, as_stored=True), stored.astype(dtype), strict=True)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", [Kind(RGB, "u1", 8), Kind(RGB, "u2", 16)], ids=str)
def test_orientation_pages_and_sizes(tmp_path, kind, orientation):
    samples, _, rgb = kind.sample()
    upright = Image.fromarray(rgb)
    upright.getexif()[274] = orientation
    upright = ImageOps.exif_transpose(upright)
    for index, layout in enumerate(QUICK):
        path = tmp_path / f"{index}.tif"
        kind.write(path, samples, tags={274: [orientation]}, pages=2, **layout)
        check(path, np.asarray(upright))
        with pytest.warns(UserWarning, match="first of its 2 frames"):
            assert distance(read(path, as_stored=True) >> kind.bits - 8, np.asarray(upright)) == 0
    for options in layouts(max_side=[None, 7], as_stored=BOTH):
        folder = ImageFolder(tmp_path, **options)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            images = [image for image, _ in folder]
        assert folder.image_sizes.tolist() == [list(image.shape[1:]) for image in images]
        # Pillow turns before it shrinks, so it rounds the two axes in the other order.
        assert all(distance(image.numpy(), images[0].numpy()) <= 1 for image in images)


@pytest.mark.parametrize(
    ("compression", "options"),
    [
        *((name, {}) for name in ["zstd", "lzma", "png", "lerc"]),
        ("lzw", {"predictor": True}),
        ("zlib", {"predictor": True}),
        ("jpeg2000", {"compressionargs": {"reversible": True}}),
        ("jpegxl", {"compressionargs": {"lossless": True}}),
        ("webp", {"compressionargs": {"lossless": True}}),
    ],
)
def test_other_compressions(tmp_path, compression, options):
    depths = USUAL[: {"webp": 1, "png": 2, "jpeg2000": 2}.get(compression, 3)]
    photometrics = [RGB] if compression == "webp" else [GREY, RGB]
    orders = "<>" if compression in ("zstd", "lzma", "lzw", "zlib") else "<"
    for photometric, depth, order in itertools.product(photometrics, depths, orders):
        samples, _, rgb = Kind(photometric, *depth).sample()
        path = tmp_path / f"{photometric}_{depth[0]}_{order}.tif"
        layout = {"photometric": photometric, "compression": compression, "byteorder": order}
        tifffile.imwrite(path, samples.squeeze(), **layout, **options)
        check(path, rgb)
        np.testing.assert_array_equal(read(path, as_stored=True), samples, strict=True)


@pytest.mark.parametrize("options", layouts(bigtiff=BOTH, planarconfig=["contig", "separate"]))
def test_jpeg(tmp_path, options):
    rows, columns = np.mgrid[:32, :48]
    rgb = np.dstack([200 - rows, 40 + columns, 90 + rows + columns]).astype(np.uint8)
    data = rgb if options["planarconfig"] == "contig" else rgb.transpose(2, 0, 1)
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, data, photometric="rgb", compression="jpeg", byteorder=">", **options)
    check(path, rgb, tolerance=5)
    assert distance(read(path, as_stored=True), rgb) <= 5


@pytest.mark.parametrize("compression", ["group3", "group4", "tiff_ccitt"])
def test_faxes(tmp_path, compression):
    dots = np.random.default_rng(0).random(SIZE) > 0.5
    Image.fromarray(dots).save(tmp_path / "a.tif", compression=compression)
    check(tmp_path / "a.tif", np.dstack([dots * 255] * 3))
    if tifffile.COMPRESSION.CCITT_T6 in tifffile.TIFF.DECOMPRESSORS:  # Older releases lack it.
        np.testing.assert_array_equal(read(tmp_path / "a.tif", as_stored=True)[..., 0], dots)


def test_a_palette_of_bytes(tmp_path):
    samples, tags, rgb = Kind(PALETTE, "u1", 8).sample()
    check(write_tiff(tmp_path / "a.tif", samples, PALETTE, 8, tags={320: tags[320] >> 8}), rgb)


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_tiles_left_blank(tmp_path, compression):
    tiles = iter([np.full((16, 16), 200, np.uint8), None])
    options = {"shape": (16, 32), "dtype": "u1", "tile": (16, 16), "compression": compression}
    tifffile.imwrite(tmp_path / "a.tif", tiles, **options)
    check(tmp_path / "a.tif", np.broadcast_to(np.repeat([200, 0], 16)[:, None], (16, 32, 3)))


def test_a_volume_gives_its_first_slice(tmp_path):
    volume = np.random.default_rng(0).integers(0, 256, (5, 16, 16), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", volume, volumetric=True, tile=(1, 16, 16))
    check(tmp_path / "a.tif", np.dstack([volume[0]] * 3))
    with pytest.warns(UserWarning, match="first of its 5 frames"):
        assert distance(read(tmp_path / "a.tif", as_stored=True), volume[0, ..., None]) == 0


@pytest.mark.parametrize("flavour", ["imagej", "ome"])
@pytest.mark.filterwarnings("error")
def test_channels_stored_as_pages(tmp_path, flavour):
    stack = np.random.default_rng(0).integers(0, 4096, (2, 5, *SIZE), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", stack[0], metadata={"axes": "CYX"}, **{flavour: True})
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif", as_stored=True), stack[0])
    tifffile.imwrite(tmp_path / "b.tif", stack, metadata={"axes": "ZCYX"}, **{flavour: True})
    with pytest.warns(UserWarning, match="first of its 2 frames"):
        np.testing.assert_array_equal(read_image(tmp_path / "b.tif", as_stored=True), stack[0])


@pytest.mark.parametrize(
    ("photometric", "dtype", "value", "tags"),
    [
        *((GREY, dtype, -3, {}) for dtype in ["i1", "i2", "i8", "f4", "f8"]),
        (GREY, "u4", 70000, {}),
        (WHITE_IS_ZERO, "f4", 2, {}),
        (RGB, "f4", np.nan, {}),
        (CMYK, "u1", 9, {332: [2]}),  # Other inks.
        (32803, "u2", 9, {}),  # A colour filter array.
    ],
)
def test_samples_that_are_no_colours(tmp_path, photometric, dtype, value, tags):
    samples = np.full((2, 3, {RGB: 3, CMYK: 4}.get(photometric, 1)), value, dtype)
    path = write_tiff(tmp_path / "a.tif", samples, photometric, 8 * samples.itemsize, tags=tags)
    with pytest.raises(OSError, match=r"a\.tif.*as_stored=True"):
        read(path)
    np.testing.assert_array_equal(read(path, as_stored=True), samples, strict=True)


def test_unusual_ycbcr_is_refused(tmp_path):
    samples = np.full((4, 4, 3), 100, np.uint8)
    studio = [number for limit in (16, 235, 128, 240, 128, 240) for number in (limit, 1)]
    tags = [(532, 5, 6, studio)]
    write_tiff(tmp_path / "halved.tif", samples, YCBCR, 8, tags={530: [2, 2]})
    tifffile.imwrite(tmp_path / "studio.tif", samples, photometric="rgb", extratags=tags)
    with tifffile.TiffFile(tmp_path / "studio.tif", mode="r+b") as file:
        file.pages.first.tags[262].overwrite(YCBCR)
    for name, cause in {"halved.tif": "subsampling", "studio.tif": "YCBCR"}.items():
        with pytest.raises(OSError, match=f"{name}.*{cause}"):
            read(tmp_path / name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("as_stored", BOTH)
def test_bad_files_are_named(tmp_path, monkeypatch, as_stored):
    samples = np.random.default_rng(0).integers(0, 65536, (3, 40, 40), np.uint16)
    path = tmp_path / "a.tif"
    for compression in None, "lzw", "zlib":
        options = {"photometric": "rgb", "planarconfig": "separate", "compression": compression}
        tifffile.imwrite(path, samples, **options)
        whole = path.read_bytes()
        for length in 4, 8, 40, 1000, len(whole) - 9:
            path.write_bytes(whole[:length])
            with pytest.raises(OSError, match=r"a\.tif"):
                read(path, as_stored=as_stored)
    write_tiff(path, np.zeros((40, 40, 1), np.uint16), GREY, 10)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 700)
    with pytest.raises(OSError, match=r"a\.tif.*1600 pixels"):
        read(path, as_stored=as_stored)


def test_many_bands_print_nothing(tmp_path, caplog):
    path = write_tiff(tmp_path / "a.tif", np.zeros((2, 2, 13), np.uint16), GREY, 16, [OTHER] * 12)
    with pytest.warns(UserWarning, match="torchragged.*first 1 of its 13 bands.*as_stored"):
        read(path)
    assert not caplog.records


def test_a_folder_without_the_extra(tmp_path):
    write_tiff(tmp_path / "negative.tif", np.zeros((2, 2, 1), np.uint16), WHITE_IS_ZERO, 16)
    plain = write_tiff(tmp_path / "plain.tif", np.zeros((2, 2, 1), np.uint16), GREY, 16)
    with without_the_extra():
        with pytest.warns(UserWarning, match=r"negative\.tif.*torchragged\[bands\]"):
            assert ImageFolder(tmp_path, skip_unreadable=True).paths == [str(plain)]
        with pytest.raises(OSError, match=r"plain\.tif.*torchragged\[bands\]"):
            read(plain, as_stored=True)
