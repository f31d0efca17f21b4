"""Which profile speaks for a card, and what that does to a call."""

import dataclasses
import json
import os

import hostop
import native_hook
import pytest
import torch

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.policy.profile import Profile, Rule
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import profiles
from dsl_kernels.runtime.explaining.explain import explain_call


def features(call):
    return {"n": call.n, "dtype": call.dtype}


@pytest.fixture(autouse=True)
def profiled(change_op, monkeypatch):
    change_op(features=features)
    monkeypatch.delenv("DSL_KERNELS_PROFILE", raising=False)
    profiles.sources.cache_clear()


def write(root, ops, card="host"):
    path = root / "profiles" / f"{card}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"version": 1, "card": card, "ops": ops}))
    return path


def reason(call=hostop.ShrinkCall(8), arch="host", card="host"):  # noqa: B008
    op = dataclasses.replace(hostop.OP, features=features, device="cuda")
    explanation = explain_call(op, call, arch, card=card)
    return explanation.reason if explanation.route == "stock" else None


@pytest.mark.parametrize("function", [torch.hardshrink, dsl_kernels.direct(hostop.OP)])
def test_a_rule_leaves_its_calls_to_stock_and_is_their_reason(profile, shrink, each_hook, function):
    profile(shrink=["n <= 10 and dtype != float64"])
    with cutedsl.enabled():
        routes = [shrink(n, function=function) for n in (9, 10, 11, 12, 10, 11)]
    assert routes == ["stock", "stock", "jit", "jit", "stock", "jit"]
    why = "stock can be as fast where n is at most 10 and dtype is not float64"
    why += ", by the profile for a test"
    assert cutedsl.stats()["reasons"] == {"shrink": {why: 3}}


def test_an_op_that_no_profile_lists_waits_for_tune(shrink, monkeypatch):
    assert "`dsl-kernels tune`" in reason()
    with cutedsl.enabled(strict=True):
        assert shrink() == "stock"
    monkeypatch.setenv("DSL_KERNELS_PROFILE", "none")
    with cutedsl.enabled():
        assert shrink() == "jit"


def test_an_op_without_features_needs_no_profile(change_op, profile, shrink):
    change_op()
    profile(shrink=["always"])
    with cutedsl.enabled():
        assert shrink() == "jit"


def test_no_rule_takes_a_call_that_has_no_features(change_op, profile, shrink):
    change_op(features=lambda call: None if call.n == 8 else features(call))
    profile(shrink=["always"])
    with cutedsl.enabled():
        assert (shrink(8), shrink(7)) == ("jit", "stock")


def test_an_exception_goes_before_the_rules(cold):
    write(cold, {"shrink": {"stock_where": ["always"], "ours_where": ["n = 8|10"]}})
    assert [reason(hostop.ShrinkCall(n)) is None for n in (8, 9, 10)] == [True, False, True]


def test_a_custom_op_can_be_exempt_from_the_rules(profile, shrink):
    profile(shrink=["always"])
    exempt = dsl_kernels.direct(hostop.OP, use_profile=False)
    with cutedsl.enabled():
        routes = [shrink(function=each) for each in (exempt, torch.hardshrink, exempt)]
    assert routes == ["jit", "stock", "jit"]


def test_one_native_rung_has_all_the_sizes_of_a_rule(native, profile, shrink, change_op):
    change_op(features=features, transparent=True)
    profile(shrink=["n > 20 and n <= 30"])
    with cutedsl.enabled():
        assert [shrink(n) for n in (21, 22, 23)] == ["stock"] * 3
        with native_hook.python_calls() as entered:
            assert [shrink(n) for n in range(24, 31)] == ["stock"] * 7
        assert not entered
        assert (shrink(20), shrink(31)) == ("jit", "jit")


def test_a_rule_can_test_a_symbolic_size():
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = compat.tracing().FakeTensorMode(shape_env=ShapeEnv())
    (n,) = mode.from_tensor(torch.ones(12), static_shapes=False).shape
    assert isinstance(n, torch.SymInt)
    rules = "n > 8 and n <= 12", "n <= 8", "n = 12"
    assert [Rule.parse(text).holds({"n": n}) for text in rules] == [True, False, True]


def test_a_new_profile_compiles_nothing(profile, shrink, entries, restart):
    for rules, route in ([], "jit"), (["n > 4"], "stock"), (["n > 8"], "jit"):
        profile(shrink=rules)
        restart()
        with cutedsl.enabled(compile="never"):
            assert shrink(8) == route


