"""The command line: python -m torchragged {check,compare,info}."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from torchragged import _machine
from torchragged._check.report import check
from torchragged._compare.report import compare, plain_text


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m torchragged")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print what a bug report needs")
    device = "default: cuda if there is a GPU to serve, otherwise cpu"
    summary = "check every family of kernels against each image alone, and time a few layers"
    add = commands.add_parser("check", help=summary, description=summary).add_argument
    add("--device", metavar="D", help=device)
    add("--json", dest="json_file", metavar="FILE", type=Path, help="also write every result here")
    summary = "classify photos ragged, padded and one by one, and compare the results"
    add = commands.add_parser("compare", help=summary, description=summary).add_argument
    add("folder", nargs="?", metavar="FOLDER", help="default: the photos in scikit-image")
    add("--model", metavar="NAME", default="resnet18.a1_in1k", help="from timm (%(default)s)")
    add("--device", metavar="D", help=device)
    add("--no-pretrained", dest="pretrained", action="store_false", help="download no weights")
    add(
        "--max-side",
        metavar="N",
        type=_positive,
        default=1024,
        help="shrink photos with a longer side, for all methods alike (%(default)s)",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    try:
        if command == "check":
            return 0 if check(**options) else 1
        if command == "info":
            _machine.print_facts(_machine.facts())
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
