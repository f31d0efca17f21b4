"""Says what a job is waiting for, once it has waited long enough to look like a hang.

A cold start is many short waits, so waits that come close together count as one.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from dsl_kernels.runtime import settings, signals
from dsl_kernels.runtime.claims import claim

if TYPE_CHECKING:
    from rich.console import Console

PATIENCE_SECONDS = 2.0
_PAUSE_SECONDS = 10.0  # A wait that comes this long after the last is a new one.
_FRAME_SECONDS = 0.1
_ERASING_SECONDS = 1.0  # A stream that takes longer than this may be stuck.
_MOST_NAMED = 4


class Task(NamedTuple):
    title: str
    key: Hashable = None


HOOK = Task("the native hook")


class _Spell:
    """Waits that come close together."""

    def __init__(self) -> None:
        self.is_done: dict[Task, bool] = {}
        """The tasks that were last waited for come first."""
        self.waited, self.ended_at = 0.0, time.monotonic()
        self.told = set[Task]()

    def titles(self, most: int) -> str:
        left = dict.fromkeys(task.title for task, done in self.is_done.copy().items() if not done)
        titles = [*left][:most] + [f"{len(left) - most} more"] * (len(left) > most)
        return " and ".join(filter(None, [", ".join(titles[:-1]), *titles[-1:]])) or "kernels"


_spell = _Spell()


def expect(task: Task) -> None:
    """Adds work that goes on beside the wait."""
    _spell.is_done.setdefault(task, False)


def finish(task: Task) -> None:
    if task in (is_done := _spell.is_done):
        is_done[task] = True


@contextmanager
def waiting(*tasks: Task) -> Iterator[None]:
    """For a block that waits for these tasks. Nothing is written once it has ended."""
    global _spell
    start = time.monotonic()
    if start > _spell.ended_at + _PAUSE_SECONDS:
        _spell = _Spell()
    spell, ended = _spell, threading.Event()
    spell.is_done = dict.fromkeys(tasks, False) | spell.is_done | dict.fromkeys(tasks, False)
    teller = threading.Thread(target=_tell, args=[spell, tasks, ended], daemon=True)
    try:
        if not settings.is_quiet():
            _try_to_start(teller)
        yield
    finally:
        ended.set()
        spell.is_done |= dict.fromkeys(tasks, True)
        spell.ended_at = time.monotonic()
        spell.waited += spell.ended_at - start
        if teller.is_alive():
            teller.join(_ERASING_SECONDS)


def _try_to_start(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError as error:  # No thread can start, as when Python is exiting.
        signals.reraise_if_from_handler(error)


def _tell(spell: _Spell, tasks: Sequence[Task], ended: threading.Event) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])  # The job may have made it fatal.
    with suppress(Exception):  # Its stderr may be closed, or any object at all.
        if (terminal := _terminal()) is None and spell.told.issuperset(tasks):
            return
        # A second line needs a long wait of its own. A kernel that is ready needs no bar.
        waited = spell.waited if terminal or not spell.told else 0
        if ended.wait(max(PATIENCE_SECONDS - waited, _FRAME_SECONDS)):
            return
        stream = os.fstat(2)
        turn = claim("stream", stream.st_dev, stream.st_ino)  # One rank speaks for all.
        titles = spell.titles(_MOST_NAMED)
        spell.told.update(spell.is_done.copy())
        if turn:
            with turn:
                if terminal:
                    _show_bar(spell, ended, terminal)
                else:
                    _write_line(titles)
                    ended.wait()


def _terminal() -> Console | None:
    """Stderr, if it is a terminal that can erase a bar."""
    if not (hasattr(sys.stderr, "isatty") and sys.stderr.isatty()):
        return None
    from rich.console import Console

    console = Console(stderr=True)
    return console if console.is_interactive else None


def _write_line(titles: str) -> None:
    line = (
        f"dsl-kernels: Compiling {titles}. This happens once, and later runs use the cache. "
        f"{settings.QUIET}=1 hides this message.\n"
    )
    if (stream := sys.stderr) is not sys.__stderr__:
        stream.write(line)
        stream.flush()
    elif stream is not None:  # In a job with none, the descriptor may be some other file's.
        os.write(stream.fileno(), line.encode())  # Text stuck in its buffer would fail the exit.


def _show_bar(spell: _Spell, ended: threading.Event, console: Console) -> None:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn

    bar = Progress(
        SpinnerColumn(),
        "dsl-kernels: compiling, this once",
        BarColumn(bar_width=12),
        MofNCompleteColumn(),
        "{task.description}",
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    with bar:
        console.show_cursor()  # A job that is killed here must not leave it hidden.
        row = bar.add_task("", visible=False)
        while not ended.is_set():
            states = [*spell.is_done.values()]
            counts = {"completed": sum(states), "total": len(states)}
            bar.update(row, description=spell.titles(1), visible=True, refresh=True, **counts)
            ended.wait(_FRAME_SECONDS)


def _forget_after_fork() -> None:
    global _spell
    _spell = _Spell()


os.register_at_fork(after_in_child=_forget_after_fork)
