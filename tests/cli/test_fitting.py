"""The rules that `tune` fits, on speed-ups whose edges are known."""

from random import Random

import pytest

from dsl_kernels.bench import log_uniform
from dsl_kernels.bench.tuning.fitting import CLEAR_GAIN, Sample, fit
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
    for features, speed_up in samples(1):
        (declined if edges.rule_for(features) else routed).append(speed_up / margin)
    assert min(routed) >= 0.97
    assert sum(each >= CLEAR_GAIN for each in declined) < 0.05 * len(declined)


def test_calls_that_no_feature_tells_apart_go_to_stock():
    alike = [Sample({"n": 5}, speed_up) for speed_up in (0.5, 2, 2, 2)]
    assert fit(alike, 1.0) == (Rule(()),)
    assert fit(alike[1:], 1.0) == ()
