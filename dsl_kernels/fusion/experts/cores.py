"""Finds the part of a tape that the op computes: its *core*.

Its result must be the op's in float64, for inputs small and large enough to meet any `clamp`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels.fusion.experts.plan import Plan, Strays
from dsl_kernels.fusion.experts.tracing import CLAMPS, OF_ROUTERS, RoutedTrace
from dsl_kernels.fusion.probing import are_equal, constants_in
from dsl_kernels.fusion.routines.tracing import viewed
from dsl_kernels.fusion.symbols import Tried
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, actions_in
from dsl_kernels.ops.experts import formula
from dsl_kernels.policy.experts import ACTIVATIONS

_PRODUCTS = {"linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "grouped_mm", "einsum"}
_GATES = {1.0: ["none"], 2.0: ["halves", "interleaved"]}
"""By the activation's inputs for each of its results."""
_BOTH_WAYS = [*itertools.product((False, True), repeat=2)]
_SCALES = 1.0, 1e-3, 30.0, 1e5, 1e30


class Core(NamedTuple):
    inputs: tuple[Any, ...]
    """x, the ids, the router's weights, up, down, and their biases or None."""
    result: Action
    plan: Plan


class Search:
    def __init__(self, trace: RoutedTrace) -> None:
        self._trace, self._tape = trace, trace.tape
        self._samples: dict[Any, tuple[dict[Action, Tensor], Tensor]] = {}
        held = self._tape.of_kind(Kind.HELD)
        self._stacks = [each for each in held if len(each.result.shape) == 3]
        if len(self._stacks) != 2:
            raise Mismatch("its weights are not in two stacks")

    def core(self, strays: Strays = "skipped") -> Core | None:
        """The largest. Every action that it takes the place of must have the op's gradients."""
        for x, ids, weights, result in self._ends():
            actions = self._tape.between([x, ids, weights], [result])
            if all(map(_is_plain, actions)):
                for parameters, plan in self._plans(x, actions):
                    core = Core(
                        (x, ids, weights, *parameters), result, plan._replace(strays=strays)
                    )
                    if all(self._agrees(core, scale) for scale in _SCALES):
                        return core._replace(plan=self._as_traced(core, actions))
        return None

    def is_undefined(self) -> bool:
        """Whether the results have memory that was never written."""
        values = self._values(self._drawn([], 1.0), self._tape.actions)
        return any(values[each].isnan().any() for each in actions_in(self._tape.result))

    def check_frame(self, core: Core, outside: Sequence[Action]) -> None:
        """Raises `Mismatch` unless these actions give the tape's results, given the core's."""
        drawn = self._drawn([], 1.0)
        whole = self._values(drawn, self._tape.actions)
        result = self._values(drawn, self._until(core.result))[core.result]
        framed = self._values(drawn | {core.result: result}, outside)
        if not all(torch.equal(whole[x], framed[x]) for x in actions_in(self._tape.result)):
            raise Mismatch("it writes through a view")
        for action in self._tape.of_kind(Kind.ARGUMENT, Kind.HELD):
            if not torch.equal(whole[action], drawn[action]):
                raise Mismatch("it overwrites an input")

    def _ends(self) -> Iterator[tuple[Action, ...]]:
        """The actions that could be x, the ids, the weights and the result."""
        tape, ((ids, values),) = self._tape, self._trace.ids.items()
        tokens, mixed = values.numel() // values.shape[-1], tape.after(self._stacks)
        floats = [x for x in tape.actions if x.result and x.result.dtype.is_floating_point]
        rows = [x for x in floats if math.prod(x.result.shape[:-1]) == tokens and x.result.shape]
        inputs = [*filter((tape.after(tape.arguments) - mixed).__contains__, rows)]
        done = [each for each in reversed(rows) if each in mixed]
        for result, x, weights in itertools.product(done, inputs, inputs):
            widths = [each.result.shape[-1] for each in (result, x, weights)]
            if widths[0] == widths[1] and widths[2] == values.shape[-1] and x is not weights:
                yield x, ids, weights, result

    def _plans(self, x: Action, actions: Sequence[Action]) -> Iterator[tuple[Any, Plan]]:
        """Every way in which the tensors that these actions read could be the op's parameters."""
        given = [each for each in actions if each.kind in (Kind.HELD, Kind.ARGUMENT)]
        biases = [each for each in given if each not in self._stacks]
        if len(given) != len(biases) + 2 or len(biases) > 2:
            return
        orders = _orders(self._stacks), _orders([*biases, None, None][:2])
        for pair, own, transposed in itertools.product(*orders, _BOTH_WAYS):
            up, down = sides = [*map(_with_outputs_first, pair, transposed)]
            fits = [
                up[0] == down[0] and up[2] == down[1] == x.result.shape[-1],
                *(b is None or b.result.shape == w[:2] for b, w in zip(own, sides, strict=True)),
            ]
            for form in _forms(actions, _GATES.get(up[1] / down[2], ())) if all(fits) else ():
                yield (*pair, *own), Plan(transposed, form)

    def _agrees(self, core: Core, scale: float) -> bool:
        if (key := (*core.inputs[:3], core.result, scale)) not in self._samples:
            drawn = self._drawn(core.inputs[:3], scale)
            self._samples[key] = drawn, self._values(drawn, self._until(core.result))[core.result]
        drawn, theirs = self._samples[key]
        ours = core.plan.serve(formula.results, *map(drawn.get, core.inputs))
        return are_equal(theirs.reshape(ours.shape), ours)

    def _drawn(self, more: Sequence[Action], scale: float) -> dict[Action, Tensor]:
        """Random floats for the tape's inputs and for these actions, and the ids."""
        generator = torch.Generator().manual_seed(0)
        options: Any = {"generator": generator, "dtype": torch.float64, "device": "cpu"}
        actions = *self._tape.of_kind(Kind.ARGUMENT, Kind.HELD), *more
        return {
            x: scale * torch.randn(x.result.shape, **options) for x in actions
        } | self._trace.ids

    def _values(
        self, given: Mapping[Action, Tensor], actions: Sequence[Action]
    ) -> dict[Action, Any]:
        return self._trace.values({key: each.clone() for key, each in given.items()}, actions)

    def _until(self, last: Action) -> list[Action]:
        return self._tape.actions[: self._tape.actions.index(last) + 1]

    def _as_traced(self, core: Core, actions: Sequence[Action]) -> Plan:
        """The plan, with the dtypes that the code has, and with what its backward keeps."""
        products = self._tape.after(self._stacks).intersection(actions)
        products = {each for each in products if each.name in _PRODUCTS}
        if len(dtypes := {each.result.dtype for each in products}) != 1:
            raise Mismatch("its products do not have one dtype")
        if not core.result.result.is_contiguous:
            raise Mismatch("its result is not contiguous")
        (dtype,), kept = dtypes, {viewed(x) for each in products for x in each.operands}
        are_kept = all(each in kept or each.result.dtype != dtype for each in self._stacks)
        return core.plan._replace(
            product_dtype=dtype,
            result_dtype=core.result.result.dtype,
            keeps_weights=are_kept or self._trace.is_transformers,
        )


