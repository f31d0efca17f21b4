"""Writes a tape out as Python, with a kernel in place of some of its actions."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dsl_kernels.fusion import batches, symbols
from dsl_kernels.fusion.guards import Guards
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, Tape, actions_in
from dsl_kernels.fusion.vocabulary import KINDS, REDUCTIONS

_GIVEN = Kind.ARGUMENT, Kind.HELD
_SYNTAX: dict[Any, str] = {
    operator.getitem: "{}[{}]",
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    symbols.size_of: "{}.shape[{}]",
}


@dataclass(frozen=True)
class Rewrite:
    """A kernel in place of the actions between `inputs` and `outputs`. The others still run."""

    form: str
    """Which variety of the formula it is, for the report."""
    launch: Callable[..., Any]
    """`launch(*inputs)` returns the outputs, or None to let the original code compute them."""
    inputs: Sequence[Any]
    """Actions, which stand for their results in the real call, and constants."""
    outputs: Action | Sequence[Action]
    skipped: Action | None = None
    """A cast before the inputs that is left out, since the kernel reads the other dtype."""
    proven: Collection[Action] = ()
    """Actions that the pattern has itself shown the kernel to cover, at every size.

    A dropout may be among them, if the kernel draws its own.
    """
    unread: tuple[int, ...] = ()
    """The places in the function's result that get None. A caller that reads one is not served."""


