"""The custom ops that stand for both of FlexAttention's passes in a compiled graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsl_kernels import custom_op, direct
from dsl_kernels.ops.attention import shapes
from dsl_kernels.ops.flex_attention import backward, binding
from dsl_kernels.ops.flex_attention.backward import Scores
from dsl_kernels.ops.flex_attention.compiled.script import Script
from dsl_kernels.ops.flex_attention.mods import Mods

_run = direct(binding.OP, use_profile=False)


class Mask(NamedTuple):
    """What our ops read of a `BlockMask`."""

    mask_mod: Script
    seq_lengths: tuple[int, ...]
    BLOCK_SIZE: tuple[int, ...]
    kv_num_blocks: Tensor
    kv_indices: Tensor
    full_kv_num_blocks: Tensor | None = None
    full_kv_indices: Tensor | None = None


class Functions(NamedTuple):
    """What turns Q @ K.T into a call's scores. These are the last arguments of each op below."""

    score_mod: str
    mask_mod: str
    """Script texts, or "" for none. Each captures `tensors`, `integers` and `floats`, in order."""
    tensors: Sequence[Any]
    integers: Sequence[Any]
    floats: Sequence[Any]
    lists: Sequence[Any]
    sizes: Sequence[Any]
    """The block mask's two or four lists, and its `seq_lengths` followed by its `BLOCK_SIZE`."""
    scale: Any

    def as_arguments(self) -> tuple[Script | None, Mask | None, Any]:
        """A call's `score_mod`, `block_mask` and `scale`."""
        captured = (*self.tensors, *self.integers, *self.floats)
        score_mod = Script(self.score_mod, captured) if self.score_mod else None
        if not self.mask_mod:
            return score_mod, None, self.scale
        sizes = tuple(self.sizes[:2]), tuple(self.sizes[2:])
        return score_mod, Mask(Script(self.mask_mod, captured), *sizes, *self.lists), self.scale


FUNCTIONS = (
    "str score_mod, str mask_mod, Tensor[] tensors, SymInt[] integers, float[] floats, "
    "Tensor[] lists, SymInt[] sizes, float scale"
)


def _forward(
    query: Tensor, key: Tensor, value: Tensor, *functions: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the LSE, and the statistics."""
    options = *Functions(*functions).as_arguments(), True, False, None, binding.FOR_BACKWARD
    with torch.no_grad():
        out, lse, statistics = _run(query, key, value, *options, Mods(raises=False))
    if out.stride() != query.stride() or out.shape != query.shape:
        out = _laid_out_like(out, shapes.new_result(query.to("meta"), value))
    return out, lse, statistics


def _new_results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    rows = query.shape[:3]
    out = shapes.new_result(query, value)
    return out, *(query.new_empty(shape, dtype=torch.float32) for shape in (rows, (*rows, 2)))


def _backward(
    inputs: list[Tensor],
    statistics: Tensor,
    grad_lse: Tensor | None,
    needed: list[bool],
    *rest: Any,
) -> list[Tensor]:
    """The gradients of those among q, k, v and the captured tensors that need one."""
    functions = Functions(*rest)
    # At run time two of the graph's values may be the same tensor, with only one of them learned.
    # Detaching gives each its own identity.
    tensors = [each.detach() for each in functions.tensors]
    score_mod, mask, scale = functions._replace(tensors=tensors).as_arguments()
    wanted = "".join(name for name, needs in zip("qkv", needed, strict=False) if needs)
    learned = {id(each) for each, needs in zip(tensors, needed[3:], strict=True) if needs}
    with torch.no_grad():
        scores = Scores.traced(score_mod, mask, scale, statistics.device)
        read = scores.score.tensors if scores.score else ()
        numbers = tuple(i for i, each in enumerate(read) if id(each) in learned)
        found = backward.run(inputs, statistics, grad_lse, scores, wanted, numbers)
    by_tensor = {id(read[i]): gradient for i, gradient in zip(numbers, found[3:], strict=True)}
    gradients = *found[:3], *(by_tensor.get(id(each)) for each in tensors)
    every = zip(gradients, (*inputs[:3], *tensors), needed, strict=True)
    return [_laid_out_like(gradient, like) for gradient, like, needs in every if needs]


def _new_gradients(
    inputs: list[Tensor],
    statistics: Tensor,
    grad_lse: Tensor | None,
    needed: list[bool],
    *rest: Any,
) -> list[Tensor]:
    every = zip((*inputs[:3], *Functions(*rest).tensors), needed, strict=True)
    return [torch.empty_like(like) for like, needs in every if needs]


def _laid_out_like(tensor: Tensor | None, like: Tensor) -> Tensor:
    """`tensor` with the strides that the fake gave, which are those of `empty_like(like)`."""
    if tensor is None:
        return torch.zeros_like(like)
    if tensor.stride() == like.stride() and like.is_contiguous():
        return tensor
    strides = torch.empty_like(like, device="meta").stride()
    if tensor.stride() == strides:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


_forward_op = custom_op(
    binding.OP,
    f"flex_attention_forward(Tensor query, Tensor key, Tensor value, {FUNCTIONS}) "
    "-> (Tensor, Tensor, Tensor)",
    body=_forward,
    fake=_new_results,
)
_backward_op = custom_op(
    backward.OP,
    "flex_attention_backward(Tensor[] inputs, Tensor statistics, Tensor? grad_lse, bool[] needed, "
    f"{FUNCTIONS}) -> Tensor[]",
    body=_backward,
    fake=_new_gradients,
)


class _BothPasses(torch.autograd.Function):
    """This runs only while a graph is traced."""

    @staticmethod
    def forward(ctx: Any, functions: Functions, *inputs: Tensor) -> Any:
        """`inputs` are q, k, v and the captured tensors."""
        functions = functions._replace(tensors=inputs[3:])
        out, lse, statistics = _forward_op(*inputs[:3], *functions)
        ctx.save_for_backward(out, statistics, *inputs, *functions.lists)
        ctx.functions = functions
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return out, lse, statistics

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> Any:
        out, statistics, query, key, value, *read = ctx.saved_tensors
        count, needed = len(ctx.functions.tensors), list(ctx.needs_input_grad[1:])
        functions = ctx.functions._replace(tensors=read[:count], lists=read[count:])
        inputs = [query, key, value, out, torch.zeros_like(out) if grad_out is None else grad_out]
        gradients = iter(_backward_op(inputs, statistics, grad_lse, needed, *functions))
        return None, *(next(gradients) if needs else None for needs in needed)


def both_passes(functions: Functions, query: Tensor, key: Tensor, value: Tensor) -> Any:
    """The output, the LSE and the statistics, with gradients for the first two."""
    return _BothPasses.apply(functions, query, key, value, *functions.tensors)
