"""Turns a tape's steps into the values of an expression."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from dsl_kernels.ops.flex_attention.trace import elementwise, indexing
from dsl_kernels.ops.flex_attention.trace.tape import Tape, TapeEntry
from dsl_kernels.ops.flex_attention.trace.values import Graph, Number, Value
from dsl_kernels.policy.expression import INPUTS, ExpressionError

_NUMBERS = {"int": torch.int32, "long": torch.int64, "float": torch.float64}


def _result(g: Graph, input: Any, dtype: torch.dtype) -> Value:
    if dtype == torch.bool and getattr(input, "dtype", type(input)) not in (torch.bool, bool):
        raise ExpressionError("a mask_mod must return a boolean")
    value = g.tensor(input, dtype)
    if not all(map(g.is_one, value.shape)):
        raise ExpressionError("it must be one value; index or reduce the dimensions that are left")
    node = value.at((g.build.constant("i32", 0),) * len(value.shape))
    return Value.scalar(dtype, node)


RESULT = "the result"
RULES = {
    RESULT: _result,
    **{
        name: rule
        for names, rule in (elementwise.RULES | indexing.RULES).items()
        for name in names.split()
    },
}


class StepError(Exception):
    """A step cannot be compiled. The arguments are its position, its name and the reason."""


class Dtypes(NamedTuple):
    """The dtypes in which a function's arguments are given to it."""

    score: torch.dtype
    indices: torch.dtype
    widens: bool = False
    """Whether a Python integer beyond int32 promotes a tensor to int64, where it would wrap."""


EAGER = Dtypes(torch.float32, torch.int64)
COMPILED = Dtypes(torch.float32, torch.int32, widens=True)


class Replay:
    def __init__(self, tape: Tape, dtypes: Dtypes) -> None:
        self.dtypes = dtypes
        self.graph = Graph(tape)
        self.values: list[Value] = []
        self._captured: dict[int, Value] = {}
        self._numbers = itertools.count()
        for position, step in enumerate(tape.steps):
            try:
                self.values.append(self._run(step))
            except ExpressionError as error:
                raise StepError(position, _name(step[0]), str(error)) from None

    def _run(self, step: TapeEntry) -> Value:
        operation, keywords, *encoded = step
        if operation in INPUTS:
            dtype = self.dtypes.score if operation == "score" else self.dtypes.indices
            given = self.graph.build.inputs[operation]
            return Value(dtype, (), lambda index: self.graph.convert(given, dtype))
        operands = [self._decode(operand) for operand in encoded]
        count = len(operands) - len(keywords)
        args, kwargs = operands[:count], dict(zip(keywords, operands[count:], strict=True))

        name = _name(operation)
        in_place = name not in RULES and name.endswith("_")
        if name == "where" and operation is not torch.where:
            name = "Tensor.where"  # which takes the condition second
        rule: Callable[..., Value] | None = RULES.get(name[:-1] if in_place else name)
        if rule is None:
            raise ExpressionError("the operation is not supported")
        try:
            inspect.signature(rule).bind(self.graph, *args, **kwargs)  # for a clearer TypeError
            result = rule(self.graph, *args, **kwargs)
        except (TypeError, AttributeError) as error:
            raise ExpressionError(f"this form of it is not supported ({error})") from None
        return self._assign(args[0], result) if in_place else result

    def _assign(self, target: Value, result: Value) -> Value:
        if any(each.shared for each in (target, *target.twins)):
            raise ExpressionError("a captured tensor or a view cannot be changed in place")
        if len(result.shape) != len(target.shape) or not torch.can_cast(result.dtype, target.dtype):
            raise ExpressionError("in place, the result must keep the tensor's shape and kind")
        target.at = self.graph.tensor(result, target.dtype).at
        for twin in target.twins:
            if twin is not target:
                twin.at = elementwise.detached(self.graph, target).at
        return target

    def _decode(self, operand: Any) -> Any:
        match operand:
            case int():
                return self.values[operand]
            case str():
                position = next(self._numbers)
                widens = operand == "long" and self.dtypes.widens
                return Number(_NUMBERS[operand], lambda tape: tape.numbers[position], widens)
            case "tensor", position:
                if position not in self._captured:
                    self._captured[position] = self.graph.captured(position)
                return self._captured[position]
            case "literal", value:
                return value
            case "infinite", text:
                return float(text)
        kind, *parts = operand
        items = [self._decode(part) for part in parts]
        return slice(*items) if kind == "slice" else items if kind == "list" else tuple(items)


def _name(operation: Any) -> str:
    """Returns the key of an operation's rule. A function that is not PyTorch's matches no rule."""
    if isinstance(operation, str):
        return operation
    name = getattr(operation, "__name__", repr(operation))
    owner = getattr(operation, "__module__", None) or "torch"  # Tensor's methods have none
    if owner.split(".")[0] != "torch" or owner.startswith("torch._ops"):
        return f"{owner.replace('._ops', '.ops')}.{name}"
    if name.startswith("__i") and name[3:-2] in RULES:
        return name[3:-2] + "_"
    return name[2:-2] if name.startswith("__") else name.removeprefix("special_")
