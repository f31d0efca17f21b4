"""The sandbox for a layer of experts. The code may read its integers, and its sizes are small."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from dsl_kernels.fusion import vocabulary
from dsl_kernels.fusion.experts.miniature import LITERAL
from dsl_kernels.fusion.huggingface import implementations
from dsl_kernels.fusion.routines.sizes import Watched
from dsl_kernels.fusion.sandbox import Sandbox
from dsl_kernels.fusion.spies import Outer, Ranked, StandIn, subject
from dsl_kernels.fusion.stand_ins import Tensors
from dsl_kernels.fusion.symbols import Tried
from dsl_kernels.fusion.tape import Mismatch, map_leaves

if TYPE_CHECKING:
    from dsl_kernels.fusion.experts.tracing import RoutedTrace

_NOT_A_SIZE = re.compile("(?<!per_)(layer|rank)|idx|index")
_READS = {"item", "tolist", "any", "all"}


class Count(Watched):
    """What the code gets for one of the integers that it has computed."""

    def item(self) -> Count:
        return self


class Counted(Tried):
    """A `Count` on the tape. It is true of one choice of ids alone."""


_FOR_OPS: dict[type, Any] = {Watched: Tried, Count: Counted}


class RoutedSandbox(Sandbox):
    def __init__(self, trace: RoutedTrace) -> None:
        super().__init__(trace, lambda child: True)
        self.trace, self.tensors = trace, _Tensors(self, trace)

    def admit(self, value: Any, source: str, label: str, **how: bool) -> Any:
        trace = self.trace
        if value is torch.no_grad:
            self.guards.identical(source, value)
            return self._without_gradients
        if type(value) in (tuple, torch.Size) and len(value) > LITERAL + 1:
            raise Mismatch(f"it may look up each expert in {label}")
        found = super().admit(value, source, label, **how)
        if type(value) is int and value in trace.miniature.sizes and not _NOT_A_SIZE.search(label):
            return Watched.of(trace.miniature.size(value), trace.noted)
        return found

    def reveal(self, value: Any) -> Any:
        if type(value) in (Watched, Count):
            raise Mismatch("it treats each expert in its own way")
        return super().reveal(value)

    def call(self, outer: Outer, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        is_theirs = self.trace.is_transformers
        if outer.value is torch.is_grad_enabled and is_theirs:
            return False  # They would only sum in pieces, to save memory.
        if implementations.is_chooser(outer.value):
            return self._chosen(outer, *args)
        if not is_theirs and (found := implementations.traceable(outer.value)):
            return self._in_place_of(outer, *found)(*args, **kwargs)
        return super().call(outer, args, kwargs)

    def _chosen(self, chooser: Outer, registry: Any, name: str | None, default: Any) -> Any:
        self.guards.identical(f"{chooser.source}.__code__", chooser.value.__code__)
        registry = subject(registry)
        source = f"{registry.source}.get({self.guards.constant(self.reveal(name))})"
        found = self.admit(registry.value.get(name), source, f"the implementation {name}")
        if found is None and name not in implementations.OWN:
            raise KeyError(name)
        return default if found is None else found

    def _in_place_of(self, outer: Outer, space: dict[str, Any], name: str) -> Any:
        guards, self.trace.is_transformers = self.guards, True
        guards.identical(f"{outer.source}.__code__", outer.value.__code__)
        for word, helper in implementations.helpers(outer.value).items():
            guards.identical(f"{guards.constant(space)}[{word!r}]", helper)
            if not implementations.is_unchanged(helper):
                raise Mismatch(f"other code has replaced {word}")
        return self.admit(space[name], f"{guards.constant(space)}[{name!r}]", name)

    @contextlib.contextmanager
    def _without_gradients(self) -> Iterator[None]:
        before, self.trace.has_gradients = self.trace.has_gradients, False
        yield
        self.trace.has_gradients = before


class _Tensors(Tensors):
    """The code may read its integers. One that has no dimensions is given to it as a `Count`."""

    def __init__(self, sandbox: Sandbox, trace: RoutedTrace) -> None:
        super().__init__(sandbox)
        self._trace = trace

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = vocabulary.name_of(function)
        if name not in _READS or type(args[0]) is not StandIn:
            return super().call(function, args, kwargs)
        if name in ("any", "all"):
            return self._record(name, function, args, kwargs, False)
        if (values := self._trace.inspect(subject(args[0]))).is_floating_point():
            raise Mismatch("it depends on a tensor's values")
        return map_leaves(self._count, function(values))

    def _unwrapped(
        self, args: Sequence[Any], kwargs: dict[str, Any], *, keeps_scalars: bool
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def for_ops(value: Any) -> Any:
            return map_leaves(lambda x: _FOR_OPS.get(type(x), lambda x: x)(x), value)

        named = {key: for_ops(each) for key, each in kwargs.items()}
        return super()._unwrapped(for_ops(tuple(args)), named, keeps_scalars=False)

    def _wrapped(self, result: Any) -> Any:
        if isinstance(result, tuple):
            pieces = tuple(map(self._wrapped, result))
            return Ranked(*pieces) if type(result) is Ranked else pieces
        if result.zeros.ndim or result.zeros.is_floating_point():
            return super()._wrapped(result)
        return self._count(result.zeros.item())

    def _count(self, value: int) -> Watched:
        return Count.of(int(value), self._trace.noted)
