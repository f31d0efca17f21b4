"""Traces a layer of experts in miniature, with real ids.

The code may branch and loop on the ids, and on the integers that it makes of them. It can learn
nothing of the floats, so the tape is true of any floats. It sees the miniature's sizes in its
integer attributes too, and is refused if it holds any other number against a size or an id.
"""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.fusion import examples, vocabulary
from dsl_kernels.fusion.experts.miniature import LITERAL, Miniature
from dsl_kernels.fusion.experts.sandbox import Count, RoutedSandbox
from dsl_kernels.fusion.guards import Guards
from dsl_kernels.fusion.probing import SERVED_DTYPES
from dsl_kernels.fusion.routines.sizes import Meeting
from dsl_kernels.fusion.routines.tracing import Shapes, Trace
from dsl_kernels.fusion.sandbox import Sandbox
from dsl_kernels.fusion.simulation import Simulation
from dsl_kernels.fusion.spies import Outer, Traced
from dsl_kernels.fusion.symbols import Tried
from dsl_kernels.fusion.tape import Action, Kind, Layout, Mismatch, leaves_of
from dsl_kernels.runtime.dispatch import tensors

_OF_INTEGERS = """eq ne lt le gt ge greater less and or logical_and logical_or logical_not any all
    floordiv mod remainder arange one_hot nonzero sort argsort unique searchsorted bincount histc
    count_nonzero max min long int bool cpu"""
CLAMPS = "clamp", "clamp_min", "clamp_max", "clip"
_OF_ANY = """where index_select gather index_add index_put index_copy scatter scatter_add relu mm
    addmm baddbmm grouped_mm"""
OF_ROUTERS = "topk", "softmax", "log_softmax", "logsumexp", "log", "softplus", "normalize", "detach"
"""The experts themselves may use none of these."""
_LIMITS = "it may limit the tokens that an expert takes"
_PLACED = vocabulary.CUTS | {"setitem", "roll", "tril", "triu"}


