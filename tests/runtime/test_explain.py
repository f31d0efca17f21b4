import dataclasses

import hostop
import pytest
import torch

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.runtime.explaining.explain import explain_call

X = torch.ones(12)
KERNEL = "shrink[float32,width=16,host]"


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (torch.hardshrink, [X], {}),
        (torch.hardshrink, [], {"input": X, "lambd": 0.1}),
        (torch.hardshrink, [X], {"out": torch.empty(12)}),
        (torch.hardshrink, [X], {"out": None}),
        (torch.Tensor.hardshrink, [X, 0.1], {}),
        (X.hardshrink, [], {}),
        (torch.ops.aten.hardshrink, [X], {}),
        (torch.ops.aten.hardshrink.out, [X], {"out": torch.empty(12)}),
        (dsl_kernels.direct(hostop.OP), [X], {}),
    ],
)
def test_every_spelling_is_understood_and_nothing_is_compiled(cold, function, args, kwargs):
    before = cutedsl.stats()
    explanation = cutedsl.explain(function, *args, **kwargs)
    assert (explanation.route, explanation.kernel) == ("jit", KERNEL)
    assert "will be compiled" in explanation.reason
    assert cutedsl.stats() == before
    assert not cold.exists()


def test_a_built_kernel_is_said_to_be_cached(entries, restart):
    restart()
    with cutedsl.enabled(compile="never"):
        assert str(cutedsl.explain(torch.hardshrink, X)) == f"jit {KERNEL}: the kernel is cached"


@pytest.mark.parametrize(
    ("switch", "x", "reason"),
    [
        (cutedsl.enabled, X.half(), "dtype must be"),
        (cutedsl.enabled, X[::2], "contiguous"),
        (cutedsl.enabled, X.to("meta"), "not on a"),
        (cutedsl.disabled, X, "routing is off"),
        (lambda: cutedsl.enabled(ops=[]), X, "not in the ops"),
        (lambda: cutedsl.enabled(compile="never"), X, "prewarm"),
    ],
)
def test_stock_comes_with_its_reason(cold, switch, x, reason):
    with switch():
        explanation = cutedsl.explain(torch.hardshrink, x)
    assert (explanation.route, explanation.kernel) == ("stock", None)
    assert reason in explanation.reason


def test_a_function_that_no_op_serves():
    assert str(cutedsl.explain(torch.sin, X)) == "stock: no registered op serves sin"
    with pytest.raises(TypeError, match="takes a function"):
        cutedsl.explain(X)


def test_an_untested_arch_is_routed_once_opted_in(monkeypatch, warned):
    op, call = dataclasses.replace(hostop.OP, device="cuda"), hostop.ShrinkCall(8)
    assert "DSL_KERNELS_EXTRA_ARCHS=sm_80" in explain_call(op, call, "sm_80").reason
    monkeypatch.setenv("DSL_KERNELS_EXTRA_ARCHS", "8.0, volta")
    assert explain_call(op, call, "sm_80").route == "jit"
    assert explain_call(op, call, "sm_86").route == "stock"
    (warning,) = warned()
    assert "volta" in warning


def test_wrong_arguments_are_blamed_on_the_function():
    with pytest.raises(TypeError, match=r"not valid arguments of hardshrink.*'colour'"):
        cutedsl.explain(torch.hardshrink, X, colour=1)
