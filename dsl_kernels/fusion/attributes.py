"""Looks up an outer object's attributes and items as Python would, and guards each answer.

Python code that takes part, such as a property's, runs in the sandbox. Native code that is not
known to be a plain read ends the trace before it runs.
"""

from __future__ import annotations

import enum
import functools
import keyword
from collections import OrderedDict, deque, namedtuple
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import (
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from dsl_kernels.fusion import huggingface
from dsl_kernels.fusion.slots import ABSENT, member_of
from dsl_kernels.fusion.spies import Outer, Spy, StandIn, subject
from dsl_kernels.fusion.tape import Mismatch
from dsl_kernels.runtime import compat

if TYPE_CHECKING:
    from dsl_kernels.fusion.sandbox import Sandbox

_MAPPINGS = dict, OrderedDict, MappingProxyType
_CONTAINERS = (*_MAPPINGS, list, deque, tuple, set, frozenset)
_PLAIN = (
    *_CONTAINERS,
    object,
    str,
    int,
    ModuleType,
    SimpleNamespace,
    ContextVar,
    functools.partial,
)
"""The native classes that look an attribute up in the usual way."""
_FIELDS = MemberDescriptorType, type(vars(namedtuple("Pair", "a b"))["a"])
_NAMES = {"__dict__", "__name__", "__qualname__", "__module__"}


class Attributes:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._guards = sandbox, sandbox.guards

    def get(self, outer: Outer, name: str) -> Any:
        """`outer.name`."""
        if isinstance(outer.value, type):
            return self._of_class(outer, name)
        kind = type(outer.value)
        if name == "__class__":
            return self._sandbox.admit(kind, self._guards.constant(kind), kind.__name__)
        if huggingface.is_fallback_notice(name, self._sandbox.running):
            return lambda *args: None
        getter = member_of(kind, "__getattribute__")
        if type(getter) is not FunctionType and getter.__objclass__ not in _PLAIN:
            raise Mismatch(f"it reads {_label(outer, name)}")
        try:
            if type(getter) is FunctionType:
                return self.method(outer, "__getattribute__")(name)
            return self.plain(outer, name)
        except AttributeError:
            if kind is ModuleType and "__getattr__" in vars(outer.value):
                raise Mismatch(f"it reads {_label(outer, name)}") from None
            if member_of(kind, "__getattr__") is ABSENT:
                self.require_absent(kind, "__getattr__")
                raise
            return self.method(outer, "__getattr__")(name)

    def plain(self, outer: Outer, name: str) -> Any:
        """`object.__getattribute__(outer, name)`."""
        kind, guards = type(outer.value), self._guards
        member, own = member_of(kind, name), _dictionary(outer.value)
        source = self._source(outer, name)
        if hasattr(type(member), "__set__"):
            if isinstance(outer.value, nn.Module) and is_parametrized(outer.value, name):
                raise Mismatch(f"its {_label(outer, name)} is parametrized")
            is_name = type(member) is GetSetDescriptorType and name in _NAMES
            if type(member) in _FIELDS or is_name:
                return self._admit(outer, name, member.__get__(outer.value), source)
        elif name in own:
            return self._admit(outer, name, own[name], source)
        elif member is not ABSENT and not hasattr(type(member), "__get__"):
            return self._admit(outer, name, member, source)
        elif hasattr(kind, "__dictoffset__") and kind.__dictoffset__:
            guards.require(f"{name!r} in {guards.local(self._source(outer, '__dict__'))}", False)
        if member is ABSENT:
            self.require_absent(kind, name)
            raise AttributeError(name)
        return self.bind(outer, name, member, _dot(guards.constant(kind), name))

    def inherited(self, outer: Outer, start: type, name: str) -> Any:
        """`super(start, outer).name`."""
        kind, constant = type(outer.value), self._guards.constant
        member = member_of(kind, name, after=start)
        if member is ABSENT:
            raise Mismatch(f"it reads {_label(outer, name)}")
        if name == "__getattribute__" and type(member) is WrapperDescriptorType:
            return functools.partial(self.plain, outer)
        source = _dot(f"super({constant(start)}, {constant(kind)})", name)
        return self.bind(outer, name, member, source)

    def bind(self, outer: Outer, name: str, member: Any, source: str) -> Any:
        """What `outer` gets of a class's `member`. `source` reads it from the class."""
        sandbox, kind, label = self._sandbox, type(outer.value), _label(outer, name)
        if member is compat.module_getattr:
            self._guards.identical(source, member)
            return functools.partial(self._registered, outer)
        if (
            isinstance(member, property)
            and type(member).__get__ is property.__get__
            and member.fget
        ):
            self._guards.identical(source, member)
            getter = sandbox.admit(member.fget, self._guards.constant(member.fget), label)
            return getter(sandbox.proxy_of(outer))
        if type(member) is FunctionType:
            return MethodType(sandbox.admit(member, source, label), sandbox.proxy_of(outer))
        if type(member) in (MethodDescriptorType, WrapperDescriptorType):
            return self._native_method(outer, name, member)
        if type(member) in (staticmethod, classmethod):
            return sandbox.admit(member.__get__(None, kind), source, label)
        if hasattr(type(member), "__get__"):
            raise Mismatch(f"it reads {label}")
        return sandbox.admit(member, source, label)

    def special(self, outer: Outer, name: str, args: Sequence[Any]) -> Any:
        """`len(outer)`, `outer[key]` and the like."""
        value, member = outer.value, member_of(type(outer.value), name)
        if isinstance(value, enum.Enum) and name in ("__eq__", "__ne__", "__hash__"):
            return getattr(value, name)(*map(self._sandbox.reveal, args))
        if name == "__ne__" and type(member) is WrapperDescriptorType:
            return not self._sandbox.proxy_of(outer) == args[0]  # noqa: SIM201
        if member is object.__eq__:
            self._sandbox.compares_identities = True
            return type(args[0]) is Spy and subject(args[0]).value is value
        if member is object.__hash__:
            return self._sandbox.identity(outer)
        if name == "__bool__" and member is ABSENT:
            self.require_absent(type(value), name)
            is_sized = member_of(type(value), "__len__") is not ABSENT
            return not is_sized or self.special(outer, "__len__", ()) > 0
        if member is ABSENT or isinstance(value, type):
            raise Mismatch(f"it depends on what {outer.label} holds")
        return self.method(outer, name)(*args)

    def require_absent(self, kind: type, name: str) -> None:
        for base in kind.__mro__:
            if not base.__flags__ & (1 << 8):  # Py_TPFLAGS_IMMUTABLETYPE
                self._guards.require(f"{name!r} in {self._sandbox.members(base)}", False)

    def method(self, outer: Outer, name: str) -> Callable[..., Any]:
        kind = type(outer.value)
        return self.bind(
            outer, name, member_of(kind, name), f"{self._guards.constant(kind)}.{name}"
        )

    def _of_class(self, outer: Outer, name: str) -> Any:
        kind, source, label = outer.value, _dot(outer.source, name), _label(outer, name)
        member = member_of(kind, name)
        is_native = type(member) in (MethodDescriptorType, WrapperDescriptorType)
        if name in _NAMES - {"__dict__"} or (
            issubclass(kind, enum.Enum) and name in kind.__members__
        ):
            return self._sandbox.admit(getattr(kind, name), source, label)
        if member is ABSENT and type(kind) is type and not hasattr(type, name):
            self.require_absent(kind, name)
            raise AttributeError(name)
        if is_native or type(member) in (FunctionType, staticmethod, classmethod):
            return self._sandbox.admit(member.__get__(None, kind), source, label)
        if member is ABSENT or hasattr(type(member), "__get__"):
            raise Mismatch(f"it reads {label}")
        return self._sandbox.admit(member, source, label)

    def _registered(self, outer: Outer, name: str) -> Any:
        """`nn.Module.__getattr__`. A name is in at most one of the stores."""
        stores = {store: self._source(outer, store) for store in compat.MODULE_STORES}
        for store, source in stores.items():
            if name in (found := vars(outer.value)[store]):
                return self._admit(outer, name, found[name], f"{source}[{name!r}]")
        for source in stores.values():
            self._guards.require(f"{name!r} in {source}", False)
        raise AttributeError(name)

    def _native_method(self, outer: Outer, name: str, member: Any) -> Callable[..., Any]:
        owner, kind = member.__objclass__, type(outer.value)
        reads = _Reads(self._sandbox, outer, owner)
        if owner is ContextVar and name == "get":
            return reads.variable
        if owner in _CONTAINERS and not hasattr(kind, "__missing__"):
            is_keyed = owner in _MAPPINGS
            if name in ("__getitem__", "__contains__", "__iter__", "__len__", "__eq__"):
                return getattr(reads, name)
            if is_keyed and name in ("get", "keys", "values", "items"):
                return getattr(reads, name)

        def refuse(*args: Any, **kwargs: Any) -> None:
            if any(type(each) is StandIn for each in args):
                raise Mismatch(f"it keeps a tensor in {outer.label}")
            raise Mismatch(f"it uses a {kind.__name__}'s {name}")

        return refuse

    def _source(self, outer: Outer, name: str) -> str:
        if type(member_of(type(outer.value), "__getattribute__")) is FunctionType:
            return f"object.__getattribute__({outer.source}, {name!r})"
        return _dot(outer.source, name)

    def _admit(self, outer: Outer, name: str, value: Any, source: str) -> Any:
        is_own = outer.is_own and (isinstance(value, nn.Module) or name in compat.MODULE_STORES)
        if type(value) is int:
            self._sandbox.integers[value] = None
        return self._sandbox.admit(value, source, _label(outer, name), is_own=is_own)


class _Reads:
    """The ways to read a native container."""

    def __init__(self, sandbox: Sandbox, outer: Outer, owner: Any) -> None:
        self._sandbox, self._guards, self._outer, self._owner = (
            sandbox,
            sandbox.guards,
            outer,
            owner,
        )
        self._is_keyed = isinstance(outer.value, (*_MAPPINGS, set, frozenset))

    def __getitem__(self, key: Any) -> Any:
        if type(key) is slice:
            return list(self)[key]
        outer, key = self._outer, self._sandbox.reveal(key)
        if self._is_keyed and key not in outer.value:
            self.__contains__(key)
            raise KeyError(key)
        get, constant = self._owner.__getitem__, self._guards.constant
        source = f"{outer.source}[{constant(key)}]"
        if type(outer.value).__getitem__ is not get:  # A subclass has called its base's.
            source = f"{constant(get)}({outer.source}, {constant(key)})"
        label = f"{outer.label.removesuffix('._modules')}[{key!r}]"
        return self._sandbox.admit(
            get(outer.value, key), source, label, is_passed=outer.is_passed, is_own=outer.is_own
        )

    def __contains__(self, key: Any) -> bool:
        if not self._is_keyed:
            return key in list(self)
        outer, key = self._outer, self._sandbox.reveal(key)
        self._guards.require(f"{self._guards.constant(key)} in {outer.source}", key in outer.value)
        return key in outer.value

    def __len__(self) -> int:
        self._guards.require(f"len({self._outer.source}) == {len(self._outer.value)}")
        return len(self._outer.value)

    def __iter__(self) -> Any:
        if not self._is_keyed:
            return iter([self[place] for place in range(len(self))])
        outer = self._outer
        sources = self._guards.unpack(outer.source, len(outer.value))
        return map(self._sandbox.admit, [*outer.value], sources, [outer.label] * len(sources))

    def __eq__(self, other: object) -> bool:
        if not isinstance(self._outer.value, list):
            raise Mismatch(f"it depends on what {self._outer.label} holds")
        return list(self) == other

    def get(self, key: Any, default: Any = None) -> Any:
        is_there = self._sandbox.reveal(key) in self._outer.value  # Reading it guards that.
        return self[key] if is_there or key in self else default

    def keys(self) -> Any:
        return dict.fromkeys(self).keys()

    def values(self) -> Any:
        return [self[key] for key in self]

    def items(self) -> Any:
        return [(key, self[key]) for key in self]

    def variable(self, *default: Any) -> Any:
        """`ContextVar.get`."""
        outer, default = self._outer, tuple(map(self._sandbox.reveal, default))
        source = f"{outer.source}.get({', '.join(map(self._guards.constant, default))})"
        return self._sandbox.admit(outer.value.get(*default), source, outer.label)


def _dictionary(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _dot(source: str, name: str) -> str:
    is_name = name.isidentifier() and name.isascii() and not keyword.iskeyword(name)
    return f"{source}.{name}" if is_name else f"getattr({source}, {name!r})"


def _label(outer: Outer, name: str) -> str:
    return f"{outer.label}.{name}".removeprefix("self.")
