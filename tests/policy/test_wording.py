"""A profile's rule, as the sentence that users see."""

import pytest

from dsl_kernels.policy.profile import Edges, Rule
from dsl_kernels.policy.wording import Meaning, described


@described(
    n=Meaning("a row", "element"),
    k="the number of picks",
    sorted=Meaning("the result", true="sorted"),
    mask=Meaning("the mask", bool="boolean"),
)
def features(n):
    return n and {"n": n, "k": 2, "sorted": True, "mask": "bool", "plain": 7}


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("n <= 6,000,000,000", "a row has at most 6 billion elements"),
        ("n > 2,500,000", "a row has over 2.5 million elements"),
        ("n > 2,500,001", "a row has over 2,500,001 elements"),
        ("n > 1", "a row has over 1 element"),
        ("n <= 90 and n > 4 and n <= 80", "a row has over 4 but at most 80 elements"),
        ("n != 3|5", "a row does not have 3 or 5 elements"),
        ("sorted = True and k = 2", "the result is sorted and the number of picks is 2"),
        ("sorted != true", "the result is not sorted"),
        ("sorted != false", "the result is sorted"),
        ("mask != bool|causal", "the mask is not boolean or causal"),
        (
            "compiled = true and plain > 1 and mask = bool",
            "the call is compiled, plain is over 1, and the mask is boolean",
        ),
        ("always", "the op is called at all"),
    ],
)
def test_a_rule_in_words(rule, words):
    assert Rule.parse(rule).in_words(features(8)) == words


def test_described_features_are_the_same_features():
    assert features(8) == features.__wrapped__(8) and features(None) is None


def test_ops_that_share_a_rule_keep_their_own_words():
    edges = Edges((Rule.parse("n > 4"),))
    assert edges.rule_for(features(8)) == "a row has over 4 elements"
    assert edges.rule_for({"n": 8}) == "n is over 4"
    assert edges.rule_for({"n": 4}) is None
