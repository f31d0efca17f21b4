"""Ours is not the only override of an op. These run in new processes, as hooks never come out."""

import itertools

import hostbound
import hostscan  # noqa: F401
import jobs
import pytest
import torch

from dsl_kernels import cutedsl
from dsl_kernels.runtime.compat import RELEASE

pytestmark = pytest.mark.usefixtures("each_hook")

needs_switches = pytest.mark.skipif(RELEASE < (2, 12), reason="this torch has no such switches")
needs_overrides = pytest.mark.skipif(RELEASE < (2, 13), reason="this torch overrides nothing")

NATIVE = """
    import random
    from torch._native import registry

    theirs = torch.backends.python_native.cutedsl
    registry.register_op_override(
        "cutedsl", "aten", "hardshrink", "CPU", lambda *_: True, lambda x, *_: x * 0 + 7
    )
    direct = dsl_kernels.direct(hostop.OP)

    def server(function=torch.hardshrink, dtype=torch.float32):
        before = cutedsl.stats()["calls"].get("shrink", {}).get("jit", 0)
        value = function(torch.full((8,), 2, dtype=dtype))[0].item()
        ours = cutedsl.stats()["calls"].get("shrink", {}).get("jit", 0) > before
        return {(2, True): "ours", (2, False): "stock", (7, False): "theirs"}[value, ours]

    theirs.enable()
    assert server() == "theirs"
    with cutedsl.disabled():
        assert server() == "stock"

    choices, blocks, checked = random.Random(0), [], set()
    for _ in range(200):
        action = choices.choice(["enabled", "disabled", "close", "close", "flip", "flip"])
        if action == "flip":
            theirs.enabled = not theirs.enabled
        elif action != "close":
            blocks.append((action, getattr(cutedsl, action)()))
            blocks[-1][1].__enter__()
        elif blocks:
            blocks.pop(choices.randrange(len(blocks)))[1].__exit__(None, None, None)

        state = blocks[-1][0] if blocks else "default"
        if state == "disabled" or not theirs.enabled:
            expected = ["stock", "stock", "stock"]
        else:
            expected = ["ours" if state == "enabled" else "theirs", "ours", "theirs"]
        assert [server(), server(direct), server(dtype=torch.float16)] == expected
        explained = cutedsl.explain(torch.hardshrink, torch.ones(8)).route
        assert (explained == "stock") == (expected[0] == "stock")
        if hasattr(torch._native, "aot_enabled"):
            assert torch._native.aot_enabled() == (state != "disabled")
        checked.add((state, theirs.enabled))
    report(states=len(checked))
"""


@needs_overrides
def test_ours_and_torchs_own_switches_in_any_order(entries):
    result = jobs.run(NATIVE, TORCH_NATIVE_SKIP_VERSION_CHECK=1)
    assert result.report["states"] == 6
    assert "dsl" not in result.stderr


@needs_switches
def test_each_of_torchs_switches_turns_ours_off_and_cuda_calls_survive_them(entries):
    code = """
        native, direct = torch.backends.python_native, dsl_kernels.direct(hostop.OP)
        cuda = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)

        def serve():
            try:  # With no GPU, this error shows that the call came down to ATen's CUDA kernel.
                torch.ops.aten.topk.default.redispatch(cuda, torch.ones(4), 2)
            except RuntimeError as error:
                assert "CUDAGuardImpl" in str(error) or "same device" in str(error), error
            cutedsl.stats(reset=True)
            shrink(), direct(torch.ones(8))
            return cutedsl.stats()["calls"].get("shrink", {}).get("jit", 0)

        with cutedsl.enabled():
            served = [serve()]
        with native.cutedsl.disabled():
            served.append(serve())
        served.append(serve())
        with cutedsl.enabled():
            for block in native.cutedsl.disabled(), native.operations_disabled("hardshrink"):
                with block:
                    served.append(serve())
            native.disable_dispatch_keys("CPU")
            served.append(serve())
            reason = cutedsl.explain(torch.hardshrink, torch.ones(8)).reason
            native.enable_dispatch_keys("CPU")
            with native.triton.disabled(), native.operations_disabled("topk"):
                served.append(serve())
            served.append(serve())
        report(served=served, reason=reason)
    """
    report = jobs.run(code, CUDA_VISIBLE_DEVICES="").report
    assert report["served"] == [2, 0, 1, 0, 0, 0, 2, 2]
    assert report["reason"] == "torch.backends.python_native has disabled the dispatch key"


