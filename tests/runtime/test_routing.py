"""One call from the dispatcher to the kernel, or to stock."""

import dataclasses

import hostop
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import dsl_kernels
from dsl_kernels import Decline, Spec, cutedsl
from dsl_kernels.runtime.dispatch import devices, router, switches, tensors

pytestmark = pytest.mark.usefixtures("each_hook")


def calls():
    return cutedsl.stats()["calls"]["shrink"]


@pytest.mark.parametrize(
    "function",
    [
        torch.hardshrink,
        torch.Tensor.hardshrink,
        torch.nn.Hardshrink(),
        torch.ops.aten.hardshrink.default,
        torch.inference_mode()(F.hardshrink),
        lambda x: torch.hardshrink(x, out=torch.empty_like(x)),
    ],
)
def test_every_spelling_reaches_the_kernel(shrink, function):
    with cutedsl.enabled():
        assert shrink(function=function) == "jit"


def test_the_result_is_the_kernels_own(change_op):
    def bind_with_another_threshold(*args):
        return lambda x: hostop.bind(*args)(x, 1.5)

    change_op(bind=bind_with_another_threshold)
    with cutedsl.enabled():
        assert torch.hardshrink(torch.tensor([1.0, 2.0])).tolist() == [0.0, 2.0]


def test_gradients_are_stocks():
    x = torch.tensor([-1.0, 0.2, 3.0], requires_grad=True)
    with cutedsl.enabled():
        torch.hardshrink(x).sum().backward()
    assert x.grad.tolist() == [1, 0, 1]
    assert calls() == {"aot": 0, "jit": 1, "stock": 0}


def test_a_declined_call_gets_stocks_result_and_a_reason(shrink, warned):
    with cutedsl.enabled(strict=True):
        assert [shrink(dtype=torch.bfloat16) for _ in range(2)] == ["stock", "stock"]
    assert cutedsl.stats()["reasons"] == {"shrink": {"dtype must be one of float32, float64": 2}}
    assert warned() == []


def test_a_declined_call_gets_stocks_error():
    def error():
        with pytest.raises(RuntimeError) as raised:
            torch.hardshrink(torch.ones(3, dtype=torch.int64))
        return raised.type, str(raised.value)

    with cutedsl.disabled():
        expected = error()
    with cutedsl.enabled():
        assert error() == expected


def test_a_copy_on_write_input_stays_so():
    x = torch.linspace(-2, 2, 9)._lazy_clone()[2:]
    with cutedsl.enabled():
        assert torch.hardshrink(x).tolist() == [-1, 0, 0, 0, 1, 1.5, 2]
    assert torch._C._is_cow_tensor(x)
    assert calls()["jit"] == 1


def test_address_is_data_ptr():
    x = torch.zeros(4, 6, dtype=torch.float16)
    expected = x[1:, 2:].data_ptr()
    assert dsl_kernels.address(x[1:, 2:]) == expected
    assert dsl_kernels.address(x._lazy_clone()[1:, 2:]) == expected


def test_a_signature_is_decided_once_even_across_blocks(shrink, change_op):
    described = []
    change_op(describe=lambda x: described.append(len(x)) or hostop.describe(x))
    for _ in range(3):
        with cutedsl.enabled():
            assert [shrink(5), shrink(6), shrink(0)] == ["jit", "jit", "stock"]
    assert described == [5, 6, 0]


def test_the_memo_and_the_reasons_are_bounded():
    sizes = range(hostop.LARGEST + 1, hostop.LARGEST + router.MAX_SIGNATURES + 50)
    zeros = torch.zeros(max(sizes))
    with cutedsl.enabled():
        for n in sizes:
            torch.hardshrink(zeros[:n])
    assert len(switches.router_of(hostop.OP).routes) <= router.MAX_SIGNATURES
    reasons = cutedsl.stats()["reasons"]["shrink"]
    assert len(reasons) <= 101
    assert sum(reasons.values()) == calls()["stock"] == len(sizes)


def test_the_default_signature_tells_apart_all_that_describe_may_read():
    x = torch.zeros(8, 8)
    inputs = [x, x.t(), x[:4], x.double(), x.to("meta"), x.clone().requires_grad_()]
    inputs.append(torch.zeros(65)[1:].view(8, 8))
    signatures = [tensors.default_signature(each) for each in inputs]
    signatures += [tensors.default_signature(x, a) for a in (1, True, 1.0, 0.0, -0.0, [1], None)]
    signatures += [tensors.default_signature(x, a=1), tensors.default_signature(x, b=1)]
    assert len(set(signatures)) == len(signatures)
    same = [tensors.default_signature(torch.rand(3), float("nan")) for _ in range(2)]
    assert same[0] == same[1]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    values=st.lists(st.floats(width=32), max_size=16),
    step=st.integers(1, 2),
    threshold=st.sampled_from([0.0, 0.5, 2]),
)
def test_any_call_equals_stock(values, step, threshold):
    x = torch.tensor(values)[::step]
    with cutedsl.enabled(strict=True):
        ours = torch.hardshrink(x, threshold)
    torch.testing.assert_close(ours, torch.hardshrink(x, threshold), rtol=0, atol=0, equal_nan=True)


