"""Finds out whether the op computes what a method does, for calls like a given one.

The method is traced for several choices of ids, and on two miniatures. Each tape's values must be
the op's in float64, on inputs small and large enough to meet any `clamp`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

import torch
from torch import Tensor, nn

from dsl_kernels.fusion import code, vocabulary
from dsl_kernels.fusion.experts.miniature import Miniature, stacked
from dsl_kernels.fusion.experts.plan import Plan, Strays
from dsl_kernels.fusion.experts.tracing import CLAMPS, RoutedTrace
from dsl_kernels.fusion.guards import Guards
from dsl_kernels.fusion.probing import are_equal, constants_in
from dsl_kernels.fusion.routines.readings import by_place
from dsl_kernels.fusion.routines.routine import Place
from dsl_kernels.fusion.routines.tracing import viewed
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, Tape
from dsl_kernels.ops.experts import formula
from dsl_kernels.policy.experts import ACTIVATIONS

OTHER_ARGUMENTS = "it is not given the tokens, their experts and their weights alone"
_OTHER_VALUES = "its values are not those of stacked experts"
_PRODUCTS = {"linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "grouped_mm", "einsum"}
_RACES = {"setitem", "scatter", "index_put", "index_copy"}
"""With an expert that a token names twice, two writes of these would race."""
_GATES = {1.0: ["none"], 2.0: ["halves", "interleaved"]}
"""By the activation's inputs for each of its results."""
_SCALES = 1.0, 1e-3, 30.0, 1e5, 1e30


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
        self._places, self._given, self._stacked = [*given], [*given.values()], stacked(module)
        self.guards = Guards()
        """They say which calls are like this one."""
        self.trace: RoutedTrace | None = None
        """The first."""

    def plan(self) -> Plan:
        """Raises `Mismatch` if there is none."""
        self._ids = ids = self._the_ids()
        self._experts = len(self._stacked[0])
        self._guard_shapes()
        sizes = [n for each in self._stacked for n in each.shape] + [ids.shape[-1]]
        first, second = (Miniature.of(sizes, ids.shape[:-1], least) for least in (3, 5))
        skewed = self._skewed(first)
        trace = self._traced(first, skewed)
        values = _Values(trace)
        if (plan := next(filter(values.agree_with, _plans(trace.tape)), None)) is None:
            raise Mismatch(_OTHER_VALUES)
        last = first.size(self._experts) - 1
        others = [(second, self._skewed(second)), (first, last - skewed.argsort().argsort())]
        if _RACES.isdisjoint(trace.tape.names()):
            others.append((first, torch.full_like(skewed, last)))
        if not all(_Values(self._traced(*each)).agree_with(plan) for each in others):
            raise Mismatch("it does not treat every choice of experts alike")
        vocabulary.check_unreplaced(code.words(formula.experts))
        return _as_traced(self._with_strays(plan, first, skewed), trace.tape)

    def places(self, plan: Plan) -> tuple[Place | None, ...]:
        """The call's place for each of the first three tensors, and the names of the others."""
        tape = self.trace.tape if self.trace else Tape()
        names: dict[Any, Place] = {each.source: each.name for each in tape.of_kind(Kind.HELD)}
        passed = (each.source for each in tape.arguments)
        return tuple(map((names | dict(zip(passed, self._places, strict=True))).get, plan.sources))

    def _the_ids(self) -> Tensor:
        given = self._given
        ids = [each for each in given if each.dtype in (torch.int32, torch.int64)]
        is_alike = all(each.ndim > 1 and each.shape[:-1] == given[0].shape[:-1] for each in given)
        if not (len(given) == 3 and len(ids) == 1 and is_alike and ids[0].numel()):
            raise Mismatch(OTHER_ARGUMENTS)
        if len(self._stacked) < 2:
            raise Mismatch("its weights are not its own, in two stacks")
        return ids[0]

    def _guard_shapes(self) -> None:
        """Requires the same widths, and leading sizes that are both 1 or both more."""
        guards = self.guards
        sources = [f"{'args' if type(at) is int else 'kwargs'}[{at!r}]" for at in self._places]
        first = guards.unpack(f"{sources[0]}.shape", self._ids.ndim)
        for source, tensor in zip(sources, self._given, strict=True):
            *leading, width = guards.unpack(f"{source}.shape", tensor.ndim)
            guards.require(f"{width} == {tensor.shape[-1]}")
            for name, known, size in zip(leading, first, tensor.shape, strict=False):
                own = f"{name} > 1" if size > 1 else f"{name} == 1"
                guards.require(own if name == known else f"{name} == {known}")

    def _skewed(self, miniature: Miniature) -> Tensor:
        """Each token chooses different experts, and every token chooses one and the same."""
        experts, shape = miniature.size(self._experts), miniature.of_call(self._ids)
        draw = functools.partial(
            torch.rand, generator=torch.Generator().manual_seed(0), device="cpu"
        )
        scores = draw(*shape[:-1], max(experts, shape[-1]))
        scores[..., 0] = 1
        ids = scores.topk(shape[-1]).indices % experts
        return ids.gather(-1, draw(shape).argsort())

    def _traced(self, miniature: Miniature, ids: Tensor, *, may_raise: bool = False) -> RoutedTrace:
        trace = RoutedTrace(miniature, self._given, ids, self.guards, self._device_type)
        trace.run(*self._call)
        self.trace = self.trace or trace
        if trace.tape.refusal and not (may_raise and trace.has_raised):
            raise Mismatch(trace.tape.refusal)
        return trace

    def _with_strays(self, plan: Plan, miniature: Miniature, ids: Tensor) -> Plan:
        """transformers' own implementations are given a weight of 0 with any such id."""
        if self.trace and self.trace.tape.has_substitutes:
            return plan
        strays = (ids.where(ids != 0, each) for each in (-1, miniature.size(self._experts)))
        traces = [self._traced(miniature, each, may_raise=True) for each in strays]
        values = [_Values(each) for each in traces if not each.has_raised]
        for way in get_args(Strays):
            if all(each.agree_with(plan._replace(strays=way)) for each in values):
                return plan._replace(strays=way)
        raise Mismatch("it has its own way with an id that is out of range")


