"""What the runtime derives from a launch record: both launches, the node and the dispatcher ops."""

import dataclasses
import functools
import gc
import weakref
from contextlib import nullcontext

import hostbound
import hostop
import pytest
import torch
from hostbound import bound
from jobs import run
from native_hook import python_calls
from torch._dynamo import compiled_autograd
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import dsl_kernels
from dsl_kernels import Buffer, Computed, LaunchRecord, cutedsl

pytestmark = pytest.mark.usefixtures("each_hook")

REPEATS = 5  # By then the native hook has taken over.
WAYS = {"direct": bound, "hook": lambda x: torch.clip(x, 0.0, 6.0)}


def leaf(*shape):
    count = torch.Size(shape).numel()
    return torch.linspace(-3.1, 9.1, count).view(shape).requires_grad_()


def slope(x):
    return ((x > 0) & (x < 6)).float()


def served(name="bound"):
    return cutedsl.stats()["calls"].get(name, {}).get("jit", 0)


@pytest.mark.parametrize("way", WAYS)
def test_both_passes_are_right_at_new_sizes_and_leave_python(way, each_hook):
    with cutedsl.enabled(strict=True):
        for n in range(4, 20):
            x = leaf(3, n)
            with python_calls() as entered:
                out = WAYS[way](x.T)
                (grad,) = torch.autograd.grad(out.sum(), x)
            assert out.equal(x.T.clamp(0, 6)) and grad.equal(slope(x))
    assert served() == served("bound_backward") == 16
    assert ("KernelNode" in out.grad_fn.name()) == (each_hook == "native")
    assert not entered or each_hook == "python"


@pytest.mark.parametrize("way", WAYS)
def test_a_copy_lets_the_caller_change_the_input_and_the_result(way):
    with cutedsl.enabled(strict=True):
        for _ in range(REPEATS):
            x = leaf(40)
            changed = x * 1
            out = WAYS[way](changed)
            changed += 100
            assert torch.autograd.grad(out.mul_(2).sum(), x)[0].equal(2 * slope(x))


def test_an_input_that_is_kept_is_checked():
    for _ in range(REPEATS):
        changed = leaf(40) * 1
        out = bound(changed, keeps_input=True)
        changed += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_a_kept_buffer_is_overwritten_only_at_its_last_use(each_hook):
    for _ in range(REPEATS):
        x = leaf(40)
        out = bound(x)
        first, second = (
            torch.autograd.grad(out, x, torch.full_like(x, 7.0), retain_graph=retains)[0]
            for retains in (True, False)
        )
        assert first.equal(7 * slope(x)) and second.equal(first) and not second.requires_grad
    if each_hook == "python":  # Only a Python node shows what it keeps.
        (kept,) = (out := bound(x)).grad_fn.saved_tensors
        assert torch.autograd.grad(out.sum(), x)[0].data_ptr() == kept.data_ptr()


def test_a_buffer_that_a_hook_holds_is_not_overwritten():
    x, kept = leaf(40), []
    with saved_tensors_hooks(lambda x: kept.append(x.detach()) or kept[-1], lambda x: x):
        (grad,) = torch.autograd.grad(bound(x).sum(), x)
    assert grad.equal(slope(x)) and kept[0].equal(x) and served("bound_backward") == 1


@pytest.mark.parametrize("way", WAYS)
def test_inference_mode_overrides_enable_grad(way):
    x = leaf(40)
    with cutedsl.enabled(strict=True), torch.inference_mode(), torch.enable_grad():
        for _ in range(REPEATS):
            out = WAYS[way](x)
            assert out.equal(x.clamp(0, 6)) and not out.requires_grad


def test_many_forwards_before_the_first_backward_still_get_a_native_node(each_hook):
    done = run(
        """
        from hostbound import bound

        x = torch.ones(8, requires_grad=True)
        for step in range(2):
            out = x
            for layer in range(6):
                out = bound(out)
            out.sum().backward()
        report(node=out.grad_fn.name())
        """
    )
    assert ("KernelNode" in done.report["node"]) == (each_hook == "native")


