"""Traces a layer of experts in miniature, with real ids.

The code may branch and loop on the ids, and on the integers that it makes of them. It can learn
nothing of the floats, so the tape is true of any floats. It sees the miniature's sizes in its
integer attributes too, and is refused if it holds any other number against a size or an id.
"""

from __future__ import annotations

import contextlib
import itertools
import numbers
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.fusion import examples, vocabulary
from dsl_kernels.fusion.experts import implementations
from dsl_kernels.fusion.experts.miniature import LITERAL, Miniature
from dsl_kernels.fusion.guards import Guards
from dsl_kernels.fusion.patterns import is_stateless
from dsl_kernels.fusion.probing import SERVED_DTYPES
from dsl_kernels.fusion.routines.sizes import Watched
from dsl_kernels.fusion.routines.tracing import Shapes, Trace
from dsl_kernels.fusion.sandbox import Sandbox
from dsl_kernels.fusion.spies import Outer, StandIn, Traced, subject
from dsl_kernels.fusion.stand_ins import Tensors
from dsl_kernels.fusion.symbols import Tried
from dsl_kernels.fusion.tape import Action, Kind, Layout, Mismatch, leaves_of, map_leaves
from dsl_kernels.runtime.dispatch import tensors

_OF_INTEGERS = """eq ne lt le gt ge greater less and or logical_and logical_or logical_not any all
    floordiv mod remainder arange one_hot nonzero sort argsort unique searchsorted bincount histc
    count_nonzero max min long int bool cpu"""
CLAMPS = "clamp", "clamp_min", "clamp_max", "clip"
_OF_ANY = """where index_select gather index_add index_put index_copy scatter scatter_add relu mm
    addmm baddbmm grouped_mm"""
_PLACED = vocabulary.CUTS | {"setitem", "roll", "tril", "triu"}
_NOT_A_SIZE = re.compile("layer|idx|index|rank")
_READS = {"item", "tolist", "any", "all"}


class Count(Watched):
    """What the code gets for one of the integers that it has computed."""

    def item(self) -> Count:
        return self


