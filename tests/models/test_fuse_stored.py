"""Weights move into and out of what release 0.1.0 fused. fixtures/fused.py wrote the file."""

import copy
import pickle
from pathlib import Path

import pytest
import torch

import torchragged
from fixtures.fused import MODELS, parts
from fixtures.write import alone, trained
from oracle import assert_close


@pytest.fixture
def saved():
    file = Path(__file__).parents[1] / "fixtures" / "release_0_1_0" / "fused.pt"
    return torch.load(file, weights_only=False)


def assert_gives(model, inputs, outputs):
    actual = model(torchragged.RaggedBatch.from_images(inputs)).unbind()
    for ours, expected in zip(actual, outputs, strict=True):
        assert_close(ours, expected, 1e-9)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_with_other_layers_loads(saved, name, assign):
    state, outputs = saved[name]
    fused = copy.deepcopy(torchragged.fuse(trained(MODELS[name]())))
    assert state.keys() != fused.state_dict().keys()
    nested = {f"net.{key}": value for key, value in state.items()}
    torch.nn.ModuleDict({"net": fused}).load_state_dict(nested, assign=assign)
    assert_gives(fused, saved["inputs"], outputs)


def test_layers_for_signals_do_not_count_in_the_release_numbering():
    nn = torch.nn
    model = nn.Sequential(nn.Flatten(2), nn.Conv1d(3, 4, 1), nn.ReLU(), nn.Unflatten(2, (-1, 1)))
    model.extend([nn.Conv2d(4, 2, 1), nn.ReLU()])
    state = {key.replace("4.", "fused_0."): -value for key, value in model.state_dict().items()}
    fused = torchragged.fuse(model)
    fused.load_state_dict(state)
    assert torch.equal(fused.fused_0.weight, -model[1].weight)
    assert torch.equal(fused.fused_1.weight, -model[4].weight)


def test_a_state_dict_that_does_not_fit_is_refused(saved):
    fused, state = torchragged.fuse(trained(MODELS["shared layers"]())), saved["shared layers"][0]
    with pytest.raises(RuntimeError, match=r"Unexpected key.*fused_0"):
        fused.load_state_dict(saved["fewer layers"][0])
    with pytest.raises(RuntimeError, match=r'Missing key.*: "shift"\.'):
        fused.load_state_dict({key: state[key] for key in state if key != "shift"})
    state["c.0.weight"] += 1
    with pytest.raises(RuntimeError, match=r"disagrees with the other uses of c\.0\.weight"):
        fused.load_state_dict(state)


@pytest.mark.parametrize("called", [False, True])
@pytest.mark.parametrize(
    "how",
    [
        lambda m: m,
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: m.float().double(),
    ],
)
def test_a_partly_fused_pickle_takes_new_weights(saved, called, how):
    fused, inputs = saved["parts"], saved["inputs"]
    if called:
        fused(inputs[0][None])
    fused = how(fused)
    for assign in False, True:
        model = trained(parts())
        fused.load_state_dict(model.state_dict(), assign=assign)
        assert_gives(fused, inputs, alone(model, inputs))
    model.head[1] = trained(model.head[1])
    fused.head[1].load_state_dict(model.head[1].state_dict())
    assert_gives(fused, inputs, alone(model, inputs))


def test_a_partly_fused_pickle_takes_new_weights_when_compiled(saved):
    fused, inputs, graphs = saved["parts"], saved["inputs"], []
    compiled = torch.compile(fused, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for _ in range(2):
        model = trained(parts())
        fused.load_state_dict(model.state_dict())
        assert_gives(compiled, inputs, alone(model, inputs))
    assert graphs


def test_a_partly_fused_pickle_that_has_changed_refuses_new_weights(saved):
    fused = saved["parts"]
    fused.head[0] = torch.nn.Identity()
    with pytest.warns(UserWarning, match="torchragged.fuse: Sequential has changed"):
        fused(saved["inputs"][0][None])
    with pytest.raises(RuntimeError, match="fuse the original model again"):
        fused.load_state_dict(fused.state_dict())
