import itertools
import os
from collections import defaultdict
from dataclasses import dataclass

import pytest
import torch

from emulator import harness
from torchragged import _C, _backends


@dataclass(frozen=True)
class Backend:
    name: str
    device: str


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, help="run each test's every n-th case only")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU; any case with a parameter 'cuda' does")
    config.addinivalue_line("markers", "hopper: needs a GPU with wgmma")
    if hasattr(config, "workerinput"):
        # Two threads still exercise the kernels' threading; they must not spin on shared cores.
        torch.set_num_threads(2)


def pytest_itemcollected(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if any(isinstance(value, str) and value == "cuda" for value in values):
        item.add_marker("gpu")


@pytest.hookimpl(trylast=True)  # After -k and -m.
def pytest_collection_modifyitems(config, items):
    cases = defaultdict(itertools.count)
    every = config.getoption("every")
    items[:] = [item for item in items if next(cases[item.nodeid.split("[")[0]]) % every == 0]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if item.get_closest_marker("hopper") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("no Hopper GPU")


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
        yield Backend(name, "cuda")
        return
    if name == "emulator":
        with harness.emulated():
            yield Backend(name, "cpu")
        return
    _C.set_backend(cuda=False, path=str(_backends.library(name)))
    yield Backend(name, "cpu")
    _backends.use_defaults()
