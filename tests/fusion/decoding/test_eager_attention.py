"""Attention that a model writes by hand is one instruction of its step's program."""

import pytest
import simulated_attention
import torch
from tiny_models import WINDOW, assert_same, generate

from dsl_kernels.fusion.decoding import rewrites

CHANGES = {
    "GptOssForCausalLM": {"experts_implementation": "batched_mm"},
    "Gemma2ForCausalLM": {"attn_logit_softcapping": 1.5},
    "LlamaForCausalLM": {},
    "GPT2LMHeadModel": {},
    "BartForConditionalGeneration": {},
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_step_has_no_softmax_and_gives_stocks_text(name, device, twins, steps, monkeypatch):
    names, real = [], rewrites.rewritten

    def rewritten(*args):
        program = real(*args)
        names[:] = [each.name for each in program.instructions]
        return program

    monkeypatch.setattr(rewrites, "rewritten", rewritten)
    if device == "cpu":
        simulated_attention.install(monkeypatch.setattr)
    dtype = torch.float32 if device == "cpu" else torch.float16
    fused, stock = twins(name, dtype, attn_implementation="eager", **CHANGES[name])
    generate(fused, WINDOW + 6)
    steps()
    found = generate(fused, WINDOW + 6)
    assert steps() == (WINDOW + 5, [])
    assert names.count("aten::amax") <= 2  # One for each kind of mask
    assert names.count("dsl_kernels::fused_attention") == 4
    assert "Oss" in name or "aten::softmax.int" not in names
    if device == "cpu":
        assert_same(found, generate(stock, WINDOW + 6))
    else:  # Rounding may part the texts after that.
        ours, theirs = (each.logits[0] for each in (found, generate(stock, 1)))
        assert (ours - theirs).norm() < 0.05 * theirs.norm()
