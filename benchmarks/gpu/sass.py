"""Reads the machine code of the built CUDA library with cuobjdump."""

import importlib.util
import os
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

INSTRUCTION = re.compile(
    r"^\s+/\*([0-9a-f]+)\*/\s+(?:@!?U?P\w+ +)?([A-Z0-9_]+)(.*?);", re.MULTILINE
)
USAGE = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)")
PRODUCTS = ("HMMA", "HGMMA", "DFMA", "FFMA")


@dataclass(frozen=True)
class Kernel:
    name: str
    target: str
    registers: int
    local_bytes: int  # Spills, and arrays that did not fit registers.
    main_loop: Counter[str]  # The opcodes of the smallest loop that holds the most products.


def _cuobjdump(*arguments: str | Path, folder: str | None = None) -> str:
    """Runs the toolkit's cuobjdump, or the one that comes with triton."""
    triton = importlib.util.find_spec("triton")
    folders = [os.environ["PATH"]]
    if triton is not None and triton.origin is not None:
        folders.append(str(Path(triton.origin).parent / "backends" / "nvidia" / "bin"))
    environment = {**os.environ, "PATH": os.pathsep.join(folders)}
    command: list[str | Path] = ["cuobjdump", *arguments]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def _main_loop(code: str) -> Counter[str]:
    instructions = INSTRUCTION.findall(code)
    places = {int(address, 16): index for index, (address, _, _) in enumerate(instructions)}
    opcodes = [opcode for _, opcode, _ in instructions]
    loops: list[Counter[str]] = [Counter()]
    for index, (_, opcode, operands) in enumerate(instructions):
        if opcode == "BRA" and (start := places[int(operands.split("0x")[-1], 16)]) < index:
            loops.append(Counter(opcodes[start : index + 1]))
    product = next((name for name in PRODUCTS if name in opcodes), "")
    return max(loops, key=lambda loop: (loop[product], -loop.total()))


def _short_names(symbols: list[str]) -> list[str]:
    names = subprocess.check_output(["c++filt", "-p"], input="\n".join(symbols), text=True)
    kinds = "forward", "stem", "input gradient", "volume forward", "volume input gradient"
    for number, kind in enumerate(("images", "stem", "volumes")):
        names = names.replace(f"(torchragged::conv::Input){number}", kind)
    for number, kind in enumerate(kinds):
        names = names.replace(f"(torchragged::conv::Kind){number}", kind)
    return re.sub(
        r"torchragged::(conv::)?|\(anonymous namespace\)::| (?=>)", "", names
    ).splitlines()


def _read_cubin(cubin: Path, looped: str) -> list[Kernel]:
    usage = USAGE.findall(_cuobjdump("--dump-resource-usage", cubin))
    symbols = [symbol for symbol, _, _ in usage]
    code = {}
    if any(re.search(looped, symbol) for symbol in symbols):
        pieces = re.split(r"Function : (\S+)", _cuobjdump("--dump-sass", cubin))
        code = dict(zip(pieces[1::2], pieces[2::2]))
    target = cubin.stem.rsplit(".")[-1]
    return [
        Kernel(name, target, int(registers), int(stack), _main_loop(code.get(symbol, "")))
        for name, (symbol, registers, stack) in zip(_short_names(symbols), usage)
    ]


def read_kernels(library: Path, looped: str) -> list[Kernel]:
    """Disassembly is slow, so only files with a kernel that matches `looped` get main loops."""
    with tempfile.TemporaryDirectory() as folder:
        _cuobjdump("--extract-elf", "all", library.resolve(), folder=folder)
        return [kernel for cubin in Path(folder).iterdir() for kernel in _read_cubin(cubin, looped)]
