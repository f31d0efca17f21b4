"""Lets an exception from the job's own signal handler, such as a watchdog's, reach the job.

Python runs a signal handler on the main thread, between any two bytecodes. An exception from the
handler then looks like a failure in our code, and a `TimeoutError` even looks like a disk error. So
work that catches and tolerates errors runs on another thread, where no handler runs. Code that must
stay on the caller's thread, such as a launch, checks where an exception came from before it
swallows it.
"""

from __future__ import annotations

import functools
import inspect
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any, TypeVar

T = TypeVar("T")

# A signal that the OS delivers to another thread does not interrupt a wait, so waits poll.
_POLL_SECONDS = 0.1
_CLEAN_UP_SECONDS = 0.5


class Abandoned(BaseException):
    """Unwinds sheltered work that its caller has stopped waiting for.

    Like `KeyboardInterrupt`, it is not an `Exception`, so code that tolerates errors lets it pass.
    """


class _Shelter(threading.Thread):
    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(name="dsl-kernels", daemon=True)
        self.work = work
        self.is_abandoned = False
        self.outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            self.outcome.put((self.work(), None))
        except BaseException as error:
            self.outcome.put((None, error))


def sheltered(work: Callable[[], T]) -> T:
    """Run `work()` off the main thread, where no signal handler runs, and return its result.

    An exception from a signal handler interrupts the wait and reaches the caller.
    """
    # Before Python 3.12, starting a thread as the interpreter ends would wait for ever.
    if sys.is_finalizing() or threading.current_thread() is not threading.main_thread():
        return work()
    shelter = _Shelter(work)
    try:
        shelter.start()
        result, error = _wait(shelter)
    except BaseException as stopped:
        shelter.is_abandoned = True
        if shelter.ident is not None:
            with suppress(queue.Empty):
                shelter.outcome.get(timeout=_CLEAN_UP_SECONDS)
        elif type(stopped) is RuntimeError:  # No thread can start, as when Python is exiting.
            reraise_if_from_handler(stopped)
            return work()
        raise
    if error is not None:
        raise error
    return result


def stop_if_abandoned() -> None:
    """Sheltered work calls this while it waits for something slow."""
    thread = threading.current_thread()
    if isinstance(thread, _Shelter) and thread.is_abandoned:
        raise Abandoned


def reraise_if_from_handler(error: BaseException) -> None:
    """Raise `error`, or the cause that it wraps, if a signal handler raised that."""
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        frames = [frame for frame, _ in traceback.walk_tb(link.__traceback__)]
        # The first frame has caught the error. Before Python 3.13, reading its locals would put
        # the two in a cycle, which would keep every caller's tensors until the next collection.
        is_given = any(_was_given(frames, frame) for frame in frames[1:])
        if is_given or any(frame.f_code in handlers for frame in frames):
            raise link
        chain.append(link)
        link = link.__cause__


def _wait(shelter: _Shelter) -> tuple[Any, BaseException | None]:
    while True:
        with suppress(queue.Empty):
            return shelter.outcome.get(timeout=_POLL_SECONDS)


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _was_given(frames: list[FrameType], frame: FrameType) -> bool:
    """Whether an argument of `frame` is one of `frames`, which marks it as a signal handler's.

    A handler may have uninstalled itself, but its arguments still hold the frame it interrupted.
    """
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    return any(type(each) is FrameType and each in frames for each in arguments)
