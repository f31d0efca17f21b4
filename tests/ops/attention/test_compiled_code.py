"""Stock's attention inside `torch.compile`."""

import pytest
import torch
from compiled_code import calls_to, on_each_device, routed
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.ops.attention import binding, function
from dsl_kernels.runtime.dispatch import switches

gpu = pytest.mark.gpu
pytestmark = [pytest.mark.usefixtures("fresh_compiler"), pytest.mark.no_profile]


@pytest.fixture
def routing(device, monkeypatch):
    with routed(binding.OP, device, monkeypatch):
        yield


def ours(op="attention"):
    return calls_to(op)


def inputs(device, length=150, batch=2, dtype=torch.bfloat16, training=False):
    """Tokens first in memory and two key heads, as models have them, with packed documents."""
    operands = [
        torch.randn(batch, length, heads, 64, device=device, dtype=dtype).requires_grad_(training)
        for heads in (4, 2, 2)
    ]
    document = torch.arange(length, device=device) // 40
    return *operands, (document[:, None] == document).tril()


def attend(q, k, v, mask, function=sdpa, **options):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return function(q, k, v, attn_mask=mask, enable_gqa=True, **options).transpose(1, 2).flatten(2)


def results(function, q, k, v, mask):
    out = function(q, k, v, mask)
    if not out.requires_grad:
        return [out]
    direction = torch.linspace(-1, 1, out.numel(), device=out.device).view(out.shape).bfloat16()
    return [out.detach(), *torch.autograd.grad(out, (q, k, v), direction.to(out.dtype))]


def assert_right(found, q, k, v, mask):
    exact = [each.detach().double().requires_grad_(each.requires_grad) for each in (q, k, v)]
    with cutedsl.disabled():
        expected = results(attend, *exact, mask)
    for mine, right in zip(found, expected, strict=True):
        assert (mine - right).norm() <= 0.02 * right.norm()


@on_each_device
@pytest.mark.parametrize("training", [False, True])
def test_both_passes_are_ours_with_no_graph_break(routing, device, training):
    call = inputs(device, training=training)
    assert_right(results(torch.compile(attend, fullgraph=True), *call), *call)
    assert (ours(), ours("attention_backward")) == (1, training)


@on_each_device
@pytest.mark.parametrize("training", [False, True])
def test_dynamic_sizes_take_one_graph(routing, device, training):
    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    for length, batch in (150, 3), (24, 5), (1100, 3):
        call = inputs(device, length, batch, training=training)
        assert_right(results(compiled, *call), *call)
    assert ours() == 3 and counters["stats"]["unique_graphs"] == 1


@on_each_device
def test_a_view_that_needs_stocks_layout_still_works(routing, device):
    def flat(q, k, v, mask):
        out = sdpa(q, k, v, mask)
        return (out if out.is_contiguous() else out.transpose(1, 2)).view(-1)

    *_, mask = inputs(device)
    q, k, v = torch.randn(3, 150, 4, 2, 64, device=device).bfloat16().permute(0, 3, 2, 1, 4)
    if device == "cpu":  # Stock's fused kernel there follows the query, and its plain one does not.
        v = v[..., :32]
    else:
        q, k, v = (each.transpose(1, 2).contiguous().transpose(1, 2) for each in (q, k, v))
    found = torch.compile(flat, fullgraph=True)(q, k, v, mask)
    assert ours() == 1
    with cutedsl.disabled():
        torch.testing.assert_close(found, flat(q, k, v, mask), atol=0.03, rtol=0.03)


@on_each_device
@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_a_checkpoint_recomputes_the_same_forward(routing, device, dropout_p):
    def checkpointed(*call):
        return checkpoint(attend, *call, dropout_p=dropout_p, use_reentrant=False)

    q, k, v, mask = inputs(device, training=True)
    out = torch.compile(checkpointed, fullgraph=True)(q, k, v, mask)
    (grad_v,) = torch.autograd.grad(out, v, out)
    assert (ours(), ours("attention_backward")) == (2, 1)
    # The output is linear in v, so these agree only if both passes dropped the same scores.
    through_v, through_out = (grad_v.double() * v).sum(), out.double().square().sum()
    assert abs(through_v / through_out - 1) < 0.02


@on_each_device
def test_what_is_left_to_inductor_says_why(routing, device, profile):
    profile(attention=["mask = none", "mask = causal and kv_len > 2,048"])

    def forced(*call):
        with sdpa_kernel(SDPBackend.MATH):
            return attend(*call)

    q, k, v, mask = inputs(device, 1024, batch=5)
    torch.compile(forced, fullgraph=True)(q, k, v, mask)
    torch.compile(attend, fullgraph=True, dynamic=False)(q, k, v, None)
    torch.compile(lambda *a: attend(*a, is_causal=True), dynamic=True)(q, k, v, None)
    reasons = list(cutedsl.stats()["reasons"]["attention"])
    words = ["sdpa_kernel", "the mask is absent", "sizes are dynamic"]
    assert all(word in reason for word, reason in zip(words, reasons, strict=True))


