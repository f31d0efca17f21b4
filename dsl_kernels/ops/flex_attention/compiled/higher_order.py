"""Reads the node that Dynamo makes of a call to PyTorch's `flex_attention`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from dsl_kernels import Compiled, Decline, HigherOrder
from dsl_kernels.ops.flex_attention import binding, blocks
from dsl_kernels.ops.flex_attention.compiled import custom_ops, script
from dsl_kernels.ops.flex_attention.compiled.custom_ops import Functions
from dsl_kernels.ops.flex_attention.mods import Mods
from dsl_kernels.policy.expression import INPUTS
from dsl_kernels.runtime.graphs.sites import example_of


def arguments(node: Node) -> tuple[Any, ...] | Decline:
    """Returns the arguments of `attend`, with FX nodes for values known only at run time."""
    given: Any = node.args
    query, key, value, score_mod, block_mask, scale, options, by_score, by_mask = given
    if why := binding.problem_with_options(False, options, None):
        return why
    lengths, lists, (*block_size, mask_mod) = block_mask[:2], block_mask[2:6], block_mask[-3:]
    kinds = (Tensor,), (int, torch.SymInt), (float, torch.SymFloat)
    every = list(dict.fromkeys((*by_score, *by_mask)))
    captured = [[each for each in every if isinstance(_example(each), kind)] for kind in kinds]
    order = [each for kind in captured for each in kind]
    if len(order) != len(every):
        return Decline("a compiled function captures something other than tensors and numbers")
    score, mask = (getattr(node.graph.owning_module, each.target) for each in (score_mod, mask_mod))
    if _computes_on_learned_alone(score):
        return Decline("the compiled score_mod computes on a learned tensor alone; do that outside")
    try:
        score_text = "" if _is_identity(score) else _written(score, by_score, order)
        mask_text = "" if _hides_nothing(mask, block_size) else _written(mask, by_mask, order)
    except script.Unwritable as error:
        return Decline(f"cannot compile {error}: the operation is not supported")
    lists = [each for each in lists if each is not None and mask_text]
    sizes = [*lengths, *block_size] if mask_text else []
    tensors, integers, floats = captured
    functions = Functions(score_text, mask_text, tensors, integers, floats, lists, sizes, scale)
    return query, key, value, example_of(node)[0].dtype, *functions


def attend(query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype, *functions: Any) -> Any:
    """Returns what PyTorch's op does: the output, and each row's LSE and maximum in base 2."""
    query, key, value = (each.to(dtype) for each in (query, key, value))  # as autocast would
    out, lse, statistics = custom_ops.both_passes(
        Functions(*functions), query, *binding.batched(query, key, value)
    )
    return out, lse / math.log(2), statistics[..., 0] / math.log(2)


def as_direct(
    query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype, *functions: Any
) -> tuple[Any, ...]:
    operands = (each.to(dtype) for each in (query, key, value))
    options = *Functions(*functions).as_arguments(), True, False, None, None
    return *operands, *options, Mods(raises=False)


def _written(function: GraphModule, captures: Sequence[Any], order: list[Any]) -> str:
    """Writes a function as a script.

    Both of a call's scripts take every value that either function captures, in the given `order`.
    """
    placeholders = function.graph.find_nodes(op="placeholder")
    count = len(placeholders) - len(captures)
    positions = [*range(count), *(count + order.index(each) for each in captures)]
    given = dict(zip(placeholders, positions, strict=True))
    return script.write(given, count + len(order), _steps(function), _result(function))


def _computes_on_learned_alone(score_mod: GraphModule) -> bool:
    """Whether a step computes on a learned tensor without using the score or an index.

    Such a step would run inside our custom op, where autograd does not see it.
    """
    varying = set(score_mod.graph.find_nodes(op="placeholder")[: len(INPUTS)])
    for step in _steps(score_mod):
        if not varying.isdisjoint(step.all_input_nodes):
            varying.add(step)
        elif getattr(example_of(step), "requires_grad", False):
            return True
    return False


def _is_identity(score_mod: GraphModule) -> bool:
    return _result(score_mod) is next(iter(score_mod.graph.nodes)) and not _steps(score_mod)


def _hides_nothing(mask_mod: GraphModule, block_size: list[Any]) -> bool:
    """Whether this is the one fully visible block that PyTorch makes for a call with no mask."""
    steps = [each.target for each in _steps(mask_mod)]
    return block_size == [blocks.WHOLE] * 2 and steps == ["new_ones"]


def _steps(function: GraphModule) -> list[Node]:
    return [each for each in function.graph.nodes if each.op not in ("placeholder", "output")]


def _result(function: GraphModule) -> Any:
    result = function.graph.output_node().args[0]
    return result[0] if isinstance(result, tuple) else result


def _example(value: Any) -> Any:
    return example_of(value) if isinstance(value, Node) else value


COMPILED = Compiled(
    function=attend,
    higher_order=HigherOrder(
        schema="(Tensor query, Tensor key, Tensor value, ScalarType dtype, "
        f"{custom_ops.FUNCTIONS}) -> (Tensor, Tensor, Tensor)",
        arguments=arguments,
        as_direct=as_direct,
    ),
)
