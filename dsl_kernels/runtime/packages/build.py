"""From an exported program to a package: route its calls, build their kernels, and link them in."""

from __future__ import annotations

import dataclasses
import json
import os
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from dsl_kernels.policy.spec import Spec
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.compiling import toolchain
from dsl_kernels.runtime.compiling.compiler import CompileError
from dsl_kernels.runtime.native.build import ffi_headers, find_compiler
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.packages import calls, source
from dsl_kernels.runtime.resolving.prewarm import prewarm

if TYPE_CHECKING:
    from torch.export import ExportedProgram

FORMAT_VERSION = 1
METADATA_KEY = "dsl_kernels"

_OBJECT = "dsl_kernels_package.o"
_OPTIONS = "-std=c++20 -O2 -fPIC -fvisibility=hidden -w -c"


@dataclass(frozen=True)
class Calls:
    """A group of a program's calls that are all served the same way."""

    op: str
    count: int
    kernels: list[str]
    stock: list[str]
    """Why stock serves them: at some sizes, or always if there are no kernels."""


@dataclass(frozen=True)
class Contents:
    calls: list[Calls]
    needs: str | None
    """What a host needs besides PyTorch to run the package. None if it holds no kernel."""

    def as_data(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **dataclasses.asdict(self)}


def build(
    program: ExportedProgram,
    path: Path,
    known: Sequence[Op],
    chosen: Iterable[Op],
    options: Mapping[str, Any],
    jobs: int | None = None,
) -> Contents:
    """Write the package to `path`. An existing file is replaced only once the new one is whole."""
    with (
        tempfile.TemporaryDirectory(prefix=".dsl-kernels-", dir=path.parent) as beside,
        tempfile.TemporaryDirectory(prefix="dsl-kernels-") as folder,
    ):
        program = calls.in_stock_ops(program, known)
        traced, untraced = calls.route(program, chosen)
        served = [each for each in traced if each.tree.specs]
        specs = list(dict.fromkeys(spec for each in served for spec in each.tree.specs))
        listed = [
            Calls(each.call.op.name, each.count, list(map(str, each.tree.specs)), each.tree.reasons)
            for each in traced
        ]
        others = Counter((op.name, why.reason) for op, why in untraced)
        listed += [Calls(name, count, [], [reason]) for (name, reason), count in others.items()]
        contents = Contents(listed, source.needs(specs) if specs else None)

        options = _with(options, "metadata", {METADATA_KEY: json.dumps(contents.as_data())})
        if served:
            _compile(served, specs, Path(folder), jobs)
            options = _with(options, "custom_ops_to_c_shims", {calls.SERVE: source.DECLARATIONS})
            options = _with(options, "custom_op_libs", [f":{_OBJECT}"])
        with _linking_from(folder):
            compat.compile_package(program, os.path.join(beside, path.name), options)
        os.replace(Path(beside, path.name), path)
    return contents


def _compile(
    served: Sequence[calls.Served], specs: list[Spec], folder: Path, jobs: int | None
) -> None:
    """Leave an object file in `folder` that holds the function of `serve.h` and every kernel."""
    files = {spec: f"kernel-{place}" for place, spec in enumerate(specs)}
    command = [find_compiler(), *_OPTIONS.split(), "package.cpp", "-o", _OBJECT]
    with closing(prewarm(specs, jobs)) as outcomes:
        for outcome in outcomes:
            if outcome.entry is None or not outcome.entry.linked:
                cause = outcome.error or "it could not be linked"
                raise CompileError(f"cannot build {outcome.spec}: {cause}")
            (folder / files[outcome.spec]).write_bytes(outcome.entry.payload)
    (folder / "package.cpp").write_text(source.write(served, files), encoding="utf-8")
    headers = Path(__file__).parent, Path(torch.__file__).with_name("include"), ffi_headers()
    command += [f"-I{each.absolute()}" for each in headers]
    command.append(f'-DDSL_KERNELS_ENTRY_POINT="{toolchain.ENTRY_POINT}"')
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise CompileError(f"{command[0]} failed\n{done.stderr[:4000]}")


def _with(options: Mapping[str, Any], name: str, ours: Any) -> dict[str, Any]:
    """Add to one of AOTInductor's lists or tables, which the user may have filled too."""
    name = f"aot_inductor.{name}"
    theirs = options.get(name) or compat.inductor_setting(name) or type(ours)()
    return {**options, name: {**theirs, **ours} if isinstance(ours, dict) else [*theirs, *ours]}


@contextmanager
def _linking_from(folder: str) -> Iterator[None]:
    """Add `folder` to `LIBRARY_PATH`: AOTInductor takes library names, but no search folder."""
    before = os.environ.get("LIBRARY_PATH")
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, (folder, before)))
    try:
        yield
    finally:
        if before is None:
            del os.environ["LIBRARY_PATH"]
        else:
            os.environ["LIBRARY_PATH"] = before
