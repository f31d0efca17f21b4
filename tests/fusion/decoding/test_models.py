"""Every kind of decoder gives stock's text. `scripts/sweep_decoding.py` tries all the others."""

import json

import pytest
import tiny_models
import torch
from tiny_models import WINDOW, assert_same, generate

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.fusion.decoding import loop, rewrites
from dsl_kernels.policy import decoding as policy

MODELS = [
    "Qwen3ForCausalLM",
    "Phi3ForCausalLM",
    "GPT2LMHeadModel",
    "Gemma3ForCausalLM",
    "Llama4ForCausalLM",
    "GptOssForCausalLM",
    "Qwen3MoeForCausalLM",
    "Qwen3_5ForCausalLM",
    "Mamba2ForCausalLM",
    "Qwen2VLForConditionalGeneration",
    "T5ForConditionalGeneration",
    "BartForConditionalGeneration",
    "WhisperForConditionalGeneration",
]
EXPERTS = {"experts_implementation": "batched_mm"}  # In float32, `grouped_mm` waits for the GPU.


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_stocks_text(name, twins, steps):
    fused, stock = twins(name, **EXPERTS if "Moe" in name or "Oss" in name else {})
    expected = generate(stock, WINDOW + 6)
    assert_same(generate(fused, WINDOW + 6), expected)
    steps()
    assert_same(generate(fused, WINDOW + 6), expected)
    assert steps() == (WINDOW + 5, [])


@pytest.mark.parametrize("length", [9, WINDOW - 1, WINDOW, 40])
def test_a_cache_grows_and_a_window_slides_past_padding(length, twins, steps, monkeypatch):
    monkeypatch.setattr(policy, "_CHEAP_BYTES", 0)
    monkeypatch.setattr(policy, "_FEWEST_SPARE_SLOTS", 1)
    fused, stock = twins("Gemma3ForCausalLM")
    mask = torch.ones(2, length, dtype=torch.int64, device=stock.device)
    mask[0, :-2] = 0
    found, expected = (generate(x, 130, length=length, attention_mask=mask) for x in (fused, stock))
    assert_same(found, expected)
    assert steps()[0] > 120


def test_an_encoders_texts_of_like_length_share_a_program(twins, steps):
    fused, stock = twins("T5ForConditionalGeneration")
    generate(fused)
    steps()
    assert_same(generate(fused, length=17), generate(stock, length=17))
    assert steps() == (11, [])


def test_an_image_in_the_prompt_is_followed(twins, steps):
    fused, stock = twins("LlavaForConditionalGeneration")
    vision, text = stock.config.vision_config, tiny_models.prompt(stock)["input_ids"]
    marks = text.new_full((2, (vision.image_size // vision.patch_size) ** 2), 199)
    text = torch.cat([marks, text], 1)
    images = torch.randn(2, 3, vision.image_size, vision.image_size, device=text.device)
    given = {"input_ids": text, "attention_mask": torch.ones_like(text), "pixel_values": images}
    assert_same(generate(fused, **given), generate(stock, **given))
    assert steps() == (8, [])


@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("name", ["Qwen3ForCausalLM", "LlamaForCausalLM", "Phi3ForCausalLM"])
def test_a_dense_layer_is_five_launches_and_no_less_accurate(name, batch, twins, device):
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512}
    fused, stock = twins(name, torch.bfloat16, **sizes)
    found = generate(fused, 20, batch=batch)
    calls = cutedsl.stats()["calls"]
    (state,) = (each for each in loop._lessons[fused].states._items.values() if each.is_pure)
    (shape,) = state.shapes._items.values()
    names = [each.name for each in shape.script.program.instructions]
    layer = ["thin_linear", "step_attention", *["thin_linear"] * 3]
    assert names[-21:] == [*layer * 4, "thin_linear"]
    if device == "cuda":
        assert not calls["thin_linear"]["stock"] and not calls["step_attention"]["stock"]

    with torch.no_grad():  # Two runs part ways by rounding, so the judge is one plain pass.
        theirs = stock(found.sequences).logits[-1, 8:-1]
        exact = stock.double()(found.sequences).logits[-1, 8:-1]
    assert (torch.stack(found.logits)[:, -1] - exact).norm() < 1.25 * (theirs - exact).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_recording_has_the_decoding_kernels(twins, tmp_path):
    fused, _ = twins("LlamaForCausalLM", torch.bfloat16, hidden_size=256, head_dim=64)
    generate(fused)
    with cutedsl.record(tmp_path / "calls.json"):
        generate(fused)
    calls = json.loads((tmp_path / "calls.json").read_text())["calls"]
    assert {each["op"] for each in calls} >= {"thin_linear", "step_attention"}


def test_adapters_are_replayed_and_switched(device, steps):
    peft = pytest.importorskip("peft")

    def adapted():
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(tiny_models.build("Qwen3ForCausalLM", device), config)
        model.add_adapter("other", config)
        return model.eval()

    fused, stock = adapted(), adapted()
    dsl_kernels.fuse(fused)
    texts = set()
    for change in "default", "other", "merge_adapter", "unmerge_adapter", "default":
        for model in fused, stock:
            getattr(model, change)() if "_" in change else model.set_adapter(change)
        assert_same(found := generate(fused, 32), generate(stock, 32))
        texts.add(str(found.sequences))
        assert steps()[0] >= 28
    with fused.disable_adapter(), stock.disable_adapter():
        assert_same(generate(fused, 24), generate(stock, 24))
    assert len(texts) == 2


def test_autocast_follows_a_change_of_the_weights(twins, device, steps):
    fused, _ = twins()
    with torch.autocast(device, torch.bfloat16):
        first = generate(fused)
    fused.lm_head.weight.data *= 2
    with torch.autocast(device, torch.bfloat16):
        second = generate(fused, 5)
    assert (second.logits[1] - 2 * first.logits[1]).norm() < 0.1 * second.logits[1].norm()
    assert steps() == (8 + 4, [])


def test_run_fuse_serves_the_first_call(every_model, device, steps):
    generate(tiny_models.build("Qwen3ForCausalLM", device))
    assert steps() == (8, [])


@pytest.mark.parametrize("name", ["Qwen3_5ForCausalLM", "NemotronHForCausalLM"])
def test_a_recurrent_layer_overwrites_its_state_in_one_launch(name, device, twins, monkeypatch):
    names, real = [], rewrites.rewritten

    def rewritten(*args):
        program = real(*args)
        names.extend(each.name for each in program.instructions)
        return program

    monkeypatch.setattr(rewrites, "rewritten", rewritten)
    fused, _ = twins(name, torch.bfloat16 if device == "cuda" else torch.float32)
    tiny_models.generate(fused)
    mixers = sum(hasattr(each, "A_log") for each in fused.modules())
    assert names.count("gated_delta_step") == names.count("causal_conv1d_update") == mixers
    assert "gated_delta_rule" not in names
    assert "Nemotron" in name or "aten::softplus" not in names
