"""How commands report: results on standard output, and all else on standard error."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence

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


def counted_entries(entries: int, hooks: int) -> str:
    """Words for a number of cache entries, of which `hooks` are native hooks."""
    kernels = counted(entries - hooks, "kernel")
    return f"{kernels} and {counted(hooks, 'native hook')}" if hooks else kernels


def size_text(size: int) -> str:
    for unit, scale in ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size} B"
