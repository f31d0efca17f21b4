import dataclasses

import pytest
from attention_cases import H100, LONG, SHORT
from hypothesis import given, settings
from hypothesis import strategies as st

from dsl_kernels.policy import Decline, attention, flex_attention
from dsl_kernels.policy.attention import AttentionCall, backward_plans, plans
from dsl_kernels.policy.attention.arguments import SHORT_ROWS, Problem, RowStrides, Rung
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.flex_attention import FlexCall
from dsl_kernels.policy.gpu import Gpu
from dsl_kernels.policy.workload.fields import FieldError, from_json

SIZES = {"heads": 4, "q_len": 4, "kv_len": 1500, "head_dim": 64}
seeded = settings(max_examples=400, deadline=None, derandomize=True, database=None)


def rung(**fields):
    return dict(
        attention.decide(AttentionCall(**SIZES | {"mask_dtype": "bool"} | fields), H100).rung
    )


@st.composite
def calls(draw):
    kv_heads, group = draw(st.integers(1, 16)), draw(st.integers(1, 8))
    return AttentionCall(
        batch=draw(st.integers(1, 64)),
        heads=kv_heads * group,
        kv_heads=kv_heads,
        q_len=draw(st.integers(1, 40) | st.integers(1, 9000)),
        kv_len=draw(st.integers(1, 300) | st.integers(1, 200_000)),
        head_dim=8 * draw(st.integers(1, 32)),
        dtype=draw(st.sampled_from(attention.DTYPES)),
        mask_dtype=draw(st.sampled_from(["bool", "float32"])),
    )


@seeded
@given(calls())
def test_every_masked_call_gets_a_spec_of_the_grid_that_fits_its_heads(call):
    spec = attention.decide(call, H100)
    assert spec in set(attention.grid(H100))
    assert dict(spec.rung)["width"] >= call.head_dim


@seeded
@given(calls())
def test_a_short_plan_reaches_every_key_and_keeps_less_than_the_scores(call):
    group = call.heads // call.kv_heads
    sizes = (call.batch, call.heads, group, call.q_len, call.kv_len, 64, 64, 0)
    problem = Problem(*sizes, *[RowStrides(8, 8, 8)] * 4)
    plan = plans.plan(problem, Rung("short", 64, "bool"), plans.NO_SUMMARY, Gpu(132, 0))
    assert plan.tile_bits <= 5 and plan.splits * plan.warps * 16 << plan.tile_bits >= call.kv_len
    assert plan.scratch_bytes <= max(
        call.batch * call.heads * call.q_len * call.kv_len // 3, 5 << 20
    )


@seeded
@given(
    calls(), st.sampled_from([None, "bool", "own"]), st.booleans(), st.sampled_from(["qkv", "k"])
)
def test_gradients_change_no_forward_and_each_forward_has_its_backward(call, mask, drops, letters):
    call = dataclasses.replace(
        call, mask_dtype=call.dtype if mask == "own" else mask, dropout=drops
    )
    trained = dataclasses.replace(call, gradients=letters)
    assert attention.decide(trained, H100) == attention.decide(call, H100)
    backward = attention.decide_backward(attention.backward_call(trained), H100)
    assert (backward in set(attention.backward_grid(H100))) == (letters == "qkv")
    assert (attention.backward_call(call) is not None) == drops


@seeded
@given(calls(), st.booleans())
def test_a_backward_plan_divides_the_heads_and_keeps_linear_scratch(call, deterministic):
    group = call.heads // call.kv_heads
    sizes = (call.batch, call.heads, group, call.q_len, call.kv_len, 128, 128, 0)
    problem, rung = Problem(*sizes, *[RowStrides(8, 8, 8)] * 4), Rung("backward", 128, "none")
    plan = backward_plans.plan(
        *(problem, rung._replace(gradients="qkv"), plans.NO_SUMMARY, Gpu(132, 0)),
        deterministic=deterministic,
    )
    assert group % plan.head_parts == 0 and 1 <= plan.blocks <= 132
    assert plan.scratch_bytes <= call.batch * call.heads * (call.q_len + 63) * 4 * (128 + 6) + 256


@pytest.mark.parametrize(
    ("fields", "words"),
    [({"gradients": "qx"}, "letters of"), ({"mask_gradient": "full"}, "with an additive mask")],
)
def test_miswritten_gradients_are_an_error(fields, words):
    with pytest.raises(ValueError, match=words):
        attention.decide_backward(AttentionCall(**SIZES, **fields), H100)


def test_families():
    assert rung(q_len=SHORT)["family"] == rung(q_len=16, batch=64)["family"] == "short"
    assert rung(q_len=LONG)["family"] == rung(q_len=64, batch=64)["family"] == "long"
    assert rung(q_len=64, kv_len=100_000)["family"] == "short"
    assert rung(q_len=49, kv_len=49, head_dim=32) == {
        "family": "window",
        "width": 32,
        "mask": "bool",
    }
    for other in (
        {"q_len": 1},
        {"kv_len": 65},
        {"value_dim": 72},
        {"kv_heads": 2},
        {"dropout": True},
    ):
        assert rung(**{"q_len": 49, "kv_len": 49} | other)["family"] != "window"


