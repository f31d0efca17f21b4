"""One hook's native kernel, and the table in which it looks calls up."""

from __future__ import annotations

import ctypes
import enum
import itertools
import os
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch

from dsl_kernels.runtime.dispatch.router import MAX_SIGNATURES, Router
from dsl_kernels.runtime.native.launches import NativeLaunch
from dsl_kernels.runtime.native.library import Library
from dsl_kernels.runtime.native.tracing import Trace
from dsl_kernels.runtime.reporting import recording, stats

_FILE = os.fsencode(__file__)  # the file that the dispatcher reports as our kernel's origin
_SETTLE_MICROSECONDS = 1000


class Mode(enum.IntEnum):
    PASS_ON = 0
    LOOK_UP = 1
    ASK_PYTHON = 2


class Question(ctypes.Structure):
    """A call that missed the table. It points into the stack of the calling thread."""

    _fields_ = (
        ("handle", ctypes.c_void_p),
        ("_numbers", ctypes.POINTER(ctypes.c_int64)),
        ("_ends", ctypes.POINTER(ctypes.c_int64)),
        ("is_first", ctypes.c_bool),  # first of the calls that differ only in their numbers
        ("wants_rung", ctypes.c_bool),
    )
    parameters: Sequence[str]

    def numbers(self) -> list[int]:
        """Each integer argument, and each tensor's sizes and then its strides."""
        numbers: list[int] = self._numbers[: self._ends[len(self.parameters) - 1]]
        return numbers

    def places(self) -> dict[str, range]:
        """For each parameter, the range of `numbers()` that belongs to it."""
        bounds = itertools.pairwise([0, *self._ends[: len(self.parameters)]])
        return dict(zip(self.parameters, itertools.starmap(range, bounds), strict=True))


class _Answer(ctypes.Structure):
    _fields_ = (
        ("counter", ctypes.c_void_p),
        ("is_stopgap", ctypes.c_bool),
        ("asks_again", ctypes.c_bool),
        ("steps", ctypes.c_char_p),
        ("step_count", ctypes.c_size_t),
        ("kernel", ctypes.c_void_p),
        ("cuda_device", ctypes.c_int),
        ("result_count", ctypes.c_size_t),
        ("moves", ctypes.c_char_p),
        ("move_count", ctypes.c_size_t),
    )


