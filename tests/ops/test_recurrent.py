"""LSTM, GRU and RNN on sequences of different lengths."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from alone import assert_gradients_close, batch, check_alone, leaves
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence
from torch.utils.flop_counter import FlopCounterMode

import torchragged
from oracle import assert_close
from torchragged import RaggedBatch

KINDS = {
    "LSTM": nn.LSTM,
    "projected": lambda inputs, hidden, **rest: nn.LSTM(
        inputs, hidden + 2, proj_size=hidden, **rest
    ),
    "GRU": nn.GRU,
    "tanh": nn.RNN,
    "relu": lambda *sizes, **rest: nn.RNN(*sizes, nonlinearity="relu", **rest),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def signals(lengths=(4, 1, 7, 4), channels=3):
    return RaggedBatch.from_signals([torch.randn(channels, n).double() for n in lengths])


class OnSignals(nn.Module):
    """Has the batch first in all that it takes and gives, as `check_alone` needs."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, *states):
        states = [state.transpose(0, 1).contiguous() for state in states]
        first = None if not states else tuple(states) if len(states) > 1 else states[0]
        order = (0, 2, 1) if self.layer.batch_first else (2, 0, 1)
        output, last = self.layer(x.permute(order), first)
        output = output if self.layer.batch_first else output.transpose(0, 1)
        return output, *[state.transpose(0, 1) for state in leaves(last)]


def states_for(layer, count):
    widths = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + (layer.mode == "LSTM")]
    parts = layer.num_layers * (1 + layer.bidirectional)
    return [torch.randn(count, parts, width).double() for width in widths]


@every_kind
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_random_layers(backend, kind, dtype):
    if backend.name == "cuda" and hasattr(torch.cuda, "stand_in"):
        pytest.xfail("the stand-in has no cuDNN")
    choose = random.Random(0)
    for trial in range(4):
        flags = {name: choose.random() < 0.6 for name in ("bias", "batch_first", "bidirectional")}
        layer = KINDS[kind](3, [1, 5, 19, 70][trial], num_layers=choose.randint(1, 3), **flags)
        x = signals([choose.randint(1, 6) for _ in range([1, 9, 2, 3][trial])])
        states = states_for(layer, len(x)) if trial % 2 else []
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            check_alone(OnSignals(layer), x, *states, device=backend.device, dtype=dtype)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_more_sequences_than_a_thread_takes_at_once(kind):
    x = signals([1 + k % 3 for k in range(110)], 64)
    check_alone(OnSignals(KINDS[kind](64, 96, bidirectional=True)), x, dtype=torch.float32)


@pytest.mark.parametrize("scale", [1e-4, 0.3, 200])
def test_tanh_keeps_its_relative_precision(scale):
    layer = nn.RNN(1, 1, bias=False, batch_first=True)
    nn.init.ones_(layer.weight_ih_l0), nn.init.zeros_(layer.weight_hh_l0)
    x = signals([400, 3], 1).float().mT * scale
    torch.testing.assert_close(layer(x)[0].values(), x.values().tanh(), rtol=1e-6, atol=0)


@every_kind
def test_threads_and_neighbours_change_no_bit(kind):
    layer, x = OnSignals(KINDS[kind](1, 20, bias=False)), signals([5, 2, 9] * 5, 1).float()
    threads = torch.get_num_threads()
    alone = layer(x[2:3])[0][0]
    try:
        torch.set_num_threads(3)
        assert torch.equal(layer(x)[0][2], alone)
    finally:
        torch.set_num_threads(threads)


def test_nan_stays_in_its_own_sequence():
    x = signals()
    x[2][0, 3] = torch.nan
    output, h, _ = OnSignals(nn.LSTM(3, 4, bidirectional=True).double())(x)
    assert [bool(own.isnan().any()) for own in output] == [False, False, True, False]
    assert h.isnan().flatten(1).any(1).tolist() == [False, False, True, False]


class Reshaped(nn.Module):
    def __init__(self, prepare):
        super().__init__()
        self.prepare, self.layer = prepare, nn.GRU(2, 3, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        sequences = self.prepare(x)
        first = sequences[:, :1, :1].permute(1, 0, 2).expand(4, -1, 3).contiguous()
        output, last = self.layer(sequences, first)
        last = last.transpose(0, 1).reshape(len(x), -1, 4, 3)
        return output.reshape(len(x), -1, output.shape[1], 6), last


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x: x.permute(0, 2, 3, 1).flatten(0, 1)[..., :2],
        lambda x: x.permute(0, 3, 2, 1).flatten(0, 1)[..., :2],
        lambda x: x.flatten(2).reshape(len(x) * 2, 2, -1).mT,
        lambda x: x[..., [0, 1], :].permute(0, 3, 2, 1).reshape(len(x) * x.shape[3], 4, 2),
    ],
    ids=["rows", "columns", "two for each image", "columns of one length"],
)
def test_images_with_several_sequences(prepare):
    check_alone(Reshaped(prepare), batch())


@every_kind
def test_second_derivatives(kind):
    layer, x = OnSignals(KINDS[kind](3, 2, num_layers=2, bidirectional=True).double()), signals()

    def penalty(x):
        x = x.detach().requires_grad_()
        total = sum(y.square().sum() for y in layer(x))
        return torch.autograd.grad(total, x, create_graph=True)[0].square().sum()

    expected = sum(penalty(own[None]) for own in x)
    grads = [torch.autograd.grad(y, list(layer.parameters())) for y in (penalty(x), expected)]
    assert_gradients_close(*grads)


