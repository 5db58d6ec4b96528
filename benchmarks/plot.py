"""Draws ResNet-18's rows of a run: `python benchmarks/plot.py RESULTS.json PLOT.png`."""

import argparse
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

_METHODS = {
    "ragged": ("ragged (torchragged)", "#0072b2"),
    "bucketed": ("bucketed and padded", "#e6c27a"),
    "loop": ("one at a time", "#a6a6a6"),
    "padded": ("padded", "#d55e00"),
}
_LONGEST_BAR = 3.5  # A longer one is cut, and its label says how long it is.


def draw(results: dict[str, Any], path: Path) -> None:
    rows = [row for row in results["rows"] if row.get("model") == "ResNet-18" and row["fresh"]]
    rows = [row for row in rows if "options" not in row]
    if not rows:
        raise ValueError("nothing to plot: the run has no ResNet-18 row of the part `models`")
    modes = list(dict.fromkeys(row["mode"] for row in rows))
    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    figure = Figure(figsize=(9, 1.5 + 0.7 * len(workloads)), layout="constrained")
    panels = figure.subplots(1, len(modes), sharey=True, squeeze=False)[0]
    for panel, mode in zip(panels, modes):
        shown = [row for row in rows if row["mode"] == mode]
        places = np.array([workloads.index(row["workload"]) for row in shown])
        for index, (method, (label, colour)) in enumerate(_METHODS.items()):
            seconds = [row["seconds"] for row in shown]
            times = np.array([np.median(s[method]) / np.median(s["yardstick"]) for s in seconds])
            lengths = times.clip(max=_LONGEST_BAR)
            bars = panel.barh(
                places + 0.21 * (index - 1.5), lengths, 0.2, color=colour, label=label
            )
            labels = [f"{time:.2f}" if time <= _LONGEST_BAR else f"→ {time:.1f}" for time in times]
            panel.bar_label(bars, labels, padding=2, fontsize=8)
        panel.axvline(1, color="#bbbbbb", linewidth=1, zorder=0)
        panel.set(title=f"ResNet-18 {mode}", xlim=(0, _LONGEST_BAR + 0.55), xticks=range(4))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(
        range(len(workloads)), [name.replace(" at ", "\nat ") for name in workloads]
    )
    panels[0].invert_yaxis()
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=len(_METHODS), frameon=False)
    figure.supxlabel(
        "Time per step, where a dense batch of as many pixels takes 1. Lower is better.\n"
        + results["machine"],
        fontsize=9,
    )
    drawn = io.BytesIO()
    figure.savefig(drawn, dpi=130)
    # A palette makes the file a third of the size.
    Image.open(drawn).convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE).save(
        path, optimize=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="what run.py wrote with --json")
    parser.add_argument("plot", type=Path)
    arguments = parser.parse_args()
    draw(json.loads(arguments.results.read_text()), arguments.plot)
