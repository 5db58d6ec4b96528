"""Runs every family and the timings in a worker, and prints each row as it arrives."""

import contextlib
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from torchragged import _backends, _machine
from torchragged._check.cases import FAMILIES, TIMED
from torchragged._check.oracle import PRECISIONS, largest_error
from torchragged._check.timing import WORKLOADS, time_layer
from torchragged._check.worker import Fault, Worker

Record = dict[str, Any]

_TIMES = "{:<44}{:>10}{:>10}{:>16}"
_HOST_THREADS = 4  # The references are tiny, and a card's host may have hundreds of cores.


@contextlib.contextmanager
def _on(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_num_threads(min(torch.get_num_threads(), _HOST_THREADS))
    yield
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # So that a fault is blamed on the case that caused it.


def _run_case(family: str, index: int, precision: str, device: torch.device) -> tuple[float, str]:
    with _on(device), _backends.options(**FAMILIES[family].options):
        return largest_error(FAMILIES[family].cases[index], precision, device)


def _run_timing(index: int, device: torch.device) -> tuple[float, float]:
    with _on(device):
        return time_layer(*TIMED[index], device)


def _check_family(worker: Worker, name: str, device: torch.device) -> list[Record]:
    """A record for each case and precision, up to the first fault."""
    family, records = FAMILIES[name], []
    for index, case in enumerate(family.cases):
        for precision in family.precisions_on(device):
            record: Record = {"family": name, "case": case.name, "precision": precision}
            records.append(record)
            try:
                error, place = worker.call(_run_case, name, index, precision, device)
            except Fault as fault:
                record.update(status="fault", error=None, message=str(fault))
                return records
            limit = PRECISIONS[precision].limit
            record.update(status="ok", error=error if math.isfinite(error) else None)
            if error > limit:
                message = f"{place}: the error is {error:.1e}, and the limit {limit:.1e}"
                record.update(status="wrong", message=message)
    if _failed(records):
        worker.stop()  # A kernel that gave a wrong result may have written anywhere.
    return records


def _failed(records: list[Record]) -> list[Record]:
    return [record for record in records if record["status"] != "ok"]


def _cell(records: list[Record], precision: str) -> str:
    own = [record for record in records if record["precision"] == precision]
    if _failed(own):
        return _failed(own)[-1]["status"].upper()
    return f"{max(record['error'] for record in own):.1e}" if own else "-"


def _print_row(name: str, cells: list[str], result: str = "") -> None:
    print(f"{name:<18}{''.join(f'{cell:>10}' for cell in cells)}  {result}".rstrip(), flush=True)


def _check_kernels(worker: Worker, device: torch.device) -> list[Record]:
    families = {name: family for name, family in FAMILIES.items() if family.runs_on(device)}
    used = {name for family in families.values() for name in family.precisions_on(device)}
    columns = [name for name in PRECISIONS if name in used]
    print("\nLargest error against each image alone, as a share of the largest value")
    _print_row("family", columns, "result")
    records = []
    for name in families:
        own = _check_family(worker, name, device)
        _print_row(
            name, [_cell(own, column) for column in columns], "FAILED" if _failed(own) else "ok"
        )
        records += own
    _print_row("limit", [f"{PRECISIONS[name].limit:.1e}" for name in columns])
    return records


def _time_layers(worker: Worker, device: torch.device) -> list[Record]:
    precision, images, _ = WORKLOADS[device.type]
    print(f"\nForward and backward on {images} images, beside a dense batch of as many pixels")
    print(_TIMES.format(f"layer, in {precision}", "ragged", "dense", "dense / ragged"))
    records = []
    for index, (case, _) in enumerate(TIMED):
        record: Record = {"family": "timing", "case": case.name, "precision": precision}
        try:
            ragged, dense = worker.call(_run_timing, index, device)
            record.update(status="ok", ragged_seconds=ragged, dense_seconds=dense)
            cells = f"{ragged * 1e3:.2f} ms", f"{dense * 1e3:.2f} ms", f"{dense / ragged:.2f}x"
        except Fault as fault:
            record.update(status="fault", message=str(fault))
            cells = "FAULT", "-", "-"
        print(_TIMES.format(case.name, *cells), flush=True)
        records.append(record)
    return records


def _print_verdict(failures: list[Record], count: int) -> None:
    print()
    for record in failures:
        first_line = record["message"].strip().splitlines()[0]  # torch adds lines of advice.
        print(f"{record['family']}: {record['case']}: {record['precision']}: {first_line}")
    if any(record["status"] == "fault" for record in failures):
        print("A family's cases after a fault did not run.")
    print(
        f"FAILED: {len(failures)} of {count} checks" if failures else f"All {count} checks passed"
    )


def check(device: str | None, json_file: Path | None) -> bool:
    """Returns whether everything passed."""
    target = _machine.choose_device(device)
    if json_file is not None:
        json_file.open("a").close()  # A path that cannot be written fails now, not a minute on.
    facts = {**_machine.facts(), "device": _machine.describe(target)}
    _machine.print_facts(facts)
    worker = Worker(preload=__name__)
    try:
        checks, timings = _check_kernels(worker, target), _time_layers(worker, target)
    finally:
        worker.stop()
    failures = _failed(checks + timings)
    _print_verdict(failures, len(checks + timings))
    if json_file is not None:
        results = {"passed": not failures, "machine": facts, "checks": checks, "timings": timings}
        json_file.write_text(json.dumps(results, indent=1) + "\n")
    return not failures
