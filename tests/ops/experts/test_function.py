"""What the function means, which calls are served, and their launches. None needs a GPU."""

import random
from dataclasses import replace

import jobs
import pytest
import torch
import transformers
from compiled_code import our_ops
from expert_cases import CASES, GPT_OSS, USUAL, errors, in_float64, make
from torch._dynamo.testing import CompileCounterWithBackend

from dsl_kernels import Decline, experts
from dsl_kernels.ops.experts import formula
from dsl_kernels.ops.experts.benchmarks import both_passes
from dsl_kernels.ops.experts.binding import BACKWARD, OP
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.gemm import ROWS
from dsl_kernels.policy.sizes import round_up
from dsl_kernels.runtime.resolving.prewarm import prewarm

H100 = Card("sm_90a")
SIZES = {"hidden_size": 16, "num_local_experts": 6, "experts_implementation": "eager"}


def randomised(layer):
    torch.manual_seed(0)
    for each in layer.parameters():
        each.data.normal_()
    return layer, (torch.randn(20, 16), torch.rand(20, 6).topk(2).indices, torch.rand(20, 2))


def test_it_is_the_layer_of_mixtral():
    config = transformers.MixtralConfig(intermediate_size=24, **SIZES)
    layer, inputs = randomised(transformers.models.mixtral.modeling_mixtral.MixtralExperts(config))
    torch.testing.assert_close(
        experts(*inputs, layer.gate_up_proj, layer.down_proj), layer(*inputs)
    )


def test_it_is_the_layer_of_gpt_oss():
    config = transformers.GptOssConfig(intermediate_size=24, **SIZES)
    layer, inputs = randomised(transformers.models.gpt_oss.modeling_gpt_oss.GptOssExperts(config))
    weights, biases = (
        (layer.gate_up_proj.mT, layer.down_proj.mT),
        (layer.gate_up_proj_bias, layer.down_proj_bias),
    )
    found = experts(*inputs, *weights, *biases, "clamped", "interleaved")
    torch.testing.assert_close(found, layer(*inputs), atol=1e-4, rtol=1e-4)


def test_an_id_out_of_range_adds_nothing():
    given = make(*CASES["other-ranks"], device="cpu")
    is_ours = (given.ids >= 0) & (given.ids < 6)
    silenced = given._replace(ids=given.ids * is_ours, weights=given.weights * is_ours)
    torch.testing.assert_close(experts(*in_float64(given)), experts(*in_float64(silenced)))


def test_the_backwards_fallback_gives_autograds_gradients():
    given = in_float64(make(*CASES["gpt-oss"], device="cpu"))
    found = formula.gradients(given.x.detach(), None, *[None] * 5, "xwudbc", *given)
    torch.testing.assert_close(found, tuple(both_passes(experts, given)[1:]))


@pytest.mark.parametrize("name", ["awkward", "frozen", "inference", "gpt-oss"])
def test_a_compiled_call_is_one_op_with_the_same_gradients(name, fresh_compiler):
    given, counter = make(*CASES[name], device="cpu"), CompileCounterWithBackend("aot_eager")
    found = both_passes(torch.compile(experts, backend=counter, fullgraph=True), given)
    torch.testing.assert_close(found, both_passes(formula.experts, given))
    assert our_ops(counter) == ["dsl_kernels.experts.default"]


