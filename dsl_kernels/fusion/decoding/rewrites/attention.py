"""Joins attention with the cache's update, the rotary embedding and the norms of q and k.

Where that has no kernel, the heads of a group still attend together, with no repeat of K and V.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels.fusion.decoding.program import Instruction, Memory, Operand
from dsl_kernels.fusion.decoding.rewrites.flow import Flow, is_dense, is_settled, reshaped
from dsl_kernels.fusion.patterns.attention.launch import IN_A_STEP
from dsl_kernels.ops.rotary import binding as rotary
from dsl_kernels.ops.step_attention.binding import OP
from dsl_kernels.ops.step_attention.formula import Arguments
from dsl_kernels.runtime import compat

_CLONE, _UPDATE = "aten::clone", "aten::index_copy_"
_ON_MASKS = {
    f"aten::{name}" for name in ("amax", "clamp", "eq", "add", "where", "isneginf", "_to_copy")
}


class _Attention(NamedTuple):
    q: Operand
    """[batch, heads, 1, size]"""
    keys: Operand
    values: Operand
    mask: Operand | None
    scale: float
    repeats: list[Instruction]
    """The copies that repeated the keys and the values."""


def rewrite(flow: Flow) -> None:
    calls = flow.named("aten::scaled_dot_product_attention")
    if flow.named(IN_A_STEP) and not calls:
        _prepare_masks_once(flow)
    for each in calls:
        if (attention := _read(flow, each)) is None:
            continue
        out, edits = _output(flow, each, (*attention.q.shape[:3], attention.values.shape[3]))
        call = _in_one_launch(flow, each, attention, out)
        if call is None and attention.repeats:
            call = Instruction("grouped_attention", _grouped, attention[:5], [out])
        if call:
            flow.edits |= edits
            flow.edits[each] = [call, *edits.get(each, [])]


def _prepare_masks_once(flow: Flow) -> None:
    """Every layer with attention by hand has done the same to the same mask."""
    firsts, same = dict[Any, Instruction](), dict[Memory, Memory]()

    def shared(value: Any) -> Any:
        if type(value) is Operand:
            return replace(value, memory=same.get(value.memory, value.memory))
        return [*map(shared, value)] if type(value) is list else value

    for each in flow.place:
        kwargs = {name: shared(value) for name, value in each.kwargs.items()}
        new = replace(each, args=tuple(map(shared, each.args)), kwargs=kwargs)
        flow.edits[each] = [new]
        is_fixed = not any(x.is_written or None in flow.readers[x] for x in each.reads + each.makes)
        if each.name.partition(".")[0] in _ON_MASKS and is_fixed:
            first = firsts.setdefault((each.name, *new.reads), new)
            if first is not new and _what_it_does(first) == _what_it_does(new):
                same |= zip(each.makes, first.makes, strict=True)
                flow.edits[each] = []


def _what_it_does(instruction: Instruction) -> tuple[Any, ...]:
    """The dtypes tell a number from an equal one of another class."""
    return instruction.args, instruction.kwargs, [x and x.dtype for x in instruction.results]


def _read(flow: Flow, instruction: Instruction) -> _Attention | None:
    """The attention of one token, however its heads are grouped."""
    q, k, v, mask, _, is_causal = instruction.first_args(6)
    if is_causal or any(len(each.shape) != 4 for each in (q, k, v, mask or q)):
        return None
    (batch, heads, rows, size), (step, head_step, row_step, last) = q.shape, q.strides
    if rows > 1:  # The heads of a group stand as the queries of one head.
        is_packed = heads == k.shape[1] and (heads == 1 or head_step == rows * row_step)
        if not is_packed or (mask and mask.shape[1:3] != (1, 1)):
            return None
        q = replace(q, shape=(batch, heads * rows, 1, size), strides=(step, row_step, size, last))
    (keys, first), (values, second) = (_unrepeated(flow, each, instruction) for each in (k, v))
    if keys.shape[:3] != values.shape[:3] or keys.shape[0] != batch or q.shape[1] % keys.shape[1]:
        return None
    scale = instruction.kwargs.get("scale")
    scale = 1 / math.sqrt(size) if scale is None else scale
    return _Attention(q, keys, values, mask, scale, [*first, *second])


def _unrepeated(flow: Flow, x: Operand, reader: Instruction) -> tuple[Operand, list[Instruction]]:
    if x.strides[1] == 0:
        return replace(x, shape=(x.shape[0], 1, *x.shape[2:])), []
    if not ((copy := flow.maker(x, _CLONE)) and is_dense(x) and x.offset == 0):
        return x, []
    source, result = copy.args[0], copy.results[0]
    if len(source.shape) != 5 or source.strides[2] or not (result and is_dense(result)):
        return x, []
    batch, heads, group, *rest = source.shape
    between = range(flow.place[copy], flow.place[reader])
    writers = (
        each for each in flow.readers[source.memory] if each and source.memory in each.writes
    )
    if x.shape != (batch, heads * group, *rest) or any(flow.place[w] in between for w in writers):
        return x, []
    strides = *source.strides[:2], *source.strides[3:]
    return replace(source, shape=(batch, heads, *rest), strides=strides), [copy]


def _output(
    flow: Flow, instruction: Instruction, shape: tuple[int, ...]
) -> tuple[Operand, dict[Instruction, list[Instruction]]]:
    """Where a contiguous result goes, and the edits that then give readers what they expect."""
    result: Any = instruction.results[0]
    if is_dense(result):
        return reshaped(result, shape), {}
    copy: Any = flow.only_reader(result)
    if copy and copy.name == _CLONE and copy.args[0] == result and is_dense(copy.results[0]):
        return reshaped(copy.results[0], shape), {copy: []}
    out = reshaped(replace(result, memory=Memory(result.memory.device), offset=0), shape)
    args = reshaped(out, result.shape), result.strides
    return out, {instruction: [Instruction("lay_out", _laid_out, args, [result])]}


def _in_one_launch(
    flow: Flow, instruction: Instruction, attention: _Attention, out: Operand
) -> Instruction | None:
    q, keys, values, mask, scale, repeats = attention
    first, second = (_update(flow, each, instruction, repeats) for each in (keys, values))
    if not (first and second and mask) or first.args[2] != second.args[2]:
        return None
    slot, k, v = first.args[2], first.args[3], second.args[3]
    is_given = all(each.memory.given is not None for each in (keys, values, slot))
    if not (is_given and is_settled(q, k, v, slot)):
        return None
    operands: Any = q, k, v, keys, values, slot, mask
    forms = [
        Arguments._make((*operands, scale, None, None, None, 0.0, None, None, False, False, True))
    ]
    for extended in _with_rotation, _with_norms:
        forms.insert(0, extended(flow, forms[0]) or forms[0])
    call = next(filter(None, (flow.call(OP, each, [out]) for each in forms)), None)
    if call:
        call.writes = keys.memory, values.memory
        flow.edits |= {first: [], second: []}
    return call


def _update(
    flow: Flow, cache: Operand, reader: Instruction, repeats: list[Instruction]
) -> Instruction | None:
    """The cache's one update, if nothing but this attention looks between the two."""
    update, *others = flow.readers[cache.memory]
    if not (update and update.name == _UPDATE and update.args[1] == 2) or update in flow.edits:
        return None
    buffer = update.args[0]
    if buffer.shape != cache.shape or not (is_dense(buffer) and is_dense(cache)):
        return None
    own = [each for each in repeats if flow.readers[each.makes[0]] == [reader]]
    is_early = (
        x is None or x.writes or flow.place[x] < flow.place[reader] for x in others if x not in own
    )
    return None if any(is_early) else update


