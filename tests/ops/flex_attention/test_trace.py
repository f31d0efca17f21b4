"""What a trace gives, that it is never stale, and that it does not keep changing."""

import functools
import gc
import itertools
import operator
import subprocess
import sys
import weakref

import pytest
import torch
from mod_cases import FLOATS, INTEGERS, cases
from mod_probe import trace

from dsl_kernels.ops.flex_attention.trace import trace_mask_mod, trace_score_mod
from dsl_kernels.policy.expression.text import parse, write

SHIFT = 1.0


def outcome(mod):
    traced = trace_score_mod(mod)
    return traced.expression, traced.arguments()


def test_text_tensors_and_arguments():
    table = torch.zeros(4, 6)[:, ::2]
    traced = trace_score_mod(lambda s, b, h, q, kv: s * 0.5 + table[h][q - kv + 2] + table[h, b])
    assert traced.expression == (
        "n0:f32; t0:f32[_,_]; n1:i32; add(add(mul(score,n0),t0[h,add(sub(q,kv),n1)]),t0[h,b])"
    )
    assert traced.arguments() == (0.5, table.data_ptr(), 4, 3, 6, 2, 2)
    assert [id(tensor) for tensor in traced.tensors] == [id(table)]


def test_every_text_is_canonical_and_matches_its_arguments():
    for mod in cases().values():
        traced = trace(mod)
        expression = parse(traced.expression)
        assert write(expression) == traced.expression
        scalars = [name for node in expression.arguments for name in node.scalars] or ["i32"]
        kinds = [float if name.startswith("f") else int for name in scalars]
        assert list(map(type, traced.arguments())) == kinds
        assert traced.bound().arguments() == traced.arguments()


def test_steps_that_autograd_would_not_see_are_noticed():
    escaping = [name for name, mod in cases().items() if trace(mod).escapes_autograd]
    assert escaping == ["autograd.Function"]


def test_closure_flag():
    table, adds = torch.ones(3), True

    def mod(s, b, h, q, kv):
        return s + table[h] if adds else s * table[h]

    assert outcome(mod)[0] == "t0:f32[_]; add(score,t0[h])"
    adds = False
    assert outcome(mod)[0] == "t0:f32[_]; mul(score,t0[h])"


def test_global_default_and_attribute(monkeypatch):
    class Settings:
        cap = 3.0

    def mod(s, b, h, q, kv, scale=2.0):
        return (s + SHIFT) * scale / Settings.cap

    text, arguments = outcome(mod)
    assert arguments == (1.0, 2.0, 3.0)
    monkeypatch.setitem(globals(), "SHIFT", 4.0)
    mod.__defaults__, Settings.cap = (5,), 6.0
    assert outcome(mod) == (text, (4.0, 5.0, 6.0))


def test_rebound_tensor():
    table = torch.ones(3)

    def mod(s, b, h, q, kv):
        return s + table[h]

    first, (text, _) = table, outcome(mod)
    table = torch.ones(10)[::2]
    assert outcome(mod) == (text, (table.data_ptr(), 5, 2))
    table = first.half()
    assert outcome(mod)[0] == "t0:f16[_]; add(score,t0[h])"
    table = torch.ones(0)
    assert outcome(mod) == ("add(score,0.0)", (0,))


def test_a_value_that_shapes_the_code_is_checked_on_every_call():
    table = torch.ones(2, 2, 3)
    texts = {
        (dim, power): outcome(lambda s, b, h, q, kv, d=dim, p=power: table[b].sum(d)[h] ** p)[0]
        for dim, power in itertools.product((0, 1), (2, 3))
    }
    assert len(set(texts.values())) == 4


def test_default_dtype():
    mod = cases()["alibi from h"]
    before = outcome(mod)[0]
    torch.set_default_dtype(torch.float64)
    try:
        assert "f64" in outcome(mod)[0]
    finally:
        torch.set_default_dtype(torch.float32)
    assert outcome(mod)[0] == before


@pytest.mark.parametrize(
    ("formula", "most"),
    [
        (lambda s, q, n: s * (n / 7) + n, 1),
        (lambda s, q, n: q.clamp(max=n) // n + q % n, 1),
        (lambda s, q, n: s + torch.ones(n)[q] + torch.ones(200)[n:][q], 1),
        (lambda s, q, n: s ** (n / 2), 6),
        (lambda s, q, n: torch.ones(2, n)[q].sum(), 5),
    ],
)
def test_changing_numbers_stop_compiling_whatever_their_order(formula, most):
    def texts(numbers):
        return {n: outcome(lambda s, b, h, q, kv, n=n: formula(s, q, n))[0] for n in numbers}

    rising = texts(range(1, 100))
    assert len(set(rising.values())) == most
    assert texts(range(99, 0, -7)).items() <= rising.items()


def test_spellings_and_kinds_of_callable_share_a_text():
    def plain(s, b, h, q, kv, cap=30.0):
        return torch.tanh(s / cap) * cap

    class Capper(torch.nn.Module):
        def forward(self, score, batch, head, row, column):
            unused = row * 2  # noqa: F841
            return score.div(50).tanh().mul(50)

    mods = [plain, functools.partial(plain, cap=2), Capper(), Capper().forward]
    assert {outcome(mod)[0] for mod in mods} == {"n0:f32; n1:f32; mul(tanh(div(score,n0)),n1)"}


def test_another_process_writes_the_same_texts():
    script = (
        "import mod_cases, mod_probe\n"
        "for mod in reversed(mod_cases.cases().values()): print(mod_probe.trace(mod).expression)"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    texts = [trace(mod).expression for mod in cases().values()]
    assert printed.decode().splitlines()[::-1] == texts


@pytest.mark.parametrize("op", [operator.mul, operator.truediv, operator.lt])
def test_promotion_is_pytorchs(op):
    def traced_dtype(table, index, other):
        seen = []
        trace(lambda s, b, h, q, kv: seen.append(op(table[b, index], other).dtype) or s)
        return seen[0]

    dtypes = (torch.bool, *INTEGERS, *FLOATS)
    others = (True, 2, 2.5, *(torch.ones((), dtype=dtype) for dtype in dtypes))
    for dtype, index, other in itertools.product(dtypes, (0, slice(None)), others):
        table = torch.ones(1, 2, dtype=dtype)
        assert traced_dtype(table, index, other) == op(table[0, index], other).dtype


def test_no_tensor_is_kept_alive():
    table = torch.ones(2, 8)
    alive = weakref.ref(table)
    trace_mask_mod(lambda b, h, q, kv, t=table: t[b, 1:].mean() > t[b].shape[0])
    del table
    gc.collect()
    assert alive() is None


def test_gradients_show_through_operations_on_captured_tensors():
    weight = torch.nn.Parameter(torch.ones(3))
    traced = trace_score_mod(lambda s, b, h, q, kv: s * weight.exp()[h])
    assert [tensor.requires_grad for tensor in traced.tensors] == [True]


def test_a_scalar_made_inside_is_not_copied_to_the_gpu():
    traced = trace_score_mod(lambda s, b, h, q, kv: s + torch.tensor(2.0, device=s.device))
    assert (traced.expression, traced.arguments()) == ("n0:f32; add(score,n0)", (2.0,))
