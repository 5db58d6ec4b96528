"""What the commands need to know about this machine and this build."""

import importlib.metadata
import platform
import re
import sys

import torch

from torchragged import _C, _backends

_OLDEST_CARD = 8, 0


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _card_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _card(index: int) -> str:
    card = torch.cuda.get_device_properties(index)
    return f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"


def facts() -> dict[str, str]:
    """What a bug report needs."""
    return {
        "torchragged": _version("torchragged"),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "torch": f"{torch.__version__}, for CUDA {torch.version.cuda or 'none'}",
        **{name: _version(name) for name in ("numpy", "pillow", "torchvision", "timm")},
        "compiler": _C.COMPILER,
        "CPU kernels": f"{_backends.instruction_set()} (of {', '.join(_C.instruction_sets())})",
        "CPU threads": str(torch.get_num_threads()),
        "CUDA kernels": _C.CUDA_BUILD or "not built",
        "GPUs": "; ".join(map(_card, range(_card_count()))) or "none",
    }


def print_facts(facts: dict[str, str]) -> None:
    for name, value in facts.items():
        print(f"{name:<14}{value}")


def describe(device: torch.device) -> str:
    cuda = device.type == "cuda"
    return f"{device} ({_card(device.index) if cuda else f'{_backends.instruction_set()} kernels'})"


def _obstacle(index: int) -> str | None:
    """Why the kernels cannot run on a card."""
    if index >= _card_count():
        build = "" if torch.version.cuda else ", as it was built without CUDA"
        return f"there is no such device: torch sees {_card_count()} GPUs{build}"
    if torch.cuda.get_device_capability(index) < _OLDEST_CARD:
        return f"torchragged needs sm_80 (Ampere) or later, and the GPU is {_card(index)}"
    if not _C.CUDA_BUILD:
        return "torchragged was built without CUDA kernels. Put nvcc on the PATH and build it again"
    return None


def choose_device(name: str | None) -> torch.device:
    """The device that --device names. By default the first card that can serve, else the CPU."""
    if name is None:
        for index in range(_card_count()):
            if _obstacle(index) is None:
                return torch.device("cuda", index)
        if _card_count():
            print(f"Running on the CPU: {_obstacle(0)}", file=sys.stderr)
        return torch.device("cpu")
    if not re.fullmatch(r"(cpu|cuda)(:[0-9]+)?", name):
        raise ValueError(f"--device {name}: torchragged runs on cpu, cuda and cuda:N")
    if name.startswith("cpu"):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if obstacle := _obstacle(index):
        raise ValueError(f"--device {name}: {obstacle}")
    return torch.device("cuda", index)
