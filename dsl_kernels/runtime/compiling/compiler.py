"""Compiles specs in a worker process, and makes sure that the worker ends."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe

from dsl_kernels.policy.spec import Spec
from dsl_kernels.runtime import settings, signals
from dsl_kernels.runtime.compiling import sources
from dsl_kernels.runtime.compiling.scratch import scratch_file

# Not multiprocessing, which would run the user's script again or fork a process that holds CUDA.
_START = """\
import sys
_, descriptor, parent, builder, digest, *sys.path = sys.argv
from dsl_kernels.runtime.compiling.worker import main
main(int(descriptor), int(parent), builder, digest)
"""
_OUTPUT_BYTES = 4000  # kept from each end
_POLL_SECONDS = 0.1
# These variables would change the generated code without changing its key, or change whether it
# compiles at all.
_NOT_INHERITED = ("CUTE_DSL_", "PYTHONINSPECT", "PYTHONOPTIMIZE", "PYTHONWARNINGS")


class CompileError(RuntimeError):
    """The first line says what happened. The rest is what the compiler printed."""


class Compiler:
    """Compiles specs in one reused worker, which saves a second per spec. Not thread-safe."""

    def __init__(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """`meanwhile` is work for the caller to get done while a worker compiles."""
        self._meanwhile = meanwhile
        self._worker: _Worker | None = None
        self._cancelled = False

    def compile(self, builder: str, spec: Spec) -> bytes:
        """The object file for `spec`."""
        if self._worker and self._worker.builder != builder:
            self.close()
        try:
            signals.stop_if_abandoned()
            self._worker = self._worker or _Worker(builder)
            self._worker.send(spec)
            self._meanwhile()
            timeout = settings.compile_timeout()
            deadline = time.monotonic() + timeout
            while (code := self._worker.receive(_POLL_SECONDS)) is None:
                signals.stop_if_abandoned()
                if self._cancelled:
                    raise CompileError("the compile was cancelled")
                if time.monotonic() > deadline:
                    raise self._worker.error(f"took over {timeout:g} s ({settings.TIMEOUT})")
            return code
        except BaseException:
            self.close()
            raise

    def cancel(self) -> None:
        """Make `compile` give up. Any thread may call this."""
        self._cancelled = True

    def close(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None


class _Worker:
    def __init__(self, builder: str) -> None:
        self.builder = builder
        with ExitStack() as resources:
            self._output = resources.enter_context(scratch_file())
            self._connection, theirs = Pipe()
            resources.enter_context(self._connection)
            with theirs:
                arguments = theirs.fileno(), os.getpid(), builder, sources.digest(builder)
                self._process = subprocess.Popen(
                    [sys.executable, "-u", "-c", _START, *map(str, (*arguments, *sys.path))],
                    stdin=subprocess.DEVNULL,
                    stdout=self._output,
                    stderr=self._output,
                    pass_fds=[theirs.fileno()],
                    env=_environment(),
                    start_new_session=True,  # so that we can kill whatever it starts
                )
            self._resources = resources.pop_all()

    def send(self, spec: Spec) -> None:
        request = json.dumps([spec.op, spec.dtype, spec.rung, spec.arch]).encode()
        with suppress(OSError):  # It has died, and `receive` will say why.
            self._connection.send_bytes(request)

    def receive(self, timeout: float) -> bytes | None:
        with suppress(EOFError, OSError):
            if self._connection.poll(timeout):
                return self._connection.recv_bytes()
            if self._process.poll() is None:
                return None
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=5)  # for the end of its traceback
        status = self._process.returncode or 0
        raise self.error(f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed")

    def error(self, what: str) -> CompileError:
        descriptor = self._output.fileno()
        # A traceback ends with its message, and a native crash starts with it.
        head = os.pread(descriptor, _OUTPUT_BYTES, 0)
        skipped = max(0, os.fstat(descriptor).st_size - 2 * _OUTPUT_BYTES)
        tail = os.pread(descriptor, _OUTPUT_BYTES, _OUTPUT_BYTES + skipped)
        output = (b"\n[...]\n" if skipped else b"").join([head, tail]).decode(errors="replace")
        return CompileError(f"the compiler {what}\n{output}".strip())

    def close(self) -> None:
        with self._resources, suppress(ProcessLookupError, subprocess.TimeoutExpired):
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait(timeout=5)


def _environment() -> dict[str, str]:
    """The worker's environment.

    It hides all GPUs, so that a worker builds the same code on every host and takes no GPU memory.
    """
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
    # The compiler imports NumPy, which would start a thread for each core in every worker.
    return inherited | {"CUDA_VISIBLE_DEVICES": "", "NO_COLOR": "1", "OPENBLAS_NUM_THREADS": "1"}
