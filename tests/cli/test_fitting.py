"""The rules that `tune` fits, on speed-ups whose edges are known."""

from random import Random

import pytest

from dsl_kernels.bench import log_uniform
from dsl_kernels.bench.tuning.findings import findings
from dsl_kernels.bench.tuning.fitting import CLEAR_GAIN, Sample, fit
from dsl_kernels.bench.tuning.guessing import FAR, guesses
from dsl_kernels.bench.tuning.measurements import Measurement, Times, Timing
from dsl_kernels.ops.attention import binding
from dsl_kernels.policy.attention import AttentionCall
from dsl_kernels.policy.profile import Edges, Rule


def samples(seed, count=1500):
    rng = Random(seed)
    for _ in range(count):
        n, k, kind = log_uniform(rng, 1, 10**6), log_uniform(rng, 1, 4096), rng.choice("abc")
        speed_up = min((n / 100) ** 0.3, 4 if kind != "b" else (1000 / k) ** 0.5)
        yield Sample({"n": n, "k": k, "kind": kind}, speed_up * rng.uniform(0.99, 1.01))


@pytest.mark.parametrize("margin", [1.0, 1.2])
def test_a_few_rules_hold_for_calls_that_they_were_not_fitted_to(margin):
    edges = Edges(fit(list(samples(0)), margin))
    assert len(edges.stock_where) <= 3
    assert all(Rule.parse(str(rule)) == rule for rule in edges.stock_where)
    routed, declined = [], []
    for features, speed_up, _ in samples(1):
        (declined if edges.rule_for(features) else routed).append(speed_up / margin)
    assert min(routed) >= 0.97
    assert sum(each >= CLEAR_GAIN for each in declined) < 0.05 * len(declined)


def test_calls_that_no_feature_tells_apart_go_to_stock():
    alike = [Sample({"n": 5}, speed_up) for speed_up in (0.5, 2, 2, 2)]
    assert fit(alike, 1.0) == (Rule(()),)
    assert fit(alike[1:], 1.0) == ()


def test_one_odd_call_gets_no_rule_that_fences_in_its_size():
    odd = [Sample({"n": n, "k": n % 7}, 0.5 if n == 500 else 2) for n in range(10, 1000, 10)]
    (rule,) = fit(odd, 1.0)
    assert rule.holds(odd[49].features)
    assert len({each.feature for each in rule.conditions}) == len(rule.conditions)


def test_a_gain_that_is_not_worthwhile_goes_to_stock_only_if_asked():
    calls = [Sample({"n": n}, 1.15 if n <= 50 else 3) for n in range(1, 100)]
    assert fit(calls, 1.0) == ()
    assert list(map(str, fit(calls, 1.0, worthwhile=1.2))) == ["n <= 50"]


def attention_finding(ours, stock, **fields):
    call = AttentionCall(heads=8, q_len=512, kv_len=512, head_dim=64, **fields)
    (found,) = findings([Measurement(binding.OP, call, Timing(Times(*ours), Times(*stock)))])
    return found


def test_attention_is_judged_alike_with_and_without_gradients():
    quick, slow = ((10, 20), (20, 40)), ((40, 200), (80, 100))
    forward = attention_finding(*quick, causal=True)
    training = attention_finding(*slow, causal=True, gradients="qkv")
    assert forward.features == training.features
    assert (forward.speed_up, forward.gain_counts) == (2, False)
    assert (training.speed_up, training.gain_counts) == (0.5, True)
    assert attention_finding(*slow, mask_dtype="bool", gradients="qkv").speed_up == 2


def test_like_calls_pool_their_host_times():
    hosts = 9, 10, 10, 11, 30
    call = AttentionCall(heads=8, q_len=1, kv_len=512, head_dim=64)
    found = [Measurement(binding.OP, call, Timing(Times(1, us), Times(2, 10))) for us in hosts]
    assert [each.speed_up for each in findings(found)] == pytest.approx([1, 1, 1, 1, 1 / 3])


def test_a_slow_call_speaks_only_for_those_close_by():
    measured = [Sample({"n": n, "kind": "a"}, gain) for n, gain in ((10, 0.5), (20, 2), (40, 3))]
    others = [{"n": 12, "kind": "a"}, {"n": 10**6, "kind": "a"}, {"n": 12, "kind": "b"}]
    found = guesses(measured, others)
    assert [each.features for each in found] == others
    assert [each.speed_up for each in found] == [0.5, 2, 2]


def test_a_call_beyond_the_measured_sizes_is_judged_by_its_own_kind():
    measured = [Sample({"n": 2**i, "kind": "a"}, 2) for i in range(10)]
    measured += [Sample({"n": 2**i, "kind": "b"}, 1) for i in range(16)]
    assert guesses(measured, [{"n": 2**16, "kind": "a"}], FAR)[0].speed_up == 2


def test_guessed_gains_keep_a_rule_from_reaching_them():
    measured = [Sample({"n": n, "k": 1}, 0.5 if n > 50 else 2) for n in range(1, 100)]
    unseen = [Sample({"n": n, "k": 100}, 2) for n in range(1, 100)]
    assert Edges(fit(measured, 1.0)).rule_for(unseen[-1].features)
    assert not Edges(fit(measured, 1.0, guesses=unseen)).rule_for(unseen[-1].features)


def test_host_times_pool_with_their_like_however_many_there_are():
    rng, call = Random(0), AttentionCall(heads=8, q_len=512, kv_len=512, head_dim=64)
    hosts = [(20 * rng.uniform(0.95, 1.05), 40.0) for _ in range(2500)] + [(300.0, 100.0)]
    timings = (Timing(Times(1, ours), Times(10, stock)) for ours, stock in hosts)
    *usual, lone = findings([Measurement(binding.OP, call, timing) for timing in timings])
    assert [each.speed_up for each in usual] == pytest.approx([2] * len(usual), rel=0.005)
    assert lone.speed_up == pytest.approx(1 / 3)
