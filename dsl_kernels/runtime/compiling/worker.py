"""The process that runs the compiler. `compiler.py` starts it and talks to it.

The compiler is not thread-safe, can initialise the driver, and may crash or hang. None of that
can hurt a job from here.
"""

from __future__ import annotations

import ctypes
import gc
import importlib
import json
import os
import signal
import sys
from collections.abc import Collection
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection
from typing import Any

from dsl_kernels.policy.arch import HOST, ROUTED
from dsl_kernels.policy.spec import Spec
from dsl_kernels.runtime.compiling import sources
from dsl_kernels.runtime.compiling.scratch import path_to, scratch_file
from dsl_kernels.runtime.compiling.toolchain import ENTRY_POINT, OPTIONS, baseline

_PR_SET_PDEATHSIG = 1


def main(descriptor: int, parent: int, builder: str, digest: str) -> None:
    """Answer each spec with an object file. Any failure ends the process, with a traceback."""
    _die_with(parent)
    gc.disable()  # Collecting only between compiles cuts a compile's latency by a tenth.
    _ignore_bytecode_of(sources.dependencies(builder))
    connection = Connection(descriptor)
    while True:
        op, dtype, rung, arch = json.loads(connection.recv_bytes())
        code = _compile(builder, Spec(op, dtype, tuple(map(tuple, rung)), arch))
        if sources.fresh_digest(builder) != digest:
            # This code comes from the new sources, so it must not be stored under the old key.
            sys.exit(f"The sources of {builder} changed while this job was running. Restart it.")
        connection.send_bytes(code)
        gc.collect()


def _compile(builder: str, spec: Spec) -> bytes:
    # With no arch set, the compiler queries device 0. A host-only kernel ignores the arch, but
    # still has to name one.
    arch = os.environ["CUTE_DSL_ARCH"] = ROUTED[0] if spec.arch == HOST else spec.arch
    _import_without("tvm_ffi", "torch")
    _import_without("cutlass", "jax")
    module, _, name = builder.partition(":")
    function, arguments = getattr(importlib.import_module(module), name)(spec)

    from cutlass import cute

    options = f"{OPTIONS} --gpu-arch {arch}"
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


def _die_with(parent: int) -> None:
    """Have Linux kill this process when its parent dies.

    Python cannot do that itself, since a compiler that hangs may never return to it.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit("The process that asked for this kernel has ended.")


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
