"""PyTorch's `flex_attention`, and ours, inside `torch.compile`."""

import sys

import pytest
import torch
from compiled_code import calls_to, on_each_device, routed
from torch._dynamo.utils import counters
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.ops.attention.accuracy import attend, gradients, masking, modifying
from dsl_kernels.ops.flex_attention import binding

pytestmark = [
    pytest.mark.no_profile,
    pytest.mark.usefixtures("fresh_compiler"),
    pytest.mark.filterwarnings("ignore:flex_attention called without"),
]


@pytest.fixture
def routing(device, monkeypatch):
    # PyTorch's function refuses gradients on the CPU.
    monkeypatch.setattr(sys.modules[flex_attention.__module__], "_validate_device", lambda *_: None)
    with routed(binding.OP, device, monkeypatch):
        yield


def both_passes():
    return calls_to("flex_attention"), calls_to("flex_attention_backward")


def operands(device, length=200, batch=3):
    shapes = [(batch, length, heads, 64) for heads in (4, 2, 2)]
    return [torch.randn(shape, device=device).bfloat16().transpose(1, 2) for shape in shapes]


def documents(length, device):
    """As a block mask that captures a tensor, and as a dense mask."""
    number = torch.arange(length, device=device) // 70

    def visible(b, h, q, kv):
        return (number[q] == number[kv]) & (kv <= q)

    blocks = create_block_mask(visible, None, None, length, length, device)
    return blocks, (number[:, None] == number).tril()


def relative(table):
    return lambda score, b, h, q, kv: (
        0.5 * torch.tanh(score) + table[h, q - kv + table.shape[1] // 2]
    )


def assert_close(found, expected):
    for mine, right in zip(found, expected, strict=True):
        assert (mine - right).norm() <= 0.02 * right.norm()


@on_each_device
@pytest.mark.parametrize("function", [flex_attention, dsl_kernels.flex_attention])
def test_both_passes_are_ours_with_one_graph_for_all_lengths(routing, device, function):
    def layer(q, k, v, table, blocks):
        return function(q, k, v, relative(table), blocks, enable_gqa=True)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for length in 650, 900:
        inputs = *operands(device, length), torch.randn(4, 2 * length, device=device)
        blocks, dense = documents(length, device)

        def formula(q, k, v, table, dense=dense):
            modify = modifying(relative(table))
            return attend(q, k, v, lambda scores: masking(dense)(modify(scores)), None)

        grad_out = torch.randn_like(inputs[0])
        found = gradients(lambda *x, blocks=blocks: compiled(*x, blocks), inputs, grad_out)
        assert_close(found, gradients(formula, [x.double() for x in inputs], grad_out.double()))
    assert both_passes() == (2, 2) and counters["stats"]["unique_graphs"] == 1


@on_each_device
def test_a_call_with_no_functions_and_a_gradient_through_the_lse(routing, device):
    def with_lse(q, k, v):
        out, aux = flex_attention(q, k, v, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return out * aux.lse[..., None].sigmoid()

    def formula(q, k, v):
        scores = q @ k.repeat_interleave(2, 1).mT / 8
        return attend(q, k, v, lambda scores: scores, None) * scores.logsumexp(-1, True).sigmoid()

    inputs = operands(device)
    grad_out = torch.randn(inputs[0].shape, device=device)
    found = gradients(torch.compile(with_lse, fullgraph=True), inputs, grad_out)
    assert_close(found, gradients(formula, [x.double() for x in inputs], grad_out.double()))
    assert both_passes() == (1, 1)


@on_each_device
def test_the_function_compiled_by_itself_follows_the_switch(routing, device):
    compiled, inputs = torch.compile(flex_attention, fullgraph=True), operands(device)
    blocks, dense = documents(200, device)
    expected = attend(*(each.double() for each in inputs), masking(dense), None)
    for switch in cutedsl.disabled, lambda: torch.no_grad():
        with switch():
            assert_close([compiled(*inputs, block_mask=blocks, enable_gqa=True)], [expected])
    assert both_passes() == (1, 0)


@on_each_device
def test_what_is_left_to_inductor_says_why_and_keeps_its_gradient(routing, device):
    def warm(q, k, v, heat):
        return flex_attention(q, k, v, lambda score, *_: score * heat.exp(), enable_gqa=True)

    def formula(q, k, v, heat):
        return attend(q, k, v, lambda scores: scores * heat.exp(), None)

    inputs = *operands(device), torch.tensor(0.3, device=device, requires_grad=True)
    found = torch.compile(warm, fullgraph=True)(*inputs)
    assert found.requires_grad
    assert_close([found], [formula(*(each.double() for each in inputs))])
    (reason,) = cutedsl.stats()["reasons"]["flex_attention"]
    assert "learned tensor alone" in reason and both_passes() == (0, 0)


@on_each_device
def test_a_cast_to_the_scores_dtype_does_not_round(routing, device):
    def near(score, b, h, q, kv):
        return score - (q.to(score.dtype) - kv.to(score.dtype)).abs() / 2

    inputs = operands(device, length=700, batch=1)
    found = torch.compile(flex_attention, fullgraph=True)(*inputs, near, enable_gqa=True)
    assert_close([found], [attend(*(each.double() for each in inputs), modifying(near), None)])
    assert both_passes() == (1, 0)


@on_each_device
def test_a_small_call_is_left_to_inductor(routing, device, profile):
    profile(flex_attention=["compiled = true and scores <= 10,000"])
    inputs = operands(device, length=32, batch=1)
    found = torch.compile(flex_attention, fullgraph=True)(*inputs, enable_gqa=True)
    assert_close([found], [attend(*(each.double() for each in inputs), masking(None), None)])
    (reason,) = cutedsl.stats()["reasons"]["flex_attention"]
    assert "the number of scores is at most 10,000" in reason and both_passes() == (0, 0)


@on_each_device
def test_a_transformers_model_trains_on_our_kernels(routing, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "vocab_size": 64}
    config = transformers.Qwen3Config(
        num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, **sizes
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="flex_attention"
        )
        tokens, is_text = (
            torch.randint(64, (2, 140)),
            torch.arange(140) < torch.tensor([[140], [90]]),
        )

    def step():
        loss = model(tokens, is_text.long(), labels=tokens.where(is_text, -100)).loss
        return torch.autograd.grad(loss, model.model.layers[0].self_attn.k_proj.weight)

    found = step()
    assert both_passes() == (1, 1)
    model.float().set_attn_implementation("eager")
    assert (found[0] - (exact := step()[0])).norm() <= 0.05 * exact.norm()
