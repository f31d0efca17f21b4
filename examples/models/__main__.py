"""Times unchanged transformers and timm models with dsl-kernels and without.

Each side of each job runs in a process of its own, and stock's never imports dsl-kernels. A side
fails if its error against float32 is over twice stock's. With no GPU, toy models run on the CPU.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from catalogue import GROUPS, JOBS
from job import BY_HAND, ENABLED, FUSED, STOCK, TOY
from turns import Reports, run_group


def is_accurate(report: dict[str, Any], stock: dict[str, Any]) -> bool:
    return "error" not in report or report["error"] <= 2 * stock["error"]


def show(reports: Reports) -> None:
    print(f"\n{reports[STOCK]['title']}")
    for side, report in reports.items():
        line = f"  {side:14} {report['ms']:9.2f} ms {reports[STOCK]['ms'] / report['ms']:6.2f}x"
        line += f" {report['gib']:6.1f} GiB" if "gib" in report else ""
        line += f"   error {report['error']:.2%}" if "error" in report else ""
        print(line if is_accurate(report, reports[STOCK]) else f"{line}   WRONG", flush=True)
        for kernel, ms in report.get("kernels", {}).items():
            print(f"    {ms:22.2f} ms  {kernel[:100]}")
        for op, reasons in report.get("declined", {}).items():
            for reason, count in reasons.items():
                print(f"    {count} calls of {op} went to stock: {reason}")


def show_means(results: dict[str, Reports]) -> None:
    print("\nGeometric means of the speed-ups")
    for group in GROUPS:
        jobs = [reports for name, reports in results.items() if JOBS[name].group == group]
        for side in ENABLED, FUSED, *BY_HAND:
            if ratios := [each[STOCK]["ms"] / each[side]["ms"] for each in jobs if side in each]:
                print(f"  {group:12} {side:14} {statistics.geometric_mean(ratios):6.2f}x")


def as_row(name: str, reports: Reports) -> dict[str, Any]:
    """In the form that `scripts/figures.py` takes."""
    figures = {
        f"{side}_{figure}": report[figure]
        for side, report in reports.items()
        for figure in ("ms", "gib")
        if figure in report
    }
    return {"op": JOBS[name].group, "name": name, "title": reports[STOCK]["title"], **figures}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join([*GROUPS, *JOBS])}")
    parser.add_argument("--by-hand", action="store_true", help="add the models rewritten by hand")
    parser.add_argument("--profile", action="store_true", help="list the longest kernels")
    parser.add_argument(
        "--processes", type=int, default=1, help="for each side, to even out their host speeds"
    )
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*GROUPS, *JOBS}:
        parser.error(f"there is no job or group named {min(unknown)}")
    if arguments.processes < 1:
        parser.error("--processes must be at least 1")

    results: dict[str, Reports] = {}
    device = "cpu" if TOY else torch.cuda.get_device_name()
    for group in GROUPS:
        sides = {
            name: [side for side in entry.sides if arguments.by_hand or side not in BY_HAND]
            * (1 if entry.is_large else arguments.processes)
            for name, entry in JOBS.items()
            if entry.group == group and {name, group} & set(arguments.names or [name])
        }
        for name, reports in run_group(sides, arguments.profile):
            results[name] = reports
            show(reports)
            if arguments.json:  # After each job, so that an interrupted run keeps its figures.
                rows = [as_row(*each) for each in results.items()]
                report = {"device": device, "torch": torch.__version__, "results": rows}
                arguments.json.write_text(json.dumps(report))
    show_means(results)
    return not all(
        is_accurate(side, job[STOCK]) for job in results.values() for side in job.values()
    )


if __name__ == "__main__":
    sys.exit(main())
