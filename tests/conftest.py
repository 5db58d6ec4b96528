import os
from dataclasses import dataclass

import pytest
import torch

from emulator import harness
from torchragged import _C, _backends


@dataclass(frozen=True)
class Backend:
    name: str
    device: str


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        # Two threads still exercise the kernels' threading; they must not spin on shared cores.
        torch.set_num_threads(2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[*_C.instruction_sets(), "emulator", "cuda"])
def backend(request):
    """Runs a test on each set of kernels: CPU instruction sets, emulated CUDA, and a GPU."""
    name = request.param
    if name == "cuda":
        if not torch.cuda.is_available():
            if os.environ.get("TORCHRAGGED_REQUIRE_GPU"):
                pytest.fail("TORCHRAGGED_REQUIRE_GPU is set, but torch sees no GPU")
            pytest.skip("no GPU")
        yield Backend(name, "cuda")
        return
    if name == "emulator":
        with harness.emulated():
            yield Backend(name, "cpu")
        return
    _C.set_backend(cuda=False, path=str(_backends.library(name)))
    yield Backend(name, "cpu")
    _backends.use_defaults()
