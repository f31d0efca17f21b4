"""Reads what the code does between its two products, as arithmetic on the scores."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.fusion.patterns.attention.masking import Step, rounded
from dsl_kernels.fusion.probing import SERVED_DTYPES, Probe
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, Tape

_TIMES, _OVER = {"mul", "multiply"}, {"div", "truediv", "divide", "true_divide"}
_PLUS, _MINUS = {"add"}, {"sub", "subtract"}


@dataclass
class Scores:
    """Before the `steps`, a score is `scale * q . k`, or `cap * tanh` of that over `cap`."""

    scale: float = 1.0
    cap: float | None = None
    factors: list[tuple[Action, int]] = field(default_factory=list)
    """Tensors that multiply whole rows, each with its power, which is 1 or -1."""
    steps: list[Step] = field(default_factory=list)
    masks: list[Action] = field(default_factory=list)
    """The tensors that the steps take, in order."""
    sinks: Action | None = None
    is_gated: bool = False
    """Whether the sinks are no part of the softmax, and scale its result."""
    sinks_lack_keys: bool = False
    """Whether the sinks have no last dimension of 1."""
    dropout_p: float = 0.0
    actions: list[Action] = field(default_factory=list)
    """All that have been read."""

    @property
    def tensors(self) -> list[Action]:
        return [*(each for each, _ in self.factors), *self.masks]

    def form(self) -> str:
        parts = {"mask": self.masks, "soft cap": self.cap, "sinks": self.sinks}
        return ", ".join(name for name, has in parts.items() if has) or "plain"


def read(tape: Tape, product: Action, weights: Action, live: set[Action]) -> Scores:
    """`live` are the actions that follow from the product."""
    found = Scores(actions=[each for each in tape.between([product], [weights]) if each in live])
    softmax, cut = _softmax(found, weights)
    top = _without_maximum(softmax.operands[0])
    if cut is not None:
        top = _without_sinks(found, top, cut, live)
    last = product
    for action in (each for each in tape.between([product], [top]) if each in live):
        is_chained = [each for each in action.operands if each in live] == [last]
        if not (is_chained and _has_shape_of(action, product)):
            raise Mismatch(f"it also uses {action.name}")
        _apply(found, action, last)
        last = action
    if not (0 < found.scale < math.inf and _has_shape_of(weights, product)):
        raise Mismatch("its scale is not a positive number")
    if odd := {x.result.dtype for x in found.actions if x.result}.difference(SERVED_DTYPES):
        raise Mismatch(f"it computes in {odd.pop()}")
    return found


def read_gate(tape: Tape, found: Scores, product: Action, live: set[Action]) -> Action | None:
    """`product * sigmoid(logsumexp(scores) - sinks)`, which is the other way to write sinks."""
    softmax = next(each for each in found.actions if each.name == "softmax")
    totals = (x for x in tape.actions if x.name == "logsumexp" and x.operands == softmax.operands)
    gates = (x for x in tape.actions if x.name in _TIMES and product in x.operands)
    total, gated = next(totals, None), next(gates, None)
    if found.sinks or not (total and gated and _is_along_keys(total)):
        return None
    steps = [each for each in tape.between([total, product], [gated]) if each in live]
    sinks = [x for each in steps for x in each.operands if x not in live]
    if len(sinks) != 1 or gated.result != product.result:
        return None
    found.sinks_lack_keys = len(total.result.shape) < len(product.result.shape)

    def formula(total: Tensor, sinks: Tensor, out: Tensor) -> list[Tensor]:
        gate = (total - sinks).sigmoid()
        return [out * (gate[..., None] if found.sinks_lack_keys else gate)]

    if not Probe(tape, [total, *sinks, product], [gated]).agrees_with(formula):
        return None
    found.sinks, found.is_gated = sinks[0], True
    return gated


def _softmax(found: Scores, weights: Action) -> tuple[Action, slice | None]:
    """The softmax that gives the weights, and the slice of its keys that is taken, if any."""
    action, cut = weights, None
    while action.name != "softmax":
        if action.name == "dropout" and not found.dropout_p and "training" in action.kwargs:
            found.dropout_p = float(action.kwargs["p"])
        elif action.name == "getitem" and cut is None:
            cut = _last_slice(action)
        elif not _is_copy(action):
            raise Mismatch(f"it also uses {action.name}")
        action = action.operands[0]
    if not _is_along_keys(action):
        raise Mismatch("its softmax is not over the keys")
    return action, cut


def _last_slice(action: Action) -> slice:
    index = action.args[1] if type(action.args[1]) is tuple else action.args[1:]
    whole = (slice(None),) * (len(action.result.shape) - 1)
    if index[:-1] not in ((...,), whole) or index[-1] not in (slice(-1), slice(1, None)):
        raise Mismatch("it takes a part of its weights")
    return index[-1]


def _without_maximum(action: Action) -> Action:
    """Taking each row's maximum from it changes no weight."""
    while _is_copy(action):
        action = action.operands[0]
    if action.name not in _MINUS or len(action.operands) != 2 or action.kwargs:
        return action
    scores, peak = action.operands
    if peak.name == "detach":
        peak = peak.operands[0]
    is_kept = peak.result.shape == (*scores.result.shape[:-1], 1)
    if peak.name == "piece" and peak.args[1] == 0:
        peak = peak.operands[0]
    is_maximum = peak.name in ("max", "amax") and peak.operands == [scores] and is_kept
    return scores if is_maximum and _is_along_keys(peak) else action


