"""Gives chosen modules another value for an attribute of their class, and stores nothing on them.

A bound method in a module's `__dict__` would hold the module in a cycle, and would go on serving
it from any copy of that dictionary. So the attribute's place in the class is taken by a descriptor
that looks the module up. The class and every other instance get from it what they always got, and
it is taken out again when the last chosen module is gone.

Dynamo cannot follow such a descriptor. Before it compiles anything, each one gives way to a plain
function or property that does the same.
"""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from dsl_kernels.fusion import twins
from dsl_kernels.runtime import compat

ABSENT: Any = object()

Give = Callable[[Any], Any]
"""`give(module)` is the module's value of the attribute."""


class _Chosen(dict[int, Give]):
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class _Slot:
    def __init__(self, owner: type, name: str) -> None:
        self.owner, self.name, self.original = owner, name, vars(owner)[name]
        self.chosen = _Chosen()
        self.holder: Any = self
        """What is in the class: this descriptor, or what it has given way to."""

    def __get__(self, module: Any, owner: type | None = None) -> Any:
        if give := self.chosen.get(id(module)):
            return give(module)
        return self.original.__get__(module, owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced_to(self.original)

    def plain(self) -> Any:
        is_static = isinstance(self.original, staticmethod)  # It is never told its module.
        return self.original if is_static else twins.twin_of(self.original, self.name, self.chosen)

    def is_in_place(self) -> bool:
        is_intact = self.holder is self or _original(self.holder) is self.original
        return is_intact and vars(self.owner).get(self.name) is self.holder


class _PropertySlot(_Slot):
    def __set__(self, module: Any, value: Any) -> None:
        self.original.__set__(module, value)

    def __delete__(self, module: Any) -> None:
        self.original.__delete__(module)

    def plain(self) -> Any:
        return _TwinProperty(self)


class _TwinProperty(property):
    def __init__(self, slot: _Slot) -> None:
        self.original = original = slot.original
        getter = twins.twin_of(original.fget, slot.name, slot.chosen, is_getter=True)
        super().__init__(getter, original.fset, original.fdel)


class _ProcessorSlot(_Slot):
    """The `__call__` of an object that does the work of the module that it is given.

    Modules may share a processor, so it is still the module that is chosen.
    """

    def __init__(self, owner: type, name: str) -> None:
        super().__init__(owner, name)
        self.processors = set[int]()
        original, chosen = self.original, self.chosen

        @functools.wraps(original)
        def call(processor: Any, /, *args: Any, **kwargs: Any) -> Any:
            give = chosen.get(id(args[0])) if args else None
            return (give or original.__get__)(processor)(*args, **kwargs)

        self._call = call

    def __get__(self, processor: Any, owner: type | None = None) -> Any:
        function = self._call if id(processor) in self.processors else self.original
        return function.__get__(processor, owner)

    def plain(self) -> Any:
        return twins.twin_of(self.original, self.name, self.chosen, is_processor=True)


_lock = threading.RLock()
_slots: list[_Slot] = []
_held: dict[int, list[_Slot]] = {}


def member_of(kind: type, name: str, *, after: type | None = None) -> Any:
    """The class's attribute, unbound, or `ABSENT`."""
    bases = kind.__mro__[kind.__mro__.index(after) + 1 :] if after else kind.__mro__
    member = next((vars(base)[name] for base in bases if name in vars(base)), ABSENT)
    return member.original if issubclass(type(member), _Slot) else member


def original_of(kind: type, name: str) -> Any:
    """The class's attribute as its author wrote it, or `ABSENT`."""
    return _original(member_of(kind, name))


def assign(module: nn.Module, name: str, give: Give, processor: Any = None) -> None:
    """`give` must not hold the module, or the module would never be freed.

    With a `processor`, the attribute is that object's, and `give` gets that object.
    """
    is_watched = watch_the_compiler()
    with _lock:
        bases = type(module if processor is None else processor).__mro__
        owner = next(base for base in bases if name in vars(base))
        known = (each for each in list(_slots) if each.owner is owner and each.name == name)
        if (slot := next(filter(_Slot.is_in_place, known), None)) is None:
            kind = _PropertySlot if isinstance(vars(owner)[name], property) else _Slot
            slot = (kind if processor is None else _ProcessorSlot)(owner, name)
        if isinstance(slot, _ProcessorSlot):
            slot.processors.add(id(processor))
        slot.chosen[id(module)] = give
        if slot not in _slots:  # It is new, or a collection has just taken it out.
            _slots.append(slot)
            setattr(owner, name, slot.holder)
        if id(module) not in _held:
            _held[id(module)] = []
            weakref.finalize(module, _forget, id(module)).atexit = False
        if slot not in _held[id(module)]:
            _held[id(module)].append(slot)
        if not is_watched or compat.is_compiling():
            _give_way()


def assigned(module: nn.Module) -> list[Give]:
    return [slot.chosen[id(module)] for slot in _held.get(id(module), ())]


def release(module: nn.Module) -> None:
    _release(id(module), may_be_compiling=compat.is_compiling())


def reduced_to(value: Any) -> tuple[Any, ...]:
    """A `__reduce__` result with which a pickle or a copy holds `value`, and nothing of ours."""
    return operator.itemgetter(0), ([value],)


@functools.cache
def watch_the_compiler() -> bool:
    return compat.before_each_compile(_give_way)


def _give_way() -> None:
    with _lock:
        for slot in list(_slots):
            if slot.holder is slot and slot.is_in_place():
                slot.holder = slot.plain()
                setattr(slot.owner, slot.name, slot.holder)


def _original(member: Any) -> Any:
    return member.original if type(member) is _TwinProperty else twins.original_of(member)


def _release(key: int, *, may_be_compiling: bool) -> None:
    """What Dynamo has seen in a class must stay there until it has written its guards."""
    with _lock:
        while _held.get(key):
            _held[key].pop().chosen.pop(key, None)
        for slot in list(_slots):
            is_spare = not slot.chosen and (slot.holder is slot or not may_be_compiling)
            # One that other code has displaced stays known, since that code may put it back.
            if is_spare and slot in _slots and slot.is_in_place():
                _slots.remove(slot)
                setattr(slot.owner, slot.name, slot.original)


def _forget(key: int) -> None:
    _release(key, may_be_compiling=True)
    del _held[key]


if not compat.HOOKS.missing:
    compat.hide_from_dynamo(_Slot.__get__)
