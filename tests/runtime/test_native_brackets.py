"""One answer serves every size that takes the same path through a policy."""

import functools
import operator
import random

import hostop
import jobs
import native_hook
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from native_hook import python_calls

from dsl_kernels import Decline, cutedsl
from dsl_kernels.ops.attention import binding as attention
from dsl_kernels.ops.minmax import binding as minmax
from dsl_kernels.ops.norm import layer
from dsl_kernels.ops.topk import binding as topk
from dsl_kernels.policy.cards import Card
from dsl_kernels.runtime.dispatch import router, switches
from dsl_kernels.runtime.records.traced_calls import TracedTensor

pytestmark = pytest.mark.usefixtures("native")

HALVES = torch.zeros(2 * router.MAX_SIGNATURES).half()


@pytest.fixture
def explaining(change_op):
    """Gives the host op a `describe`, and returns a function from a call to its reason."""

    def reason(*args):
        before = cutedsl.stats()["reasons"].get("shrink", {})
        torch.hardshrink(*args)
        after = cutedsl.stats()["reasons"]["shrink"]
        (only,) = (each for each in after if after[each] != before.get(each))
        return only

    def install(describe):
        change_op(describe=lambda *args: Decline(describe(*args)), transparent=True)
        switches.forget_routes()
        return reason

    with cutedsl.enabled():
        yield install


def test_new_sizes_do_not_reach_python_and_take_no_memory(change_op):
    change_op(transparent=True)
    with cutedsl.enabled(), python_calls() as entered:
        for n in range(len(HALVES)):
            torch.hardshrink(HALVES[:n])
    assert len(entered) == 2
    assert native_hook.table().size(in_brackets=True) == 1
    assert native_hook.table().size() == 1
    assert cutedsl.stats()["calls"]["shrink"]["stock"] == len(HALVES)


def test_memory_is_bounded_over_a_million_shapes():
    code = """
        import hostscan
        x, pages = torch.zeros(2), []
        cutedsl.enable(strict=True)
        for stride in range(1_000_000):
            torch.cummax(x.as_strided((1, 2), (stride, 1)), 1)
            if stride in (10_000, 999_999):
                pages.append(int(open("/proc/self/statm").read().split()[1]))
        report(grown=(pages[1] - pages[0]) * os.sysconf("SC_PAGE_SIZE"))
    """
    report = jobs.run(code, OMP_NUM_THREADS=1).report
    assert report["calls"]["scan"]["jit"] == 1_000_000 and report["grown"] < 8 << 20


def test_a_list_of_sizes_is_traced_like_any_other_size():
    def call(n):
        return torch.native_layer_norm(HALVES[: 2 * n].view(2, n), [n], None, None, 1e-5)

    def decide(call, arch):
        return Decline("it is only a test")

    with native_hook.on_the_cpu(layer.OP, decide=decide, companions=()), cutedsl.enabled():
        [call(n) for n in (2, 3, 4)]
        with python_calls() as entered:
            [call(n) for n in range(5, 100)]
    assert entered == []
    assert cutedsl.stats()["reasons"] == {"cpu_layer_norm": {"it is only a test": 98}}


def test_a_bracket_ends_where_the_policy_says(shrink, change_op):
    def decide(call, arch):
        return hostop.decide(call, arch) if 5 <= call.n <= 7 else Decline("not this size")

    change_op(decide=decide, transparent=True)
    sizes = [1, 2, 3, 20, 9, 8, 4, 5, 6, 7, 10]
    with cutedsl.enabled():
        assert [shrink(n) for n in sizes] == ["jit" if 5 <= n <= 7 else "stock" for n in sizes]


def test_a_missing_kernel_speaks_only_for_its_own_sizes(entries, cold, shrink, change_op):
    from dsl_kernels.runtime.resolving import jit

    jit.store().put(entries[8])
    change_op(transparent=True)
    with cutedsl.enabled(compile="never"):
        assert [shrink(n) for n in (9, 10, 11, 8, 12, 7)] == ["stock"] * 3 + ["jit", "stock", "jit"]
        torch.hardshrink(HALVES[:1]), torch.hardshrink(HALVES[:2])
    jit.store().put(entries[16])
    with cutedsl.enabled(compile="never"):
        assert [shrink(n) for n in (10, 11, 12)] == ["jit"] * 3
        with python_calls() as entered:
            torch.hardshrink(HALVES[:3])
    assert entered == []


def test_an_argument_that_was_left_at_its_default_is_part_of_the_bracket():
    x = torch.zeros(4, 4)
    seen = []

    def describe(x, k, dim=-1):
        seen.append(int(dim))
        return Decline(f"dim {dim}")

    with native_hook.on_the_cpu(topk.OP, describe=describe), cutedsl.enabled():
        [x.topk(k) for k in (1, 2, 3, 4)], x.topk(1, 0)
    assert cutedsl.stats()["reasons"] == {"cpu_topk": {"dim -1": 4, "dim 0": 1}}
    assert seen.count(-1) == 3


