"""Traces a user's function, and caches the expression that its steps produce.

The function runs on every call and records a tape. All later work is cached by the tape's steps,
never by the function's identity, so nothing that the function reads can go stale.

PyTorch's eager function computes with int64 indices, and Inductor's kernels with int32 ones. A
function that came from a compiled graph is a `Script`, and any other gets the eager meaning.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from dsl_kernels.ops.flex_attention.bound import Bound
from dsl_kernels.ops.flex_attention.compiled.script import Script
from dsl_kernels.ops.flex_attention.trace.disguise import DisguisedTape
from dsl_kernels.ops.flex_attention.trace.errors import Place, UnsupportedMod
from dsl_kernels.ops.flex_attention.trace.programs import Program, Programs
from dsl_kernels.ops.flex_attention.trace.prying import may_pry
from dsl_kernels.ops.flex_attention.trace.replay import (
    COMPILED,
    EAGER,
    RESULT,
    Dtypes,
    Replay,
    StepError,
)
from dsl_kernels.ops.flex_attention.trace.tape import Setting, Tape, TapeEntry
from dsl_kernels.ops.flex_attention.trace.values import Reader
from dsl_kernels.policy.expression import INPUTS
from dsl_kernels.runtime import compat

_CUDA = torch.device("cuda")
_ANY_CALL = Setting()
_SCORE_INPUTS: tuple[TapeEntry, ...] = tuple((name, ()) for name in INPUTS)
_MASK_INPUTS = _SCORE_INPUTS[1:]
_MOST_TAPES, _MOST_VARIANTS = 1024, 16


class Traced:
    __slots__ = ("_program", "_tape", "expression", "tensors")

    def __init__(self, tape: Tape, program: Program) -> None:
        self.expression = program.text
        self.tensors = tape.tensors
        """Every captured tensor. A 0-dim one may be on the CPU: it is then passed by value."""
        self._tape = tape
        self._program = program

    def arguments(self) -> tuple[int | float, ...]:
        """What the kernel takes at run time. The addresses are valid while this object lives."""
        scalars: tuple[int | float, ...] = ()
        for pack in self._program.packers:
            scalars += pack(self._tape)
        return scalars or (0,)

    def bound(self) -> Bound:
        tensors = tuple(self.tensors[position] for position in self._program.positions)
        numbers = tuple(x for pack in self._program.number_packers for x in pack(self._tape))
        return Bound(self.expression, tensors, numbers)

    @property
    def escapes_autograd(self) -> bool:
        """Whether a step ran with gradients turned off, as in a custom `autograd.Function`."""
        return isinstance(self._tape.steps, _WatchedSteps) and self._tape.steps.escaped

    def learned(self) -> dict[int, torch.Tensor]:
        """Returns the expression's tensors that require gradients, by their index in it."""
        tensors = (self.tensors[position] for position in self._program.positions)
        return {number: tensor for number, tensor in enumerate(tensors) if tensor.requires_grad}


def trace_score_mod(
    function: Callable[..., Any], device: torch.device = _CUDA, setting: Setting = _ANY_CALL
) -> Traced:
    """Traces `function(score, b, h, q_idx, kv_idx)` for a kernel on `device`."""
    return _trace(function, _SCORE_INPUTS, torch.float32, device, setting)


def trace_mask_mod(
    function: Callable[..., Any], device: torch.device = _CUDA, setting: Setting = _ANY_CALL
) -> Traced:
    """Traces `function(b, h, q_idx, kv_idx)` for a kernel on `device`."""
    return _trace(function, _MASK_INPUTS, torch.bool, device, setting)


def _trace(
    function: Callable[..., Any],
    inputs: tuple[TapeEntry, ...],
    dtype: torch.dtype,
    device: torch.device,
    setting: Setting,
) -> Traced:
    try:
        watches = inputs is _SCORE_INPUTS and torch.is_grad_enabled()
        return _run(function, (_WatchedSteps if watches else list)(inputs), dtype, device, setting)
    except StepError:
        pass
    # Recording each step's source line would slow every call, so that is done only in a second run,
    # after a failure.
    steps = _PlacedSteps(inputs)
    try:
        return _run(function, steps, dtype, device, setting)
    except StepError as error:
        position, name, reason = error.args
        place = Place.of(function) if name == RESULT else steps.places[position]
        raise UnsupportedMod(name, reason, place) from None


class _WatchedSteps(list[TapeEntry]):
    escaped = False

    def append(self, step: TapeEntry) -> None:
        if not torch.is_grad_enabled():
            self.escaped = True
        list.append(self, step)


class _PlacedSteps(list[TapeEntry]):
    def __init__(self, inputs: tuple[TapeEntry, ...]) -> None:
        super().__init__(inputs)
        self.places: dict[int, Place] = {}

    def append(self, step: TapeEntry) -> None:
        self.places[len(self)] = Place.current()
        super().append(step)


def _run(
    function: Callable[..., Any],
    steps: list[TapeEntry],
    dtype: torch.dtype,
    device: torch.device,
    setting: Setting,
) -> Traced:
    is_compiled = type(function) is Script
    kind = Tape if is_compiled or not may_pry(function) else DisguisedTape
    tape = kind(steps, device, setting, _inspect)
    compat.push_function_mode(tape)  # `with tape`, at a third of the cost
    try:
        result = tape.run(function)
    finally:
        compat.pop_function_mode()
    steps.append((RESULT, (), tape.encode(result), ("literal", dtype)))
    programs = _recall(tape, COMPILED if is_compiled else EAGER, None, Programs)
    return Traced(tape, programs.for_call(tape))


def _inspect(tape: Tape, step: int) -> tuple[torch.dtype, torch.Size]:
    """The dtype and the shape of a value, for a function that asks while it is being traced.

    These are PyTorch's answers. It traces with int32 indices and a score of the query's dtype,
    though it then computes in other dtypes.
    """
    operation, seen = tape.steps[step][0], Dtypes(tape.setting.dtype, torch.int32)
    if operation in INPUTS:
        return seen.score if operation == "score" else seen.indices, torch.Size()
    with compat.DisableTorchFunction():
        dtype, sizes = _recall(
            tape, seen, step, lambda r: (r.values[step].dtype, r.values[step].shape)
        )
        return dtype, torch.Size(size(tape) for size in sizes)


_memory: dict[Hashable, list[tuple[list[tuple[Reader[Any], Any]], Any]]] = {}


def _recall(tape: Tape, dtypes: Dtypes, topic: Hashable, derive: Callable[[Replay], Any]) -> Any:
    """Returns `derive` of the tape's replay, cached for the same steps and assumptions."""
    key = (
        topic,
        dtypes,
        tuple(tape.steps),
        torch.get_default_dtype(),
        tape.device,
        *[(tensor.dtype, tensor.ndim, tensor.is_cpu) for tensor in tape.tensors],
    )
    variants = _memory.get(key, [])
    for assumptions, derived in variants:
        for question, answer in assumptions:
            if question(tape) != answer:
                break
        else:
            return derived
    replay = Replay(tape, dtypes)
    derived = derive(replay)
    if len(_memory) >= _MOST_TAPES:
        _memory.clear()
    _memory[key] = [(replay.graph.assumptions, derived), *variants][:_MOST_VARIANTS]
    return derived
