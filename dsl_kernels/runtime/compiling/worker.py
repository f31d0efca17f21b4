"""The processes that run the compiler: a fork server, and a worker that it forks for each compile.

The compiler is not thread-safe, can initialise the driver, and may crash or hang. None of that
can hurt a job from here.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import sys
from collections.abc import Collection
from importlib.machinery import SourceFileLoader
from typing import Any

from dsl_kernels.runtime.compiling import forking, sources
from dsl_kernels.runtime.compiling.scratch import path_to, scratch_file
from dsl_kernels.runtime.compiling.toolchain import ENTRY_POINT, OPTIONS, baseline
from dsl_kernels.runtime.orphans import die_first, die_with


def main(descriptor: int, parent: int) -> None:
    """Be the fork server. In each worker, any failure ends the process, with a traceback."""
    die_with(parent)
    server, at_start = os.getpid(), dict(os.environ)
    _prepare()
    request, result = forking.serve(descriptor)
    die_with(server)
    given = json.loads(os.pread(request, os.fstat(request).st_size, 0))
    environment, builder, digest, *fields = given
    _follow(at_start, environment)
    importlib.invalidate_caches()
    _ignore_bytecode_of(sources.dependencies(builder))
    code = _compile(builder, *fields)
    if sources.fresh_digest(builder) != digest:
        # This code comes from the new sources, so it must not be stored under the old key.
        sys.exit(f"The sources of {builder} changed while this job was running. Restart it.")
    with open(result, "wb") as file:
        file.write(code)
    os._exit(0)  # Python would take a while to tear the compiler down.


def _prepare() -> None:
    """What all of a server's workers share."""
    die_first()
    gc.disable()  # Collections would add a tenth to a compile.
    _import_without("tvm_ffi", "torch")
    _import_without("cutlass", "jax")
    # These may be among a kernel's sources, which a worker must read for itself.
    for name in [each for each in sys.modules if each.startswith("dsl_kernels.policy")]:
        del sys.modules[name]


def _follow(before: dict[str, str], now: dict[str, str]) -> None:
    """Repeat the job's changes to its environment, and keep those that the compiler has made."""
    for name in before.keys() - now.keys():
        os.environ.pop(name, None)
    os.environ.update(now.items() - before.items())


def _compile(builder: str, op: str, dtype: str, rung: list[Any], arch: str) -> bytes:
    from cutlass import cute

    from dsl_kernels.policy.spec import Spec

    module, _, name = builder.partition(":")
    spec = Spec(op, dtype, tuple(map(tuple, rung)), arch)
    function, arguments = getattr(importlib.import_module(module), name)(spec)
    options = f"{OPTIONS} --gpu-arch {os.environ['CUTE_DSL_ARCH']}"
    compiled = cute.compile(function, *arguments, options=options, no_jit_engine=True)
    _target_the_baseline_cpu(compiled.ir_module)
    with scratch_file() as file:
        compiled.export_to_c(path_to(file), function_name=ENTRY_POINT)
        return file.read()


def _target_the_baseline_cpu(module: Any) -> None:
    """Mark the host functions to be compiled for the baseline CPU.

    The export otherwise targets this machine's CPU, and `--host-target` does not work with tvm-ffi.
    """
    from cutlass._mlir import ir

    cpu, features = baseline()
    with module.context:
        for function in module.body.operations:
            if function.operation.name == "llvm.func":
                function.attributes["target_cpu"] = ir.StringAttr.get(cpu)
                function.attributes["target_features"] = ir.Attribute.parse(
                    f'#llvm.target_features<["{features}"]>'
                )


def _ignore_bytecode_of(modules: Collection[str]) -> None:
    """Import these modules from source, and never from a .pyc file.

    Python would trust a stale .pyc after an edit that keeps the file's size, within the same
    second.
    """
    cached_code = SourceFileLoader.get_code

    def get_code(self: SourceFileLoader, name: str) -> Any:
        if name in modules:
            return self.source_to_code(self.get_data(self.path), self.path)
        return cached_code(self, name)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]


def _import_without(module: str, framework: str) -> None:
    """Import `module` while `framework` is hidden from it.

    The module imports that framework if it can, which would double the time that a compile takes.
    """
    if module in sys.modules or framework in sys.modules:
        return
    sys.modules[framework] = None  # type: ignore[assignment]
    try:
        importlib.import_module(module)
    finally:
        del sys.modules[framework]
