"""The gated delta rule in PyTorch's ops, in float32 or wider."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dsl_kernels.policy.delta_rule.arguments import CHUNK

DIFFERENTIABLE = ("q", "k", "v", "g", "beta", "initial_state")
_EPSILON = 1e-6


class Arguments(NamedTuple):
    """The op's arguments, in the order of its schema."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    scale: float
    initial_state: Tensor | None = None
    output_final_state: bool = False
    normalises: bool = False
    cu_seqlens: Tensor | None = None

    @property
    def state_shape(self) -> tuple[int, ...]:
        offsets = self.cu_seqlens
        sequences = self.q.shape[0] if offsets is None else offsets.shape[0] - 1
        return sequences, self.v.shape[2], self.k.shape[3], self.v.shape[3]


def gated_delta_rule(*args: Any) -> tuple[Tensor, Tensor | None]:
    """A chunk at a time. It is what the op falls back to."""
    return _over_sequences(_by_chunks, Arguments(*args))


def recurrence(*args: Any) -> tuple[Tensor, Tensor | None]:
    """A token at a time. It is the definition."""
    return _over_sequences(_by_tokens, Arguments(*args))


def gradients(
    grad_out: Tensor | None, grad_state: Tensor | None, *args: Any
) -> tuple[Tensor | None, ...]:
    """Those of q, k, v, g, beta and the initial state, by autograd."""
    given, is_differentiable = Arguments(*args), torch.is_grad_enabled()
    with torch.enable_grad():
        leaves = {
            name: x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
            for name in DIFFERENTIABLE
            if (x := getattr(given, name)) is not None
        }
        results: Any = gated_delta_rule(*given._replace(output_final_state=True)._replace(**leaves))
        pairs = zip(results, (grad_out, grad_state), strict=True)
        total: Any = sum((x * grad).sum() for x, grad in pairs if grad is not None)
        found = torch.autograd.grad(
            total, [*leaves.values()], create_graph=is_differentiable, materialize_grads=True
        )
    return (*found, None)[: len(DIFFERENTIABLE)]


def _over_sequences(by_parts: Any, given: Arguments) -> tuple[Tensor, Tensor | None]:
    def scan(state: Tensor, q: Tensor, k: Tensor, v: Tensor, *gates: Tensor) -> Any:
        if given.normalises:
            q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _EPSILON) for x in (q, k))
        q, k = (x.repeat_interleave(v.shape[1] // k.shape[1], 1) for x in (q * given.scale, k))
        return by_parts(state, q, k, v, *gates)

    dtype, first = torch.promote_types(given.v.dtype, torch.float32), given.initial_state
    inputs = [x.to(dtype).transpose(1, 2) for x in given[:5]]
    state = inputs[0].new_zeros(given.state_shape) if first is None else first.to(dtype, copy=True)
    with torch.autocast(state.device.type, enabled=False):
        if given.cu_seqlens is None:
            out, state = scan(state, *inputs)
        else:
            out, state = _packed(scan, given.cu_seqlens.tolist(), state, *inputs)
    out = out.transpose(1, 2).to(given.v.dtype).contiguous()
    return out, state if given.output_final_state else None


def _packed(
    scan: Any, offsets: list[int], states: Tensor, *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """Tokens that are in no sequence get zeros."""
    v, spans = inputs[2], itertools.pairwise(offsets)
    results = [
        scan(state[None], *(x[:, :, start:end] for x in inputs))
        for state, (start, end) in zip(states, spans, strict=True)
    ]
    before, after = (torch.zeros_like(x) for x in (v[:, :, : offsets[0]], v[:, :, offsets[-1] :]))
    out = torch.cat([before, *(each for each, _ in results), after], 2)
    return out, torch.cat([states[:0], *(each for _, each in results)])


def _by_tokens(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Inputs are [batch, heads, length] and then, for q, k and v, the head size."""
    outs = [inputs[2][:, :, :0]]
    for q, k, v, g, beta in zip(*(x.unbind(2) for x in inputs), strict=True):
        state = state * g.exp()[..., None, None]
        news = beta[..., None] * (v - (state * k[..., None]).sum(2))
        state = state + k[..., None] * news[:, :, None]
        outs.append((state * q[..., None]).sum(2, keepdim=True))
    return torch.cat(outs, 2), state


def _by_chunks(state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    if (length := inputs[0].shape[2]) <= 1:
        return _by_tokens(state, *inputs)
    q, k, v, g, beta = (_in_chunks(x if x.ndim == 4 else x[..., None]) for x in inputs)
    # Summing each pair's own span keeps a steep decay from taking the precision of later ones.
    decays = g.expand(*g.shape[:-1], CHUNK).tril(-1).cumsum(-2).exp().tril()
    so_far, written = g.cumsum(-2).exp(), k * beta
    below = (k @ written.mT * decays).tril(-1)
    news, known = (
        torch.linalg.solve_triangular(below, x, upper=False, unitriangular=True)
        for x in (v, k * so_far)
    )
    to_end = written * decays[..., -1, :, None]
    parts = news, known, q * so_far, q @ written.mT * decays, to_end, so_far[..., -1:, :]
    outs = []
    for new, old, query, scores, write, decay in zip(*(x.unbind(2) for x in parts), strict=True):
        z = new - old @ state
        outs.append(query @ state + scores @ z)
        state = decay * state + write.mT @ z
    return torch.cat(outs, 2)[:, :, :length], state


def _in_chunks(x: Tensor) -> Tensor:
    return functional.pad(x, (0, 0, 0, -x.shape[2] % CHUNK)).unflatten(2, (-1, CHUNK))