class _Values:
    """A tape's results, for random floats of each scale."""

    def __init__(self, trace: RoutedTrace) -> None:
        self._trace, self._samples = trace, dict[float, tuple[dict[Any, Tensor], Tensor]]()

    def agree_with(self, plan: Plan) -> bool:
        for scale in _SCALES:
            inputs, theirs = self._samples.get(scale) or self._sample(scale)
            given: Any = [inputs.get(source) for source in plan.sources]
            if {*inputs} != {*plan.sources} - {"None"}:
                return False
            if not are_equal(theirs, plan.serve(formula.results, *given)):
                return False
        return True

    def _sample(self, scale: float) -> tuple[dict[Any, Tensor], Tensor]:
        trace, generator = self._trace, torch.Generator().manual_seed(0)
        options: Any = {"generator": generator, "dtype": torch.float64, "device": "cpu"}
        inputs = {
            each: scale * torch.randn(each.result.shape, **options)
            if each.result.dtype.is_floating_point
            else trace.ids.to(each.result.dtype)
            for each in trace.tape.of_kind(Kind.ARGUMENT, Kind.HELD)
        }
        copies = {action: each.clone() for action, each in inputs.items()}
        (result,) = trace.results(copies)
        if not all(map(torch.equal, inputs.values(), copies.values())):
            raise Mismatch("it overwrites an input")
        by_source = {action.source: each for action, each in inputs.items()}
        return self._samples.setdefault(scale, (by_source, result))


def _plans(tape: Tape) -> Iterator[Plan]:
    """Every way in which the tape's tensors could be the op's."""
    held, given = tape.of_kind(Kind.HELD), tape.of_kind(Kind.ARGUMENT)
    stacks, biases = ([x for x in held if len(x.result.shape) == rank] for rank in (3, 2))
    if len(stacks) > 2:
        raise Mismatch("its weights are in more than two stacks")
    floats = [each for each in given if each.result.dtype.is_floating_point]
    if (len(stacks), len(floats), len(given)) != (2, 2, 3) or len(biases) > 2:
        raise Mismatch("it has another input")
    (ids,), spare = {*given} - {*floats}, [*biases, None, None][:2]
    orders: Any = (dict.fromkeys(itertools.permutations(each)) for each in (floats, stacks, spare))
    for (x, weights), pair, own in itertools.product(*orders):
        sources = tuple(str(each and each.source) for each in (x, ids, weights, *pair, *own))
        for transposed in itertools.product((False, True), repeat=2):
            up, down = sides = [*map(_with_outputs_first, pair, transposed)]
            fits = [
                weights.result.shape == ids.result.shape,
                up[0] == down[0] and up[2] == down[1] == x.result.shape[-1],
                *(b is None or b.result.shape == w[:2] for b, w in zip(own, sides, strict=True)),
            ]
            if all(fits):
                forms = _forms(tape, _GATES.get(up[1] / down[2], ()))
                yield from (Plan(sources, transposed, form) for form in forms)


def _with_outputs_first(stack: Action, is_transposed: bool) -> tuple[int, ...]:
    experts, *sides = stack.result.shape
    return experts, *sides[:: -1 if is_transposed else 1]


def _forms(tape: Tape, gates: Sequence[str]) -> Iterator[tuple[str, str, float, float]]:
    usual = formula.Arguments._field_defaults
    clamps = [x for x in tape.actions if x.name in CLAMPS]
    bounds = (n for x in clamps if x.result.dtype.is_floating_point for n in x.leaves)
    limits = {float(n) for n in bounds if type(n) in (int, float) and 0 < n < math.inf}
    for gate, name in itertools.product(gates, ACTIVATIONS):
        if name != "clamped":
            yield name, gate, usual["alpha"], usual["limit"]
        elif gate != "none":
            for alpha, limit in itertools.product([1.0, *constants_in(tape.actions)], limits):
                yield name, gate, alpha, limit


def _as_traced(plan: Plan, tape: Tape) -> Plan:
    """The plan, with the dtypes that the code has, and with what its backward keeps."""
    weights = [each for each in tape.of_kind(Kind.HELD) if len(each.result.shape) == 3]
    products = [each for each in tape.actions if each.name in _PRODUCTS]
    products = [*tape.after(weights).intersection(products)]
    if len(dtypes := {each.result.dtype for each in products}) != 1:
        raise Mismatch("its products do not have one dtype")
    if not tape.result.result.is_contiguous:
        raise Mismatch("its result is not contiguous")
    (dtype,), kept = dtypes, {viewed(x) for each in products for x in each.operands}
    is_safe = tape.has_substitutes or all(x in kept or x.result.dtype != dtype for x in weights)
    result_dtype = tape.result.result.dtype
    return plan._replace(product_dtype=dtype, result_dtype=result_dtype, keeps_weights=is_safe)
