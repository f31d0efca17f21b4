"""Compiles a spec in a worker process, and makes sure that the worker ends."""

from __future__ import annotations

import json
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe
from typing import IO

from dsl_kernels.policy.spec import Spec
from dsl_kernels.runtime import settings, signals
from dsl_kernels.runtime.compiling import fork_server, sources
from dsl_kernels.runtime.compiling.scratch import scratch_file

_OUTPUT_BYTES = 4000  # kept from each end
_POLL_SECONDS = 0.1
_KILL_SECONDS = 5.0


class CompileError(RuntimeError):
    """The first line says what happened. The rest is what the compiler printed."""


class Compiler:
    def __init__(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """`meanwhile` is work for the caller to get done while a worker compiles."""
        self._meanwhile = meanwhile
        self._is_closed = False

    def compile(self, builder: str, spec: Spec) -> bytes:
        """The object file for `spec`."""
        self._stop_if_unwanted()
        with ExitStack() as resources:
            worker = _Worker(builder, spec, resources)
            self._meanwhile()
            timeout = settings.compile_timeout()
            deadline = time.monotonic() + timeout
            while not worker.has_ended(_POLL_SECONDS):
                self._stop_if_unwanted()
                if time.monotonic() > deadline:
                    raise worker.error(f"took over {timeout:g} s ({settings.TIMEOUT})")
            return worker.result()

    def close(self) -> None:
        """Make `compile` give up. Any thread may call this."""
        self._is_closed = True

    def _stop_if_unwanted(self) -> None:
        signals.stop_if_abandoned()
        if self._is_closed:
            raise CompileError("the compile was cancelled")


class _Worker:
    """One compile. It is killed when `resources` closes."""

    def __init__(self, builder: str, spec: Spec, resources: ExitStack) -> None:
        keep = resources.enter_context
        arch = settings.compiled_for(spec.arch)
        wanted = builder, sources.digest(builder), *vars(spec).values()
        request = json.dumps([fork_server.environment(arch), *wanted]).encode()
        self._server = keep(fork_server.leased(arch))
        self._output, self._code = keep(scratch_file()), keep(scratch_file())
        self._status: int | None = None
        self._leash, theirs = Pipe()
        keep(self._leash)
        with theirs, scratch_file(request) as given:
            self._server.fork([each.fileno() for each in (theirs, self._output, given, self._code)])
        resources.callback(self._kill)

    def has_ended(self, timeout: float) -> bool:
        if self._status is not None:
            return True
        with suppress(EOFError, OSError):
            if self._leash.poll(timeout):
                self._status = int(self._leash.recv_bytes())
                return True
            if self._server.status() is None:
                return False
        # The server has died, and has taken the worker along.
        self._status, self._output = self._server.status(_KILL_SECONDS) or 1, self._server.output
        return True

    def result(self) -> bytes:
        self._code.seek(0)
        if not (status := self._status or 0) and (code := self._code.read()):
            return code
        raise self.error(f"crashed ({signal.strsignal(-status)})" if status < 0 else "failed")

    def error(self, what: str) -> CompileError:
        return CompileError(f"the compiler {what}\n{_ends_of(self._output)}".strip())

    def _kill(self) -> None:
        if self.has_ended(0):
            return
        with suppress(OSError):
            self._leash.send_bytes(b"")
        if not self.has_ended(_KILL_SECONDS):
            self._server.retire()


def _ends_of(output: IO[bytes]) -> str:
    """A traceback ends with its message, and a native crash starts with it."""
    descriptor = output.fileno()
    head = os.pread(descriptor, _OUTPUT_BYTES, 0)
    skipped = max(0, os.fstat(descriptor).st_size - 2 * _OUTPUT_BYTES)
    tail = os.pread(descriptor, _OUTPUT_BYTES, _OUTPUT_BYTES + skipped)
    return (b"\n[...]\n" if skipped else b"").join([head, tail]).decode(errors="replace")
