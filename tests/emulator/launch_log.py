"""The pytest plugin behind `--log-launches FILE`: a line of JSON for each GPU test, with the
kernels that it launches on an H100.

It needs the stand-in device, or `--dry-run`. That gives the tests CPU tensors and an emulator that
runs no kernel, so results are garbage and a test may end at its first `assert`. It then lists fewer
kernels than it would launch on a card, but no others.
"""

import json
from contextlib import contextmanager

import pytest
import torch

from emulator import harness


class Repetitive(BaseException):
    """The test calls a checker that launches the same kernels hundreds of times."""


def _repetitive(*arguments, **keywords):
    raise Repetitive


class LaunchLog:
    def __init__(self, path, dry):
        self.path, self.dry = path, dry
        if dry:
            torch.testing.assert_close = lambda *arguments, **keywords: None
            torch.autograd.gradcheck = torch.autograd.gradgradcheck = _repetitive
            torch.library.opcheck = _repetitive

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        entry = {"test": item.nodeid, "hopper": bool(item.get_closest_marker("hopper"))}
        with self._ended_early(entry), harness.recorded(traffic=False) as launches:
            yield
        entry["kernels"] = sorted({launch.kernel for launch in launches})
        entry["launches"] = len(launches)
        entry["blocks"] = sum(launch.blocks for launch in launches)
        with open(self.path, "ab", buffering=0) as log:  # One write, as workers share the file.
            log.write(json.dumps(entry).encode() + b"\n")

    @contextmanager
    def _ended_early(self, entry):
        try:
            yield
        except Repetitive:
            entry["repetitive"] = True
        except (Exception, pytest.fail.Exception):
            if not self.dry:
                raise
