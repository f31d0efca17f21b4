"""Traces an op's policy ahead of time, over the sizes that a packaged call may have.

The native hook asks Python when it meets a size that is in none of its brackets. A package cannot,
so its brackets are found at build time. A bracket is correct for every size that passes its steps,
including sizes that were never sampled.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.runtime import signals
from dsl_kernels.runtime.dispatch import checking, devices, profiles
from dsl_kernels.runtime.graphs.sites import Site, SiteNumber, SiteTensor
from dsl_kernels.runtime.native.launches import Encoding, needs_python
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.packages.sizes import Sizes
from dsl_kernels.runtime.records.traced_calls import TracedTensor
from dsl_kernels.runtime.records.tracing import ARITHMETIC, REQUIREMENTS, Operation, Trace, exact
from dsl_kernels.runtime.settings import Environment, Switch

NO_RECORD = Decline("the op has no launch record for this call")
NEEDS_COPY = Decline("an input's strides or alignment would need a copy")
NEEDS_BACKWARD = Decline("the call needs a backward kernel, as with dropout in training")

MOST_BRACKETS = 4096
MOST_TRIES = 128
"""The most brackets that one call tries in turn.

A policy that needs a size's exact value makes a chain of brackets, one per value.
"""

DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
"""An allocating move names its scalar type by an index into this list."""

Step = tuple[int, int, int]


@dataclass(frozen=True)
class Launch:
    spec: Spec
    moves: list[tuple[int, int]]


@dataclass(eq=False)
class Bracket:
    """One path through the policy. Paths form a tree, as in `native/brackets.h`."""

    steps: list[Step]
    answer: Launch | Decline
    first_own_step: int = 0
    otherwise: dict[int, Bracket] = field(default_factory=dict)
    """The next bracket to try, by the index of the step that failed."""


class Tree:
    def __init__(self, batches: Iterable[Tensor], trace: Callable[[list[int]], Bracket]) -> None:
        self.brackets: list[Bracket] = []
        self._trace = trace
        for runs in batches:
            if runs.numel():
                self._cover(runs)

    @property
    def specs(self) -> list[Spec]:
        answers = (bracket.answer for bracket in self.brackets)
        return list(dict.fromkeys(each.spec for each in answers if isinstance(each, Launch)))

    @property
    def reasons(self) -> list[str]:
        answers = (bracket.answer for bracket in self.brackets)
        return list(dict.fromkeys(each.reason for each in answers if isinstance(each, Decline)))

    def _cover(self, runs: Tensor) -> None:
        """Send the runs down the tree. Where some reach no bracket, trace one to add a bracket."""
        waiting = deque([(self.brackets[0] if self.brackets else self._add(runs, []), runs, 1)])
        while waiting:
            bracket, runs, tries = waiting.popleft()
            for place, failed in _failures(bracket.steps, runs):
                if place < bracket.first_own_step:  # only where 64 bits have overflowed
                    continue
                has_room = len(self.brackets) < MOST_BRACKETS and tries < MOST_TRIES
                if has_room and place not in bracket.otherwise:
                    bracket.otherwise[place] = self._add(failed, bracket.steps[:place])
                if place in bracket.otherwise:
                    waiting.append((bracket.otherwise[place], failed, tries + 1))

    def _add(self, runs: Tensor, passed: Sequence[Step]) -> Bracket:
        bracket = self._trace(runs[:, 0].tolist())
        pairs = zip(passed, bracket.steps, strict=False)
        bracket.first_own_step = len(list(itertools.takewhile(lambda x: x[0] == x[1], pairs)))
        self.brackets.append(bracket)
        return bracket


def _failures(steps: Sequence[Step], runs: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each requirement that is the first to fail for some of the runs, with those runs."""
    # Most numbers are the same in every run, and arithmetic on a plain integer is far quicker.
    are_same = (runs == runs[:, :1]).all(dim=1).tolist()
    registers = [int(row[0]) if same else row for row, same in zip(runs, are_same, strict=True)]
    is_left = torch.ones_like(runs[0], dtype=torch.bool)
    for place, (operation, left, right) in enumerate(steps):
        if operation == Operation.CONSTANT:
            registers.append(left)
        elif operation in ARITHMETIC:
            registers.append(_compute(operation, registers[left], registers[right]))
        else:
            registers.append(0)
            holds = REQUIREMENTS[operation](registers[left], registers[right])
            if holds is not True and (fails := is_left > holds).any():
                yield place, runs[:, fails]
                is_left ^= fails
                if not is_left.any():
                    return


def _compute(operation: int, left: Any, right: Any) -> Any:
    """One arithmetic step, for all runs at once.

    An undefined result, such as a division by zero in a run that has already failed, may be
    anything.
    """
    if operation == Operation.BIT_LENGTH and isinstance(left, Tensor):
        return left.double().frexp().exponent.long()
    if operation in (Operation.DIVIDE, Operation.REMAINDER):
        right = right + (right == 0)
    elif operation in (Operation.SHIFT_LEFT, Operation.SHIFT_RIGHT):
        right = abs(right)
    return ARITHMETIC[operation](left, right)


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
            record = op.launch_record(spec, call, device, *args, **kwargs) or NO_RECORD
        if isinstance(record, Decline):
            return record
        if len(record.results) != len(dim_orders) or None in record.results:
            return NO_RECORD
        encoding = Encoding(record, trace, DTYPES.index)
        if needs_python(record) or any(kind for kind, _, _ in encoding.origins()):
            return NEEDS_COPY
        compiling = environment._replace(jit=True)  # A package's kernels are built in any case.
        why = checking.objection([(op, spec)], None, device, compiling, Switch())
        return why or Launch(spec, encoding.moves())

    def bracket(numbers: list[int]) -> Bracket:
        trace = Trace(numbers)
        try:
            found = answer(trace)
        except Exception as error:
            signals.reraise_if_from_handler(error)
            found = Decline(f"the op raised {error!r} on traced sizes")
        return Bracket(list(trace.steps), found)

    with torch.no_grad(), torch.autocast(op.device, enabled=False), torch.device("cpu"):
        return Tree(sizes.runs(), bracket)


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
        pairs = zip(value.shape, inputs, strict=False)
        shape = [size if isinstance(given, SiteNumber) else exact(size) for given, size in pairs]
        strides = [next(inputs) for _ in value.strides]
        return TracedTensor(value, [*shape, *strides], next(places), offset=next(inputs))

    return map_aggregate((site.args, site.kwargs), stand_in)
