"""Whatever a default bundle covers, JIT would serve with the same kernel."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsl_kernels import registered_ops
from dsl_kernels.cache import Entry
from dsl_kernels.cache.bundle import write_bundle
from dsl_kernels.cli.selection import select
from dsl_kernels.policy.arch import ROUTED, TARGETS
from dsl_kernels.policy.topk import TopKCall
from dsl_kernels.runtime import keys
from dsl_kernels.runtime.explain import explain_call

sizes = st.integers(0, 18).flatmap(lambda bits: st.integers(1 << bits, 2 << bits))
calls = st.builds(
    TopKCall,
    shape=st.tuples(sizes, sizes),
    k=st.sampled_from([0, 1, 2, 8, 16, 32, 33, 64, 1024, 5000]),
    dtype=st.sampled_from(["float32", "bfloat16", "float16", "float64"]),
    dim=st.sampled_from([-1, 0]),
    largest=st.booleans(),
    deterministic=st.booleans(),
)


def default_specs(archs, ops=None, *, for_bundle):
    unset = dict.fromkeys(("modules", "dtype_names", "workloads"))
    return select(op_names=ops, arch_names=archs, only_common=for_bundle, **unset).specs


@pytest.mark.parametrize("arch", TARGETS)
def test_a_default_bundle_is_a_part_of_what_prewarm_builds(arch):
    assert set(default_specs([arch], for_bundle=True)) < set(
        default_specs([arch], for_bundle=False)
    )


def test_a_covered_call_is_eligible_for_jit_with_the_same_spec(cold, tmp_path, monkeypatch):
    op, routes = registered_ops()["topk"], set()
    specs = default_specs(list(ROUTED), ["topk"], for_bundle=True)
    # Explaining loads no kernel, so these need no code.
    write_bundle(tmp_path / "bundle", [Entry(keys.key(op, spec), b"", True) for spec in specs])
    monkeypatch.setenv("DSL_KERNELS_AOT_PATH", str(tmp_path / "bundle"))

    @settings(derandomize=True, deadline=None, max_examples=200)
    @given(calls, st.sampled_from(ROUTED))
    def check(call, arch):
        monkeypatch.setenv("DSL_KERNELS_DISABLE_AOT", "0")
        with_bundle = explain_call(op, call, arch)
        monkeypatch.setenv("DSL_KERNELS_DISABLE_AOT", "1")
        without = explain_call(op, call, arch)
        assert with_bundle.kernel == without.kernel
        routes.add((with_bundle.route, without.route))

    check()
    assert routes == {("aot", "jit"), ("jit", "jit"), ("stock", "stock")}
