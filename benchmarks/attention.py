"""Blocks of ViT-S/16 on each image's own tokens, against a loop and against padding with a mask."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.measure import Contender, Step, check, race
from benchmarks.networks import INFERENCE, MODES
from benchmarks.report import Row, Table, speed_row
from benchmarks.settings import Settings
from benchmarks.workloads import Sizes, Workload, generate
from torchragged import RaggedBatch

PATCH, WIDTH, HEADS, DEPTH = 16, 384, 6, 2
MOST_TOKENS_IN_A_CROP = 40
_TARGETS = {"photos": {"loop": 0.95, "padded": 2.0}, "crops": {"loop": 2.0, "padded": 2.0}}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_heads = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        count, length, _ = x.shape
        heads = self.to_heads(x).reshape(count, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads.unbind(0), mask)
        x = x + self.from_heads(mixed.transpose(1, 2).reshape(count, length, WIDTH))
        return x + self.mlp(x)


def _inputs(rival: str, grids: Sizes, settings: Settings) -> list[tuple[Tensor, Tensor | None]]:
    """The tokens and the mask of each call."""
    lengths, generator = grids.prod(1).tolist(), torch.Generator().manual_seed(0)
    rows = torch.randn(sum(lengths), WIDTH, generator=generator).to(settings.device)
    if rival == "ragged":
        return [(RaggedBatch.from_packed(rows, grids).flatten(2).transpose(1, 2), None)]
    if rival == "loop":
        return [(own[None], None) for own in rows.split(lengths)]
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    padded = nn.utils.rnn.pad_sequence(list(rows.split(lengths)), batch_first=True)
    return [(padded, real[:, None, None].to(settings.device))]


def _forward(blocks: nn.ModuleList, x: Tensor, mask: Tensor | None, settings: Settings) -> Tensor:
    with torch.autocast(x.device.type, settings.dtype, settings.dtype != torch.float32):
        for block in blocks:
            x = block(x, mask)
    return x


def _error(blocks: nn.ModuleList, grids: Sizes, settings: Settings) -> float:
    with torch.no_grad():
        ragged, loop, padded = [
            [_forward(blocks, *call, settings) for call in _inputs(rival, grids, settings)]
            for rival in ("ragged", "loop", "padded")
        ]
    tolerance, alone = 1e-4 if settings.dtype == torch.float32 else 5e-2, [y[0] for y in loop]
    check([y[: len(own)] for y, own in zip(padded[0], alone)], alone, tolerance)
    return check(ragged[0].unbind(), alone, tolerance)


def _row(mode: str, workload: Workload, settings: Settings) -> Row:
    torch.manual_seed(0)
    blocks = nn.ModuleList(Block() for _ in range(DEPTH)).to(settings.device)

    def prepare(rival: str, index: int) -> Step:
        calls = _inputs(rival, workload.batches[index], settings)
        blocks.zero_grad()

        @torch.no_grad()
        def infer() -> list[Tensor]:
            return [_forward(blocks, *call, settings) for call in calls]

        def train() -> None:
            for call in calls:
                _forward(blocks, *call, settings).sum().backward()

        return infer if mode == INFERENCE else train

    error = _error(blocks, workload.batches[0], settings)
    contenders: dict[str, Contender] = {
        rival: partial(prepare, rival) for rival in ("ragged", "loop", "padded")
    }
    lengths = np.array(workload.batches).prod(2)
    padding = float(np.median(lengths.max(1) / lengths.mean(1)))
    targets = settings.targets(_TARGETS[workload.name], {})
    row = speed_row(race(contenders, settings, memory=True), targets, padding=padding, error=error)
    row.cells |= {"tokens": f"{lengths.mean():.0f}", "padding": f"{padding:.2f}"}
    return row


def _workloads(settings: Settings) -> Iterator[Workload]:
    """Whose sizes are in patches."""
    listed = {workload.name: workload.listed for workload in settings.workloads}
    for name, count in ("photos", 16), ("crops", 64):
        grids = -(-(listed[name] if name in listed else generate(name)) // PATCH)
        if name == "crops":
            grids = grids[grids.prod(1) <= MOST_TOKENS_IN_A_CROP]
        if settings.quick:
            yield Workload(name, grids, 3, 4)
        else:
            yield Workload(name, grids, count * (4 if settings.cuda else 1))


def tables(settings: Settings) -> Iterator[Table]:
    def cases() -> Iterator[tuple[str, Callable[[], Row]]]:
        for workload in _workloads(settings):
            for mode in MODES:
                yield f"{mode}, {workload}", partial(_row, mode, workload, settings)

    yield Table(
        "Attention",
        f"{DEPTH} blocks of ViT-S/16, with new sizes at every step. Crops have up to "
        f"{MOST_TOKENS_IN_A_CROP} tokens. `padded` pads the tokens and masks the keys. `tokens` is "
        "an image's mean, and `padding` is padded over real tokens. Peak memory is for ragged / "
        "loop / padded.",
        ["ragged", "loop", "padded", "tokens", "padding", "peak MB"],
        cases(),
    )
