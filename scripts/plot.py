#!/usr/bin/env python3
"""Draws speed-ups from docs/results.json, or from the JSON of `dsl-kernels bench --json`."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

TITLES = {
    "topk": "torch.topk",
    "attention": "masked attention",
    "flex_attention": "flex_attention, against compiled",
}
OURS, FLOOR, PEERS = "#1f6fb2", "#555555", ("#d9822b", "#3a9a5b", "#a04a9e")


def draw(axes: Any, op: str, rows: list[dict[str, Any]]) -> None:
    names, ratios = (
        [row["name"] for row in rows],
        [row["stock_us"] / row["ours_us"] for row in rows],
    )
    bars = axes.bar(names, ratios, color=OURS, label="dsl-kernels")
    axes.bar_label(bars, fmt="%.1f", fontsize=7, padding=1)
    peers = dict.fromkeys(peer for row in rows for peer in row.get("peers", ()))
    for peer, colour in zip(peers, PEERS, strict=False):
        timed = [row for row in rows if "us" in row.get("peers", {}).get(peer, ())]
        heights = [row["stock_us"] / row["peers"][peer]["us"] for row in timed]
        axes.plot([row["name"] for row in timed], heights, "o", color=colour, label=peer)
    if peers:
        axes.legend(frameon=False, fontsize=8)
    axes.axhline(1, color=FLOOR, linewidth=0.8)
    axes.set_title(TITLES.get(op, op), fontsize=10)
    axes.set_xticks(names, names, rotation=60, ha="right", rotation_mode="anchor", fontsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlim(-0.7, len(rows) - 0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--op", action="append", help="only this op; may be repeated")
    arguments = parser.parse_args()
    report = json.loads(arguments.results.read_text())
    results = report["results"]
    names = arguments.op or dict.fromkeys(row["op"] for row in results if "ours_us" in row)
    ops = {op: [row for row in results if row["op"] == op] for op in names}

    widths = [len(rows) for rows in ops.values()]
    figure, panels = plt.subplots(
        1, len(ops), figsize=(11, 3.6), width_ratios=widths, squeeze=False, layout="constrained"
    )
    for axes, (op, rows) in zip(panels[0], ops.items(), strict=True):
        draw(axes, op, rows)
    panels[0][0].set_ylabel(f"times as fast as stock\n({report['device']})", fontsize=9)
    figure.savefig(arguments.image, dpi=130)


if __name__ == "__main__":
    main()