class RoutedTrace(Trace):
    """`choose(shape)` gives the ids: the call's one integer tensor, or those of its one top-k."""

    def __init__(
        self,
        miniature: Miniature,
        given: Sequence[Tensor],
        choose: Callable[[Sequence[int]], Tensor],
        guards: Guards,
        device_type: str | None,
    ) -> None:
        small = {id(each): miniature.of_call(each) for each in given}
        shapes = Shapes(small, guards, set(), set(range(1, LITERAL + 1)))
        words = [*f"{_OF_INTEGERS} {_OF_ANY}".split(), *CLAMPS, *OF_ROUTERS]
        super().__init__(words, shapes, guards, device_type)
        self.miniature, self._choose, self._simulation = miniature, choose, _Unbounded()
        self.ids: dict[Action, Tensor] = {}
        self.held: dict[Action, Tensor] = {}
        """Like the module's real tensors, but with no memory."""
        self.chosen: int | None = None
        """The `k` of a top-k, if it is not one of the miniature's sizes."""
        self.has_gradients, self.is_transformers = True, False

    def sandbox(self) -> Sandbox:
        return RoutedSandbox(self)

    def operation(
        self,
        name: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        overwrites: bool,
    ) -> Any:
        if name == "topk":
            return self._routed(function, args, kwargs)
        result = super().operation(name, _IN_TRIALS.get(name, function), args, kwargs, overwrites)
        given = leaves_of((args, *kwargs.values()))
        reads_floats = any(x.zeros.is_floating_point() for x in given if type(x) is Traced)
        results = result if isinstance(result, tuple) else [result]
        gives_floats = all(x.zeros.is_floating_point() for x in results)
        if reads_floats and (name in _OF_INTEGERS.split() or not gives_floats):
            raise Mismatch("it depends on a tensor's values")
        if reads_floats and not self.has_gradients:
            raise Mismatch("it leaves a part without gradients")
        if name in _PLACED or not (gives_floats or name in vocabulary.AXES):
            self._check_places(x for x in given if isinstance(x, numbers.Real))
        return result

    def _check_places(self, given: Iterable[Any]) -> None:
        """A place or a bound may be only a size of the miniature's, or follow from the ids."""
        for number in given:
            if type(number) is Tried and not self.miniature.is_reached(number):
                raise Mismatch(_LIMITS)
            if not isinstance(number, Tried) and abs(number) > LITERAL:
                raise Mismatch(f"it may change course at a size of {number}")

    def _routed(self, topk: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        chosen = [*args[1:], kwargs.get("k")][0]
        if type(chosen) is int and chosen > LITERAL:
            self.chosen = chosen
            raise Mismatch(f"it spells out that each token chooses {chosen}")
        best = super().operation("topk", topk, args, kwargs, False)
        self._give_ids(best.indices)
        return best

    def _give_ids(self, traced: Traced) -> None:
        if self.ids:
            raise Mismatch("its router chooses more than once")
        self.ids[traced.action] = ids = self._choose(traced.zeros.shape).to(traced.zeros.dtype)
        traced.zeros.copy_(ids)

    def child(self, outer: Outer, *args: Any) -> Traced:
        raise Mismatch(f"it also calls {outer.label}, which has a hook or a wrapper")

    def check(self) -> None:
        for each in self.noted:
            is_dividing = not each.is_test if type(each) is Meeting else abs(each) > LITERAL
            if is_dividing:
                raise Mismatch(_LIMITS)
            if type(each) is Meeting and Count not in map(type, each):
                first, second = (self.miniature.is_of_tokens(int(size)) for size in each[1:])
                if first != second:
                    raise Mismatch("it may change course at some number of tokens")
        for action in self.tape.actions:
            dtype = getattr(action.result, "dtype", torch.int64)
            if dtype not in SERVED_DTYPES and (dtype.is_floating_point or dtype.is_complex):
                raise Mismatch(f"it computes in {dtype}")
        if not self.ids:
            raise Mismatch("it is given no ids, and takes no top-k")

    def _use(self, traced: Traced) -> Traced:
        if traced.zeros is not None or traced.outer is None:
            return traced
        action, real = traced.action, traced.outer.value
        if action.kind is Kind.HELD and not (self._is_guess or tensors.are_plain([real])):
            raise Mismatch(f"its {action.name} is a {type(real).__name__}")
        super()._use(traced)
        if action.kind is Kind.HELD:
            if not real.is_floating_point():
                raise Mismatch("it has another input")
            self.held[action] = torch.empty_strided(
                real.shape, real.stride(), dtype=real.dtype, device="meta"
            )
            shape = tuple(map(self.miniature.size, real.shape))
            action.result = Layout.of(real)._replace(shape=shape)
            traced.zeros = examples.zeros(action.result, traced.zeros.device)
        elif not real.is_floating_point():
            self._give_ids(traced)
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


class _Unbounded(Simulation):
    def _allocate(self, elements: int) -> None:
        """Its estimates are far too high for indexing, and a miniature needs none."""


def _with_nans(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """What the code leaves undefined then shows."""

    def filled(*args: Any, **kwargs: Any) -> Tensor:
        out = make(*args, **kwargs)
        return out.fill_(torch.nan if out.is_floating_point() else 0)

    return filled


def _grouped_product(rows: Tensor, weights: Tensor, offs: Tensor) -> Tensor:
    """PyTorch's own takes no small sizes, and no float64. It leaves the last rows undefined."""
    out = rows.new_full((len(rows), weights.shape[-1]), torch.nan)
    for weight, (start, end) in zip(weights, itertools.pairwise([0, *offs.tolist()]), strict=True):
        out[start:end] = rows[start:end] @ weight
    return out


def _histogram(values: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The CPU's takes no integers."""
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)


_IN_TRIALS: dict[str, Any] = {
    "grouped_mm": _grouped_product,
    "histc": _histogram,
    **{x.__name__: _with_nans(x) for x in (torch.empty, torch.empty_like, Tensor.new_empty)},
}
