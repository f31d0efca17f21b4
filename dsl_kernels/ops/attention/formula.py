"""Both passes in plain torch ops, as the fallback when our kernels may run the other pass.

Stock's kernels cannot be that fallback, since they save different statistics and draw a different
dropout mask. Queries are processed in chunks, so memory use stays bounded unless this code is
itself being differentiated.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dsl_kernels.ops.attention import dropout

_SCORES_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class Formula:
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    seed: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float | None
    sinks: Tensor | None = None
    """One more score for each row, whose key has no value. It is [batch, heads, queries, 1]."""
    cap: float | None = None
    """With a soft cap, a score becomes `cap * tanh(score / cap)` before it is masked."""

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and the statistics that the backward kernel takes."""
        outs, statistics = [], []
        with torch.autocast(self.query.device.type, enabled=False):
            key, value = self._repeated(self.key), self._repeated(self.value)
            for rows in self._chunks():
                p, maximum, total = self._softmax(self._scores(key, rows), rows)
                outs.append(self._dropped(p, rows) @ value)
                statistics.append(torch.cat([maximum, total.log()], -1))
        return torch.cat(outs, 2).to(self.query.dtype), torch.cat(statistics, 2).float()

    def backward(self, grad_out: Tensor, of_mask: bool) -> list[Tensor | None]:
        """The gradients of q, k, v, the mask if it is asked for, and any sinks."""
        dq, dmask, dsinks = [], [], []
        with torch.autocast(self.query.device.type, enabled=False):
            key, value = self._repeated(self.key), self._repeated(self.value)
            dk, dv = torch.zeros_like(key), torch.zeros_like(value)
            for rows in self._chunks():
                p, maximum, total = self._softmax(scores := self._scores(key, rows), rows)
                # Unlike slicing and `unflatten`, `narrow` and `reshape` take batched gradients.
                do = widened(grad_out.narrow(2, rows.start, rows.stop - rows.start))
                dp = self._dropped(do @ value.mT, rows)
                ds = p * (dp - (delta := (p * dp).sum(-1, keepdim=True)))
                if of_mask:
                    dmask.append(ds.sum_to_size(self._mask_rows(rows).shape))
                if self.sinks is not None:
                    dsinks.append(-delta * (self.sinks[:, :, rows] - maximum).exp() / total)
                if self.cap is not None:
                    ds = ds * (1 - (scores / self.cap).square())
                dv = dv + self._dropped(p, rows).mT @ do
                dk = dk + ds.mT @ widened(self.query[:, :, rows]) * self._scale
                dq.append(ds @ key * self._scale)
        groups = (*self.key.shape[:2], self.query.shape[1] // self.key.shape[1])
        dk, dv = (each.reshape(*groups, *each.shape[2:]).sum(2) for each in (dk, dv))
        gradients = [each.to(self.query.dtype) for each in (torch.cat(dq, 2), dk, dv)]
        of_sinks = [torch.cat(dsinks, 2)] if dsinks else []
        if not of_mask or self.mask is None:
            return [*gradients, None, *of_sinks]
        summed = torch.cat(dmask, -2).sum_to_size(self.mask.shape)
        return [*gradients, summed.to(self.mask.dtype), *of_sinks]

    @property
    def _scale(self) -> float:
        return self.query.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def _scores_shape(self) -> tuple[int, ...]:
        return *self.query.shape[:3], self.key.shape[2]

    def _chunks(self) -> Iterator[slice]:
        batch, heads, q_len, kv_len = self._scores_shape
        return query_chunks(q_len, batch * heads * kv_len, _SCORES_AT_ONCE)

    def _repeated(self, tensor: Tensor) -> Tensor:
        return widened(tensor).repeat_interleave(self.query.shape[1] // tensor.shape[1], 1)

    def _mask_rows(self, rows: slice) -> Tensor:
        assert self.mask is not None
        return self.mask if self.mask.shape[-2] == 1 else self.mask[..., rows, :]

    def _scores(self, key: Tensor, rows: slice) -> Tensor:
        scores = widened(self.query[:, :, rows]) @ key.mT * self._scale
        return scores if self.cap is None else (scores / self.cap).tanh() * self.cap

    def _softmax(self, scores: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Returns P, each row's maximum, and its unnormalised sum. A fully masked row has P = 0."""
        if self.is_causal:
            visible = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril(rows.start)
            scores = scores.masked_fill(~visible, -torch.inf)
        if self.mask is not None:
            mask = self._mask_rows(rows)
            is_boolean = mask.dtype == torch.bool
            scores = scores.masked_fill(~mask, -torch.inf) if is_boolean else scores + mask
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks[:, :, rows]], -1)
        maximum = scores.detach().amax(-1, keepdim=True)
        p = (scores - maximum.masked_fill(maximum.isneginf(), 0)).exp()
        total = p.sum(-1, keepdim=True)
        p = p if self.sinks is None else p[..., :-1]
        return p / total.masked_fill(total == 0, 1), maximum, total

    def _dropped(self, values: Tensor, rows: slice) -> Tensor:
        if self.seed is None:
            return values
        kept = dropout.kept(self.seed, self.dropout_p, self._scores_shape, rows)
        return values * kept / (1 - self.dropout_p)


def query_chunks(q_len: int, scores_a_query: int, most_scores: int) -> Iterator[slice]:
    step = max(most_scores // max(scores_a_query, 1), 1)
    return (slice(start, min(start + step, q_len)) for start in range(0, max(q_len, 1), step))


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
