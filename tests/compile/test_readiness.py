"""A release of torch that has not been tested has to pass a trial before it compiles a batch."""

import subprocess
import sys

import pytest
import torch
from alone import batch

from torchragged._dynamo import patches, readiness


@pytest.fixture
def first_use(monkeypatch):
    """Has the next compilation check torch again, without patching it twice."""
    torch.compile(torch.nn.ReLU(), backend="eager")(batch())
    torch.compiler.reset()
    monkeypatch.setattr(patches, "WRAPPERS", {})
    patches.install.cache_clear()
    readiness._failed_trial.cache_clear()
    yield
    patches.install()


def test_compiling_names_a_private_api_that_is_gone(first_use, monkeypatch):
    monkeypatch.setattr(readiness, "NEEDS", [*readiness.NEEDS, "_dynamo.gone"])
    assert torch.relu(batch()).min() == 0
    with pytest.raises(Exception, match=r"lacks torch\._dynamo\.gone"):
        torch.compile(torch.nn.ReLU(), backend="eager")(batch())


def test_a_failed_trial_is_reported(first_use, monkeypatch):
    failed = subprocess.CompletedProcess([], 1, "assignment: the compiled answer is wrong\n", "")
    monkeypatch.setattr(readiness, "TESTED", set())
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: failed)
    with pytest.raises(Exception, match=r"failed a trial of tracing \(assignment: the compiled"):
        torch.compile(torch.nn.ReLU(), backend="eager")(batch())


@pytest.mark.parametrize("version", ["2.15.0", "2.14.0.dev20260101+cpu", "2.14.0a0+git1", "2.1.1"])
def test_untested_releases(version):
    assert readiness._is_tested("2.14.1+cu130") and not readiness._is_tested(version)


@pytest.mark.slow
def test_a_sound_release_passes_the_trial(first_use, monkeypatch):
    monkeypatch.setattr(readiness, "TESTED", set())
    assert torch.compile(torch.nn.ReLU(), backend="eager", fullgraph=True)(batch()).min() == 0
    assert readiness._failed_trial.cache_info().currsize == 1


@pytest.mark.slow
def test_the_trial_fails_where_a_patch_has_no_effect():
    script = """
from torchragged._dynamo import patches, trial
patches.WRAPPERS = {
    path: wrapper for path, wrapper in patches.WRAPPERS.items()
    if wrapper not in (patches._look_in_tuples, patches._stop_packed)
}
raise SystemExit(trial.main())
"""
    trial = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert trial.returncode == 1 and trial.stdout.startswith("functions: ")
