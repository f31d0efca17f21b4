"""Tracers, transforms and subclasses give right results with routing on."""

import dataclasses

import hostop
import jobs
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

import dsl_kernels
from dsl_kernels import Decline, cutedsl
from dsl_kernels.runtime.dispatch import hooks, switches, tensors

pytestmark = pytest.mark.usefixtures("each_hook")

bare = dsl_kernels.direct(hostop.OP)


@torch.library.custom_op("dsl_kernels_tests::shrink", mutates_args=())
def custom_op(x: torch.Tensor) -> torch.Tensor:
    return bare(x)


custom_op.register_fake(lambda x: torch.empty_like(x))
custom_op.register_autograd(
    lambda ctx, grad: grad * (ctx.saved_tensors[0] != 0),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)
traceable = dsl_kernels.direct(hostop.OP, traced=custom_op)

X = torch.linspace(-2, 2, 8)
KEPT = (X.abs() > 0.5).float()
Y = X * KEPT
SAMPLE = torch.zeros(8)


@pytest.fixture(params=["hook", "bare", "traceable"])
def function(request, warned):
    """Each way to call an op, with routing on. None may warn."""
    with cutedsl.enabled(strict=True):
        yield {"hook": torch.hardshrink, "bare": bare, "traceable": traceable}[request.param]
    assert warned() == []


def launches():
    return cutedsl.stats(reset=True)["calls"].get("shrink", {}).get("jit", 0)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x * 1) + 0


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compile_with_a_full_graph(function, backend):
    torch.compiler.reset()
    compiled = torch.compile(Module(function), fullgraph=True, backend=backend, dynamic=True)
    x = X.clone().requires_grad_()
    y = compiled(x)
    y.sum().backward()
    assert torch.equal(y, Y)
    assert torch.equal(x.grad, KEPT)
    launches()
    assert torch.equal(compiled(x), Y)
    # AOTAutograd decomposes hardshrink, so there only the custom op keeps the call.
    assert launches() == (backend == "eager" or function is traceable)


def test_compile_does_not_trace_the_hook_after_a_graph_break():
    graphs = []

    @torch.compiler.disable(recursive=False)
    def eager(x):
        return torch.hardshrink(x)

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def model(x):
        return eager(x)

    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with cutedsl.enabled(strict=True):
        assert torch.equal(model(X), Y)
    assert (launches(), graphs) == (1, [])
    assert torch._dynamo.utils.counters["frames"]["total"] <= 2  # model and eager


@pytest.mark.parametrize(
    "trace",
    [
        lambda module: torch.export.export(module, (SAMPLE,), strict=False).module(),
        lambda module: torch.export.export(module, (SAMPLE,), strict=True).module(),
        lambda module: make_fx(module)(SAMPLE),
        lambda module: make_fx(module, pre_dispatch=True)(SAMPLE),
        pytest.param(
            lambda module: torch.jit.trace(module, SAMPLE),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="2.16 dropped it"),
        ),
    ],
    ids=["export", "strict export", "make_fx", "pre-dispatch", "jit.trace"],
)
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_traced_program_holds_the_call_and_runs_the_kernel(function, trace):
    program = trace(Module(function))
    launches()
    assert torch.equal(program(X), Y)
    assert launches() == 1


@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:There is a performance drop")
def test_function_transforms(function):
    assert torch.equal(torch.vmap(function)(X.view(2, 4)), Y.view(2, 4))
    assert torch.equal(torch.func.grad(lambda x: function(x).sum())(X), KEPT)
    assert torch.equal(torch.func.jvp(function, (X,), (torch.ones(8),))[1], KEPT)
    assert torch.equal(torch.func.functionalize(function)(X), Y)
    with forward_ad.dual_level():
        dual = function(forward_ad.make_dual(X, torch.ones(8)))
        assert torch.equal(forward_ad.unpack_dual(dual).tangent, KEPT)


def test_a_transform_inside_compile(function):
    torch.compiler.reset()
    gradient = torch.func.grad(lambda x: function(x).sum())
    assert torch.equal(torch.compile(gradient, fullgraph=True, backend="aot_eager")(X), KEPT)


def test_gradients_flow_and_the_kernel_runs(function):
    x = torch.nn.Parameter(X.clone())
    function(x).sum().backward()
    assert torch.equal(x.grad, KEPT)
    assert launches() == 1


class Tagged(torch.Tensor):
    pass


def test_subclasses_keep_their_type(function):
    tagged, pair = function(X.as_subclass(Tagged)), function(TwoTensor(X, -X))
    assert type(tagged) is Tagged
    assert torch.equal(tagged, Y)
    assert torch.equal(pair.a, Y)
    assert torch.equal(pair.b, -Y)


