"""A process for kernels that are not trusted yet. It never outlives the one that starts it."""

from __future__ import annotations

import os
import pkgutil
import resource
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection

from dsl_kernels.cache.spawning import spawn
from dsl_kernels.runtime.orphans import die_first, die_with

THREAD = "dsl-kernels-checker"

# Not multiprocessing, which would run the user's script again.
_START = """\
import sys
_, function, descriptor, parent, *sys.path = sys.argv
from dsl_kernels import registered_ops
from dsl_kernels.runtime.dispatch.checking.process import main
main(function, int(descriptor), int(parent), registered_ops)
"""
_KILL_SECONDS = 5.0


class Process:
    """Runs `function(connection)`, given as `"module:function"`, with the installed ops loaded.

    Once it has ended, `connection` gives EOFError. Sending to it never raises SIGPIPE.
    """

    def __init__(self, function: str, variables: Mapping[str, str], output: int) -> None:
        ours, self._theirs = socket.socketpair()
        for end in ours, self._theirs:
            end.setblocking(True)  # The job may have given sockets a default timeout.
        self.connection = Connection(ours.detach())
        arguments = function, self._theirs.fileno(), os.getpid(), *sys.path
        command = [sys.executable, "-c", _START, *map(str, arguments)]
        started = Future[subprocess.Popen[bytes]]()

        def keep() -> None:
            """The process's whole life. Linux kills it when the thread that started it ends."""
            try:
                process = spawn(
                    command,
                    stdout=output,
                    stderr=output,
                    pass_fds=[self._theirs.fileno()],
                    env=variables,
                    start_new_session=True,  # so that the terminal's Ctrl-C is ours to handle
                )
            except Exception as error:
                return started.set_exception(error)
            started.set_result(process)
            process.wait()
            with suppress(OSError):
                self._theirs.shutdown(socket.SHUT_WR)

        self._keeper = threading.Thread(target=keep, name=THREAD, daemon=True)
        self._keeper.start()
        self._process = started.result()

    @property
    def status(self) -> int | None:
        """The exit status, or None while it runs."""
        return self._process.returncode

    def close(self) -> None:
        """Kills it, and waits until its memory is free."""
        self._process.kill()
        self._keeper.join(_KILL_SECONDS)
        self.connection.close()
        self._theirs.close()


def main(function: str, descriptor: int, parent: int, load_ops: Callable[[], object]) -> None:
    die_with(parent)
    die_first()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is one of the expected answers.
    warnings.simplefilter("ignore")  # Stock warns about some trials, and the job may use -W error.
    load_ops()
    with suppress(EOFError):
        pkgutil.resolve_name(function)(Connection(descriptor))
    os._exit(0)
