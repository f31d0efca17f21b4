"""A function computes what PyTorch's eager `flex_attention` does, whatever it asks or overflows."""

import functools
import operator
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from mod_cases import cases
from mod_probe import GRID, expected, is_mask, scores, trace
from torch import Tensor, is_tensor
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting
from torch.nn.attention.flex_attention import (
    AuxRequest,
    and_masks,
    create_block_mask,
    flex_attention,
)
from witness import served

import dsl_kernels
from dsl_kernels.ops.flex_attention import stock
from dsl_kernels.ops.flex_attention.compiled.script import Script
from dsl_kernels.ops.flex_attention.evaluate import evaluate
from dsl_kernels.ops.flex_attention.trace import Setting, UnsupportedMod, trace_score_mod
from dsl_kernels.ops.flex_attention.trace.prying import may_pry
from dsl_kernels.runtime import compat

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

CPU = torch.device("cpu")
REALS = torch.tensor([1.2345678, 2.3456789, 3.456789])
LARGE, ROWS = torch.full((3,), 2**30, dtype=torch.int32), torch.full((3, 2), 2**30).int()


def hashed(s, b, h, i, j):
    return s + (i * 1103515245 + j * 12345) % 7


def matched(x):
    match x:
        case Tensor():
            return 1
    return 2


QUESTIONS = {
    "is_tensor": lambda s, i: torch.is_tensor(i) + 2 * is_tensor(i + 1),
    "isinstance": lambda s, i: isinstance(s, Tensor) + 2 * isinstance(i, (int, float)),
    "type": lambda s, i: (type(i) is Tensor) + 2 * (i.__class__ is Tensor),
    "match": lambda s, i: matched(i),
    "hasattr": lambda s, i: hasattr(i, "dtype") + 2 * hasattr(i, "_tape"),
    "dtypes": lambda s, i: (i.dtype == torch.int32) + 2 * ((i * s).dtype == torch.float16),
    "finfo": lambda s, i: torch.finfo(s.dtype).max + i.element_size(),
    "rounded": lambda s, i: REALS[i].to(s.dtype),
    "not rounded": lambda s, i: REALS[i].type_as(s),
    "kinds": lambda s, i: torch.is_floating_point(s) + 2 * i.is_complex() + 4 * i.is_cpu,
    "requires_grad": lambda s, i: s.requires_grad + 2 * i.requires_grad,
    "is_compiling": lambda s, i: torch.compiler.is_compiling() + 2 * is_compiling(),
    "is_dynamo_compiling": lambda s, i: 1 if is_dynamo_compiling() else 2,
    "is_exporting": lambda s, i: 1 if is_exporting() else 2,
    "wide": lambda s, i: i * LARGE[i] + torch.full_like(i, 2**30) * 4 + (i << 40),
    "narrowed by a vector": lambda s, i: (i * ROWS[i]).amax(),
    "narrowed by dtype": lambda s, i: (i * 2**30).to(i.dtype),
    "a long number": lambda s, i: (i < sys.maxsize) + 2 * (i.int() + 2**40),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_answers_are_pytorchs(name):
    question = QUESTIONS[name]
    if name == "is_exporting" and compat.RELEASE < (2, 14):
        with pytest.raises(UnsupportedMod, match="is_exporting"):
            trace_score_mod(lambda s, b, h, i, j: s + question(s, i), CPU)
        return

    def mod(s, b, h, i, j):
        return s + question(s, i)

    torch.compiler.reset()
    q = torch.zeros(1, 1, 3, 16, dtype=torch.float16)
    k = q[:, :, :1]
    wanted = flex_attention(q, k, k, mod, return_aux=AuxRequest(lse=True))[1].lse[0, 0]
    bound = trace_score_mod(mod, CPU, Setting(q.dtype, False, (1, 1, 2, 1))).bound()
    found = evaluate(bound, CPU, score=torch.zeros(3), q=torch.arange(3).int())
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-6)


