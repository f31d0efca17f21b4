"""What a function did to its tensors, as steps that can be examined and run again."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


class Mismatch(Exception):
    """Why a function is left alone. The message is a clause, such as "it uses clamp"."""


class Kind(enum.Enum):
    ARGUMENT = enum.auto()
    ATTRIBUTE = enum.auto()
    """A tensor that the module holds."""
    SIZE = enum.auto()
    """An integer that follows from the sizes of the batch."""
    PROJECTION = enum.auto()
    """A child module, or a product with a matrix. It was not run, and its result is a guess."""
    LOSS = enum.auto()
    CAST = enum.auto()
    MOVE = enum.auto()
    """Data movement, such as a view or `cat`: each output element is a copy of an input element."""
    ANALYTIC = enum.auto()
    """Arithmetic with no kinks or jumps, whose values near one point determine all the others."""
    OTHER = enum.auto()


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
    def is_contiguous(self) -> bool:
        return list(self.order) == sorted(self.order)


@dataclass(eq=False)
class Step:
    """`function(*args, **kwargs)`, where earlier steps stand for their results."""

    kind: Kind
    name: str
    function: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    """A tensor's `Layout`, or a size's value. None where there are several results."""

    @functools.cached_property
    def leaves(self) -> list[Any]:
        found: list[Any] = []
        map_leaves(found.append, (self.args, *self.kwargs.values()))
        return found

    @property
    def inputs(self) -> list[Step]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Step)]

    @property
    def sources(self) -> list[Step]:
        """The inputs whose elements this step reads, and not just their sizes or their dtype."""
        if self.kind in (Kind.SIZE, Kind.ATTRIBUTE):
            return []
        if self.kind is Kind.CAST or self.name.endswith("_as"):
            return self.inputs[:1]
        return [each for each in self.inputs if each.kind is not Kind.SIZE and each is not MODULE]

    def run(self, look_up: Callable[[Any], Any]) -> Any:
        kwargs = {key: map_leaves(look_up, value) for key, value in self.kwargs.items()}
        return self.function(*map_leaves(look_up, self.args), **kwargs)

    @functools.cached_property
    def repeat(self) -> Callable[[Values], Any]:
        """A function that reruns this step on the values of earlier steps.

        Most steps take those only as positional arguments, and skip `run`'s search of nested ones.
        """
        places = [(place, each) for place, each in enumerate(self.args) if type(each) is Step]
        if len(places) < len(self.inputs):
            return lambda values: self.run(lambda x: values[x] if type(x) is Step else x)
        function, template, kwargs = self.function, list(self.args), self.kwargs

        def repeat(values: Values) -> Any:
            args = template.copy()
            for place, step in places:
                args[place] = values[step]
            return function(*args, **kwargs)

        return repeat


Values = dict[Step, Any]

MODULE = Step(Kind.ARGUMENT, "self")


@dataclass
class Tape:
    arguments: list[Step] = field(default_factory=list)
    """A step for each positional argument and then each keyword argument, tensor or not."""
    steps: list[Step] = field(default_factory=list)
    result: Any = None
    """A step, or a tuple or list of steps."""
    refusal: str | None = None
    """Why the trace is incomplete or cannot be trusted, or None."""
    inspected: set[Step] = field(default_factory=set)
    """The steps whose dtype or width the function looked at."""
    widths: list[tuple[int | None, ...]] = field(default_factory=list)
    """Each shape that the function looked at, with None for a size that stayed symbolic."""
    settings: list[Callable[[], Any]] = field(default_factory=list)
    """A getter for each outer variable of the functions that were reached through the module."""
    wrapped: set[Step] = field(default_factory=set)
    """The calls of children that could have been traced into, but for a hook or a wrapper."""
    is_enclosed: bool = False
    """Whether a step may have run inside a `with` or a `try`, which a replay would leave out."""

    def names(self) -> set[str]:
        return {step.name for step in self.steps}

    def between(
        self, starts: Collection[Step], ends: Iterable[Step], *, by: str = "sources"
    ) -> list[Step]:
        """In order, the steps that lead to `ends` and lie after `starts`."""
        wanted = set(ends).difference(starts)
        for step in reversed(self.steps):
            if step in wanted:
                wanted.update(each for each in getattr(step, by) if each not in starts)
        return [step for step in self.steps if step in wanted]

    def after(self, starts: Iterable[Step]) -> set[Step]:
        """`starts`, and every step that reads their elements, directly or indirectly."""
        found = set(starts)
        for step in self.steps:
            if not found.isdisjoint(step.sources):
                found.add(step)
        return found

    def part(self, given: Collection[Step], ends: Iterable[Step]) -> list[Step]:
        """The steps that must run to compute `ends` from the arguments and `given`."""
        return self.between({*self.arguments, *given}, ends, by="inputs")

    def start(self, module: Any, arguments: Sequence[Any]) -> Values:
        """The values with which a real call begins."""
        values = {MODULE: module}
        for place, step in enumerate(self.arguments):
            values[step] = arguments[place]
        return values


def replay(steps: Iterable[Step], values: Values) -> None:
    """Adds each step's result to `values`."""
    for step in steps:
        values[step] = step.repeat(values)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        mapped = [map_leaves(function, each) for each in value]
        return mapped if isinstance(value, list) else tuple(mapped)
    if isinstance(value, slice):
        return slice(*map(function, (value.start, value.stop, value.step)))
    return function(value)
