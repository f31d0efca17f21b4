"""Traces an op's policy ahead of time, over the sizes that a packaged call may have.

The native hook asks Python when it meets a size that is in none of its rungs. A package cannot, so
its rungs are found now. Each is right for every size that passes its steps, tried or not.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx.node import map_aggregate

from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime import devices, profiles, signals
from dsl_kernels.runtime.graphs.sites import Site, SiteNumber, SiteTensor
from dsl_kernels.runtime.native.launches import NativeLaunch
from dsl_kernels.runtime.native.traced_calls import TracedTensor
from dsl_kernels.runtime.native.tracing import ARITHMETIC, REQUIREMENTS, Operation, Trace, exact
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.packages.sizes import Sizes
from dsl_kernels.runtime.settings import Environment

NO_RECORD = Decline("the op has no launch record for this call")
NEEDS_BACKWARD = Decline("the call is one of training, as with dropout")

MOST_RUNGS = 4096
_ENOUGH_IN_A_ROW = 4000
"""Random sizes are drawn until so many have found no new rung."""

DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
"""A move names a scalar type by its place here."""

Step = tuple[int, int, int]


@dataclass(frozen=True)
class Launch:
    spec: Spec
    moves: list[tuple[int, int]]


@dataclass(eq=False)
class Rung:
    """One path through the policy. Paths form a tree, as in `native/rungs.h`."""

    steps: list[Step]
    answer: Launch | Decline
    first_own_step: int = 0
    otherwise: dict[int, Rung] = field(default_factory=dict)
    """The next to try, by the step that failed."""


class Tree:
    def __init__(self, sizes: Sizes, trace: Callable[[list[int]], Rung]) -> None:
        self.rungs = [trace(sizes.example())]
        known = 0
        for numbers in sizes.others():
            last, failed = self.descend(numbers) if numbers else (self.rungs[0], None)
            if numbers and failed is not None:
                rung = last.otherwise[failed] = trace(numbers)
                pairs = zip(last.steps[:failed], rung.steps, strict=False)
                rung.first_own_step = len(list(itertools.takewhile(lambda x: x[0] == x[1], pairs)))
                self.rungs.append(rung)
            known = known + 1 if failed is None else 0
            is_enough = known == _ENOUGH_IN_A_ROW and not sizes.can_be_listed
            if is_enough or len(self.rungs) == MOST_RUNGS:
                break

    @property
    def specs(self) -> list[Spec]:
        answers = (rung.answer for rung in self.rungs)
        return list(dict.fromkeys(each.spec for each in answers if isinstance(each, Launch)))

    @property
    def reasons(self) -> list[str]:
        answers = (rung.answer for rung in self.rungs)
        return list(dict.fromkeys(each.reason for each in answers if isinstance(each, Decline)))

    def descend(self, numbers: list[int]) -> tuple[Rung, int | None]:
        """The last rung that these numbers try, and the step that fails there if one does."""
        rung, registers = self.rungs[0], list(numbers)
        while True:
            del registers[len(numbers) + rung.first_own_step :]
            if _run(rung.steps[rung.first_own_step :], registers):
                return rung, None
            if (failed := len(registers) - len(numbers)) not in rung.otherwise:
                return rung, failed
            rung = rung.otherwise[failed]


def _run(steps: Sequence[Step], registers: list[int]) -> bool:
    """Add a register for each step, up to the first that fails."""
    try:
        for operation, left, right in steps:
            if operation == Operation.CONSTANT:
                registers.append(left)
            elif function := ARITHMETIC.get(operation):
                registers.append(function(registers[left], registers[right]))
            elif REQUIREMENTS[operation](registers[left], registers[right]):
                registers.append(0)
            else:
                return False
    except (ArithmeticError, ValueError):
        return False
    return True


def explore(op: Op, site: Site, dim_orders: Sequence[Sequence[int]], sizes: Sizes) -> Tree:
    environment, device = Environment.read(), sizes.tensors[0].device

    def answer(trace: Trace) -> Launch | Decline:
        assert op.packaged and op.launch_record
        args, kwargs = _stand_ins(site, sizes, trace)
        if isinstance(call := op.describe(*args, **kwargs), Decline):
            return call
        if isinstance(card := devices.card(device), Decline):
            return card
        if isinstance(kernels := profiles.kernels(op, call, card, environment), Decline):
            return kernels
        (owner, traced), *backward = kernels
        if backward or owner is not op:
            return NEEDS_BACKWARD
        spec = Spec.of(op.name, traced.dtype, traced.arch, **{k: exact(v) for k, v in traced.rung})
        if op.packaged.record:
            record = op.packaged.record(dim_orders, spec, call, device, *args, **kwargs)
        else:
            record = op.launch_record(spec, call, device, *args, **kwargs)
        if record is None:
            return NO_RECORD
        return Launch(spec, NativeLaunch(record, None, device).moves(trace, DTYPES.index))

    def rung(numbers: list[int]) -> Rung:
        trace = Trace(numbers)
        try:
            found = answer(trace)
        except Exception as error:
            signals.reraise_if_from_handler(error)
            found = Decline(f"the op raised {error!r} on traced sizes")
        return Rung(list(trace.steps), found)

    with torch.no_grad(), torch.autocast(op.device, enabled=False):
        return Tree(sizes, rung)


def _stand_ins(site: Site, sizes: Sizes, trace: Trace) -> Any:
    """The call's arguments, with the trace's inputs as their numbers."""
    inputs, places = iter(trace.inputs), itertools.count()
    integers = iter(trace.inputs[len(trace.inputs) - len(sizes.integers) :])

    def stand_in(value: Any) -> Any:
        if isinstance(value, SiteNumber):
            return next(integers)
        if not isinstance(value, SiteTensor):
            return value
        # A static size is checked once, and then costs no more steps.
        shape = [next(inputs) if isinstance(n, SiteNumber) else exact(next(inputs)) for n in value.shape]
        strides = [next(inputs) for _ in value.strides]
        return TracedTensor(value, [*shape, *strides], next(places), misalignment=next(inputs))

    return map_aggregate((site.args, site.kwargs), stand_in)
