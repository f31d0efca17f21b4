"""The options that commands share, and the reading of their values."""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, TypeVar

import typer

import dsl_kernels
from dsl_kernels.cli.output import BadInput
from dsl_kernels.policy import arch
from dsl_kernels.policy.cards import Card
from dsl_kernels.runtime.op import Op

T = TypeVar("T")

Json = Annotated[bool, typer.Option("--json", help="Report in JSON.")]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="Import a module that registers ops."),
]
Ops = Annotated[list[str] | None, typer.Option("--op", metavar="OP", help="Only this op.")]
Script = Annotated[str, typer.Argument(metavar="SCRIPT", hidden=True)]
IsModule = Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as in python -m.")]
RoutedOps = Annotated[
    list[str] | None,
    typer.Option(
        "--ops", "--op", metavar="OPS", help="Route only these ops, as in topk,attention."
    ),
]
Fuses = Annotated[
    bool, typer.Option("--fuse", help="Also fuse the layers that models spell out by hand.")
]
Dtypes = Annotated[
    list[str] | None,
    typer.Option("--dtype", metavar="DTYPE", help="Only this dtype, such as bf16."),
]
Archs = Annotated[
    list[str] | None,
    typer.Option("--arch", metavar="ARCH", help="Build for this GPU, such as sm_90 or 9.0."),
]
Workloads = Annotated[
    list[Path] | None,
    typer.Option("--workload", metavar="FILE", help="Use the calls in a workload file."),
]
Jobs = Annotated[
    int | None,
    typer.Option(
        "--jobs", "-j", metavar="N", help="Compiles at a time. Default: one a core, up to 16."
    ),
]


def parsed(parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise BadInput(str(error)) from None


def words(values: Iterable[str] | None) -> list[str]:
    """Splits an option's values. It may be repeated, or hold a list like `TORCH_CUDA_ARCH_LIST`."""
    return [word for value in values or () for word in re.split(r"[,;\s]+", value.strip(",; "))]


def load_ops(modules: Iterable[str] | None, names: Iterable[str] = ()) -> dict[str, Op]:
    """The named ops, or all of them, once `modules` have registered theirs."""
    for module in modules or ():
        _import(module)
    known = dsl_kernels.registered_ops()
    chosen = {}
    for name in names:
        if name not in known:
            raise BadInput(f"unknown op {name!r}; the valid ones are {', '.join(sorted(known))}")
        chosen[name] = known[name]
    return chosen or known


def targets(spellings: Iterable[str] | None, ops: Iterable[Op]) -> list[str]:
    """The archs named, or else those of this machine's GPUs, which may be none."""
    if named := [parsed(arch.parse, word) for word in words(spellings)]:
        return list(dict.fromkeys(named))
    return list(dict.fromkeys(card.arch for card in visible_cards(ops)))


def visible_cards(ops: Iterable[Op]) -> list[Card]:
    """This machine's kinds of GPU, or the host if all of the ops run there."""
    if all(op.device == "cpu" for op in ops):
        return [Card(arch.HOST, arch.HOST)]
    from dsl_kernels.runtime.dispatch.devices import local_cards

    return local_cards()


def _import(module: str) -> None:
    """Imports a `.py` path, or a module name. Like `python -m`, it searches the current folder."""
    path = Path(module).absolute()
    is_path = path.suffix == ".py"
    folder, name = (str(path.parent), path.stem) if is_path else (os.getcwd(), module)
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        with redirect_stdout(sys.stderr):  # What it prints must not spoil a JSON report.
            file = getattr(importlib.import_module(name), "__file__", None)
    except (Exception, SystemExit) as error:
        raise BadInput(f"cannot import {module}: {type(error).__name__}: {error}") from None
    if is_path and not (file and os.path.realpath(file) == os.path.realpath(path)):
        raise BadInput(f"cannot import {module}: the name {name} belongs to {file or 'Python'}")
