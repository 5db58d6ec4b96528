"""Corrupt arguments and files give an error or a result, and never a crash or a huge allocation."""

import io
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from alone import batch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import torchragged
from torchragged import RaggedBatch, _compat

NUMBERS = [-(2**63), -(2**31), -1, 0, 1, 2, 3, 5, 64, 2**24, 2**31 - 1, 2**32 + 1, 2**63 - 1]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        with _compat.as_packed():
            if op.namespace == "torchragged":
                copies = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args)
                self.calls.append((op, copies))
            return op(*args, **(kwargs or {}))


def valid_calls(device):
    x = batch([(4, 6), (2, 2)], dtype=torch.float32).to(device).requires_grad_()
    _, _, h, w = x.shape
    conv = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 3, 1, 1), torch.nn.AdaptiveAvgPool2d(1))
    with Recorder() as recorder:
        results = [
            conv.to(device)(x),
            torchragged.fuse(conv)(x.detach()),
            torchragged.nn.GlobalAvgPool2d()(x, x[:, 0]),
            torch.nn.BatchNorm2d(4).to(device)(x),
            F.group_norm(x, 2) * x.var((2, 3), keepdim=True) / x.amax((2, 3), keepdim=True),
            F.max_pool2d(x, 2) + F.avg_pool2d(x, 2),
            F.avg_pool2d(x, (h, 1)),
            torchragged.nn.Normalize(0.5, 2)(x),
            F.adaptive_max_pool2d(x, 3) + F.adaptive_avg_pool2d(x, 3),
            F.interpolate(x, scale_factor=1.5, mode="bicubic"),
            F.interpolate(x, (h + 1, w)),
            F.pad(x, (1, 1, 1, 0), "reflect").flip(2),
            F.pad(F.pixel_shuffle(x, 2), (1, w), value=2),
            x.cumsum(2) + x.cumprod(3) + x.logcumsumexp(3) + x.cummax(3).values,
        ]
        RaggedBatch.from_images([torch.rand(3, 2, 5), torch.rand(3, 4, 1)])
        sum(result.sum() for result in results).backward()
    return recorder.calls


def corrupt(value, rng):
    if isinstance(value, torch.Tensor):
        changes = [
            lambda: value[1:] if value.dim() else value[None],
            lambda: value[..., 1:] if value.dim() else None,
            lambda: value.flatten(),
            lambda: value.to(rng.choice([torch.float64, torch.half, torch.int32, torch.uint8])),
            lambda: torch.cat([value.flatten()] * 2).view(-1, *value.shape[1:]),
            lambda: value.flip(list(range(value.dim()))),
            lambda: None,
        ]
        if not value.is_floating_point():
            number = torch.tensor(rng.choice(NUMBERS)).to(value)
            changes += [
                lambda: torch.where(torch.rand(value.shape).to(value.device) < 0.3, number, value)
            ] * 4
        return rng.choice(changes)()
    if isinstance(value, list):
        items = [corrupt(item, rng) if rng.random() < 0.3 else item for item in value]
        return items if rng.random() < 0.9 else items[1:]
    if isinstance(value, torch.dtype):
        return rng.choice([torch.half, torch.float64, torch.uint8, torch.bool, torch.complex64])
    if isinstance(value, float):
        return rng.choice([0.0, -1.0, 1e-300, 1e300, float("inf"), float("nan")])
    return not value if isinstance(value, bool) else rng.choice(NUMBERS)


def test_ops_survive_corrupt_arguments(backend):
    rng, refused, accepted = random.Random(0), set(), set()
    for op, arguments in valid_calls(backend.device):
        for _ in range(60):
            changed = list(arguments)
            for place in rng.sample(range(len(changed)), rng.choice([1, 1, 2])):
                changed[place] = corrupt(changed[place], rng)
            if op is torch.ops.torchragged.strided_copy.default:
                changed[2] = min(changed[2], 2**20)  # Any size is valid, as for torch.zeros.
            try:
                op(*changed)
                accepted.add(op)
            except RuntimeError as error:
                assert "out of memory" not in str(error), (op, changed)
                refused.add(op)
    assert accepted <= refused
    assert len(refused) >= 22


@pytest.mark.parametrize("swapped", [False, True], ids=["format 1", "format 2"])
def test_corrupt_fields_of_a_saved_batch(swapped):
    rng = random.Random(0)
    rebuild, fields = (batch().mT if swapped else batch()).__reduce_ex__(2)
    for _ in range(500):
        changed, place = list(fields), rng.randrange(len(fields))
        changed[place] = corrupt(changed[place], rng)
        try:
            x = rebuild(*changed)
        except (ValueError, RuntimeError):
            continue
        assert sum(image.numel() for image in x) == changed[1].numel()


@pytest.mark.filterwarnings("ignore")
def test_corrupt_bytes_of_a_saved_batch():
    rng, file = random.Random(0), io.BytesIO()
    torch.save(batch([(2, 3), (1, 2)], 1), file)
    start = file.getvalue().index(b"_rebuild_batch")
    stop = file.getvalue().index(b"PK\x07\x08", start)
    refused = 0
    for _ in range(500):
        data = bytearray(file.getvalue())
        data[rng.randrange(start, stop)] = rng.randrange(256)
        try:
            x = torch.load(io.BytesIO(data), weights_only=True)
        except Exception:  # The unpickler has errors of many kinds.
            refused += 1
            continue
        if isinstance(x, RaggedBatch):
            assert x.image_sizes.prod(1).sum() == len(x.values())
    assert refused > 250


def test_a_later_format_is_named():
    class FromTheFuture:
        def __reduce__(self):
            return torchragged._rebuild_batch, (3, "anything")

    with pytest.raises(ValueError, match=r"format 3.*upgrade"):
        pickle.loads(pickle.dumps(FromTheFuture()))
