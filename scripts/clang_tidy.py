"""Runs clang-tidy on each C++ source once. CUDA sources are read as the emulator compiles them."""

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def host_commands(tree: Path) -> list[dict[str, str]]:
    """Less nvcc's generated units, and less the precompiled headers, which only GCC can read."""
    return [
        {**entry, "command": re.sub(r" -Winvalid-pch -include \S+", "", entry["command"])}
        for entry in json.loads((tree / "compile_commands.json").read_text())
        if not Path(entry["file"]).is_relative_to(tree)
    ]


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        configure = ["cmake", "-S", ROOT / "tests/emulator", "-B", folder, "-G", "Ninja"]
        subprocess.run(configure, check=True, stdout=subprocess.DEVNULL)
        commands = host_commands(Path(folder)) + host_commands(ROOT / "build/cmake")
        once = {os.path.normpath(entry["file"]): entry for entry in commands}
        Path(folder, "compile_commands.json").write_text(json.dumps(list(once.values())))

        def tidy(file: str) -> int:
            command = ["clang-tidy", "--quiet", "-p", folder, file]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                print(result.stdout, result.stderr)
            return result.returncode

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            failures = sum(code != 0 for code in pool.map(tidy, once))
    print(f"clang-tidy: {failures} of {len(once)} files have findings")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
