"""Reading image files, and folders of them."""

import functools
import os
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from torchragged._extras import require
from torchragged.data import bands, tiff
from torchragged.data.sources import from_array, from_pil, without_palette

FilePath = str | os.PathLike[str]

# HEIC needs a plugin. It is here so that a phone's photos are reported, and not passed over.
_EXTENSIONS = ".avif .bmp .gif .heic .heif .jfif .jp2 .jpe .jpeg .jpg .pbm .pgm .png .pnm .ppm "
_EXTENSIONS += ".tga .tif .tiff .webp"
_ORIENTATION_TAG = 0x0112
# What makes each EXIF orientation upright. From 5 on, that exchanges the sides.
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def read_image(path: FilePath, *, max_side: int | None = None, as_stored: bool = False) -> Tensor:
    """Decodes a file to upright uint8 RGB, `[3, H, W]`, shrunk if a side exceeds `max_side`.

    `as_stored` keeps the file's own bands, dtype and values, as `[C, H, W]`. A file that is
    damaged, oversized or no image raises an OSError that names it.
    """
    _check_side(max_side)
    with _opened(path) as file:
        image, orientation = _header(file, as_stored, decode=True)
        size = _shrunk(image.size, max_side)
        if as_stored:
            pixels = _read_stored(image, file, size, orientation)
            partial = image.pages_left_out if isinstance(image, tiff.Tiff) else None
        else:
            pixels = _read_rgb(image, size, orientation)
            partial = tiff.bands_left_out(image) if image.format == "TIFF" else None
    if partial:
        warnings.warn(f"torchragged reads {os.fspath(path)!r} in part: {partial}", stacklevel=2)
    return pixels.permute(2, 0, 1)


class ImageFolder(Dataset[Any]):
    """The images of a flat folder, or of a folder for each class, as `(image, label)`.

    Images are `[C, H, W]`, as `read_image` gives them with `max_side` and `as_stored`, and then
    pass through `transform`.

    Labels index `classes`, and are -1 in a flat folder. `by_class` settles which kind a folder is.
    `return_paths` adds each file's path to its sample. With `skip_unreadable`, a bad file gives a
    warning and is left out, or its sample is None, which `collate` drops, if only decoding shows
    the damage.
    """

    _as_stored = False  # For pickles of version 0.1.0.

    def __init__(
        self,
        root: FilePath,
        *,
        transform: Callable[[Tensor], Any] | None = None,
        max_side: int | None = None,
        as_stored: bool = False,
        by_class: bool | None = None,
        return_paths: bool = False,
        skip_unreadable: bool = False,
    ) -> None:
        _check_side(max_side)
        self.transform, self._as_stored = transform, as_stored
        self._max_side, self._return_paths, self._skip = max_side, return_paths, skip_unreadable
        root = os.path.expanduser(root)
        self.classes, found = _list_folder(root, by_class)
        if skip_unreadable:
            sizes = [self._attempt(self._read_size, path) for path, _ in found]
            found = [entry for entry, size in zip(found, sizes) if size is not None]
            self.image_sizes = torch.tensor([size for size in sizes if size is not None])
        if not found:
            raise FileNotFoundError(
                f"found no readable image in {root!r}; looked for {_EXTENSIONS}"
            )
        self.paths: list[str] = [path for path, _ in found]
        self.labels: list[int] = [label for _, label in found]

    @functools.cached_property
    def image_sizes(self) -> Tensor:
        """Int64 `[N, 2]`, H then W, before `transform`. Reads each file's header, once."""
        return torch.tensor([self._read_size(path) for path in self.paths])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Any, ...] | None:
        path = self.paths[index]
        read = functools.partial(read_image, max_side=self._max_side, as_stored=self._as_stored)
        image = self._attempt(read, path)
        if image is None:
            return None
        sample = image if self.transform is None else self.transform(image), self.labels[index]
        return (*sample, path) if self._return_paths else sample

    def _read_size(self, path: str) -> tuple[int, int]:
        with _opened(path) as file:
            image, orientation = _header(file, self._as_stored, decode=False)
            width, height = _shrunk(image.size, self._max_side)
        return (width, height) if orientation in (5, 6, 7, 8) else (height, width)

    def _attempt(self, read: Callable[[str], Any], path: str) -> Any:
        try:
            return read(path)
        except OSError as error:
            if not self._skip:
                raise
            warnings.warn(f"skipping a file: {error} (torchragged.ImageFolder)", stacklevel=3)
            return None


def _pillow() -> Any:
    return require("PIL.Image", "images")


