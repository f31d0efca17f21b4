"""Exported programs, loaded by a process that has nothing but a bundle."""

import contextlib
import itertools
import json
from dataclasses import asdict

import jobs
import pytest
import torch
from attention_cases import H100, LONG, assert_accurate
from torch.nn.functional import scaled_dot_product_attention as sdpa

from dsl_kernels import Spec, cutedsl
from dsl_kernels.ops.attention.accuracy import masking
from dsl_kernels.policy.attention import AttentionCall, decide

SLOTS, WINDOW = 1500, 750
STARTS = (0, 100, 374, 750, 812, 1000, 1496)


def no_mask(queries, keys):
    return None


def all_true(queries, keys):
    return (queries >= 0) & (keys >= 0)


def first_half(queries, keys):
    return (queries >= 0) & (keys < 100)


def ring_buffer(queries, slots):
    newest = queries[-1]
    held = newest - (newest - slots) % SLOTS
    return (held >= 0) & (held <= queries) & (held > queries - WINDOW)


def call_of(q_len, kv_len, head_dim, mask_dtype="bool"):
    return AttentionCall(
        batch=2, heads=4, q_len=q_len, kv_len=kv_len, head_dim=head_dim, mask_dtype=mask_dtype
    )


CALLS = {
    no_mask: call_of(LONG, LONG, 64, None),
    all_true: call_of(LONG, LONG, 64),
    ring_buffer: call_of(4, SLOTS, 64),
    first_half: call_of(64, 200, 80),
}
CASES = list(itertools.product(CALLS, ["tokens_first", "heads_first"], ["off", "on"]))

LOAD_AND_RUN = """
    from pathlib import Path
    from profiling import kernel_names

    folder = Path(os.environ["PROGRAMS"])
    for path in folder.glob("*.pt2"):
        module, outputs = torch.export.load(path).module(), []
        inputs = torch.load(path.with_suffix(".inputs"))
        cutedsl.stats(reset=True)
        with cutedsl.enabled(strict=True):
            run = lambda: outputs.extend(module(*each) for each in inputs)
            kernels = kernel_names(run) if inputs[0][0].is_cuda else run()
        torch.save(outputs, path.with_suffix(".outputs"))
        report(name=path.stem, kernels=kernels)
"""


class Attention(torch.nn.Module):
    def __init__(self, visible):
        super().__init__()
        self.visible = visible

    def mask(self, q, k, start):
        queries, keys = (torch.arange(each.shape[2], device=q.device) for each in (q, k))
        return self.visible(start + queries[:, None], keys)

    def forward(self, q, k, v, start):
        result = sdpa(q, k, v, self.mask(q, k, start))
        return result, flat_view(result)


def flat_view(result):
    """Export keeps just one of these branches, whose view fails on any other layout."""
    return (result if result.is_contiguous() else result.transpose(1, 2)).view(-1)


def name_of(case):
    visible, layout, routing = case
    return f"{visible.__name__}-{layout}-{routing}"


def inputs_for(visible, layout, device):
    call = CALLS[visible]
    operands = [
        torch.randn(call.batch, length, call.heads, call.head_dim).to(device, torch.bfloat16)
        for length in (call.q_len, call.kv_len, call.kv_len)
    ]
    operands = [each.transpose(1, 2) for each in operands]
    if layout == "heads_first":
        operands = [each.contiguous() for each in operands]
    starts = STARTS if visible is ring_buffer else [0]
    return [(*operands, torch.tensor(start, device=device)) for start in starts]


def build_bundle(folder):
    calls = [{"op": "attention", **asdict(call)} for call in CALLS.values()]
    workload, bundle = folder / "workload.json", folder / "bundle"
    workload.write_text(json.dumps({"version": 1, "calls": calls}))
    command = "-m dsl_kernels aot build --arch sm_90 --workload"
    jobs.finish(jobs.start(*command.split(), workload, "--out", bundle, CUDA_VISIBLE_DEVICES=""))
    return bundle


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def runs(device, tmp_path_factory):
    """For each case: its program, its inputs, and the new process's outputs and report."""
    torch.manual_seed(0)
    folder, exported = tmp_path_factory.mktemp("programs"), {}
    for case in sorted(CASES, key=lambda case: case[2]):  # "off" first, before hooks are in
        visible, layout, routing = case
        name, inputs = name_of(case), inputs_for(visible, layout, device)
        with cutedsl.enabled() if routing == "on" else contextlib.nullcontext():
            program = torch.export.export(Attention(visible), inputs[0])
        torch.export.save(program, folder / f"{name}.pt2")
        torch.save(inputs, folder / f"{name}.inputs")
        exported[name] = program, inputs

    result = jobs.run(
        LOAD_AND_RUN,
        PROGRAMS=folder,
        DSL_KERNELS_AOT_PATH=build_bundle(folder) if device == "cuda" else "",
        DSL_KERNELS_DISABLE_JIT=1,
        DSL_KERNELS_CACHE_DIR=folder / "no-cache",
    )
    reports = {report["name"]: report for report in result.reports}
    return {
        name: (*exported[name], torch.load(folder / f"{name}.outputs"), reports[name])
        for name in exported
    }


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_a_loaded_program_gives_right_values_in_its_recorded_layout(case, device, runs):
    program, inputs, outputs, report = runs[name_of(case)]
    [node] = program.graph.find_nodes(
        op="call_function", target=torch.ops.aten.scaled_dot_product_attention.default
    )
    for (q, k, v, start), (result, flat) in zip(inputs, outputs, strict=True):
        assert_accurate(result, q, k, v, masking(Attention(case[0]).mask(q, k, start)))
        assert result.stride() == node.meta["val"].stride()
        assert torch.equal(flat, flat_view(result))

    assert not report["imported_compiler"] and not report["compiles"]
    if device == "cuda":
        routed = isinstance(decide(CALLS[case[0]], H100), Spec)
        expected = {"aot": 0, "jit": 0, "stock": 0} | {"aot" if routed else "stock": len(inputs)}
        assert report["calls"] == {"attention": expected}, report["reasons"]
        assert any("dsl_kernels_Attention" in name for name in report["kernels"]) == routed


def test_hooks_leave_decompositions_as_they_were():
    """In a new process, since hooks stay. Fake tensors take CUDA's path with no GPU."""
    code = """
        from torch._subclasses import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx

        class Attention(torch.nn.Module):
            def forward(self, x):
                return torch.nn.functional.scaled_dot_product_attention(x, x, x)

        def graphs():
            with FakeTensorMode():
                x = torch.empty(2, 4, 16, 64, dtype=torch.bfloat16, device="cuda")
            decomposed = torch.export.export(Attention(), (x,)).run_decompositions()
            with torch.inference_mode():
                traced = make_fx(Attention(), tracing_mode="fake")(x)
            return [[str(n.target) for n in each.graph.nodes] for each in (decomposed, traced)]

        before = graphs()
        with cutedsl.enabled():
            report(before=before, after=graphs())
    """
    report = jobs.run(code).report
    assert report["after"] == report["before"]
