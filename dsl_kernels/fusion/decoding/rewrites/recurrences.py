"""Has a step of the delta rule overwrite its state, and take in the ops that make its gates."""

from __future__ import annotations

from typing import Any

from dsl_kernels.fusion.decoding.program import Instruction, Operand
from dsl_kernels.fusion.decoding.rewrites.flow import Flow, is_settled
from dsl_kernels.ops.delta_rule import binding, step
from dsl_kernels.ops.delta_rule.formula import Arguments


def rewrite(flow: Flow) -> None:
    for each in flow.named(binding.OP.name):
        given: Any = Arguments(*each.args)
        if given.cu_seqlens or not (given.initial_state and given.output_final_state):
            continue
        if (store := _store(flow, each, given.initial_state)) is None:
            continue
        forms = filter(None, [_with_logits(flow, given), step.arguments(given)])
        calls = (flow.call(step.OP, form, each.results[:1]) for form in forms)  # type: ignore[arg-type]
        if call := next(filter(None, calls), None):
            call.writes = store.writes
            flow.edits |= {each: [call], store: []}


def _store(flow: Flow, instruction: Instruction, state: Operand) -> Instruction | None:
    """The copy of the new state over the old one, if nothing else reads either before that."""
    new: Any = instruction.results[1]
    store, users = flow.only_reader(new), flow.readers[state.memory]
    if not (store and store.name == "aten::copy_" and store.args[:2] == (state, new)):
        return None
    return store if users[users.index(instruction) + 1] is store else None


def _with_logits(flow: Flow, given: Any) -> tuple[Any, ...] | None:
    """Its arguments, if `g = -exp(a_log) * softplus(a + dt_bias)` and `beta = sigmoid(b)`."""
    factors, (b,) = _inputs(flow, given.g, "mul.Tensor", 2), _inputs(flow, given.beta, "sigmoid", 1)
    for rate, step_size in factors, factors[::-1]:
        (a_log,) = _inputs(flow, _inputs(flow, rate, "neg", 1)[0], "exp", 1)
        terms = _inputs(flow, _inputs(flow, step_size, "softplus", 1)[0], "add.Tensor", 2)
        if b and a_log and all(terms):
            dt_bias, a = sorted(terms, key=lambda each: len(each.shape))
            logits = [_narrow(flow, each) for each in (a, b, a_log, dt_bias)]
            return step.arguments(given._replace(g=logits[0], beta=logits[1]), *logits[2:])
    return None


def _inputs(flow: Flow, result: Operand | None, name: str, count: int) -> list[Any]:
    """The tensors of which this op, with no other argument, made all of `result`. Else Nones."""
    found: Any = result and flow.maker(result, f"aten::{name}")
    is_plain = found and not found.kwargs and [*map(type, found.args)] == [Operand] * count
    is_same = is_plain and result == found.results[0] and is_settled(*found.args)
    return [*found.args] if is_same else [None] * count


def _narrow(flow: Flow, x: Operand) -> Operand:
    """What `x` is a widened copy of, or else `x`."""
    cast: Any = flow.maker(x, "aten::_to_copy")
    if not (cast and x == cast.results[0] and is_settled(source := cast.args[0])):
        return x
    is_widened = source.dtype.is_floating_point and source.dtype.itemsize < x.dtype.itemsize
    return source if is_widened and source.memory.device == x.memory.device else x
