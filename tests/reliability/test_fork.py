"""A forked child has one thread, so no lock of ours may be held in it."""

import os
import re
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import torch

from torchragged import _C, RaggedBatch, _backends

SOURCES = Path(__file__).parents[2] / "csrc"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_fork_while_another_thread_opens_the_kernels(tmp_path):
    batch = RaggedBatch.from_images([torch.ones(1, 2, 3), torch.ones(1, 1, 2)])
    errors = []

    def run_an_op():
        try:
            batch.sum((2, 3))
        except RuntimeError as error:
            errors.append(str(error))

    # A pipe in the library's place keeps the thread in dlopen, under the lock, until it is closed.
    os.mkfifo(pipe := tmp_path / "kernels.so")
    script = 'exec 3>"$0"; echo opened; sleep 0.5'
    thread = threading.Thread(target=run_an_op)
    with subprocess.Popen(["sh", "-c", script, pipe], stdout=subprocess.PIPE) as writer:
        _C.set_backend(cuda=False, path=str(pipe))
        try:
            thread.start()
            writer.stdout.readline()
            if (child := os.fork()) == 0:
                right = False
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(20)
                    _backends.use_defaults()
                    right = batch.sum((2, 3)).tolist() == [[6], [2]]
                finally:
                    os._exit(0 if right else 1)
        finally:
            thread.join()
            _backends.use_defaults()
    assert os.waitpid(child, 0)[1] == 0
    assert "cannot load its kernels" in errors[0]


def test_the_lock_that_fork_waits_for_is_the_only_one():
    lock = r"std::\w*mutex\b|call_once|pthread_(mutex|rwlock|once)"
    guarded_static = r"^ +static (?!const(expr|init)\b)[^(;]*\w( =|\{|;)"
    pattern = re.compile(f"{lock}|{guarded_static}", re.MULTILINE)
    files = [path for path in SOURCES.rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh")]
    found = {path.name for path in files if pattern.search(path.read_text())}
    assert found == {"process_lock.h", "process_lock.cpp"}
