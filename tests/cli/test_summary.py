"""The words that `run` ends with, and that `compare` repeats."""

import pickle

import pytest

from dsl_kernels import installed
from dsl_kernels.bench.tuning import choosing
from dsl_kernels.cli import summary
from dsl_kernels.policy import mm
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.wording import Name
from dsl_kernels.runtime.dispatch import profiles
from dsl_kernels.runtime.reporting import stats

ALIGNED = mm.decide(mm.ProductCall(m=64, k=64, n=64), "sm_90a").reason


def said(*tallies):
    for *key, count in tallies:
        stats.tally(*key).count += count
    return summary.lines(stats.snapshot(), stats.moot_reasons())


def test_what_was_served_leads_and_what_could_never_gain_is_left_out():
    stats.hits["disk"].count += 9
    stats.compile_seconds += [1.0, 2.5]
    assert said(
        ("mm", "stock", ALIGNED, 10_106),
        ("mm", "aot", 3),
        ("attention", "jit", 190),
        ("attention", "aot", 2),
        ("attention", "stock", "a tensor is empty", 1),
        ("generate", "stock", "it is a beam search", 5),
    ) == [
        "Our kernels served:",
        "  attention: 192 of 193 calls, 2 of them from a bundle",
        "  mm: 3 calls, from a bundle",
        "Stock PyTorch kept:",
        "  generate: 5 decoding steps, because it is a beam search.",
        "  attention: 1 call, because a tensor is empty.",
        "The job compiled 2 kernels in 3.5 s and loaded 9 kernels from the cache.",
    ]


def test_stats_still_count_calls_that_could_never_gain_as_plain_data():
    assert said(("mm", "stock", ALIGNED, 7))[0].startswith("Nothing was routed")
    snapshot = stats.snapshot()
    assert (snapshot["calls"]["mm"]["stock"], snapshot["reasons"]) == (7, {"mm": {ALIGNED: 7}})
    assert b"dsl_kernels" not in pickle.dumps(snapshot)


def test_rare_reasons_and_failures_are_counted():
    stats.failures.count += 1
    lines = said(*(("topk", "stock", f"k is {k}", k) for k in range(1, 6)))
    assert lines[0] == "Our kernels served no call."
    assert lines[-3:] == [
        "  topk: 3 calls, because k is 3.",
        "  topk: 3 calls, for other reasons that --json lists.",
        "The job compiled nothing and gave up on 1 kernel.",
    ]


SHIPPED = profiles.read(profiles.SHIPPED / "nvidia-h100-80gb-hbm3.json").ops
TUNED = [op for op in installed.load_all_ops() if op.trials and op.public_name in SHIPPED]


@pytest.mark.parametrize("op", TUNED, ids=lambda op: op.name)
def test_every_feature_that_a_shipped_rule_may_test_has_a_meaning(op):
    [trial] = choosing.drawn(op, Card("sm_90a"), 0, 1)
    assert [name for name in op.features(trial.call) if not isinstance(name, Name)] == []
