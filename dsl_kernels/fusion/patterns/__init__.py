"""What a pattern is, and which ones `fuse` looks for. Each module here states a built-in one."""

from __future__ import annotations

import enum
import importlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from dsl_kernels import Decline, Op
from dsl_kernels.fusion.batches import Batch
from dsl_kernels.fusion.examples import CALLER, Example
from dsl_kernels.fusion.probing import Probe
from dsl_kernels.fusion.rewriting import Rewrite
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, Tape
from dsl_kernels.runtime.dispatch import switches
from dsl_kernels.runtime.dispatch.direct import for_plain_calls

__all__ = [
    "CALLER",
    "Action",
    "Batch",
    "Example",
    "Kind",
    "Mismatch",
    "Pattern",
    "Probe",
    "Rewrite",
    "Tape",
    "Where",
    "dtype_of",
    "is_kept",
    "is_stateless",
    "kernel_of",
    "only_result",
    "register",
    "unregister",
]

Examples = Iterable[tuple[Any, ...]]

_BUILT_IN = "gated_norm", "norm", "gated", "rotary", "loss", "attention"
_KEEP_INPUT = {"square", "silu", "gelu", "norm", "linalg_norm", "linalg_vector_norm", "pow"}
_plug_ins: list[Pattern] = []


class Where(enum.Flag):
    """The functions of a module that a pattern is offered."""

    FORWARD = enum.auto()
    METHOD = enum.auto()
    """A method that `forward` calls."""
    FUNCTION = enum.auto()
    """A global function or a static method that `forward` or such a method calls."""
    HELPER = enum.auto()
    """A global function that such a global function calls."""
    PROPERTY = enum.auto()
    """A function that a settable property gives."""


def is_stateless(module: nn.Module) -> bool:
    return not [*module.children(), *module.parameters(), *module.buffers()]


@dataclass(frozen=True, kw_only=True, eq=False)
class Pattern:
    title: str
    op: Op
    """The op under which `stats()` counts the calls that ran their own code."""
    where: Where
    is_hinted: Callable[[set[str]], bool]
    """Whether code with these words is worth tracing."""
    examples: Callable[[nn.Module | None, int, list[int]], Examples]
    """`examples(module, count, sizes)`: guessed calls with `count` arguments, to trace with.

    `module` has the method, or calls the function. `CALLER` stands for it among the arguments.
    `sizes` are the integer attributes that the code has read, of which one may be a row's width.
    """
    match: Callable[[Tape], Rewrite]
    """Returns the rewrite for a complete tape, or raises `Mismatch`."""
    is_near: Callable[[Tape], bool] = lambda tape: True
    """Whether a tape that does not match is close enough to be reported as a near miss."""
    enters: Callable[[nn.Module], bool] = is_stateless
    """Whether a child is traced into. Any other is one action, as is one with a hook."""
    vocabulary: Mapping[str, Kind] = field(default_factory=dict)
    """More of PyTorch's functions that the code may call, by name."""
    batches: Callable[[list[torch.Tensor]], Iterable[Batch]] = lambda tensors: [Batch(tensors)]
    """The ways to shrink a call's tensors, which are tried in turn."""
    is_too_small: Callable[[Any, Any], bool] | None = None
    """`is_too_small(args, kwargs)` leaves a call to its own code before any guard is checked."""
    is_part: bool = False
    """Whether a method with this formula may call other formulas too, which are then fused as well.

    Such a method is traced only if its own code has the hint.
    """


def register(pattern: Pattern) -> Pattern:
    """Has every later `fuse` look for the pattern, and before those that it knew already."""
    if not isinstance(pattern, Pattern):
        raise TypeError(f"the pattern must be a Pattern, not {type(pattern).__name__}")
    if any(each.title == pattern.title for each in registered()):
        raise ValueError(f"a pattern named {pattern.title!r} is registered already")
    _plug_ins.insert(0, pattern)
    return pattern


def unregister(pattern: Pattern) -> None:
    """Undoes `register`. The models that are fused already stay so."""
    if pattern not in _plug_ins:
        raise ValueError(f"the pattern {pattern.title!r} is not registered")
    _plug_ins.remove(pattern)


def registered() -> list[Pattern]:
    modules = (importlib.import_module(f"{__name__}.{name}") for name in _BUILT_IN)
    return [*_plug_ins, *(each.PATTERN for each in modules)]


def kernel_of(op: Op) -> Callable[..., Any]:
    """The op's direct function, which here gives None where no kernel serves.

    It ignores the card's profile, whose rules compare a kernel with stock's best kernel, and not
    with a chain of small ops.
    """
    return for_plain_calls(op, lambda *args: None)


def obstacle(op: Op, call: Any, device: torch.device) -> Decline | None:
    """Why `kernel_of(op)` has no kernel for a call that the op has described, if it has none."""
    if isinstance(call, Decline):
        return call
    found = switches.router_of(op).kernels(call, device, use_rules=False)
    return found if isinstance(found, Decline) else None


def is_served(op: Op, call: Any, device: torch.device) -> bool:
    return not switches.router_of(op).off and obstacle(op, call, device) is None


def only_result(tape: Tape) -> Action:
    if not isinstance(tape.result, Action):
        raise Mismatch("it does not return one tensor")
    return tape.result


def is_kept(tape: Tape, tensor: Action, learned: Action) -> bool:
    """Whether the code's own backward keeps this very tensor, given that `learned` needs gradients.

    If it does not, the caller may change the tensor after the call, so a kernel must keep a copy.
    """
    same, tracked = {tensor}, tape.after([learned])
    for action in tape.actions:
        own = [each in same for each in action.operands]
        if not any(own) or getattr(action.result, "dtype", None) != tensor.result.dtype:
            continue
        if action.kind is Kind.CAST and not any(each is True for each in action.leaves):
            same.add(action)  # A cast to the same dtype copies only if it is told to.
        # A factor is kept only for the gradient of the other factor.
        is_product = action.name in ("mul", "multiply")
        users = action.operands[::-1] if is_product and len(own) == 2 else ()
        users = action.operands[:1] if action.name in _KEEP_INPUT else users
        if any(is_own and user in tracked for is_own, user in zip(own, users, strict=False)):
            return True
    return False


def dtype_of(module: nn.Module | None) -> torch.dtype:
    """A likely dtype for the module's inputs."""
    dtypes = (each.dtype for each in (module.parameters() if module is not None else ()))
    return next((each for each in dtypes if each.itemsize > 1), torch.bfloat16)
