"""Which decoding steps are served, and how their work is divided."""

import itertools
from dataclasses import replace

import pytest

from dsl_kernels.policy import cards
from dsl_kernels.policy import step_attention as policy
from dsl_kernels.policy.step_attention import SIZES, StepCall, plans
from dsl_kernels.policy.step_attention.arguments import KEYS, MOST_STAGES, MOST_WARPS, ROWS

H100 = cards.Card("sm_90a")
CALL = StepCall(1, 16, 8, 128, 1024)


def test_only_the_head_size_and_the_dtypes_choose_the_kernel():
    other = StepCall(40, 71, 1, 128, 64, weight_dtype="bfloat16", table_dtype="bfloat16")
    assert policy.decide(CALL, H100) == policy.decide(other, H100)
    assert policy.decide(replace(CALL, table_dtype="float32"), H100) in policy.grid(H100)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"dtype": "float32"}, "not float32"),
        ({"size": 72}, "head size"),
        ({"weight_dtype": "float32"}, "weights"),
        ({"table_dtype": "float16"}, "cos and sin"),
        ({"batch": 0}, "empty"),
        ({"key_heads": 0}, "empty"),
        ({"heads": 12}, "multiple of the key heads"),
        ({"capacity": 1000}, "capacity"),
        ({"batch": 70_000}, "65,535"),
    ],
)
def test_each_decline_says_why(fields, reason):
    assert reason in policy.decide(replace(CALL, **fields), H100).reason


def test_a_card_without_clusters_has_no_kernels():
    assert "clusters" in policy.decide(CALL, "sm_80").reason
    assert not list(policy.grid("sm_80"))


@pytest.mark.parametrize("card", [*cards.known("sm_90a"), *cards.known("sm_120a")])
def test_every_plan_fits_the_card(card):
    counts, capacities = (1, 2, 7, 8, 40, 100, 133, 600, 9000), (16, 64, 1024, 4096, 1 << 20)
    for teams, capacity, size in itertools.product(counts, capacities, SIZES):
        plan = plans.plan(teams, capacity, size, card.gpu)
        assert 1 <= plan.warps <= MOST_WARPS and 1 <= plan.stages <= MOST_STAGES
        assert plan.clusters >= 1 and 0 <= plan.block_bits <= 3
        # A part takes two rows' room, and the token's heads follow the stages.
        rows = plan.warps * plan.stages * 2 * KEYS + ROWS + 2 + 2 * ROWS * (plan.block_bits > 0)
        assert rows * (2 * size + 16) < card.gpu.shared_bytes


@pytest.mark.parametrize("teams", [1, 2, 8, 32])
def test_a_long_cache_is_spread_over_the_card_and_a_short_one_takes_one_launch(teams):
    long, short = (plans.plan(teams, capacity, 128, H100.gpu) for capacity in (65_536, 1024))
    assert teams * long.clusters << long.block_bits >= 112
    assert short.clusters == 1
