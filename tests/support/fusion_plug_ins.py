"""Patterns from outside the package. Plain torch ops stand for their kernels, and are counted."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import nn

from dsl_kernels import registered_ops
from dsl_kernels.fusion.patterns import (
    Example,
    Kind,
    Mismatch,
    Pattern,
    Probe,
    Rewrite,
    Where,
    dtype_of,
    is_stateless,
    only_result,
)

OP = registered_ops()["gated_activation"]
LAUNCHES, DECLINING = Counter(), set()


def counted(name, formula):
    def launch(*inputs):
        if name in DECLINING:
            return None
        LAUNCHES[name] += 1
        return formula(*inputs)

    return launch


def rows(module, count, sizes):
    widths = [each.in_features for each in module.modules() if isinstance(each, nn.Linear)]
    if count == 1 and widths:
        yield (Example((3, 5, widths[0]), dtype_of(module)),)


def low_rank(scale):
    def formula(base, x, a, b):
        return (base + F.linear(F.linear(x.to(a.dtype), a), b) * scale).to(base.dtype)

    return formula


def match_lora(tape):
    """`base(x) + scale * B(A(dropout(x)))`. The base layer and the dropout still run."""
    result, children, products = (
        only_result(tape),
        tape.of_kind(Kind.CHILD),
        tape.of_kind(Kind.MATMUL),
    )
    if (len(children), len(products)) != (1, 2):
        raise Mismatch("it is not one layer and two factors")
    inputs = [children[0], products[0].args[0], *(each.args[1] for each in products)]
    probe = Probe(tape, inputs, [result])
    for scale in 1.0, *probe.constants():
        if probe.agrees_with(lambda *inputs, scale=scale: [low_rank(scale)(*inputs)]):
            return Rewrite(f"scale {scale:g}", counted("lora", low_rank(scale)), inputs, result)
    raise Mismatch("its values are not those of base + scale * B(A(x))")


def is_a_factor(child):
    return is_stateless(child) or (type(child) is nn.Linear and min(child.weight.shape) <= 8)


LORA = Pattern(
    title="LoRA",
    op=OP,
    where=Where.FORWARD,
    is_hinted=lambda words: "lora_A" in words,
    examples=rows,
    enters=is_a_factor,
    match=match_lora,
)


def match_projections(tape):
    """A norm, and the three products that read it. The attention after them still runs."""
    products = tape.of_kind(Kind.MATMUL)[:3]
    if len(products) != 3 or len({each.args[0] for each in products}) != 1:
        raise Mismatch("it has no three projections of one tensor")
    inputs = [*tape.arguments, tape.of_kind(Kind.HELD)[0], *(each.args[1] for each in products)]
    probe = Probe(tape, inputs, products)
    for eps in probe.constants():

        def formula(x, gain, *weights, eps=eps):
            both = F.linear(F.rms_norm(x, gain.shape, gain, eps), torch.cat(weights))
            return both.split([len(each) for each in weights], -1)

        if probe.agrees_with(formula):
            return Rewrite("q, k and v", counted("projections", formula), inputs, products)
    raise Mismatch("its values are not those of a norm's projections")


PROJECTIONS = Pattern(
    title="normed projections",
    op=OP,
    where=Where.FORWARD,
    is_hinted=lambda words: "scaled_dot_product_attention" in words,
    examples=rows,
    enters=lambda child: True,
    vocabulary={"scaled_dot_product_attention": Kind.OTHER},
    match=match_projections,
)


def experts(x, gate_up, down):
    gate, up = (x @ gate_up.mT).chunk(2, -1)
    return (F.silu(gate) * up) @ down.mT


def match_experts(tape):
    """Gated MLPs whose weights are stacked in two tensors, which a child holds."""
    inputs, result = [*tape.arguments, *tape.of_kind(Kind.HELD)], only_result(tape)
    if not Probe(tape, inputs, [result]).agrees_with(lambda *inputs: [experts(*inputs)]):
        raise Mismatch("its values are not those of stacked experts")
    return Rewrite("silu", counted("experts", experts), inputs, result)


EXPERTS = Pattern(
    title="stacked experts",
    op=OP,
    where=Where.FORWARD,
    is_hinted=lambda words: "experts" in words,
    examples=lambda module, count, sizes: [(Example((3, 1, 5, 64), torch.float32),)],
    enters=lambda child: True,
    match=match_experts,
)
