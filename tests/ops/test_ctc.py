"""The CTC loss of sequences of different lengths."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from oracle import assert_close
from torchragged import RaggedBatch

STEPS, TARGETS = [6, 1, 9, 4], [[1, 1, 2], [], [3, 2, 3, 3], [2]]


def logits_of(steps=STEPS, classes=4):
    return [torch.randn(classes, count, dtype=torch.float64) * 2 for count in steps]


def log_probs_of(logits):
    return RaggedBatch.from_signals(logits).permute(2, 0, 1).log_softmax(2)


def tensors(targets):
    return [torch.tensor(own, dtype=torch.int64) for own in targets]


def alone(logits, targets, steps=None, **options):
    steps = steps or [own.shape[1] for own in logits]
    losses = [
        F.ctc_loss(x.T.log_softmax(1)[:, None], y[None], [n], [len(y)], **options)
        for x, y, n in zip(logits, tensors(targets), steps)
    ]
    return torch.stack(losses).flatten()


def check(logits, targets, steps=None, device="cpu", dtype=torch.float64, **options):
    theirs = [own.to(dtype, copy=True).double().requires_grad_() for own in logits]
    ours = [own.to(device, dtype, copy=True).requires_grad_() for own in logits]
    x, flat = log_probs_of(ours), torch.cat(tensors(targets)).to(device)
    lengths = steps or x.lengths(0), [len(own) for own in targets]
    losses = F.ctc_loss(x, flat, *lengths, reduction="none", **options)
    expected = alone(theirs, targets, steps, reduction="none", **options)
    assert losses.dtype == dtype
    assert_close(losses, expected)
    weights = torch.randn(len(logits))
    losses.backward(weights.to(losses)), expected.backward(weights.double())
    for own, other in zip(ours, theirs):
        assert_close(own.grad, other.grad)
    with torch.no_grad():
        assert_close(F.ctc_loss(x, flat, *lengths, reduction="none", **options), losses, 0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_random_targets(backend, dtype):
    choose = random.Random(0)
    for classes, zero_infinity in [(2, True), (3, False), (5, True), (70, False)]:
        blank = choose.randrange(classes)
        labels = [label for label in range(classes) if label != blank]
        rows = [choose.randint(1, 14) for _ in range(6)]
        steps = [choose.choice([count, choose.randint(1, count)]) for count in rows]
        targets = [choose.choices(labels, k=choose.randint(0, min(n, 6))) for n in steps]
        options = {"blank": blank, "zero_infinity": zero_infinity}
        check(logits_of(rows, classes), targets, steps, backend.device, dtype, **options)


def test_more_states_than_a_block_has_threads(backend):
    check(logits_of([150, 3]), [[1, 2, 3] * 44, [1]], device=backend.device)


@pytest.mark.parametrize("zero_infinity", [False, True])
def test_targets_that_cannot_fit(backend, zero_infinity):
    targets, steps = [[1, 1], [2], [], [1]], [2, 3, 0, 0]
    check(logits_of([2, 3, 2, 1]), targets, steps, backend.device, zero_infinity=zero_infinity)


INPUT_LENGTHS = {
    "lengths": lambda x: x.lengths(0),
    "size": lambda x: x.size(0),
    "ones": lambda x: torch.ones(x.size(1), dtype=torch.long) * x.size(0),
    "list of sizes": lambda x: [x.size(0)] * x.size(1),
    "tuple": lambda x: tuple(STEPS),
}
TARGET_FORMS = {
    "joined": torch.cat,
    "int32": lambda own: torch.cat(own).int(),
    "padded": lambda own: pad_sequence(own, batch_first=True, padding_value=-100),
    "ragged": lambda own: RaggedBatch.from_signals([F.pad(y, (0, 1), value=99) for y in own]),
}


@pytest.mark.parametrize("lengths", INPUT_LENGTHS)
@pytest.mark.parametrize("form", TARGET_FORMS)
def test_arguments_as_users_have_them(lengths, form):
    logits, counts = logits_of(classes=5), torch.tensor([len(own) for own in TARGETS])
    x, targets = log_probs_of(logits), TARGET_FORMS[form](tensors(TARGETS))
    for reduction, join in [("mean", torch.mean), ("sum", torch.sum)]:
        loss = torch.nn.CTCLoss(reduction=reduction)(x, targets, INPUT_LENGTHS[lengths](x), counts)
        assert_close(loss, join(alone(logits, TARGETS, reduction=reduction)))
    padded = F.ctc_loss(x.to_padded(), targets, x.size(0), counts, reduction="sum")
    assert_close(padded, loss)


def test_ragged_targets_give_their_own_lengths():
    logits, own = logits_of([6, 3]), [[1, 2], [3]]
    x, targets = log_probs_of(logits), RaggedBatch.from_signals(tensors(own))
    assert_close(F.ctc_loss(x, targets, x.size(0), targets.size(1)), alone(logits, own).mean())


def test_one_item_whose_views_lost_its_batch_axis():
    logits = logits_of([6])
    x = RaggedBatch.from_signals(logits).permute(2, 0, 1)
    x = x.reshape(x.size(0), -1).log_softmax(1).unsqueeze(1)
    assert_close(F.ctc_loss(x, torch.tensor([1, 2]), x.size(0), [2]), alone(logits, [[1, 2]])[0])


def test_autocast_gives_float32():
    x = log_probs_of(logits_of()).bfloat16()
    arguments = torch.cat(tensors(TARGETS)), STEPS, [3, 0, 4, 1]
    with torch.autocast("cpu"):
        loss = F.ctc_loss(x, *arguments)
    assert loss.dtype == torch.float32 and loss == F.ctc_loss(x.float(), *arguments)


@pytest.mark.parametrize(
    ("targets", "steps", "counts", "message"),
    [
        ([1, 2], [9, 9], [1, 1], r"image 1 has 3 steps, but its input length is 9.*lengths\(0\)"),
        ([1, 2], [9, -1], [1, 1], "image 1 has 3 steps, but its input length is -1"),
        ([1, 2], [9], [1, 1], "input_lengths must be 2 integers"),
        ([1, 2], [9, 3], [1, 2], "target length of image 1 is 2, but there is room for 1"),
        ([1, 2], [9, 3], [1, 0], "add up to 1, but there are more"),
        ([[1], [2]], [9, 3], [1, 2], "target length of image 1 is 2, but there is room for 1"),
        ([[1], [2]], [9, 3], [1, -1], "target length of image 1 is -1"),
        ([[1, 2]], [9, 3], [1, 1], r"targets must be \[N, S\]"),
        ([1, 4], [9, 3], [1, 1], "image 1 has the label 4, but there are 4 classes"),
    ],
)
def test_bad_input(targets, steps, counts, message):
    with pytest.raises(RuntimeError, match=message):
        F.ctc_loss(log_probs_of(logits_of([9, 3])), torch.tensor(targets), steps, counts)


def test_refusals():
    x = log_probs_of([own.requires_grad_() for own in logits_of([9, 3])])
    arguments = torch.tensor([1, 2]), [9, 3], [1, 1]
    with pytest.raises(NotImplementedError, match=r"anything but \[L, N, C\]"):
        F.ctc_loss(x.transpose(0, 1), *arguments)
    with pytest.raises(RuntimeError, match="blank must be in label range"):
        F.ctc_loss(x, *arguments, blank=4)
    (grad,) = torch.autograd.grad(F.ctc_loss(x, *arguments), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad.square().sum().backward()


def test_compiled():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    @torch.compile(backend=backend, fullgraph=True)
    def loss_of(x, targets, counts):
        x = x.permute(2, 0, 1).log_softmax(2)
        return F.ctc_loss(x, targets, x.size(0), counts, zero_infinity=True)

    for steps in (STEPS, [5, 3, 8, 2]):
        logits = [own.requires_grad_() for own in logits_of(steps)]
        arguments = torch.cat(tensors(TARGETS)), torch.tensor([3, 0, 4, 1])
        loss = loss_of(RaggedBatch.from_signals(logits), *arguments)
        expected = alone(logits, TARGETS).mean()
        assert_close(loss, expected)
        for pair in zip(*[torch.autograd.grad(y, logits) for y in (loss, expected)]):
            assert_close(*pair)
    assert len(graphs) == 1