def _check_side(max_side: int | None) -> None:
    if max_side is not None and (not isinstance(max_side, (int, np.integer)) or max_side < 1):
        raise ValueError(f"max_side must be a positive integer or None, not {max_side!r}")


@contextmanager
def _opened(path: FilePath) -> Iterator[IO[bytes]]:
    """The file. Whatever goes wrong while it is read becomes an OSError that names it."""
    pillow, name = _pillow(), os.fspath(path)
    with open(name, "rb") as file:
        try:
            yield file
        except pillow.UnidentifiedImageError:
            raise OSError(f"cannot read {name!r}: it is in no format that Pillow knows") from None
        except Exception as error:  # Decoders raise errors of many types on damaged files.
            raise OSError(f"cannot read {name!r}: {error}") from error


def _header(file: IO[bytes], as_stored: bool, decode: bool) -> tuple[Any, Any]:
    """A Pillow image or a `Tiff`, and the EXIF orientation that is left to apply.

    No pixels are read unless `decode` allows it.
    """
    if not tiff.is_tiff(file):
        image = _pillow().open(file)
        return image, _orientation(image)
    if not as_stored and (image := tiff.open_with_pillow(file, decode)) is not None:
        return image, None  # Pillow turns these itself.
    image = tiff.Tiff(file, as_stored)
    return image, image.orientation


def _orientation(image: Any) -> Any:
    try:
        # A PNG's own `getexif` decodes the pixels to look behind them, where viewers do not look.
        return _pillow().Image.getexif(image).get(_ORIENTATION_TAG)
    except (SyntaxError, struct.error):  # Garbled EXIF data does not spoil the pixels.
        return None


def _shrunk(size: tuple[int, int], max_side: int | None) -> tuple[int, int]:
    if max_side is None or max(size) <= max_side:
        return size
    first, second = (max(1, round(side * max_side / max(size))) for side in size)
    return first, second


def _read_stored(image: Any, file: IO[bytes], size: tuple[int, int], orientation: Any) -> Tensor:
    pixels = image.bands() if isinstance(image, tiff.Tiff) else bands.stored_bands(image, file)
    if size != image.size:
        pixels = bands.resized(pixels, size[1], size[0])
    return from_array(bands.upright(pixels, orientation)).contiguous()


def _read_rgb(image: Any, size: tuple[int, int], orientation: Any) -> Tensor:
    image, region = image.colours() if isinstance(image, tiff.Tiff) else image, None
    if size != image.size:
        # A JPEG decodes at a fraction of its size; twice the target keeps the quality.
        _, region = image.draft(None, (2 * size[0], 2 * size[1])) or (None, None)
    image = _as_rgb(image)
    if size != image.size:
        image = image.resize(size, _pillow().Resampling.BICUBIC, region)
    if orientation in _TURNS:
        image = image.transpose(_pillow().Transpose[_TURNS[orientation]])
    return from_pil(image)


def _as_rgb(image: Any) -> Any:
    if image.mode[0] in "IF":  # `convert` would clip these at 255.
        image = _pillow().fromarray(bands.to_bytes(np.asarray(image), 16))
    image = without_palette(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _entries(folder: str) -> tuple[list[str], list[str]]:
    """A folder's own image files and its folders, by name, less hidden ones."""
    with os.scandir(folder) as scan:
        entries = [e for e in scan if not e.name.startswith(".") and e.name != "__MACOSX"]
    extensions = tuple(_EXTENSIONS.split())
    files = [e.path for e in entries if e.name.lower().endswith(extensions) and not e.is_dir()]
    return sorted(files), sorted(entry.path for entry in entries if entry.is_dir())


def _images_under(folder: str, above: frozenset[str]) -> list[str]:
    real = os.path.realpath(folder)
    if real in above:  # A link that leads back up.
        return []
    files, folders = _entries(folder)
    return files + [path for inner in folders for path in _images_under(inner, above | {real})]


def _list_folder(root: str, by_class: bool | None) -> tuple[list[str], list[tuple[str, int]]]:
    """The classes, and each image with its label."""
    loose, folders = _entries(root)
    above = frozenset([os.path.realpath(root)])
    sorted_in = [
        (path, label)
        for label, folder in enumerate(folders)
        for path in _images_under(folder, above)
    ]
    if by_class is None and loose and sorted_in:
        raise ValueError(
            f"{root!r} holds images both directly, such as {loose[0]!r}, and in folders. Pass "
            "by_class=True to read only the folders, as classes, or by_class=False to read all"
        )
    if by_class or (by_class is None and sorted_in):
        return [Path(folder).name for folder in folders], sorted_in
    return [], [(path, -1) for path in loose + [path for path, _ in sorted_in]]
