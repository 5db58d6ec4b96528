"""Writes a TIFF file of any kind, including those that no library will write."""

import struct
import zlib

import imagecodecs
import numpy as np

RAW, LZW, DEFLATE, PACKBITS = 1, 5, 8, 32773
_ENCODERS = {
    RAW: bytes,
    LZW: imagecodecs.lzw_encode,
    DEFLATE: zlib.compress,
    PACKBITS: imagecodecs.packbits_encode,
}
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def _packed(block, bits, order):
    if bits == 8 * block.itemsize:
        return block.astype(block.dtype.newbyteorder(order)).tobytes()
    digits = block[..., None] >> np.arange(bits)[::-1] & 1
    return np.packbits(digits.reshape(len(block), -1), axis=1).tobytes()


def write_tiff(
    path, pixels, photometric, bits, extras=(), *, order="<", planar=False, compression=RAW,
    tiled=False, fill_order=1, big=False, pages=1, tags=None,
):  # fmt: skip
    """`pixels` is `[H, W, C]`. Further pages hold it upside down."""
    height, width, bands = pixels.shape
    offset, count = ("Q", "Q") if big else ("I", "H")
    room = struct.calcsize(offset)
    data = bytearray(b"II" if order == "<" else b"MM")
    data += struct.pack(order + "3H", 43, 8, 0) if big else struct.pack(order + "H", 42)

    def append(chunk):
        data.extend(bytes(len(data) % 2) + chunk)
        return len(data) - len(chunk)

    link = append(bytes(room))
    for page in range(pages):
        image = pixels[::-1] if page else pixels
        rows, columns = (16, 16) if tiled else (3, width)
        if tiled:
            image = np.pad(image, [(0, -height % 16), (0, -width % 16), (0, 0)])
        chunks = [
            _ENCODERS[compression](_packed(plane[y : y + rows, x : x + columns], bits, order))
            for plane in (np.split(image, bands, 2) if planar else [image])
            for y in range(0, height, rows)
            for x in range(0, width, columns)
        ]
        starts = [append(c.translate(_REVERSED_BITS) if fill_order == 2 else c) for c in chunks]
        lengths = list(map(len, chunks))
        fields = {
            256: [width], 257: [height], 258: [bits] * bands, 259: [compression],
            262: [photometric], 266: [fill_order], 277: [bands], 284: [1 + planar], 338: extras,
            339: ["uif".index(pixels.dtype.kind) + 1] * bands,
            **({322: [16], 323: [16], 324: starts, 325: lengths} if tiled else
               {273: starts, 278: [rows], 279: lengths}),
            **(tags or {}),
        }  # fmt: skip
        entries = []
        for code, values in sorted(fields.items()):
            if len(values):
                kind, letter = (4, "I") if code in (256, 257, 273, 279, 324, 325) else (3, "H")
                value = struct.pack(f"{order}{len(values)}{letter}", *values)
                if len(value) > room:
                    value = struct.pack(order + offset, append(value))
                entries.append(
                    struct.pack(f"{order}2H{offset}{room}s", code, kind, len(values), value)
                )
        directory = append(struct.pack(order + count, len(entries)) + b"".join(entries))
        struct.pack_into(order + offset, data, link, directory)
        link = append(bytes(room))
    path.write_bytes(data)
    return path
