"""Cross-entropy of logits that the model first upcasts to float32. The kernel skips that copy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dsl_kernels.fusion.examples import Example
from dsl_kernels.fusion.patterns import Examples, Pattern, Plan, kernel_of, only_result
from dsl_kernels.fusion.tape import Kind, Mismatch, Step, Tape, replay
from dsl_kernels.fusion.vocabulary import JOINS
from dsl_kernels.ops.cross_entropy.binding import OP
from dsl_kernels.policy.rows.arguments import REDUCTIONS

kernel = kernel_of(OP)

_CLASSES = 64
_NARROW = (torch.bfloat16, torch.float16)


def examples(module: nn.Module | None, arguments: int, sizes: list[int]) -> Examples:
    """The logits, the labels, and perhaps the number of classes."""
    if arguments in (2, 3):
        logits, labels = Example((3, 5, _CLASSES), torch.bfloat16), Example((3, 5), torch.int64)
        yield (logits, labels, _CLASSES)[:arguments]


def match(tape: Tape) -> Plan:
    result, losses = only_result(tape), [step for step in tape.steps if step.kind is Kind.LOSS]
    if len(losses) != 1 or tape.is_enclosed or "dropout" in tape.names():
        raise Mismatch("it does more than take one cross-entropy")
    loss = losses[0]
    *moves, cast = _widening(loss.args[0])
    logits, wide = cast.sources[0], {cast, *moves}
    readers = [s for s in tape.steps if s.kind is not Kind.SIZE and wide.intersection(s.inputs)]
    if not wide.union([loss]).issuperset(readers) or wide.intersection(loss.inputs[1:]):
        raise Mismatch("it uses the float32 logits again")
    before, after = tape.part([cast], loss.inputs), tape.part([loss], [result])
    if logits.kind is not Kind.ARGUMENT or wide.intersection(after):
        raise Mismatch("it does more to the logits than widen them")
    launch = replace(loss, function=_launch)

    def run(module: nn.Module | None, arguments: Sequence[Any]) -> Any:
        values = tape.start(module, arguments)
        values[cast] = values[logits]
        # The recorded views may be valid only on the float32 copy.
        if not values[cast].is_contiguous():
            return None
        replay([*before, launch], values)
        if values[launch] is None:
            return None
        values[loss] = values[launch]
        replay(after, values)
        return values[result]

    return Plan("no float32 copy", run)


def _widening(step: Step) -> list[Step]:
    """The steps from the loss's input back to the float32 cast: rearrangements, then the cast."""
    steps = [step]
    while steps[-1].kind is Kind.MOVE and steps[-1].name not in JOINS:
        steps.append(steps[-1].sources[0])
    cast = steps[-1]
    if cast.kind is not Kind.CAST or cast.result.dtype != torch.float32:
        raise Mismatch("it does not widen its logits to float32")
    if cast.sources[0].result.dtype not in _NARROW:
        raise Mismatch("its logits are float32 already")
    return steps


def _launch(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """Runs the kernel on the arguments of `F.cross_entropy`. Returns None if it cannot."""
    if size_average is not None or reduce is not None or reduction not in REDUCTIONS:
        return None
    options = REDUCTIONS.index(reduction), ignore_index, label_smoothing, torch.float32
    return kernel(logits, target, weight, *options)


PATTERN = Pattern(
    title="cross-entropy",
    op=OP,
    is_hinted=lambda words: "cross_entropy" in words,
    examples=examples,
    is_near=lambda tape: {Kind.CAST, Kind.LOSS} <= {step.kind for step in tape.steps},
    match=match,
)
