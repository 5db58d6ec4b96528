"""TIFF files: which kinds Pillow reads right, and the rest through tifffile."""

import math
from typing import IO, Any

import numpy as np

from torchragged._extras import require
from torchragged.data.bands import check_range, to_bytes, white_of

# Tags.
_BITS, _COMPRESSION, _PHOTOMETRIC, _FILL_ORDER, _STRIP_OFFSETS = 258, 259, 262, 266, 273
_ORIENTATION, _SAMPLES, _PLANAR, _COLOUR_MAP, _TILE_OFFSETS, _INK_SET = 274, 277, 284, 320, 324, 332
_EXTRA_SAMPLES, _SAMPLE_FORMAT, _SUBSAMPLING, _DEPTH = 338, 339, 530, 32997
# The luma coefficients and the ranges of YCbCr that Pillow assumes, by tag.
_USUAL_YCBCR = {529: (0.299, 0.587, 0.114), 532: (0, 255, 128, 255, 128, 255)}

_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK, _YCBCR, _LAB = 0, 1, 2, 3, 5, 6, 8
_MODES = {_WHITE_IS_ZERO: "L", _GREY: "L", _RGB: "RGB", _CMYK: "CMYK", _YCBCR: "YCbCr", _LAB: "LAB"}
_COLOUR_BANDS = {_RGB: 3, _CMYK: 4, _YCBCR: 3, _LAB: 3}
_UNCOMPRESSED, _JPEGS = 1, (6, 7, 33007, 34892)
_OPTIONAL_COMPRESSIONS = 34925, 50000, 50001  # LZMA, Zstandard and WebP.
_PREMULTIPLIED = 1


def is_tiff(file: IO[bytes]) -> bool:
    file.seek(0)
    return file.read(4) in require("PIL.TiffImagePlugin", "images").PREFIXES


def open_with_pillow(file: IO[bytes], decode: bool) -> Any:
    """Pillow's image, or None if the file is of a kind that Pillow refuses or gets wrong."""
    pillow = require("PIL.Image", "images")
    if _is_beyond_pillow(file):
        return None
    try:
        image = pillow.open(file)
    except pillow.UnidentifiedImageError:
        return None
    tags = image.tag_v2
    if _is_misread(image):
        return None
    if decode and _may_be_refused(tags):
        try:
            image.load()
        except (OSError, ValueError):
            return None
    if decode and image.mode == "L" and 2 in tags.get(_SAMPLE_FORMAT, ()):
        check_range(np.asarray(image).view(np.int8), 8)  # Pillow ignores the sign.
    return image


def _is_beyond_pillow(file: IO[bytes]) -> bool:
    """Kinds on which Pillow would print a complaint before it gave up."""
    file.seek(0)
    header = file.read(16)
    if header.startswith(b"MM\0+"):  # Big-endian BigTIFF.
        return True
    plugin = require("PIL.TiffImagePlugin", "images")
    tags = plugin.ImageFileDirectory_v2(header if header.startswith(b"II+") else header[:8])
    file.seek(tags.next)
    tags.load(file)
    return tags.get(_SAMPLES, 1) > plugin.MAX_SAMPLESPERPIXEL and tags.get(_PLANAR) != 2


