"""Finds out whether a routine computes what a function does, for calls like a given one.

The function's PyTorch code is traced on a short sequence, which is still longer than any integer
that the code knows. Its values must be the routine's, in float64, there and at other sizes. If a
kernel from elsewhere runs in that code's place, it is called too. It must agree, and it shows what
packing means.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.fusion import code, examples, huggingface, vocabulary
from dsl_kernels.fusion.guards import Guards
from dsl_kernels.fusion.probing import are_equal
from dsl_kernels.fusion.routines.readings import Reading, by_place, readings
from dsl_kernels.fusion.routines.routine import (
    BATCH,
    LENGTH,
    Clues,
    Launch,
    Place,
    Plan,
    Routine,
    Sizes,
)
from dsl_kernels.fusion.routines.tracing import Shapes, Trace
from dsl_kernels.fusion.sites import reason_of
from dsl_kernels.fusion.tape import Action, Layout, Mismatch, actions_in, leaves_of

_SHORTEST, _LONGEST = 11, 1100
_SCALES = 1.0, 1e-3
_SUBSTITUTES_TOLERANCE = 0.03

Tensors = dict[Place, Tensor]


class Trial:
    """`device_type` is None for a guessed call. No substitute is run for one."""

    def __init__(
        self,
        routine: Routine,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        device_type: str | None,
    ) -> None:
        self._routine, self._function, self._device_type = routine, function, device_type
        self._args, self._kwargs, self._given = args, kwargs, by_place(args, kwargs)
        self._traces: dict[Any, Trace] = {}
        self.trace: Trace | None = None
        """The latest."""
        self.guards = Guards()
        """Those of every trace. With the reading's, they say which calls are like this one."""
        self.reading = Reading({}, {})
        self._sizes: Sizes = {}

    def plan(self) -> Plan:
        """Raises `Mismatch` if there is none."""
        reason = "its tensors do not have the formula's shapes"
        for reading in readings(self._routine.roles, self._given):
            self.reading = reading
            trace, reason = self._traced(), "its values are not those of the formula"
            if trace.tape.refusal:
                raise Mismatch(trace.tape.refusal)
            if plan := self._first_that_agrees(trace):
                self._check_at_other_sizes(plan)
                is_substituted = trace.tape.has_substitutes and self._device_type
                return self._as_substituted(plan) if is_substituted else plan
        raise Mismatch(reason)

    def mentions(self, keyword: str) -> bool:
        """Whether the code that was traced has this name for a parameter, or as a string."""
        return any(each.mentions(keyword) for each in self._traces.values())

    def _traced(self) -> Trace:
        length = _SHORTEST
        while True:
            self._sizes = self._small_sizes(2, length)
            self.trace = trace = self._trace_at(self.reading.shapes(self._sizes))
            wanted = 2 * trace.largest_integer() + 3
            if trace.tape.refusal or self._sizes[LENGTH] == 1 or wanted <= length:
                return trace
            if (length := wanted) > _LONGEST:
                raise Mismatch("it may treat a long sequence differently")

    def _small_sizes(self, few: int, length: int) -> Sizes:
        real, free = self.reading.sizes, {BATCH: few, LENGTH: length}
        free = {letter: size if real.get(letter, 1) > 1 else 1 for letter, size in free.items()}
        return real | self._routine.shrink(real, few) | free

    def _check_at_other_sizes(self, plan: Plan) -> None:
        """This length is even, and a multiple of the code's largest integer, such as a chunk's."""
        first = self._sizes
        self._sizes = self._small_sizes(3, math.lcm(2, first[LENGTH] // 2 - 1))
        if self._sizes != first:
            trace = self._trace_at(self.reading.shapes(self._sizes))
            if trace.tape.refusal or self._first_that_agrees(trace) != plan:
                raise Mismatch(trace.tape.refusal or "it depends on the sizes of its tensors")
        self._sizes = first

    def _trace_at(self, shapes: dict[Place, tuple[int, ...]]) -> Trace:
        if (key := tuple(shapes.items())) not in self._traces:
            own = {id(self._given[at]): shape for at, shape in shapes.items()}
            sizes, shrunk = self._sizes, [BATCH, *self._routine.shrink(self._sizes, 2)]
            few = {sizes[letter] for letter in shrunk} - {sizes[LENGTH]}
            by_id = Shapes(own, self.guards, few, {*sizes.values()} - few - {sizes[LENGTH]} | {1})
            words = self._routine.vocabulary
            self._traces[key] = Trace(words, by_id, self.guards, self._device_type)
            self._traces[key].run(self._function, None, self._args, self._kwargs)
        return self._traces[key]

    @torch.no_grad()
    def _first_that_agrees(self, trace: Trace) -> Plan | None:
        roles, results = self.reading.roles, actions_in(trace.tape.result)
        actions: Any = {at: trace.shapes.actions.get(id(self._given[at])) for at in roles}
        if None in actions.values():
            raise Mismatch("it ignores one of its tensors")

        @functools.cache
        def theirs(scale: float) -> list[Tensor]:
            inputs = self._drawn(scale)
            found = trace.results({actions[at]: x for at, x in inputs.items()})
            return [*found, *inputs.values()]

        clues = Clues(trace.tape, {roles[at].name: x for at, x in actions.items()}, self._sizes)
        for form in self._routine.forms(clues):
            ours = functools.partial(self._ours, form, len(results), None)
            if all(_all(are_equal, theirs(x), ours(self._drawn(x))) for x in _SCALES):
                vocabulary.check_unreplaced(code.words(self._routine.op.stock))
                return self._plan(trace, form, results)
        return None

    def _plan(self, trace: Trace, form: Any, results: list[Action]) -> Plan:
        tape, structure = trace.tape, None
        if type(tape.result) is not Action:
            structure = type(tape.result)(... if type(x) is Action else x for x in tape.result)
        # The callers of a function that has a substitute must accept that one's layouts too.
        is_loose = tape.has_substitutes or any(map(huggingface.is_switch, tape.entered))
        orders = None if is_loose else tuple(_order(each.result) for each in results)
        places = tuple((role.name, at) for at, role in self.reading.roles.items())
        dtypes = tuple(each.result.dtype for each in results)
        return Plan(self._routine, places, form, None, structure, dtypes, orders)

    @torch.no_grad()
    def _as_substituted(self, plan: Plan) -> Plan:
        """The plan, with the substitute's dtypes, and with packing if it heeds that."""
        keyword, make = self._routine.packing or (None, None)
        packing = None
        if make and isinstance(real := self._kwargs.get(str(keyword)), Tensor):
            packing = make(self._sizes[LENGTH]).to(real.dtype)
            packing = packing.expand(self._sizes[BATCH], -1) if real.ndim == 2 else packing
        inputs = self._drawn(1.0, like=self._given)
        wide = {at: x.to("cpu", torch.float64) for at, x in inputs.items()}
        found = self._substitute(
            {**inputs, **({str(keyword): packing} if packing is not None else {})}
        )
        dtypes = tuple(each.dtype for each in found)
        theirs = [x.to("cpu", torch.float64) for x in (*found, *inputs.values())]
        for heeded in packing, None:
            copies = {at: x.clone() for at, x in wide.items()}
            if _all(_are_close, theirs, self._ours(plan.form, len(plan.dtypes), heeded, copies)):
                return plan._replace(dtypes=dtypes, packing=None if heeded is None else keyword)
        raise Mismatch("the kernel in its place computes something else")

    def _substitute(self, inputs: Tensors) -> list[Tensor]:
        """Calls the function itself. Any other tensor is one that no kernel can read."""

        def trial_value(place: Place, real: Any) -> Any:
            if not isinstance(real, Tensor):
                return real
            return (
                inputs[place].to(real.device) if place in inputs else torch.empty(0, device="meta")
            )

        args = itertools.starmap(trial_value, enumerate(self._args))
        try:
            result = self._function(
                *args, **{k: trial_value(k, x) for k, x in self._kwargs.items()}
            )
        except Exception as error:
            reason = f"the kernel in its place raised {type(error).__name__} in a trial"
            raise Mismatch(reason_of(error, reason)) from None
        return [each for each in leaves_of(result) if isinstance(each, Tensor)]

    def _ours(self, form: Any, count: int, packing: Tensor | None, inputs: Tensors) -> list[Any]:
        """The results by the op's formula, and then the inputs as it has left them."""
        launch = Launch(self._routine.op.stock, form, [torch.float64] * count, packing)
        tensors = {self.reading.roles[at].name: x for at, x in inputs.items()}
        return [*(self._routine.compute(launch, **tensors) or ())[:count], *inputs.values()]

    def _drawn(self, scale: float, like: Mapping[Place, Any] | None = None) -> Tensors:
        """The same random inputs at each call: in float64 on the CPU, or `like` the real ones."""
        generator, inputs, sizes = torch.Generator().manual_seed(0), Tensors(), self._sizes
        for place, shape in self.reading.shapes(sizes).items():
            role = self.reading.roles[place]
            own = [1 if letter in role.repeats else sizes[letter] for letter in role.dims]
            normal = torch.randn(own, generator=generator, dtype=torch.float64, device="cpu")
            values = role.draw(normal * scale)
            if like:
                layout = Layout.of(like[place])
                order = tuple(dim for dim in layout.order if own[dim] > 1)
                layout = Layout(layout.dtype, tuple(own), order)
                values = examples.zeros(layout, like[place].device).copy_(values)
            inputs[place] = values.expand(shape)
        return inputs


def _order(layout: Layout) -> tuple[int, ...]:
    return *(dim for dim in range(len(layout.shape)) if dim not in layout.order), *layout.order


def _all(test: Callable[[Tensor, Tensor], bool], theirs: list[Tensor], ours: list[Any]) -> bool:
    return len(theirs) == len(ours) and all(map(test, theirs, ours))


def _are_close(theirs: Tensor, ours: Tensor) -> bool:
    is_like = theirs.shape == ours.shape
    return is_like and bool((theirs - ours).norm() <= _SUBSTITUTES_TOLERANCE * ours.norm())