@needs_overrides
def test_disabled_turns_off_just_the_overrides_that_it_safely_can():
    code = """
        from torch._native import registry

        names = ["sin", "cos", "tan", "exp", "log"]
        for name in names:
            dsl = "triton" if name == "cos" else "cutedsl"
            registry.register_op_override(
                dsl, "aten", name, "CPU", lambda x: x.ndim == 0, lambda x: x * 0 + 7,
                unconditional_override=name == "tan",
            )
        registry.reenable_op_overrides(enable_op_symbols=names)
        below = torch.library.get_kernel("aten::exp", "CPU")
        library = torch.library.Library("aten", "IMPL")
        pass_on = lambda keyset, x: below.call_boxed(keyset, x)
        library.impl("exp", pass_on, "CPU", with_keyset=True, allow_override=True)

        # This stands for a release whose registry has changed in a way that no probe sees.
        (node,) = next(nodes for key, nodes in registry._graphs.items() if "log" in key)
        node.node_id = ""

        theirs = lambda: [name for name in names if getattr(torch, name)(torch.ones(())) == 7]
        with cutedsl.disabled():
            inside = theirs()
        report(inside=inside, after=theirs(), table=torch._C._dispatch_dump("aten::topk"))
    """
    result = jobs.run(code)
    assert result.report["inside"] == ["cos", "tan", "exp", "log"]
    assert result.report["after"] == ["sin", "cos", "tan", "exp", "log"]
    assert "hooks.py" not in result.report["table"]
    assert result.stderr.count("dsl-kernels: PyTorch's own override of aten::exp stays on") == 1
    assert result.stderr.count("aten::log stays on: rebuilding it raised ValueError") == 1


@pytest.mark.skipif(RELEASE < (2, 15), reason="this torch embeds no kernels")
def test_embedded_kernels_are_left_as_they_were_found():
    theirs = torch.backends.python_native.cutedsl
    for outer, inner in itertools.permutations([cutedsl.disabled, theirs.disabled]):
        with outer():
            with inner():
                assert not torch._native.aot_enabled()
            assert not torch._native.aot_enabled()
        assert torch._native.aot_enabled()


@needs_overrides
def test_switches_may_move_while_other_threads_call(entries):
    code = """
        import concurrent.futures, threading
        from torch._native import registry

        native, done = torch.backends.python_native, threading.Event()
        registry.register_op_override("cutedsl", "aten", "hardshrink", "CPU", lambda *_: False, abs)
        native.cutedsl.enable()

        def call():
            while not done.is_set():
                shrink()

        with cutedsl.enabled(), concurrent.futures.ThreadPoolExecutor() as pool:
            callers = [pool.submit(call) for _ in range(3)]
            for _ in range(20):
                with cutedsl.disabled(), native.operations_disabled("hardshrink"):
                    shrink()
            done.set()
        report(errors=[str(caller.exception()) for caller in callers])
    """
    assert jobs.run(code).report["errors"] == ["None"] * 3


@pytest.mark.parametrize(
    "register",
    [
        'library.impl("hardshrink", seven, "CPU")',
        'library.impl("hardshrink", seven, "AutogradCPU")',
        'torch.library.register_kernel("aten::hardshrink", "cpu", seven, lib=library)',
    ],
)
def test_another_librarys_override_serves_every_call_until_it_is_removed(entries, register):
    code = f"""
        x, seven = torch.full((8,), 2.0), lambda x, *_: x * 0 + 7
        library = torch.library.Library("aten", "IMPL")
        {register}
        with cutedsl.enabled():
            values = [torch.hardshrink(x)[0].item() for _ in range(4)]
            values.append(dsl_kernels.direct(hostop.OP)(x)[0].item())
            reason = cutedsl.explain(torch.hardshrink, x).reason
            library._destroy()
            values.append(torch.hardshrink(x)[0].item())
        with cutedsl.enabled():
            values.append(torch.hardshrink(x)[0].item())
        report(values=values, reason=reason)
    """
    report = jobs.run(code).report
    assert report["values"] == [7, 7, 7, 7, 2, 2, 2]
    assert report["reason"] == "another library has overridden aten::hardshrink"
    assert report["calls"]["shrink"] == {"aot": 0, "jit": 2, "stock": 0}


def test_a_hook_above_autograd_yields_to_a_later_override_of_what_stock_would_call():
    code = """
        import dataclasses, hostpair

        dsl_kernels.register(dataclasses.replace(hostpair.FORWARD, name="other", decide=None,
            builder="", compiled=None, overrides=("aten::selu",), bypasses=("aten::elu",),
            bind=lambda *_: torch.neg))
        x, values = torch.ones(8, requires_grad=True), []
        with cutedsl.enabled():
            values.append(torch.selu(x)[0].item())
        library = torch.library.Library("aten", "IMPL")
        library.impl("elu", lambda x, *_: x * 7, "CPU")
        with cutedsl.enabled():
            values.append(torch.selu(x)[0].item())
        report(values=values)
    """
    assert jobs.run(code).report["values"] == [-1, 7]


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="this torch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_named_tensors_keep_their_names(each_hook):
    x = torch.rand(4, 5)
    named = x.refine_names("rows", "columns")
    with cutedsl.enabled(strict=True):
        for _ in range(4):
            assert torch.cummax(x, 1).values.names == (None, None)
            assert hostbound.bound(x).names == (None, None)
            assert hostbound.bound(named).names == named.names
            if each_hook == "native":
                assert torch.cummax(named, 1).values.names == named.names
            else:  # The names are never dropped in silence.
                with pytest.raises(RuntimeError, match="drop names"):
                    torch.cummax(named, 1)
    assert cutedsl.stats()["calls"]["scan"]["jit"] == 4