def test_the_fallback_keeps_each_entry_in_a_slot_of_its_expert():
    given = make(replace(CASES["other-ranks"][0], tokens=700), CASES["other-ranks"][1], "cpu")
    _, before, slot_of, token_of, weight_of, tiles, spans = formula.results(*given, True)
    ids, is_placed = given.ids.flatten(), slot_of >= 0
    slots = slot_of[is_placed].long()
    assert torch.equal(is_placed, (ids >= 0) & (ids < 6)) and len(slots.unique()) == len(slots)
    assert torch.equal(tiles[2 * (slots // ROWS)], ids[is_placed].int())
    assert torch.equal(token_of[slots], is_placed.nonzero()[:, 0].int() // 2)
    assert torch.equal(
        weight_of.view(torch.float32)[slots], given.weights.flatten()[is_placed].float()
    )
    assert spans[1::2].tolist() == ids[is_placed].bincount().tolist()
    assert (token_of >= 0).sum() == before.any(1).sum() == len(slots)


def test_autocast_narrows_the_inputs_and_not_their_gradients():
    given = make(replace(USUAL, dtype="float32"), device="cpu")
    with torch.autocast("cpu", torch.bfloat16):
        found = both_passes(experts, given)
    assert [each.dtype for each in found] == [torch.bfloat16] + [torch.float32] * 4
    assert max(errors(found, given)) < 0.01


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("activation", str.upper, "activation must be one of"),
        ("x", lambda x: x[None], "x must be"),
        ("ids", torch.Tensor.float, "int32 or int64"),
        ("down", lambda w: w.mT, "down must be"),
        ("gate", lambda gate: "none", "twice the rows if there is a gate"),
        ("up_bias", lambda bias: torch.zeros(6, 384), "a number for each row"),
    ],
)
def test_a_call_that_means_nothing_is_refused(field, change, message):
    given = make(USUAL, device="cpu")
    with pytest.raises(ValueError, match=message):
        experts(*given._replace(**{field: change(getattr(given, field))}))


@pytest.mark.parametrize(
    ("field", "change", "reason"),
    [
        ("up", lambda w: w.mT.contiguous().mT, "both contiguous or both transposed"),
        ("down", torch.Tensor.half, "one dtype"),
        ("ids", lambda ids: ids.to("meta"), "one device"),
    ],
)
def test_tensors_that_the_kernels_cannot_read_are_declined(field, change, reason):
    given = make(USUAL, device="cpu")
    assert (
        reason
        in OP.describe(*given._replace(**{field: change(getattr(given, field))}), False).reason
    )


@pytest.mark.parametrize(
    "change", [{"dtype": "float32"}, {"tokens": 0}, {"inner": 100}, {"experts": 1025}]
)
def test_a_call_beyond_the_kernels_is_declined(change):
    assert isinstance(OP.decide(replace(USUAL, **change), H100), Decline)


def test_there_are_slots_for_any_choices():
    rng = random.Random(0)
    for _ in range(500):
        counts = [
            rng.choice([0, 1, ROWS, ROWS + 1, rng.randrange(999)]) for _ in range(rng.randint(1, 9))
        ]
        call = replace(USUAL, tokens=sum(counts), chosen=1, experts=len(counts))
        assert sum(round_up(each, ROWS) for each in counts) <= call.slots


@pytest.mark.no_profile
def test_the_native_hook_launches_as_python_does(hook_bundle):
    code = """
        import expert_cases, native_hook, stub_kernels
        from dsl_kernels import experts

        stub_kernels.install()
        found = []
        for name in 3 * ["one-token", "awkward", "frozen", "gpt-oss", "inference"]:
            given = expert_cases.make(*expert_cases.CASES[name], "cpu")
            with native_hook.python_calls() as entered:
                found.append(stub_kernels.run(experts, *given))
        report(found=found, is_native=not entered)
    """
    python, native = (
        jobs.run(code, **environment).report
        for environment in (
            {"DSL_KERNELS_DISABLE_NATIVE_HOOK": "1"},
            {"DSL_KERNELS_DISABLE_NATIVE_HOOK": "", "DSL_KERNELS_AOT_PATH": hook_bundle},
        )
    )
    assert [len(launches) for launches, _ in python["found"]] == [2, 2, 2, 2, 1] * 3
    assert native["found"] == python["found"] and native["is_native"]


def test_the_kernels_compile():
    outcomes = list(prewarm([OP.decide(USUAL, H100), BACKWARD.decide(GPT_OSS, H100)], jobs=1))
    assert {outcome.error for outcome in outcomes} == {None}
    assert all(b"dsl_kernels_experts" in outcome.entry.payload for outcome in outcomes)
