"""Which calls are served, and what their kernels are given. None of this needs a GPU."""

import itertools
from dataclasses import replace

import jobs
import pytest
import torch
from delta_cases import CASES, STEP, USUAL, make
from hypothesis import given, strategies

from dsl_kernels import Buffer, Decline
from dsl_kernels.ops import host
from dsl_kernels.ops.delta_rule.binding import BACKWARD, OP
from dsl_kernels.policy import delta_rule as policy
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.delta_rule.arguments import CHUNK
from dsl_kernels.runtime.records.traced_calls import located_call
from dsl_kernels.runtime.resolving.prewarm import prewarm

H100 = Card("sm_90a")


def answer(arguments):
    call = OP.describe(*arguments)
    return call if isinstance(call, Decline) else OP.decide(call, H100)


@pytest.fixture
def record_of(monkeypatch):
    monkeypatch.setattr(host, "gpu", lambda device: H100.gpu)

    def record(arguments):
        (args, _), _ = located_call(arguments, {})
        call = OP.describe(*arguments)
        return OP.launch_record(answer(arguments), call, torch.device("cuda"), *args)

    return record


@pytest.mark.parametrize("name", CASES)
def test_every_case_has_its_kernels_in_the_grid(name):
    call = CASES[name][0]
    assert OP.decide(call, H100) in OP.specs("sm_90a")
    assert BACKWARD.decide(replace(call, gradients=True), H100) in BACKWARD.specs("sm_90a")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"dtype": "float32"}, "not float32"),
        ({"length": 0}, "empty"),
        ({"packed": 0}, "empty"),
        ({"heads": 3}, "a multiple of the key heads"),
        ({"key_size": 100}, "multiples of 8"),
        ({"value_size": 512}, "at most 256"),
        ({"length": 1 << 30}, "2^30"),
    ],
)
def test_a_call_beyond_the_kernels_is_declined(change, reason):
    assert reason in OP.decide(replace(USUAL, **change), H100).reason


@pytest.mark.parametrize(
    ("field", "change", "reason"),
    [
        ("v", torch.Tensor.half, "one dtype"),
        ("g", lambda x: x[:, 1:], "[batch, length, heads]"),
        ("cu_seqlens", lambda x: x.to("meta"), "one device"),
        ("cu_seqlens", torch.Tensor.short, "int32 or int64"),
    ],
)
def test_tensors_that_the_kernels_cannot_read_are_declined(field, change, reason):
    arguments = make(*CASES["packed"], device="cpu")
    changed = arguments._replace(**{field: change(getattr(arguments, field))})
    assert reason in answer(changed).reason


def test_other_cards_get_only_the_step():
    card = Card("sm_89")
    assert OP.decide(STEP, card) in OP.specs("sm_89") and not BACKWARD.specs("sm_89")
    for call in USUAL, replace(STEP, gradients=True):
        assert "only steps" in OP.decide(call, card).reason


@given(strategies.lists(strategies.integers(0, 200), min_size=1, max_size=8))
def test_packed_chunks_have_slots_of_their_own(lengths):
    starts = [0, *itertools.accumulate(lengths)]
    call = replace(USUAL, batch=1, length=starts[-1], packed=len(lengths))
    firsts = [start // CHUNK + number for number, start in enumerate(starts)]
    spans = zip(lengths, itertools.pairwise(firsts), strict=True)
    assert all(length <= (end - first) * CHUNK for length, (first, end) in spans)
    assert firsts[-1] == call.slots


def test_strips_share_a_block_only_when_multiprocessors_run_out():
    call = replace(USUAL, heads=32)
    assert [policy.strips(replace(call, batch=n), H100.gpu) for n in (1, 2, 3)] == [1, 1, 2]


@pytest.mark.parametrize(("name", "copied"), [("grouped", ""), ("awkward", "kv")])
def test_only_rows_that_tma_cannot_read_are_copied(record_of, name, copied):
    vectors = record_of(make(*CASES[name], device="cpu")).arguments[0].vectors
    assert "".join(x for x in "qkv" if isinstance(getattr(vectors, x).address, Buffer)) == copied


def test_the_backward_keeps_no_tensor_of_the_callers(record_of):
    kept = record_of(make(*CASES["packed"], device="cpu", gradients=True)).gradients.arguments[2:]
    assert [isinstance(x, Buffer) for x in kept if hasattr(x, "shape")] == [True] * 7


@pytest.mark.no_profile
def test_the_native_hook_launches_as_python_does(hook_bundle):
    code = """
        import delta_cases, native_hook, stub_kernels
        from dsl_kernels.ops.delta_rule.benchmarks import ours

        def present(*args):
            return [each for each in ours(*args) if each is not None]

        stub_kernels.install()
        found = []
        for name in 3 * ["length-2", "length-65", "stateless", "grouped", "packed", "step"]:
            for gradients in True, False:
                given = delta_cases.make(*delta_cases.CASES[name], "cpu", gradients)
                with native_hook.python_calls() as entered:
                    found.append(stub_kernels.run(present, *given))
        report(found=found, is_native=not entered)
    """
    python, native = (
        jobs.run(code, **environment).report
        for environment in (
            {"DSL_KERNELS_DISABLE_NATIVE_HOOK": "1"},
            {"DSL_KERNELS_DISABLE_NATIVE_HOOK": "", "DSL_KERNELS_AOT_PATH": hook_bundle},
        )
    )
    assert [len(launches) for launches, _ in python["found"]] == [2, 1] * 18
    assert native["found"] == python["found"] and native["is_native"]


def test_the_kernels_compile():
    call = replace(USUAL, key_size=64, gradients=True)
    specs = OP.decide(call, H100), BACKWARD.decide(call, H100), OP.decide(STEP, Card("sm_80"))
    outcomes = list(prewarm(specs, jobs=1))
    assert {outcome.error for outcome in outcomes} == {None}
    assert all(b"dsl_kernels_DeltaRule" in outcome.entry.payload for outcome in outcomes)
