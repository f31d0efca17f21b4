"""The process that talks to a remote. `courier.py` starts it, and it never sees the secret."""

from __future__ import annotations

import errno
import io
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from dsl_kernels.cache.files import write_whole
from dsl_kernels.cache.remote.messages import ABSENT, DONE, FAILED, Request
from dsl_kernels.cache.remote.url import child

# Most jobs load all their kernels early. Exiting when idle then frees this process's memory.
IDLE_SECONDS = 60.0
_THREADS = 32
# Kernels are far smaller. A larger file is read only this far, and so fails its signature check.
_LARGEST_FILE = 2**26

_opening = threading.Lock()  # Threads that import a client at once can find it half imported.


def main(descriptor: int, timeout: float) -> None:
    threads = ThreadPoolExecutor(_THREADS)
    line = socket.socket(fileno=descriptor)
    wait([threads.submit(_serve, each) for each in _connections(line)], timeout)
    os._exit(0)  # A plain exit would wait for a transfer that is stuck.


def _connections(line: socket.socket) -> Iterator[socket.socket]:
    """Yields a socket for each request, until the job ends or stays idle for `IDLE_SECONDS`."""
    line.settimeout(IDLE_SECONDS)
    while True:
        try:
            _, descriptors, _, _ = socket.recv_fds(line, 1, 1)
        except TimeoutError:
            # What is already sent still arrives, and a later send fails, so no request is lost.
            line.shutdown(socket.SHUT_RD)
            continue
        if not descriptors:
            return
        yield socket.socket(fileno=descriptors[0])


def _serve(connection: socket.socket) -> None:
    connection.setblocking(True)
    with connection, connection.makefile("rb") as incoming:
        try:
            answer = _transfer(Request.from_bytes(incoming.read()))
        except Exception as error:
            answer = FAILED + _cause(error).encode()
        connection.sendall(answer)
        connection.shutdown(socket.SHUT_WR)  # A child that the job forked may hold a copy.


def _transfer(request: Request) -> bytes:
    with _opening:
        from fsspec.core import url_to_fs
        from fsspec.implementations.local import LocalFileSystem

        files, root = url_to_fs(_without_caches(request.url))
    path = child(root, request.name)
    try:
        if request.data is None:
            return DONE + _read(files, path)
        if isinstance(files, LocalFileSystem):
            # An object store's uploads are atomic. A local folder needs a rename to match that.
            os.makedirs(root, exist_ok=True)
            write_whole(Path(path), request.data, mode=0o666)
        else:
            files.pipe_file(path, request.data)
    except FileNotFoundError:
        return ABSENT
    return DONE


def _without_caches(url: str) -> str:
    """`url` without the caching links of its chain, such as `simplecache::`.

    They download a whole file before any of it can be read, and the disk cache does their job.
    """
    from fsspec import get_filesystem_class
    from fsspec.implementations.cached import CachingFileSystem

    def is_cache(link: str) -> bool:
        try:
            return issubclass(get_filesystem_class(link.partition("://")[0]), CachingFileSystem)
        except ValueError:  # It is a path, or `url_to_fs` is about to say what is wrong.
            return False

    *links, storage = url.split("::")
    return "::".join([*(link for link in links if not is_cache(link)), storage])


def _read(files: Any, path: str) -> bytes:
    if "https" not in getattr(files, "fs", files).protocol:  # `dir://` wraps another file system.
        with files.open(path, "rb", cache_type="none") as file:
            return bytes(file.read(_LARGEST_FILE))
    # A web server may ignore a range and misstate a size, so its answer is cut off as it arrives.
    sink = _Sink()
    with suppress(_Full):
        files.get_file(path, sink)
    return sink.getvalue()


class _Full(Exception):
    """Stops a download."""


class _Sink(io.BytesIO):
    def write(self, data: Any) -> int:
        written = super().write(data[: _LARGEST_FILE - self.tell()])
        if written < len(data):
            raise _Full
        return written


def _cause(error: BaseException) -> str:
    """Describes the error by type and code only, since a client's message may quote credentials."""
    if isinstance(error, ImportError):
        return f"a package is missing: {str(error).rstrip('.')}"
    if str(error).startswith("Protocol not known"):
        return "fsspec knows no such protocol"
    if isinstance(status := getattr(error, "status", None), int):
        return f"HTTP status {status}"
    if (number := getattr(error, "errno", 0)) in errno.errorcode and not error.__cause__:
        return os.strerror(number)
    kind = type(error).__name__
    return f"{kind}, from {_cause(error.__cause__)}" if error.__cause__ else kind
