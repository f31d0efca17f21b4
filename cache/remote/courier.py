"""Hands requests to a transfer process, and bounds the wait for each answer.

A thread would not do. Storage clients retry for minutes and cannot be stopped, hold the GIL while
they import, do not survive `fork`, and log URLs through the job's own handlers.
"""

from __future__ import annotations

import array
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress

from dsl_kernels.cache.environment import REMOTE_KEY, REMOTE_TIMEOUT
from dsl_kernels.cache.remote.messages import ABSENT, DONE, Request
from dsl_kernels.cache.spawning import spawn

_START = """\
import sys
_, descriptor, timeout, *sys.path = sys.argv
from dsl_kernels.cache.remote.transfers import main
main(int(descriptor), float(timeout))
"""
_NOT_INHERITED = (REMOTE_KEY, "PYTHONINSPECT", "PYTHONWARNINGS")
_CHUNK_BYTES = 2**20


class RemoteFault(Exception):
    """A transfer failed. The message holds no credentials."""


class RemoteSilent(RemoteFault):
    """A transfer got no answer in time."""


class RemoteMissing(RemoteFault):
    """An upload found no such bucket or folder. A read cannot tell that from a missing entry."""


class Courier:
    """Keeps one process for all threads, since importing a storage client can take a second."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: _Process | None = None
        _couriers.add(self)

    def ask(self, request: Request, timeout: float) -> bytes | None:
        """The response's bytes, or None if the file to read or the place to write is missing."""
        try:
            answer = self._exchange(request.to_bytes(), timeout)
        except TimeoutError:
            raise RemoteSilent(f"no answer in {timeout:g} s ({REMOTE_TIMEOUT})") from None
        except (OSError, RuntimeError) as error:  # Out of processes, threads or descriptors.
            raise RemoteFault(f"the transfer process failed: {error}") from None
        status, rest = answer[:1], answer[1:]
        if status not in (DONE, ABSENT):
            raise RemoteFault(rest.decode(errors="replace") or "the transfer process ended")
        return rest if status == DONE else None

    def close(self) -> None:
        with self._lock:
            if self._process:
                self._process.kill()
            self._process = None

    def _exchange(self, message: bytes, timeout: float) -> bytes:
        deadline = time.monotonic() + timeout
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                self._hand_over(theirs, timeout)
            ours.settimeout(_left_until(deadline))
            ours.sendall(message, socket.MSG_NOSIGNAL)
            ours.shutdown(socket.SHUT_WR)
            answer = bytearray()
            while True:
                ours.settimeout(_left_until(deadline))
                if not (chunk := ours.recv(_CHUNK_BYTES)):
                    return bytes(answer)
                answer += chunk

    def _hand_over(self, connection: socket.socket, timeout: float) -> None:
        with self._lock:
            if self._process:
                with suppress(ConnectionError):  # The process has exited after being idle.
                    return self._process.take(connection)
            self._process = _Process(timeout)
            return self._process.take(connection)

    def _forget_the_parent(self) -> None:
        self._lock, self._process = threading.Lock(), None


class _Process:
    """A transfer process. It exits once this object is collected or the job ends."""

    def __init__(self, timeout: float) -> None:
        self._line, theirs = socket.socketpair()
        weakref.finalize(self, self._line.close)
        self._line.settimeout(timeout)
        with theirs:
            arguments = theirs.fileno(), timeout, *sys.path
            self._popen = spawn(
                [sys.executable, "-c", _START, *map(str, arguments)],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={k: v for k, v in os.environ.items() if k not in _NOT_INHERITED},
                start_new_session=True,  # A job may handle Ctrl-C and go on.
            )
        threading.Thread(target=self._popen.wait, name="dsl-kernels", daemon=True).start()

    def take(self, connection: socket.socket) -> None:
        # `socket.send_fds` ignores its flags, and without MSG_NOSIGNAL a SIGPIPE could end the job.
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [connection.fileno()])
        self._line.sendmsg([b"."], [rights], socket.MSG_NOSIGNAL)

    def kill(self) -> None:
        self._popen.kill()


def _left_until(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds


def _start_afresh_after_fork() -> None:
    for courier in _couriers:
        courier._forget_the_parent()


_couriers: weakref.WeakSet[Courier] = weakref.WeakSet()
os.register_at_fork(after_in_child=_start_afresh_after_fork)