class Writer:
    """Checks that a rewrite keeps the function's meaning, and gives the lines that carry it out."""

    def __init__(self, tape: Tape, rewrite: Rewrite, guards: Guards) -> None:
        self._tape, self._rewrite, self._guards = tape, rewrite, guards
        self._names = {action: f"t{place}" for place, action in enumerate(tape.actions)}
        inputs, self._outputs = actions_in(rewrite.inputs), actions_in(rewrite.outputs)
        self._replaced = tape.between(inputs, self._outputs)
        self._result = tape.result
        if rewrite.unread:
            items = (None if at in rewrite.unread else each for at, each in enumerate(tape.result))
            self._result = type(tape.result)(items)
        kept = tape.between(self._outputs, [*inputs, *actions_in(self._result)], by="inputs")
        later = set(self._outputs)
        for action in kept:
            if not later.isdisjoint(action.inputs):
                later.add(action)
        end = tape.actions.index(self._replaced[-1])
        self._before = [each for each in tape.actions[:end] if each in kept and each not in later]
        self._after = [each for each in kept if each not in self._before]
        self._check(inputs, kept)

    def lines(self, resume: Callable[..., Any]) -> Iterator[str]:
        """`resume(module, args, kwargs, done)` lets the original code finish a call."""
        rewrite, result = self._rewrite, self._text(self._result)
        done, fall_back = list[str](), "DECLINED"
        for action in self._before:
            yield from self._statement(action)
            if action.kind is Kind.CHILD:
                done.append(f"({action.source}, {self._names[action]})")
                fall_back = (
                    f"{self._guards.constant(resume)}(module, args, kwargs, [{', '.join(done)}])"
                )
            if surprise := self._surprise(action):
                yield f"if {surprise}: return {fall_back}"
        arguments = ", ".join(map(self._text, rewrite.inputs))
        yield f"out = {self._guards.constant(rewrite.launch)}({arguments})"
        if self._is_replayed():
            needed = self._tape.between(self._before, actions_in(self._tape.result), by="inputs")
            yield "if out is None:"
            lines = self._freeing(needed, self._before, self._tape.result)
            yield from (f"    {line}" for line in lines)
            yield f"    return {self._text(self._tape.result)}"
        else:
            yield f"if out is None: return {fall_back}"
        if self._tape.result is rewrite.outputs:
            yield "return out"
            return
        for place, action in enumerate(self._outputs):
            yield f"{self._names[action]} = out" + f"[{place}]" * (action is not rewrite.outputs)
        yield "del out"
        yield from self._freeing(self._after, [*self._before, *self._outputs], self._result)
        yield f"return {result}"

    def _is_replayed(self) -> bool:
        """Whether the tape finishes a call that the kernel declines, and not the original code."""
        kinds = {each.kind for each in self._before}
        return Kind.RANDOM in kinds or (Kind.CHILD in kinds and not self._tape.has_substitutes)

    def _check(self, inputs: list[Action], kept: list[Action]) -> None:
        tape, replaced = self._tape, self._replaced
        if not set(inputs).issubset(self._before):
            raise Mismatch("its inputs depend on its result")
        for action in tape.actions:
            if action not in kept and action.kind is not Kind.NUMBER:
                self._check_left_out(action, inputs)
        effects = [x for x in tape.actions if x.has_effect and x not in self._rewrite.proven]
        if effects != [each for each in (*self._before, *self._after) if each.has_effect]:
            raise Mismatch("its children would run in another order")
        first = tape.actions.index(replaced[0])
        for child in set(tape.actions[first:]).intersection(self._before, tape.of_kind(Kind.CHILD)):
            early = (each for each in tape.actions[: tape.actions.index(child)] if each in replaced)
            read = {operand for each in early for operand in each.operands}
            if not read.isdisjoint(child.operands):
                raise Mismatch(f"its {child.name} could overwrite what the kernel is yet to read")
        has_begun = False
        for action in self._before:
            if has_begun and self._surprise(action):
                raise Mismatch("it draws random numbers before its projections")
            has_begun |= action.kind is Kind.RANDOM
        is_replayed = self._is_replayed()
        if is_replayed and self._rewrite.skipped:
            raise Mismatch("it calls a child first")
        for action in *kept, *(replaced if is_replayed else ()):
            if action.is_enclosed and action.kind not in (Kind.NUMBER, Kind.CAST, Kind.MOVE):
                raise Mismatch("it runs inside a with")
        late = [each for each in self._after if each.kind is Kind.CHILD]
        if not tape.after(late).isdisjoint(tape.inspected):
            raise Mismatch("it depends on the shape or dtype of its last projection")

    def _check_left_out(self, action: Action, inputs: list[Action]) -> None:
        numbers = (each for each in action.inputs if each.kind is Kind.NUMBER)
        self._tape.assumed.update(each for each in numbers if each not in inputs)
        if action in self._rewrite.proven:
            return
        is_replaced = action in self._replaced
        if action.has_effect and is_replaced:
            raise Mismatch(f"it also uses {action.name}")
        if action.has_effect or (action.kind is Kind.LOSS and not is_replaced):
            raise Mismatch(f"it calls {action.name}, and does not use the result")
        if action.kind in _GIVEN and is_replaced:
            raise Mismatch("it has another input")
        batches.check_uniform(action)

    def _surprise(self, action: Action) -> str | None:
        """The condition on which a real result is not what the trace took it to be."""
        name, constant = self._names[action], self._guards.constant
        if action is self._rewrite.skipped:  # The views after it may be valid only on a copy.
            return f"not {name}.is_contiguous()"
        is_by_held = action.kind is Kind.MATMUL and action.operands[1].kind is not Kind.ARGUMENT
        if action.kind is not Kind.CHILD and not is_by_held:
            return None
        tests = [f"type({name}) is not {constant(Tensor)}"]
        tests.append(f"{name}.dtype is not {constant(action.result.dtype)}")
        reach, x = self._tape.after([action]), self._text(action.args[0])
        is_inspected = not reach.isdisjoint(self._tape.inspected)
        is_shaped = not all(map(_is_pointwise, reach.intersection(self._replaced)))
        if action.kind is Kind.CHILD and (is_inspected or is_shaped):
            tests.append(f"{name}.shape != (*{x}.shape[:-1], {action.result.shape[-1]})")
        if is_inspected:
            tests.append(f"{name}.device != {x}.device")
        return " or ".join(tests)

    def _freeing(self, actions: list[Action], live: list[Action], result: Any) -> Iterator[str]:
        """The statements of `actions`. Each tensor is let go after its last use, as it would be."""
        live = [each for each in live if each.function and each.kind is not Kind.NUMBER]
        for place, action in enumerate(actions):
            needed = {x for each in actions[place:] for x in each.inputs}
            needed.update(actions_in(result))
            if spent := [each for each in live if each not in needed]:
                yield f"del {', '.join(self._names[each] for each in spent)}"
            live = [each for each in live if each in needed]
            yield from self._statement(action)
            live += [action] * bool(action.function and action.kind is not Kind.NUMBER)

    def _statement(self, action: Action) -> Iterator[str]:
        if action is self._rewrite.skipped:
            yield f"{self._names[action]} = {self._text(action.operands[0])}"
        elif action.function:
            yield f"{self._names[action]} = {self._call(action)}"

    def _call(self, action: Action) -> str:
        function, args = action.function, list(map(self._text, action.args))
        if action.is_in_place:
            args[0] += ".clone()"
        if function in _SYNTAX:
            return _SYNTAX[function].format(*args)
        args += [f"{key}={self._text(value)}" for key, value in action.kwargs.items()]
        if action.kind is Kind.CHILD:
            return f"{action.source}({', '.join(args)})"
        if getattr(Tensor, name := getattr(function, "__name__", ""), None) is function:
            return f"{args[0]}.{name}({', '.join(args[1:])})"
        return f"{self._guards.constant(function)}({', '.join(args)})"

    def _text(self, value: Any) -> str:
        if type(value) is Action:
            return self._names[value] if value.function else str(value.source)
        if type(value) is list:
            return f"[{', '.join(map(self._text, value))}]"
        if not actions_in(value):
            return self._guards.constant(value)
        if type(value) is slice:
            return f"slice{self._text((value.start, value.stop, value.step))}"
        return f"({''.join(f'{self._text(each)}, ' for each in value)})"


def _is_pointwise(action: Action) -> bool:
    return KINDS.get(action.name) in (Kind.ANALYTIC, Kind.CAST) and action.name not in REDUCTIONS
