import itertools
import os
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from emulator import harness
from emulator.launch_log import LaunchLog
from torchragged import _C, _backends


@dataclass(frozen=True)
class Backend:
    name: str
    device: str


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, help="run each test's every n-th case only")
    parser.addoption("--cases", type=Path, help="run only the tests whose ids this file lists")
    parser.addoption("--log-launches", type=Path, help="see tests/emulator/launch_log.py")
    parser.addoption("--dry-run", action="store_true", help="with --log-launches: run no kernel")


def needs_gpu(item):
    return item.get_closest_marker("gpu") and not item.config.getoption("dry_run")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU; any case with a parameter 'cuda' does")
    config.addinivalue_line("markers", "hopper: needs a GPU with wgmma")
    config.addinivalue_line("markers", "hardware: needs a real GPU; the stand-in will not do")
    if log := config.getoption("log_launches"):
        config.pluginmanager.register(LaunchLog(log, config.getoption("dry_run")))
    if hasattr(config, "workerinput"):
        # Two threads still exercise the kernels' threading; they must not spin on shared cores.
        torch.set_num_threads(2)


def pytest_itemcollected(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(isinstance(value, str) and value == "cuda" for value in values):
        item.add_marker("gpu")


@pytest.hookimpl(trylast=True)  # After -k and -m.
def pytest_collection_modifyitems(config, items):
    if listed := config.getoption("cases"):
        wanted = set(listed.read_text().splitlines())
        items[:] = [item for item in items if item.nodeid in wanted]
    if hasattr(torch.cuda, "stand_in") or config.getoption("dry_run"):
        items[:] = [item for item in items if not item.get_closest_marker("hardware")]
    cases = defaultdict(itertools.count)
    every = config.getoption("every")
    items[:] = [item for item in items if next(cases[item.nodeid.split("[")[0]]) % every == 0]


def pytest_runtest_setup(item):
    if not needs_gpu(item):
        return
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no Hopper GPU")


def pytest_runtest_teardown(item):
    """A fault on a card fails all later work of its process, so a worker makes way for another."""
    if needs_gpu(item) and torch.cuda.is_available():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            if hasattr(item.config, "workerinput"):
                os._exit(1)
            item.session.shouldfail = "the card faulted"
            raise
        if item.get_closest_marker("hardware"):
            torch.cuda.empty_cache()  # Some take gigabytes, and the workers share the card.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and os.environ.get("TORCHRAGGED_REQUIRE_GPU"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]}, but TORCHRAGGED_REQUIRE_GPU is set"
    return report


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[*_C.instruction_sets(), "emulator", "cuda"])
def backend(request):
    """Runs a test on each set of kernels: CPU instruction sets, emulated CUDA, and a GPU."""
    name = request.param
    if name == "cuda":
        dry = request.config.getoption("dry_run")
        with harness.emulated(emulator_dry_run=1) if dry else nullcontext(), harness.as_h100():
            yield Backend("dry run", "cpu") if dry else Backend(name, "cuda")
        return
    if name == "emulator":
        with harness.emulated():
            yield Backend(name, "cpu")
        return
    _C.set_backend(cuda=False, path=str(_backends.library(name)))
    yield Backend(name, "cpu")
    _backends.use_defaults()
