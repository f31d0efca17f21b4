"""The proxies that traced code holds in place of objects and tensors. They pass each use on."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from torch import Tensor

from dsl_kernels.fusion.tape import Action, Mismatch

if TYPE_CHECKING:
    from dsl_kernels.fusion.sandbox import Sandbox


@dataclass(eq=False)
class Outer:
    """Something from outside the traced function, whose class is guarded already."""

    value: Any
    source: str
    label: str
    """What a report calls it."""
    is_passed: bool = False
    """Whether it is an argument, or an item of one."""
    is_own: bool = False
    """Whether it is the traced module, or was reached from it through modules alone."""


@dataclass(eq=False)
class Traced:
    """A tensor in the trace."""

    action: Action
    zeros: Tensor
    outer: Outer | None = None
    """The real tensor, unless the function computed this one."""
    is_guess: bool = False
    """Whether it follows from the result of a child that was not run."""


class Ranked(NamedTuple):
    """What `max`, `topk` and `sort` return along a dimension."""

    values: Any
    indices: Any


class _Proxy:
    __slots__ = ("state",)

    def __init__(self, sandbox: Sandbox, subject: Any) -> None:
        object.__setattr__(self, "state", (sandbox, subject))

    def __setattr__(self, name: str, value: Any = None) -> NoReturn:
        raise Mismatch(f"it sets the attribute {name}")

    __delattr__ = __setattr__


class Spy(_Proxy):
    """Stands for an `Outer` object."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        sandbox, outer = state(self)
        return sandbox.attributes.get(outer, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sandbox, outer = state(self)
        return sandbox.call(outer, args, kwargs)


class StandIn(_Proxy):
    """Stands for a `Traced` tensor."""

    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        return state(self)[0].tensors.attribute(self, name)

    def __hash__(self) -> NoReturn:
        raise Mismatch("it uses a tensor as a key")

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def __iter__(self) -> Any:
        return iter(self.unbind(0))


def state(proxy: Any) -> tuple[Sandbox, Any]:
    return object.__getattribute__(proxy, "state")


def subject(proxy: Any) -> Any:
    return state(proxy)[1]


def _protocol(name: str) -> Callable[..., Any]:
    return lambda self, *args: state(self)[0].attributes.special(subject(self), name, args)


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *args: state(self)[0].tensors.operator(self, name, args)


def _refusal(reason: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any) -> NoReturn:
        raise Mismatch(reason.format(getattr(subject(self), "label", "")))

    return method


_BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
_UNARY_AND_ORDER = [
    "neg",
    "pos",
    "abs",
    "invert",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "getitem",
    "setitem",
]
_CONVERSIONS = ["int", "float", "index", "str", "repr", "format"]

for _name in ["getitem", "len", "iter", "contains", "bool", "eq", "ne", "hash"]:
    setattr(Spy, f"__{_name}__", _protocol(f"__{_name}__"))
for _name in *_CONVERSIONS, *_BINARY, *(f"r{each}" for each in _BINARY):
    setattr(Spy, f"__{_name}__", _refusal("it depends on what {} holds"))
for _name in "setitem", "delitem":
    setattr(Spy, f"__{_name}__", _refusal("it changes {}"))
for _name in "enter", "exit":
    setattr(Spy, f"__{_name}__", _refusal("it runs inside a with of {}"))
for _name in *_UNARY_AND_ORDER, *(way + each for each in _BINARY for way in ("", "r", "i")):
    setattr(StandIn, f"__{_name}__", _operator(_name))
for _name in *_CONVERSIONS, "bool", "contains":
    setattr(StandIn, f"__{_name}__", _refusal("it depends on a tensor's values"))