def test_only_the_function_is_told_that_it_is_compiled():
    code, answers = is_compiling.__code__, []

    def ask(*_):
        answers.append((is_compiling(), is_dynamo_compiling()))
        return 0.0

    def mod(s, b, h, i, j):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(ask).result()
            thread.submit(trace_score_mod, lambda s, *_: s + ask(), CPU).result()
        return s + ask() + 1 / 0

    with pytest.raises(ZeroDivisionError):
        trace_score_mod(mod, CPU)
    ask()
    assert answers == [(False, False), (True, True), (True, True), (False, False)]
    assert is_compiling.__code__ is code


def test_real_tensors_trace_to_the_same_values():
    at = torch.meshgrid(*(torch.arange(n).int() for n in GRID), indexing="ij")
    inputs = dict(zip(("score", "b", "h", "q", "kv"), (scores(), *at), strict=True))
    for name, mod in cases().items():

        def score_mod(s, b, h, q, kv, mod=mod):
            assert type(q) is Tensor and f"{q} {q!r}".startswith("tensor")
            return mod(b, h, q, kv) if is_mask(mod) else mod(s, b, h, q, kv)

        found = evaluate(trace(score_mod).bound(), CPU, **inputs).expand(GRID)
        torch.testing.assert_close(
            found, expected(mod), rtol=2e-5, atol=2e-5, equal_nan=True, msg=name
        )


def test_plain_functions_keep_the_quick_proxies():
    names = "causal", "alibi", "soft cap", "documents", "and_masks", "relative"
    assert not any(may_pry(cases()[name]) for name in names)
    assert may_pry(and_masks(lambda b, h, q, kv: is_tensor(q)))
    assert not may_pry(functools.partial(hashed))
    assert may_pry(functools.partial(lambda ask, s: ask(s), isinstance))


def test_what_cannot_be_answered_is_refused():
    learning = Setting(requires_grad=True)
    for ask in (lambda s: (s * 2).requires_grad, lambda s: s.grad_fn, lambda s: 1 in s):
        with pytest.raises(UnsupportedMod):
            trace_score_mod(lambda s, b, h, q, kv, ask=ask: s + bool(ask(s)), CPU, learning)