def _is_misread(image: Any) -> bool:
    tags = image.tag_v2
    photometric, bits = tags.get(_PHOTOMETRIC), tags.get(_BITS, (1,))[0]
    compressed = tags.get(_COMPRESSION, _UNCOMPRESSED) != _UNCOMPRESSED
    big_endian = tags.prefix == b"MM"
    if (
        bits == 12
        or (photometric == _WHITE_IS_ZERO and bits > 8)
        or (compressed and big_endian and image.mode in ("I", "F"))  # Its bytes are swapped twice.
        or image.mode == "La"
        or (photometric == _PALETTE and _has_byte_colours(tags[_COLOUR_MAP]))
        or (photometric == _CMYK and tags.get(_INK_SET, 1) != 1)
        or (not compressed and (_is_sparse(tags) or tags.get(_DEPTH, 1) > 1))
    ):
        return True
    if photometric == _YCBCR and not compressed and image.mode != "L":
        usual = _is_usual_ycbcr({tag: tags[tag] for tag in _USUAL_YCBCR if tag in tags})
        return image.mode != "YCbCr" or tags.get(_SUBSAMPLING, (1, 1)) != (1, 1) or not usual
    if tags.get(_PLANAR) != 2:
        return False
    declared = _COLOUR_BANDS.get(photometric, 1) + len(tags.get(_EXTRA_SAMPLES, ()))
    miscounted = tags.get(_SAMPLES, 1) != declared
    if photometric == _LAB or (miscounted and (compressed or _TILE_OFFSETS in tags)):
        return True
    # Uncompressed planes are copied as they lie, which is right only if Pillow holds them so.
    as_held = bits == 8 or (photometric == _GREY and (bits == 1 or (bits == 32 and not big_endian)))
    return not compressed and not (as_held and photometric and tags.get(_FILL_ORDER, 1) == 1)


def _may_be_refused(tags: Any) -> bool:
    """Which of these kinds Pillow fails to decode varies with its version and its build."""
    return (
        2 in (tags.get(_PLANAR), tags.get(_FILL_ORDER))
        or tags.get(_COMPRESSION) in _OPTIONAL_COMPRESSIONS
        or tags.get(_PHOTOMETRIC) == _YCBCR
        or _is_sparse(tags)
    )


def _is_sparse(tags: Any) -> bool:
    return 0 in tags.get(_TILE_OFFSETS, tags.get(_STRIP_OFFSETS, ()))


def _has_byte_colours(colour_map: Any) -> bool:
    """The standard asks for 16 bits, but some programs write 8."""
    return bool(0 < np.max(colour_map) < 256)


def _is_usual_ycbcr(values: dict[int, Any]) -> bool:
    return all(
        np.allclose(np.array(value, float), _USUAL_YCBCR[tag], atol=1e-3)
        for tag, value in values.items()
    )


def bands_left_out(image: Any) -> str | None:
    """What reading it as RGB loses, besides alpha."""
    tags: Any = image.tags if isinstance(image, Tiff) else image.tag_v2
    samples, colours = tags.get(_SAMPLES, 1), _COLOUR_BANDS.get(tags.get(_PHOTOMETRIC), 1)
    if tags.get(_COMPRESSION) in _JPEGS and samples == 3:  # Old files can lack the photometric tag.
        colours = colours if _PHOTOMETRIC in tags else 3
    if samples <= colours + np.count_nonzero(tags.get(_EXTRA_SAMPLES, ())):
        return None
    return f"only the first {colours} of its {samples} bands. Pass as_stored=True to keep them all"


