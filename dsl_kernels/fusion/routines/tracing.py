"""Traces a function at sizes of our choosing, and evaluates that tape in float64."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels.fusion import vocabulary
from dsl_kernels.fusion.batches import Batch, guard_order
from dsl_kernels.fusion.guards import Guards
from dsl_kernels.fusion.patterns import is_stateless
from dsl_kernels.fusion.probing import ANY_STRIDES, SERVED_DTYPES, SMOOTH
from dsl_kernels.fusion.routines.sizes import Watched, builtins_for
from dsl_kernels.fusion.sandbox import Sandbox
from dsl_kernels.fusion.sites import reason_of
from dsl_kernels.fusion.spies import Traced
from dsl_kernels.fusion.tape import (
    Action,
    Kind,
    Layout,
    Mismatch,
    Shape,
    Tape,
    actions_in,
    leaves_of,
)
from dsl_kernels.fusion.tracing import Recorder

_STRUCTURE = """setitem copy pad zeros zeros_like new_zeros empty empty_like new_empty ones eye tril
    triu invert masked_fill cumsum einsum bmm"""
"""These are linear in the data, since no mask can be made of it."""
_CUTS = vocabulary.CUTS | {"setitem", "roll", "tril", "triu"}


class Shapes(Batch):
    """The trial's shape for each tensor, by its `id`.

    `few` are the sizes that may stand for larger ones, other than the length. `exact` are the
    call's own.
    """

    def __init__(
        self, shapes: Mapping[int, tuple[int, ...]], guards: Guards, few: set[int], exact: set[int]
    ) -> None:
        super().__init__(())
        self._guards, self.few, self.exact = guards, few, exact
        self._shapes, self.actions = shapes, dict[int, Action]()

    def shrink(self, action: Action, tensor: Tensor) -> Layout:
        if id(tensor) not in self._shapes:
            raise Mismatch("it has another input")
        if (first := self.actions.setdefault(id(tensor), action)) is not action:
            self._guards.require(f"{action.source} is {first.source}")
            raise Mismatch("it is given one tensor twice")
        return Layout.of(tensor)._replace(shape=self._shapes[id(tensor)])

    def guard(self, action: Action, tensor: Tensor, guards: Guards) -> None:
        """The reading guards the shapes. A result's layout may follow this tensor's."""
        guard_order(str(action.source), action.result.order, tensor, guards)

    def resize(self, tape: Tape, devices: dict[Action, torch.device]) -> None:
        """The tape is true of these sizes only."""


class Trace(Recorder):
    most_actions, unrolls = 5000, True

    def __init__(
        self, words: Iterable[str], shapes: Shapes, guards: Guards, device_type: str | None
    ) -> None:
        """`words` are what the code may call besides smooth arithmetic and views."""
        kinds = {name: kind for name, kind in vocabulary.KINDS.items() if kind in SMOOTH}
        kinds |= dict.fromkeys([*_STRUCTURE.split(), *words], Kind.OTHER)
        super().__init__(shapes, kinds, device_type)
        self.shapes, self.guards = shapes, guards
        self.noted: list[Any] = []
        self.builtins = builtins_for(self.noted)

    def shape(self, traced: Traced) -> Shape:
        few, exact = self.shapes.few, self.shapes.exact
        sizes = self.inspect(traced).shape
        return Shape(
            n if n in exact else Watched.of(n, self.noted, is_length=n not in few) for n in sizes
        )

    def note_hub_layer(self, *args: Any) -> None:
        self.tape.has_substitutes = True

    def sandbox(self) -> Sandbox:
        return Sandbox(self, is_stateless)

    def run(
        self,
        function: Any,
        module: nn.Module | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        tape, sandbox = self.tape, self.sandbox()
        try:
            self.finish(sandbox.run(function, module, args, kwargs, None))
            self.check()
        except Exception as error:
            tape.refusal = reason_of(error, f"tracing it raised {type(error).__name__}")
            tape.has_raised = not isinstance(error, Mismatch)
        sandbox.close()
        read = {each for action in tape.actions for each in action.inputs}
        # A substitute may read an option, such as a scale.
        for number in tape.of_kind(Kind.NUMBER):
            if number in read or (tape.has_substitutes and type(number.result) is float):
                tape.assumed.add(number)
        self.guard_devices()
        self.guard_assumptions()

    def largest_integer(self) -> int:
        """Of those that the code holds or has read. It may change course at that length.

        A float, such as 1e4, counts too, unless it is an op's operand.
        """
        written = (x for each in self.tape.entered for x in _constants(each.__code__))
        cuts = (x for each in self.tape.actions if each.name in _CUTS for x in each.leaves)
        known = leaves_of([*written, *self.guards.constants, *self.noted, *cuts])
        leaves = (x for each in self.tape.actions for x in each.leaves)
        operands = [x.result if type(x) is Action else x for x in leaves]
        floats = {x for x in known if type(x) is float and math.isfinite(x)}
        floats -= {x for x in operands if type(x) is float}
        return int(max(map(abs, [0, *floats, *(x for x in known if type(x) is int)])))

    def mentions(self, keyword: str) -> bool:
        codes = [each.__code__ for each in self.tape.entered]
        names = [x for each in codes for x in (*each.co_varnames, *_constants(each))]
        return keyword in leaves_of(names)

    def results(self, inputs: Mapping[Action, Tensor]) -> list[Tensor]:
        """The tensors that the function returns. It may change the inputs."""
        values = self.values(inputs, self.tape.actions)
        return [values[each] for each in actions_in(self.tape.result)]

    def values(
        self, given: Mapping[Action, Tensor], actions: Iterable[Action]
    ) -> dict[Action, Any]:
        """Runs those of the actions whose values are not given."""
        values = dict(given)

        def look_up(leaf: Any) -> Any:
            if type(leaf) is Action:
                return leaf.result if leaf.kind is Kind.NUMBER else values[leaf]
            return torch.device("cpu") if isinstance(leaf, torch.device) else leaf

        for action in (each for each in actions if each.function and each not in given):
            args, kwargs = action.arguments(look_up)
            if action.kind is Kind.CAST and action.result.dtype.is_floating_point:
                is_copy = action.result.dtype != action.operands[0].result.dtype
                values[action] = args[0].to(torch.float64, copy=is_copy)
                continue
            kwargs = {
                key: torch.float64 if key == "dtype" and x in SERVED_DTYPES else x
                for key, x in kwargs.items()
            }
            value = ANY_STRIDES.get(action.name, action.function)(*args, **kwargs)
            value = args[0] if action.is_in_place else value
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            values[action] = value.double() if is_float else value
        return values

    def check(self) -> None:
        """Raises `Mismatch` if the finished tape's values would prove nothing."""
        tape = self.tape
        if tape.of_kind(Kind.HELD):
            raise Mismatch("it has another input")
        for action in tape.after(tape.arguments):
            if action.result and action.result.dtype not in SERVED_DTYPES:
                raise Mismatch(f"it computes in {action.result.dtype}")
            if action.result and 0 in action.result.shape:
                raise Mismatch("it takes a slice that only larger tensors have")
        items = tape.result if type(tape.result) in (tuple, list) else [tape.result]
        if not 0 < len(actions_in(items)) == sum(type(each) is Action for each in items):
            raise Mismatch("it does not return tensors")


def viewed(action: Action) -> Action:
    """The tensor that this one is a view of."""
    if action.kind is Kind.CAST and action.result == action.operands[0].result:
        is_view = not any(each is True for each in action.leaves)
    elif action.name in vocabulary.CUTS | {"piece"}:
        is_view = len(action.operands) == 1
    else:
        is_view = action.name in vocabulary.AXES - {"flatten"}
    return viewed(action.operands[0]) if is_view else action


def _constants(code: CodeType) -> Iterator[Any]:
    for each in code.co_consts:
        yield from _constants(each) if isinstance(each, CodeType) else [each]
