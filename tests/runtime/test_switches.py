import threading

import hostop
import jobs
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dsl_kernels
from dsl_kernels import cutedsl

pytestmark = pytest.mark.usefixtures("each_hook")

direct = dsl_kernels.direct(hostop.OP)


def test_importing_changes_nothing_and_enabling_is_silent():
    code = """
        import sys
        import dsl_kernels
        assert "torch" not in sys.modules
        import torch
        table = lambda: torch._C._dispatch_dump("aten::topk")
        before = table()
        from dsl_kernels import cutedsl, topk
        assert table() == before
        with cutedsl.enabled():
            assert table() != before
        assert not {"cutlass", "tvm_ffi", "diskcache", "torch._dynamo"} & set(sys.modules)
        assert not torch.cuda.is_initialized()
    """
    assert jobs.finish(jobs.start("-c", jobs.script(code, preamble=""))).stderr == ""


def test_an_op_that_overrides_nothing_is_imported_only_when_it_is_named():
    code = """
        from dsl_kernels.runtime import registry

        cutedsl.enable()
        loaded = set(registry.ops)
        assert not any("copy_into" in module for module in sys.modules if "dsl_" in module)
        cutedsl.enable(ops="copy_into")
        later = registry.ops.keys() - loaded
        report(later={name: registry.ops[name].overrides for name in later})
    """
    later = jobs.run(code).report["later"]
    assert "copy_into" in later and not any(later.values())


def test_the_innermost_block_wins(shrink):
    assert shrink() is None
    with cutedsl.enabled():
        with cutedsl.disabled():
            assert shrink() is None
            with cutedsl.enabled():
                assert shrink() == "jit"
            assert shrink() is None
        assert shrink() == "jit"
    assert shrink() is None


def test_enable_and_disable_hold_where_no_block_is_open(shrink):
    with cutedsl.disabled():
        cutedsl.enable()
        assert shrink() is None
    assert shrink() == "jit"
    cutedsl.disable()
    assert shrink() is shrink(function=direct) is None


def test_an_exception_closes_the_block(shrink):
    with pytest.raises(ZeroDivisionError), cutedsl.enabled():
        raise ZeroDivisionError
    assert shrink() is None


def test_switches_reach_other_threads(shrink):
    routes = []
    with cutedsl.enabled():
        thread = threading.Thread(target=lambda: routes.append(shrink()))
        thread.start()
        thread.join()
    assert routes == ["jit"]


@settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.lists(st.booleans(), min_size=1, max_size=5), st.randoms(use_true_random=False))
def test_blocks_may_close_in_any_order_as_those_of_threads_do(shrink, states, random):
    blocks = [(on, cutedsl.enabled() if on else cutedsl.disabled()) for on in states]
    for _, block in blocks:
        block.__enter__()
    while blocks:
        assert shrink() == ("jit" if blocks[-1][0] else None)
        blocks.pop(random.randrange(len(blocks)))[1].__exit__(None, None, None)
    assert shrink() is None


def test_toggling_while_other_threads_call(shrink):
    x, wrong = torch.linspace(-2, 2, 8), []
    expected = torch.hardshrink(x)

    def toggle_and_call(switch):
        for _ in range(300):
            with switch():
                if not torch.equal(torch.hardshrink(x), expected):
                    wrong.append(switch)

    switches = [cutedsl.enabled, cutedsl.disabled] * 2
    threads = [threading.Thread(target=toggle_and_call, args=[each]) for each in switches]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == []
    assert shrink() is None


def test_ops_limits_the_hooks_but_not_direct_functions(shrink):
    with cutedsl.enabled(ops="shrink"):
        assert shrink() == "jit"
    with cutedsl.enabled(ops=[]):
        assert shrink() is None
        assert shrink(function=direct) == "jit"


@pytest.mark.parametrize(
    ("options", "message"),
    [({"ops": ["shrnk"]}, "'shrnk'.*shrink"), ({"compile": "later"}, "'background'.*'later'")],
)
def test_a_bad_option_is_refused_and_changes_nothing(shrink, options, message):
    with pytest.raises(ValueError, match=message), cutedsl.enabled(**options):
        pass
    with pytest.raises(ValueError, match=message):
        cutedsl.enable(**options)
    assert shrink() is None


@pytest.mark.parametrize("variable", ["DSL_KERNELS_DISABLE_JIT", "TORCH_DISABLE_NATIVE_JIT"])
def test_the_environment_turns_jit_off_even_for_a_loaded_kernel(shrink, monkeypatch, variable):
    for value, route in [("0", "jit"), ("1", "stock"), ("", "jit")]:
        monkeypatch.setenv(variable, value)
        with cutedsl.enabled():
            assert shrink() == shrink(function=direct) == route
    (reason,) = cutedsl.stats()["reasons"]["shrink"]
    assert variable in reason


def test_a_direct_function_needs_no_block_and_obeys_disabled(shrink):
    assert shrink(function=direct) == "jit"
    with cutedsl.disabled():
        assert shrink(function=direct) is None


def test_a_declined_direct_call_is_counted_once(shrink):
    assert shrink(dtype=torch.float16, function=direct) == "stock"
    with cutedsl.enabled():
        assert shrink(dtype=torch.float16, function=direct) == "stock"


def test_a_direct_function_gives_stocks_error_for_bad_arguments(warned):
    with pytest.raises(TypeError, match="hardshrink"):
        direct(torch.ones(3), "wide")
    with pytest.raises(TypeError, match="hardshrink"):
        direct(torch.ones(3), colour={})
    assert warned() == []
