"""A declined call of a common op goes to stock without being boxed or looked up."""

from contextlib import contextmanager

import jobs
import native_hook
import pytest
import torch
import torch.nn.functional as F
from native_hook import python_calls
from torch.autograd import forward_ad

from dsl_kernels import Decline, cutedsl
from dsl_kernels.ops.mm import binding as mm
from dsl_kernels.runtime.dispatch import switches

pytestmark = pytest.mark.usefixtures("native")

X = torch.linspace(-2, 2, 16).view(4, 4)
HEADS = X.view(1, 1, 4, 4)
CALLS = {
    "mm": lambda: X @ X,
    "minimum": lambda: torch.minimum(X, -X),
    "addmm": lambda: torch.addmm(X[0], X, X, beta=2, alpha=0.5),
    "_softmax": lambda: X.softmax(0),
    "softmax.int": lambda: X.softmax(1, torch.float64),
    "cumsum": lambda: X.cumsum(0),
    "scaled_dot_product_attention": lambda: F.scaled_dot_product_attention(
        HEADS, HEADS, HEADS, X > 0, scale=0.3
    ),
    "topk": lambda: X.topk(2, largest=False).indices,
    "native_layer_norm": lambda: F.layer_norm(X, [4], X[1]),
}


@contextmanager
def declining(name, reason=lambda *args, **kwargs: "it is only a test"):
    """Hooks an overload on the CPU, declines all its calls, and yields its table."""
    fields = {
        "overrides": (f"aten::{name}",),
        "describe": lambda *args, **kwargs: Decline(reason(*args, **kwargs)),
        "signature": None,
        "transparent": False,
    }
    with native_hook.on_the_cpu(mm.OP, **fields), cutedsl.enabled(ops=["cpu_mm"]):
        yield native_hook.table(f"aten::{name}")


def reasons():
    return cutedsl.stats()["reasons"]["cpu_mm"]


@pytest.mark.parametrize("name", CALLS)
def test_it_gives_stocks_result_and_is_counted(name):
    with torch.inference_mode():
        expected = CALLS[name]()
        with declining(name) as table:
            assert all(torch.equal(CALLS[name](), expected) for _ in range(10))
            assert table.lookups() == 2
    assert reasons() == {"it is only a test": 10}


def test_each_difference_between_two_calls_is_a_new_question():
    def reason(bias, a, b, **scales):
        return f"{a.dtype} {a.shape} {a.stride()} {a.data_ptr() % 16} {scales}"

    shifted = torch.zeros(17)[1:].view(4, 4)
    calls = [(a, {}) for a in (X, X.t(), X[:2], X.double(), shifted)]
    calls += [(X, {name: scale}) for name in ("alpha", "beta") for scale in (2, 3, 2.0, 2.5)]
    with declining("addmm", reason):
        for a, scales in calls:
            for _ in range(5):
                torch.addmm(a[0], a, X.to(a.dtype), **scales)
    assert list(reasons().values()) == [5] * len(calls)


def test_a_change_of_settings_is_a_new_question():
    with declining("mm"):
        for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
            with mode(), python_calls() as entered:
                [X @ X for _ in range(5)]
            assert len(entered) == 1, mode


def test_it_follows_the_switches_and_forgets_with_the_router():
    with declining("mm"):
        [X @ X for _ in range(5)]
        with cutedsl.disabled():
            X @ X
        assert cutedsl.stats(reset=True)["calls"]["cpu_mm"]["stock"] == 5
        [X @ X for _ in range(4)]
        switches.forget_routes()
        with python_calls() as entered:
            [X @ X for _ in range(3)]
    assert len(entered) == 1 and reasons() == {"it is only a test": 7}


def test_errors_and_derivatives_are_stocks():
    with declining("mm"):
        for _ in range(4):
            with pytest.raises(RuntimeError, match="cannot be multiplied"):
                X @ X[:2]
            with forward_ad.dual_level():
                assert forward_ad.unpack_dual(forward_ad.make_dual(X, X) @ X).tangent.equal(X @ X)


def test_another_librarys_override_serves_it_until_that_is_removed():
    code = """
        import native_hook
        from dsl_kernels.ops.mm.binding import OP

        x, library = torch.ones(2, 2), torch.library.Library("aten", "IMPL")
        library.impl("mm", lambda a, b: a * 7, "CPU")
        with native_hook.on_the_cpu(OP), cutedsl.enabled():
            values = [(x @ x)[0, 0].item() for _ in range(4)]
            library._destroy()
            values += [(x @ x)[0, 0].item() for _ in range(4)]
            report(values=values, lookups=native_hook.table("aten::mm").lookups())
    """
    report = jobs.run(code).report
    assert report["values"] == [7] * 4 + [2] * 4
    assert report["calls"] == {} and report["lookups"] == 0
