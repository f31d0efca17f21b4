"""Which calls the native hook keeps from Python, and which it must not."""

import functools
from contextlib import nullcontext

import hostdrop
import hostpair
import jobs
import native_hook
import pytest
import torch
import torch.nn.functional as F
from native_hook import python_calls
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from dsl_kernels import Decline, cutedsl
from dsl_kernels.bench import Case
from dsl_kernels.bench.tuning import measuring
from dsl_kernels.runtime.dispatch import router, tensors

pytestmark = pytest.mark.usefixtures("native")

HALF = torch.linspace(-2, 2, 8).half()


def reaches_python(function, *args):
    with python_calls() as entered:
        function(*args)
    return bool(entered)


def test_a_declined_call_reaches_python_once_and_is_counted_each_time():
    expected = torch.hardshrink(HALF)
    with python_calls() as entered:
        for _ in range(5):
            with cutedsl.enabled():
                assert torch.equal(torch.hardshrink(HALF), expected)
    assert len(entered) == 1
    stats = cutedsl.stats(reset=True)
    assert stats["calls"] == {"shrink": {"aot": 0, "jit": 0, "stock": 5}}
    assert stats["reasons"] == {"shrink": {"dtype must be one of float32, float64": 5}}
    with cutedsl.enabled():
        torch.hardshrink(HALF), torch.hardshrink(HALF)
    assert cutedsl.stats()["calls"]["shrink"]["stock"] == 2


@pytest.mark.parametrize("off", [nullcontext, cutedsl.disabled, lambda: cutedsl.enabled(ops=[])])
def test_with_routing_off_no_call_reaches_python(off, tmp_path):
    with cutedsl.enabled(), cutedsl.record(tmp_path / "calls.json"):
        torch.hardshrink(HALF)
    with off():
        assert not reaches_python(torch.hardshrink, torch.ones(3))
        assert not reaches_python(torch.inference_mode()(F.relu6), torch.ones(3))
    assert cutedsl.stats()["calls"] == {"shrink": {"aot": 0, "jit": 0, "stock": 1}}


def test_calls_on_other_devices_pass_a_composite_ops_hook_natively():
    x = torch.ones(1, 1, 2, 8)
    with cutedsl.enabled(), torch.inference_mode():
        assert not reaches_python(F.scaled_dot_product_attention, x, x, x)


def test_each_difference_between_two_calls_is_a_new_question(change_op):
    change_op(describe=lambda *_: Decline("just looking"))
    x = torch.zeros(4, 4)
    unaligned, tracked = torch.zeros(17)[1:].view(4, 4), x.clone().requires_grad_()
    calls = [(each,) for each in (x, x.t(), x[:2], x.view(16), x.double(), unaligned, tracked)]
    calls += [(x, threshold) for threshold in (1, 2, True, 1.0, 0.0, -0.0)]
    with cutedsl.enabled():
        assert all(reaches_python(torch.hardshrink, *call) for call in calls)
        assert not any(reaches_python(torch.hardshrink, *call) for call in calls)


def test_each_of_pytorchs_settings_is_a_new_question():
    backends = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    settings = [
        nullcontext,
        torch.no_grad,
        torch.inference_mode,
        functools.partial(torch.autocast, "cpu", torch.bfloat16),
        functools.partial(torch.autocast, "cpu", torch.float16),
        *(functools.partial(sdpa_kernel, each) for each in backends),
        functools.partial(sdpa_kernel, backends),
        functools.partial(sdpa_kernel, backends, set_priority=True),
    ]
    with cutedsl.enabled():
        for is_new in True, False:
            for setting in settings:
                with setting():
                    assert reaches_python(torch.hardshrink, HALF) == is_new, setting
        torch._C._set_deterministic_algorithms(True)
        try:
            assert reaches_python(torch.hardshrink, HALF)
        finally:
            torch._C._set_deterministic_algorithms(False)


def test_a_decline_for_gradients_does_not_hold_without_them():
    x = torch.ones(hostpair.LARGEST_BACKWARD + 1, requires_grad=True)
    with cutedsl.enabled():
        for _ in range(3):
            F.relu6(x), F.relu6(x.detach()), torch.no_grad()(F.relu6)(x)
    assert cutedsl.stats()["calls"]["clip"] == {"aot": 0, "jit": 6, "stock": 3}


@pytest.mark.parametrize("transparent", [False, True])
def test_an_op_with_a_signature_of_its_own_is_asked_every_time_unless_transparent(
    change_op, transparent
):
    change_op(signature=tensors.default_signature, transparent=transparent)
    with cutedsl.enabled():
        asked = [reaches_python(torch.hardshrink, HALF) for _ in range(3)]
    assert (asked[0], asked[-1]) == (True, not transparent)
    assert not reaches_python(torch.hardshrink, HALF)


def test_a_missing_kernel_is_remembered_only_until_it_may_be_there(cold, shrink, gate):
    x = torch.ones(8)
    with cutedsl.enabled(compile="never"):
        assert [reaches_python(torch.hardshrink, x) for _ in range(2)] == [True, False]
        with (
            cutedsl.enabled(compile="never", strict=True),
            pytest.raises(cutedsl.KernelUnavailable),
        ):
            shrink()
    with cutedsl.enabled(compile="background"):
        assert [reaches_python(torch.hardshrink, x) for _ in range(2)] == [True, False]
        gate.touch()
        jobs.wait_until(lambda: shrink() == "jit")


