"""The things that scripts do to modules, on fused ones and on those that wait to be fused."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from fusion_cases import (
    WIDTH,
    Block,
    Mlp,
    Norm,
    assert_like_original,
    rms,
    tokens,
    turn,
    widened_loss,
)
from torch import nn

import dsl_kernels

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)


@pytest.fixture(params=["fuse", "run --fuse", "run --fuse, after a call"])
def build(request, device, launches):
    """A function that makes a module, and fuses it in one of the ways."""
    if request.param != "fuse":
        request.getfixturevalue("every_model")

    def build(kind):
        model = kind().to(device)
        if request.param == "fuse":
            dsl_kernels.fuse(model)
        if request.param != "run --fuse":
            model(tokens(device))
        launches()
        return model

    return build


class Turner(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = Norm(), Mlp()
        self.register_buffer("angles", torch.randn(WIDTH // 2))

    def forward(self, x):
        return turn(self.mlp(self.norm(x)), self.angles.cos(), self.angles.sin())


def enclosed():
    def gate(x):
        return F.silu(x)

    class Enclosed(Mlp):
        def forward(self, x):
            return self.down(gate(self.gate(x)) * self.up(x))

    return Enclosed()


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.parametrize("kind", [Turner, Norm, enclosed])
def test_torchscript_compiles_the_original(kind, build, device, launches):
    model, x = build(kind), tokens(device)
    expected = copy.deepcopy(model)(x)
    for compiled in torch.jit.script(model), torch.jit.trace(model, x, check_trace=False):
        torch.testing.assert_close(compiled(x), expected)
    assert launches() == {}
    assert_like_original(model, x)
    assert launches()


def test_forward_is_a_method_of_the_module(build, device, launches):
    model, x = build(Mlp), tokens(device)
    forward, expected = model.forward, copy.deepcopy(model)(x)
    assert forward.__self__ is model and vars(model).keys() == vars(Mlp()).keys()
    del model
    gc.collect()
    torch.testing.assert_close(forward(x), expected)
    assert launches() == {"gated": 1}


@pytest.mark.parametrize("share", [dict, lambda state: state])
def test_a_copy_of_the_dictionary_runs_its_own_weights(share, build, device, launches):
    model, x = build(Norm), tokens(device)
    other = Norm.__new__(Norm)
    other.__dict__ = share(vars(model))
    other._parameters = {"weight": nn.Parameter(torch.zeros(WIDTH, device=device))}
    assert not other(x).any() and not copy.copy(other)(x).any()


def test_a_model_is_freed_and_its_class_is_as_it_was(build, device):
    class Own(Norm):
        forward = Norm.forward

    model = build(Own)
    model(tokens(device))
    assert Own.forward is Norm.forward and b"dsl_kernels" not in pickle.dumps(build(Norm))
    gc.collect()
    weight = weakref.ref(model.weight)
    del model
    assert weight() is None and vars(Own)["forward"] is Norm.forward


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return 2 * self.linear(x)


def test_a_module_that_is_not_fused_is_untouched(build, device):
    model = build(Plain)
    assert model.forward.__func__ is Plain.forward
    assert vars(Plain)["forward"] is Plain.forward and "forward" not in vars(model)


def test_the_compiler_takes_a_whole_graph(build, device, launches, fresh_compiler):
    model, x = build(Block), tokens(device)
    other = copy.deepcopy(model)
    for each in model, other, model.mlp:
        compiled = torch.compile(each, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(x), copy.deepcopy(each)(x))
    assert launches() == {}


class Members(Turner):
    """It reaches each kind of member that can be fused, and its base class's `forward`."""

    rotate = staticmethod(turn)

    @property
    def loss(self):
        return getattr(self, "chosen", widened_loss)

    @loss.setter
    def loss(self, function):
        self.chosen = function

    def forward(self, x):
        logits = self.rotate(super().forward(x), self.angles.cos(), self.angles.sin()).bfloat16()
        return self.loss(logits, x.argmax(-1))


class Shifted(Norm):
    def forward(self, x):
        return super().forward(x).cumsum(-1) + Norm.forward(self, x)


@pytest.mark.parametrize("kind", [Members, Shifted])
def test_the_compiler_sees_through_every_patch(kind, build, device, launches, fresh_compiler):
    others, model, x = (build(Turner), build(Norm)), build(kind), tokens(device)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), copy.deepcopy(model)(x))
    assert others and launches() == {}


def test_a_compile_elsewhere_changes_nothing(device, launches, fresh_compiler, monkeypatch):
    class Own(Norm):
        def forward(self, x, eps=1e-6):
            return rms(x, eps)

    model, other, x = nn.Sequential(Own(), Members()).to(device), Own(), tokens(device)
    original = Own.forward
    dsl_kernels.fuse(model)
    torch.compile(lambda x: x + 1, backend="eager")(x)
    other(x)
    model(x)
    assert launches() == {"norm": 2, "gated": 1, "loss": 1}
    with monkeypatch.context() as change:
        change.setattr(Own.forward, "__defaults__", (0.5,))
        torch.testing.assert_close(model[0](x), rms(x, 0.5))
        change.setattr(Own.forward, "__code__", (lambda self, x, eps: x * eps).__code__)
        assert torch.equal(model[0](x), x / 2)
    dsl_kernels.unfuse(model)
    assert vars(Own)["forward"] is original


def test_a_compiled_model_outlives_the_fusing_of_another(device, launches, fresh_compiler):
    class Own(Norm):
        def forward(self, x):
            return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)

    model, other, x = nn.Sequential(Own()), Own(), tokens(device)
    compiled, expected = torch.compile(model, backend="eager", fullgraph=True), model(x)
    for change in [dsl_kernels.unfuse, dsl_kernels.fuse] * 2:
        change(other)
        assert torch.equal(compiled(x), expected)


def test_a_fused_model_may_be_freed_during_a_compile(device, fresh_compiler):
    class Own(Norm):
        def forward(self, x):
            return rms(x)

    fused, model, x = [Own()], nn.Sequential(Own()), tokens(device)
    dsl_kernels.fuse(fused[0])
    compiled = torch.compile(model, backend=lambda graph, inputs: fused.clear() or graph)
    assert torch.equal(compiled(x), rms(x)) and not fused


def test_a_class_that_was_patched_for_a_while_can_be_fused_again(monkeypatch):
    class Own(Norm):
        def forward(self, x):
            return rms(x)

    model, original = Own(), Own.forward
    dsl_kernels.fuse(model)
    with monkeypatch.context() as change:
        change.setattr(Own, "forward", lambda self, x: x)
        dsl_kernels.unfuse(model)
    assert dsl_kernels.fuse(model).fused and dsl_kernels.fuse(model).fused
    dsl_kernels.unfuse(model)
    assert vars(Own)["forward"] is original


def test_unfusing_holds(build, device, launches):
    model = build(Block)
    dsl_kernels.unfuse(model)
    model(tokens(device))
    assert launches() == {}
