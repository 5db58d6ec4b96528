"""The command line: python -m torchragged {compare,info}."""

import argparse
import importlib.metadata
import platform
import sys
from collections.abc import Sequence

import torch

from torchragged import _C, _backends
from torchragged._compare.report import compare, plain_text


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m torchragged")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print what a bug report needs")
    summary = "classify photos ragged, padded and one by one, and compare the results"
    add = commands.add_parser("compare", help=summary, description=summary).add_argument
    add("folder", nargs="?", metavar="FOLDER", help="default: the photos in scikit-image")
    add("--model", metavar="NAME", default="resnet18.a1_in1k", help="from timm (%(default)s)")
    add("--device", metavar="D", help="default: cuda if there is a GPU to serve, otherwise cpu")
    add("--no-pretrained", dest="pretrained", action="store_false", help="download no weights")
    add(
        "--max-side",
        metavar="N",
        type=_positive,
        default=1024,
        help="shrink photos with a longer side, for all methods alike (%(default)s)",
    )
    return parser


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _cards() -> list[str]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [
        f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
        for card in map(torch.cuda.get_device_properties, range(count))
    ]


def _print_info() -> None:
    facts = {
        "torchragged": _version("torchragged"),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": f"{torch.__version__}, for CUDA {torch.version.cuda or 'none'}",
        **{name: _version(name) for name in ("numpy", "pillow", "torchvision", "timm")},
        "compiler": _C.COMPILER,
        "CPU kernels": f"{_backends.instruction_set()} (of {', '.join(_C.instruction_sets())})",
        "CPU threads": torch.get_num_threads(),
        "CUDA kernels": _C.CUDA_BUILD or "not built",
        "GPUs": "; ".join(_cards()) or "none",
    }
    for name, value in facts.items():
        print(f"{name:<14}{value}")


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        if options.pop("command") == "info":
            _print_info()
        else:
            compare(**options)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        print(f"error: {plain_text(str(error), sys.stderr)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
