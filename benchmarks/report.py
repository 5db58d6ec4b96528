"""Markdown tables, printed a row at a time, and the same figures as JSON records."""

import traceback
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from benchmarks.measure import Timings


@dataclass
class Target:
    name: str
    value: float
    bound: float
    at_most: bool = False
    unit: str = "x"

    @property
    def met(self) -> bool:
        return bool(self.value <= self.bound if self.at_most else self.value >= self.bound)

    def __str__(self) -> str:
        bound = f"{'≤' if self.at_most else '≥'} {self.bound:g}{self.unit}"
        verdict = "met" if self.met else f"**missed** ({self.value:.3f})"
        return f"{self.name} {bound}: {verdict}"


@dataclass
class Row:
    cells: dict[str, str]  # By column.
    figures: dict[str, Any]
    targets: list[Target] = field(default_factory=list)


@dataclass
class Table:
    title: str
    note: str
    columns: Sequence[str]
    cases: Iterable[tuple[str, Callable[[], Row]]]  # Lazy, so that a row left out costs nothing.


def _spread(seconds: Sequence[float]) -> str:
    low, median, high = np.percentile(seconds, [25, 50, 75])
    return f"±{(high - low) / 2 / median:.0%}"


def _in_units(value: float, units: Sequence[tuple[float, str]]) -> str:
    size, name = next((unit for unit in units if abs(value) >= 0.9995 * unit[0]), units[-1])
    return f"{value / size:.3g} {name}"


def show_time(seconds: Sequence[float]) -> str:
    median = _in_units(float(np.median(seconds)), [(1, "s"), (1e-3, "ms"), (1e-6, "µs")])
    return f"{median} {_spread(seconds)}"


def show_bytes(count: float) -> str:
    return _in_units(count, [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")])


def speed_row(
    timings: Timings,
    targets: dict[str, float],
    *,
    flops: float = 0,
    moved_bytes: float = 0,
    **figures: Any,
) -> Row:
    """The first contender's time, and how many times as fast as each of the others it is."""
    (ours, seconds), *rivals = timings.seconds.items()
    median = float(np.median(seconds))
    speed = {name: float(np.median(times)) / median for name, times in rivals}
    cells = {name: f"{speed[name]:.2f}x {_spread(times)}" for name, times in rivals}
    cells[ours] = show_time(seconds)
    if moved_bytes:
        cells["rate"] = _in_units(moved_bytes / median, [(1e12, "TB/s"), (1e9, "GB/s")])
    elif flops:
        cells["rate"] = _in_units(flops / median, [(1e12, "TFLOP/s"), (1e9, "GFLOP/s")])
    cells["peak MB"] = " / ".join(f"{peak / 1e6:.0f}" for peak in timings.peak_bytes.values())
    figures |= asdict(timings) | {"speed": speed, "flops": flops, "moved_bytes": moved_bytes}
    return Row(cells, figures, [Target(name, speed[name], targets[name]) for name in targets])


def _print_row(cells: Iterable[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def run_table(table: Table, *matches: str) -> Iterable[dict[str, Any]]:
    """Measures and prints the rows that match. One that fails says so, and the others still run."""
    started = False
    for label, measure in table.cases:
        if not any(match.lower() in f"{table.title}: {label}".lower() for match in matches):
            continue
        if not started:
            started = True
            print(f"\n### {table.title}\n\n{table.note}\n")
            _print_row(["", *table.columns, "target"])
            _print_row(["---", *["--:"] * len(table.columns), "---"])
        record: dict[str, Any] = {"table": table.title, "case": label}
        try:
            row = measure()
        except Exception as failure:
            traceback.print_exc()
            reason = f"{type(failure).__name__}: {failure}".splitlines()[0]
            _print_row([label, *[""] * len(table.columns), f"**failed**: {reason}"])
            yield record | {"failed": reason, "targets": []}
            continue
        cells = [row.cells.get(column, "") for column in table.columns]
        _print_row([label, *cells, "; ".join(map(str, row.targets))])
        targets = [asdict(target) | {"met": target.met} for target in row.targets]
        yield record | row.figures | {"targets": targets}
