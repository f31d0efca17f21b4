"""Routing inside `torch.compile` and `torch.export`, through Inductor's CPU backend."""

import dataclasses
import json

import hostpair
import hostpair_compiled
import jobs
import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.functional import relu6
from torch.utils.checkpoint import checkpoint

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import switches
from dsl_kernels.runtime.graphs import inductor, sites, stand_ins

ONCE_EACH = {"clip": {"jit": 1}, "clip_backward": {"jit": 1}}
pytestmark = pytest.mark.usefixtures("fresh_compiler")


def model(x):
    return relu6(x)


def ramp(*shape, requires_grad=False):
    values = torch.linspace(-2, 9, torch.Size(shape).numel())
    return values.view(shape).clone().requires_grad_(requires_grad)


def calls():
    """The counts since the last look, without the zeros."""
    counted = cutedsl.stats(reset=True)["calls"]
    return {op: {route: n for route, n in each.items() if n} for op, each in counted.items()}


def reasons():
    return cutedsl.stats()["reasons"]["clip"]


def graphs():
    return counters["stats"]["unique_graphs"]


def check(function, x):
    result = function(x)
    assert torch.equal(result, x.clamp(0, 6))
    if x.requires_grad:
        (grad,) = torch.autograd.grad(result, x, torch.full_like(x, 2))
        assert torch.equal(grad, 2.0 * ((x > 0) & (x < 6)))


@pytest.mark.parametrize(
    "function",
    [
        model,
        lambda x: torch._C._nn.relu6(input=x),
        lambda x: torch.ops.aten.relu6(x),
        lambda x: torch.ops.aten.relu6.default(x),
    ],
)
def test_each_spelling_runs_both_kernels_with_no_graph_break(function):
    with cutedsl.enabled(strict=True):
        check(torch.compile(function, fullgraph=True), ramp(8, requires_grad=True))
    assert calls() == ONCE_EACH


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode):
    with cutedsl.enabled(), mode():
        check(torch.compile(model, fullgraph=True, mode="reduce-overhead"), ramp(8))
    assert calls() == {"clip": {"jit": 1}}


def test_a_function_follows_the_switch_with_one_graph_for_each_side():
    compiled, x = torch.compile(model, fullgraph=True), ramp(8)
    check(compiled, x)  # before routing was ever on
    for _ in range(2):
        with cutedsl.enabled():
            check(compiled, x)
            assert calls() == {"clip": {"jit": 1}}
            with cutedsl.disabled():
                check(compiled, x)
        with cutedsl.enabled(ops="topk"):
            check(compiled, x)
        check(compiled, x)
        assert calls() == {}
    assert graphs() == 2


def test_a_backward_that_holds_our_op_obeys_disabled():
    x = ramp(8, requires_grad=True)
    with cutedsl.enabled():
        result = torch.compile(model)(x)
        with cutedsl.disabled():
            result.backward(torch.ones(8))
    assert torch.equal(x.grad, ((x > 0) & (x < 6)).float())
    assert calls() == {"clip": {"jit": 1}}


def test_a_graph_with_no_call_of_ours_is_not_compiled_again():
    compiled = torch.compile(lambda x: x.t())
    compiled(ramp(2, 2))
    with cutedsl.enabled():
        compiled(ramp(2, 2))
    assert graphs() == 1


@pytest.mark.parametrize("function", [torch.topk, dsl_kernels.topk], ids=["torch", "direct"])
def test_cuda_graphs_are_captured_again_when_the_switch_moves(function):
    compiled = torch.compile(lambda x: function(x, 2), mode="reduce-overhead")
    for switch in cutedsl.enabled, cutedsl.disabled, cutedsl.enabled:
        with switch():
            compiled(ramp(8))
    assert graphs() == 2


def test_dynamic_sizes_take_one_graph_and_are_decided_as_they_come():
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with cutedsl.enabled():
        for n in 8, 100, hostpair.LARGEST_BACKWARD + 1:
            check(compiled, ramp(n, requires_grad=True))
    assert calls() == {"clip": {"jit": 3}, "clip_backward": {"jit": 2, "stock": 1}}
    assert graphs() == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_routed_and_recomputed(reentrant):
    def twice(x):
        return checkpoint(lambda x: relu6(relu6(x)), x, use_reentrant=reentrant)

    with cutedsl.enabled(strict=True):
        check(torch.compile(twice, fullgraph=True), ramp(8, requires_grad=True))
    assert calls() == {"clip": {"jit": 3}, "clip_backward": {"jit": 2}}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("is_on_first", [False, True])
