import io
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import timm
import torch
from PIL import Image

from torchragged import _C, _backends, _machine
from torchragged.__main__ import main
from torchragged._compare import methods, report

QUICK = ["--no-pretrained", "--model", "test_resnet", "--device", "cpu"]


def save(path, height, width):
    pixels = torch.randint(0, 256, (height, width, 3), dtype=torch.uint8)
    Image.fromarray(pixels.numpy()).save(path, "PNG")


def summary(output, method):
    """A method's distance, agreeing photos, all photos and waste."""
    row = re.search(rf"^{method} +[\d.]+ s +(\S+) +(\d+) of (\d+) +(\d+)%$", output, re.MULTILINE)
    return [float(field) for field in row.groups()]


def test_info():
    output = subprocess.check_output([sys.executable, "-m", "torchragged", "info"], text=True)
    assert torch.__version__ in output and _backends.instruction_set() in output
    assert ("sm_" in _C.CUDA_BUILD) == _backends.library("cuda").exists()
    assert (_C.CUDA_BUILD or "not built") in output


def pretend_cards(monkeypatch, *majors):
    cards = [SimpleNamespace(name="Card", major=m, minor=6, total_memory=24 << 30) for m in majors]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)


def test_info_lists_the_cards(monkeypatch, capsys):
    pretend_cards(monkeypatch, 8)
    assert main(["info"]) == 0
    assert "Card, sm_86, 24 GiB" in capsys.readouterr().out


def test_the_default_device_is_the_first_card_that_can_serve(monkeypatch):
    pretend_cards(monkeypatch, 7, 8, 9)
    monkeypatch.setattr(_C, "CUDA_BUILD", "sm_80")
    assert _machine.choose_device(None) == torch.device("cuda:1")


@pytest.mark.parametrize(
    ("major", "build", "cause"), [(7, "sm_80", "Ampere.*sm_76"), (8, "", "without CUDA kernels")]
)
def test_a_card_that_cannot_serve_is_explained(monkeypatch, capsys, major, build, cause):
    pretend_cards(monkeypatch, major)
    monkeypatch.setattr(_C, "CUDA_BUILD", build)
    assert _machine.choose_device(None) == torch.device("cpu")
    assert re.search(cause, capsys.readouterr().err)
    with pytest.raises(ValueError, match=cause):
        _machine.choose_device("cuda")


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_terminal_gets_a_progress_bar(monkeypatch, capsys, terminal):
    for stream in sys.stdout, sys.stderr:
        monkeypatch.setattr(stream, "isatty", lambda: terminal)
    assert main(["compare", *QUICK, "--max-side", "32"]) == 0
    output, errors = capsys.readouterr()
    assert f"on cpu ({_backends.instruction_set()} kernels)" in output
    assert "photo/s" in errors if terminal else errors == "" and "\r" not in output


def test_the_sample_photos(capsys):
    assert main(["compare", "--no-pretrained", "--device", "cpu", "--max-side", "96"]) == 0
    output = capsys.readouterr().out
    assert all(name in output for name in report.SAMPLE_PHOTOS)
    distance, *rest = summary(output, "ragged")
    assert distance < 1e-4 and rest == [8, 8, 0]
    assert summary(output, "padded")[0] > 1e-3


def test_a_vit_takes_photos_of_any_size(capsys):
    assert main(["compare", *QUICK, "--model", "test_vit", "--max-side", "70"]) == 0
    output = capsys.readouterr().out
    distance, *rest = summary(output, "ragged")
    assert distance < 1e-4 and rest == [8, 8, 0]
    assert summary(output, "padded")[0] > 1e-3


def test_a_pretrained_models_classes_have_names(monkeypatch, capsys):
    network = timm.create_model("test_resnet")
    network.fc.bias.data[285] = 100
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: network)
    assert main(["compare", "--device", "cpu", "--max-side", "32"]) == 0
    assert re.search(r"chelsea.png +21x32 +Egyptian cat 100%", capsys.readouterr().out)


def test_a_folder_with_odd_names_and_bad_files(tmp_path, capsys):
    save(tmp_path / "[red]\x1b[2J{0}\n.PNG", 20, 40)
    save(tmp_path / os.fsdecode(b"caf\xe9.png"), 40, 20)
    save(tmp_path / "cut\x1b.png", 40, 40)
    os.truncate(tmp_path / "cut\x1b.png", 200)
    assert main(["compare", str(tmp_path), *QUICK]) == 0
    output, errors = capsys.readouterr()
    assert r"[red]\x1b[2J{0}\n.PNG" in output and r"caf\udce9.png" in output
    assert r"cut\x1b.png" in errors and "\x1b" not in output + errors
    assert summary(output, "padded")[2:] == [2, 50]


def test_names_that_the_terminal_cannot_encode():
    assert report.plain_text("été", io.TextIOWrapper(io.BytesIO(), "ascii")) == r"\xe9t\xe9"


def test_memory_is_bounded(tmp_path, monkeypatch, capsys):
    for index, size in enumerate([(8, 30000), (30000, 8), *[(100, 100)] * 5]):
        save(tmp_path / f"{index}.png", *size)
    monkeypatch.setattr(report, "BATCH_PIXELS", 500_000)
    seen = []

    def network(x):
        seen.append(x.numel() // 3)
        return x.mean([2, 3])

    monkeypatch.setattr(report, "_load", lambda *_: (network, torch.Tensor.float, str))
    assert main(["compare", str(tmp_path), *QUICK, "--max-side", "30000"]) == 0
    assert seen[0] == 500_000 and max(seen) <= methods.PADDED_PIXELS
    assert summary(capsys.readouterr().out, "ragged")[1:3] == [7, 7]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent"),
        (["."], "no readable image"),
        (["--model", "resnet0"], "resnet0"),
        (["--model", "mixer_s32_224"], "cannot run ragged"),
        (["--device", "cuda:99"], "--device cuda:99"),
        (["--device", "gpu"], "gpu"),
    ],
)
def test_mistakes_get_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["compare", *QUICK, "--max-side", "32", *arguments]) == 1
    assert re.search(f"error: .*{message}.*\n$", capsys.readouterr().err)


def test_a_failed_download_names_the_way_out(monkeypatch, capsys):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    assert main(["compare", "--max-side", "32"]) == 1
    assert "--no-pretrained" in capsys.readouterr().err


@pytest.mark.parametrize("module", ["timm", "tqdm", "skimage", "PIL"])
def test_a_missing_dependency_names_the_extra(monkeypatch, capsys, module):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["compare", *QUICK]) == 1
    assert "torchragged[demo]" in capsys.readouterr().err