def test_common_functions_stay_in_32_bits_up_to_sizes_that_overflow():
    def text(mod, bits):
        return trace_score_mod(mod, CPU, Setting(bits=(8, 8, bits, bits))).expression

    for mod in (
        lambda s, b, h, q, kv: torch.where((q >= kv) & (q - kv < 4096), s, -torch.inf),
        lambda s, b, h, q, kv: s + REALS[h] * (kv - q) + REALS[q - kv + 8192],
        lambda s, b, h, q, kv: s + (LARGE[q] == LARGE[kv]) + (kv < LARGE[b]),
        lambda s, b, h, q, kv: s + (q // 64 * 64 <= kv) + (q * 1103515245 & 255),
    ):
        assert text(mod, 1) == text(mod, 29) and "i64" not in text(mod, 29)

    def flat(s, b, h, q, kv):
        return s + (q * 4096 + kv)

    assert "i64" not in text(flat, 17) and "i64" in text(flat, 19)


def test_a_compiled_function_keeps_32_bit_indices():
    steps = '[[["operator.mul",[["value",3],1103515245],{}]],["value",5]]'
    assert trace_score_mod(Script(steps, ())).expression == "n0:i32; f32(mul(q,n0))"


def random_integers(rng, depth):
    """A function of (q, kv, an element of an int32 table, an element of an int8 table)."""
    if depth == 0:
        return operator.itemgetter(rng.choice([0, 0, 1, 1, 2, 3]))
    x, y = random_integers(rng, depth - 1), random_integers(rng, rng.randrange(depth))
    size = rng.choice([1, 2, 3, 8, 15, 16, 30, 31, 32, 40])
    number = rng.choice([1, 1, -1]) * rng.choice([2**size - 1, 2**size, 2**size // 3 + 1])
    op = rng.choice(["add", "sub", "mul", "and_", "or_", "xor"])
    op, divide = getattr(operator, op), rng.choice([operator.floordiv, operator.mod, torch.fmod])
    shift, bound = (
        rng.choice([operator.lshift, operator.rshift]),
        rng.choice([torch.min, torch.max]),
    )
    return rng.choice(
        [
            lambda v: op(x(v), y(v)),
            lambda v: op(x(v), number),
            lambda v: divide(x(v), number),
            lambda v: divide(x(v), torch.where(y(v) == 0, 3, y(v))),
            lambda v: shift(x(v), size),
            lambda v: shift(x(v), y(v) % 70 - 3),
            lambda v: bound(-x(v), ~y(v)),
            lambda v: torch.where(x(v) < y(v), x(v).abs(), number),
            lambda v: x(v).int().long() + (y(v) > number),
        ]
    )


def test_narrowing_changes_no_bit_at_the_ends_of_the_ranges():
    words = torch.tensor([-(2**31), 2**31 - 1, -1, 0]).int()
    octets = torch.tensor([-128, 127, -1, 0]).char()
    for seed in range(400):
        rng = random.Random(seed)
        function, bits = random_integers(rng, 3), rng.choice([1, 8, 15, 16, 30])
        ends = torch.tensor([0, 1, 2 ** (bits - 1), 2**bits - 1])
        b, q, kv = torch.meshgrid(torch.arange(4), ends, ends, indexing="ij")

        def mod(s, b, h, q, kv, function=function):
            x = function((q, kv, words[b].long(), octets[b].long()))
            return (x % 8191).float() + (x < 0) * 8192.0

        traced = trace_score_mod(mod, CPU, Setting(bits=(2, 2, bits, bits)))
        found = evaluate(traced.bound(), CPU, b=b.int(), q=q.int(), kv=kv.int())
        assert torch.equal(found.expand(b.shape), mod(0, b, 0, q, kv)), traced.expression


def test_inductor_gets_a_large_declined_call_with_wide_indices(monkeypatch):
    graphs = []
    monkeypatch.setattr(stock, "MOST_SCORES", {"cuda": 0, "cpu": 0})
    monkeypatch.setattr(compat, "stock_inductor", lambda module, _: graphs.append(module) or module)
    q = torch.randn(1, 1, 8, 32)
    mask = create_block_mask(lambda b, h, i, j: i * 2**30 > j, 1, 1, 8, 8, "cpu")
    dsl_kernels.flex_attention(q, q, q, lambda *inputs: hashed(*inputs), mask)
    score_mod, mask_mod = graphs[0].children()
    indices = torch.tensor([0, 0, 6, 7], dtype=torch.int32)
    assert score_mod(torch.zeros(()), *indices) == hashed(0, 0, 0, 6, 7)
    assert mask_mod(*indices)


@pytest.mark.gpu
def test_a_large_declined_call_matches_the_eager_function(monkeypatch, caplog):
    q = torch.randn(1, 2, 128, 32, device="cuda")
    mask = create_block_mask(lambda b, h, i, j: i * 2**30 >= j * 2**30, 1, 1, 128, 128, "cuda")
    wanted = flex_attention(q, q, q, hashed, mask)
    monkeypatch.setattr(stock, "MOST_SCORES", {"cuda": 0, "cpu": 0})
    found = dsl_kernels.flex_attention(q, q, q, hashed, mask)
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)
    assert "cannot compile" not in caplog.text


@pytest.mark.gpu
def test_each_route_matches_its_stock():
    def mod(s, b, h, i, j):
        return hashed(s, b, h, i, j) if torch.is_tensor(i) else s

    q, k, v = torch.randn(3, 2, 4, 256, 64, dtype=torch.float16, device="cuda")
    for function in (flex_attention, torch.compile(flex_attention, dynamic=False)):
        wanted = function(q, k, v, mod)
        with served("flex_attention"):
            torch.testing.assert_close(function(q, k, v, mod), wanted, rtol=1e-2, atol=1e-2)
    found = dsl_kernels.flex_attention(q, k, v, mod)
    torch.testing.assert_close(found, flex_attention(q, k, v, mod), rtol=1e-2, atol=1e-2)