def test_devices_of_different_archs_each_get_their_own_kernel(cold, shrink, change_op, monkeypatch):
    """Sizes 3 and 4 share a rung, and stand for two devices, since this host may have none."""
    targets, bound = iter(["sm_90a", "sm_100f"]), {}
    monkeypatch.setattr(devices, "target", lambda device, opted_in: next(targets))

    def bind(kernel, spec, *rest):
        bound[spec.arch] = kernel
        return hostop.bind(kernel, spec, *rest)

    change_op(bind=bind)
    with cutedsl.enabled():
        assert [shrink(3), shrink(4), shrink(3), shrink(4)] == ["jit"] * 4
    assert bound["sm_90a"] is not bound["sm_100f"]
    assert cutedsl.stats()["compiles"] == 2


def raising(error):
    def function(*args, **kwargs):
        raise error

    return function


def test_a_launch_that_raises_costs_one_warning_and_is_not_retried(shrink, change_op, warned):
    attempts = []

    def launch(x):
        attempts.append(x)
        raise RuntimeError("no kernel image is available")

    change_op(bind=lambda *_: launch)
    with cutedsl.enabled():
        assert [shrink(8), shrink(8), shrink(7)] == ["stock"] * 3
    (warning,) = warned()
    assert "no kernel image is available" in warning
    assert len(attempts) == 1
    assert "no kernel image" in cutedsl.explain(torch.hardshrink, torch.ones(8)).reason


@pytest.mark.parametrize(
    ("error", "routes"),
    [
        (RuntimeError("the outputs overlap"), ["jit", "stock", "jit"]),
        (OverflowError("the argument is too large"), ["stock", "jit", "jit"]),
    ],
)
def test_an_odd_call_does_not_retire_the_kernel(shrink, change_op, warned, error, routes):
    is_odd = iter(route == "stock" for route in routes)

    def bind(*args):
        return lambda x: (raising(error) if next(is_odd) else hostop.bind(*args))(x)

    change_op(bind=bind)
    with cutedsl.enabled():
        assert [shrink(8), shrink(7), shrink(7)] == routes
    assert len(warned()) == 1 and cutedsl.stats()["failures"] == 0


def test_running_out_of_memory_does_not_condemn_the_kernel(shrink, change_op, warned):
    def bind(*args):
        launches = iter([raising(torch.OutOfMemoryError()), hostop.bind(*args)])
        return lambda x: next(launches)(x)

    change_op(bind=bind)
    with cutedsl.enabled():
        assert [shrink(), shrink()] == ["stock", "jit"]
    assert warned() == []


def test_a_call_that_stock_refuses_too_does_not_condemn_the_kernel(shrink, warned):
    with cutedsl.enabled():
        with pytest.raises(RuntimeError, match="cannot be converted"):
            torch.hardshrink(torch.ones(8), 1j)
        assert shrink() == "jit"
    assert warned() == []


@pytest.mark.parametrize(
    "fields",
    [
        {"describe": raising(KeyError("oops"))},
        {"decide": raising(KeyError("oops"))},
        {"bind": raising(KeyError("oops"))},
        {"decide": lambda call, arch: Spec.of("oops", call.dtype, arch)},
        {"decide": lambda call, arch: dataclasses.replace(hostop.decide(call, arch), arch="oops")},
    ],
)
def test_a_bug_in_an_op_costs_one_warning(shrink, change_op, warned, fields):
    change_op(**fields)
    with cutedsl.enabled():
        assert [shrink(), shrink()] == ["stock", "stock"]
    (warning,) = warned()
    assert "oops" in warning
    with cutedsl.enabled(strict=True), pytest.raises(cutedsl.KernelUnavailable):
        shrink()


def test_a_launch_can_let_the_callers_own_error_through(shrink, change_op, warned):
    def launch(x):
        raise dsl_kernels.CallerError from StopAsyncIteration("from a hook")

    change_op(bind=lambda *_: launch)
    with cutedsl.enabled(), pytest.raises(StopAsyncIteration, match="from a hook"):
        shrink()
    assert (warned(), cutedsl.stats()["failures"]) == ([], 0)


def test_tensors_on_two_devices_never_reach_the_binding():
    declined = router.describe(hostop.OP, [torch.ones(3)], {"out": torch.ones(3, device="meta")})
    assert declined == Decline("the tensors are on different devices")


def test_an_unsupported_device_is_declined_with_its_reason(shrink, monkeypatch):
    monkeypatch.setattr(devices, "target", lambda device, opted_in: Decline("too old"))
    with cutedsl.enabled():
        assert shrink() == "stock"
    assert cutedsl.stats()["reasons"] == {"shrink": {"too old": 1}}


def test_stats_can_be_reset(shrink):
    with cutedsl.enabled():
        shrink()
        assert cutedsl.stats(reset=True)["calls"]["shrink"]["jit"] == 1
        assert cutedsl.stats()["calls"] == {}
        assert shrink() == "jit"