ARITHMETIC = ["add", "sub", "mul", "floordiv", "mod", "lshift", "rshift", "and_", "or_", "truediv"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
LEAVES = st.sampled_from(["n", "threshold", -3, 0, 1, 2, 7, 2**40, 2**70, 2.5])
FORMULAS = st.recursive(
    LEAVES,
    lambda inner: (
        st.tuples(st.sampled_from(ARITHMETIC + COMPARISONS), inner, inner)
        | st.tuples(st.sampled_from(["neg", "truth", "bit_length"]), inner)
    ),
    max_leaves=6,
)


def evaluate(formula, **names):
    if not isinstance(formula, tuple):
        return names.get(formula, formula)
    name, *operands = formula[0], *(evaluate(each, **names) for each in formula[1:])
    if name == "lshift" and operands[1] > 100:
        raise OverflowError
    return operands[0].bit_length() if name == "bit_length" else getattr(operator, name)(*operands)


@settings(
    max_examples=150,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(FORMULAS)
def test_any_arithmetic_gives_what_python_gives(explaining, formula):
    def describe(x, threshold):
        try:
            value = evaluate(formula, n=x.numel(), threshold=threshold)
            return f"{value < 0} {value % 3 == 1} {value // 5 % 2 == 0} {value > 2**62}"
        except (ArithmeticError, AttributeError, TypeError, ValueError):
            return "no number"

    reason, choices = explaining(describe), random.Random(0)
    for _ in range(25):
        x, threshold = torch.zeros(choices.randrange(70)).double(), choices.randint(-9, 9)
        threshold *= choices.choice([1, 1, 2**59])
        assert reason(x, threshold) == describe(x, threshold)


def test_an_error_that_a_policy_catches_speaks_only_for_its_own_size(explaining):
    def describe(x):
        try:
            return f"even: {100 // (x.numel() - 1) % 2 == 0}"
        except ZeroDivisionError:
            return "one"

    reason = explaining(describe)
    assert [reason(HALVES[:n]) for n in (0, 1, 2)] == ["even: True", "one", "even: True"]


def test_a_policy_with_a_bracket_for_each_size_is_traced_only_so_often(explaining):
    traced = []
    reason = explaining(lambda x: traced.append(isinstance(x, TracedTensor)) or f"{x.shape[0]:,}")
    assert [reason(HALVES[:n]) for n in range(90)] == [str(n) for n in range(90)]
    assert 0 < sum(traced) <= 48


@pytest.mark.parametrize(
    "describe",
    [
        lambda x: f"odd: {len(x.tolist()) % 2}",
        lambda x: f"odd: {functools.cache(lambda n: n % 2)(x.numel())}",
        lambda x: f"odd: {x.numel() % 2 if isinstance(x, torch.Tensor) else 'unknown'}",
    ],
    ids=["reads more", "caches", "tells the difference"],
)
def test_a_policy_that_cannot_be_traced_is_remembered_size_by_size(explaining, warned, describe):
    reason = explaining(describe)
    assert [reason(HALVES[:n]) for n in range(6)] == ["odd: 0", "odd: 1"] * 3
    with python_calls() as entered:
        reason(HALVES[:5])
    assert (entered, warned(), native_hook.table().size(in_brackets=True)) == ([], [], 0)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 6)), max_size=3))
@settings(derandomize=True, database=None, suppress_health_check=list(HealthCheck), deadline=None)
def test_a_traced_tensor_is_contiguous_when_the_real_one_is(dimensions):
    x = torch.empty_strided([size for size, _ in dimensions], [step for _, step in dimensions])
    _, (traced,) = native_hook.traced([x])
    assert (traced.is_contiguous(), traced.numel()) == (x.is_contiguous(), x.numel())


@pytest.mark.parametrize(
    ("op", "shapes", "rest"),
    [
        (topk.OP, lambda n: [(n, 256)], [8]),
        (topk.OP, lambda n: [(4, n)], [8]),
        (attention.OP, lambda n: [(1, 8, 1, 64), *[(1, 8, n, 64)] * 2, (1, 1, 1, n)], []),
        (attention.OP, lambda n: [(1, 8, n, 64)] * 3, []),
        (minmax.MINIMUM_FORWARD, lambda n: [(n, 4), (n, 1)], []),
    ],
)
def test_the_built_in_policies_put_many_sizes_on_one_bracket(op, shapes, rest):
    def steps(n):
        tensors = [torch.empty(each).half().requires_grad_() for each in shapes(n)]
        trace, traced = native_hook.traced(tensors)
        ours, real = (
            op.kernels(op.describe(*each, *rest), Card("sm_90a")) for each in (traced, tensors)
        )
        assert ours == real
        ours, real = (op.features(op.describe(*each, *rest)) for each in (traced, tensors))
        assert ours.keys() == real.keys()
        return list(trace.steps)

    assert steps(800) == steps(999)