def test_a_checkpoint_that_stops_early_leaves_nothing_for_the_collector():
    made = []

    def block(x):
        made.append(weakref.ref(inner := x.sin()))
        return bound(inner)

    gc.disable()
    try:
        checkpoint(block, leaf(40), use_reentrant=False).sum().backward()
        assert len(made) == 2 and not any(each() is not None for each in made)
    finally:
        gc.enable()


def test_fx_traces_a_direct_function_as_stock():
    x = leaf(8).detach()
    for _ in range(REPEATS):
        bound(x)
    traced = torch.fx.symbolic_trace(lambda x: bound(x))
    assert traced(x).equal(x.clamp(0, 6)) and "dsl_kernels" not in traced.code


def test_a_second_derivative_reaches_the_input_through_its_copy():
    for _ in range(REPEATS):
        x = leaf(40)
        out = bound(x)
        (grad,) = torch.autograd.grad(out.sum(), x, create_graph=True)
        assert torch.autograd.grad(3 * grad.sum() + out.sum(), x)[0].equal(3 + slope(x))


def test_the_backward_falls_back_when_it_is_off_batched_or_watched():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.namespace)
            return func(*args, **kwargs or {})

    for _ in range(REPEATS):
        x = leaf(8)
        for around in cutedsl.disabled, Watch:
            out = bound(x)
            with around():
                assert torch.autograd.grad(out.sum(), x)[0].equal(slope(x))
        rows = torch.autograd.grad(bound(x), x, torch.eye(8), is_grads_batched=True)[0]
        assert rows.equal(slope(x).diag())
    assert set(seen) == {"aten"} and served() == 3 * REPEATS and not served("bound_backward")


def test_a_hook_may_give_back_another_dtype():
    x = leaf(40)
    with saved_tensors_hooks(torch.Tensor.double, lambda x: x):
        out = bound(x)
    assert torch.autograd.grad(out.sum(), x)[0].equal(slope(x)) and served("bound_backward") == 1


def test_a_node_is_freed_with_its_result():
    gc.disable()
    try:
        for _ in range(REPEATS):
            x = leaf(40)
            alive, out = weakref.ref(x), bound(x)
            del x, out
            assert alive() is None
    finally:
        gc.enable()


def test_compiled_autograd_can_run_the_node(fresh_compiler):
    for _ in range(REPEATS):
        x = leaf(40)
        loss = bound(x).sum()
    with compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert x.grad.equal(slope(x))


def test_a_direct_function_falls_back_and_counts_as_before():
    x = leaf(8).detach()

    class Sub(torch.Tensor):
        pass

    for _ in range(REPEATS):
        assert bound(x).equal(x.clamp(0, 6)) and bound(x, 1.0, 2.0).equal(x.clamp(1, 2))
        assert bound(x.double()).equal(x.double().clamp(0, 6))
        assert type(bound(x.as_subclass(Sub))) is Sub
        assert torch.vmap(bound)(x[None]).equal(x.clamp(0, 6)[None])
        with cutedsl.disabled():
            assert bound(x).equal(x.clamp(0, 6))
    assert cutedsl.stats()["calls"]["bound"] == {"aot": 0, "jit": REPEATS, "stock": 4 * REPEATS}


def shrink_into(spec, call, device, x, threshold=0.5, *, out=None):
    result = Buffer.dense(x.shape, x.dtype, into=out)
    return LaunchRecord(arguments=(x, result, call.n, threshold), results=[result])


@pytest.fixture
def shrink(change_op):
    def use(launch_record=shrink_into, **fields):
        describe = lambda x, *_, **__: hostop.describe(x)  # noqa: E731
        change_op(bind=None, launch_record=launch_record, describe=describe, **fields)

    return use


def test_a_number_passes_through_to_the_kernel(shrink, each_hook):
    x, thresholds = torch.linspace(-2, 2, 16), [0.1 * i for i in range(6, 20)]
    expected = [torch.hardshrink(x, each) for each in thresholds]
    shrink(transparent=True, signature=lambda x, threshold: x.shape)
    with cutedsl.enabled(strict=True), python_calls() as entered:
        assert all(
            torch.hardshrink(x, t).equal(e) for t, e in zip(thresholds, expected, strict=True)
        )
    assert len(entered) == (2 if each_hook == "native" else len(thresholds))


