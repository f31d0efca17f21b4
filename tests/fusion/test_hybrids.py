"""transformers' linear-attention and Mamba-2 models, fused and beside their unfused twins."""

import copy
import pickle
import sys

import pytest
import tiny_models
import torch
import transformers
from compiled_code import our_ops
from torch._dynamo.testing import CompileCounterWithBackend

import dsl_kernels
from dsl_kernels import cutedsl

DELTA, MAMBA = "Qwen3_5ForCausalLM", "NemotronHForCausalLM"
MODELS = [DELTA, "Qwen3NextForCausalLM", MAMBA, "GraniteMoeHybridForCausalLM", "Mamba2ForCausalLM"]
OPS = "gated_delta_rule", "causal_conv1d", "gated norm"


@pytest.fixture
def twins(device):
    """A fused model, a stock one, and the stock one in float32, which is the judge of both."""

    def build(name, dtype=torch.bfloat16 if device == "cuda" else torch.float32, **changes):
        stock = tiny_models.build(name, device, dtype, **changes).train()
        for each in mixers(stock):  # With no memory, the norm would blow up outputs near 0.
            each.A_log.data.uniform_(-5, -2)
        for each in stock.modules():  # Rounding would change the choice of experts.
            if hasattr(each, "top_k"):
                each.top_k = 4
        models = copy.deepcopy(stock), stock, copy.deepcopy(stock).float()
        dsl_kernels.fuse(models[0])
        return models

    return build


def mixers(model):
    return [each for each in model.modules() if hasattr(each, "A_log")]


def text(model, batch=2, length=70):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(3, 100, (batch, length), generator=generator).to(model.device)


