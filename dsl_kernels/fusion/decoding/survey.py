"""Sums up the Python state that a decoding step depends on, and finds its tensors.

A program holds only while that state is what it was when the program was written. A survey starts
from the model, and follows every name that the step's code has: to attributes, classes, functions,
and their globals and closures. Its facts hold nothing of the model, so they keep nothing alive.
"""

from __future__ import annotations

import argparse
import enum
import functools
import gc
import os
import sys
import threading
import weakref
from collections import UserDict, UserList, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from queue import Queue
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from dsl_kernels.fusion import code, patches, slots
from dsl_kernels.fusion.huggingface import generation
from dsl_kernels.runtime import compat

_PLAIN = {type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size}
_SEQUENCES = list, tuple, set, frozenset, deque
_OUTSIDE = {"print", "write", "random", "getrandbits", "time", "perf_counter", "monotonic"}
_BOOKKEEPING = vars(nn.Module()).keys() - {"training", *compat.MODULE_STORES}
_ALWAYS = {"forward", "__call__", *compat.MODULE_STORES}


_pauses, _pausing = list[bool](), threading.RLock()
"""An item for each block that is open. The first says whether the collector was on before it."""


@contextmanager
def no_collections() -> Iterator[None]:
    """The collector is shared by all threads, so it stays off until the last block has ended."""
    with _pausing:
        _pauses.append(gc.isenabled())
        gc.disable()
    try:
        yield
    finally:
        with _pausing:
            if _pauses.pop() and not _pauses:
                gc.enable()


@dataclass
class NativeCalls:
    """What a step's calls of native code show."""

    effect: str | None = None
    """The name of one that reaches outside the process."""
    may_launch: bool = False
    """Whether one may launch a kernel that the dispatcher does not see."""

    def note(self, function: Any, caller: str | None) -> None:
        if _is_own(caller):
            name = function.__name__
            self.effect = name if name in _OUTSIDE else self.effect
            is_address = name == "data_ptr" and not generation.is_library(caller)
            self.may_launch |= is_address or _is_own(function.__module__ or "builtins")


class Sources:
    """The code that a model's steps have been seen to run."""

    def __init__(self) -> None:
        self.codes: frozenset[CodeType] = frozenset()
        """All but that of PyTorch, Python and this package, whose globals do not matter."""
        self.names = frozenset(_ALWAYS)

    @contextmanager
    def observing(self, native: NativeCalls) -> Iterator[None]:
        """Adds the code that runs in this block."""
        ran = dict[CodeType, Any]()

        def note(frame: FrameType, event: str, function: Any) -> None:
            if event == "call":
                ran[frame.f_code] = frame.f_globals.get("__name__")
            elif event == "c_call":
                native.note(function, frame.f_globals.get("__name__"))

        with ExitStack() as stack:
            stack.enter_context(BaseTorchFunctionMode())  # Fused layers then run their own code.
            stack.enter_context(no_collections())  # One would run code that is no part of the step.
            stack.callback(sys.setprofile, None)
            sys.setprofile(note)
            yield
        own = [each for each, module in ran.items() if _is_own(module)]
        layers = [each for each, module in ran.items() if str(module).startswith("torch.nn.mod")]
        self.codes |= frozenset(own)
        self.names |= {name for each in (*own, *layers) for name in _names_in(each)}