def _with_rotation(flow: Flow, given: Any) -> Arguments | None:
    found = [_rotated(flow, each) for each in (given.q, given.k)]
    if not (found[0] and found[1]) or found[0][1:] != found[1][1:]:
        return None
    names = "q", "cos", "sin", "interleaved", "per_pair"
    rotated: Arguments = given._replace(**dict(zip(names, found[0], strict=True)), k=found[1][0])
    return rotated


def _rotated(flow: Flow, heads: Operand) -> tuple[Any, ...] | None:
    """What was rotated to give these heads, and then the tables and their form."""
    if (rotation := flow.maker(heads, rotary.OP.name)) is None:
        return None
    place = rotation.makes.index(heads.memory)
    x, result = rotation.args[place], rotation.results[place]
    cos, sin, *form = rotation.args[2:6]
    before, *tables = (_seen_alike(each, heads, result) for each in (x, cos, sin))
    if not (before and before.dtype is heads.dtype and is_settled(x, cos, sin)):
        return None
    rows = [_one_row_each(each) for each in tables]
    return (before, *rows, *form) if all(rows) else None


def _one_row_each(table: Operand | None) -> Operand | None:
    if table is None or table.strides[1]:
        return None
    shape = table.shape[0] if table.strides[0] else 1, 1, 1, table.shape[3]
    return replace(table, shape=shape)


def _with_norms(flow: Flow, given: Any) -> Arguments | None:
    first, second = flow.norm(given.q), flow.norm(given.k)
    if not (first and second) or (first.eps, first.offset) != (second.eps, second.offset):
        return None
    q, k = (
        _seen_alike(first.x, given.q, first.result),
        _seen_alike(second.x, given.k, second.result),
    )
    weights = filter(None, (first.weight, second.weight))
    if not (q and k) or any(each.memory.given is None for each in weights):
        return None
    fields = {"q_weight": first.weight, "k_weight": second.weight, "weight_offset": first.offset}
    normed: Arguments = given._replace(q=q, k=k, eps=first.eps, **fields)
    return normed


def _seen_alike(x: Operand, view: Operand, result: Any) -> Operand | None:
    """`x`, broadcast to an op's `result`, with its dimensions in the order that `view` has them."""
    lead = len(result.shape) - len(x.shape)
    steps = [0] * lead + [0 if n == 1 else s for n, s in zip(x.shape, x.strides, strict=True)]
    ours = zip(result.shape[:-1], result.strides, steps, strict=False)
    found = {(n, stride): step for n, stride, step in ours if n > 1}
    wanted = [*zip(view.shape[:-1], view.strides, strict=False)]
    ends = [(each.shape[-1], each.strides[-1], each.offset) for each in (view, result)]
    if ends[0] != ends[1] or sorted(each for each in wanted if each[0] > 1) != sorted(found):
        return None
    strides = *(found.get(each, 0) for each in wanted), x.strides[-1]
    return replace(x, shape=(*view.shape[:-1], x.shape[-1]), strides=strides)


def _grouped(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    groups = keys.shape[1], -1
    if mask is not None and mask.shape[1] > 1:
        mask = mask.squeeze(2).unflatten(1, groups)
    rows = q.squeeze(2).unflatten(1, groups)
    out = compat.scaled_dot_product_attention(rows, keys, values, mask, scale=scale)
    return out.flatten(1, 2).unsqueeze(2).contiguous()


def _laid_out(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)
