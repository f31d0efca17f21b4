"""Rotary embedding and its gradients, against float64 and against stock's chain of ops."""

import itertools

import pytest
import torch
from witness import served

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.ops.rotary import binding, formula
from dsl_kernels.policy.rotary import calls as policy
from dsl_kernels.runtime.resolving.prewarm import prewarm

OP, BACKWARD = policy.FORWARD, policy.BACKWARD
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
PAIRINGS = list(itertools.product((False, True), repeat=2))


def layouts(width, table, dtype=BF16, table_dtype=BF16, device="cuda"):
    """Each is q, k, cos and sin."""
    torch.manual_seed(0)
    q, k, _ = torch.randn(3, 37, 11, width, device=device).to(dtype).split([7, 2, 2], 2)
    cos, sin = torch.randn(2, 3, 37, 1, 2 * table, device=device).to(table_dtype)[..., :table]
    for tensors in (
        (q, k, cos, sin),
        (q.transpose(1, 2), k.transpose(1, 2), cos.transpose(1, 2), sin.transpose(1, 2)),
        (q.transpose(1, 2).contiguous(), k.transpose(1, 2), cos[0, :, 0], sin[0, :, 0]),
        (q[0], k[0], cos[0], sin[0]),
        (q[:, :1], k[:, :1], cos[:, :1], sin[:, :1]),
    ):
        yield *(each.detach().requires_grad_() for each in tensors[:2]), *tensors[2:]


def check(inputs, **options):
    def run(q, k, cos, sin, **changes):
        """Every side gets the same gradients, which are q and k themselves."""
        results = dsl_kernels.rotary_embedding(q, k, cos, sin, **options | changes)
        grads = [each.detach().to(results[0].dtype) for each in (q, k)]
        return *results, *torch.autograd.grad(results, (q, k), grads)

    before = [each.clone() for each in inputs]
    with served(OP), served(BACKWARD):
        results = run(*inputs)
    with cutedsl.disabled():
        theirs = run(*inputs)
        exact = run(*(each.double() for each in inputs), out_dtype=None)
    for result, their, right in zip(results, theirs, exact, strict=True):
        assert (result.shape, result.dtype) == (their.shape, their.dtype)
        assert (result - right).norm() <= 1.02 * (their - right).norm()
    assert all(map(torch.equal, inputs, before))


def test_both_kernels_compile():
    ops = dsl_kernels.registered_ops()
    specs = [ops[OP].specs("sm_80")[7], ops[BACKWARD].specs("sm_90a")[4]]
    assert [outcome.error for outcome in prewarm(specs)] == [None, None]


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_fallback_multiplies_each_pair_by_a_complex_number(interleaved):
    x, angles = torch.randn(5, 12), torch.randn(5, 4)
    pairs = ([0, 2, 4, 6], [1, 3, 5, 7]) if interleaved else ([0, 1, 2, 3], [4, 5, 6, 7])
    turned = torch.complex(x[:, pairs[0]], x[:, pairs[1]]) * torch.exp(1j * angles)
    expected = x.clone()
    expected[:, pairs[0]], expected[:, pairs[1]] = turned.real, turned.imag
    options = {"interleaved": interleaved, "per_pair": True}
    results = dsl_kernels.rotary_embedding(x, None, angles.cos(), angles.sin(), **options)
    torch.testing.assert_close(results, (expected, None))


@pytest.mark.parametrize(("interleaved", "per_pair"), PAIRINGS)
def test_the_fallback_gradients_are_those_of_autograd(interleaved, per_pair):
    q, k, cos, sin = next(layouts(16, 4, F32, F32, "cpu"))
    form, grads = formula.Form(interleaved, per_pair), (torch.randn_like(q), torch.randn_like(k))
    expected = torch.autograd.grad(formula.rotary_embedding(q, k, cos, sin, form), (q, k), grads)
    torch.testing.assert_close(formula.gradients(*grads, cos, sin, *form), expected)


def test_tables_wider_than_a_head_are_refused():
    with pytest.raises(ValueError, match="even number of a head's elements"):
        dsl_kernels.rotary_embedding(*next(layouts(16, 16, device="cpu")), per_pair=True)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda q, k, c, s: (q, k, c.expand(q.shape), s.expand(q.shape)), "for every head"),
        (lambda q, k, c, s: (q, k[:, :5], c, s), "for every head"),
        (lambda q, k, c, s: (q[:, :1], k[:, :1], c, s), "must broadcast"),
        (lambda q, k, c, s: (q[..., ::2], k[..., ::2], c, s), "must be contiguous"),
        (lambda q, k, c, s: (q, k, c[..., :6], s[..., :6]), "must be even"),
        (lambda q, k, c, s: (q[:0], k[:0], c, s), "must not be empty"),
        (lambda q, k, c, s: (q.double(), k.double(), c, s), "not float64"),
    ],
)
def test_the_policy_says_why_it_declines(change, reason):
    call = binding.describe(*change(*next(layouts(16, 16, device="cpu"))))
    assert reason in policy.decide(OP, call, "sm_90a").reason


@pytest.mark.gpu
@pytest.mark.parametrize(("interleaved", "per_pair"), PAIRINGS)
@pytest.mark.parametrize(("width", "rotated"), [(128, 128), (80, 32), (20, 12)])
def test_the_error_is_no_greater_than_stocks(width, rotated, interleaved, per_pair):
    for inputs in layouts(width, rotated // 2 if per_pair else rotated):
        check(inputs, interleaved=interleaved, per_pair=per_pair)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "dtypes", [(F16, F16, F16), (F32,) * 3, (BF16, F32, BF16), (BF16, F32, F32)]
)
def test_dtypes_may_be_mixed(dtypes):
    for inputs in layouts(64, 64, *dtypes[:2]):
        check(inputs, out_dtype=dtypes[2])


@pytest.mark.gpu
@pytest.mark.parametrize("wanted", [0, 1])
def test_only_what_needs_a_gradient_gets_one(wanted):
    *heads, cos, sin = next(layouts(128, 128))
    heads[1 - wanted].requires_grad_(False)
    gradients = []
    for switch in served(BACKWARD), cutedsl.disabled():
        with switch:
            results = dsl_kernels.rotary_embedding(*heads, cos, sin)
            assert not results[1 - wanted].requires_grad
            gradients += torch.autograd.grad(results[wanted].sum(), heads[wanted])
    torch.testing.assert_close(*gradients)


@pytest.mark.gpu
def test_q_alone_has_a_right_second_derivative():
    q, _, cos, sin = next(layouts(64, 64, F32, F32))
    seconds = []
    for switch in served(OP), cutedsl.disabled():
        with switch:
            out, nothing = dsl_kernels.rotary_embedding(q, None, cos, sin)
            (first,) = torch.autograd.grad(out.square().sum(), q, create_graph=True)
            seconds += torch.autograd.grad(first.square().sum(), q)
        assert nothing is None
    torch.testing.assert_close(*seconds, rtol=1e-4, atol=1e-3)
