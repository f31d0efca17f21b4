"""Which steps are served, and what their kernel is given. None of this needs a GPU."""

import jobs
import pytest
import torch
from step_cases import CASES, make

from dsl_kernels import Decline
from dsl_kernels.ops import host
from dsl_kernels.ops.step_attention.binding import OP
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.step_attention import StepCall
from dsl_kernels.policy.step_attention.arguments import Call, PerSequence
from dsl_kernels.runtime.records.traced_calls import located_call
from dsl_kernels.runtime.resolving.prewarm import prewarm

H100 = Card("sm_90a")
SMALL = StepCall(2, 8, 2, 64, 128)


def answer(step):
    call = OP.describe(*step)
    return call if isinstance(call, Decline) else OP.decide(call, H100)


def shifted(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape)


@pytest.mark.parametrize("name", CASES)
def test_every_case_has_a_kernel_in_the_grid(name):
    assert answer(make(*CASES[name], device="meta")) in OP.specs("sm_90a")


@pytest.mark.parametrize(
    ("field", "change", "reason"),
    [
        ("q", lambda x: x.expand(-1, -1, 2, -1), "[batch, heads, 1, size]"),
        ("k", lambda x: x.repeat(1, 1, 1, 2)[..., ::2], "contiguous last dimension"),
        ("v", lambda x: x[..., :32], "one shape"),
        ("q", lambda x: x[:, :7], "a multiple of the key heads"),
        ("values", torch.Tensor.half, "one dtype"),
        ("keys", lambda x: x[:1], "[batch, key heads, capacity, size]"),
        ("keys", lambda x: x.mT.contiguous().mT, "must be contiguous"),
        ("values", shifted, "aligned"),
        ("slot", torch.Tensor.int, "one int64"),
        ("slot", lambda x: x.to("meta"), "one device"),
        ("mask", lambda _: torch.zeros(2, 1, 1, 128), "boolean"),
        ("mask", lambda _: torch.ones(2, 8, 1, 128, dtype=torch.bool), "[batch or 1, 1, 1, "),
        ("mask", lambda _: torch.ones(2, 1, 1, 130, dtype=torch.bool)[..., :128], "aligned"),
        ("scale", lambda _: 0.0, "positive"),
        ("k_weight", lambda x: x[:1], "[size]"),
        ("q_weight", torch.Tensor.float, "one dtype"),
        ("sin", torch.Tensor.float, "one dtype"),
        ("sin", lambda x: x[..., :32], "[batch or 1, 1, 1, rotated]"),
        ("per_pair", lambda _: True, "no larger than the head"),
    ],
)
def test_a_step_that_the_kernel_cannot_read_is_declined(field, change, reason):
    step = make(SMALL, 5, device="cpu")
    assert reason in answer(step._replace(**{field: change(getattr(step, field))})).reason


def test_the_record_names_both_caches_as_written(monkeypatch):
    monkeypatch.setattr(host, "gpu", lambda device: H100.gpu)
    step = make(SMALL, 5, device="cpu")
    step = step._replace(cos=step.cos[:1, ..., :8], sin=step.sin[..., :8], per_pair=True)
    (args, _), _ = located_call(step, {})
    record = OP.launch_record(answer(step), OP.describe(*step), torch.device("cuda"), *args)
    call: Call = record.arguments[0]
    assert (call.cache.keys.into, call.cache.values.into) == (args[3], args[4])
    assert call.q[1:] == call.v[1:] == (12 * 64, 64)
    assert call.mask == PerSequence(None, 0) and call.scratch is None
    rotation = call.rotation
    assert (rotation.pairs, rotation.cos.batch_stride, rotation.sin.batch_stride) == (8, 0, 64)


@pytest.mark.no_profile
def test_the_native_hook_launches_as_python_does(hook_bundle):
    code = """
        import native_hook, step_cases, stub_kernels
        from dsl_kernels.ops.step_attention.binding import StepCall, step_attention

        stub_kernels.install()
        found, entered = [], []
        for capacity in 64, 128, 256, 8192, 8256, 8320, 8320, 8320, 8320:
            for change in step_cases.plain, step_cases.padded:
                step = step_cases.make(StepCall(2, 8, 2, 64, capacity), 5, change, device="cpu")
                with native_hook.python_calls() as entered:
                    found.append(stub_kernels.run(step_attention, *step))
        report(found=found, is_native=not entered, version=step.keys._version)
    """
    python, native = (
        jobs.run(code, **environment).report
        for environment in (
            {"DSL_KERNELS_DISABLE_NATIVE_HOOK": "1"},
            {"DSL_KERNELS_DISABLE_NATIVE_HOOK": "", "DSL_KERNELS_AOT_PATH": hook_bundle},
        )
    )
    assert all(len(launches) == 1 for launches, _ in python["found"])
    assert native["found"] == python["found"] and native["is_native"]
    assert native["version"] == python["version"] == 1


@pytest.mark.parametrize(("arch", "first"), [("sm_90a", 0), ("sm_100f", 3), ("sm_120a", 4)])
def test_the_kernels_compile(arch, first):
    outcomes = list(prewarm(OP.specs(arch)[first :: 7 if first == 0 else 13], jobs=1))
    assert {outcome.error for outcome in outcomes} == {None}
    assert all(b"dsl_kernels_StepAttention" in outcome.entry.payload for outcome in outcomes)
