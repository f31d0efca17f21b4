"""Calls of the gated delta rule, and their errors against the recurrence in float64."""

from dataclasses import replace

import torch

from dsl_kernels.ops.delta_rule import formula
from dsl_kernels.ops.delta_rule.benchmarks import random_arguments
from dsl_kernels.ops.delta_rule.formula import DIFFERENTIABLE
from dsl_kernels.policy.delta_rule import DeltaCall

USUAL = DeltaCall(2, 200, 2, 2, 128, 128)
STEP = DeltaCall(3, 1, 2, 4, 128, 128)


def plain(given):
    return given


def stateless(given):
    return given._replace(initial_state=None, output_final_state=False)


def unnormalised(given):
    k = torch.nn.functional.normalize(given.k.float(), dim=-1).to(given.k.dtype)
    return given._replace(k=k, normalises=False, scale=0.3)


def repeated_keys(most_beta):
    """With almost no decay, this is where the inverse cancels most."""

    def change(given):
        k, beta = given.k[:, :1].expand_as(given.k), given.beta.float() ** 0.1 * most_beta
        return given._replace(k=k.contiguous(), g=given.g * 1e-4, beta=beta)

    return change


def large_beta(given):
    return given._replace(beta=2 * given.beta)


def steep(given):
    return given._replace(g=given.g * 300 - 3)


def resets(given):
    g = given.g.clone()
    g[:, 5::37], g[:, 9::53] = -1e6, -torch.inf
    return given._replace(g=g)


def padded(given):
    """As transformers pads: with zeros."""
    q, k, v = (x.clone() for x in given[:3])
    q[0, :70], k[0, :70], v[0, :70] = 0, 0, 0
    return given._replace(q=q, k=k, v=v)


def projected(given):
    """q, k and v are parts of one tensor."""
    q, k, v = torch.cat(given[:3], 2).split([x.shape[2] for x in given[:3]], 2)
    return given._replace(q=q, k=k, v=v)


def awkward(given):
    q, k, v, g, beta = given[:5]
    heads_first = q.transpose(1, 2).contiguous().transpose(1, 2)
    shifted = v.new_empty(v.numel() + 1)[1:].view(v.shape).copy_(v)
    k, beta, state = (x.mT.contiguous().mT for x in (k, beta, given.initial_state))
    return given._replace(
        q=heads_first, k=k, v=shifted, g=g.double(), beta=beta, initial_state=state
    )


def transposed(given):
    return given._replace(initial_state=given.initial_state.mT.contiguous(), values_first=True)


def mamba(given):
    """Keys are not normalised, and a time step may be large."""
    changes = {"erases": False, "normalises": False, "scale": 1.0, "beta": 5 * given.beta.float()}
    return transposed(given)._replace(**changes)


def packed(*offsets, dtype=torch.int64):
    call = replace(USUAL, batch=1, length=330, packed=len(offsets) - 1)
    return call, lambda x: x._replace(cu_seqlens=torch.tensor(offsets, dtype=dtype).to(x.q.device))


CHUNKED = {
    "usual": (USUAL, plain),
    **{f"length-{n}": (replace(USUAL, length=n), plain) for n in (2, 63, 64, 65, 128)},
    "long": (replace(USUAL, batch=1, length=450), plain),
    "stateless": (USUAL, stateless),
    "unnormalised": (USUAL, unnormalised),
    "grouped": (replace(USUAL, heads=6), projected),
    "shared-blocks": (DeltaCall(3, 270, 12, 24, 128, 128), plain),
    "odd-strips": (DeltaCall(3, 130, 16, 16, 96, 192), plain),
    "narrow": (DeltaCall(2, 330, 2, 2, 64, 64), plain),
    "ragged": (DeltaCall(2, 130, 2, 2, 40, 72), plain),
    "wide-keys": (DeltaCall(1, 200, 2, 2, 192, 128), plain),
    "widest": (DeltaCall(1, 200, 2, 2, 256, 256), plain),
    "float16": (replace(USUAL, dtype="float16"), plain),
    "large-beta": (USUAL, large_beta),
    "repeated-keys": (USUAL, repeated_keys(1)),
    "reflecting-keys": (USUAL, repeated_keys(2)),
    "steep": (USUAL, steep),
    "resets": (USUAL, resets),
    "padded": (USUAL, padded),
    "awkward": (USUAL, awkward),
    "transposed": (DeltaCall(2, 130, 2, 2, 40, 72), transposed),
    "mamba": (DeltaCall(2, 200, 2, 8, 128, 64), mamba),
    "packed": packed(0, 1, 64, 64, 129, 132, 330),
    "packed-with-padding": packed(3, 70, 190, dtype=torch.int32),
}
STEPS = {
    "step": (STEP, projected),
    "step-stateless": (STEP, stateless),
    "step-unnormalised": (STEP, unnormalised),
    "step-awkward": (STEP, awkward),
    "step-ragged": (DeltaCall(2, 1, 2, 2, 40, 72), plain),
    "step-transposed": (DeltaCall(2, 1, 2, 2, 40, 72), transposed),
    "step-mamba": (DeltaCall(2, 1, 2, 8, 128, 64), mamba),
    "step-widest": (DeltaCall(1, 1, 2, 2, 256, 256), large_beta),
    "step-float16": (replace(STEP, dtype="float16"), plain),
}
CASES = CHUNKED | STEPS


def make(call, change=plain, device="cuda", gradients=False):
    torch.manual_seed(0)
    given = change(random_arguments(call, device))
    return given._replace(**{k: x.detach().requires_grad_(gradients) for k, x in leaves(given)})


def leaves(given):
    return [(name, x) for name in DIFFERENTIABLE if (x := getattr(given, name)) is not None]


def passes(function, given):
    """By name, the results and any gradients. The incoming gradients depend only on the shapes."""
    named = zip(("out", "state"), function(*given), strict=True)
    results = {name: x for name, x in named if x is not None}
    if not (wanted := {name: x for name, x in leaves(given) if x.requires_grad}):
        return results
    torch.manual_seed(1)
    grads = [torch.randn(x.shape, device=x.device).bfloat16().to(x) for x in results.values()]
    found = torch.autograd.grad([*results.values()], [*wanted.values()], grads)
    return results | dict(zip(wanted, found, strict=True))


def in_float64(given):
    wide = {k: x.detach().double().requires_grad_(x.requires_grad) for k, x in leaves(given)}
    return given._replace(**wide)


def errors(found, given, exactly=formula.recurrence):
    """Each error's norm, over that of the exact value."""
    exact = passes(exactly, in_float64(given))
    assert found.keys() == exact.keys()
    with torch.no_grad():
        return {k: float((found[k] - x).norm() / x.norm().clamp(1e-30)) for k, x in exact.items()}
