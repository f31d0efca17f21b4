"""The experts in PyTorch's ops, one at a time. It reads the ids on the host."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dsl_kernels.ops.derivatives import pull_back
from dsl_kernels.ops.gated.formula import ACTIVATIONS
from dsl_kernels.policy.experts import ExpertsCall
from dsl_kernels.policy.experts.arguments import Tables
from dsl_kernels.policy.gemm import ROWS

DIFFERENTIABLE = {
    "x": "x",
    "w": "weights",
    "u": "up",
    "d": "down",
    "b": "up_bias",
    "c": "down_bias",
}
"""The arguments that have gradients, by their letters."""


class Arguments(NamedTuple):
    """The op's arguments but the last, `gives_kept`."""

    x: Tensor
    ids: Tensor
    weights: Tensor
    up: Tensor
    down: Tensor
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: str = "silu"
    gate: str = "halves"
    alpha: float = 1.702
    limit: float = 7.0

    @property
    def parameters(self) -> tuple[Any, ...]:
        return self.up, self.down, self.up_bias, self.down_bias

    @property
    def call(self) -> ExpertsCall:
        """It has the sizes and the form alone."""
        (experts, width, inner), (tokens, chosen) = self.down.shape, self.ids.shape
        form: Any = {"activation": self.activation, "gate": self.gate}
        return ExpertsCall(tokens, width, inner, experts, chosen, **form)


def experts(*args: Any) -> Tensor:
    given = Arguments(*args)
    x, dtype = given.x, torch.promote_types(given.x.dtype, torch.float32)
    out, count = x.new_zeros(x.shape, dtype=dtype), len(given.up)
    parameters = ([None] * count if each is None else each.unbind() for each in given.parameters)
    for number, (up, down, up_bias, down_bias) in enumerate(zip(*parameters, strict=True)):
        tokens, choices = torch.where(given.ids == number)
        hidden = activated(_linear(x[tokens], up, up_bias), given)
        rows = _linear(hidden, down, down_bias).to(dtype)
        out.index_put_(
            (tokens,), rows * given.weights[tokens, choices, None].to(dtype), accumulate=True
        )
    return out.to(x.dtype)


def results(*args: Any) -> tuple[Tensor | None, ...]:
    """The op's. What the backward's kernels read may follow, for a compiled graph to keep."""
    *own, gives_kept = args
    kept = _kept(Arguments(*own)) if gives_kept else [None] * (1 + len(Tables._fields))
    return experts(*own), *kept


@torch.no_grad()
def _kept(given: Arguments) -> list[Tensor]:
    """The activation's inputs, and the tables of slots, as the forward's kernels leave them."""
    call, ids, start = given.call, given.ids.flatten(), 0
    before = given.x.new_zeros(call.slots, call.outer)
    slot_of, token_of, weight_of, tiles, spans = tables = [
        ids.new_full((size,), fill, dtype=torch.int32)
        for size, fill in zip(call.table_sizes, (-1, -1, 0, 0, 0), strict=True)
    ]
    for expert, up in enumerate(given.up):
        (entries,) = torch.where(ids == expert)
        slots, tokens = slice(start, end := start + len(entries)), entries // call.chosen
        slot_of[entries] = torch.arange(start, end).to(slot_of)
        token_of[slots] = tokens
        weight_of.view(torch.float32)[slots] = given.weights.flatten()[entries]
        bias = None if given.up_bias is None else given.up_bias[expert]
        before[slots] = _linear(given.x[tokens], up, bias)
        spans[2 * expert], spans[2 * expert + 1] = start, len(entries)
        while start < end:
            tiles[2 * start // ROWS], tiles[2 * start // ROWS + 1] = expert, end - start
            start += ROWS
    spans[-1] = start
    return [before, *tables]


def split_backward(*passed: Any) -> tuple[Any, Any, list[Any], str, Any]:
    """The gradient, what the kernels kept, the letters of what is needed, and the arguments."""
    grad, before, *tables, letters = passed[: -len(Arguments._fields)]
    return grad, before, tables, letters, Arguments(*passed[-len(Arguments._fields) :])


def gradients(*passed: Any) -> tuple[Tensor | None, ...]:
    """It computes the forward again, and so needs nothing of what the kernels kept."""
    grad, _, _, letters, given = split_backward(*passed)
    leaves = {name: getattr(given, name) for name in map(DIFFERENTIABLE.__getitem__, letters)}
    (found,) = pull_back(lambda own: experts(*given._replace(**own)), (leaves,), lambda out: grad)
    return tuple(map(found.get, DIFFERENTIABLE.values()))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The product is rounded before it gets its bias, as in transformers."""
    return functional.linear(x, weight) if bias is None else functional.linear(x, weight) + bias


def activated(before: Tensor, given: Arguments) -> Tensor:
    act: Any = ACTIVATIONS.get(given.activation, lambda x: x.relu().square())
    if given.gate == "none":
        return act(before)
    gate, up = before.chunk(2, -1) if given.gate == "halves" else (before[:, ::2], before[:, 1::2])
    if given.activation != "clamped":
        return act(gate) * up
    gate, up = gate.clamp(max=given.limit), up.clamp(-given.limit, given.limit)
    return (up + 1) * gate * torch.sigmoid(given.alpha * gate)
