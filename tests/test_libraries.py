"""Other libraries' metrics, losses, filters and trainers. scripts/sweep_libraries.py has more."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from alone import batch
from library_calls import CALLS, SIZES, check, expected_verdict

import torchragged
from oracle import assert_close

pytestmark = pytest.mark.filterwarnings("ignore")


def check_call(call, sizes):
    if expected_verdict(call, sizes) == "runs":
        return check(call, sizes)
    with pytest.raises((RuntimeError, TypeError), match=r"torchragged\.per_image"):
        check(call, sizes)


@pytest.mark.parametrize("call", CALLS)
def test_against_its_oracle(call):
    check_call(call, SIZES[0] if CALLS[call] else SIZES[-1])


@pytest.mark.slow
@pytest.mark.parametrize("sizes", SIZES[1:], ids=len)
@pytest.mark.parametrize("call", [call for call in CALLS if CALLS[call]])
def test_on_other_batches(call, sizes):
    check_call(call, sizes)


def test_ssim_takes_its_range_from_all_images():
    from torchmetrics.functional.image import structural_similarity_index_measure as ssim

    x, y = batch(SIZES[0]), batch(SIZES[0])
    spread = max((z.values().max() - z.values().min()).item() for z in (x, y))
    alone = [ssim(a[None], b[None], data_range=spread) for a, b in zip(x, y)]
    assert_close(ssim(x, y), torch.stack(alone).mean())


def test_one_grey_image_stays_a_batch_of_images():
    from kornia.filters import box_blur

    image = torch.rand(1, 5, 6)
    (blurred,) = box_blur(torchragged.RaggedBatch.from_images([image]), 3)
    assert type(blurred) is torch.Tensor
    torch.testing.assert_close(blurred, box_blur(image[None], 3)[0])


def run_the_manual():
    page = (Path(__file__).parents[1] / "docs" / "trainers.md").read_text()
    page = page.partition("## transformers' Trainer")[2]
    torch.manual_seed(0)
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    return names


def check_predictions(names):
    trainer, dataset, hits = names["trainer"], names["dataset"], []
    predictions = names["from_rows"](*names["output"].predictions)
    for sample, logits in zip(dataset, predictions, strict=True):
        alone = trainer.model(sample["pixel_values"][None], sample["labels"][None])["logits"][0]
        torch.testing.assert_close(torch.from_numpy(logits), alone)
        hits.append((alone.argmax(0) == sample["labels"]).flatten())
    accuracy = torch.cat(hits).double().mean().item()
    assert trainer.evaluate(dataset)["eval_accuracy"] == pytest.approx(accuracy)


def test_the_trainer_predicts_ragged_masks_by_the_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_the_manual()
    check_predictions(names)
    stock = names["transformers"].Trainer(
        names["trainer"].model, names["arguments"], data_collator=torchragged.collate
    )
    with pytest.raises(NotImplementedError, match=r"to_padded.*trainers\.md.*Trainer\.predict"):
        stock.predict(names["dataset"])


@pytest.mark.slow
def test_the_recipe_on_two_processes(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    environment = {
        **os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1",
    }  # fmt: skip
    ranks = [
        subprocess.Popen(
            [sys.executable, __file__],
            env={**environment, "RANK": rank, "LOCAL_RANK": rank},
            cwd=tmp_path,
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    names = run_the_manual()
    assert names["trainer"].accelerator.num_processes == 2
    check_predictions(names)
