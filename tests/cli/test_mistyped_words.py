"""A word that means nothing is reported, in every op's profile rules and workload entries."""

import json
import pkgutil
from random import Random

import pytest

from dsl_kernels.bench.tuning import choosing
from dsl_kernels.installed import load_all_ops
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.profile import Edges, ProfileError, Rule, Word
from dsl_kernels.policy.workload import fields
from dsl_kernels.runtime.dispatch import profiles

OPS = [op for op in load_all_ops() if op.trials and op.device == "cuda"]
EXPRESSIONS = ("score_mod", "mask_mod")  # The policy parses these, and says where they are wrong.
each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


@each_op
def test_a_workload_refuses_a_mistyped_word_in_any_field(op):
    entry = fields.to_json(pkgutil.resolve_name(op.trials).draw(Random(0)))
    fields.from_json(op.call, entry)
    for name in fields.field_types(op.call).keys() - EXPRESSIONS:
        with pytest.raises(fields.FieldError, match="MEAN"):
            fields.from_json(op.call, entry | {name: "MEAN"})


@each_op
def test_every_word_feature_knows_its_words_and_the_shipped_rules_use_them(op):
    shipped = [profiles.read(path).ops.get(op.public_name) for path in profiles.SHIPPED.iterdir()]
    for trial in choosing.drawn(op, Card("sm_90a"), 0, 16):
        features = profiles.features_of(op, trial.call)
        for edges in filter(None, shipped):
            edges.check(features)
        for name, value in features.items():
            if isinstance(value, str):
                assert isinstance(value, Word) and value in value.among
                with pytest.raises(ProfileError, match=f"never 'typo'; its values are .*{value}"):
                    Edges((Rule.parse(f"{name} != {value}|typo"),)).check(features)


def test_doctor_names_a_mistyped_word_and_feature(cli, tmp_path, monkeypatch):
    ops = {"attention": {"stock_where": ["mask = boolean"]}, "topk": {"stock_where": ["kk > 3"]}}
    (tmp_path / "mine.json").write_text(json.dumps({"version": 1, "card": "A", "ops": ops}))
    monkeypatch.setenv("DSL_KERNELS_PROFILE", str(tmp_path / "mine.json"))
    printed = " ".join(cli("doctor").out.split())
    assert "mask is never 'boolean'" in printed and "`kk > 3` does not fit" in printed


def test_a_rule_is_read_in_one_pass_however_it_is_spaced():
    gap = " " * 1_000_000
    assert str(Rule.parse(f"k{gap}>{gap}1{gap}and\t\nn = 2")) == "k > 1 and n = 2"
    with pytest.raises(ProfileError, match=r"^'k +\.\.\.' is not a condition"):
        Rule.parse(f"k{gap}1")
