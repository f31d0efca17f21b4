"""The layers of experts in transformers' models."""

import functools
import sys

import eager_graphs
import pytest
import tiny_models
import torch
import transformers
from compiled_code import our_ops
from expert_layers import (
    INNER,
    ONE_LAYER,
    WIDTH,
    Loop,
    assert_close,
    inputs,
    served,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import dsl_kernels
from dsl_kernels import cutedsl

MODELS = "Qwen3MoeForCausalLM", "GptOssForCausalLM", "NemotronHForCausalLM", "DeepseekV3ForCausalLM"


@pytest.fixture
def model_twins(device):
    """Every token chooses every expert, so that rounding changes no choice."""

    def build(name, implementation=None):
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        pair = [tiny_models.build(name, device, dtype, num_experts_per_tok=4) for _ in range(2)]
        for model in pair if implementation else ():
            model.set_experts_implementation(implementation)
        dsl_kernels.fuse(pair[0])
        return pair

    return build


def layers_of(model):
    return [each for each in model.modules() if hasattr(each, "is_transposed")]


def step(model):
    tokens = torch.arange(3, 43, device=model.device).view(2, 20)
    outputs = model(input_ids=tokens, labels=tokens, use_cache=False)
    grads = torch.autograd.grad(outputs.loss, [*layers_of(model)[0].parameters()])
    return [outputs.logits, *grads]


@pytest.mark.parametrize("implementation", [None, "eager", "batched_mm"])
@pytest.mark.parametrize("name", MODELS)
def test_transformers_experts_are_served(name, implementation, model_twins, launches):
    fused, stock = model_twins(name, implementation)
    assert_close(step(fused), step(stock))
    assert served(launches) == len(layers_of(fused)) > 0


def test_a_layer_that_is_made_outside_a_model_is_served(device, launches):
    config = transformers.MixtralConfig(hidden_size=WIDTH, intermediate_size=INNER)
    layer = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config)
    layer.to(device, torch.bfloat16)
    dsl_kernels.fuse(layer)
    layer(*inputs(Loop(8).to(device, torch.bfloat16)))
    assert served(launches) == 1


@pytest.mark.parametrize("change", ["gate", "helper", "implementation"])
def test_a_change_to_transformers_is_followed(change, model_twins, launches, monkeypatch):
    fused, stock = model_twins(MODELS[0], "grouped_mm")
    step(fused), launches()
    moe = sys.modules["transformers.integrations.moe"]
    if change == "gate":
        monkeypatch.setattr(type(layers_of(stock)[0]), "_apply_gate", lambda _, x: x[:, ::2] * 2)
    elif change == "helper":
        linear = moe._grouped_linear
        monkeypatch.setattr(moe, "_grouped_linear", lambda *a, **k: 2 * linear(*a, **k))
    else:
        doubled = {"grouped_mm": lambda *args: 2 * moe.batched_mm_experts_forward(*args)}
        monkeypatch.setattr(moe.ALL_EXPERTS_FUNCTIONS, "_local_mapping", doubled)
    assert_close(step(fused), step(stock))
    assert served(launches) == len(layers_of(fused)) * (change == "implementation")


def test_a_checkpointed_model_runs_each_layer_again(model_twins, launches):
    fused, stock = model_twins(MODELS[0])
    for layer in *fused.train().model.layers, *stock.train().model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    assert_close(step(fused), step(stock))
    assert served(launches) == 2 * len(layers_of(fused))


def test_generate_replays_a_step_that_holds_our_op(device, model_twins, monkeypatch):
    if device == "cpu":
        eager_graphs.install(monkeypatch.setattr)
    fused, stock = model_twins(MODELS[0])
    options = {"max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}
    found = fused.generate(torch.arange(3, 21, device=device).view(2, 9), **options)
    calls = cutedsl.stats()["calls"]
    assert (
        calls["generate"]["jit"] > 10 and calls["experts"]["jit" if device == "cuda" else "stock"]
    )
    assert_close([torch.stack(found.logits, 1)], [stock(found.sequences).logits[:, 8:-1].float()])


def test_run_fuse_serves_the_same_layers(device, every_model, launches):
    model = tiny_models.build(MODELS[1], device, torch.bfloat16)
    step(model)
    assert served(launches) == len(layers_of(model))
    assert "stacked experts (clamped)" in repr(every_model())


@pytest.mark.parametrize("kind", ["fsdp", "fully_shard"])
def test_a_sharded_model_is_served(kind, device, model_twins, launches, tmp_path):
    from torch.distributed import device_mesh, fsdp

    if (kind, device) == ("fsdp", "cpu"):
        pytest.skip("FullyShardedDataParallel needs an accelerator")
    fused, stock = model_twins(MODELS[0])
    tokens, count = torch.arange(3, 43, device=device).view(2, 20), len(layers_of(fused))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        if kind == "fsdp":
            policy = fsdp.wrap.ModuleWrapPolicy([type(fused.model.layers[0])])
            fused = fsdp.FullyShardedDataParallel(fused, auto_wrap_policy=policy, device_id=0)
        else:
            mesh = device_mesh.DeviceMesh.from_group(torch.distributed.group.WORLD, device)
            for part in *fused.model.layers, fused:
                fsdp.fully_shard(part, mesh=mesh)
        logits = []
        for model in fused, stock:
            model(tokens, labels=tokens).loss.backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            logits.append([model(tokens).logits])
    finally:
        torch.distributed.destroy_process_group()
    assert_close(*logits)
    assert served(launches) == 2 * count


@pytest.mark.parametrize("name", MODELS[:2])
def test_a_compiled_model_has_our_op_in_one_graph(
    name, device, model_twins, launches, fresh_compiler
):
    fused, stock = model_twins(name)
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    fused.compile(backend=counter, fullgraph=True)
    assert_close(step(fused), step(stock))
    assert our_ops(counter) == ONE_LAYER * len(layers_of(fused))
    assert device == "cpu" or served(launches) == len(layers_of(fused))