def test_tensors_whose_memory_is_not_their_value(function):
    assert torch.equal(function(torch._neg_view(X)), -Y)
    assert torch.equal(function(torch._efficientzerotensor(8)), torch.zeros(8))


def test_meta_and_fake_tensors_launch_nothing(function):
    assert function(X.to("meta")).shape == (8,)
    with torch._subclasses.FakeTensorMode() as mode:
        assert function(mode.from_tensor(X)).shape == (8,)
    assert launches() == 0


def test_a_custom_op_around_a_direct_function_passes_opcheck():
    results = torch.library.opcheck(custom_op, (X.clone().requires_grad_(),))
    assert set(results.values()) == {"SUCCESS"}
    assert launches() > 0


def test_a_hook_above_the_cuda_backend_takes_only_plain_cuda_calls():
    """A fake tensor has a real one's keys, and those that lead to Python."""
    key, is_plain = torch._C.DispatchKey, tensors.plain_dispatch_to("CUDA")
    with torch._subclasses.FakeTensorMode():
        fake = torch._C._dispatch_keys(torch.empty(1, device="cuda"))
    cuda = fake.remove(key.Python).remove(key.PythonTLSSnapshot).add(key.BackendSelect)
    cpu = torch._C._dispatch_keys(X)
    assert is_plain(cuda) and is_plain(cuda | cpu)
    assert not any(map(is_plain, (fake, cpu, cuda.add(key.Negative), cuda.add(key.SparseCUDA))))


def test_a_hooked_composite_op_keeps_its_gradient_and_is_still_decomposed():
    code = """
        import dataclasses
        import torch.nn.functional as F
        from torch.fx.experimental.proxy_tensor import make_fx

        class Attend(torch.nn.Module):
            def forward(self, x):
                return F.scaled_dot_product_attention(x, x, x)

        def observe():
            x = torch.linspace(-1, 1, 32).view(1, 1, 4, 8)
            graphs = [torch.export.export(Attend(), (x,)).run_decompositions().graph]
            with torch.inference_mode():
                graphs.append(make_fx(Attend(), tracing_mode="fake")(x).graph)
                values = torch.compile(Attend(), backend="aot_eager", fullgraph=True)(x)
                assert torch.equal(Attend()(x), values)
                assert Attend()(x.to("meta")).shape == x.shape
            torch.compiler.reset()
            (gradient,) = torch.autograd.grad(Attend()(x.requires_grad_()).sum(), x)
            targets = [[str(node.target) for node in graph.nodes] for graph in graphs]
            return targets, values.tolist(), gradient.tolist()

        before = observe()
        look = lambda *_, **__: dsl_kernels.Decline("just looking")
        sdpa = ("aten::scaled_dot_product_attention",)
        op = dataclasses.replace(hostop.OP, name="a", overrides=sdpa, describe=look)
        dsl_kernels.register(op)
        with cutedsl.enabled():
            assert observe() == before
        report()
    """
    # The built-in op hooks the same place, for CUDA, and must let these calls by.
    assert jobs.run(code).report["calls"] == {"a": {"aot": 0, "jit": 0, "stock": 1}}


def test_a_composite_op_hooked_above_autograd(scratch_registry, monkeypatch):
    """`F.selu` stands for one here. It is declined, to show which calls the op gets to see."""
    seen = []
    op = dataclasses.replace(
        hostop.OP,
        name="composite",
        overrides=("aten::selu",),
        dispatch_keys=("CPU", "AutogradCPU"),
        describe=lambda x: seen.append(len(x)) or Decline("just looking"),
    )
    x = torch.ones(2, requires_grad=True)
    (expected,) = torch.autograd.grad(F.selu(x).sum(), x)
    monkeypatch.setattr(hooks, "_hooks", dict(hooks._hooks))
    switches.router_of(op)
    try:
        with cutedsl.enabled():
            assert torch.equal(torch.autograd.grad(F.selu(x).sum(), x)[0], expected)
            with torch.inference_mode():
                F.selu(torch.ones(3))
            make_fx(lambda x: F.selu(x), tracing_mode="fake")(torch.ones(4))
            F.selu(TwoTensor(torch.ones(5), torch.ones(5)))
            with forward_ad.dual_level():
                dual = F.selu(forward_ad.make_dual(torch.ones(6), torch.ones(6)))
                assert forward_ad.unpack_dual(dual).tangent is not None
            assert (F.selu(torch._neg_view(torch.ones(7))) < 0).all()
            assert not F.selu(torch._efficientzerotensor(8)).any()
            F.selu(torch.ones(9, device="meta"))
    finally:
        for key in op.dispatch_keys:
            hooks._hooks["aten::selu", key]._detach()
    assert seen == [2, 3]