def _without_sinks(found: Scores, joined: Action, cut: slice, live: set[Action]) -> Action:
    if joined.name not in ("cat", "concat", "concatenate") or len(joined.operands) != 2:
        raise Mismatch("it takes a part of its weights")
    scores, sinks = joined.operands[:: 1 if cut == slice(-1) else -1]
    is_one = sinks.result.shape[-1] == sinks.resized.shape[-1] == 1
    if sinks in live or not (is_one and _is_along_keys(joined)):
        raise Mismatch("it takes a part of its weights")
    found.sinks = sinks
    return scores


def _apply(found: Scores, action: Action, scores: Action) -> None:
    name, dtype, args = action.name, action.result.dtype, action.args
    is_first, others = args[0] is scores, [each for each in args if each is not scores]
    is_binary = len(args) == 2 and not action.kwargs
    if _is_copy(action):
        found.steps += [Step("round", dtype)] * bool(found.steps)
    elif name == "tanh" and not (found.steps or found.cap):
        found.cap = 1.0
    elif is_binary and (name in _TIMES or (name in _OVER and is_first)):
        _multiply(found, action, others[0], 1 if name in _TIMES else -1)
    elif is_binary and (name in _PLUS or (name in _MINUS and is_first)) and _is_tensor(others[0]):
        found.steps.append(Step("add", dtype, 1.0 if name in _PLUS else -1.0))
        found.masks.append(others[0])
    elif name in ("masked_fill", "where") and (fill := _fill(action, scores)):
        found.steps.append(fill[0])
        found.masks.append(fill[1])
    else:
        raise Mismatch(f"it also uses {name}")


def _multiply(found: Scores, action: Action, factor: Any, power: int) -> None:
    if (number := _number(factor)) is not None:
        found.scale *= number**power
        found.cap = found.cap and found.cap * number**power
        found.steps += [Step("scale", action.result.dtype, number**power)] * bool(found.steps)
    elif found.steps or found.cap or factor.resized.shape[-1:] not in ((), (1,)):
        raise Mismatch("it multiplies its scores by a tensor")
    else:
        found.factors.append((factor, power))


def _fill(action: Action, scores: Action) -> tuple[Step, Action] | None:
    if action.name == "masked_fill":
        given = dict(zip(("input", "mask", "value"), action.args, strict=False)) | action.kwargs
        condition, shown, value = given["mask"], given["input"], given["value"]
    elif len(action.args) == 3:
        condition, shown, value = action.args
        if action.function is torch.Tensor.where:
            condition, shown = shown, condition
    else:
        return None
    hides = (action.name == "masked_fill") == (shown is scores)
    number = _number(value if shown is scores else shown)
    if number is None or condition.result.dtype != torch.bool:
        return None
    return Step("fill", dtype := action.result.dtype, rounded(number, dtype), hides), condition


def _number(value: Any) -> float | None:
    """A constant of the code's, which it may have put into a tensor."""
    if type(value) is not Action:
        return float(value) if isinstance(value, numbers.Real) else None
    if value.kind is Kind.NUMBER:
        if value.varying:
            raise Mismatch("its scale depends on the size of the batch")
        return float(value.result)
    if value.result.shape or value.name not in ("tensor", "full", "to"):
        return None
    number = _number(value.args[1 if value.name == "full" else 0]) if value.args else None
    return number and rounded(number, value.result.dtype)


def _is_tensor(value: Any) -> bool:
    return type(value) is Action and value.kind is not Kind.NUMBER


def _is_copy(action: Action) -> bool:
    return action.kind is Kind.CAST or action.name in ("contiguous", "clone")


def _is_along_keys(action: Action) -> bool:
    dim = [*action.args[1:2], action.kwargs.get("dim", action.kwargs.get("axis"))][0]
    return dim in (-1, len(action.operands[0].result.shape) - 1)


def _has_shape_of(action: Action, other: Action) -> bool:
    pairs = (action.result, other.result), (action.resized, other.resized)
    return all(ours and ours.shape == theirs.shape for ours, theirs in pairs)
