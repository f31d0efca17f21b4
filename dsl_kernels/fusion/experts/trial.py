"""Finds out whether the op can serve a method, for calls like a given one.

The method is traced for several choices of ids, and on two miniatures. Every tape must give the
same frame and the same plan.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor, nn

from dsl_kernels.fusion import code, vocabulary
from dsl_kernels.fusion.experts.cores import Core, Search
from dsl_kernels.fusion.experts.frame import Frame, outside
from dsl_kernels.fusion.experts.miniature import Miniature, stacked
from dsl_kernels.fusion.experts.plan import Plan, Strays
from dsl_kernels.fusion.experts.tracing import RoutedTrace
from dsl_kernels.fusion.guards import Guards
from dsl_kernels.fusion.routines.readings import by_place
from dsl_kernels.fusion.tape import Kind, Mismatch
from dsl_kernels.ops.experts import formula

OTHER_ARGUMENTS = "it is not given the tokens alone, or with their experts and their weights"
_RACES = {"setitem", "scatter", "index_put", "index_copy"}
"""With an expert that a token names twice, two writes of these would race."""

Choice = Callable[[int, Sequence[int]], Tensor]
"""Gives ids of a shape, for a number of experts."""


class Match(NamedTuple):
    frame: Frame
    plan: Plan


class Trial:
    """`device_type` is None for a guessed call."""

    def __init__(
        self,
        function: Any,
        module: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        device_type: str | None,
    ) -> None:
        self._call, self._device_type = (function, module, args, kwargs), device_type
        given = {at: x for at, x in by_place(args, kwargs).items() if isinstance(x, Tensor)}
        self.places, self._given, self._stacked = [*given], [*given.values()], stacked(module)
        self._sizes = [n for each in self._stacked for n in each.shape]
        self.guards = Guards()
        """They say which calls are like this one."""
        self.trace: RoutedTrace | None = None
        """The latest for the usual choice of ids."""
        self.example: list[Any] = []
        """The core's inputs for one token, with no memory."""

    def plan(self) -> Match:
        """Raises `Mismatch` if there is none."""
        self._check_arguments()
        self._guard_shapes()
        self.trace = trace = self._traced(_skewed)
        if trace.chosen:
            self._sizes.append(trace.chosen)
            self.trace = trace = self._traced(_skewed)
        if (match := self._match(trace)) is None:
            raise Mismatch("its values are not those of stacked experts")
        others = [self._traced(_skewed, least=5), self._traced(_among_the_last)]
        is_given_ids = len(self._given) > 1
        if is_given_ids and _RACES.isdisjoint(trace.tape.names()):
            others.append(self._traced(lambda count, shape: _skewed(count, shape) * 0))
        if any(self._match(each) != match for each in others):
            raise Mismatch("it does not treat every choice of experts alike")
        vocabulary.check_unreplaced(code.words(formula.experts))
        # transformers' own implementations are given a weight of 0 with an id that is out of range.
        return self._with_strays(match) if is_given_ids and not trace.is_transformers else match

    def _check_arguments(self) -> None:
        given = self._given
        ids = [each for each in given if each.dtype in (torch.int32, torch.int64)]
        is_alike = all(each.ndim > 1 and each.shape[:-1] == given[0].shape[:-1] for each in given)
        if not ((len(given), len(ids)) in ((1, 0), (3, 1)) and is_alike and given[0].numel()):
            raise Mismatch(OTHER_ARGUMENTS)
        if len(self._stacked) < 2:
            raise Mismatch("its weights are not in two stacks")
        self._sizes += [each.shape[-1] for each in ids]

    def _guard_shapes(self) -> None:
        """Requires the same widths, and leading sizes that are both 1 or both more."""
        guards = self.guards
        sources = [f"{'args' if type(at) is int else 'kwargs'}[{at!r}]" for at in self.places]
        first = guards.unpack(f"{sources[0]}.shape", self._given[0].ndim)
        for source, tensor in zip(sources, self._given, strict=True):
            *leading, width = guards.unpack(f"{source}.shape", tensor.ndim)
            guards.require(f"{width} == {tensor.shape[-1]}")
            for name, known, size in zip(leading, first, tensor.shape, strict=False):
                own = f"{name} > 1" if size > 1 else f"{name} == 1"
                guards.require(own if name == known else f"{name} == {known}")

    def _traced(self, choice: Choice, least: int = 3) -> RoutedTrace:
        miniature = Miniature.of(self._sizes, self._given[0].shape[:-1], least)
        choose = functools.partial(choice, miniature.size(len(self._stacked[0])))
        trace = RoutedTrace(miniature, self._given, choose, self.guards, self._device_type)
        trace.run(*self._call)
        return trace

    def _match(self, trace: RoutedTrace, strays: Strays = "skipped") -> Match | None:
        if trace.tape.refusal:
            raise Mismatch(trace.tape.refusal)
        if len(trace.tape.of_kind(Kind.ARGUMENT)) != len(self._given):
            raise Mismatch("it ignores one of its tensors")
        search = Search(trace)
        if (core := search.core(strays)) is None:
            return None
        frame = Frame.of(trace, core, actions := outside(trace.tape, core))
        search.check_frame(core, actions)
        self.example = _example(trace, core)
        return Match(frame, core.plan)

    def _with_strays(self, match: Match) -> Match:
        traces = (self._traced(functools.partial(_astray, each)) for each in (-2, -1, 0, 1, 99))
        finished = [each for each in traces if not each.tape.has_raised]
        defined = [x for x in finished if x.tape.refusal or not Search(x).is_undefined()]
        for way in get_args(Strays):
            wanted = match._replace(plan=match.plan._replace(strays=way))
            if all(self._match(each, way) == wanted for each in defined):
                return wanted
        raise Mismatch("it has its own way with an id that is out of range")


def _skewed(count: int, shape: Sequence[int]) -> Tensor:
    """Each token chooses different experts, and every token chooses the first."""
    draw = functools.partial(torch.rand, generator=torch.Generator().manual_seed(0), device="cpu")
    scores = draw(*shape[:-1], max(count, shape[-1]))
    scores[..., 0] = 1
    return (scores.topk(shape[-1]).indices % count).gather(-1, draw(shape).argsort())


def _among_the_last(count: int, shape: Sequence[int]) -> Tensor:
    """All the tokens make the same choices in the same order, so other experts have none."""
    return (count - 1 - torch.arange(shape[-1], device="cpu")).remainder(count).expand(shape)


def _astray(offset: int, count: int, shape: Sequence[int]) -> Tensor:
    """Each token has an id that is negative, or this far past the last. One has no other."""
    ids, stray = _skewed(count, shape), offset if offset < 0 else count + offset
    ids.view(-1, shape[-1])[1:2] = stray
    return ids.where(ids != 0, stray)


def _example(trace: RoutedTrace, core: Core) -> list[Any]:
    up, *others = (trace.held.get(each) for each in core.inputs[3:])
    assert up is not None
    x, weights = up.new_empty(1, up.shape[1 if core.plan.transposed[0] else 2]), up.new_empty(1, 1)
    return [x, weights.long(), weights, up, *others]
