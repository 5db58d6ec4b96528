"""The cache that reuses the memory of large results on the CPU."""

import os

from torchragged import _C, _backends  # noqa: F401  (torch must be loaded before the module)

_DEFAULT_MEGABYTES = 2048


def empty_cache() -> int:
    """Frees the CPU memory that is kept for later results, and returns how many bytes that was."""
    return _C.empty_cache()


_variable = os.environ.get("TORCHRAGGED_CACHE_MB") or str(_DEFAULT_MEGABYTES)
if not _variable.isdecimal():
    raise RuntimeError(f"TORCHRAGGED_CACHE_MB={_variable}: expected a whole number of megabytes")
_C.set_option("cache_bytes", min(int(_variable), 2**40) * 10**6)
