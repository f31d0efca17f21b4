"""PyTorch's FlexAttention, adapted to accept the same calls as our kernels and agree with them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule
from torch.nn.attention.flex_attention import BlockMask

from dsl_kernels.ops.flex_attention import block_lists, blocks, original
from dsl_kernels.runtime import compat, signals
from dsl_kernels.runtime.dispatch import tensors
from dsl_kernels.runtime.log import warn_once

MOST_SCORES = {"cuda": 1 << 25, "cpu": 1 << 28}
"""Calls with more scores are compiled, since unfused code keeps several copies of every score."""

_LEAST_CPU_HEAD = 24
"""With narrower heads and no AVX-512, Inductor's CPU kernel overruns some blocks of keys."""

_compiled: dict[Hashable, Callable[..., Any]] = {}
_refused: set[Hashable] = set()


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: BlockMask | None,
    *options: Any,
    return_aux: Any,
) -> Any:
    """`options` are `scale`, `enable_gqa`, `return_lse` and `kernel_options`."""

    def call(function: Callable[..., Any], mask: BlockMask | None) -> Any:
        return function(query, key, value, score_mod, mask, *options, return_aux=return_aux)

    def unfused() -> Any:
        mask = None if block_mask is None else block_lists.folded(block_mask)
        return call(original.flex_attention, mask)

    if not query.dim() == key.dim() == value.dim() == 4:
        return call(original.flex_attention, block_mask)  # to raise PyTorch's own error
    if blocks.needs_expanding(query, key, block_mask):
        key, value = (each.expand(query.shape[0], -1, -1, -1) for each in (key, value))
    if block_mask is not None:
        lacks_lists_by_key = block_mask.q_indices is None and torch.is_grad_enabled()
        if blocks.is_longer(block_mask, query, key):
            block_mask = block_lists.cropped(block_mask, query.shape[2], key.shape[2])
        elif lacks_lists_by_key:
            block_mask = block_lists.cropped(block_mask, *block_mask.seq_lengths)
    if torch.compiler.is_compiling() or not _is_worth_compiling(query, key, value):
        return unfused()

    kind = (
        *(
            _code_of(score_mod),
            block_mask and (_code_of(block_mask.mask_mod), block_mask.BLOCK_SIZE),
        ),
        *(query.dtype, query.device, query.shape[3], value.shape[3], torch.is_grad_enabled()),
        *(repr(options[2:]), return_aux),
    )

    def fused(function: Callable[..., Any]) -> Any:
        q, k, scale = _widened(query, key, options[0])
        return function(
            q, k, value, score_mod, block_mask, scale, *options[1:], return_aux=return_aux
        )

    return _compiled_or_else(kind, fused, unfused)


def _widened(
    query: Tensor, key: Tensor, scale: float | None
) -> tuple[Tensor, Tensor, float | None]:
    """Pads narrow heads on the CPU with zeros, which leaves the scores as they are."""
    size = query.shape[3]
    if not query.is_cpu or size >= _LEAST_CPU_HEAD:
        return query, key, scale
    query, key = (F.pad(each, (0, _LEAST_CPU_HEAD - size)) for each in (query, key))
    return query, key, size**-0.5 if scale is None else scale


def _is_worth_compiling(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if (
        compat.KERNELS.missing
        or compat.under_transform()
        or not tensors.are_plain([query, key, value])
    ):
        return False
    scores = query.shape[:3].numel() * key.shape[2]
    return scores > MOST_SCORES.get(query.device.type, MOST_SCORES["cuda"])


def _compiled_or_else(
    kind: Hashable, call: Callable[[Callable[..., Any]], Any], unfused: Callable[[], Any]
) -> Any:
    """Runs a call through `torch.compile`, or unfused if compiling fails.

    Each kind of call has its own compiled copy, which is replaced if it hits the recompile limit.
    """
    failure = None
    while kind not in _refused and failure is None:
        is_new = kind not in _compiled
        if is_new:
            # Without `fullgraph`, a graph break would silently run the unfused code, which ignores
            # the block lists.
            copy = original.copy_of(original.flex_attention)
            _compiled[kind] = torch.compile(copy, fullgraph=True, backend=_inductor_as_eager)
        try:
            # Compile the backward now, so that a failure comes while we can still fall back.
            with compat.compiling_backward_at_once():
                return call(_compiled[kind])
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            signals.reraise_if_from_handler(error)
            _compiled.pop(kind, None)
            failure = str(error).strip().partition("\n")[0] if is_new else None
    result = unfused()  # If the call itself is at fault, this raises and nothing is remembered.
    if failure is not None:
        _refused.add(kind)
        message = "PyTorch cannot compile a large flex_attention call, so it builds every score"
        warn_once(kind, f"{message}: {failure}")
    return result


def _inductor_as_eager(module: GraphModule, inputs: Any) -> Any:
    """Inductor, with the functions' indices widened to the int64 that they are in eager code."""
    for call in module.graph.find_nodes(
        op="call_function", target=torch.ops.higher_order.flex_attention
    ):
        score_mod, mask_mod = call.args[3], call.args[4][-1]
        _widen_indices(getattr(module, score_mod.target), slice(1, 5))
        _widen_indices(getattr(module, mask_mod.target), slice(4))
    return compat.stock_inductor(module, inputs)


def _widen_indices(function: GraphModule, indices: slice) -> None:
    graph = function.graph
    parameters = graph.find_nodes(op="placeholder")
    for index in parameters[indices]:
        if users := list(index.users):
            with graph.inserting_after(parameters[-1]):
                wide = graph.call_method("long", (index,))
            for user in users:
                user.replace_input_with(index, wide)
    function.recompile()


def _code_of(function: Any) -> Any:
    return getattr(function, "__code__", type(function))