def test_heads_are_packed_only_where_a_querys_position_plays_no_part():
    call = AttentionCall(batch=4, heads=128, kv_heads=2, q_len=16, kv_len=8192, head_dim=128)
    spec = attention.decide(call, H100)
    assert attention.packed(call, spec) == dataclasses.replace(
        call, heads=2, kv_heads=None, q_len=1024
    )
    assert dict(spec.rung)["family"] == "long"
    for other in {"causal": True}, {"mask_dtype": "bool"}, {"dropout": True}, {"kv_heads": None}:
        assert attention.packed(dataclasses.replace(call, **other), spec) is None
    few = dataclasses.replace(call, batch=1, heads=16)
    assert attention.packed(few, attention.decide(few, H100)) is None


@pytest.mark.parametrize(("name", "most_heads"), [("H100 80GB HBM3", 100), ("H100 PCIe", 86)])
def test_the_short_kernel_serves_more_queries_on_a_card_with_more_multiprocessors(name, most_heads):
    def family(heads):
        call = AttentionCall(heads=heads, q_len=2 * SHORT_ROWS, kv_len=4096, head_dim=128)
        return Rung.of(attention.decide(call, Card(H100, f"NVIDIA {name}"))).family

    assert (family(most_heads // 2), family(most_heads // 2 + 1)) == ("short", "long")


@seeded
@given(calls(), st.sampled_from([32, 64]))
def test_window_blocks_keep_to_one_head_and_each_has_a_window(call, width):
    problem = Problem(call.batch, call.heads, 1, 49, 49, 32, 32, 0, *[RowStrides(8, 8, 8)] * 4)
    plan = plans.plan(problem, Rung("window", width, "none"), plans.NO_SUMMARY, Gpu(132, 0))
    assert plan.blocks % call.heads == 0 and 0 < plan.blocks <= call.batch * call.heads


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"dtype": "float32"}, "not float32"),
        ({"head_dim": 60}, "multiples of 8"),
        ({"value_dim": 264}, "up to 256"),
        ({"kv_len": 0}, "empty"),
        ({"kv_heads": 3}, "does not divide"),
        ({"mask_dtype": "float16"}, "attn_mask must be"),
        ({"mask_dtype": "bool", "causal": True}, "both given"),
        ({"q_len": 1 << 25}, "too large"),
    ],
)
def test_reasons(fields, words):
    answer = attention.decide(AttentionCall(**SIZES | fields), H100)
    assert isinstance(answer, Decline) and words in answer.reason


@pytest.mark.parametrize("size", [64, 80, 128, 192, 256])
def test_a_long_causal_prefill_gets_a_spec_of_the_grid(size):
    call = AttentionCall(heads=32, q_len=1024, kv_len=1024, head_dim=size, causal=True)
    assert attention.decide(call, H100) in set(attention.grid(H100))


def test_only_hopper_is_served():
    assert "Hopper" in attention.decide(AttentionCall(**SIZES), Card("sm_100f")).reason
    assert not [*attention.grid("sm_100f"), *flex_attention.grid(Card("sm_100f"))]


def test_two_functions_share_one_limit():
    def sines(first):
        return f"{'sin(' * 25}{first}{')' * 25}"

    score = f"add({sines('score')},{sines('f32(q)')})"
    mask = f"lt({sines('f32(kv)')},{sines('f32(q)')})"
    for fields in {"score_mod": score}, {"mask_mod": mask}:
        assert not isinstance(flex_attention.decide(FlexCall(**SIZES, **fields), H100), Decline)
    both = flex_attention.decide(FlexCall(**SIZES, score_mod=score, mask_mod=mask), H100)
    assert "with the mask_mod" in both.reason


def test_spellings_of_one_expression_share_a_spec():
    tidy, loose = (
        flex_attention.decide(FlexCall(**SIZES, score_mod=text), H100)
        for text in ("add(score,f32(q))", " add( score, f32(q) ) ")
    )
    assert tidy == loose and dict(tidy.rung)["mask"] == "none"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"score_mod": "le(kv,q)"}, "a score_mod a float32"),
        ({"mask_mod": "score"}, "must give a bool"),
        ({"mask_mod": "le("}, "expected a value"),
    ],
)
def test_a_miswritten_expression_is_an_error(fields, words):
    with pytest.raises(ValueError, match=words):
        flex_attention.decide(FlexCall(**SIZES, **fields), H100)


@seeded
@given(st.integers(1, 200), st.integers(1, 200), st.booleans())
def test_visible_products_count_the_scores_that_causality_leaves(q_len, kv_len, causal):
    call = AttentionCall(batch=3, heads=2, q_len=q_len, kv_len=kv_len, head_dim=64, causal=causal)
    scores = sum(min(row + 1, kv_len) if causal else kv_len for row in range(q_len))
    assert attention.features(call)["visible_products"] == 3 * 2 * scores * 64


def test_a_workload_cannot_name_an_unknown_mask_layout():
    with pytest.raises(FieldError, match='mask_layout must be "shared" or "keys" or "heads"'):
        from_json(AttentionCall, SIZES | {"mask_layout": "head"})