class Survey:
    """With no `sources`, it follows every attribute of `root`, and no class or function."""

    def __init__(self, root: Any, sources: Sources | None = None) -> None:
        self.tensors: list[Tensor] = []
        self._sources, self._facts = sources, list[Hashable]()
        self._seen: dict[int, tuple[int, Any]] = {}
        self._visitor: Any = functools.cache(functools.partial(_visitor, sources is None))
        self._visit(root)
        self.facts = tuple(self._facts)
        self._seen.clear()

    def is_same(self, other: Survey) -> bool:
        return self.facts == other.facts and [*map(id, self.tensors)] == [*map(id, other.tensors)]

    def _visit(self, value: Any) -> None:
        if type(value) in _PLAIN:
            self._facts.append(value)
        elif not self._is_repeated(value):
            self._visitor(type(value))(self, value)

    def _visit_tensor(self, tensor: Tensor) -> None:
        self.tensors.append(tensor)
        self._facts += tensor.dtype, tensor.device
        self._facts += tensor.shape, tensor.stride(), tensor.storage_offset()
        self._is_repeated(tensor.untyped_storage())
        if type(tensor) not in (Tensor, nn.Parameter):  # A quantized one holds its scales.
            self._visit_object(tensor)

    def _visit_other(self, value: Any) -> None:
        if (parts := self._parts(value)) is not None:
            self._visit_items(enumerate(parts))
        else:
            self._facts.append(value if type(value) is CodeType else _Identity(value))

    def _is_repeated(self, value: Any) -> bool:
        """Numbers each object as it is first met, so the facts show which places share one."""
        number = len(self._seen)
        first, _ = self._seen.setdefault(id(value), (number, value))
        self._facts.append(first)
        return first != number

    def _visit_items(self, items: Iterable[tuple[Any, Any]]) -> None:
        for key, value in list(items):  # Another thread may be adding to them.
            self._visit(key)
            self._visit(value)
        self._facts.append(...)

    def _visit_object(self, value: Any) -> None:
        """A name may be computed, so numbers and tensors count even if no code names them."""
        facts, names = self._facts, self._sources.names if self._sources else None
        self._visit(type(value))
        for key, each in [item for item in _attributes(value) if item[0] not in _BOOKKEEPING]:
            if type(each) in _PLAIN:
                facts += key, each
            elif type(each) is dict and not each:
                continue
            elif names is None or key in names or isinstance(each, Tensor):
                facts.append(key)
                self._visit(each)

    def _visit_class(self, kind: type) -> None:
        self._facts.append(_Identity(kind))
        is_layer = issubclass(kind, nn.Module)
        if self._sources and (is_layer or _is_own(kind.__module__)):
            names = sorted(self._sources.names.intersection(vars(kind)))
            self._visit_items((name, slots.original_of(kind, name)) for name in names)
            self._visit_items(enumerate(kind.__bases__))

    def _visit_module(self, module: ModuleType) -> None:
        names = self._sources.names if self._sources else frozenset[str]()
        is_own = _is_own(module.__name__)
        members: Any = os.environ if module is os else vars(module)
        if is_own or module is os or module.__name__.partition(".")[0] == "torch":
            named = [(name, members[name]) for name in sorted(names.intersection(members))]
            if not (is_own or module is os):  # Of PyTorch, only a replaced function matters.
                named = [(name, x) for name, x in named if callable(x) or type(x) is ModuleType]
            self._visit_items(named)

    def _parts(self, value: Any) -> list[Any] | None:
        """What one of Python's own wrappers holds."""
        match value:
            case FunctionType():
                return self._function_parts(patches.unpatched(value))
            case patches.FunctionPatch():
                return [patches.unpatched(value)]
            case MethodType():
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case ContextVar():
                return [value.get(None)]
            case threading.local() | SimpleNamespace() | argparse.Namespace() | Queue():
                return [vars(value)]
            case UserDict() | UserList():
                return [value.data]
            case slice() | range():
                return [value.start, value.stop, value.step]
        if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
            return [value.dtype.str, value.shape, hash(value.tobytes())]
        return None

    def _function_parts(self, function: Any) -> list[Any]:
        own = getattr(function, "__code__", None)
        if not (self._sources and own in self._sources.codes):
            return [own, getattr(function, "__wrapped__", None)]  # as under `torch.no_grad()`
        names = (each for each in _globals_in(own) if each not in generation.REGISTRIES)
        named = [*map(function.__globals__.get, names)]
        cells = [*map(code.contents, function.__closure__ or ())]
        return [own, function.__defaults__, function.__kwdefaults__, *named, *cells]


def _visitor(follows_all: bool, kind: type) -> Callable[[Survey, Any], None]:
    visitors: dict[Any, Callable[[Survey, Any], None]] = {
        Tensor: Survey._visit_tensor,
        nn.Module: Survey._visit_object,
        dict: lambda survey, value: survey._visit_items(value.items()),
        _SEQUENCES: lambda survey, value: survey._visit_items(enumerate(value)),
        type: Survey._visit_class,
        ModuleType: Survey._visit_module,
        (enum.Enum, threading.local, functools.partial, property): Survey._visit_other,
    }
    has_attributes = kind.__dictoffset__ or hasattr(kind, "__slots__")
    is_followed = has_attributes and (follows_all or _is_own(kind.__module__))
    default = Survey._visit_object if is_followed else Survey._visit_other
    return next((each for base, each in visitors.items() if issubclass(kind, base)), default)


@functools.lru_cache(maxsize=1024)
def _is_own(module: str | None) -> bool:
    """Whether a module of this name has a model's code, or that of a library other than PyTorch."""
    package = str(module).partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("torch", "dsl_kernels")


def _attributes(value: Any) -> Iterable[tuple[str, Any]]:
    if hasattr(type(value), "__slots__") and not hasattr(value, "__dict__"):
        names = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
        return [(name, getattr(value, name, None)) for name in names]
    return vars(value).items()


class _Identity:
    """Stands for one object. Its `id` alone could pass to another."""

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        self._get: Any = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._get() is self._get() is not None


@functools.lru_cache(maxsize=4096)
def _globals_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if type(each) is CodeType)
    return [*code.co_names, *(name for each in inner for name in _globals_in(each))]


def _names_in(code: CodeType) -> Iterator[str]:
    yield code.co_name
    yield from code.co_names
    yield from (each for each in code.co_consts if type(each) is str and each.isidentifier())
