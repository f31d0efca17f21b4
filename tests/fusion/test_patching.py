"""A fused model is still the model that it was, to everything but the clock."""

import copy
import gc
import inspect
import io
import pickle
import weakref
from types import SimpleNamespace

import fusion_cases
import pytest
import torch
from fusion_cases import WIDTH, Block, Mlp, Norm, assert_like_original, passes, tokens, widened_loss
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsl_kernels
from dsl_kernels import cutedsl


@pytest.fixture
def model(device, launches):
    model = Block().to(device)
    dsl_kernels.fuse(model)
    return model


def attributes(model):
    return [set(vars(module)) for module in model.modules()]


def test_the_report_groups_the_layers():
    model = Block().to("meta")
    model.mlp.act = nn.ReLU()
    report = dsl_kernels.fuse(model)
    assert [layer.name for layer in report.fused] == ["first", "mixer", "mixer", "second"]
    assert str(report).splitlines() == [
        "fused 2 x Norm: RMS norm (weight)",
        "fused 1 x Mixer: attention (plain)",
        "fused 1 x turn: rotary embedding (halves)",
        "left 1 x Mlp (mlp): like gated activation, but it also uses relu",
    ]


def test_only_a_module_can_be_fused():
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, not function"):
        dsl_kernels.fuse(tokens)


def test_fusing_twice_is_harmless_and_is_undone_at_once(device, launches):
    model, x = Block().to(device), tokens(device)
    before, expected, state = attributes(model), model(x), torch.get_rng_state()
    assert dsl_kernels.fuse(model) == dsl_kernels.fuse(model)
    assert_like_original(model, x)
    assert launches() == Block.LAUNCHES and torch.equal(torch.get_rng_state(), state)
    dsl_kernels.unfuse(model)
    assert torch.equal(model(x), expected)
    assert (attributes(model), launches()) == (before, {})


def test_other_models_and_copies_are_not_fused(model, device, launches):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    assert b"dsl_kernels" not in pickle.dumps(model)
    for other in Block().to(device), copy.deepcopy(model), torch.load(file, weights_only=False):
        other(tokens(device))
        assert (attributes(other), launches()) == (attributes(Block()), {})
    assert "forward" not in vars(model.first._replicate_for_data_parallel())
    assert type(model.first) is Norm and model.state_dict().keys() == Block().state_dict().keys()
    assert list(inspect.signature(model.mlp.forward).parameters) == ["x"]


def test_a_deleted_model_is_freed_with_no_collection(device, launches):
    model = Block().to(device)
    dsl_kernels.fuse(model)
    model(tokens(device))
    gc.collect()
    weights = [weakref.ref(each) for each in model.parameters()]
    del model
    assert not any(each() is not None for each in weights)


def test_on_the_cpu_the_original_runs():
    model, x = Block(), tokens("cpu")
    expected = model(x)
    dsl_kernels.fuse(model)
    assert torch.equal(model(x), expected) and not cutedsl.stats()["calls"]


def test_under_disabled_the_original_runs(model, device, launches):
    x = tokens(device)
    with cutedsl.disabled():
        assert_like_original(model, x, tolerance=0)
    assert launches() == {}


def test_later_changes_are_followed(model, device, launches, monkeypatch):
    x = tokens(device)
    for change in (
        lambda: setattr(model.first, "eps", 0.5),
        lambda: setattr(model.first, "weight", nn.Parameter(torch.randn(WIDTH, device=device))),
        lambda: setattr(model.mlp, "act", nn.GELU()),
        lambda: setattr(model.mlp.act, "approximate", "tanh"),
    ):
        change()
        assert_like_original(model, x)
        assert launches() == Block.LAUNCHES
    assert_like_original(model.bfloat16(), tokens(device, torch.bfloat16), 0.03)
    assert launches() == Block.LAUNCHES
    assert_like_original(model.double(), tokens(device, torch.float64), 0)

    model.mlp.act = nn.ReLU()
    monkeypatch.setattr(fusion_cases, "turn", lambda x, cos, sin: x)
    monkeypatch.setattr(Norm, "forward", lambda self, x: x * self.weight)
    assert_like_original(model.float(), x, 0)
    assert launches() == {}


def test_each_hook_runs_once_with_real_tensors(model, device, launches):
    seen, x = [], tokens(device)

    def watch(modules):
        for module in modules:
            module.register_forward_hook(lambda module, _, out: seen.append((module, out.shape[0])))

    for watched, gated in (
        ([m for m in model.modules() if m is not model.mlp.act], 1),
        (
            [model.mlp.act],
            0,
        ),
    ):
        watch(watched)
        seen.clear()
        model(x)
        assert len(seen) == len(set(seen)) and set(seen) >= {(module, 2) for module in watched}
        assert launches().get("gated", 0) == gated


def test_a_projection_that_surprises_is_not_run_twice(device, launches):
    model, calls = Mlp().to(device), []
    dsl_kernels.fuse(model)
    model.gate.register_forward_hook(lambda _, __, out: calls.append(1) or out.bfloat16())
    assert_like_original(model, tokens(device), 0)
    assert (len(calls), launches()) == (2, {})  # The model's call, and its copy's.


def test_a_wrapper_of_forward_is_kept(device, launches):
    wrapped, hidden = Norm().to(device), Norm()
    wrapped.inner, inner = wrapped.forward, hidden.forward
    wrapped.forward, hidden.forward = (lambda x: 2 * wrapped.inner(x)), (lambda x: inner(x))
    x = tokens(device)
    expected = wrapped(x)
    report = dsl_kernels.fuse(nn.Sequential(wrapped, hidden))
    torch.testing.assert_close(wrapped(x), expected)
    assert launches() == {"norm": 1}
    assert report.near_misses[0].detail == "other code has replaced its forward"