def test_out_is_resized_or_written_or_copied_to_and_left_to_stock_if_it_overlaps(shrink, each_hook):
    x = torch.linspace(-2, 2, 16)
    expected = torch.hardshrink(x)
    shrink(transparent=True)
    with cutedsl.enabled(strict=True):
        for _ in range(REPEATS):
            for out in torch.empty(16, 2)[:, 0], torch.empty(0), torch.empty(16):
                with python_calls() as entered:
                    assert torch.hardshrink(x, out=out) is out and out.equal(expected)
            memory = torch.cat([x, x])
            with pytest.raises(RuntimeError, match="single memory location"):
                torch.hardshrink(memory[:16], out=memory[1:17])
            assert torch.hardshrink(memory[:16], out=memory[:16]).equal(expected)
    assert out._version == 1 and bool(entered) == (each_hook == "python")
    assert cutedsl.stats()["calls"]["shrink"] == {"aot": 0, "jit": 3 * REPEATS, "stock": REPEATS}


def test_an_out_that_overlaps_may_get_a_copy(shrink, each_hook):
    def launch_record(spec, call, device, x, threshold=0.5, *, out):
        result = Buffer.dense(x.shape, x.dtype, into=out, may_overlap=[x])
        return LaunchRecord(arguments=(x, result, call.n, threshold), results=[result])

    shrink(launch_record, transparent=True)
    for _ in range(REPEATS):
        memory = torch.linspace(-2, 2, 32)
        expected = torch.hardshrink(memory[:16])
        with cutedsl.enabled(strict=True):
            assert torch.hardshrink(memory[:16], out=memory[4:20]).equal(expected)
    assert cutedsl.stats()["calls"]["shrink"] == {"aot": 0, "jit": REPEATS, "stock": 0}


