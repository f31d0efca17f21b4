import math
import random

import pytest

from dsl_kernels.policy.expression import Builder, Expression, ExpressionError, divisor_scalars
from dsl_kernels.policy.expression.gradient import simplified
from dsl_kernels.policy.expression.text import parse, write

# Texts like these are in people's workload files. Add to them, but change none.
STORED = [
    "score",
    "true",
    "where(le(kv,q),score,-inf)",
    "t0:f32[_]; add(score,mul(t0[h],f32(sub(kv,q))))",
    "n0:f32; n1:f32; mul(n0,tanh(div(score,n1)))",
    "t0:i64[_]; t1:bool[_,_]; and(eq(t0[q],t0[kv]),t1[b,kv])",
    "n0:divisor; t0:u8[]; x0=sub(q,kv); eq(mod(x0,n0),floordiv(x0,t0[]))",
    "t0:bf16[_]; bf16(mul(t0[i32(add(i64(kv),-3_i64))],1e-07))",
    "f32(max(add(f64(add(score,-0.0)),1.5e+300_f64),nan_f64))",
    "n0:i32; t0:f32[_,_]; x0=t0[q,i0]; amax(i0,n0,sum(i1,n0,mul(mul(x0,x0),t0[i0,i1])))",
    "mul(sigmoid(max_right(score,0.0)),detach(min_left(score,1.0)))",
]


@pytest.mark.parametrize("text", STORED)
def test_stored_texts_read_back(text):
    assert write(parse(text)) == text


def test_an_edited_text_has_one_canonical_form():
    edited = "n7 : f32; n1:i32; t3:f16[ _ ];\n x9 = t3[h]; add( mul(x9, n7), mul(t3[h], 0.10) )"
    assert write(parse(edited)) == "t0:f16[_]; n0:f32; x0=t0[h]; add(mul(x0,n0),mul(x0,0.1))"


def test_operations_that_only_shape_gradients_share_the_plain_kernel():
    expression = parse("n0:f32; add(sigmoid(max_right(score,n0)),detach(score))")
    plain = "n0:f32; add(div(1.0,add(exp(neg(max(score,n0))),1.0)),score)"
    assert write(simplified(expression)) == plain


def test_describes_itself():
    expression = parse("t0:i64[_,_]; n0:divisor; lt(t0[b,floordiv(kv,n0)],0_i64)")
    assert expression.is_mask
    assert [name for name in ("score", "b", "h", "q", "kv") if expression.uses(name)] == ["b", "kv"]
    scalars = [node.scalars for node in expression.arguments]
    assert scalars == [("i64", "i32", "i32", "i64", "i32"), ("i32", "i64", "i32")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "expected a value, not the end"),
        ("add(score,score", r"expected '\)', not the end"),
        ("score;", "expected the end, not ';'"),
        ("score + 1", r"not '\+' \(near column 7"),
        ("x0", "expected a value, not 'x0'"),
        ("__import__(score)", "unknown operation '__import__'"),
        ("add(score,q)", r"add takes .* not \(f32, i32\)"),
        ("tanh()", r"tanh takes \(f32\) or \(f64\), not \(\)"),
        ("sub(q,kv)", "must be f32 or bool, not i32"),
        ("lt(score,0.0)", "a mask cannot depend on the score"),
        ("t0:f32[_]; t0", "not tensor"),
        ("t0:f32[_]; neg(t0)", r"not \(tensor\)"),
        ("t0:f32[_]; t0[b,h]", "takes 1 i32 indices"),
        ("t0:f8[_]; score", "a tensor holds"),
        ("n0:f16; score", "a number is"),
        ("n0:f32; n0[b]", "only a tensor"),
        ("n0:f32; n0:f32; n0", "defined twice"),
        ("n0:divisor; f32(n0)", r"not \(divisor\)"),
        ("f32(i0)", "i0 is used outside its loop"),
        ("sum(q,3,score)", "takes a counter"),
        ("sum(i0,q,score)", "a fixed count"),
        ("sum(i1,3,sum(i0,3,f32(add(i0,i1))))", "must be inside"),
        ("q=kv; score", "a name is"),
        ("f32(2147483648)", "not an i32"),
        ("neg(" * 5000, "nested too deeply"),
        ("".join(f"n{i}:f32; " for i in range(1025)) + "score", "1024 run-time values"),
    ],
    ids=lambda text: text[:30],
)
def test_says_what_is_wrong(text, words):
    with pytest.raises(ExpressionError, match=words):
        parse(text)


def test_damaged_texts_parse_or_are_refused():
    rng = random.Random(0)
    refused = 0
    for _ in range(3000):
        text = rng.choice(STORED)
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(["", *"()[],;:=_-.e09x é"]) + text[at + rng.randrange(3) :]
        try:
            canonical = write(parse(text))
        except ExpressionError:
            refused += 1
        else:
            assert write(parse(canonical)) == canonical
    assert 0 < refused < 3000


def test_the_longest_chain_reads_back():
    build = Builder()
    node = build.inputs["h"]
    for _ in range(1023):
        node = build("not", node)
    text = write(Expression.of(build("f32", node)))
    assert len(parse(text).nodes) == 1025


@pytest.mark.parametrize("value", [0.1, 1 / 3, 1e-45, 3.4028234e38, 1e39, -math.inf, 16777217.0])
def test_float32_constants_read_back_exactly(value):
    node = Builder().constant("f32", value)
    assert parse(write(Expression.of(node))).result.value == node.value


def test_dividing_by_multiplying_is_exact():
    rng, top = random.Random(0), 2**31 - 1
    divisors = [top, *(2**k + d for k in range(1, 31) for d in (-1, 0, 1))]
    for divisor in divisors + [rng.randint(1, 2 ** rng.randint(1, 30)) for _ in range(500)]:
        _, multiplier, shift = divisor_scalars(divisor)
        assert multiplier < 2**32
        last = top // divisor * divisor
        for n in (0, divisor - 1, divisor, last - 1, last, top, rng.randint(0, top)):
            assert n * multiplier >> shift == n // divisor