def test_unfusing_reaches_a_patch_that_a_wrapper_has_kept(model, device, launches):
    inner = model.first.forward
    model.first.forward = lambda x: inner(x)
    model(tokens(device))
    assert launches() == Block.LAUNCHES
    dsl_kernels.unfuse(model)
    model(tokens(device))
    assert launches() == {}


def test_the_report_names_a_hooked_activation():
    model = Mlp()
    model.act.register_forward_hook(lambda *_: None)
    assert dsl_kernels.fuse(model).near_misses[0].detail == "its act has a hook or a wrapper"


class Delegator(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = SimpleNamespace(loss=widened_loss)

    @property
    def loss(self):
        return self.config.loss

    @loss.setter
    def loss(self, function):
        self.config.loss = function

    def forward(self, logits, labels):
        return self.loss(logits, labels)


def test_a_loss_that_is_kept_outside_the_module_is_left_alone():
    model = Delegator()
    assert not dsl_kernels.fuse(model).fused and model.config.loss is widened_loss


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_gives_the_same_gradients(model, device, launches, use_reentrant):
    x, gradients = tokens(device), []
    for each in model, copy.deepcopy(model):
        checkpoint(each, x, use_reentrant=use_reentrant).square().sum().backward()
        gradients.append([p.grad for p in each.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert launches() == {name: 2 * count for name, count in Block.LAUNCHES.items()}


@pytest.mark.gpu
@pytest.mark.parametrize("is_off_first", [False, True])
def test_a_switch_may_turn_between_a_checkpoints_passes(is_off_first, profile):
    rules = {op: ["bytes > 0"] for op in ("general_rms_norm", "gated_activation")}
    profile(rotary_embedding=[], **rules)
    model, x = Block().cuda(), tokens("cuda")
    expected = torch.autograd.grad(model(x).square().sum(), x)
    dsl_kernels.fuse(model)
    switches = cutedsl.enabled(ops="topk"), cutedsl.disabled()
    with switches[is_off_first]:
        loss = checkpoint(model, x, use_reentrant=False).square().sum()
    with switches[not is_off_first]:
        torch.testing.assert_close(torch.autograd.grad(loss, x), expected, rtol=1e-3, atol=1e-3)
    assert bool(cutedsl.stats()["calls"]["gated_activation"]["jit"]) != is_off_first


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_leaves_its_input_alone(model, device, launches, mode):
    x = tokens(device)
    before = x.clone()
    with mode():
        torch.testing.assert_close(model(x), copy.deepcopy(model)(x), rtol=1e-4, atol=1e-4)
    assert launches() == Block.LAUNCHES and torch.equal(x, before)


def test_autocast_gives_the_same_dtypes(model, device, launches):
    with torch.autocast(device, torch.bfloat16):
        for part in model.first, model.mixer, model.mlp:
            assert_like_original(part, tokens(device), 0.03)
    assert launches() == {"norm": 1, "rotary": 2, "gated": 1}


def test_transforms_and_tracers_see_the_original(model, device, launches):
    x = tokens(device).detach()
    expected = copy.deepcopy(model)(x)
    torch.testing.assert_close(torch.vmap(model)(x[None])[0], expected)
    torch.testing.assert_close(torch.fx.symbolic_trace(nn.Sequential(model.mlp))(x).shape, x.shape)
    for strict in False, True:
        program = torch.export.export(model, (x,), strict=strict)
        assert program.state_dict.keys() == model.state_dict().keys()
        torch.testing.assert_close(program.module()(x), expected)
        torch.export.export(model.first, (x,), strict=strict)
    assert launches() == {}


def test_the_compiler_gets_the_graph_that_it_always_got(device, launches, fresh_compiler):
    graphs, x = [], tokens(device)

    def backend(module, inputs):
        graphs.append(
            [(node.op, str(node.target)) for node in module.graph.nodes if node.op != "placeholder"]
        )
        return module

    torch.compile(Block().to(device), backend=backend, fullgraph=True)(x)
    torch.compiler.reset()
    blocks = nn.ModuleList(Block().to(device) for _ in range(3))
    dsl_kernels.fuse(blocks)
    for block in blocks:
        passes(torch.compile(block, backend=backend, fullgraph=True), x)
    assert (graphs[1:], launches()) == (graphs[:1], {})


@pytest.mark.gpu
def test_a_cuda_graph_may_hold_a_first_call():
    model, x, graph = Block().cuda(), tokens("cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        expected = model(x)
        dsl_kernels.fuse(model)
        model(x[:1])  # This loads the kernels, and leaves the trace for other sizes to be made.
        with torch.cuda.graph(graph):
            out = model(x)
    graph.replay()
    torch.testing.assert_close(out, expected, rtol=1e-4, atol=1e-4)
    assert cutedsl.stats()["calls"]["gated_activation"]["jit"] == 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [Norm, Mlp])
def test_a_layers_error_is_no_greater_than_the_originals(kind, dtype):
    model, x = kind().to("cuda", dtype), tokens("cuda", dtype, (8, 300, WIDTH))
    exact, theirs = passes(copy.deepcopy(model).double(), x.double()), passes(model, x)
    dsl_kernels.fuse(model)
    for our, their, right in zip(passes(model, x)[:3], theirs, exact, strict=False):
        assert (our - right).norm() <= (their - right).norm()
    assert all(routes["jit"] for routes in cutedsl.stats()["calls"].values())
