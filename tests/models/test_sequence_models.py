"""Models of text lines and audio, and models of volumes and signals through `adapt`."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from alone import assert_gradients_close, batch, check_alone
from text_lines import CRNN
from torch import nn

import torchragged
from oracle import assert_close
from torchragged import RaggedBatch

LINES = [(32, 21), (32, 8), (32, 46)]


class LinesFirst(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).transpose(0, 1)


@pytest.mark.parametrize("sizes", [LINES, LINES[:1], [(32, 12)] * 2, [(32, 9), (35, 20)]], ids=str)
def test_the_usual_crnn(sizes):
    check_alone(LinesFirst(CRNN(5, 2, 3)).eval(), batch(sizes, 1), tolerance=1e-9)


def test_a_training_step_equals_that_of_a_dense_batch():
    model, x = CRNN(5, 2, 3).double(), batch([(32, 20)] * 3, 1)
    twin, targets = copy.deepcopy(model), torch.tensor([[1, 2], [3, 3], [4, 0]])
    for network, lines in ((model, x), (twin, x.to_padded())):
        scores = network(lines).log_softmax(2)
        F.ctc_loss(scores, targets, [scores.size(0)] * 3, [2, 2, 1]).backward()
    assert_gradients_close(*[[p.grad for p in own.parameters()] for own in (model, twin)], 1e-9)


def test_a_line_that_is_too_tall_is_named():
    with pytest.raises(RuntimeError, match="holds for image 0 but not for image 1"):
        CRNN(5, 2, 3).double()(batch([(32, 9), (64, 9)], 1))


def test_a_compiled_crnn_breaks_its_graph_only_where_it_must():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    model = LinesFirst(CRNN(5, 2, 3)).eval()
    check_alone(model, batch(LINES, 1), tolerance=1e-9, run=torch.compile(backend=backend))
    assert any(code.count("torchragged.conv2d") == 7 for code in graphs)


def _columns_as_features(x):
    count, channels, height, width = x.size()
    return x.view(count, channels * height, width).permute(0, 2, 1)


# How CRNNs get from [N, C, H, W] to [N, W, features], and how many features that gives.
COLLAPSES = {
    "view": (_columns_as_features, 8),
    "reshape": (lambda x: x.reshape(-1, x.shape[2] * x.shape[1], x.shape[3]).transpose(1, 2), 8),
    "permute first": (lambda x: x.permute(0, 3, 1, 2).flatten(2), 8),
    "adaptive": (lambda x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), (None, 1)).squeeze(3), 4),
    "adaptive height": (lambda x: F.adaptive_max_pool2d(x, (1, None)).squeeze(2).mT, 4),
    "mean": (lambda x: x.mean(2).mT, 4),
    "maximum": (lambda x: x.max(2)[0].permute(0, 2, 1), 4),
    "pool": (lambda x: F.max_pool2d(x, (2, 1)).squeeze(-2).transpose(1, 2), 4),
    "index": (lambda x: x[:, :, 0].transpose(1, 2), 4),
}


class Reader(nn.Module):
    def __init__(self, collapse, features):
        super().__init__()
        self.conv, self.collapse = nn.Conv2d(1, 4, 3), collapse
        self.rnn = nn.GRU(features, 3, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        self.rnn.flatten_parameters()
        output, last = self.rnn(self.collapse(self.conv(x)))
        return output.log_softmax(-1), output[:, -1], last.view(2, 2, len(x), 3)[-1].transpose(0, 1)


@pytest.mark.parametrize("name", COLLAPSES)
def test_other_ways_to_drop_the_height(name):
    check_alone(Reader(*COLLAPSES[name]), batch([(4, 9), (4, 3), (4, 6)], 1))


def _wav2vec2_config(**options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1, "num_conv_pos_embedding_groups": 2, "vocab_size": 5}
    return transformers.Wav2Vec2Config(
        conv_dim=[8] * 7, num_conv_pos_embeddings=4, **sizes, **options
    )


def waves():
    return [torch.randn(length, dtype=torch.float64) for length in (1500, 800, 2111)]


@pytest.mark.parametrize("norm", ["group", "layer"])
@pytest.mark.parametrize("training", [False, True])
def test_the_feature_encoder_of_wav2vec2(norm, training):
    config = _wav2vec2_config(feat_extract_norm=norm, conv_bias=norm == "layer")
    from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2FeatureEncoder

    model, items = Wav2Vec2FeatureEncoder(config).double().train(training), waves()
    x = RaggedBatch.from_signals(items)
    if not training:
        check_alone(model, x, tolerance=1e-9)
        return
    # In training it sets `requires_grad` on its input, which must therefore have none.
    losses = model(x).square().sum(), sum(model(wave[None]).square().sum() for wave in items)
    assert_gradients_close(*[torch.autograd.grad(y, [*model.parameters()]) for y in losses], 1e-9)


def test_all_of_wav2vec2_through_adapt():
    config = _wav2vec2_config()
    from transformers import Wav2Vec2ForCTC

    model, items = Wav2Vec2ForCTC(config).double().eval(), waves()
    adapted = torchragged.adapt(model)
    for ours, wave in zip(adapted(RaggedBatch.from_signals(items)).logits, items, strict=True):
        assert_close(ours, model(wave[None]).logits[0], 1e-9)
    assert any(entry.packed for entry in adapted.report())


def test_monais_basic_unet_through_adapt():
    nets = pytest.importorskip("monai.networks.nets")
    model = nets.BasicUNet(features=(2, 2, 3, 3, 4, 2))
    sizes, made = [(32, 17, 16), (16, 19, 33)], []
    x = RaggedBatch.from_volumes([torch.randn(1, *size, dtype=torch.float64) for size in sizes])

    def adapt(model):
        made.append(torchragged.adapt(model))
        return made[0]

    (output,) = check_alone(model, x, tolerance=1e-9, run=adapt)
    assert output.image_sizes.tolist() == x.image_sizes.tolist()
    packed = [entry.name for entry in made[0].report() if entry.packed]
    convolutions = [name for name, own in model.named_modules() if "Conv" in type(own).__name__]
    assert all(any(f"{name}.".startswith(f"{own}.") for own in packed) for name in convolutions)


class TakesLists(nn.Module):
    def __init__(self, sides):
        super().__init__()
        self.conv = getattr(nn, f"Conv{sides}d")(2, 3, 2)
        self.convolve = getattr(F, f"conv{sides}d")
        self.weight = nn.Parameter(torch.randn(2, 3, *[1] * sides))

    def forward(self, items):
        return self.convolve(self.conv(torch.stack(items)), self.weight)


@pytest.mark.parametrize("sizes", [[(5,), (3,), (8,)], [(3, 4, 2), (2, 5, 3)]], ids=str)
def test_adapt_takes_lists_of_signals_and_volumes(sizes):
    model, items = TakesLists(len(sizes[0])).double(), [torch.randn(2, *s).double() for s in sizes]
    adapted = torchragged.adapt(model)
    result = adapted(items)
    assert result.image_sizes.tolist() == [[side - 1 for side in size] for size in sizes]
    for ours, item in zip(result, items, strict=True):
        assert_close(ours, model([item])[0])
    assert sum(entry.packed for entry in adapted.report()) == 2


def test_a_list_of_dense_feature_maps_is_no_list_of_volumes():
    conv, maps = nn.Conv2d(2, 1, 1), [torch.randn(2, 2, 4, 4), torch.randn(2, 2, 2, 2)]

    def count(maps):
        return len([conv(own) for own in maps])

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torchragged.adapt(count)(maps) == 2
    assert torchragged.adapt(count, split="maps")(maps) == [1, 1]