def _is_plain(action: Action) -> bool:
    """A size that is a factor, or a bound, would be another number in the real layer."""
    is_float = action.result and action.result.dtype.is_floating_point
    is_computing = is_float and (action.kind is Kind.ANALYTIC or action.name in CLAMPS)
    has_size = any(isinstance(each, Tried) for each in action.leaves)
    return action.name not in OF_ROUTERS and not (is_computing and has_size)


def _orders(pair: Sequence[Any]) -> list[Any]:
    return [*dict.fromkeys(itertools.permutations(pair))]


def _with_outputs_first(stack: Action, is_transposed: bool) -> tuple[int, ...]:
    experts, *sides = stack.result.shape
    return experts, *sides[:: -1 if is_transposed else 1]


def _forms(
    actions: Sequence[Action], gates: Sequence[str]
) -> Iterator[tuple[str, str, float, float]]:
    usual = formula.Arguments._field_defaults
    clamps = [x for x in actions if x.name in CLAMPS]
    bounds = (n for x in clamps if x.result.dtype.is_floating_point for n in x.leaves)
    limits = {float(n) for n in bounds if type(n) in (int, float) and 0 < n < math.inf}
    for gate, name in itertools.product(gates, ACTIVATIONS):
        if name != "clamped":
            yield name, gate, usual["alpha"], usual["limit"]
        elif gate != "none":
            for alpha, limit in itertools.product([1.0, *constants_in(actions)], limits):
                yield name, gate, alpha, limit
