"""Reads a call as a user writes it, `torch.topk(x, k=4)`, for `cutedsl.explain`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import devices, rivals, switches, tensors, torch_overrides
from dsl_kernels.runtime.dispatch.router import describe
from dsl_kernels.runtime.explaining.explain import Explanation, explain_call
from dsl_kernels.runtime.op import CallerError, Op

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def explain(
    ops: Iterable[Op], function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Explanation:
    if not callable(function):
        raise TypeError(f"explain takes a function such as torch.topk, not {function!r}")
    if isinstance(owner := getattr(function, "__self__", None), torch.Tensor):
        args = (owner, *args)
    name = getattr(function, "__name__", type(function).__name__).partition(".")[0]
    matches = [op for op in ops if function is op.stock or _answers_to(op, name, args, kwargs)]
    if not matches:
        return Explanation.stock(Decline(f"no registered op serves {name}"))
    present = {tensor.device.type for tensor in tensors.among(args, kwargs)}
    matches = [op for op in matches if op.device in present] or matches[:1]
    # Companions are tried first, as their hooks run first. An op with no kernel does not change how
    # the call itself is served, so it counts only if no other op matches.
    for op in [op for op in matches if op.builder] or matches:
        if (explanation := _explain(op, name, function, args, kwargs)).route != "stock":
            break
    return explanation


def explain_dispatched(
    op: Op, overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Explanation | None:
    """An overload that is not hooked may end in one that is, as `sort` does in `sort.stable`."""
    if overload.name() in dict(op.places):
        return _explain(op, op.name, op.stock, args, kwargs)
    try:
        return _explain(op, op.name, overload, args, kwargs)
    except TypeError:  # It is another form of the op.
        return None


def _explain(
    op: Op, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Explanation:
    switch, is_direct = switches.current(), _is_direct(op, function)
    if switch.state == "disabled":
        return Explanation.stock(Decline("routing is off, by cutedsl.disabled() or disable()"))
    if veto := torch_overrides.veto(op):
        return Explanation.stock(veto)
    if not is_direct and not (op.overrides or op.on_routing):
        return Explanation.stock(Decline(f"{op.name} is served only by its direct function"))
    if obstacle := compat.obstacle(op, *([] if is_direct else [compat.HOOKS])):
        return Explanation.stock(obstacle)
    if not is_direct and (rival := rivals.of(op)):
        return Explanation.stock(rival)
    if not is_direct and switch.state == "enabled" and not switch.hooks(op.name):
        return Explanation.stock(Decline(f"{op.public_name} is not in the ops that are enabled"))
    if not is_direct and switch.state == "enabled" and switches.lacks_native_hook(op):
        why = f"without the native hook, {op.public_name} is served only if ops= names it"
        return Explanation.stock(Decline(why))

    if op.describe_function and function is not op.stock:
        op = replace(op, describe=op.describe_function)
    else:
        args, kwargs = _as_dispatched(op, args, kwargs) or (args, kwargs)
    try:
        described = describe(op, args, kwargs)
    except CallerError as error:  # A direct function raises where a routed call is declined.
        if is_direct:
            raise (error.__cause__ or error) from None
        return Explanation.stock(Decline(str(error.__cause__)))
    except TypeError as error:
        raise TypeError(f"these are not valid arguments of {name}: {error}") from error
    if isinstance(described, Decline):
        return Explanation.stock(described)
    call, device = described
    if isinstance(card := devices.card(device), Decline):
        return Explanation.stock(card)
    return explain_call(op, call, card.arch, switch.compile, card=card.name, gpu=card.gpu)


def _answers_to(op: Op, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name in op.aliases:  # Only some forms of an alias, such as `torch.min`, reach the op.
        return bool(op.describe_function or _as_dispatched(op, args, kwargs))
    return name == op.name or name in op.overridden_names


def _is_direct(op: Op, function: Callable[..., Any]) -> bool:
    """Whether `function` is a direct function. PyTorch's are builtins, or from its modules."""
    module = getattr(function, "__module__", None) or "torch"
    return function is not op.stock and module.partition(".")[0] != "torch"


def _as_dispatched(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """The arguments as the first overload that accepts them would get them."""
    for overload in () if compat.HOOKS.missing else op.overrides:
        if bound := as_parameters(overload, args, kwargs):
            return bound
    return None


def as_parameters(
    overload: str, args: tuple[Any, ...], kwargs: dict[str, Any], tensor_type: type = torch.Tensor
) -> Arguments | None:
    """The arguments as that overload would get them, or None if it does not accept them."""
    parameters = compat.schema_of(overload).arguments
    if len(args) > len(parameters):
        return None
    for parameter, value in zip(parameters, args, strict=False):
        if isinstance(parameter.type, torch.TensorType) and not isinstance(value, tensor_type):
            return None
    given = dict(kwargs)
    if "input" in given and parameters[0].name == "self":
        given["self"] = given.pop("input")
    if (out := given.pop("out", None)) is not None:
        outputs = [parameter.name for parameter in parameters if parameter.is_out]
        buffers = out if isinstance(out, (tuple, list)) else [out]
        if len(outputs) != len(buffers):
            return None
        given.update(zip(outputs, buffers, strict=True))

    positional, keywords = list(args), {}
    for parameter in parameters[len(args) :]:
        if parameter.name not in given and not parameter.has_default_value():
            return None
        if not parameter.kwarg_only:
            positional.append(given.pop(parameter.name, parameter.default_value))
        elif parameter.name in given:
            keywords[parameter.name] = given.pop(parameter.name)
    return None if given else (tuple(positional), keywords)
