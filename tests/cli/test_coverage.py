"""Whatever a default bundle covers, JIT would serve with the same kernel."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsl_kernels import registered_ops
from dsl_kernels.cache import Entry
from dsl_kernels.cache.bundle import write_bundle
from dsl_kernels.cli.selection import select
from dsl_kernels.policy.arch import ROUTED, TARGETS
from dsl_kernels.policy.attention import AttentionCall
from dsl_kernels.policy.attention.multi_head import MultiHeadCall
from dsl_kernels.policy.causal_conv1d import ConvCall, UpdateCall
from dsl_kernels.policy.copy_into import CopyCall
from dsl_kernels.policy.cross_entropy import CrossEntropyCall
from dsl_kernels.policy.cumsum import CumsumCall
from dsl_kernels.policy.delta_rule import DeltaCall
from dsl_kernels.policy.experts import ExpertsCall
from dsl_kernels.policy.flex_attention import FlexCall
from dsl_kernels.policy.gated import GatedCall
from dsl_kernels.policy.gated_rms_norm import GatedNormCall
from dsl_kernels.policy.group_norm import GroupNormCall
from dsl_kernels.policy.minmax import MinMaxCall
from dsl_kernels.policy.mm import ProductCall
from dsl_kernels.policy.norm import NormCall
from dsl_kernels.policy.rotary.calls import RotaryCall
from dsl_kernels.policy.scatter import ScatterCall
from dsl_kernels.policy.selection import SelectCall
from dsl_kernels.policy.softmax import SoftmaxCall
from dsl_kernels.policy.sort import SortCall
from dsl_kernels.policy.step_attention import StepCall
from dsl_kernels.policy.thin_linear import ThinCall
from dsl_kernels.policy.topk import TopKCall
from dsl_kernels.policy.workload import read_calls
from dsl_kernels.runtime.explaining.explain import explain_call
from dsl_kernels.runtime.reporting.workload_file import add_calls
from dsl_kernels.runtime.resolving import keys

sizes = st.integers(0, 18).flatmap(lambda bits: st.integers(1 << bits, 2 << bits))
shapes = st.tuples(sizes, sizes)
dtypes = st.sampled_from(["float32", "bfloat16", "float16", "float64", "int8"])
heads = {
    "heads": st.sampled_from([1, 8]),
    "q_len": sizes,
    "kv_len": sizes,
    "head_dim": st.sampled_from([20, 32, 64, 80, 128, 192, 256]),
    "dtype": st.sampled_from(["bfloat16", "float16", "float32"]),
}
backward = st.builds(MinMaxCall, shape=shapes, dtype=dtypes, awaited_gradients=st.integers(0, 2))
CALLS = {
    "topk": st.builds(
        TopKCall,
        shape=shapes,
        k=st.sampled_from([0, 1, 2, 8, 16, 32, 33, 64, 1024, 5000]),
        dtype=dtypes,
        dim=st.sampled_from([-1, 0]),
        largest=st.booleans(),
        deterministic=st.booleans(),
    ),
    "attention": st.builds(
        AttentionCall, **heads, mask_dtype=st.sampled_from([None, "bool", "float32"])
    ),
    "attention_backward": st.builds(
        AttentionCall,
        **heads,
        mask_dtype=st.sampled_from([None, "bool", "float32"]),
        gradients=st.sampled_from(["qkv", "qv"]),
    ),
    "flex_attention": st.builds(
        FlexCall,
        **heads,
        score_mod=st.sampled_from([None, "n0:f32; mul(score,n0)", f"{'exp(' * 30}score{')' * 30}"]),
        mask_mod=st.sampled_from([None, "le(kv,q)"]),
    ),
    "flex_attention_backward": st.builds(
        FlexCall,
        **heads,
        score_mod=st.sampled_from([None, "n0:f32; mul(score,n0)"]),
        gradients=st.sampled_from(["qkv", "k"]),
    ),
    "minimum_backward": backward,
    "maximum_backward": backward,
    "copy_into": st.builds(
        CopyCall,
        shape=shapes,
        dtype=dtypes,
        src_strides=st.none() | st.tuples(st.just(1), sizes),
        alignment=st.sampled_from([1, 4, 16]),
    ),
}
rows = {"shape": shapes, "dtype": dtypes}
images = st.tuples(st.integers(1, 8), st.sampled_from([32, 64]), sizes)
heads_of_64 = st.tuples(st.just(8), st.just(64))
for names, strategy in {
    "cross_entropy": st.builds(CrossEntropyCall, **rows),
    "softmax log_softmax logsumexp": st.builds(SoftmaxCall, **rows),
    "softmax_to_float32 log_softmax_to_float32": st.builds(
        SoftmaxCall, **rows, to_float32=st.just(True)
    ),
    "layer_norm rms_norm general_rms_norm": st.builds(NormCall, **rows),
    "group_norm group_norm_channels_last": st.builds(GroupNormCall, images, st.just(8), dtypes),
    "gated_activation": st.builds(GatedCall, **rows),
    "gated_delta_rule": st.builds(
        DeltaCall, st.integers(1, 4), sizes, st.just(2), st.just(4), *[heads["head_dim"]] * 2
    ),
    "experts": st.builds(ExpertsCall, sizes, *[heads["head_dim"]] * 2, st.just(8), st.just(2)),
    "gated_rms_norm": st.builds(GatedNormCall, **rows),
    "causal_conv1d": st.builds(ConvCall, st.integers(1, 8), sizes, sizes, dtypes),
    "rotary_embedding": st.builds(RotaryCall, heads_of_64, heads_of_64, dtype=dtypes),
}.items():
    CALLS |= {name + suffix: strategy for name in names.split() for suffix in ("", "_backward")}
CALLS |= {
    "mm": st.builds(ProductCall, m=sizes, k=sizes, n=sizes, a_transposed=st.booleans()),
    "sort": st.builds(SortCall, **rows),
    "cumsum": st.builds(CumsumCall, **rows, dim=st.sampled_from([-1, 0])),
    **dict.fromkeys(["kthvalue", "median", "nanmedian"], st.builds(SelectCall, **rows)),
    **dict.fromkeys(
        ["index_add", "index_add_in_place", "embedding_backward"],
        st.builds(ScatterCall, **rows, count=sizes),
    ),
}
CALLS["multi_head_attention"] = st.builds(
    MultiHeadCall, heads=heads["heads"], length=sizes, head_dim=heads["head_dim"]
)
CALLS["causal_conv1d_update"] = st.builds(UpdateCall, st.integers(1, 80), sizes, dtypes)
CALLS["gated_delta_step"] = st.builds(
    DeltaCall, st.integers(1, 80), st.just(1), st.just(2), st.just(4), *[heads["head_dim"]] * 2
)
CALLS["thin_linear"] = st.builds(
    ThinCall, st.integers(1, 80), sizes, st.tuples(sizes), dtype=heads["dtype"], norm=st.booleans()
)
CALLS["step_attention"] = st.builds(
    StepCall, st.integers(1, 80), st.just(8), heads["heads"], heads["head_dim"], st.just(1024)
)
CALLS = {name: each for name, each in CALLS.items() if name in registered_ops()}
# A default bundle holds all of some ops' kernels, and none of one whose kernels are the user's.
ROUTES = dict.fromkeys(CALLS, frozenset({"aot", "stock"})) | {
    "topk": {"aot", "jit", "stock"},
    "attention": {"aot", "jit", "stock"},
    "attention_backward": {"aot", "jit", "stock"},
    "multi_head_attention": {"aot", "jit", "stock"},
    "gated_delta_rule": {"aot", "jit", "stock"},
    "gated_delta_rule_backward": {"aot", "jit", "stock"},
    "gated_delta_step": {"aot", "jit", "stock"},
    "step_attention": {"aot", "jit", "stock"},
    "flex_attention": {"jit", "stock"},
    "flex_attention_backward": {"jit", "stock"},
}


def default_specs(archs, ops=None, *, for_bundle):
    unset = dict.fromkeys(("modules", "dtype_names", "workloads"))
    return select(op_names=ops, arch_names=archs, only_common=for_bundle, **unset).specs


@pytest.mark.parametrize("arch", TARGETS)
def test_a_default_bundle_is_a_part_of_what_prewarm_builds(arch):
    assert set(default_specs([arch], for_bundle=True)) < set(
        default_specs([arch], for_bundle=False)
    )


@pytest.mark.parametrize("name", CALLS)
def test_a_covered_call_is_eligible_for_jit_with_the_same_spec(cold, tmp_path, monkeypatch, name):
    ops, routes = registered_ops(), set()
    op, specs = ops[name], default_specs(list(ROUTED), list(CALLS), for_bundle=True)
    # Explaining loads no kernel, so these need no code.
    entries = [Entry(keys.key(op, spec), b"", True) for spec in specs if spec.op == name]
    write_bundle(tmp_path / "bundle", entries)
    monkeypatch.setenv("DSL_KERNELS_AOT_PATH", str(tmp_path / "bundle"))

    @settings(derandomize=True, deadline=None, max_examples=200)
    @given(CALLS[name], st.sampled_from(ROUTED))
    def check(call, arch):
        monkeypatch.setenv("DSL_KERNELS_DISABLE_AOT", "0")
        with_bundle = explain_call(op, call, arch)
        monkeypatch.setenv("DSL_KERNELS_DISABLE_AOT", "1")
        without = explain_call(op, call, arch)
        assert with_bundle.kernel == without.kernel
        assert without.route == with_bundle.route.replace("aot", "jit")
        routes.add(with_bundle.route)

    check()
    assert routes == ROUTES[name]


@pytest.mark.parametrize("name", CALLS)
def test_a_recorded_call_reads_back_as_itself(tmp_path_factory, name):
    path = tmp_path_factory.mktemp("workload") / "job.json"

    @settings(derandomize=True, deadline=None, max_examples=20)
    @given(CALLS[name])
    def check(call):
        path.unlink(missing_ok=True)
        add_calls(path, [(name, call)])
        assert read_calls(path, {name: registered_ops()[name].call}) == [(name, call)]

    check()


def test_every_built_in_op_is_covered_here():
    ops = registered_ops().values()
    assert {op.name for op in ops if op.builder.startswith("dsl_kernels.")} == set(CALLS)