def test_a_checkpoint_around_compiled_code_recomputes_with_the_graph_of_its_first_pass(
    monkeypatch, is_on_first, reentrant
):
    # A reentrant checkpoint saves nothing, so only random numbers could tell the graphs apart.
    monkeypatch.setattr(switches.router_of(hostpair.FORWARD), "is_random", lambda x: reentrant)
    compiled, x = torch.compile(model, fullgraph=True), ramp(8, requires_grad=True)
    with cutedsl.enabled(ops=None if is_on_first else []):
        result = checkpoint(compiled, x, use_reentrant=reentrant)
    with cutedsl.enabled(ops=[] if is_on_first else None):
        result.backward(torch.ones(8))
    assert torch.equal(x.grad, ((x > 0) & (x < 6)).float())
    assert calls() == ({"clip": {"jit": 2}, "clip_backward": {"jit": 1}} if is_on_first else {})


def test_the_result_has_the_layout_that_the_rest_of_the_graph_was_traced_with(monkeypatch):
    stand_in = stand_ins.of(hostpair.FORWARD)
    transposing = dataclasses.replace(
        stand_in.declared, function=lambda x: hostpair_compiled.clip(x.t()).t()
    )
    monkeypatch.setattr(stand_in, "declared", transposing)
    monkeypatch.setattr(stand_in, "_version", "transposing")
    with cutedsl.enabled():
        result = torch.compile(lambda x: relu6(x).view(-1), fullgraph=True)(ramp(4, 6))
    assert torch.equal(result, ramp(24).clamp(0, 6)) and "clip" in calls()


def test_each_decline_is_counted_on_each_run_with_its_reason():
    def declined(wide, fused, large):
        return relu6(wide), relu6(fused), relu6(large), torch.vmap(relu6)(fused)

    inputs = [ramp(8).double(), ramp(hostpair_compiled.FUSES_AS_FAST)]
    inputs.append(ramp(hostpair.LARGEST_BACKWARD + 1, requires_grad=True))
    compiled = torch.compile(declined, fullgraph=True)
    with cutedsl.enabled(strict=True):
        compiled(*inputs)
        results = compiled(*inputs)
    assert all(map(torch.equal, results, declined(*inputs)))
    assert reasons() == {
        f"needs 1 to {hostpair.LARGEST} elements of float32": 2,
        "fused": 2,
        f"for the backward, needs 1 to {hostpair.LARGEST_BACKWARD} elements of float32": 2,
        sites.UNUSUAL.reason: 2,
    }


def test_an_op_can_decline_a_whole_graph_or_meet_a_size_that_depends_on_data():
    with cutedsl.enabled(), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.compile(lambda x: (relu6(x), x.cumsum(0)), fullgraph=True)(ramp(8))
        torch.compile(lambda x: relu6(x.unique()), fullgraph=True)(ramp(8))
    assert reasons() == {"the graph has a cumsum": 1, sites.UNKNOWN_SIZE.reason: 1}


def test_a_kernel_that_may_not_be_compiled_leaves_the_call_to_inductor(cold):
    compiled = torch.compile(model)
    with cutedsl.enabled(compile="never"):
        check(compiled, ramp(8))
    assert calls() == {"clip": {"stock": 1}}
    with cutedsl.enabled():
        check(compiled, ramp(8))
    assert calls() == {"clip": {"jit": 1}}


@pytest.mark.parametrize("field", ["function", "decline"])
def test_a_bug_in_the_declaration_costs_one_warning(monkeypatch, warned, field):
    stand_in = stand_ins.of(hostpair.FORWARD)
    broken = dataclasses.replace(stand_in.declared, **{field: lambda *_: {}["oops"]})
    monkeypatch.setattr(stand_in, "declared", broken)
    monkeypatch.setattr(stand_in, "_version", "broken")
    with cutedsl.enabled():
        check(torch.compile(model, fullgraph=True), ramp(8))
    (warning,) = warned()
    assert "oops" in warning