def test_dropout_acts_between_layers_in_training():
    layer, x = nn.GRU(3, 4, 2, dropout=1.0).double(), signals()
    check_alone(OnSignals(layer), x)
    check_alone(OnSignals(layer.eval()), x)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_narrow_types(kind):
    layer = OnSignals(KINDS[kind](3, 8))
    check_alone(layer, signals(), dtype=torch.bfloat16)
    x = signals().float()
    with torch.autocast("cpu"):
        narrow = layer(x)[0]
    assert narrow.dtype == (torch.bfloat16 if kind == "LSTM" else torch.float32)
    assert_close(narrow.values(), layer(x)[0].values())


@every_kind
def test_compiled(kind):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    layer = OnSignals(KINDS[kind](3, 4, bidirectional=True))
    with torch._dynamo.config.patch(allow_rnn=True):
        check_alone(
            layer, signals(), run=lambda f: torch.compile(f, backend=backend, fullgraph=True)
        )
    assert len(graphs) == 1 and "torchragged.recur" in graphs[0].code


@every_kind
def test_opcheck(kind):
    cell = {"LSTM": 0, "projected": 0, "GRU": 1, "tanh": 2, "relu": 3}[kind]
    gates, width = 3 * [4, 3, 1, 1][cell], 2 if kind == "projected" else 3
    shapes = [(5, 2 * gates), (2, gates, width), (2, 3) if kind == "GRU" else None]
    shapes += [(2, 2, 3) if kind == "projected" else None, (2, 2, width), (2, 2, 3 * (cell == 0))]
    operands = [shape and torch.randn(shape) for shape in shapes]
    sizes, ops = torch.tensor([[1, 2], [1, 3]]), torch.ops.torchragged
    checks = {"test_utils": ("test_schema", "test_faketensor")}
    torch.library.opcheck(ops.recur.default, (*operands, sizes, cell, True), **checks)
    results = ops.recur(*operands, sizes, cell, True)
    arguments = *results, operands[1], operands[3], sizes, cell
    torch.library.opcheck(ops.recur_grad.default, arguments, **checks)


@pytest.mark.parametrize("kind", ["GRU", "projected"])
def test_flops(kind):
    layer, x, totals = OnSignals(KINDS[kind](3, 4, bidirectional=True)).double(), signals(), []
    for inputs in ([x], [own[None] for own in x]):
        with FlopCounterMode(display=False) as counter:
            list(map(layer, inputs))
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] > 0


def test_a_program_exported_without_gradients_gives_them():
    class OverPlainTensors(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.GRU(3, 4).double().requires_grad_(False)

        def forward(self, values, sizes):
            x = self.layer(RaggedBatch.from_packed(values, sizes).permute(2, 0, 1))[0]
            return F.ctc_loss(x.log_softmax(2), torch.ones(4, 1).long(), x.size(0), [1] * 4)

    model, x = OverPlainTensors(), signals()
    program = torch.export.export(model, (x.values(), x.image_sizes), strict=True).module()
    values = x.values().requires_grad_()
    assert_close(
        *[torch.autograd.grad(f(values, x.image_sizes), values)[0] for f in (program, model)]
    )


def test_a_packed_sequence_can_be_made():
    x = signals().permute(2, 0, 1)
    lengths = torch.tensor([3, 1, 7, 4])
    ours = pack_padded_sequence(x, lengths, enforce_sorted=False)
    theirs = pack_sequence([own[:n] for own, n in zip(x.unbind(1), lengths)], enforce_sorted=False)
    assert all(map(torch.equal, ours, theirs))
    with pytest.raises(RuntimeError, match="image 2 has 1 steps, but its length is given as 2"):
        pack_padded_sequence(x[:, :3][:, [2, 0, 1]], torch.tensor([7, 4, 2]))


def test_bad_input():
    layer, x = nn.LSTM(3, 4).double(), signals()
    with pytest.raises(NotImplementedError, match="lstm along dimension 0, which holds the images"):
        layer(x.mT)
    with pytest.raises(
        IndexError, match="lstm needs 1 or more along dimension 0, but image 1 has 0"
    ):
        layer(x[..., 1:].permute(2, 0, 1))
    with pytest.raises(RuntimeError, match="Expected hidden"):
        layer(x.permute(2, 0, 1), (torch.zeros(1, 3, 4).double(),) * 2)
    with pytest.raises(RuntimeError, match=r"dtypes torch\.float64 and torch\.float32"):
        layer(x.permute(2, 0, 1), (torch.zeros(1, 4, 4),) * 2)


class Tagger(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.conv = nn.Conv1d(3, 4, 1)
        self.layer = nn.LSTM(4, 3, 2, batch_first=batch_first, bidirectional=True, dropout=0.5)

    def forward(self, x):
        x = self.conv(x) + torch.arange(int(x.shape[2]))
        output, (h, _) = self.layer(x.mT if self.layer.batch_first else x.permute(2, 0, 1))
        return output if self.layer.batch_first else output.transpose(0, 1), h[-1]


@pytest.mark.parametrize("batch_first", [False, True])
def test_adapt_packs_a_recurrent_layer(batch_first):
    model = Tagger(batch_first).double()
    check_alone(copy.deepcopy(model).eval(), signals(), run=torchragged.adapt)
    adapted = torchragged.adapt(model)
    adapted(signals())
    assert [entry.name for entry in adapted.report() if entry.packed] == ["conv", "layer"]
