"""What the built-in ops give `tune`, and the profiles that it made of them."""

import dataclasses
from random import Random

import pytest

from dsl_kernels import installed
from dsl_kernels.bench.tuning import choosing, measuring
from dsl_kernels.ops.attention import benchmarks as attention
from dsl_kernels.ops.topk import benchmarks as topk
from dsl_kernels.policy.attention import AttentionCall
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.topk import TopKCall
from dsl_kernels.runtime import registry
from dsl_kernels.runtime.dispatch import profiles, switches
from dsl_kernels.runtime.explaining.explain import explain_call
from dsl_kernels.runtime.reporting import recording

ARCH = Card("sm_90a")
CARDS = ["NVIDIA H100 80GB HBM3", "NVIDIA H200", "another Hopper"]
OPS = {op.public_name: op for op in installed.load_all_ops() if op.trials and op.device == "cuda"}


@pytest.fixture
def shipped(cold, monkeypatch):
    monkeypatch.delenv("DSL_KERNELS_PROFILE", raising=False)


@pytest.mark.parametrize("name", OPS)
def test_draws_repeat_and_fit_every_shipped_profile(name):
    op = OPS[name]
    trials = choosing.drawn(op, ARCH, 0, 12)
    assert len(trials) == 12 and trials == choosing.drawn(op, ARCH, 0, 12)
    for path in profiles.SHIPPED.iterdir():
        if edges := profiles.read(path).ops.get(name):
            assert not edges.off
            edges.check(profiles.features_of(op, trials[0].call))


@pytest.mark.parametrize("name", [n for n in OPS if choosing.trials_of(OPS[n]).draw_large])
def test_most_calls_that_are_too_large_to_time_can_be_served(name):
    op, rng = OPS[name], Random(0)
    calls = [choosing.trials_of(op).draw_large(rng) for _ in range(40)]
    assert len(choosing.servable(op, calls, ARCH, 0)) >= 20


@pytest.mark.parametrize("card", CARDS)
def test_the_calls_that_people_make_are_routed(shipped, card):
    calls = [("topk", TopKCall((rows, n), k, dtype)) for rows, n, k, dtype in topk.SHAPES.values()]
    for sizes, _ in attention.CALLS.values():
        names = "batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim"
        fields = dict(zip(names, sizes, strict=True))
        if fields["q_len"] == 1 and card == CARDS[-1]:
            continue  # A long decoding step gains too little on the H200 for the cautious profile.
        layout = "keys" if fields["q_len"] == 1 else "shared"
        calls.append(("attention", AttentionCall(**fields, mask_dtype="bool", mask_layout=layout)))
    answers = {call: explain_call(OPS[name], call, ARCH, card=card) for name, call in calls}
    assert {call: each.reason for call, each in answers.items() if each.route == "stock"} == {}


def test_large_rows_are_routed_and_small_ones_are_not(shipped):
    def route(name, **fields):
        return explain_call(OPS[name], OPS[name].call(**fields), ARCH, card=CARDS[0]).route

    for name in "cross_entropy", "softmax", "log_softmax", "layer_norm", "rms_norm":
        assert route(name, shape=(8192, 131072), dtype="bfloat16") != "stock"
        assert route(name, shape=(64, 768)) == "stock"
    for name in "layer_norm_backward", "rms_norm_backward":
        assert route(name, shape=(32768, 4096), dtype="bfloat16", gradients="xw") != "stock"


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("gated_activation", {"shape": (8192, 11008), "dtype": "bfloat16", "gradients": True}),
        ("group_norm_channels_last", {"shape": (16, 640, 64, 64), "groups": 32}),
        ("cumsum", {"shape": (900_000, 2), "dim": 0}),
    ],
)
def test_no_rule_for_small_or_rare_calls_takes_in_a_large_gain(shipped, card, name, fields):
    assert explain_call(OPS[name], OPS[name].call(**fields), ARCH, card=card).route != "stock"


@pytest.mark.parametrize("name", ["attention", "cross_entropy", "general_rms_norm"])
def test_gradients_play_no_part_in_a_profile(name):
    op = OPS[name]
    for trial in choosing.drawn(op, ARCH, 0, 50):
        plain = dataclasses.replace(trial.call, gradients=type(trial.call.gradients)())
        assert op.features(plain) == op.features(trial.call)


@pytest.mark.parametrize("card", CARDS)
def test_the_sorts_and_scans_of_sampling_are_routed(shipped, card):
    for name, fields in (
        ("sort", {}),
        ("cumsum", {}),
        ("kthvalue", {"k": 50}),
        ("topk", {"k": 20_000}),
    ):
        call = OPS[name].call(shape=(32, 151_936), **fields)
        assert explain_call(OPS[name], call, ARCH, card=card).route != "stock", name


def test_a_card_that_was_never_run_has_only_the_first_ops():
    listed = profiles.read(profiles.SHIPPED / "untested.json").ops
    assert listed.keys() == {"topk", "minimum_backward", "maximum_backward", "copy_into"}
    assert listed["topk"].rule_for(OPS["topk"].features(TopKCall((32, 151_936), 4097)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [n for n in OPS if not choosing.trials_of(OPS[n]).compiled])
def test_a_case_makes_its_call_and_can_be_timed(name):
    op = OPS[name]
    for trial in choosing.drawn(op, ARCH, 0, 3):
        calls: recording.Calls = {}
        with switches.recording_into(calls):
            measuring.check(trial)
        made = [call for each, call in calls if registry.as_called(registry.ops[each], call) is op]
        assert op.features(trial.call) in map(op.features, made)
        assert measuring.time(trial).speed_up > 0


def test_every_op_can_be_a_key():
    ops = installed.load_all_ops()
    assert len(set(ops)) == len(ops)
