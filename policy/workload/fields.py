"""Converts an op's call, which is a frozen dataclass of plain data, to JSON values and back.

The dataclass's annotations are the schema, so the data never chooses which code runs.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, Union

from dsl_kernels.policy import dtypes

MAX_DIMENSIONS = 1024

_SCALARS = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "a string",
    type(None): "null",
}


class FieldError(ValueError):
    """A value does not fit its field."""


def to_json(value: Any) -> Any:
    """Converts to JSON values. For brevity, it omits fields at their default, except `dtype`."""
    if dataclasses.is_dataclass(value):
        return {
            field.name: to_json(getattr(value, field.name))
            for field in dataclasses.fields(value)
            if field.init and (field.name == "dtype" or getattr(value, field.name) != field.default)
        }
    if isinstance(value, tuple):
        return [to_json(item) for item in value]
    return value


def from_json(kind: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    """An instance of the dataclass `kind`. `prefix` is where it sits in the call, for messages."""
    hints = field_types(kind)
    for name in values:
        if name not in hints:
            raise FieldError(f"unknown field {prefix + name!r}; the fields are {', '.join(hints)}")
    for name in required_fields(kind):
        if name not in values:
            raise FieldError(f"the field {prefix + name!r} is missing")
    fields = {name: _convert(hints[name], values[name], prefix + name) for name in values}
    try:
        return kind(**fields)
    except ValueError as error:  # from the call's own __post_init__
        raise FieldError(str(error)) from error


@functools.cache
def field_types(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind) if field.init}


@functools.cache
def required_fields(kind: Any) -> list[str]:
    return [
        field.name
        for field in dataclasses.fields(kind)
        if field.init and field.default is field.default_factory is dataclasses.MISSING
    ]


def choices(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or else the one type."""
    is_union = typing.get_origin(hint) in (Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _convert(hint: Any, value: Any, name: str) -> Any:
    options = choices(hint)
    if type(value) in options and type(value) in _SCALARS:
        return _spelled(value, name)
    errors = []
    for option in options:
        if _has_form(option, value):
            try:
                return _build(option, value, name)
            except FieldError as error:
                errors.append(error)
    if errors:
        raise errors[0]
    shown = json.dumps(value)
    shown = shown if len(shown) <= 40 else f"{shown[:37]}..."
    raise FieldError(f"{name} must be {wording(hint)}, not {shown}")


def _has_form(hint: Any, value: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple:
        return isinstance(value, list) and (... in arguments or len(value) == len(arguments))
    if origin is Literal:
        return any(type(value) is type(option) and value == option for option in arguments)
    if dataclasses.is_dataclass(hint):
        return isinstance(value, dict)
    # JSON has one kind of number, and some programs write 64 as 64.0, or 1.0 as 1.
    if hint is int:
        return type(value) is float and value.is_integer()
    return hint is float and type(value) is int and abs(value) < 2**63


def _build(hint: Any, value: Any, name: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple:
        if name.endswith(("shape", "strides")):
            _check_dimensions(value, name)
        hints = arguments[:1] * len(value) if ... in arguments else arguments
        return tuple(_convert(hints[i], item, f"{name}[{i}]") for i, item in enumerate(value))
    if origin is Literal:
        return value
    if dataclasses.is_dataclass(hint):
        return from_json(hint, value, f"{name}.")
    return hint(value)


def _check_dimensions(value: list[Any], name: str) -> None:
    """Limits the rank and the sizes. Policies multiply them, which could exhaust time or memory."""
    if len(value) > MAX_DIMENSIONS:
        raise FieldError(f"{name} has {len(value):,} dimensions; the limit is {MAX_DIMENSIONS:,}")
    for index, item in enumerate(value):
        if type(item) in (int, float) and abs(item) >= 2**63:
            raise FieldError(f"{name}[{index}] does not fit in 64 bits, as a tensor's sizes do")


def _spelled(value: Any, name: str) -> Any:
    field = name.rpartition(".")[2]
    if not isinstance(value, str) or not (field == "dtype" or field.endswith("_dtype")):
        return value
    try:
        return dtypes.parse(value)
    except ValueError as error:
        raise FieldError(str(error)) from None


def wording(hint: Any) -> str:
    """What a field of this type holds, in words."""
    return " or ".join(map(_wording, choices(hint)))


def _wording(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is tuple:
        return "a list" if ... in arguments else f"a list of {len(arguments)}"
    if origin is Literal:
        return " or ".join(map(json.dumps, arguments))
    if dataclasses.is_dataclass(hint):
        return "an object"
    return _SCALARS.get(hint, f"{hint}, which a workload file cannot hold")