class Tiff:
    """The first image of a file, through tifffile. Only the header is read at first."""

    format = "TIFF"

    def __init__(self, file: IO[bytes], as_stored: bool) -> None:
        try:
            require("imagecodecs", "bands")
            tifffile = require("tifffile", "bands")
        except ImportError as error:
            need = "as_stored needs tifffile" if as_stored else "Pillow cannot read this TIFF right"
            raise ImportError(f"{need}, and torchragged {error}") from None
        file.seek(0)
        self._file = tifffile.TiffFile(file)
        if not self._file.pages:
            raise ValueError("it holds no image")
        self._pages = [self._file.pages.first]
        self.pages_left_out: str | None = None
        if as_stored:
            self._choose_pages(self._file.series[0])
        self._page = page = self._pages[0].keyframe
        self.size = page.imagewidth, page.imagelength
        limit = require("PIL.Image", "images").MAX_IMAGE_PIXELS
        if not 0 < math.prod(self.size) <= 2 * (limit or math.inf):
            raise ValueError(f"it has {math.prod(self.size)} pixels; see Image.MAX_IMAGE_PIXELS")
        codes = _COMPRESSION, _PHOTOMETRIC, _ORIENTATION, _SAMPLES, _INK_SET, _EXTRA_SAMPLES
        self.tags = {c: page.tags[c].value for c in (*codes, *_USUAL_YCBCR) if c in page.tags}
        self.orientation = self.tags.get(_ORIENTATION)

    def _choose_pages(self, series: Any) -> None:
        """Microscopes store each channel as a page."""
        shape = list(series.shape)
        while math.prod(shape) > len(series):
            shape.pop()
        first = tuple(slice(None) if axis == "C" else 0 for axis in series.axes[: len(shape)])
        chosen = np.arange(len(series)).reshape(shape)[first].ravel().tolist()
        self._pages = [series[index] for index in chosen]
        frames = series.size * series.keyframe.imagedepth // (series.keyframe.size * len(chosen))
        if frames > 1:
            self.pages_left_out = f"only the first of its {frames} frames"

    def _samples(self) -> np.ndarray:
        planes = []
        for page in self._pages:
            ends = map(sum, zip(page.dataoffsets, page.databytecounts))
            if max(ends) > page.parent.filehandle.size:
                raise ValueError("the file is truncated")
            # The axes are separate bands, depth, height, width and interleaved bands.
            planes.extend(page.asarray(squeeze=False, maxworkers=1)[:, 0])
        return planes[0] if len(planes) == 1 else np.concatenate(planes, 2)

    def _look_up(self, samples: np.ndarray) -> np.ndarray:
        colours = self._page.colormap.T
        colours = colours if _has_byte_colours(colours) else colours >> 8
        return colours.astype(np.uint8).take(samples[..., 0], 0)

    def bands(self) -> np.ndarray:
        samples = self._samples()
        if self._page.photometric != _PALETTE or len(self._pages) > 1:
            return samples
        colours, others = self._look_up(samples), samples[..., 1:]
        return np.concatenate([colours, others], 2) if others.size else colours

    def colours(self) -> Any:
        """An 8-bit Pillow image."""
        page, pillow = self._page, require("PIL.Image", "images")
        if page.photometric == _PALETTE:
            return pillow.fromarray(self._look_up(self._samples()))
        mode, samples = self._mode(), self._samples()
        count = pillow.getmodebands(mode)
        # Bands of unequal depths are decoded to a whole byte each.
        bits = page.bitspersample if isinstance(page.bitspersample, int) else 8
        colours = samples[..., :count]
        if _PREMULTIPLIED in page.extrasamples:
            check_range(colours, bits)
            alpha = samples[..., count + page.extrasamples.index(_PREMULTIPLIED), None]
            shares = np.divide(
                colours, alpha, np.zeros(colours.shape), where=alpha > 0, dtype=float
            )
            colours = (shares.clip(0, 1) * white_of(samples, bits)).astype(samples.dtype)
        colours = to_bytes(colours, bits)
        if self.tags.get(_PHOTOMETRIC, _GREY if bits > 8 else _WHITE_IS_ZERO) == _WHITE_IS_ZERO:
            colours = 255 - colours
        return pillow.frombytes(mode, self.size, colours.tobytes())

    def _mode(self) -> str:
        page = self._page
        if page.photometric == _YCBCR and page.samplesperpixel == 1:
            return "L"
        if page.photometric == _YCBCR and page.compression in _JPEGS and page.planarconfig == 1:
            return "RGB"  # The JPEG decoder converts.
        rationals = {tag: self.tags[tag] for tag in _USUAL_YCBCR if tag in self.tags}
        ycbcr = {tag: np.divide(value[::2], value[1::2]) for tag, value in rationals.items()}
        if (
            page.photometric not in _MODES
            or (page.photometric == _CMYK and self.tags.get(_INK_SET, 1) != 1)
            or (page.photometric == _YCBCR and not _is_usual_ycbcr(ycbcr))
        ):
            name = getattr(page.photometric, "name", page.photometric)
            raise ValueError(f"its kind of {name} has no known RGB. Pass as_stored=True")
        return _MODES[page.photometric]
