"""`dsl_kernels.package`, for servers that run exported models without Python."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from dsl_kernels.installed import load_all_ops
from dsl_kernels.runtime.log import logger
from dsl_kernels.runtime.packages.build import Contents, build


def package(
    program: ExportedProgram,
    path: str | os.PathLike[str],
    *,
    ops: str | Iterable[str] | None = None,
    inductor_configs: Mapping[str, Any] | None = None,
) -> str:
    """Compile a program with AOTInductor, into a package that holds our kernels. Returns its path.

    PyTorch's own loaders run the package, from C++ or Python, and nothing is compiled there.

    Args:
        program: From `torch.export.export` or `torch.export.load`. It is not changed.
        path: The file to write, which must end in `.pt2`.
        ops: The names of the ops to serve. By default, all that can be packaged.
        inductor_configs: As for `torch._inductor.aoti_compile_and_package`.
    """
    contents = write_package(program, Path(path), ops, inductor_configs or {})
    if not contents.needs:
        reasons = dict.fromkeys(reason for calls in contents.calls for reason in calls.stock)
        why = "; ".join(reasons) or "the program has no call that they serve"
        logger.warning("dsl-kernels: %s holds none of our kernels: %s.", path, why)
    return os.fspath(path)


def write_package(
    program: ExportedProgram,
    path: Path,
    ops: str | Iterable[str] | None,
    inductor_configs: Mapping[str, Any],
    jobs: int | None = None,
) -> Contents:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"package takes what torch.export gives, not a {type(program).__name__}")
    if program.example_inputs is None:
        raise ValueError("the program has no example inputs, which AOTInductor needs")
    if path.suffix != ".pt2" or path.is_dir():
        raise ValueError(f"a package is a file whose name ends in .pt2, which {path} is not")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent}")
    known = {op.name: op for op in load_all_ops() if op.packaged}
    names = known if ops is None else dict.fromkeys([ops] if isinstance(ops, str) else ops)
    for name in names:
        if name not in known:
            raise ValueError(f"a package can hold {', '.join(sorted(known))}, and not {name!r}")
    chosen = [known[name] for name in names]
    return build(program, path, list(known.values()), chosen, inductor_configs, jobs)
