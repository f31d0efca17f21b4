"""`dsl-kernels package`."""

from __future__ import annotations

import re
import sys
import zipfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

import dsl_kernels
from dsl_kernels.cli import options
from dsl_kernels.cli.output import BadInput, complain, counted, print_json, size_text

# The second name is that of PyTorch 2.7 and earlier, whose files later releases still load.
_PROGRAM = re.compile(r"(.*/)?models/[^/]+\.json|serialized_exported_program\.json")


def package(
    program: Annotated[
        Path, typer.Argument(metavar="PROGRAM", help="A file from torch.export.save.")
    ],
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="The .pt2 file to write.")],
    op: options.Ops = None,
    jobs: options.Jobs = None,
    modules: options.Imports = None,
    as_json: options.Json = False,
) -> int:
    """Package an exported program and our kernels, for use from C++.

    PyTorch's AOTInductor loaders run the package, from C++ or Python. Build it on the kind of GPU
    that will run it.
    """
    if not program.is_file():
        raise BadInput(f"there is no file {program}")
    if not _holds_a_program(program):
        raise BadInput(f"{program} is not a file from torch.export.save")
    if out.exists() and out.samefile(program):
        raise BadInput("--out names the program itself, which would be lost")
    if jobs is not None and jobs < 1:
        raise BadInput(f"--jobs must be 1 or more, not {jobs}")
    options.load_ops(modules)
    from dsl_kernels.packaging import write_package

    try:
        with redirect_stdout(sys.stderr):
            contents = write_package(_load(program), out, options.words(op) or None, {}, jobs)
    except ValueError as error:
        raise BadInput(str(error)) from None
    except RuntimeError as error:  # from either compiler
        complain(str(error))
        return 1
    if as_json:
        print_json({"path": out, **contents.as_data()})
        return 0
    for calls in contents.calls:
        print(f"{calls.op}, {counted(calls.count, 'call')}:")
        stock = "stock for some sizes" if calls.kernels else "stock"
        for line in *calls.kernels, *(f"{stock}: {reason}" for reason in calls.stock):
            print(f"  {line}")
    print(f"Wrote {out} ({size_text(out.stat().st_size)}).")
    print(f"It needs {contents.needs}." if contents.needs else "It holds none of our kernels.")
    return 0


def _holds_a_program(path: Path) -> bool:
    """Checkpoints and packages are zip files too, and PyTorch logs a traceback for those."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(map(_PROGRAM.fullmatch, archive.namelist()))
    except zipfile.BadZipFile:
        return False


def _load(path: Path) -> Any:
    import torch

    # Loading the direct functions registers the custom ops that the program may contain.
    for name in dsl_kernels.__all__:
        getattr(dsl_kernels, name)
    try:
        return torch.export.load(path)
    except Exception as error:
        raise BadInput(f"cannot read {path} as a file from torch.export.save: {error}") from None