def test_an_answer_that_is_forgotten_while_it_is_made_is_not_kept(change_op):
    def describe(x):
        native_hook.table().forget(only_stopgaps=True)  # as when another thread moves a switch
        return Decline("stale")

    change_op(describe=describe)
    with cutedsl.enabled():
        assert [reaches_python(torch.hardshrink, HALF) for _ in range(3)] == [True, True, False]


def test_once_a_checkpoint_has_pinned_a_call_python_sees_all_that_it_could_pin():
    drop = functools.partial(torch.alpha_dropout, torch.ones(8).double().requires_grad_())
    checkpointed = functools.partial(checkpoint, drop, use_reentrant=False)
    calls = [(drop, 0.0, True), (drop, 0.5, True), (checkpointed, 0.0, True)]

    def seen_again():
        return [reaches_python(*call) and reaches_python(*call) for call in calls]

    with cutedsl.enabled():
        assert seen_again() == [False, False, False]
        torch.alpha_dropout(torch.ones(8), 0.5, True)
        assert seen_again() == [False, True, True]


def test_tune_times_stock_without_the_python_hook_that_dropout_brings_in():
    def drop(x):
        return torch.alpha_dropout(x, 0.5, True)

    asked = []
    case = Case(
        name="dropout",
        dtype="float32",
        shape="8",
        inputs=lambda: (torch.ones(8),),
        run=drop,
        stock=lambda x: asked.append(reaches_python(drop, x)),
        check=lambda *_: True,
        bytes=64,
    )
    measuring._time(hostdrop.OP, case)
    assert cutedsl.stats()["calls"][hostdrop.OP.public_name]["jit"]
    assert set(asked) == {False}


def test_the_table_is_bounded():
    zeros = torch.zeros(router.MAX_SIGNATURES + 50).half()
    with cutedsl.enabled():
        for n in range(len(zeros)):
            torch.hardshrink(zeros[:n])
    assert 0 < native_hook.table().size() <= router.MAX_SIGNATURES
    assert cutedsl.stats()["calls"]["shrink"]["stock"] == len(zeros)


def test_threads_are_counted_exactly_and_forks_meanwhile_do_not_hang(entries):
    code = """
        import native_hook, threading
        torch.set_num_threads(1)
        half, done, made = torch.ones(8).half(), threading.Event(), []

        def call():
            count = 0
            while not done.is_set():
                torch.hardshrink(half)
                count += 1
            made.append(count)

        cutedsl.enable()
        shrink()
        threads = [threading.Thread(target=call) for _ in range(3)]
        [thread.start() for thread in threads]
        for _ in range(10):
            if (child := os.fork()) == 0:
                shrink(), torch.hardshrink(half)
                with native_hook.python_calls() as entered:
                    torch.hardshrink(half)
                os._exit(len(entered))
            assert os.waitpid(child, 0)[1] == 0
        done.set()
        [thread.join() for thread in threads]
        report(made=sum(made))
    """
    report = jobs.run(code).report
    assert report["calls"]["shrink"]["stock"] == report["made"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_the_built_in_ops_are_declined_natively(mode, profile):
    profile(attention=["mask = none"], minimum_backward=["always"])
    x = torch.randn(1, 12, 197, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    calls = {
        "attention": lambda: F.scaled_dot_product_attention(x, x, x),
        "topk": lambda: torch.topk(x.double(), 8).values,
        "minimum_backward": lambda: torch.minimum(x, -x),
    }
    with mode():
        expected = [call() for call in calls.values()]
        with cutedsl.enabled():
            [call() for call in calls.values() for _ in range(2)]
            with python_calls() as entered:
                actual = [call() for call in calls.values()]
    assert entered == [] and all(map(torch.equal, actual, expected))
    assert [type(each.grad_fn) for each in actual] == [type(each.grad_fn) for each in expected]
    counted = cutedsl.stats()["calls"]
    assert counted["attention"] == counted["topk"] == {"aot": 0, "jit": 0, "stock": 3}


def test_calls_that_take_turns_on_one_thread_each_answer_their_own_question(change_op):
    """Under gevent, a call that waits for a compile lets another into the hook."""
    greenlet = pytest.importorskip("greenlet")
    main = greenlet.getcurrent()

    def describe(x, *_):
        if greenlet.getcurrent() is not main:
            main.switch()
        return Decline(f"{x.numel()} elements")

    def call(depth):
        """Each level goes through C, so that each question has another place on the stack."""
        return next(map(call, [depth - 1])) if depth else torch.hardshrink(inputs.pop())

    change_op(describe=describe)
    inputs = [torch.ones(3), torch.ones(4)]
    with cutedsl.enabled():
        calls = [greenlet.greenlet(functools.partial(call, depth)) for depth in (0, 5)]
        for each in calls * 2:
            each.switch()
        assert not any(reaches_python(torch.hardshrink, torch.ones(n)) for n in (3, 4))
    assert cutedsl.stats()["reasons"] == {"shrink": {"3 elements": 2, "4 elements": 2}}