def test_a_pytorch_without_one_of_dynamos_names_compiles_the_graph_as_it_is(monkeypatch, warned):
    look_up = compat.look_up
    monkeypatch.setattr(compat, "tracing", compat._Tracing)
    monkeypatch.setattr(compat, "look_up", lambda path: look_up(path.replace("Attr", "Gone")))
    with cutedsl.enabled():
        check(torch.compile(model, fullgraph=True), ramp(8))
    (warning,) = warned()
    assert "GoneSource" in warning and calls() == {}


def test_code_that_is_saved_for_other_processes_stays_portable():
    with cutedsl.enabled(), torch._functorch.config.patch(bundled_autograd_cache=True):
        check(torch.compile(model, fullgraph=True), ramp(8))
    assert reasons() == {inductor.PRECOMPILED.reason: 1}


@pytest.mark.parametrize("switch", [cutedsl.enabled, lambda: cutedsl.enabled(ops=[])])
def test_recording_sees_the_sizes_of_each_run_with_routing_on_or_off(tmp_path, switch):
    compiled, file = torch.compile(model, dynamic=True), tmp_path / "job.json"
    with switch(), cutedsl.record(file):
        compiled(ramp(8))
        compiled(ramp(9))
        with cutedsl.disabled():
            compiled(ramp(10))
    assert [call["n"] for call in json.loads(file.read_text())["calls"]] == [8, 9]


def test_a_users_own_passes_still_run_and_see_our_op():
    seen = []
    options = {
        "pre_grad_custom_pass": lambda graph: seen.append("pre"),
        "post_grad_custom_post_pass": lambda graph: seen.append(str(graph)),
    }
    with cutedsl.enabled(), torch._inductor.config.patch(options):
        check(torch.compile(model), ramp(8))
    assert seen[0] == "pre" and "hostpair.clip" in seen[1]


class Model(torch.nn.Module):
    def forward(self, x):
        return relu6(x) + relu6(x.double()).float()


@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_aten_ops_unless_asked_for_ours(strict, tmp_path):
    sizes = [{0: torch.export.Dim("n")}]
    with cutedsl.enabled():
        portable = torch.export.export(Model(), (ramp(8),), dynamic_shapes=sizes, strict=strict)
    torch.export.save(cutedsl.route_exported(portable), tmp_path / "routed.pt2")
    routed = torch.export.load(tmp_path / "routed.pt2")
    assert "hostpair" not in str(portable.graph) and "stand_ins" not in str(portable.graph)
    assert str(routed.graph).count("hostpair.clip") == 1 and "stand_ins" not in str(routed.graph)
    assert torch.equal(routed.module()(ramp(20)), 2 * ramp(20).clamp(0, 6))
    assert calls() == {"clip": {"jit": 1}}


PROCESS = """
    import json, sys, torch
    from torch._dynamo.utils import counters

    torch._inductor.config.cpp.vec_isa_ok = False
    compiled = torch.compile(lambda x: torch.nn.functional.relu6(x), fullgraph=True)

    def step():
        x = torch.linspace(-2, 9, 8).requires_grad_()
        compiled(x).backward(torch.ones(8))
        assert torch.equal(x.grad, ((x > 0) & (x < 6)).float())

    def report(**facts):
        print(json.dumps({"hits": counters["aot_autograd"]["autograd_cache_hit"], **facts}))

    if sys.argv[1] == "stock":
        step()
        report(imported="dsl_kernels" in sys.modules)
    import hostpair
    from dsl_kernels import cutedsl

    cutedsl.enable()
    for _ in range(2):
        step()
        stats = cutedsl.stats(reset=True)
        report(ops=sorted(stats["calls"]), too_early=stats["compiled_too_early"])
        torch.compiler.reset()
"""


def test_processes_share_the_disk_caches_and_each_gets_its_own_graph(tmp_path):
    def run(first):
        script = jobs.script(PROCESS, preamble="")
        return jobs.finish(
            jobs.start("-c", script, first, TORCHINDUCTOR_CACHE_DIR=tmp_path)
        ).reports

    routed = {"ops": ["clip", "clip_backward"], "too_early": 0}
    assert run("routed") == [{"hits": 0, **routed}, {"hits": 1, **routed}]
    # Stock does not get the routed graph. Ours, asked for later, still comes from the disk.
    expected = [{"imported": False}, {"ops": [], "too_early": 1}, routed]
    for hits in [0, 0, 1], [1, 1, 2]:
        assert run("stock") == [{"hits": n, **each} for n, each in zip(hits, expected, strict=True)]
