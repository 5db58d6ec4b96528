"""The public surface, the layering, and files that later releases must open."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import torch

import torchragged
from oracle import assert_close

PACKAGE = Path(torchragged.__file__).parent
FIXTURES = Path(__file__).parent / "fixtures"
ONLY_RAISE = {"RaggedBatch.__init__", "RaggedBatch.as_subclass", "RaggedBatch.set_"}


def test_public_names():
    assert set(torchragged.__all__) == set(
        "Collate ImageFolder PixelBudgetSampler RaggedBatch adapt channel_stats collate "
        "coordinates decollate empty_cache exact_mode fuse is_exact_mode_enabled nn per_image "
        "read_image set_exact_mode trace".split()
    )
    assert set(torchragged.nn.__all__) == set(
        "Conv1d Conv2d Conv3d GlobalAvgPool1d GlobalAvgPool2d GlobalAvgPool3d Normalize Resize "
        "SampleNorm functional".split()
    )
    assert set(torchragged.nn.functional.__all__) == set(
        "conv1d conv2d conv3d global_avg_pool1d global_avg_pool2d global_avg_pool3d "
        "sample_norm".split()
    )
    visible = {path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", "lib"))}
    assert visible == {"data", "nn", "py"}
    added = {name for name in dir(torchragged.RaggedBatch) if not hasattr(torch.Tensor, name)}
    assert {name for name in added if not name.startswith("_")} == set(
        "from_images from_packed from_padded from_signals from_volumes image_sizes lengths offsets "
        "to_padded".split()
    )


def public_objects():
    for module in torchragged, torchragged.nn, torchragged.nn.functional:
        members = {name: getattr(module, name) for name in module.__all__}
        yield from [pair for pair in members.items() if not inspect.ismodule(pair[1])]


def public_functions():
    """With the methods that a class has from us, also through a private base class."""
    for name, value in public_objects():
        if not inspect.isclass(value):
            yield name, value
            continue
        for member in dir(value):
            is_private = member.startswith("_") and member not in ("__init__", "__call__")
            if is_private or member == "extra_repr":
                continue
            found = inspect.getattr_static(value, member)
            for wrapped in "__func__", "fget", "func":
                found = getattr(found, wrapped, found)
            is_ours = inspect.isfunction(found) and found.__module__.startswith("torchragged")
            if is_ours and f"{name}.{member}" not in ONLY_RAISE:
                yield f"{name}.{member}", found


OBJECTS, FUNCTIONS = dict(public_objects()), dict(public_functions())
# A sample or a batch is any nest of the user's own types.
NESTS = {("collate", "return"), ("Collate.__call__", "return"), ("decollate", "batch")}
WITHOUT_TENSORS = set(
    "PixelBudgetSampler.set_epoch empty_cache exact_mode fuse is_exact_mode_enabled "
    "set_exact_mode trace".split()
)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arguments_and_results_are_typed(name):
    function = inspect.unwrap(FUNCTIONS[name])
    parameters = inspect.signature(function).parameters
    assert not [p for p in parameters.values() if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    hints = typing.get_type_hints(function)
    assert hints.keys() == parameters.keys() - {"self"} | {"return"}
    assert {(name, key) for key, hint in hints.items() if hint is typing.Any} <= NESTS


@pytest.mark.parametrize("name", [n for n in OBJECTS | FUNCTIONS if not n.endswith("__init__")])
def test_docstrings_give_shapes(name):
    docstring = (OBJECTS | FUNCTIONS)[name].__doc__
    assert docstring
    assert name in WITHOUT_TENSORS or re.search(r"`\[[^`]+\]`", docstring)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("Conv1d", "Conv1d"), ("Conv2d", "Conv2d"), ("Conv3d", "Conv3d"), ("SampleNorm", "GroupNorm")],
)
def test_layers_take_the_arguments_of_their_counterparts(ours, theirs):
    def arguments(layer):
        return [(p.name, p.kind, p.default) for p in inspect.signature(layer).parameters.values()]

    expected = arguments(getattr(torch.nn, theirs))
    assert arguments(OBJECTS[ours])[: len(expected)] == expected


def test_the_manual_names_the_whole_interface():
    docs = Path(__file__).parents[1] / "docs"
    text = (docs / "api.md").read_text() + (docs / "data.md").read_text()
    assert [name for name in OBJECTS if not re.search(rf"[`.]{name}[`(]", text)] == []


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
