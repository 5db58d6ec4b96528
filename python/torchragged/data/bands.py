"""A file's pixels as `[H, W, C]` arrays, with any number of bands and any depth."""

from typing import IO, Any

import numpy as np
import torch
import torch.nn.functional as F

from torchragged._extras import require
from torchragged.data.sources import from_pil, without_palette


def white_of(pixels: np.ndarray, bits: int) -> int:
    return 1 if pixels.dtype.kind == "f" else 2 ** min(bits, 16) - 1


def check_range(pixels: np.ndarray, bits: int) -> None:
    white = white_of(pixels, bits)
    if pixels.dtype.kind == "c" or not 0 <= pixels.min() <= pixels.max() <= white:
        raise ValueError(
            f"its values span {pixels.min()} to {pixels.max()}, where 0 to {white} would be "
            "black to white. Pass as_stored=True and scale it yourself; collate takes any dtype"
        )


def to_bytes(pixels: np.ndarray, bits: int) -> np.ndarray:
    """Samples of `bits` bits as uint8."""
    check_range(pixels, bits)
    if pixels.dtype.kind == "f" or bits < 8:
        scale = np.float32(255 / white_of(pixels, bits))
        return np.rint(np.multiply(pixels, scale, dtype=np.float32)).astype(np.uint8)
    return (pixels >> min(bits, 16) - 8).astype(np.uint8)


def stored_bands(image: Any, file: IO[bytes]) -> np.ndarray:
    """Decodes what Pillow opened, through imagecodecs where Pillow would change the depth."""
    layout = image.tile[0].args if image.format in ("PNG", "PPM") else None
    if image.format == "PNG" and layout in ("LA;16B", "RGB;16B", "RGBA;16B"):
        # A transparent colour is decoded as one more band.
        return _decode("png", file)[..., : layout.index(";")]
    if image.format == "JPEG2000":
        return _decode("jpeg2k", file)
    if image.format == "AVIF":
        return _decode("avif", file, index=0)
    if image.format == "PPM" and image.mode in ("L", "I", "RGB"):
        white, dtype = (65535, np.uint16) if image.mode == "I" else (255, np.uint8)
        if isinstance(layout, tuple) and layout[-1] != white:
            raise ValueError(f"Pillow would rescale its values, from 0-{layout[-1]} to 0-{white}")
        return np.atleast_3d(np.asarray(image, dtype))
    return np.atleast_3d(from_pil(without_palette(image)).numpy())


def _decode(codec: str, file: IO[bytes], **options: Any) -> np.ndarray:
    file.seek(0)
    decode = getattr(require("imagecodecs", "bands"), f"{codec}_decode")
    return np.atleast_3d(decode(file.read(), **options))


def resized(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Bicubic and antialiased, in the same dtype."""
    if pixels.dtype.kind == "c":
        real, imaginary = (resized(part, height, width) for part in (pixels.real, pixels.imag))
        return real + 1j * imaginary
    if width == 1 < height:  # With antialiasing, torch gets a single column wrong.
        return resized(pixels.swapaxes(0, 1), width, height).swapaxes(0, 1)
    planes = torch.from_numpy(pixels.astype(np.result_type(pixels, np.float32))).permute(2, 0, 1)
    planes = F.interpolate(planes[None], (height, width), mode="bicubic", antialias=True)[0]
    values = planes.permute(1, 2, 0).numpy()
    if pixels.dtype.kind == "b":
        return values >= 0.5
    if pixels.dtype.kind != "f":
        limits = np.iinfo(pixels.dtype)
        # As a float, the largest 64-bit integer rounds up, out of its own range.
        values = np.rint(values).clip(limits.min, np.nextafter(limits.max + 1.0, 0) // 1)
    return values.astype(pixels.dtype)


def upright(pixels: np.ndarray, orientation: Any) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    return pixels[::-1] if orientation in (3, 4, 7, 8) else pixels
