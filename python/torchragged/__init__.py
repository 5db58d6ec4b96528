"""Batch images of different sizes without resizing, cropping or padding."""

from torchragged import _overrides, nn  # noqa: F401
from torchragged._adapt.adapted import adapt
from torchragged._batch import RaggedBatch, _rebuild_batch  # noqa: F401
from torchragged._coordinates import coordinates
from torchragged._exact import exact_mode, is_exact_mode_enabled, set_exact_mode
from torchragged._memory import empty_cache
from torchragged._per_image import per_image
from torchragged._trace import trace
from torchragged.data.collation import Collate, collate
from torchragged.data.files import ImageFolder, read_image
from torchragged.data.records import decollate
from torchragged.data.sampler import PixelBudgetSampler
from torchragged.data.statistics import channel_stats
from torchragged.nn.fusion import fuse

__all__ = [
    "Collate",
    "ImageFolder",
    "PixelBudgetSampler",
    "RaggedBatch",
    "adapt",
    "channel_stats",
    "collate",
    "coordinates",
    "decollate",
    "empty_cache",
    "exact_mode",
    "fuse",
    "is_exact_mode_enabled",
    "nn",
    "per_image",
    "read_image",
    "set_exact_mode",
    "trace",
]
