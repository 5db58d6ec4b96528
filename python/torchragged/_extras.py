"""Optional dependencies."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"cannot import {module} ({error}). Install it with: pip install 'torchragged[{extra}]'"
        ) from error
