#!/usr/bin/env python3
"""Tests how well fitted rules route calls that they were not fitted to. It needs no GPU.

Each op's measurements, from `dsl-kernels tune --save`, are dealt into four parts. Each part is
routed by rules that are fitted to the other three.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

import typer

from dsl_kernels import registered_ops
from dsl_kernels.bench.tuning import judging, measurements
from dsl_kernels.bench.tuning.measurements import Measurement, Origin
from dsl_kernels.cli.output import print_table
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.profile import Profile
from dsl_kernels.runtime.dispatch.profiles import Source
from dsl_kernels.runtime.registry import forward_of

PARTS = 4


def held_out(
    found: Sequence[Measurement], origin: Origin, margin: float
) -> Iterator[judging.Summary]:
    for part in range(PARTS):
        others = [each for place, each in enumerate(found) if place % PARTS != part]
        edges = {
            found[0].op.public_name: judging.fitted(others, Card(origin.arch, origin.card), margin)
        }
        source = Source(Path(), Profile(origin.card, edges, origin.made_with), is_own=True)
        yield judging.summary(found[part::PARTS], [source])


def row(name: str, parts: Sequence[judging.Summary]) -> tuple[object, ...]:
    least = min((each.least for each in parts if each.least), default=None)
    counts = ((each.routed, each.slower, each.declined, each.missed) for each in parts)
    return name, *map(sum, zip(*counts, strict=True)), f"{least:.2f}x" if least else ""


def main(saved: Path, margin: float = 1.0) -> None:
    ops = {op.name: op for op in map(forward_of, registered_ops().values())}
    origin, found = measurements.read(saved, ops)
    by_op = {
        op.public_name: list(held_out(own, origin, margin))
        for op, own in measurements.by_op(found).items()
    }
    by_op["all"] = [part for parts in by_op.values() for part in parts]
    header = "op", "routed", "slower", "declined", "missed", "least"
    print_table([header, *(row(name, parts) for name, parts in by_op.items())])


if __name__ == "__main__":
    typer.run(main)