class Table:
    """A router's native mirror: it follows the same switches, and forgets when the router does."""

    def __init__(self, library: Library, router: Router, schema: Any) -> None:
        self._library, self.router = library, router
        self._parameters = [each.name for each in schema.arguments]
        are_new = all(str(each.type) == "Tensor" and not each.alias_info for each in schema.returns)
        self.result_count = len(schema.returns) if are_new and not schema.is_mutable else 0
        """0 unless the overload only returns new tensors. A launch record can do nothing else."""
        self._handle = library.new_table(MAX_SIGNATURES)
        self.open_questions = ctypes.c_int.from_address(library.open_questions(self._handle))
        """Nonzero while any thread is in the Python hook with a call that missed the table."""
        self.detach: Callable[[], object] = lambda: None
        router.mirrors.append(self)
        self.follow()

    def size(self, *, in_rungs: bool = False) -> int:
        size: int = self._library.size(self._handle, in_rungs)
        return size

    def lookups(self) -> int:
        """How many calls have been looked up. Those that take the unboxed shortcut are not."""
        count: int = self._library.lookups(self._handle)
        return count

    def attach(self, python: Any, below: Any, key: str, keys: tuple[int, int]) -> None:
        """Register on top of the Python hook, until `detach` or the end of the process.

        `python` and `below` are kernels in the dispatcher. `keys` comes from `tensors.plain_keys`.
        """
        library = self._library
        kernels = library.address_of(python), below and library.address_of(below)
        arguments = self._handle, *kernels, key.encode(), *keys, _FILE, _SETTLE_MICROSECONDS
        attached: list[int | None] = []
        # At exit PyTorch removes the Python hook with a finalizer too. Finalizers run in reverse
        # order of creation, so this one runs first.
        self.detach = weakref.finalize(self, lambda: [library.detach(each) for each in attached])
        # `extend` and `starmap` run no bytecode between the call and the storing of its result, so
        # no signal handler can interrupt there and lose the handle. A native hook that outlived its
        # Python hook would recurse without end.
        attached.extend(itertools.starmap(library.attach, [arguments]))
        if not all(attached):
            raise OSError("the dispatcher refused it")

    def follow(self) -> None:
        """Copy the router's mode to C++. It needs no lock: each writer rechecks after writing."""
        written = None
        while (mode := self._mode()) != written:
            self._library.set_mode(self._handle, written := mode)

    def forget(self, *, only_stopgaps: bool) -> None:
        self._library.forget(self._handle, only_stopgaps)

    def take_question(self) -> Question | None:
        """The call that this thread has just begun, if it missed the table.

        Call this before anything that can block: under gevent, other calls would then run on the
        same thread.
        """
        question = Question()
        question.parameters = self._parameters
        is_open = self._library.take_question(self._handle, ctypes.byref(question))
        return question if is_open else None

    def answer(
        self,
        question: Question,
        tally: stats.Tally | None,
        trace: Trace | None = None,
        launch: NativeLaunch | None = None,
        *,
        is_stopgap: bool = False,
        asks_again: bool = False,
    ) -> None:
        """Have `launch`, or else stock, serve such calls. With no tally, they go to Python.

        With a trace of the question's numbers, the answer covers every call whose numbers meet the
        trace's requirements. With `asks_again`, each signature among them that repeats comes back
        as a question of its own.
        """
        answer = _Answer(tally and _Counter.of(tally, self._library).handle, is_stopgap, asks_again)
        if launch:
            if (count := len(launch.record.results)) != self.result_count:
                raise TypeError(f"a launch record has {count} results, not {self.result_count}")
            moves = launch.moves(trace, self._scalar_type)
            answer.moves, answer.move_count, answer.result_count = _words(moves), len(moves), count
            answer.kernel = launch.kernel.__chandle__()
            answer.cuda_device = launch.device.index if launch.device.type == "cuda" else -1
        if trace:
            answer.steps, answer.step_count = _words(trace.steps), len(trace.steps)
        self._library.answer(self._handle, question.handle, ctypes.byref(answer))

    def _scalar_type(self, dtype: torch.dtype) -> int:
        found: int = self._library.scalar_type(str(dtype).removeprefix("torch.").encode())
        if found < 0:
            raise TypeError(f"a launch record cannot allocate {dtype}")
        return found

    def _mode(self) -> Mode:
        router = self.router
        if recording.active and not router.off:
            return Mode.ASK_PYTHON
        if not router.hooked:
            return Mode.ASK_PYTHON if router.has_pins else Mode.PASS_ON
        # An op's custom signature may depend on anything, such as a variable in its module, which
        # C++ cannot see.
        is_knowable = router.op.signature is None or router.op.transparent
        return Mode.LOOK_UP if is_knowable else Mode.ASK_PYTHON


class _Counter:
    """The part of a tally that C++ increments without the GIL.

    A hook reads its address without a lock, so its memory is never freed, and is used again.
    """

    _spare: ClassVar[list[int]] = []

    def __init__(self, library: Library) -> None:
        try:
            self.handle = self._spare.pop()
        except IndexError:
            self.handle = library.new_counter()
        self._count = ctypes.c_int64.from_address(self.handle)
        self._count.value = 0
        weakref.finalize(self, self._spare.append, self.handle).atexit = False

    @classmethod
    def of(cls, tally: stats.Tally, library: Library) -> _Counter:
        if not tally.native:
            tally.native.append(cls(library))  # Two threads may each add one, and both are read.
        counter: _Counter = tally.native[0]
        return counter

    def __int__(self) -> int:
        return self._count.value


def _words(rows: Iterable[Sequence[int]]) -> bytes:
    return array("q", itertools.chain.from_iterable(rows)).tobytes()
