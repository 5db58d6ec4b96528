"""The benchmark is fair and can tell a wrong result. Nothing here depends on a time."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from benchmarks import collate, layers, measure, networks, ops, plot, report, rivals, run
from benchmarks.settings import Settings
from benchmarks.workloads import STEPS, Workload, generate, padding_ratio, pixels
from oracle import assert_close, pack, random_images
from torchragged import RaggedBatch

CPU = torch.device("cpu")
SIZES = np.array([[9, 14], [16, 7], [5, 5], [12, 13], [3, 21]])
SETTINGS = Settings(CPU, torch.float32, [Workload("photos", SIZES, 3)], "quick")

# Padded over real pixels in the median batch of 8, 32 and 128 from ImageNet, COCO and IAM.
REAL_PADDING = {
    "photos": (1.8, 3.5, 8.8),
    "scenes": (1.5, 1.5, 1.5),
    "crops": (5.4, 11.5, 17.1),
    "lines": (1.6, 2.0, 2.3),
    "equal": (1, 1, 1),
}


@pytest.mark.parametrize("name", REAL_PADDING)
def test_generators_waste_nearly_as_much_padding_as_real_data_and_no_more(name):
    for count, real in zip((8, 32, 128), REAL_PADDING[name]):
        batches = np.random.default_rng(0).choice(generate(name), (4000, count))
        assert 0.8 * real <= np.median(padding_ratio(batches)) <= real


@pytest.mark.parametrize("name", REAL_PADDING)
def test_every_rival_gets_as_many_pixels(name):
    workload = Workload(name, generate(name), 32, shrink=2)
    assert len(workload.batches) == len(workload.buckets) == STEPS
    assert len(workload.yardstick) == 32
    for batch in workload.batches + workload.buckets:
        assert pixels(batch) == pytest.approx(pixels(workload.yardstick), rel=0.02)
    assert max(padding_ratio(bucket) for bucket in workload.buckets) < 1.3
    if name != "equal":
        assert len({batch.tobytes() for batch in workload.batches}) == STEPS


@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (5, 1), (7, 2)])
@pytest.mark.parametrize("rival", ["ragged", "loop", "padded", "bucketed", "canvas"])
def test_rivals_convolve_each_image_as_it_is_alone(rival, kernel, stride):
    images, weight = random_images(SIZES, 4), torch.randn(6, 4, kernel, kernel).double()
    inputs = rivals.arrange(rival, pack(images), SIZES, kernel // 2, stride)
    if rival != "ragged":
        assert all(input.is_contiguous(memory_format=torch.channels_last) for input in inputs)
    results = rivals.each_image([F.conv2d(x, weight, None, stride, kernel // 2) for x in inputs])
    corners = np.zeros_like(SIZES)
    if rival == "canvas":
        corners = rivals.canvas_corners(SIZES, kernel // 2, stride) // stride
        results *= len(images)
    for image, result, (y, x) in zip(images, results, corners, strict=True):
        alone = F.conv2d(image, weight, None, stride, kernel // 2)
        assert_close(result[:, y : y + alone.shape[1], x : x + alone.shape[2]], alone)


def test_the_canvas_is_well_filled():
    sizes = Workload("photos", generate("photos"), 16, shrink=8).batches[0]
    assert (rivals.canvas_corners(sizes, 1, 1) + sizes).max(0).prod() < 1.25 * pixels(sizes)


def test_pad_and_stack_keeps_every_pixel():
    images = random_images(SIZES, 3)
    expected = RaggedBatch.from_images(images).to_padded()
    assert torch.equal(collate.pad_and_stack(images), expected)


def test_a_loop_trains_to_the_gradients_of_a_batch():
    model = networks.build("conv-ReLU-pool", SETTINGS)
    ragged, loop = (
        networks.model_step(model, "training", rival, SIZES, SETTINGS)()
        for rival in ("ragged", "loop")
    )
    assert len(ragged) == 4
    for one, other in zip(ragged, loop, strict=True):
        assert_close(one, other)


@pytest.mark.parametrize(
    "wrong",
    [torch.tensor([1, 2.001]), torch.tensor([1, torch.nan]), torch.tensor([[1, 2.0]])],
    ids=["value", "nan", "shape"],
)
def test_the_check_fails_on_one_wrong_element(wrong):
    right = torch.tensor([1, 2.0])
    assert measure.check([right, right], [right, right], 1e-4) == 0
    with pytest.raises(measure.WrongOutput):
        measure.check([right, wrong], [right, right], 1e-4)


@pytest.fixture
def wrong_on_ragged_batches(monkeypatch):
    conv2d = F.conv2d

    def wrong(input, weight, *rest):
        return conv2d(input, weight.flip(3) if isinstance(input, RaggedBatch) else weight, *rest)

    monkeypatch.setattr(F, "conv2d", wrong)


@pytest.mark.parametrize("mode", networks.MODES)
def test_a_wrong_model_is_not_timed(mode, wrong_on_ragged_batches):
    model = networks.build("U-Net", SETTINGS)
    with pytest.raises(measure.WrongOutput):
        networks.check_model([model], model, mode, SIZES + 8, SETTINGS)


def test_a_wrong_layer_fails_its_rows_and_the_run(wrong_on_ragged_batches, capsys):
    assert run.main(["--quick", "--parts", "ops", "--match", "3x3 3→16"]) == 1
    assert capsys.readouterr().out.count("**failed**: WrongOutput") == 3


def test_contenders_take_turns_and_the_warm_up_is_left_out():
    calls = []

    def contender(name):
        return lambda index: lambda: calls.append((name, index)) or index

    contenders = {name: contender(name) for name in "ab"}
    timings = measure.race(contenders, SETTINGS, clock=lambda step, _: step())
    assert [index for _, index in calls] == [0, 0, 1, 1, 2, 2]
    assert timings.seconds == {"a": [1, 2], "b": [1, 2]}


def test_peak_and_held_memory_are_exact():
    def step():
        scratch = torch.empty(3000, dtype=torch.uint8)
        return scratch[:1000].clone()

    assert measure.allocated(step, CPU)[:2] == (4000, 1000)


def test_a_row_gives_ratios_of_medians_and_judges_targets():
    timings = measure.Timings({"ragged": [1.0, 2.0, 9.0], "loop": [3.0] * 3, "padded": [6, 8, 10]})
    row = report.speed_row(timings, {"loop": 1.6, "padded": 2.5}, flops=1e11)
    assert row.cells["loop"] == "1.50x ±0%"
    assert row.cells["padded"] == "4.00x ±12%"
    assert row.cells["rate"] == "50 GFLOP/s"
    assert [target.met for target in row.targets] == [False, True]


def test_a_layer_counts_its_work_on_real_pixels():
    workload = Workload("equal", np.array([[8, 6]]), 2)
    stem = ops._row(layers.STEM, "forward", workload, SETTINGS).figures
    assert stem["flops"] == 2 * (2 * 4 * 3) * 64 * 3 * 49
    norm = ops._row(layers.GROUP_NORM, "forward", workload, SETTINGS).figures
    assert norm["moved_bytes"] == 3 * (2 * 8 * 6) * 64 * 4


def test_a_run_on_a_file_of_sizes_prints_saves_and_plots(tmp_path, capsys):
    sizes, saved, drawn = tmp_path / "mine.txt", tmp_path / "run.json", tmp_path / "run.png"
    sizes.write_text("60 90\n\n120 100\n200 70\n")
    arguments = ["--quick", "--parts", "models", "--match", "fresh sizes: ResNet-18"]
    files = ["--sizes", sizes, "--workloads", "mine", "--json", saved, "--plot", drawn]
    assert run.main(arguments + [str(argument) for argument in files]) == 0
    results = json.loads(saved.read_text())
    assert [row["mode"] for row in results["rows"]] == ["inference", "training"]
    for row in results["rows"]:
        assert list(row["seconds"]) == list(row["peak_bytes"]) == ["ragged", *rivals.RIVALS]
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert len(lines) == 4
    assert len({line.count("|") for line in lines}) == 1
    plot.draw(results, tmp_path / "again.png")
    assert (tmp_path / "again.png").read_bytes() == drawn.read_bytes()
    assert drawn.stat().st_size < 60_000


@pytest.mark.parametrize(
    ("part", "match"),
    [
        ("ops", "3x3 72→72 depthwise"),
        ("ops", "batch norm"),
        ("ops", "merge windows"),
        ("operations", "3 channels: Dice"),
        ("models", "conv-ReLU-pool"),
        ("attention", "crops"),
        ("products", "Gram"),
        ("volume_ops", ", 4 channels"),
        ("around", "rfft2 and irfft2, 64"),
        ("sequences", "LSTM 64"),
        ("sampling", "Resize uint8 to 224"),
        ("sampling", "RoIAlign, adaptive"),
        ("fusion", "U-Net"),
        ("models", "Winograd: ResNet-18 inference"),
        ("adapt", "resnet18"),
        ("exact", "conv-ReLU-pool"),
        ("collate", ""),
        ("threads", "max pool"),
        ("memory", "U-Net"),
        ("memory", "7x7"),
        ("host", "new batch"),
        ("scaling", "images"),
    ],
)
def test_each_part_runs(part, match):
    assert run.main(["--quick", "--parts", part, "--match", match]) == 0


def run_apart(*arguments):
    """OpenVINO leaves its process with a freed signal stack, so the next signal ends it."""
    command = sys.executable, run.__file__, "--quick", *arguments
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "Failed: 0." in result.stdout, result.stdout + result.stderr


def test_the_engines_run():
    run_apart("--parts", "engines", "--match", "MobileNetV2, 3 photos")


@pytest.mark.slow
def test_every_row_runs():
    run_apart()


@pytest.mark.parametrize("text", ["10 20\n30\n", "10 20\n0 5\n", "10 20\n4.5 5\n"])
def test_a_bad_file_of_sizes_is_named_with_its_line(tmp_path, capsys, text):
    (tmp_path / "bad.txt").write_text(text)
    with pytest.raises(SystemExit):
        run.main(["--sizes", str(tmp_path / "bad.txt")])
    assert "bad.txt, line 2" in capsys.readouterr().err