@on_each_device
@pytest.mark.parametrize("autocast", [False, True])
def test_the_call_inside_a_transformer_layer_is_found(routing, device, autocast):
    torch.manual_seed(0)
    with torch.device(device):
        layer = torch.nn.TransformerEncoderLayer(128, 2, 64, dropout=0.0, batch_first=True)
        x, is_padding = torch.randn(2, 150, 128), torch.arange(150) >= torch.tensor([[150], [70]])

    def run(x):
        with torch.autocast(device, torch.bfloat16, enabled=autocast and x.dtype == torch.float32):
            return layer(x, src_key_padding_mask=is_padding)

    def step(function, dtype):
        out = function(x.to(layer.to(dtype).linear1.weight.dtype))
        return out, *torch.autograd.grad(out, layer.self_attn.in_proj_weight, x.to(out.dtype))

    found = step(torch.compile(run, fullgraph=True), torch.float32 if autocast else torch.bfloat16)
    assert (ours(), ours("attention_backward")) == (1, 1)
    torch.compile(lambda x: run(x), dynamic=True)(x.to(layer.linear1.weight.dtype))
    assert "inside another" in str(cutedsl.stats()["reasons"])
    for mine, right in zip(found, step(run, torch.float64), strict=True):
        assert (mine - right).norm() <= 0.03 * right.norm()


@on_each_device
def test_generation_with_a_static_cache(routing, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(num_hidden_layers=1, **sizes, **heads)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompts, mask = torch.randint(64, (2, 9)), (torch.arange(9) >= torch.tensor([[0], [4]]))
    compiling = transformers.CompileConfig(fullgraph=True)
    compiling._compile_all_devices = True
    output = model.generate(
        prompts,
        attention_mask=mask.long(),
        max_new_tokens=6,
        cache_implementation="static",
        compile_config=compiling,
        return_dict_in_generate=True,
        output_logits=True,
    )
    assert ours() >= 2 and counters["stats"]["unique_graphs"] == 1
    whole_mask = torch.nn.functional.pad(mask.long(), (0, 5), value=1)
    positions = (whole_mask.cumsum(1) - 1).clamp(min=0)
    with cutedsl.disabled(), torch.no_grad():
        exact = model.float()(output.sequences[:, :-1], whole_mask, positions).logits[:, -6:]
    assert (torch.stack(output.logits, 1) - exact).norm() <= 0.03 * exact.norm()


@on_each_device
def test_an_exported_program_is_routed_when_asked(routing, device, monkeypatch):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return attend(q, k, v, mask)

    call = inputs(device)
    portable = torch.export.export(Model(), call)
    monkeypatch.setattr(cutedsl, "load_all_ops", lambda: [switches.router_of(binding.OP).op])
    routed = cutedsl.route_exported(portable)
    assert "dsl_kernels" not in str(portable.graph) and "dsl_kernels.attention" in str(routed.graph)
    assert_right([routed.module()(*call)], *call)
    assert ours() == 1


@on_each_device
def test_the_direct_function_trains_at_dynamic_sizes_with_one_graph(routing, device, monkeypatch):
    monkeypatch.setattr(function, "OP", switches.router_of(binding.OP).op)
    compiled = torch.compile(
        lambda *call: attend(*call, dsl_kernels.attention), fullgraph=True, dynamic=True
    )
    for length, batch in (150, 3), (24, 5), (1100, 3):
        call = inputs(device, length, batch, training=True)
        assert_right(results(compiled, *call), *call)
    assert (ours(), ours("attention_backward")) == (3, 3)
    assert counters["stats"]["unique_graphs"] == 1


@on_each_device
def test_a_training_graph_keeps_its_kernels_at_sizes_that_a_rule_has(routing, device, profile):
    profile(attention=["kv_len <= 100"])
    compiled = torch.compile(attend, fullgraph=True, dynamic=True)
    with cutedsl.enabled(compile="wait" if device == "cuda" else "background"):
        for length in 150, 24:
            call = inputs(device, length, batch=3, training=True)
            assert_right(results(compiled, *call), *call)
    assert (ours(), ours("attention_backward")) == (2, 2)
    assert counters["stats"]["unique_graphs"] == 1


@on_each_device
@pytest.mark.parametrize("attention", [sdpa, dsl_kernels.attention], ids=["stock's", "direct"])
def test_a_graph_follows_the_profile(routing, device, profile, monkeypatch, attention):
    monkeypatch.setattr(function, "OP", switches.router_of(binding.OP).op)
    compiled = torch.compile(lambda *call: attend(*call, attention), fullgraph=True)
    call = inputs(device, training=True)
    for rules, total in (["mask = bool"], 0), (["mask = none"], 1):
        profile(attention=rules)
        with cutedsl.enabled(compile="wait" if device == "cuda" else "background"):
            assert_right(results(compiled, *call), *call)
        assert ours() == total


@gpu
@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside):
    def cast(*call):
        with torch.autocast("cuda", torch.bfloat16):
            return attend(*call)

    call = inputs("cuda", dtype=torch.float32, training=True)
    compiled = torch.compile(cast if inside else attend, fullgraph=True)
    around = torch.autocast("cuda", torch.bfloat16, enabled=not inside)
    with cutedsl.enabled(strict=True):
        found = results(around(compiled), *call)
    assert found[0].dtype == torch.bfloat16 and (ours(), ours("attention_backward")) == (1, 1)
    assert_right(found, *call)


@gpu
@pytest.mark.parametrize("training", [False, True])
def test_cuda_graphs_replay_our_kernels_unless_disabled(training, kernel_names):
    compiled = torch.compile(attend, fullgraph=True, mode="reduce-overhead")

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        call = inputs("cuda", training=training)
        return [each.clone() for each in results(compiled, *call)], *call

    for switch in cutedsl.enabled, cutedsl.disabled, cutedsl.enabled:
        with switch():
            for _ in range(3):  # to warm up, to capture and to replay
                assert_right(*step())
            is_ours = any("dsl_kernels" in name for name in kernel_names(step))
        assert is_ours == (switch is cutedsl.enabled)
    assert not counters["inductor"]["cudagraph_skips"]
