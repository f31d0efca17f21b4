"""Derivatives, compiled by the real compiler for the host, against autograd in float64."""

import math

import cutlass
import pytest
import torch
import torch.nn.functional as F
from cutlass import Float32, Int64, cute

from dsl_kernels.ops.flex_attention.kernels.gradient import DifferentiableFunction
from dsl_kernels.ops.flex_attention.trace import trace_score_mod
from dsl_kernels.policy import expression
from dsl_kernels.policy.expression.gradient import differentiate
from dsl_kernels.policy.expression.text import parse

GRID = B, H, Q, KV = 2, 2, 4, 5
POINTS = math.prod(GRID)
ROOM = 128  # the most elements that a learned tensor has here


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


SCORES, WEIGHTS = random(POINTS) * 2, random(POINTS, seed=1)
SCORES[:6] = torch.tensor([0.0, 1.0, -1.0, 6.0, 2.0, 0.0])  # where functions have kinks


def cases(dtype):
    def learned(tensor):
        return tensor.to(dtype).requires_grad_()

    slopes, table, temperature = learned(random(H)), learned(random(9)), learned(random() + 2)
    bias, fixed = learned(random(*GRID)), random(KV).to(dtype)
    left, right, cube = learned(random(Q, 6)), learned(random(KV, 6)), learned(random(H, 5, 6))
    strided = learned(random(KV, Q)).T
    ties = learned(torch.tensor([[1.0, 1, 1, 0, -2], [0, 0, 3, 2, 3], [2, -1, -1, 4, 5], [0] * 5]))
    found = {
        "identity": lambda s, b, h, q, kv: s,
        "no score": lambda s, b, h, q, kv: slopes[h] * 2,
        "alibi": lambda s, b, h, q, kv: s + slopes[h] * (kv - q),
        "soft cap": lambda s, b, h, q, kv: 3 * torch.tanh(s / 3),
        "relative": lambda s, b, h, q, kv: s + table[q - kv + 4] * fixed[kv],
        "wrapped index": lambda s, b, h, q, kv: s + table[q - kv] - table[h],
        "temperature": lambda s, b, h, q, kv: temperature * torch.tanh(s / temperature),
        "full bias": lambda s, b, h, q, kv: s * bias[b][h][q][kv] + strided[q, kv],
        "index from the score": lambda s, b, h, q, kv: s * table[s.abs().long().clamp(max=8)],
        "where": lambda s, b, h, q, kv: torch.where(q > kv, s * s, slopes[h] * s).masked_fill(
            h > 0, 2
        ),
        "ties": lambda s, b, h, q, kv: torch.maximum(s, ties[q, kv]) - 2 * s.minimum(ties[q, 3]),
        "clamp": lambda s, b, h, q, kv: (
            s.clamp(-1, 2) + 3 * ties[q, kv].clamp(min=s, max=table[h] + 9)
        ),
        "lerp": lambda s, b, h, q, kv: torch.lerp(s, table[kv], slopes[h]),
        "fmod": lambda s, b, h, q, kv: s.fmod(temperature) + 2 * (s % slopes[h]) + s.frac(),
        "roundings": lambda s, b, h, q, kv: (
            s * s.floor() + s.ceil() + s.round() * s.sign() + s.trunc()
        ),
        "powers": lambda s, b, h, q, kv: s**2 + s**3 + s**0 + s**5 / 9 + (s * s + 1) ** -1,
        "any power": lambda s, b, h, q, kv: (
            s.abs() ** temperature + 1.5**s + ties[q, kv].abs() ** h
        ),
        "casts": lambda s, b, h, q, kv: (s.double() * slopes[h]).sin().float() + s.int(),
        "detach": lambda s, b, h, q, kv: s * s.detach() + table[kv].detach() * table[q],
        "parameters": lambda s, b, h, q, kv: F.softplus(s, 2, 3) + F.gelu(s, approximate="tanh"),
        "far out": lambda s, b, h, q, kv: sum(f(s * 60) for f in (F.elu, F.silu, torch.sigmoid)),
        "dot": lambda s, b, h, q, kv: s + left[q] @ right[kv],
        "score in a loop": lambda s, b, h, q, kv: (left[q] * s * slopes[h]).tanh().mean(),
        "short sum": lambda s, b, h, q, kv: (left[q, :3] * s).sum() + left[q, 3:].prod(),
        "extremes": lambda s, b, h, q, kv: (
            s * ties[q].amax() + ties[q, :3].min() + (left[q] * s).max()
        ),
        "product": lambda s, b, h, q, kv: (ties[q] * (s + 0.5)).prod(),
        "nested loops": lambda s, b, h, q, kv: (cube[h] * right[kv] * s).sum(1).sin().sum(),
        "loop in a loop": lambda s, b, h, q, kv: (left[q] / (left[q] + s).exp().sum()).amin(),
    }

    def applied(function, positive=False):
        return lambda s, b, h, q, kv: function(s * s + 0.5 if positive else s)

    everywhere = [torch.exp, torch.exp2, torch.expm1, torch.erf, torch.sin, torch.cos, torch.atan]
    everywhere += [torch.tan, torch.tanh, torch.sigmoid, torch.square, torch.neg, torch.abs]
    everywhere += [torch.relu, F.relu6, F.silu, F.gelu, F.softplus, F.logsigmoid, F.elu, F.mish]
    everywhere += [F.leaky_relu, F.hardtanh, F.softsign]
    positive = [torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt, torch.rsqrt]
    found.update({f.__name__: applied(f) for f in everywhere})
    found.update({f.__name__: applied(f, positive=True) for f in (*positive, torch.reciprocal)})
    return found


CASES, EXACT = cases(torch.float32), cases(torch.float64)


