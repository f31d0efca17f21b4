"""Calls of the experts, and their errors against the formula in float64."""

from dataclasses import replace

import torch

from dsl_kernels.ops.experts import formula
from dsl_kernels.ops.experts.benchmarks import both_passes, random_arguments
from dsl_kernels.policy.experts import ExpertsCall

USUAL = ExpertsCall(300, 256, 384, 6, 2, gradients="xwud")
RAGGED = replace(USUAL, width=328, inner=136)
GPT_OSS = replace(RAGGED, activation="clamped", gate="interleaved", transposed=True)


def plain(given):
    return given


def one_expert(given):
    return given._replace(ids=torch.full_like(given.ids, 3))


def other_ranks(given):
    """Some ids are of experts that are elsewhere, and some mean nothing."""
    ids = given.ids.clone()
    ids[::3, 0], ids[::5, 1], ids[::7, 0] = len(given.up), -1, 2**32 + 1
    return given._replace(ids=ids)


def tight(given):
    return given._replace(limit=1.0)


def awkward(given):
    x = given.x.detach().T.contiguous().T.requires_grad_()
    return given._replace(
        x=x, ids=given.ids.int(), weights=given.weights.detach().float().requires_grad_()
    )


def with_biases(call):
    return replace(call, bias=True, gradients="xwudbc")


CASES = {
    "usual": (USUAL, plain),
    "ragged": (RAGGED, plain),
    "narrow": (replace(USUAL, width=8, inner=8), plain),
    "one-token": (replace(USUAL, tokens=1), plain),
    "many-tiles": (ExpertsCall(3000, 520, 264, 37, 5, gradients="xwud"), plain),
    "most-experts": (ExpertsCall(700, 64, 64, 1024, 3, gradients="xwud"), plain),
    "one-expert": (USUAL, one_expert),
    "other-ranks": (with_biases(USUAL), other_ranks),
    "awkward": (USUAL, awkward),
    "frozen": (replace(USUAL, gradients="xw"), plain),
    "only-down": (replace(USUAL, gradients="d"), plain),
    "inference": (replace(RAGGED, gradients=""), plain),
    "float16": (replace(USUAL, dtype="float16"), plain),
    "gelu": (replace(RAGGED, activation="gelu", transposed=True), plain),
    "gelu-tanh": (replace(RAGGED, activation="gelu_tanh"), plain),
    "no-gate": (with_biases(replace(RAGGED, activation="relu2", gate="none")), plain),
    "gpt-oss": (with_biases(GPT_OSS), tight),
}


def make(call, change=plain, device="cuda"):
    torch.manual_seed(0)
    return change(random_arguments(call, device))


def in_float64(given):
    def wide(x):
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return x.detach().double().requires_grad_(x.requires_grad) if is_float else x

    return given._make(map(wide, given))


def errors(found, given):
    """Each error's norm, over that of the exact value."""
    pairs = zip(found, both_passes(formula.experts, in_float64(given)), strict=True)
    return [float((x - exact).norm() / exact.norm()) for x, exact in pairs]
