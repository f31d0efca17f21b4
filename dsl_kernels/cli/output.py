"""How commands report: results on standard output, and all else on standard error."""

from __future__ import annotations

import json
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from dsl_kernels.policy.wording import listed

T = TypeVar("T")

_WIDEST_COLUMN = 80  # A longer cell, such as a kernel with an expression, shifts only its own row.


class BadInput(Exception):
    """The user must change an argument. It is shown as one line, with exit status 2."""


def complain(message: str) -> None:
    print("dsl-kernels: error:", *message.splitlines(), file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, default=str))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    """Prints aligned columns. Cells are never wrapped or cut, so grep can find a row."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [
        max((len(cell) for cell in column if len(cell) <= _WIDEST_COLUMN), default=0)
        for column in zip(*cells, strict=True)
    ]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def counted_entries(kinds: Iterable[str]) -> str:
    """Words for cache entries, given the kind of each."""
    counts = {"kernel": 0, **Counter(sorted(kinds))}
    return listed(counted(count, kind) for kind, count in counts.items())


def tracked(items: Iterable[T], action: str, total: int, noun: str) -> Iterable[T]:
    """The items, with a progress bar on a terminal, and one line elsewhere."""
    console = Console(stderr=True)
    if console.is_terminal:
        return track(items, action, total, console=console, transient=True)
    print(f"{action} {counted(total, noun)}", file=sys.stderr)
    return items


def size_text(size: int) -> str:
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
