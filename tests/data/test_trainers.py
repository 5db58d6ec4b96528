"""The sampler under the real Lightning and Accelerate."""

import json
import os
import socket
import subprocess
import sys

import pytest

from data import trainer_runs as runs
from torchragged import PixelBudgetSampler

EVERY_IMAGE = list(range(len(runs.SIZES)))


def planned(**options):
    """Each epoch's batches, from a sampler that no library drives."""
    sampler = PixelBudgetSampler(runs.SIZES, runs.BUDGET, **options)
    return [sampler.set_epoch(epoch) or list(sampler) for epoch in range(runs.EPOCHS)]


def images(*ranks):
    return sorted(index for batches in ranks for batch in batches for index in batch)


def on_two_processes(scenario, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    loopback = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    environment = {**os.environ, **loopback, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, runs.__file__, scenario, folder]
    subprocess.run(command, env=environment, cwd=folder, check=True, timeout=400)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_lightning_reshuffles_validates_and_resumes(tmp_path):
    task, trainer = runs.lightning_task(runs.loader), runs.lightning_trainer(max_epochs=2)
    trainer.fit(task)
    trainer.save_checkpoint(tmp_path / "half.ckpt")
    runs.lightning_trainer().fit(task, ckpt_path=tmp_path / "half.ckpt")
    assert task.seen == {"train": planned(), "val": planned(shuffle=False)}
    assert len(set(map(repr, task.seen["train"]))) == runs.EPOCHS
    assert trainer.predict(task, runs.loader(shuffle=False)) == planned(shuffle=False)[0]


@pytest.mark.parametrize(
    "scenario",
    [
        "ddp_fork,script",
        pytest.param("ddp,script", marks=pytest.mark.slow),
        pytest.param("ddp,hooks", marks=pytest.mark.slow),
    ],
)
def test_lightning_on_two_processes(scenario, tmp_path):
    first, second = ranks = on_two_processes(scenario, tmp_path)
    for rank, seen in enumerate(ranks):
        assert seen["train"] == planned(num_replicas=2, rank=rank)
        assert seen["val"] == planned(num_replicas=2, rank=rank, shuffle=False)
    assert all(images(*epoch) == EVERY_IMAGE for epoch in zip(first["train"], second["train"]))


def test_accelerate_on_two_processes(tmp_path):
    first, second = on_two_processes("accelerate", tmp_path)
    assert all(images(*epoch) == EVERY_IMAGE for epoch in zip(first["own"], second["own"]))
    for batches, *shares in zip(planned(), first["prepared"], second["prepared"], strict=True):
        dealt = [batch for step in zip(*shares, strict=True) for batch in step]
        assert dealt == batches + batches[: len(batches) % 2]
    for refusal in first["refusals"] + second["refusals"]:
        assert "PixelBudgetSampler" in refusal and "num_replicas=1" in refusal
