import os
import re
import socket
import subprocess
import sys

import classify
import embed_folder
import pandas
import timm
import torch
import train_distributed
from PIL import Image

from oracle import assert_close


def test_the_classifier_learns():
    assert classify.train() > 0.95


def test_each_file_gets_the_vector_that_it_gets_alone(tmp_path):
    sizes = {"a, é.png": (33, 50), "b.png": (64, 20)}
    pixels = {name: torch.randint(0, 256, (*size, 3)).byte() for name, size in sizes.items()}
    for name, image in pixels.items():
        Image.fromarray(image.numpy()).save(tmp_path / name)
    (tmp_path / "ab.png").write_bytes((tmp_path / "b.png").read_bytes()[:200])
    model = timm.create_model("test_resnet", num_classes=0)
    embed_folder.embed(tmp_path, tmp_path / "out.csv", model, "cpu", workers=1)
    table = pandas.read_csv(tmp_path / "out.csv", index_col="file")
    assert len(table) == 2
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    for name, image in pixels.items():
        alone = model(((image / 255 - mean) / std).permute(2, 0, 1)[None])[0]
        assert_close(torch.tensor(table.loc[str(tmp_path / name)].tolist()), alone)


def test_two_ranks_share_each_epoch():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [*launcher, *address, train_distributed.__file__]
    output = subprocess.check_output(command, env=environment, text=True, timeout=300)
    epochs = re.findall(r"images (\d+)  loss (\S+)", output)
    assert [seen for seen, _ in epochs] == ["256"] * 5
    assert float(epochs[-1][1]) < float(epochs[0][1]) / 3
