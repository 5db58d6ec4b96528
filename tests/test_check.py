"""`python -m torchragged check` passes right kernels, finds wrong ones, and misses none."""

import functools
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch.utils._python_dispatch import TorchDispatchMode

import torchragged
from benchmarks import workloads
from emulator import harness
from torchragged import _C, RaggedBatch, _backends
from torchragged.__main__ import main
from torchragged._check import oracle, worker
from torchragged._check.cases import FAMILIES, conv

CPU = torch.device("cpu")
ON_ANY_DEVICE = [name for name, family in FAMILIES.items() if family.runs_on(CPU)]


class Ops(TorchDispatchMode):
    """Lists torchragged's ops, and can allow TF32 for CPU tensors, which the emulator takes."""

    def __init__(self, tf32=False):
        super().__init__()
        self.tf32, self.names = tf32, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(op.name())
        if self.tf32 and op.name().startswith("torchragged::conv2d"):
            place = [argument.name for argument in op._schema.arguments].index("allow_tf32")
            args = *args[:place], True, *args[place + 1 :]
        with torch._C.DisableTorchFunction():
            return op(*args, **kwargs or {})


def assert_passes(case, precision, device=CPU):
    with Ops(tf32=precision == "tf32"):
        error, place = oracle.largest_error(case, precision, device)
    # With room to spare, as a card rounds in its own way.
    assert error <= oracle.PRECISIONS[precision].limit / 2, (case.name, precision, place)


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        (backend, name)
        for backend in (*_C.instruction_sets(), "emulator", "cuda")
        for name in ON_ANY_DEVICE
        if backend != "cuda" or FAMILIES[name].runs_on(torch.device("cuda"))
    ],
    indirect=["backend"],
)
def test_every_case_passes(backend, name):
    family = FAMILIES[name]
    kind = torch.device("cuda" if backend.name == "emulator" else backend.device)
    for case in family.cases:
        for precision in family.precisions_on(kind):
            assert_passes(case, precision, torch.device(backend.device))


@pytest.mark.slow
@pytest.mark.parametrize("case", FAMILIES["large tiles"].cases, ids=lambda case: case.name)
def test_the_large_cases_pass_on_the_cpu(case):
    for precision in "float32", "float16":
        assert_passes(case, precision)


def test_a_mistake_in_any_one_copy_is_found():
    case = replace(conv(16, 16, 3), sizes=((7, 9), (12, 8)), copies=5)
    assert_passes(case, "bfloat16")

    def with_one_nan(x, *parameters):
        y = case.function(x, *parameters)
        y.values().data[-200, 0] = math.nan
        return y

    def with_a_row_left_out(x, weight, bias):
        y, frozen = case.function(x, weight, bias), case.function(x, weight.detach(), bias)
        values = torch.cat([y.values()[:-8], frozen.values()[-8:]])
        return RaggedBatch.from_packed(values, y.image_sizes)

    for function, expected in (with_one_nan, "output"), (with_a_row_left_out, "parameter 0"):
        wrong = replace(case, function=function, reference=case.function)
        error, place = oracle.largest_error(wrong, "bfloat16", CPU)
        assert error > oracle.PRECISIONS["bfloat16"].limit and expected in place


def test_every_op_with_a_kernel_has_a_case():
    with Ops() as ops:
        for case in (case for name in ON_ANY_DEVICE for case in FAMILIES[name].cases):
            oracle.compute(case, oracle.expect(case, coarse=False), torch.float32, CPU)
    with_kernels = {
        name
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("torchragged::")
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")
    }
    assert len(with_kernels) > 20
    assert not with_kernels - ops.names, "add a case to _check/cases.py"


@functools.cache
def resnet50_layers():
    """Each distinct convolution, and how many times smaller than the image its input is."""
    model, layers = torchvision.models.resnet50().eval(), {}

    def note(layer, inputs):
        layers[repr(layer), 64 // inputs[0].shape[2]] = layer

    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_pre_hook(note)
    model(torch.zeros(1, 3, 64, 64))
    return [(layer, scale) for (_, scale), layer in layers.items()]


def launch_resnet50(sizes, dtype):
    """No kernel runs, so the memory of these tensors is never touched."""
    for layer, scale in resnet50_layers():
        own = -(-sizes // scale)
        values = torch.empty(own.prod(1).sum(), layer.in_channels, dtype=dtype, requires_grad=True)
        weight = torch.empty_like(layer.weight, dtype=dtype, memory_format=torch.channels_last)
        batch = RaggedBatch.from_packed(values, own)
        y = F.conv2d(batch, weight.requires_grad_(), None, layer.stride, layer.padding).values()
        torch.autograd.grad(y, [values, weight], torch.empty_like(y))


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        pytest.param(name, precision, marks=() if precision == "bfloat16" else pytest.mark.slow)
        for name in ("large tiles", "wgmma")
        for precision in FAMILIES[name].precisions
    ],
)
def test_the_emulator_launches_resnet50s_tiles(name, precision):
    dtype, family = oracle.PRECISIONS[precision].dtype, FAMILIES[name]
    with _backends.options(**family.options), Ops(tf32=precision == "tf32"):
        with harness.dry_run(multiprocessors=132) as needed:
            for workload, count in ("photos", 2), ("photos", 16), ("crops", 64), ("crops", 256):
                launch_resnet50(workloads.generate(workload)[:count], dtype)
        with harness.dry_run(multiprocessors=132) as launched:
            for case in family.cases:
                oracle.compute(case, oracle.expect(case, coarse=True), dtype, CPU)
    wanted = "WarpgroupCores" if name == "wgmma" else ""
    needed = {launch.kernel for launch in needed if wanted in launch.kernel}
    assert len(needed) >= 5 and needed - {launch.kernel for launch in launched} == set()