class RoutedTrace(Trace):
    """`ids` are the values for the call's one integer tensor."""

    def __init__(
        self,
        miniature: Miniature,
        given: Sequence[Tensor],
        ids: Tensor,
        guards: Guards,
        device_type: str | None,
    ) -> None:
        small = {id(each): miniature.of_call(each) for each in given}
        shapes = Shapes(small, guards, set(), set(range(1, LITERAL + 1)))
        super().__init__(
            [*f"{_OF_INTEGERS} {_OF_ANY}".split(), *CLAMPS], shapes, guards, device_type
        )
        self.miniature, self.ids, self.has_gradients = miniature, ids, True

    def sandbox(self) -> Sandbox:
        return _Sandbox(self)

    def operation(
        self,
        name: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        overwrites: bool,
    ) -> Any:
        result = super().operation(name, _PORTABLE.get(name, function), args, kwargs, overwrites)
        given = leaves_of((args, *kwargs.values()))
        reads_floats = any(x.zeros.is_floating_point() for x in given if type(x) is Traced)
        gives_floats = all(x.zeros.is_floating_point() for x in leaves_of(result))
        if reads_floats and (name in _OF_INTEGERS.split() or not gives_floats):
            raise Mismatch("it depends on a tensor's values")
        if reads_floats and not self.has_gradients:
            raise Mismatch("it leaves a part without gradients")
        self._check_numbers(name, [x for x in given if isinstance(x, numbers.Real)], gives_floats)
        return result

    def _check_numbers(self, name: str, given: list[Any], gives_floats: bool) -> None:
        """A place or a count may be only a size of the miniature's, and a factor may not be one."""
        is_placing = name in _PLACED or not (gives_floats or name in vocabulary.AXES)
        is_computing = self.kinds[name] is Kind.ANALYTIC or name in CLAMPS
        for number in given:
            if is_placing and abs(number) > LITERAL and type(number) is not Tried:
                raise Mismatch(f"it may change course at a size of {number}")
            if is_computing and not is_placing and type(number) is Tried:
                raise Mismatch("it computes with one of its sizes")

    def child(self, outer: Outer, *args: Any) -> Traced:
        raise Mismatch(f"it also calls {outer.label}, which has parameters or a hook")

    def check(self) -> None:
        if any(isinstance(each, Tried) or abs(each) > LITERAL for each in self.noted):
            raise Mismatch("it may limit the tokens that an expert takes")
        for action in self.tape.actions:
            dtype = getattr(action.result, "dtype", torch.int64)
            if dtype not in SERVED_DTYPES and (dtype.is_floating_point or dtype.is_complex):
                raise Mismatch(f"it computes in {dtype}")
        if type(self.tape.result) is not Action:
            raise Mismatch("it does not return one tensor")

    def _use(self, traced: Traced) -> Traced:
        if traced.zeros is not None or traced.outer is None:
            return traced
        action, real = traced.action, traced.outer.value
        if action.kind is Kind.HELD and not tensors.are_plain([real]):
            raise Mismatch(f"its {action.name} is a {type(real).__name__}")
        super()._use(traced)
        if action.kind is Kind.HELD:
            if not (real.is_floating_point() and real.ndim in (2, 3)):
                raise Mismatch("it has another input")
            shape = tuple(map(self.miniature.size, real.shape))
            action.result = Layout.of(real)._replace(shape=shape)
            traced.zeros = examples.zeros(action.result, traced.zeros.device)
        elif not real.is_floating_point():
            traced.zeros.copy_(self.ids)
        return traced

    def _run(self, action: Action, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """An index that is out of range would be fatal on a GPU, so the CPU tries it first."""
        given = [x for x in leaves_of((args, *kwargs.values())) if type(x) is Traced]
        if not all(each.zeros.is_floating_point() for each in given):
            copies = {each.action: each.zeros.to("cpu", copy=True) for each in given}
            self._simulation.run(
                action, lambda x: copies.get(x, x.result) if type(x) is Action else x
            )
        return super()._run(action, args, kwargs)


class _Sandbox(Sandbox):
    def __init__(self, trace: RoutedTrace) -> None:
        super().__init__(trace, is_stateless)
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
        is_theirs = self.trace.tape.has_substitutes
        if outer.value is torch.is_grad_enabled and is_theirs:
            return False  # They would only sum in pieces, to save memory.
        if implementations.is_chooser(outer.value):
            return self._chosen(outer, *args)
        if not is_theirs and (found := implementations.traceable(outer.value)):
            return self._in_place_of(outer, *found)(*args, **kwargs)
        # The code's own `super()` looks for the nearest frame that has used one.
        return Sandbox.call(self, outer, args, kwargs)

    def _chosen(self, chooser: Outer, registry: Any, name: str | None, default: Any) -> Any:
        self.guards.identical(f"{chooser.source}.__code__", chooser.value.__code__)
        registry = subject(registry)
        source = f"{registry.source}.get({self.guards.constant(self.reveal(name))})"
        found = self.admit(registry.value.get(name), source, f"the implementation {name}")
        if found is None and name not in implementations.OWN:
            raise KeyError(name)
        return default if found is None else found

    def _in_place_of(self, outer: Outer, space: dict[str, Any], name: str) -> Any:
        guards, self.trace.tape.has_substitutes = self.guards, True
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
            return map_leaves(lambda x: Tried(x) if type(x) in (Watched, Count) else x, value)

        named = {key: for_ops(each) for key, each in kwargs.items()}
        return super()._unwrapped(for_ops(tuple(args)), named, keeps_scalars=False)

    def _wrapped(self, result: Any) -> Any:
        if type(result) is tuple:
            return tuple(map(self._wrapped, result))
        if result.zeros.ndim or result.zeros.is_floating_point():
            return super()._wrapped(result)
        return self._count(result.zeros.item())

    def _count(self, value: int) -> Watched:
        return Count.of(int(value), self._trace.noted)


def _grouped_product(rows: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """PyTorch's own takes no small sizes, and no float64. It leaves the last rows undefined."""
    out = rows.new_full((len(rows), weights.shape[-1]), torch.nan)
    for weight, (start, end) in zip(weights, itertools.pairwise([0, *offs.tolist()]), strict=True):
        out[start:end] = rows[start:end] @ weight
    return out


def _histogram(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The CPU's takes no integers."""
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)


_PORTABLE: dict[str, Any] = {"grouped_mm": _grouped_product, "histc": _histogram}
