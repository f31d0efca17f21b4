"""The fork server's loop. It forks a worker for each request, and minds it until it ends.

A request is four descriptors: a leash, a file for the worker's output, and two that the worker is
given. Anything that comes down the leash kills the worker. Its exit status is sent back up.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, wait

_POLL_SECONDS = 0.01


def serve(descriptor: int) -> list[int]:
    """Returns only in a worker, with the descriptors that it is given."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # A job that ignores it has passed that on.
    requests, workers = socket.socket(fileno=descriptor), dict[Connection, int]()
    while True:
        ready = wait([requests, *workers], _POLL_SECONDS if workers else None)
        for leash, pid in list(workers.items()):
            if leash in ready or os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                _report(leash, _end(workers.pop(leash)))
        if requests not in ready:
            continue
        if not (descriptors := socket.recv_fds(requests, 1, 4)[1]):
            sys.exit()
        leash, output, given = Connection(descriptors[0]), descriptors[1], descriptors[2:]
        try:
            workers[leash] = os.fork()
        except OSError as error:
            os.write(output, f"No worker could start: {error}".encode())
            _report(leash, 1)
        if workers.get(leash) == 0:
            os.setsid()  # so that whatever it starts can be killed with it
            for stream in sys.stdout, sys.stderr:
                os.dup2(output, stream.fileno())
            requests.close()
            for each in workers:
                each.close()
            return given
        for number in output, *given:
            os.close(number)


def _end(pid: int) -> int:
    """Kills what is left of a worker. Until it is collected here, its pid cannot be another's."""
    os.kill(pid, signal.SIGKILL)
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _report(leash: Connection, status: int) -> None:
    with leash, suppress(OSError):
        leash.send_bytes(str(status).encode())
