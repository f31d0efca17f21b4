"""Attention in transformers' models, which are small here but unchanged."""

import copy

import pytest
import tiny_models
import torch
import transformers

import dsl_kernels

LAYERS = 4
EAGER = {
    "GptOssForCausalLM": "attention",
    "Gemma2ForCausalLM": "flex_attention",
    "LlamaForCausalLM": "attention",
    "GPT2LMHeadModel": "attention",
    "BertLMHeadModel": "attention",
}


@pytest.fixture
def dtype(device):
    return torch.float32 if device == "cpu" else torch.bfloat16


@pytest.fixture
def twins(device, dtype, attended):
    """Builds a model, and gives it fused and then a copy that is not."""

    def build(name, attention="eager", dtype=dtype, **changes):
        model = tiny_models.build(name, device, dtype, **changes)
        model.set_attn_implementation(attention)
        for key, each in model.named_parameters():
            if key.endswith("sinks"):
                each.data.normal_(1)
        original = copy.deepcopy(model)
        dsl_kernels.fuse(model)
        return model, original

    return build


def step(model, **options):
    """The logits and the gradients, for a text that is padded on the left and outruns a window."""
    model.zero_grad()
    out = model(**tiny_models.prompt(model, length=tiny_models.WINDOW + 6), **options)
    extra = sum(each.float().square().sum() for each in out.attentions or ())
    (out.logits.float().square().mean() + extra).backward()
    named = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    groups = [x for name, x in named.items() if name.endswith("sinks")], [*named.values()]
    gradients = (torch.cat([x.flatten() for x in each]) for each in groups if each)
    return out.logits, *gradients, *(out.attentions or ())


def assert_close(found, expected, tolerance=None):
    for ours, theirs in zip(found, expected, strict=True):
        bound = tolerance or (1e-4 if theirs.dtype == torch.float32 else 0.15)
        assert ours.dtype == theirs.dtype and (ours - theirs).norm() <= bound * theirs.norm()


def both(op, forwards=LAYERS):
    return {op: forwards, f"{op} backward": LAYERS}


@pytest.mark.parametrize("name", EAGER)
def test_eager_attention_is_served_in_both_passes(name, twins, attended):
    changes = {"attn_logit_softcapping": 1.5} if "Gemma" in name else {}
    model, original = twins(name, **changes)
    assert_close(step(model), step(original))
    assert attended() == both(EAGER[name])


@pytest.mark.parametrize("name", ["GraniteSWAForCausalLM", "FlintForCausalLM"])
def test_other_ways_to_write_sinks_are_served(name, twins, attended):
    if name not in tiny_models.architectures():
        pytest.skip("this transformers has no such model")
    model, original = twins(name)
    assert_close(step(model), step(original))
    assert attended() == both("attention")


def test_a_vision_model_is_served(device, dtype, attended):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=2, image_size=48)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager", dtype=dtype)
    images = torch.randn(2, 3, 48, 48, device=device).to(dtype)
    expected = model.to(device)(images).last_hidden_state
    dsl_kernels.fuse(model)
    assert_close([model(images).last_hidden_state], [expected])
    assert attended() == {"attention": 2}


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("name", ["GptOssForCausalLM", "Gemma2ForCausalLM"])
def test_checkpoints_under_autocast(name, is_reentrant, device, twins, attended):
    changes = {"num_experts_per_tok": 4, "experts_implementation": "eager"} if "Oss" in name else {}
    models = twins(name, dtype=torch.float32, **changes)
    for each in models:
        each.train().gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    with torch.autocast(device, torch.bfloat16):
        assert_close(*map(step, models), tolerance=0.1)
    assert attended() == both(EAGER[name], 2 * LAYERS)


@pytest.mark.parametrize("has_checkpoints", [False, True])
@pytest.mark.parametrize("name", ["GptOssForCausalLM", "GPT2LMHeadModel"])
def test_weights_that_are_asked_for_are_given(name, has_checkpoints, twins, attended):
    no_dropout = dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], 0.0)
    model, original = models = twins(name, **no_dropout if "GPT2" in name else {})
    for each in models if has_checkpoints else ():
        each.train().gradient_checkpointing_enable({"use_reentrant": False})
    found = step(model, output_attentions=True)
    assert_close(found, step(original, output_attentions=True))
    assert found[-1].shape == (2, 4, 30, 30) and not attended()
    # The hooks that collected them stay, but are idle.
    assert_close(step(model, output_hidden_states=True), step(original))
    assert attended()["attention backward"] == LAYERS


def kept_for_backward(model, length):
    """The shape of a tensor in each allocation."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**tiny_models.prompt(model, length=length))
    return [each.shape for each in kept.values()]


@pytest.mark.parametrize("name", ["GptOssForCausalLM", "Gemma2ForCausalLM"])
def test_a_backward_keeps_no_scores(name, twins):
    shapes = kept_for_backward(twins(name)[0], 50)
    assert [each for each in shapes if each[-2:] in ((50, 50), (50, 51))] == [
        (2, 1, 50, 50)
    ] * LAYERS


def test_keys_are_not_repeated_for_stocks_attention(twins, attended, ungrouping):
    model, original = twins("LlamaForCausalLM", "sdpa")
    assert_close(step(model), step(original))
    assert attended()["attention"] == LAYERS
    by_head = [x for x in kept_for_backward(model, 50) if len(x) == 4 and x[2:] == (50, 16)]
    assert by_head.count((2, 2, 50, 16)) >= 2 * LAYERS


def test_attention_with_nothing_to_repeat_is_not_counted(twins, attended, ungrouping):
    model, _ = twins("LlamaForCausalLM", "sdpa")
    model(tiny_models.prompt(model)["input_ids"])
    assert "attention" not in dsl_kernels.cutedsl.stats()["calls"] and not attended()


def test_another_attention_function_is_the_one_that_runs(twins, attended, ungrouping):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    model, original = twins("LlamaForCausalLM", "sdpa")
    ALL_ATTENTION_FUNCTIONS["sdpa"] = lambda module, q, *args, **kwargs: (q.transpose(1, 2), None)
    try:
        assert_close(step(model)[:1], step(original)[:1])
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]
    assert not attended()
