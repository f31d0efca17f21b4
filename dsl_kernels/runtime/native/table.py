"""One hook's native kernel, and the table in which it looks calls up."""

from __future__ import annotations

import ctypes
import enum
import itertools
import os
import weakref
from array import array
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import torch

from dsl_kernels.runtime.launch_record import LaunchRecord
from dsl_kernels.runtime.native.launches import Encoding, NativeLaunch
from dsl_kernels.runtime.native.library import Library
from dsl_kernels.runtime.records.tracing import Trace
from dsl_kernels.runtime.reporting import stats

_FILE = os.fsencode(__file__)  # the file that the dispatcher reports as our kernel's origin
_SETTLE_MICROSECONDS = 1000


class Mode(enum.IntEnum):
    PASS_ON = 0
    LOOK_UP = 1
    ASK_PYTHON = 2


class Role(enum.IntEnum):
    """As in `boxed.h`, which says what each means."""

    OVERRIDE = 0
    WITH_BACKWARD = 1
    DIRECT = 2
    NO_FORMULA = 3


class Question(ctypes.Structure):
    """A call that missed the table. It points into the stack of the calling thread."""

    _fields_ = (
        ("handle", ctypes.c_void_p),
        ("_numbers", ctypes.POINTER(ctypes.c_int64)),
        ("_ends", ctypes.POINTER(ctypes.c_int64)),
        ("is_first", ctypes.c_bool),  # first of the calls that differ only in their numbers
        ("wants_bracket", ctypes.c_bool),
    )
    parameters: Sequence[str]

    def numbers(self) -> list[int]:
        """Each number, a float as its bits, and each tensor's sizes and then its strides."""
        numbers: list[int] = self._numbers[: self._ends[len(self.parameters) - 1]]
        return numbers

    def places(self) -> dict[str, range]:
        """For each parameter, the range of `numbers()` that belongs to it."""
        bounds = itertools.pairwise([0, *self._ends[: len(self.parameters)]])
        return dict(zip(self.parameters, itertools.starmap(range, bounds), strict=True))


class _Rows(ctypes.Structure):
    _fields_ = (("words", ctypes.c_char_p), ("count", ctypes.c_size_t))

    @classmethod
    def of(cls, rows: Collection[Sequence[int]]) -> _Rows:
        return cls(array("q", itertools.chain.from_iterable(rows)).tobytes(), len(rows))


class _Answer(ctypes.Structure):
    _fields_ = (
        ("counter", ctypes.c_void_p),
        ("is_stopgap", ctypes.c_bool),
        ("asks_again", ctypes.c_bool),
        ("steps", _Rows),
        ("kernel", ctypes.c_void_p),
        ("cuda_device", ctypes.c_int),
        ("result_count", ctypes.c_size_t),
        ("gives_list", ctypes.c_bool),
        ("moves", _Rows),
        ("origins", _Rows),
        ("recipe", _Rows),
    )


class Table:
    """The answers that the native hook has for one overload."""

    def __init__(self, library: Library, schema: Any, capacity: int) -> None:
        self._library, self._schema = library, schema
        self._parameters = [each.name for each in schema.arguments]
        self._handle = library.new_table(capacity)
        self.open_questions = ctypes.c_int.from_address(library.open_questions(self._handle))
        """Nonzero while any thread is in the Python hook with a call that missed the table."""
        self._finalizers: list[Callable[[], object]] = []

    def size(self, *, in_brackets: bool = False) -> int:
        size: int = self._library.size(self._handle, in_brackets)
        return size

    def lookups(self) -> int:
        """How many calls have been looked up. Those that take the unboxed shortcut are not."""
        count: int = self._library.lookups(self._handle)
        return count

    def attach(
        self, python: Any, below: Any, key: str, keys: tuple[int, int], role: Role = Role.OVERRIDE
    ) -> None:
        """Register on top of the Python hook, until `detach` or the end of the process.

        `python` and `below` are kernels in the dispatcher. `keys` comes from `tensors.plain_keys`.
        """
        library = self._library
        kernels = library.address_of(python), below and library.address_of(below)
        arguments = self._handle, *kernels, key.encode(), role, *keys, _FILE, _SETTLE_MICROSECONDS
        attached: list[int | None] = []
        # At exit PyTorch removes the Python hook with a finalizer too. Finalizers run in reverse
        # order of creation, so this one runs first.
        self._finalizers.append(weakref.finalize(self, lambda: [*map(library.detach, attached)]))
        # `extend` and `starmap` run no bytecode between the call and the storing of its result, so
        # no signal handler can interrupt there and lose the handle. A native hook that outlived its
        # Python hook would recurse without end.
        attached.extend(itertools.starmap(library.attach, [arguments]))
        if not all(attached):
            raise OSError("the dispatcher refused it")

    def detach(self) -> None:
        while self._finalizers:
            self._finalizers.pop()()

    def set_mode(self, mode: Mode) -> None:
        self._library.set_mode(self._handle, mode)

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
            encoding = Encoding(launch.record, trace, self._scalar_type)
            answer.result_count, answer.gives_list = self._results_of(launch.record)
            answer.moves, answer.origins = _Rows.of(encoding.moves()), _Rows.of(encoding.origins())
            answer.recipe = _Rows.of(encoding.recipe(launch.backward))
            answer.kernel = launch.kernel.__chandle__()
            answer.cuda_device = launch.device.index if launch.device.type == "cuda" else -1
        if trace:
            answer.steps = _Rows.of(trace.steps)
        self._library.answer(self._handle, question.handle, ctypes.byref(answer))

    def _results_of(self, record: LaunchRecord) -> tuple[int, bool]:
        """How many results to return, and whether as one list. Raises if they do not fit."""
        returns, count = self._schema.returns, len(record.results)
        types = [str(each.type).removeprefix("Optional[").removesuffix("]") for each in returns]
        if types == ["List[Tensor"]:
            return count, True
        if types != ["Tensor"] * count:
            raise TypeError(f"a launch record has {count} results, not {len(returns)}")
        for declared, result in zip(returns, record.results, strict=True):
            if declared.alias_info and getattr(result, "into", None) is None:
                raise TypeError("the overload returns an argument, and the launch record does not")
        return count, False

    def _scalar_type(self, dtype: torch.dtype) -> int:
        found: int = self._library.scalar_type(str(dtype).removeprefix("torch.").encode())
        if found < 0:
            raise TypeError(f"a launch record cannot allocate {dtype}")
        return found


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
