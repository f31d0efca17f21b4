"""CUDA graphs that other threads do not notice.

While `torch.cuda.CUDAGraph` captures, every other thread's random numbers raise, and a capture that
fails can leave them so. A step draws none, so these graphs are made with the driver's own calls.
"""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from dsl_kernels.fusion.decoding.program import Refusal
from dsl_kernels.runtime import compat

DEVICE_TYPE = "cuda"

_lock = threading.RLock()  # held during a capture
_pools = weakref.WeakValueDictionary[torch.device, "Pool"]()
_kept = weakref.WeakKeyDictionary[object, "Pool"]()
_MOST_KEPT_BYTES = 256 << 20


class Pool:
    """Memory for what graphs compute on the way. They run in turn, so they all share it."""

    def __init__(self, device: torch.device) -> None:
        self._place = place = device.index, torch.cuda.graph_pool_handle()
        self.bytes = 0
        compat.begin_pool(*self._place)
        compat.end_pool(*self._place)
        weakref.finalize(self, functools.partial(compat.release_pool, *place)).atexit = False

    @contextmanager
    def in_use(self) -> Iterator[None]:
        before = torch.cuda.memory_reserved(self._place[0])
        compat.begin_pool(*self._place)
        try:
            yield
        finally:
            compat.end_pool(*self._place)
            compat.release_pool(*self._place)
            self.bytes += max(0, torch.cuda.memory_reserved(self._place[0]) - before)


class Graph:
    """Repeats the kernels of `run`, which must leave its results in memory from before the call.

    It runs on a stream of its own, so the host can wait for earlier work while it runs. Its pool
    lasts as long as `owner`, for the next graph to use, unless `trim` finds it large.
    """

    def __init__(self, run: Callable[[], None], device: torch.device, owner: object) -> None:
        if torch.cuda.get_allocator_backend() != "native":
            raise Refusal("PyTorch's own allocator is not in use")
        driver, self._device = _driver(), device
        with _lock, torch.cuda.device(device):
            capturing, self._stream = _streams(device)
            self._pool = _pools.get(device) or _pools.setdefault(device, Pool(device))
            _kept[owner] = self._pool
            with _others_wait(), self._pool.in_use(), torch.cuda.stream(capturing):
                draft = _capture(run, capturing.cuda_stream)
            instantiated = driver.cuGraphInstantiate(draft, 0)
            driver.cuGraphDestroy(draft)
        self._executable = _checked(instantiated)
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False
        self._ready, self._done = torch.cuda.Event(), torch.cuda.Event()

    def launch(self) -> None:
        """Starts it after the work that the current stream has now."""
        self._ready.record(torch.cuda.current_stream(self._device))
        self._ready.wait(self._stream)
        _checked(_driver().cuGraphLaunch(self._executable, self._stream.cuda_stream))
        self._done.record(self._stream)

    def join(self) -> None:
        """Has the current stream wait for the last launch."""
        self._done.wait(torch.cuda.current_stream(self._device))


def trim() -> None:
    """Gives back a large pool, which nothing else in the job could use."""
    with _lock:
        owners = [owner for owner, pool in _kept.items() if pool.bytes > _MOST_KEPT_BYTES]
        for owner in owners:
            del _kept[owner]
        if owners:
            torch.cuda.empty_cache()


def _capture(run: Callable[[], None], stream: int) -> Any:
    driver = _driver()
    mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    _checked(driver.cuStreamBeginCapture(stream, mode))
    try:
        run()
    except BaseException:
        failure, draft = driver.cuStreamEndCapture(stream)
        if not failure:
            driver.cuGraphDestroy(draft)
        raise
    return _checked(driver.cuStreamEndCapture(stream))


@functools.cache
def _driver() -> Any:
    from cuda.bindings import driver

    return driver


@functools.cache
def _streams(device: torch.device) -> list[Any]:
    """One to capture on and one to run on. PyTorch's own are shared with whoever else asks."""
    driver = _driver()
    made = (driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING) for _ in range(2))
    return [torch.cuda.ExternalStream(int(_checked(each)), device) for each in made]


def _checked(outcome: tuple[Any, ...]) -> Any:
    if outcome[0]:
        raise Refusal(f"the step cannot be captured ({outcome[0].name})")
    return outcome[-1]


@contextmanager
def _others_wait() -> Iterator[None]:
    """A call that waits for the whole device would raise during a capture, so it comes after."""

    def after(function: Callable[..., Any], *args: Any) -> Any:
        with _lock:
            return function(*args)

    with ExitStack() as stack:
        for path in compat.DEVICE_WAITS:
            stack.enter_context(compat.intercepted(path, after))
        yield


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_after_fork)