def traced_with_gradients(mod):
    traced = trace_score_mod(mod, torch.device("cpu"))
    return traced, DifferentiableFunction(traced.expression, True, tuple(traced.learned()))


def differentiate_on_the_host(mods):
    """For each function: its values, its slopes, and each learned tensor's weighted gradient."""
    traces, functions = zip(*map(traced_with_gradients, mods), strict=True)

    def floats(address):
        return cute.make_tensor(cute.make_ptr(Float32, address), cute.make_layout(1 << 20))

    def at_point(arguments, addresses, point):
        scores, weights, values, slopes, sums = map(floats, addresses)
        at = (
            scores[point],
            point // (H * Q * KV),
            point // (Q * KV) % H,
            point // KV % Q,
            point % KV,
        )
        for row, (function, own) in enumerate(zip(functions, arguments, strict=True)):

            def add(capture, indices, terms, row=row):
                sums[(4 * row + capture.tensor) * ROOM + indices[0]] += terms[0]

            values[row * POINTS + point] = function(own, *at)
            (slopes[row * POINTS + point],) = function.slopes(own, [at])
            function.capture_gradients(own, [at], [weights[point]], add)

    @cute.jit
    def run(arguments, addresses):
        for point in cutlass.range(POINTS, unroll=1):
            at_point(arguments, addresses, point)

    fake = tuple(function.fake_arguments() for function in functions), (Int64(0),) * 5
    compiled = cute.compile(run, *fake, options="--enable-tvm-ffi --gpu-arch sm_90a")
    results = *torch.empty(2, len(traces), POINTS), torch.zeros(len(traces), 4, ROOM)
    addresses = tuple(each.data_ptr() for each in (SCORES, WEIGHTS, *results))
    compiled(tuple(traced.arguments() for traced in traces), addresses)
    return list(zip(*results, strict=True))


@pytest.fixture(scope="module")
def results():
    return dict(zip(CASES, differentiate_on_the_host(CASES.values()), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_matches_autograd(results, name):
    mod, scores = EXACT[name], SCORES.double().requires_grad_()
    learned = list(trace_score_mod(mod, torch.device("cpu")).learned().values())
    indices = torch.cartesian_prod(*(torch.arange(n, dtype=torch.int32) for n in GRID))
    values = torch.stack([mod(s, *at).double() for s, at in zip(scores, indices, strict=True)])
    slopes, *gradients = torch.autograd.grad(
        values, [scores, *learned], WEIGHTS.double(), materialize_grads=True
    )

    ours = [each.double() for each in results[name]]
    wanted = [values, slopes / WEIGHTS, *(each.flatten() for each in gradients)]
    for actual, exact in zip([*ours[:2], *ours[2]], wanted, strict=False):
        torch.testing.assert_close(actual[: len(exact)], exact, rtol=2e-4, atol=2e-4)
        assert not actual[len(exact) :].any()


def test_the_cases_use_every_operation_on_floats():
    texts = [trace_score_mod(mod).expression for mod in CASES.values()]
    used = {node.op for text in texts for node in parse(text).nodes}
    on_floats = {op for op, types in expression._SIGNATURES.items() if "f32" in types.values()}
    assert on_floats - used <= {"f16", "bf16", "min_left", "max_left"}  # as this PyTorch clamps


def test_rounding_to_half_passes_the_gradient_on():
    half = random(KV).bfloat16().requires_grad_()
    ((_, slopes, sums),) = differentiate_on_the_host(
        [lambda s, b, h, q, kv: (s * 3).half().float() + half[kv] * 2]
    )
    assert slopes.eq(3).all()
    torch.testing.assert_close(sums[0, :KV], 2 * WEIGHTS.view(-1, KV).sum(0))


def test_a_branch_that_is_not_taken_adds_nothing():
    ((_, slopes, _),) = differentiate_on_the_host(
        [lambda s, b, h, q, kv: torch.where(s > 0, s.sqrt(), -torch.inf)]
    )
    torch.testing.assert_close(slopes, torch.where(SCORES > 0, 0.5 * SCORES.rsqrt(), 0))


@pytest.mark.parametrize(
    ("index", "inputs", "diagonal"),
    [
        (lambda h, q, kv: h, "h", False),
        (lambda h, q, kv: kv, "kv", False),
        (lambda h, q, kv: q - kv + 7, "q kv", True),
        (lambda h, q, kv: (kv + h).long() - q, "h q kv", True),
        (lambda h, q, kv: torch.where(q < kv, (-q + kv).float().log().int(), 0), "q kv", True),
        (lambda h, q, kv: q.maximum(kv) - q.minimum(kv), "q kv", True),
        (lambda h, q, kv: q + kv, "q kv", False),
        (lambda h, q, kv: q // 4 - kv // 4, "q kv", False),
        (lambda h, q, kv: q.clamp(max=9) - kv, "q kv", False),
        (lambda h, q, kv: torch.where(q < 3, q - kv, 0), "q kv", False),
    ],
)
def test_says_what_an_index_depends_on(index, inputs, diagonal):
    fixed, table = torch.ones(3), torch.ones(9, requires_grad=True)
    _, function = traced_with_gradients(
        lambda s, b, h, q, kv: s * fixed[b] + table[index(h, q, kv)]
    )
    assert function.learned == (1,)
    assert [each[:3] for each in function.captures] == [(0, set(inputs.split()), diagonal)]
    assert not function.has_unit_slope


def test_only_floating_point_tensors_of_the_expression_can_be_learned():
    for learned in (0, 1):
        with pytest.raises(expression.ExpressionError, match="floating-point tensors"):
            differentiate(parse("t0:i32[_]; f32(t0[h])"), [learned])
