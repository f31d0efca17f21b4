"""The gated delta rule in PyTorch's ops, in float32 or wider."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from dsl_kernels.ops.derivatives import pull_back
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
    erases: bool = True
    """False leaves out the `S.T k` term, which gives Mamba-2's scan."""
    values_first: bool = False
    """Whether the states are transposed."""

    @property
    def state_shape(self) -> tuple[int, ...]:
        offsets = self.cu_seqlens
        sequences = self.q.shape[0] if offsets is None else offsets.shape[0] - 1
        sizes = self.k.shape[3], self.v.shape[3]
        return sequences, self.v.shape[2], *(sizes[::-1] if self.values_first else sizes)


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
    given, grads = Arguments(*args)._replace(output_final_state=True), (grad_out, grad_state)
    leaves = {name: x for name in DIFFERENTIABLE if (x := getattr(given, name)) is not None}

    def filled(results: Any) -> tuple[Tensor, ...]:
        pairs = zip(results, grads, strict=True)
        return tuple(torch.zeros_like(x) if grad is None else grad for x, grad in pairs)

    (found,) = pull_back(lambda own: gated_delta_rule(*given._replace(**own)), (leaves,), filled)
    return tuple(map(found.get, DIFFERENTIABLE))


def step(*args: Any) -> Tensor:
    """The step that overwrites its state. With `a_log`, g and beta are logits."""
    given: Any = as_forward(*args)
    a_log, dt_bias = args[-2:]
    if a_log is not None:
        given = given._replace(
            g=log_decay(given.g, a_log, dt_bias), beta=given.beta.float().sigmoid()
        )
    out, state = recurrence(*given)
    given.initial_state.copy_(state)
    return out


def as_forward(*args: Any) -> Arguments:
    """The forward's arguments, given those of the step that overwrites its state."""
    *first, normalises, erases, values_first, _, _ = args
    return Arguments._make((*first, True, normalises, None, erases, values_first))


def log_decay(logit: Tensor, a_log: Tensor, dt_bias: Tensor | None) -> Tensor:
    shifted = logit.float() if dt_bias is None else logit.float() + dt_bias
    return -a_log.float().exp() * functional.softplus(shifted)


def _over_sequences(by_parts: Any, given: Arguments) -> tuple[Tensor, Tensor | None]:
    def scan(state: Tensor, q: Tensor, k: Tensor, v: Tensor, *gates: Tensor) -> Any:
        if given.normalises:
            q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _EPSILON) for x in (q, k))
        q, k = (x.repeat_interleave(v.shape[1] // k.shape[1], 1) for x in (q * given.scale, k))
        out, state = by_parts(given.erases, turned(state), q, k, v, *gates)
        return out, turned(state)

    def turned(state: Tensor) -> Tensor:
        return state.mT if given.values_first else state

    dtype, first = torch.promote_types(given.v.dtype, torch.float32), given.initial_state
    inputs = [x.to(dtype).transpose(1, 2) for x in given[:5]]
    state = inputs[0].new_zeros(given.state_shape) if first is None else first.to(dtype, copy=True)
    with torch.autocast(state.device.type, enabled=False):
        if given.cu_seqlens is None:
            out, state = scan(state, *inputs)
        else:
            out, state = _packed(scan, given.cu_seqlens.tolist(), state, *inputs)
    out = out.transpose(1, 2).to(given.v.dtype).contiguous()
    return out, state.contiguous() if given.output_final_state else None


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


def _by_tokens(erases: bool, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Inputs are [batch, heads, length] and then, for q, k and v, the head size."""
    outs = [inputs[2][:, :, :0]]
    for q, k, v, g, beta in zip(*(x.unbind(2) for x in inputs), strict=True):
        state = state * g.exp()[..., None, None]
        news = beta[..., None] * (v - (state * k[..., None]).sum(2) if erases else v)
        state = state + k[..., None] * news[:, :, None]
        outs.append((state * q[..., None]).sum(2, keepdim=True))
    return torch.cat(outs, 2), state


def _by_chunks(erases: bool, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    if (length := inputs[0].shape[2]) <= 1:
        return _by_tokens(erases, state, *inputs)
    q, k, v, g, beta = (_in_chunks(x if x.ndim == 4 else x[..., None]) for x in inputs)
    # Summing each pair's own span keeps a steep decay from taking the precision of later ones.
    decays = g.expand(*g.shape[:-1], CHUNK).tril(-1).cumsum(-2).exp().tril()
    so_far, written = g.cumsum(-2).exp(), k * beta
    reading = k if erases else torch.zeros_like(k)
    below = (reading @ written.mT * decays).tril(-1)
    news, known = (
        torch.linalg.solve_triangular(below, x, upper=False, unitriangular=True)
        for x in (v, reading * so_far)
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
