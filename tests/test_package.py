"""The public surface, the layering, and files that later releases must open."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import torch

import torchragged
from oracle import assert_close

PACKAGE = Path(torchragged.__file__).parent
FIXTURES = Path(__file__).parent / "fixtures"


def test_public_names():
    assert set(torchragged.__all__) == set(
        "Collate ImageFolder PixelBudgetSampler RaggedBatch channel_stats collate decollate fuse "
        "coordinates "
        "adapt nn per_image read_image exact_mode is_exact_mode_enabled set_exact_mode".split()
    )
    assert set(torchragged.nn.__all__) == set(
        "Conv2d GlobalAvgPool2d Normalize Resize SampleNorm functional".split()
    )
    assert torchragged.nn.functional.__all__ == ["conv2d", "global_avg_pool2d", "sample_norm"]
    visible = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", "lib"))}
    assert visible == {"data", "nn", "py"}
    added = {name for name in dir(torchragged.RaggedBatch) if not hasattr(torch.Tensor, name)}
    assert {name for name in added if not name.startswith("_")} == set(
        "from_images from_packed from_padded image_sizes lengths offsets to_padded".split()
    )


def test_importing_needs_only_torch_and_numpy_and_starts_no_cuda():
    script = """
import sys, numpy, torch
before = set(sys.modules)
import torchragged
new = {name.partition(".")[0] for name in set(sys.modules) - before}
assert new - set(sys.stdlib_module_names) <= {"torchragged", "torch", "numpy"}, new
assert not torch.cuda.is_initialized() and "torchragged_cuda" not in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_imports_form_no_cycle():
    files = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {}
    for module, path in files.items():
        nodes = [
            node
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
        ]
        names = {node.module for node in nodes} | {
            f"{node.module}.{name.name}" for node in nodes for name in node.names
        }
        graph[module] = names & files.keys()
    assert any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()


def test_a_batch_in_format_1_opens():
    saved = torch.load(FIXTURES / "batch_format_1.pt", weights_only=True)
    first, second = saved["images"]
    assert torch.equal(first, torch.arange(12.0).view(2, 2, 3))
    assert torch.equal(second, -torch.arange(8.0).view(2, 4, 1))
    assert saved["images"].requires_grad
    assert [mask.tolist() for mask in saved["masks"]] == [[[True, False]], [[False], [True]]]
    assert torch.equal(saved["channels_last"][1], second.permute(1, 2, 0))


def test_a_state_dict_in_format_1_opens():
    nn = torchragged.nn
    layers = (
        nn.Normalize([1.5, -2], [3, 4]),
        nn.Conv2d(2, 4, 1, activation="gelu"),
        nn.SampleNorm(2, 4),
    )
    model = torch.nn.Sequential(*layers, nn.GlobalAvgPool2d())
    saved = torch.load(FIXTURES / "state_dict_format_1.pt", weights_only=True)
    model.load_state_dict(saved["state_dict"])
    assert_close(model(torch.load(FIXTURES / "batch_format_1.pt")["images"]), saved["output"])


def test_pickled_objects_open():
    """Pickles name the modules in data/ and nn/, so classes must stay reachable there."""
    saved = torch.load(FIXTURES / "objects_format_1.pt", weights_only=False)
    images = saved["batch"][0]
    for name in "model", "fused", "looped":
        assert_close(saved[name](images), saved["output"])
    assert list(saved["sampler"]) == [[0], [1]]
    samples = torchragged.decollate(saved["batch"])
    assert [sample[1] for sample in samples] == [[3, 4], [5, 6]]
    assert torch.equal(saved["collate"](samples)[0], images)
