"""Tells a function that it is being compiled, as even PyTorch's eager `flex_attention` would.

That has Dynamo trace the function. Programs import `torch.compiler`'s questions by name, so it is
their code that is replaced, and only while a function runs. Other threads get the usual answers.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType

import torch

from dsl_kernels.ops.flex_attention.trace.errors import Place, UnsupportedMod
from dsl_kernels.ops.flex_attention.trace.tape import Tape
from dsl_kernels.runtime import compat

SCOPE = vars(torch.compiler)

# Their code runs with the globals of `torch.compiler`.
_STAND_INS = {
    "is_compiling": lambda: _dsl_kernels_answer("is_compiling"),
    "is_dynamo_compiling": lambda: _dsl_kernels_answer("is_dynamo_compiling"),
    "is_exporting": lambda: _dsl_kernels_answer("is_exporting"),
}
_QUESTIONS = {
    name: SCOPE[name] for name in _STAND_INS if getattr(SCOPE[name], "__globals__", None) is SCOPE
}
_ORIGINALS = {name: FunctionType(each.__code__, SCOPE) for name, each in _QUESTIONS.items()}

_running: set[Tape] = set()
_lock = threading.RLock()


@contextmanager
def as_under_dynamo(tape: Tape) -> Iterator[None]:
    try:
        with _lock:
            _running.add(tape)
            for name, question in _QUESTIONS.items():
                question.__code__ = _STAND_INS[name].__code__
        yield
    finally:
        with _lock:
            _running.discard(tape)
            if not _running:
                for name, question in _QUESTIONS.items():
                    question.__code__ = _ORIGINALS[name].__code__


def _dsl_kernels_answer(name: str) -> bool:
    # A tape is among a thread's modes while the function's own code runs, and not while ours does.
    if not any(isinstance(mode, Tape) for mode in compat.function_modes()):
        return _ORIGINALS[name]()
    if name != "is_exporting":
        return True
    if compat.RELEASE < (2, 14):
        raise UnsupportedMod(name, "this PyTorch may answer yes under Dynamo", Place.current())
    return False


def _unlock_after_fork() -> None:
    global _lock
    _lock = threading.RLock()


SCOPE[_dsl_kernels_answer.__name__] = _dsl_kernels_answer
os.register_at_fork(after_in_child=_unlock_after_fork)
