"""Layers that hand their work to a processor object, as those of diffusers do."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from fusion_cases import WIDTH, assert_like_original, tokens, turn
from torch import nn

import dsl_kernels


class Global:
    def __call__(self, layer, x, scale=1):
        return turn(layer.project(x), layer.cos, layer.sin) * scale


class Local:
    def __call__(self, layer, x):
        def rotate(x, cos, sin):
            a, b = x.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

        return rotate(layer.project(x), sin=layer.sin, cos=layer.cos) + 1


class Learned(nn.Module, Global):
    def __call__(self, layer, x):
        return turn(x, layer.cos, layer.sin) + layer.project(x)


class Closing:
    def __call__(self, layer, x):
        def rotate(x):
            a, b = x.chunk(2, -1)
            return torch.cat([a * layer.cos - b * layer.sin, b * layer.cos + a * layer.sin], -1)

        return rotate(layer.project(x))


class Layer(nn.Module):
    def __init__(self, processor):
        super().__init__()
        self.project = nn.Linear(WIDTH, WIDTH)
        self.cos, self.sin = map(nn.Buffer, torch.randn(2, 9, WIDTH // 2))
        self.set_processor(processor)

    def set_processor(self, processor):
        self.processor = processor

    def forward(self, x, **options):
        return self.processor(self, x, **options)


@pytest.mark.parametrize("kind", [Global, Local, Learned])
def test_only_the_fused_module_gets_the_kernel(kind, device, launches):
    call, processor = kind.__call__, kind()
    model, sharing, other = (Layer(each).to(device) for each in (processor, processor, kind()))
    assert [layer.formula for layer in dsl_kernels.fuse(model).fused] == ["rotary embedding"]
    assert_like_original(model, x := tokens(device))
    assert launches() == {"rotary": 1}

    saved = pickle.dumps(model)
    assert b"dsl_kernels" not in saved
    for each in sharing, other, pickle.loads(saved):
        each(x)
    assert launches() == {} and model.processor is processor and type(processor) is kind
    assert other.processor.__call__.__func__ is kind.__call__ is call
    assert inspect.signature(processor.__call__) == inspect.signature(other.processor.__call__)

    dsl_kernels.unfuse(model)
    model(x)
    assert launches() == {} and vars(kind)["__call__"] is call


def test_another_processor_is_the_one_that_runs(device, launches):
    model, x = Layer(Global()).to(device), tokens(device)
    dsl_kernels.fuse(model)
    for kind, count in (Global, 1), (Closing, 0), (Local, 1), (Learned, 1):
        model.set_processor(kind())
        assert_like_original(model, x)
        assert launches().get("rotary", 0) == count
    del model.processor
    model.processor = lambda layer, x: x
    assert model(x) is x


def test_a_processors_new_code_is_what_runs(device, launches, monkeypatch):
    model, x = Layer(Global()).to(device), tokens(device)
    dsl_kernels.fuse(model)
    for change in (
        (Global.__call__, "__defaults__", (3,)),
        (Global.__call__, "__code__", Local.__call__.__code__),
        (Global, "__call__", Closing.__call__),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert_like_original(model, x, 0)
    assert launches() == {}


def test_a_function_with_a_closure_is_named_in_the_report():
    (layer,) = dsl_kernels.fuse(Layer(Closing())).passed_over
    assert (layer.code, layer.formula) == ("Closing", "rotary embedding")


def test_a_deleted_model_is_freed_and_leaves_the_class_as_it_was():
    call, model = Global.__call__, Layer(Global())
    dsl_kernels.fuse(model)
    gc.collect()
    held = weakref.ref(model), weakref.ref(model.processor)
    del model
    assert [each() for each in held] == [None, None] and vars(Global)["__call__"] is call


@pytest.mark.parametrize("kind", [Global, Local])
def test_it_compiles_as_one_graph_and_stays_fused(kind, device, launches, fresh_compiler):
    model, x = Layer(kind()).to(device), tokens(device)
    sharing, expected = Layer(model.processor).to(device), model(x)
    dsl_kernels.fuse(model)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
    sharing(x)
    assert launches() == {}
    assert_like_original(model, x)
    assert launches() == {"rotary": 1}
    dsl_kernels.unfuse(model)


def flux(diffusers, device):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
    widths = {"in_channels": 8, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes, **widths)
    floats = {"encoder_hidden_states": (2, 5, 16), "pooled_projections": (2, 16)}
    inputs = {"hidden_states": (2, 12, 8), "timestep": (2,), **floats}
    ids = {"img_ids": (12, 3), "txt_ids": (5, 3)}
    return model, inputs, {key: torch.randint(9, x, device=device) for key, x in ids.items()}


def wan(diffusers, device):
    sizes = {"attention_head_dim": 24, "num_attention_heads": 2, "rope_max_seq_len": 16}
    widths = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 16, "ffn_dim": 32}
    model = diffusers.WanTransformer3DModel(num_layers=2, **sizes, **widths)
    inputs = {"hidden_states": (2, 4, 3, 4, 6), "encoder_hidden_states": (2, 5, 16)}
    return model, inputs, {"timestep": torch.tensor([3, 500], device=device)}


def built(family, device):
    """A model, and a function that gives a model's result and gradients for the same inputs."""
    model, shapes, others = family(pytest.importorskip("diffusers"), device)
    inputs = {key: torch.randn(shape, device=device).bfloat16() for key, shape in shapes.items()}

    def step(model):
        dtype = next(model.parameters()).dtype
        out = model(**{key: x.to(dtype) for key, x in inputs.items()}, **others).sample
        grads = torch.autograd.grad(out.square().sum(), [*model.parameters()])
        return out.double(), torch.cat([each.flatten() for each in grads]).double()

    return nn.Module.to(model, device, torch.bfloat16), step


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize("family", [flux, wan])
def test_diffusers_is_fused_and_is_no_less_accurate(family, is_checkpointed, device, launches):
    model, step = built(family, device)
    if is_checkpointed:
        model.enable_gradient_checkpointing()
    exact, theirs = step(copy.deepcopy(model).double()), step(model)
    dsl_kernels.fuse(model)
    model.set_attn_processor(type(next(iter(model.attn_processors.values())))())
    for our, their, right in zip(step(model), theirs, exact, strict=True):
        assert (our - right).norm() <= 1.15 * (their - right).norm()
    assert launches()["rotary"] == (8 if is_checkpointed else 4)


def test_flux_compiles_as_one_graph(fresh_compiler):
    model, step = built(flux, "cpu")
    expected = step(model)
    dsl_kernels.fuse(model)
    model.compile(backend="eager", fullgraph=True)
    assert all(map(torch.equal, step(model), expected))
    dsl_kernels.unfuse(model)


@pytest.mark.parametrize("family", [flux, wan])
def test_both_ways_fuse_the_same_layers(family, device, launches, every_model):
    model, step = built(family, device)
    other = copy.deepcopy(model)
    report = dsl_kernels.fuse(other)
    for each in model, other:
        step(each)
        assert launches()["rotary"] == 4
    assert every_model() == report