def test_the_command_passes(tmp_path):
    file = tmp_path / "résultats 1.json"
    blocked = "PIL", "skimage", "timm", "torchvision", "tqdm"
    for module in blocked:  # The folder that a command runs in comes first on the path.
        (tmp_path / f"{module}.py").write_text("raise ImportError('check needs no extras')")
    command = sys.executable, "-m", "torchragged", "check", "--device", "cpu", "--json", file
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    saved = json.loads(file.read_text())
    assert saved["passed"] and saved["machine"]["device"].startswith("cpu")
    dtypes = {name: len(FAMILIES[name].precisions_on(CPU)) for name in ON_ANY_DEVICE}
    assert len(saved["checks"]) == sum(len(FAMILIES[name].cases) * dtypes[name] for name in dtypes)
    assert all(row["ragged_seconds"] > 0 < row["dense_seconds"] for row in saved["timings"])
    for name, count in dtypes.items():
        cells = rf"(( +-)* +\d\.\de.\d\d){{{count}}}( +-)*"
        assert re.search(rf"^{name}{cells}  ok$", result.stdout, re.MULTILINE)
    assert f"All {len(saved['checks'] + saved['timings'])} checks passed" in result.stdout


def test_faults_planted_under_the_emulator_are_found_and_hide_no_other_family(tmp_path):
    package, baseline = tmp_path / "torchragged", _backends.library("baseline").name
    package.mkdir()
    for part in Path(torchragged.__file__).parent.iterdir():
        if part.name not in (baseline, "__pycache__"):
            (package / part.name).symlink_to(part)
    options = "-std=c++20", "-shared", "-fPIC", f"-I{harness.ROOT / 'csrc'}", "-Wl,--no-as-needed"
    source = harness.ROOT / "tests/cuda/planted.cpp"
    harness.run_tool("c++", *options, source, harness.build(), "-o", package / baseline)
    script = """
import sys
from torchragged.__main__ import main
from torchragged._check import cases
for name in set(cases.FAMILIES) - {"depthwise", "pooling", "resizing", "Normalize"}:
    del cases.FAMILIES[name]
cases.TIMED.clear()  # Real layers would take the emulator hours.
sys.exit(main(["check", "--device", "cpu", "--json", "results.json"]))
"""
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env={**os.environ, "TORCHRAGGED_CPU": "baseline"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1, result.stderr
    for pattern in (
        r"depthwise +\S+e-\d+ +WRONG( +\S+e-\d+){2}  FAILED",
        r"depthwise: 3x3 from 16 .*: float32: input gradient of image 4: the error is .*",
        r"pooling +FAULT .* FAILED",
        r"pooling: .*illegal memory access.*",
        r"resizing: .*the process died: exit status 3",
        r"Normalize .* ok",
    ):
        assert re.search(f"^{pattern}$", result.stdout, re.MULTILINE), result.stdout
    saved = json.loads((tmp_path / "results.json").read_text())
    assert not saved["passed"]
    assert {row["status"] for row in saved["checks"]} == {"ok", "wrong", "fault"}


def test_a_worker_outlives_a_signal_and_a_hang(monkeypatch):
    process = worker.Worker(preload=worker.__name__)
    try:
        with pytest.raises(worker.Fault, match="the process died: Killed"):
            process.call(signal.raise_signal, signal.SIGKILL)
        hung = process.call(os.getpid)
        with monkeypatch.context() as patch, pytest.raises(worker.Fault, match="no answer in"):
            patch.setattr(worker, "PATIENCE_SECONDS", 0.1)
            process.call(time.sleep, 1000)
        assert process.call(os.getpid) != hung and not Path(f"/proc/{hung}").exists()
    finally:
        process.stop()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "cuda:99"], "--device cuda:99: there is no such device"),
        (["--device", "cuda:256"], "--device cuda:256: there is no such device"),
        (["--device", "mps"], "--device mps: torchragged runs on cpu"),
        (["--json", "absent/results.json"], "No such file.*absent/results.json"),
        (["--json", "."], "Is a directory"),
    ],
)
def test_mistakes_get_one_line_at_once(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["check", *arguments]) == 1
    output, errors = capsys.readouterr()
    assert output == "" and re.search(f"error: .*{message}.*\n$", errors)
