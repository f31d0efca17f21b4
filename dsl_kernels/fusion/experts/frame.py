"""All that a method does outside its core, such as routing, as steps that run at any size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dsl_kernels.fusion import vocabulary
from dsl_kernels.fusion.experts.cores import Core
from dsl_kernels.fusion.experts.sandbox import Counted
from dsl_kernels.fusion.experts.tracing import OF_ROUTERS, RoutedTrace
from dsl_kernels.fusion.symbols import Tried
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, Tape, actions_in, map_leaves

_REPEATABLE = {
    *vocabulary.KINDS,
    *OF_ROUTERS,
    "piece",
    "gather",
    "one_hot",
    "zeros_like",
    "scatter",
}
"""The shapes of their results follow from those of their operands."""


class Slot(NamedTuple):
    """One of the frame's tensors, or after those the result of a step."""

    number: int


class Size(NamedTuple):
    """A number, times some of the call's leading sizes."""

    factor: int
    dims: tuple[int, ...]


class Step(NamedTuple):
    function: Any
    """None for the core, whose first argument is its result's shape."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Frame(NamedTuple):
    sources: tuple[str, ...]
    """Where a call finds its tensors. The first is an argument."""
    steps: tuple[Step, ...]
    result: Any

    @classmethod
    def of(cls, trace: RoutedTrace, core: Core, actions: Sequence[Action]) -> Frame:
        given = [*trace.tape.arguments, *sorted(trace.held, key=lambda each: str(each.source))]
        slots = {action: Slot(number) for number, action in enumerate([*given, *actions])}

        def general(leaf: Any) -> Any:
            if not isinstance(leaf, Tried):
                return slots[leaf] if type(leaf) is Action else leaf
            if type(leaf) is Counted or not (factors := trace.miniature.factors(leaf)):
                raise Mismatch("it does more with its ids than run its experts")
            return Size(*factors)

        def step(action: Action) -> Step:
            if action is core.result:
                shape = tuple(map(Tried, action.result.shape))
                return Step(None, map_leaves(general, (shape, *core.inputs)), {})
            if action.name not in _REPEATABLE or action.is_enclosed:
                raise Mismatch(f"it also uses {action.name}")
            return Step(_GETTERS.get(action.name, action.function), *action.arguments(general))

        sources = tuple(str(each.source) for each in given)
        return cls(sources, tuple(map(step, actions)), map_leaves(general, trace.tape.result))

    def run(self, core: Callable[..., Any], *tensors: Any) -> Any:
        """The method's result, or None if `core` declines."""
        values, leading = [*tensors], tensors[0].shape

        def real(leaf: Any) -> Any:
            if type(leaf) is not Size:
                return values[leaf.number] if type(leaf) is Slot else leaf
            size = leaf.factor
            for dim in leaf.dims:
                size = size * leading[dim]
            return size

        for step in self.steps:
            args = map_leaves(real, step.args)
            if step.function is not None:
                kwargs = {key: map_leaves(real, each) for key, each in step.kwargs.items()}
                values.append(step.function(*args, **kwargs))
            elif (rows := core(*args[1:])) is None:
                return None
            else:
                values.append(rows if len(args[0]) == 2 else rows.view(args[0]))
        return map_leaves(real, self.result)


def outside(tape: Tape, core: Core) -> list[Action]:
    """The actions that the core's inputs and the method's results need, with the core's result."""
    ends = actions_in([core.inputs, tape.result])
    needed = {core.result, *tape.between([core.result], ends, by="inputs")}
    actions = [x for x in tape.actions if x in needed and x.kind not in (Kind.ARGUMENT, Kind.HELD)]
    if any(each.kind is Kind.NUMBER for each in actions):
        raise Mismatch("it computes with a number that it is given")
    return actions


_GETTERS = {"T": lambda x: x.T, "mT": lambda x: x.mT}
"""Each trace makes its own for these, and frames are compared."""