def passes(model, **options):
    model.zero_grad()
    tokens = text(model)
    outputs = model(input_ids=tokens, labels=tokens, use_cache=False, **options)
    outputs.loss.backward()
    grads = [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    return outputs.logits.detach().float(), torch.cat(grads).float()


def assert_as_good(found, stock, exact):
    for ours, theirs, wanted in zip(found, stock, exact, strict=True):
        assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm() + 1e-4 * wanted.norm()


def counts(launches):
    found = launches()
    return [found.get(name, 0) for name in OPS]


@pytest.mark.parametrize("name", MODELS)
def test_each_mixer_runs_our_three_kernels(name, twins, launches):
    fused, *others = twins(name)
    found = passes(fused)
    assert counts(launches) == [len(mixers(fused))] * 3
    assert_as_good(found, *map(passes, others))


@pytest.mark.parametrize("name", [DELTA, MAMBA])
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpoints_run_each_kernel_again(name, is_reentrant, twins, launches):
    fused, *others = twins(name)
    for layer in fused.base_model.layers:
        layer.gradient_checkpointing = True
        layer._gradient_checkpointing_func = lambda *args, **kwargs: (
            torch.utils.checkpoint.checkpoint(*args, use_reentrant=is_reentrant, **kwargs)
        )
    found = passes(fused)
    assert counts(launches)[0] == 2 * len(mixers(fused))
    assert_as_good(found, *map(passes, others))


@pytest.mark.parametrize("name", [DELTA, MAMBA])
def test_a_float32_model_is_served_under_autocast(name, device, twins, launches):
    fused, stock, exact = twins(name, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        found, expected = passes(fused), passes(stock)
    assert counts(launches) == [len(mixers(fused))] * 3
    assert_as_good(found, expected, passes(exact))


def test_adapters_learn_through_the_kernels(twins, launches):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        return passes(peft.get_peft_model(model, config))

    fused, *others = twins(DELTA)
    found = adapted(fused)
    assert counts(launches) == [len(mixers(fused))] * 3
    assert_as_good(found, *map(adapted, others))


@pytest.mark.parametrize("name", [DELTA, MAMBA])
@torch.no_grad()
def test_a_prompt_and_then_steps_agree_with_one_pass(name, twins, launches):
    fused, *others = (each.eval() for each in twins(name))
    tokens, cache, logits = text(fused), transformers.DynamicCache(config=fused.config), []
    for part in tokens.split([67, 1, 1, 1], 1):
        logits.append(fused(part, past_key_values=cache, use_cache=True).logits)
    assert launches()["causal_conv1d_update"] == 3 * len(mixers(fused))
    wholes = ([each(tokens).logits[:, -4:].float()] for each in others)
    assert_as_good([torch.cat(logits, 1)[:, -4:].float()], *wholes)


def test_packed_texts_are_treated_as_stock_treats_them(twins, launches):
    """Without FLA, one release lets them share a state, and a later one refuses them."""

    def outcome(model):
        offsets = torch.tensor([0, 30, 70], dtype=torch.int32, device=model.device)
        try:
            return [model(text(model, 1), cu_seq_lens_q=offsets, use_cache=False).logits.float()]
        except ValueError as error:
            return str(error)

    found, *expected = map(outcome, twins(DELTA))
    if isinstance(expected[0], str):
        assert found == expected[0]
    else:
        assert counts(launches)[0]
        assert_as_good(found, *expected)


def test_a_fused_model_copies_and_unfuses_to_a_plain_one(twins, launches):
    fused, stock, _ = twins(DELTA)
    saved = pickle.dumps(fused)
    assert b"dsl_kernels" not in saved
    for each in pickle.loads(saved), copy.deepcopy(fused):
        passes(each)
    dsl_kernels.unfuse(fused)
    passes(fused)
    assert launches() == {}
    assert vars(mixers(fused)[0]).keys() == vars(mixers(stock)[0]).keys()


def test_a_job_that_fuses_every_model_gets_the_same_kernels(device, launches, every_model):
    model = tiny_models.build(MAMBA, device, torch.bfloat16).train()
    passes(model)
    assert counts(launches) == [len(mixers(model))] * 3


ONE_MIXER = ["dsl_kernels.causal_conv1d.default", "dsl_kernels.gated_delta_rule.default"]


@pytest.mark.parametrize("name", [DELTA, "Mamba2ForCausalLM"])
def test_a_compiled_model_has_our_ops_in_one_graph(name, device, twins, launches, fresh_compiler):
    """On a GPU, PyTorch 2.11's Inductor gets this Qwen3.5's attention layers wrong without us."""
    fused, *others = twins(
        name, **{"layer_types": ["linear_attention"] * 4} if name == DELTA else {}
    )
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    fused.compile(backend=counter, fullgraph=True)
    found = passes(fused)
    assert our_ops(counter) == sorted(ONE_MIXER * len(mixers(fused)))
    assert device == "cpu" or counts(launches)[:2] == [len(mixers(fused))] * 2
    assert_as_good(found, *map(passes, others))


@pytest.fixture
def compiled(twins, launches, fresh_compiler):
    """Runs a mixer compiled, and gives the number of graphs so far and our ops in the latest."""
    counter = CompileCounterWithBackend("eager")
    call = torch.compile(lambda mixer, x: mixer(x), backend=counter, fullgraph=True)

    def run(mixer, length=70):
        weight = mixer.out_proj.weight
        x = torch.randn(2, length, len(weight), device=weight.device, dtype=weight.dtype)
        found, expected = call(mixer, x).float(), mixer(x).float()
        assert (found - expected).norm() < 0.03 * expected.norm()
        counter.graphs[:-1] = []
        return counter.frame_count, our_ops(counter)

    return run


def test_layers_share_a_graph_and_an_unfused_one_has_its_own(twins, compiled):
    fused, stock, _ = twins(DELTA)
    first, second = mixers(fused)
    second.layer_idx = first.layer_idx
    assert [compiled(first), compiled(second)] == [(1, ONE_MIXER)] * 2
    assert compiled(mixers(stock)[0]) == (2, [])


def test_one_graph_serves_every_length(twins, compiled):
    mixer = mixers(twins(DELTA)[0])[0]
    assert [compiled(mixer, n) for n in (70, 20, 200)] == [(n, ONE_MIXER) for n in (1, 2, 2)]


def test_a_compiled_layer_follows_the_switch_and_its_code(twins, compiled, monkeypatch):
    mixer = mixers(twins(DELTA)[0])[0]
    assert compiled(mixer) == (1, ONE_MIXER)
    with cutedsl.disabled():
        assert compiled(mixer) == (2, [])
    monkeypatch.setattr(sys.modules[type(mixer).__module__], "l2norm", lambda x, **_: x / 9)
    assert compiled(mixer) == (3, ONE_MIXER[:1])