def test_a_state_with_other_strides_keeps_what_the_kernel_does_not_write(shrink):
    def launch_record(spec, call, device, x, threshold=0.5, *, out):
        result = Buffer.dense(x.shape, x.dtype, into=out)
        return LaunchRecord(arguments=(x, result, call.n // 2, threshold), results=[result])

    shrink(launch_record, transparent=True)
    with cutedsl.enabled(strict=True):
        out = torch.hardshrink(torch.ones(32), out=torch.full((32, 2), 7.0)[:, 0])
    assert out.tolist() == [1] * 16 + [7] * 16


def test_a_copy_may_be_copied(shrink):
    def launch_record(spec, call, device, x, threshold=0.5):
        out = Buffer.dense(x.shape, x.dtype)
        result = Buffer.copy_of(Buffer.copy_of(out, dtype=torch.float64), dtype=x.dtype)
        return LaunchRecord(arguments=(x, out, call.n, threshold), results=[result])

    shrink(launch_record, transparent=True)
    for step in range(REPEATS):
        x = torch.linspace(-2, 2 + step, 16)
        with cutedsl.enabled(strict=True):
            assert torch.hardshrink(x).equal(x * (x.abs() > 0.5))


def test_an_op_with_no_result_runs_once(scratch_registry):
    def launch_record(spec, call, device, x, out):
        result = Buffer.dense(x.shape, x.dtype, into=out)
        return LaunchRecord(arguments=(x, x, result, call.n), results=[])

    op = hostbound.op(
        "bound_into",
        describe=lambda x, out: hostbound.describe(x, 0, 6),
        launch_record=launch_record,
        schema="(Tensor x, Tensor(a!) out) -> ()",
        stock=lambda x, out: pytest.fail("stock ran too"),
    )
    function, x = dsl_kernels.direct(op), leaf(8).detach()
    for _ in range(REPEATS):
        function(x, out := torch.zeros(8))
        assert out.any()


def test_torch_ops_may_run_before_the_kernel_and_after_it(shrink):
    def launch_record(spec, call, device, x, threshold=0.5):
        out = Buffer.dense(x.shape, x.dtype)
        arguments = Computed(torch.neg, x), out, call.n, threshold
        return LaunchRecord(arguments=arguments, results=[Computed(torch.neg, out)])

    x = torch.linspace(-1, 3, 16)
    expected = torch.hardshrink(x, 0.7)
    shrink(launch_record, transparent=True)
    with cutedsl.enabled(strict=True):
        assert all(torch.hardshrink(x, 0.7).equal(expected) for _ in range(REPEATS))
    assert served("shrink") == REPEATS


@pytest.mark.parametrize("keeps_input", [True, False])
def test_the_custom_op_is_whole(keeps_input, fresh_compiler):
    torch.library.opcheck(
        hostbound.in_graph, (leaf(3, 8).detach().T.requires_grad_(), 0.0, 6.0, keeps_input)
    )
    cutedsl.stats(reset=True)
    function = functools.partial(bound, keeps_input=keeps_input)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for n in range(4, 4 + REPEATS):
        x = leaf(3, n)
        out = compiled(x)
        assert out.equal(x.clamp(0, 6)) and torch.autograd.grad(out.sum(), x)[0].equal(slope(x))
    # A graph cannot hold a buffer that only the kernel would make, so it gets stock's ops.
    assert served() == served("bound_backward") == REPEATS * keeps_input


def test_the_custom_op_leaves_python_and_keeps_its_layout_when_it_falls_back(each_hook):
    x = leaf(3, 8).detach().T
    with cutedsl.enabled():
        for _ in range(REPEATS):
            with python_calls() as entered:
                out = hostbound.in_graph(x, 0.0, 6.0, False)
            other = hostbound.in_graph(x, 1.0, 2.0, False)
            assert out.equal(x.clamp(0, 6)) and other.equal(x.clamp(1, 2)) and other.is_contiguous()
    assert bool(entered) == (each_hook == "python")
    with cutedsl.disabled():
        assert hostbound.in_graph(x, 0.0, 6.0, False).equal(out) and served() == REPEATS


def layer(x, way):
    return WAYS[way](x.sin() * 9).exp()


def gradient(x):
    return torch.autograd.grad((x.sin() * 9).clamp(0, 6).exp().sum(), x)[0]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("watched", ["forward", "backward", "both"])
def test_a_flop_counter_may_watch_one_pass_of_a_checkpoint(way, watched):
    def counter(name):
        return FlopCounterMode(display=False) if watched in (name, "both") else nullcontext()

    x = leaf(40)
    with cutedsl.enabled(strict=True):
        with counter("forward"):
            loss = checkpoint(layer, x, way, use_reentrant=False).sum()
        with counter("backward"):
            loss.backward()
    torch.testing.assert_close(x.grad, gradient(x))
    assert served() == (2 if watched == "backward" else 0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("saves", [True, False])
def test_a_selective_checkpoint_runs_our_kernel_and_saves_it_as_it_would_stocks(
    way, saves, monkeypatch
):
    saved = [torch.ops.aten.clamp.default if saves else torch.ops.aten.sin.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    copies = []
    copy = torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *args: copies.append(1) or copy(*args))
    x = leaf(40)
    with cutedsl.enabled(strict=True):
        loss = checkpoint(layer, x, way, use_reentrant=False, context_fn=contexts).sum()
    loss.backward()
    torch.testing.assert_close(x.grad, gradient(x))
    assert served() == 2 and served("bound_backward") == 1
    assert len(copies) == (1 if saves else 2)  # Each launch copies its input.


def test_an_op_must_say_how_it_launches():
    with pytest.raises(TypeError, match="needs launch_record or bind"):
        dataclasses.replace(hostbound.OP, launch_record=None)
    with pytest.raises(ValueError, match="schema must read like"):
        dataclasses.replace(hostbound.OP, schema="bound(Tensor x, float low=0) -> Tensor")
    with pytest.raises(TypeError, match="has no schema"):
        dsl_kernels.custom_op(hostop.OP)
