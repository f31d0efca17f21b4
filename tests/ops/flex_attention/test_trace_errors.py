"""What cannot be compiled is named, with the user's line."""

import functools
import math
import pickle

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks

from dsl_kernels.ops.flex_attention.trace import UnsupportedMod, trace_mask_mod, trace_score_mod

TABLE = torch.ones(2, 8)
WIDE, HUGE = torch.ones(2, 9000), torch.ones(1).expand(2**31)
COMPLEX, SPARSE = torch.ones(3, dtype=torch.complex64), torch.ones(3).to_sparse()


@torch.library.custom_op("trace_errors::tanh", mutates_args=())
def other_tanh(x: torch.Tensor) -> torch.Tensor:
    return x + 1


REFUSED = [
    (lambda s, b, h, q, kv: s if s > 0 else -s, "a Python branch"),
    (lambda s, b, h, q, kv: max(s, 0), "torch.maximum"),
    (lambda s, b, h, q, kv: math.exp(s), "a math function"),
    (lambda s, b, h, q, kv: s * [1, 2, 3][h], "a Python index"),
    (lambda s, b, h, q, kv: s * h.item(), "item()"),
    (lambda s, b, h, q, kv: torch.lgamma(s), "lgamma: the operation is not supported"),
    (lambda s, b, h, q, kv: s.digamma(), "digamma"),
    (lambda s, b, h, q, kv: s + torch.rand_like(s), "rand_like"),
    (lambda s, b, h, q, kv: torch.stack([s, s]).sum(), "stack"),
    (lambda s, b, h, q, kv: torch.ops.trace_errors.tanh(s), "trace_errors.tanh"),
    (lambda s, b, h, q, kv: s.round(decimals=2), "unexpected keyword argument 'decimals'"),
    (lambda s, b, h, q, kv: s.grad, ".grad"),
    (lambda s, b, h, q, kv: s + {}, "an operation on dict"),
    (lambda s, b, h, q, kv: s & q, "bitwise_and"),
    (lambda s, b, h, q, kv: q**-1, "negative integer powers"),
    (lambda s, b, h, q, kv: q + 2**70, "64 bits"),
    (lambda s, b, h, q, kv: q.add_(s), "in place"),
    (lambda s, b, h, q, kv: torch.where(q, s, s), "must be boolean"),
    (lambda s, b, h, q, kv: TABLE[b, s], "signed integer"),
    (lambda s, b, h, q, kv: TABLE[b, h, q], "too many indices"),
    (lambda s, b, h, q, kv: TABLE[b, 8], "out of range"),
    (lambda s, b, h, q, kv: TABLE[b, :q].sum(), "Python integers"),
    (lambda s, b, h, q, kv: TABLE[b].sum(1), "no dimension 1"),
    (lambda s, b, h, q, kv: TABLE[b].max(0), "amax"),
    (lambda s, b, h, q, kv: (TABLE[b] + WIDE[b]).sum(), "do not broadcast"),
    (lambda s, b, h, q, kv: TABLE.add_(s), "captured tensor"),
    (lambda s, b, h, q, kv: TABLE[b, h] + TABLE[0].mul_(1)[h], "already used"),
    (lambda s, b, h, q, kv: WIDE[b].sum(), "reduce the tensor before indexing"),
    (lambda s, b, h, q, kv: HUGE[q], "31 bits"),
    (lambda s, b, h, q, kv: COMPLEX[h], "complex64"),
    (lambda s, b, h, q, kv: SPARSE[h], "sparse"),
    (lambda s, b, h, q, kv: s + TABLE[b], "the result: it must be one value"),
    (lambda s, b, h, q, kv: None, "NoneType"),
]


@pytest.mark.parametrize(("mod", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_names_the_operation_and_the_line(mod, words):
    with pytest.raises(UnsupportedMod) as caught:
        trace_score_mod(mod)
    assert words in str(caught.value).splitlines()[0]
    assert (caught.value.file, caught.value.line) == (__file__, mod.__code__.co_firstlineno)
    assert not torch._C._is_torch_function_mode_enabled()


def test_the_line_is_inside_helpers_and_wrappers():
    def inner(b, h, q, kv, limit):
        near = q - kv < limit
        return near & (q.lgamma() > 0)

    with pytest.raises(UnsupportedMod) as caught:
        trace_mask_mod(and_masks(functools.partial(inner, limit=3)))
    assert str(caught.value).endswith("return near & (q.lgamma() > 0)")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_the_limits_on_size():
    def repeated(function, times):
        def mod(s, b, h, q, kv):
            for _ in range(times):
                s = function(s)
            return s

        return mod

    assert trace_score_mod(repeated(torch.neg, 4096)).expression.count("neg") == 4096
    with pytest.raises(UnsupportedMod, match=r"(?s)neg: .* more than 4096 operations.*function"):
        trace_score_mod(repeated(torch.neg, 4097))
    assert trace_score_mod(repeated(torch.sin, 93)).expression.count("sin") == 93
    with pytest.raises(UnsupportedMod, match="costs as much as 4136 operations"):
        trace_score_mod(repeated(torch.sin, 94))


def test_what_people_write_is_inside_the_limits():
    rotary, blocks = torch.ones(2, 2, 9, 128), torch.ones(4, 78, dtype=torch.int32)

    def term_by_term(s, b, h, q, kv):
        return s + sum(rotary[b, h, q, i] * rotary[b, 0, kv, i] for i in range(128))

    def waves(s, b, h, q, kv):
        return s + sum(TABLE[h, i % 8] * torch.sin((q - kv) * (i + 1.5)) for i in range(64))

    def block_by_block(b, h, q, kv):
        return functools.reduce(
            torch.logical_or, (blocks[q // 128, i] == kv // 64 for i in range(78))
        )

    assert trace_score_mod(term_by_term).expression.count("mul") == 128
    assert trace_score_mod(waves).expression.count("sin") == 64
    assert trace_mask_mod(block_by_block).expression.count("eq") == 78


def test_a_mask_must_be_boolean():
    with pytest.raises(UnsupportedMod, match="must return a boolean"):
        trace_mask_mod(lambda b, h, q, kv: q - kv)


def test_a_value_kept_from_another_call():
    kept = []

    def mod(s, b, h, q, kv):
        kept.append(q * 2)
        return s + kept[0]

    trace_score_mod(mod)
    with pytest.raises(UnsupportedMod, match="earlier call"):
        trace_score_mod(mod)


def test_the_functions_own_errors_pass_through():
    with pytest.raises(ZeroDivisionError):
        trace_score_mod(lambda s, b, h, q, kv: s * (1 / 0))
