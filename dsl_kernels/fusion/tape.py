"""What a function did to its tensors, as actions that can be examined and run again."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

import torch


class Mismatch(Exception):
    """Why a function is left alone. The message is a clause, such as "it uses clamp"."""


class Needless(Mismatch):
    """A call that has nothing to gain, so that `stats()` does not count it."""


class Kind(enum.Enum):
    ARGUMENT = enum.auto()
    """A tensor that the call passes."""
    HELD = enum.auto()
    """A tensor that the module holds, or that a variable outside the function does."""
    NUMBER = enum.auto()
    """A size of the batch, a number that the call passes, or arithmetic on those."""
    CHILD = enum.auto()
    """A call of a child that was not traced into. It was not run, and its result is a guess."""
    MATMUL = enum.auto()
    LOSS = enum.auto()
    RANDOM = enum.auto()
    CAST = enum.auto()
    MOVE = enum.auto()
    """Data movement, such as a view or `cat`: each output element is a copy of an input element."""
    ANALYTIC = enum.auto()
    """Arithmetic with no kinks or jumps, whose values near one point determine all the others."""
    OTHER = enum.auto()


class Shape(tuple[Any, ...]):
    """Poses as a `torch.Size`, which can hold only integers."""

    def __getitem__(self, index: Any) -> Any:
        found = tuple.__getitem__(self, index)
        return Shape(found) if isinstance(index, slice) else found

    def numel(self) -> Any:
        return math.prod(self)


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    order: tuple[int, ...]
    """The dimensions of more than one element, slowest first."""

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        dims = [dim for dim, size in enumerate(tensor.shape) if size > 1]
        order = sorted(dims, key=tensor.stride().__getitem__, reverse=True)
        return cls(tensor.dtype, tuple(tensor.shape), tuple(order))

    @property
    def dims(self) -> tuple[int, ...]:
        """All the dimensions, slowest first."""
        slow = iter(self.order)
        return tuple(next(slow) if size > 1 else dim for dim, size in enumerate(self.shape))

    @property
    def is_contiguous(self) -> bool:
        return list(self.order) == sorted(self.order)


@dataclass(eq=False)
class Action:
    """`function(*args, **kwargs)`, where earlier actions stand for their results."""

    kind: Kind
    name: str
    function: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    source: str | None = None
    """Where a real call finds this tensor, number or child."""
    result: Any = None
    """A tensor's `Layout`, or a number. None where there are several results."""
    resized: Any = None
    """The result for a batch of other sizes."""
    varying: frozenset[int] = frozenset()
    """The result's dimensions that may follow the batch. A number that may is given one, 0."""
    is_in_place: bool = False
    """Whether the function overwrites its first argument. It is then run on a copy."""
    is_enclosed: bool = False
    """Whether it ran in an autocast block of the function's own."""

    @functools.cached_property
    def leaves(self) -> list[Any]:
        return leaves_of((self.args, *self.kwargs.values()))

    @property
    def inputs(self) -> list[Action]:
        return [leaf for leaf in self.leaves if type(leaf) is Action]

    @property
    def operands(self) -> list[Action]:
        """The inputs whose elements this action reads, and not just their sizes or their dtype."""
        if self.kind is Kind.NUMBER:
            return []
        if self.kind is Kind.CAST or self.name.endswith("_as"):
            return self.inputs[:1]
        return [each for each in self.inputs if each.kind is not Kind.NUMBER]

    @property
    def has_effect(self) -> bool:
        """Whether it must run exactly once, and in its turn."""
        return self.kind in (Kind.CHILD, Kind.RANDOM)

    def become(
        self, name: str, function: Any, args: Any, kwargs: Any, kind: Kind | None = None
    ) -> None:
        """Gets the same result in another way."""
        self.name, self.function, self.args, self.kwargs = name, function, args, kwargs
        self.kind, self.is_in_place = kind or self.kind, False
        vars(self).pop("leaves", None)

    def arguments(self, look_up: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        kwargs = {key: map_leaves(look_up, value) for key, value in self.kwargs.items()}
        return map_leaves(look_up, self.args), kwargs


class Call(NamedTuple):
    """A call of a function that has a patch of its own, and the actions that it added."""

    patch: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    actions: set[Action]


@dataclass
class Tape:
    actions: list[Action] = field(default_factory=list)
    result: Any = None
    """An action, or a tuple or list of actions and constants."""
    refusal: str | None = None
    """Why the trace is incomplete or cannot be trusted, or None."""
    has_raised: bool = False
    """Whether the code itself raised, as it does for a call that was guessed wrongly."""
    words: Collection[str] = ()
    """The names in the code, which hint at what an incomplete trace would have done."""
    function: Any = None
    """The function that was traced."""
    entered: list[FunctionType] = field(default_factory=list)
    """The Python functions that the trace went into."""
    calls: list[Call] = field(default_factory=list)
    arguments: list[Action] = field(default_factory=list)
    """The tensors that the call passes, in order."""
    inspected: set[Action] = field(default_factory=set)
    """The actions whose dtype, shape or class the function looked at."""
    wrapped: set[Action] = field(default_factory=set)
    """The calls of children that would have been traced into, but for a hook or a wrapper."""
    assumed: set[Action] = field(default_factory=set)
    """The numbers that the call passes and whose values a pattern has relied on."""
    has_substitutes: bool = False
    """Whether some actions are those of code that a kernel from elsewhere stands in for."""
    device: torch.device | None = None
    """Where the call's first tensor is, or None for a guessed call."""

    def names(self) -> set[str]:
        return {action.name for action in self.actions}

    def of_kind(self, *kinds: Kind) -> list[Action]:
        return [action for action in self.actions if action.kind in kinds]

    def between(
        self, starts: Collection[Action], ends: Iterable[Action], *, by: str = "operands"
    ) -> list[Action]:
        """In order, the actions that lead to `ends` and lie after `starts`."""
        wanted = set(ends).difference(starts)
        for action in reversed(self.actions):
            if action in wanted:
                wanted.update(each for each in getattr(action, by) if each not in starts)
        return [action for action in self.actions if action in wanted]

    def after(self, starts: Iterable[Action]) -> set[Action]:
        """`starts`, and every action that reads their elements, directly or indirectly."""
        found = set(starts)
        for action in self.actions:
            if not found.isdisjoint(action.operands):
                found.add(action)
        return found


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is list:
        return [map_leaves(function, each) for each in value]
    if type(value) in (tuple, torch.Size, Shape):
        return tuple(map_leaves(function, each) for each in value)
    if type(value) is slice:
        return slice(*map(function, (value.start, value.stop, value.step)))
    return function(value)


def leaves_of(value: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def actions_in(value: Any) -> list[Action]:
    return [leaf for leaf in leaves_of(value) if type(leaf) is Action]