def test_the_variable_goes_before_the_cache_and_that_before_bundles(
    cold, tmp_path, monkeypatch, profile, restart
):
    monkeypatch.setenv("DSL_KERNELS_AOT_PATH", str(tmp_path / "bundle"))
    write(tmp_path / "bundle", {"shrink": {"stock_where": ["n > 1"]}})
    assert "n is over 1" in reason()
    write(cold, {"shrink": {"off": "2 results were wrong"}})
    assert "n is over 1" in reason()  # A process keeps what it first read.
    restart()
    assert reason() == "the profile for host turns shrink off: 2 results were wrong"
    profile(other=[])
    assert "turns shrink off" in reason()
    profile(shrink=["n > 3"])
    assert "n is over 3" in reason()


def test_tuning_an_op_opts_it_in_on_that_card_alone(cold):
    write(cold, {"shrink": {"stock_where": []}}, card="a100")
    write(cold, {"other": {"stock_where": []}}, card="a30")
    assert reason(arch="sm_80", card="A100") is None
    assert "DSL_KERNELS_EXTRA_ARCHS" in reason(arch="sm_80", card="A30")


def shrink_is(fields):
    return json.dumps({"version": 1, "card": "host", "ops": {"shrink": fields}})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        (" " * 5_000_000, "larger than"),
        ("[]", "must read"),
        ('{"version": 2}', "version 2"),
        (shrink_is({}), "must have either"),
        (shrink_is({"stock_where": [3]}), "must have either"),
        (shrink_is({"stock_where": ["n < 3"]}), "not a condition"),
        (shrink_is({"stock_where": ["n > 99 and rows > 3"]}), "`rows > 3` does not fit"),
        (shrink_is({"stock_where": ["dtype > 3"]}), "does not fit"),
        (shrink_is({"stock_where": ["n = eight"]}), "does not fit"),
        (None, "cannot be read"),
        ('{"version": "1"}', 'version "1"'),
        (shrink_is({"stock_where": ["n > 1,5"]}), "in shrink, 'n > 1,5' is not a condition"),
        (shrink_is({"stock_where": ["compiled = 0"]}), "`compiled = 0` does not fit"),
        (shrink_is({"stock_where": [], "Off": "wrong"}), "shrink has an unknown field 'Off'"),
        (shrink_is({"stock_where": [], "off": ""}), "must have either"),
        ('{"version": 1, "card": "host", "ops": {}, "shrink": {}}', "unknown field 'shrink'"),
        ('{"ops": {"shrink": {"off": "wrong"}, "shrink": {}}}', "'shrink' appears twice"),
    ],
    ids=range(19),
)
def test_a_damaged_profile_gets_one_warning_and_the_next_one_speaks(
    cold, tmp_path, monkeypatch, warned, text, cause
):
    monkeypatch.setenv("DSL_KERNELS_AOT_PATH", str(tmp_path / "bundle"))
    write(tmp_path / "bundle", {"shrink": {"stock_where": ["n > 1"]}})
    (path := write(cold, {})).unlink()
    os.mkfifo(path) if text is None else path.write_text(text)
    assert "n is over 1" in reason() and "n is over 1" in reason(hostop.ShrinkCall(9))
    (warning,) = warned()
    assert str(path) in warning and cause in warning


@pytest.mark.parametrize("word", ["false", "False", "FALSE"])
def test_a_bool_may_be_written_in_any_case(word):
    same, other = Rule.parse(f"sorted = {word}"), Rule.parse(f"sorted != {word}")
    assert [same.holds({"sorted": each}) for each in (False, True)] == [True, False]
    assert [other.holds({"sorted": each}) for each in (False, True)] == [False, True]


def test_each_op_whose_rules_do_not_fit_gets_its_own_warning(cold, warned):
    path = write(cold, {name: {"stock_where": ["rows > 3"]} for name in ("one", "two")})
    found = [profiles.Source(path, profiles.read(path), is_own=True)]
    assert [profiles.speaker(name, {"n": 8}, found) for name in ("one", "two")] == [None, None]
    one, two = warned()
    assert "Ignoring one in" in one and "Ignoring two in" in two


def test_an_op_that_is_off_keeps_its_rules_and_does_not_use_them(cold):
    fields = {"off": "wrong", "calls": 3, "stock_where": ["rows > 3"], "ours_where": ["n = 8"]}
    path = write(cold, {"shrink": fields, "other": {"off": "slow"}})
    assert reason() == "the profile for host turns shrink off: wrong"
    rendered = json.loads(Profile.parse(path.read_bytes()).render())
    assert rendered["ops"] == {"shrink": fields, "other": {"off": "slow"}}
