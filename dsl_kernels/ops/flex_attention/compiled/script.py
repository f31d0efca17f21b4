"""A score_mod's or mask_mod's graph as text, which a custom op can take as an argument."""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

_NAMESPACES = {
    "operator": operator,
    "torch": torch,
    "F": torch.nn.functional,
    "special": torch.special,
}
_NAMED = (torch.dtype, torch.layout, torch.memory_format)

Getter = Callable[[list[Any]], Any]
"""Finds an operand, given the inputs, the captured values and the results of the steps so far."""


class Unwritable(ValueError):
    """A graph holds something that a script cannot express."""


class Script(NamedTuple):
    """A callable that interprets a script's text, with the values that the function captured."""

    text: str
    captured: Sequence[Any]

    def __call__(self, *inputs: Any) -> Any:
        values = [*inputs, *self.captured]
        steps, result = _read(self.text)
        for function, args, kwargs in steps:
            keywords = {name: get(values) for name, get in kwargs.items()}
            values.append(function(*[get(values) for get in args], **keywords))
        return result(values)


def write(given: Mapping[Node, int], count: int, steps: Sequence[Node], result: Any) -> str:
    """Serialises a graph's steps and result as a script.

    The script starts with `count` values, and `given` maps each graph input to one of them.
    """
    numbers = {**given, **{node: number for number, node in enumerate(steps, count)}}

    def encode(value: Any) -> Any:
        if isinstance(value, Node):
            return ["value", numbers[value]]
        if isinstance(value, (tuple, list)):
            return ["tuple" if isinstance(value, tuple) else "list", *map(encode, value)]
        if isinstance(value, slice):
            return ["slice", *map(encode, (value.start, value.stop, value.step))]
        if value is torch.float16 or value is torch.bfloat16:
            # Dynamo traced the score in the query's dtype. Inductor computes 16-bit floats in
            # float32, and so do we.
            value = torch.float32
        if isinstance(value, (torch.device, *_NAMED)):
            return ["device" if isinstance(value, torch.device) else "torch", str(value)]
        if value is None or value is ... or isinstance(value, (bool, int, float, str)):
            return ["ellipsis"] if value is ... else value
        raise Unwritable(f"an operand of type {type(value).__name__}")

    lines = [
        [_name_of(node), [*map(encode, node.args)], {k: encode(v) for k, v in node.kwargs.items()}]
        for node in steps
    ]
    return json.dumps([lines, encode(result)], separators=(",", ":"))


def _name_of(node: Node) -> str:
    name = f".{node.target}" if node.op == "call_method" else _names().get(id(node.target))
    if name is None:
        raise Unwritable(str(getattr(node.target, "__name__", node.target)))
    return name


@functools.cache
def _names() -> dict[int, str]:
    return {
        id(value): f"{prefix}.{name}"
        for prefix, namespace in _NAMESPACES.items()
        for name, value in vars(namespace).items()
        if callable(value) and not name.startswith("_")
    }


@functools.lru_cache(maxsize=256)
def _read(text: str) -> tuple[list[tuple[Any, list[Getter], dict[str, Getter]]], Getter]:
    lines, result = json.loads(text)
    steps = [
        (_function(name), [*map(_getter, args)], {k: _getter(v) for k, v in kwargs.items()})
        for name, args, kwargs in lines
    ]
    return steps, _getter(result)


def _function(name: str) -> Callable[..., Any]:
    prefix, _, name = name.partition(".")
    if prefix:
        return getattr(_NAMESPACES[prefix], name)
    return lambda self, *args, **kwargs: getattr(self, name)(*args, **kwargs)


def _getter(encoded: Any) -> Getter:
    match encoded:
        case ["value", number]:
            return operator.itemgetter(number)
        case ["tuple" | "list" | "slice" as kind, *parts]:
            getters = [*map(_getter, parts)]
            make: Any = {"tuple": tuple, "list": list, "slice": lambda x: slice(*x)}[kind]
            return lambda values: make([get(values) for get in getters])
        case ["device", name]:
            encoded = torch.device(name)
        case ["torch", name]:
            encoded = getattr(torch, name.removeprefix("torch."))
        case ["ellipsis"]:
            encoded = ...
    return lambda values: encoded
