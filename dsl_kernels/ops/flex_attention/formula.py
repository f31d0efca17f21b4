"""Both passes in plain torch ops, as the fallback when our kernels may run the other pass.

PyTorch's kernels cannot be that fallback: they save different statistics, and they need the user's
function, which may have changed since the forward. Queries are processed in chunks, so memory use
stays bounded.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dsl_kernels.ops.attention.formula import query_chunks, widened
from dsl_kernels.ops.derivatives import pull_back
from dsl_kernels.ops.flex_attention import block_lists
from dsl_kernels.ops.flex_attention.blocks import Blocks
from dsl_kernels.ops.flex_attention.bound import Bound
from dsl_kernels.ops.flex_attention.evaluate import evaluate, most_turns

_SCORES_AT_ONCE = 1 << 24


@dataclass(frozen=True)
class Formula:
    query: Tensor
    key: Tensor
    value: Tensor
    score: Bound | None
    mask: Bound | None
    blocks: Blocks | None
    scale: float | None

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and the statistics that the backward kernel takes."""
        key, value = widened(self.key), widened(self.value)
        with torch.autocast(key.device.type, enabled=False):
            parts = [
                self._attend(rows, {}, widened(self.query[:, :, rows]), key, value)
                for rows in self._chunks()
            ]
        out, maximum, log_total = (torch.cat(each, 2) for each in zip(*parts, strict=True))
        return out.to(self.query.dtype), torch.stack([maximum, log_total], -1).float()

    def backward(
        self, grad_out: Tensor, grad_lse: Tensor | None, learned: Sequence[int]
    ) -> list[Tensor]:
        """The gradients of q, k, v and the learned tensors."""
        captured = self.score.tensors if self.score else ()
        shared = [self.key, self.value, *(captured[number] for number in learned)]
        wide = [widened(each) for each in shared]
        dq, totals = [], [torch.zeros_like(each) for each in wide]
        for rows in self._chunks():

            def attend(q: Tensor, k: Tensor, v: Tensor, *own: Tensor, rows: slice = rows) -> tuple:
                out, _, log_total = self._attend(
                    rows, dict(zip(learned, own, strict=True)), q, k, v
                )
                return out, log_total

            def grads(results: tuple, rows: slice = rows) -> tuple:
                out, lse = results
                to_lse = torch.zeros_like(lse) if grad_lse is None else grad_lse[:, :, rows]
                return grad_out[:, :, rows].to(out.dtype), to_lse.to(lse.dtype)

            with torch.autocast(grad_out.device.type, enabled=False):
                first, *others = pull_back(attend, (widened(self.query[:, :, rows]), *wide), grads)
            dq.append(first)
            totals = [total + each for total, each in zip(totals, others, strict=True)]
        pairs = zip([torch.cat(dq, 2), *totals], [self.query, *shared], strict=True)
        return [gradient.to(tensor.dtype) for gradient, tensor in pairs]

    def _chunks(self) -> Iterator[slice]:
        batch, heads, q_len, _ = self.query.shape
        terms = max((most_turns(each) for each in (self.score, self.mask) if each), default=1)
        return query_chunks(q_len, batch * heads * self.key.shape[2] * terms, _SCORES_AT_ONCE)

    def _attend(
        self, rows: slice, learned: dict[int, Tensor], query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The rows' output, their maximum score, and their log-sum-exp less that maximum."""
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = query @ key.mT * (query.shape[3] ** -0.5 if self.scale is None else self.scale)
        count = functools.partial(torch.arange, dtype=torch.int32, device=query.device)
        at = {
            "b": count(scores.shape[0]).view(-1, 1, 1, 1),
            "h": count(scores.shape[1]).view(-1, 1, 1),
            "q": count(rows.start, rows.stop).view(-1, 1),
            "kv": count(scores.shape[3]),
        }
        visible = self._visible(at)
        if self.score:
            tensors = tuple(learned.get(i, each) for i, each in enumerate(self.score.tensors))
            # A hidden score must get no gradient, even where the function's slope is not finite.
            score = torch.where(visible, scores, scores.detach()).float()
            modified = evaluate(self.score._replace(tensors=tensors), key.device, score=score, **at)
            scores = modified.to(scores.dtype).expand_as(scores)
        scores = torch.where(visible, scores, -torch.inf)
        maximum = scores.detach().amax(-1, keepdim=True)
        is_hidden = maximum.isneginf()
        p = (scores - maximum.masked_fill(is_hidden, 0)).exp()
        total = p.sum(-1, keepdim=True).masked_fill(is_hidden, 1)
        return p / total @ value, maximum[..., 0], total.log()[..., 0]

    def _visible(self, at: dict[str, Tensor]) -> Tensor:
        if self.mask is None or self.blocks is None:
            return at["kv"] >= 0
        allowed = evaluate(self.mask, self.query.device, **at)
        return block_lists.listed(self.blocks, lambda *_: allowed)(*at.values())
