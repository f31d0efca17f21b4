"""Cross-entropy of logits that the model first upcasts to float32. The kernel skips that copy."""

from __future__ import annotations

import inspect

import torch
from torch import Tensor, nn

from dsl_kernels.fusion.examples import Example
from dsl_kernels.fusion.patterns import Examples, Pattern, Rewrite, Where, kernel_of, only_result
from dsl_kernels.fusion.tape import Action, Kind, Mismatch, Tape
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


def match(tape: Tape) -> Rewrite:
    result, losses = only_result(tape), tape.of_kind(Kind.LOSS)
    if len(losses) != 1 or tape.of_kind(Kind.RANDOM, Kind.CHILD):
        raise Mismatch("it does more than take one cross-entropy")
    loss = losses[0]
    call = inspect.signature(loss.function).bind(*loss.args, **loss.kwargs)
    call.apply_defaults()
    given = call.arguments
    *moves, cast = _widening(given["input"])
    logits, wide = cast.operands[0], {cast, *moves}
    readers = [s for s in tape.actions if s.kind is not Kind.NUMBER and wide.intersection(s.inputs)]
    if not wide.union([loss]).issuperset(readers) or sum(each in wide for each in loss.inputs) > 1:
        raise Mismatch("it uses the float32 logits again")
    if logits.kind is not Kind.ARGUMENT or result in wide:
        raise Mismatch("it does more to the logits than widen them")
    if (given["size_average"], given["reduce"]) != (None, None) or given[
        "reduction"
    ] not in REDUCTIONS:
        raise Mismatch("it asks for its reduction in another way")
    options = REDUCTIONS.index(given["reduction"]), given["ignore_index"], given["label_smoothing"]

    def launch(logits: Tensor, target: Tensor, weight: Tensor | None) -> Tensor | None:
        return kernel(logits, target, weight, *options, torch.float32)

    inputs = given["input"], given["target"], given["weight"]
    return Rewrite("no float32 copy", launch, inputs, loss, skipped=cast)


def _widening(action: Action) -> list[Action]:
    """The actions from the loss's input back to the float32 cast: rearrangements, then the cast."""
    actions = [action]
    while actions[-1].kind is Kind.MOVE and actions[-1].name not in JOINS:
        actions.append(actions[-1].operands[0])
    cast = actions[-1]
    if cast.kind is not Kind.CAST or cast.result.dtype != torch.float32:
        raise Mismatch("it does not widen its logits to float32")
    if cast.operands[0].result.dtype not in _NARROW:
        raise Mismatch("its logits are float32 already")
    return actions


PATTERN = Pattern(
    title="cross-entropy",
    op=OP,
    where=Where.PROPERTY,
    is_hinted=lambda words: "cross_entropy" in words,
    examples=examples,
    is_near=lambda tape: "float" in tape.words if tape.refusal else bool(tape.of_kind(Kind.CAST)),
    match=match,
)
