"""Rewrites the list in docs/operations.md from the override table."""

import textwrap
from pathlib import Path

import torchragged  # noqa: F401
from torchragged._subclass import BATCH_OVERRIDES, UNGUARDED_OVERRIDES, name_of

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operations.md"
MARK = "<!-- Written by scripts/list_operations.py from here on. -->\n"
FAMILIES = {
    "conv": "Convolution",
    "pool": "Pooling",
    "norm": "Normalization",
    "resample": "Resizing, padding and flipping",
    "reduce": "Reductions",
    "channels": "Along channels",
    "views": "Views",
    "loss": "Losses",
    "pointwise": "Pointwise, and conversions",
    "creation": "Creating and expanding",
    "autograd": "Autograd",
    "attributes": "Attributes",
}
ONLY_REFUSED = {"batch_norm_stats"}


def listing() -> str:
    handlers = {**BATCH_OVERRIDES, **UNGUARDED_OVERRIDES}
    sections = []
    for module, title in FAMILIES.items():
        names = {
            name_of(f) for f, handler in handlers.items() if handler.__module__.endswith(module)
        }
        shown = [
            f"`{name}`"
            for name in sorted(names - ONLY_REFUSED)
            if not name.startswith("_") and not (name.endswith("_") and name[:-1] in names)
        ]
        sections.append(f"### {title}\n\n{textwrap.fill(', '.join(shown), 100)}\n")
    return "\n".join(sections)


def page() -> str:
    return f"{PAGE.read_text().split(MARK)[0]}{MARK}\n{listing()}"


if __name__ == "__main__":
    PAGE.write_text(page())
