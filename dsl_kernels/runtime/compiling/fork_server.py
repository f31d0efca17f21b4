"""Starts and ends the process that has imported the compiler, and forks a worker for each compile.

The import takes as long as a small kernel's compile, so compiles that come close together share
one. `forking.py` is the other end.
"""

from __future__ import annotations

import array
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from dsl_kernels.cache.spawning import spawn
from dsl_kernels.runtime.compiling.scratch import scratch_file

THREAD = "dsl-kernels-compiler"
IDLE_SECONDS = 10.0

# Not multiprocessing, which would run the user's script again or fork a process that holds CUDA.
_START = """\
import sys
_, descriptor, parent, *sys.path = sys.argv
from dsl_kernels.runtime.compiling.worker import main
main(int(descriptor), int(parent))
"""
_POLL_SECONDS = 0.1
# These variables would change the generated code without changing its key, or change whether it
# compiles at all.
_NOT_INHERITED = ("CUTE_DSL_", "PYTHONINSPECT", "PYTHONOPTIMIZE", "PYTHONWARNINGS")
_READ_AT_START = ("PYTHON", "LD_")

_lock = threading.RLock()
_current: dict[str, ForkServer] = {}
"""By arch, which the compiler reads as it is imported."""


def environment(arch: str) -> dict[str, str]:
    """What a worker gets, which follows the job's from one compile to the next."""
    inherited = {k: v for k, v in os.environ.copy().items() if not k.startswith(_NOT_INHERITED)}
    # With no GPU to see, a worker builds the same code on every host and takes no GPU memory.
    ours = {"CUDA_VISIBLE_DEVICES": "", "CUTE_DSL_ARCH": arch, "NO_COLOR": "1"}
    # The compiler imports NumPy, which would start a thread for each core.
    return inherited | ours | {"OPENBLAS_NUM_THREADS": "1"}


class _Setting(NamedTuple):
    """What a new process would start from. A server is used only while that holds."""

    arch: str
    python: str
    path: list[str]
    variables: dict[str, str]
    folder: str

    @classmethod
    def now(cls, arch: str) -> _Setting:
        variables = {k: v for k, v in environment(arch).items() if k.startswith(_READ_AT_START)}
        folder = os.readlink("/proc/self/cwd")  # `getcwd` raises if it has been deleted.
        return cls(arch, sys.executable, [*map(str, sys.path)], variables, folder)


@contextmanager
def leased(arch: str) -> Iterator[ForkServer]:
    """A server for this arch, which stays until the block ends."""
    setting = _Setting.now(arch)
    with _lock:
        server = _current.get(arch)
        if not (server and server.serves(setting)):
            if server:
                server.retire()
            server = _current[arch] = ForkServer(setting)
        server.users += 1
    try:
        yield server
    finally:
        with _lock:
            server.users -= 1
            server.used_at = time.monotonic()
            server.end_if_spent()


class ForkServer:
    def __init__(self, setting: _Setting) -> None:
        self.users, self.used_at = 0, time.monotonic()
        self._setting, self._is_retired, self._resources = setting, False, ExitStack()
        started = Future[None]()
        try:
            threading.Thread(target=self._keep, args=[started], name=THREAD, daemon=True).start()
        except RuntimeError:  # No thread can start, as when Python is exiting.
            self._start()
            self._is_retired = True
        else:
            started.result()

    def serves(self, setting: _Setting) -> bool:
        return setting == self._setting and not self._is_retired and self.status() is None

    def fork(self, descriptors: Sequence[int]) -> None:
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
        with suppress(ConnectionError):  # It has died, and its status and output will say why.
            self._requests.sendmsg([b"."], [rights], socket.MSG_NOSIGNAL)

    def status(self, timeout: float = 0) -> int | None:
        """The exit status, or None while it runs."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout)
        return None

    def retire(self) -> None:
        """It takes no more users, and ends when the last has left."""
        self._is_retired = True

    def end_if_spent(self) -> bool:
        with _lock:
            is_idle = time.monotonic() > self.used_at + IDLE_SECONDS
            if self.users or not (is_idle or self._is_retired):
                return False
            self._is_retired = True
            if self.status() is None:
                with suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
            self._resources.close()
        self.status(timeout=5)
        return True

    def _keep(self, started: Future[None]) -> None:
        """The server's whole life. Linux kills it when the thread that started it ends."""
        try:
            self._start()
        except Exception as error:
            return started.set_exception(error)
        started.set_result(None)
        while not self.end_if_spent():
            time.sleep(_POLL_SECONDS)

    def _start(self) -> None:
        with ExitStack() as resources:
            self.output = resources.enter_context(scratch_file())
            self._requests, theirs = socket.socketpair()
            resources.enter_context(self._requests).setblocking(True)
            with theirs:
                theirs.setblocking(True)  # The job may have given sockets a default timeout.
                arguments = str(theirs.fileno()), str(os.getpid()), *self._setting.path
                self._process = spawn(
                    [self._setting.python, "-u", "-c", _START, *arguments],
                    stdout=self.output,
                    stderr=self.output,
                    pass_fds=[theirs.fileno()],
                    env=environment(self._setting.arch),
                    start_new_session=True,  # so that the terminal's Ctrl-C is the job's to handle
                )
            self._resources, self.used_at = resources.pop_all(), time.monotonic()


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _current.clear()


os.register_at_fork(after_in_child=_forget_after_fork)
