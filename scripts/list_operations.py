"""Rewrites the list in docs/operations.md from the override table."""

import textwrap
from pathlib import Path

import torchragged  # noqa: F401
from torchragged._subclass import BATCH_OVERRIDES, UNGUARDED_OVERRIDES, name_of

PAGE = Path(__file__).resolve().parents[1] / "docs" / "operations.md"
MARK = "<!-- Written by scripts/list_operations.py from here on. -->\n"
# Each section, and the files in `_overrides/` whose handlers it lists.
FAMILIES = {
    "Convolution": "conv",
    "Pooling": "pool unpool",
    "Normalization": "norm",
    "Resizing, padding and flipping": "resample pad flips",
    "Sampling": "sampling",
    "Reductions": "reduce",
    "Finding values": "searching",
    "Fourier transforms": "fourier",
    "Along any dimension of an image": "along_axis",
    "Along a dimension of constant length": "along_channels matrices",
    "Views": "views reshape complex",
    "Indexing, joining and splitting": "indexing masks joining composed patches",
    "Products": "products",
    "Attention": "attention multihead triangles",
    "Recurrent layers": "recurrent",
    "Losses": "loss ctc",
    "Pointwise": "pointwise",
    "Conversions": "conversions",
    "Creating and expanding": "creation",
    "Autograd": "autograd",
    "Attributes": "attributes",
}
ONLY_REFUSED = {"batch_norm_stats"}


def listing() -> str:
    handlers = {**BATCH_OVERRIDES, **UNGUARDED_OVERRIDES}
    sections = []
    files = {f: handler.__module__.rpartition(".")[2] for f, handler in handlers.items()}
    for title, family in FAMILIES.items():
        names = {name_of(f) for f, file in files.items() if file in family.split()}
        shown = [
            f"`{name}`"
            for name in sorted(names - ONLY_REFUSED)
            if name.isidentifier()
            and not name.startswith("_")
            and not (name.endswith("_") and name[:-1] in names)
        ]
        sections.append(f"### {title}\n\n{textwrap.fill(', '.join(shown), 100)}\n")
    return "\n".join(sections)


def page() -> str:
    return f"{PAGE.read_text().split(MARK)[0]}{MARK}\n{listing()}"


if __name__ == "__main__":
    PAGE.write_text(page())
