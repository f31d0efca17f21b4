"""Models of transformers, which are small here but unchanged."""

import copy

import pytest
import torch
import transformers

import dsl_kernels

SIZES = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "attn_implementation": "eager",
}
T5_SIZES = {"vocab_size": 128, "d_model": 64, "d_ff": 96, "num_layers": 1, "dropout_rate": 0.0}
LLAMA_LIKE = {"norm": 5, "rotary": 2, "gated": 2, "loss": 1}
FAMILIES = {
    "llama": (SIZES, LLAMA_LIKE),
    "mistral": (SIZES, LLAMA_LIKE),
    "qwen3": (SIZES, LLAMA_LIKE | {"norm": 9}),
    "gemma3_text": (SIZES, LLAMA_LIKE | {"norm": 13}),
    "phi3": (SIZES | {"partial_rotary_factor": 0.5}, LLAMA_LIKE),
    "t5": (
        T5_SIZES | {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0},
        {"norm": 7, "gated": 2},
    ),
}


def build(family, device, dtype=torch.bfloat16):
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family][0])
    kind = (
        transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    )
    model = kind.from_config(config).to(device)
    for each in model.parameters():
        if each.ndim == 1:
            each.data += torch.randn_like(each) / 8
    return model.to(dtype)


def step(model, text):
    """The logits and all the gradients."""
    model.zero_grad()
    out = model(text, labels=text)
    out.loss.backward()
    gradients = [each.grad.flatten() for each in model.parameters() if each.requires_grad]
    return out.logits.double(), torch.cat(gradients).double()


@pytest.fixture
def text(device):
    return torch.randint(2, 128, (3, 24), device=device)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_fused_and_is_no_less_accurate(family, device, launches, text):
    model = build(family, device)
    exact, theirs = step(copy.deepcopy(model).double(), text), step(model, text)
    report = dsl_kernels.fuse(model)
    assert not report.near_misses, report
    ours = step(model, text)
    assert launches() == FAMILIES[family][1]
    # Most of a whole model's error is its projections', which round by chance on either side.
    for our, their, right in zip(ours, theirs, exact, strict=True):
        assert (our - right).norm() <= 1.15 * (their - right).norm()


@pytest.mark.parametrize("family", ["qwen3", "t5"])
def test_generation_gives_the_same_text(family, device, launches, text):
    model = build(family, device, torch.float32).eval()
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    expected = model.generate(text[:1], **options)
    dsl_kernels.fuse(model)
    assert torch.equal(model.generate(text[:1], **options), expected)
    assert launches()["gated"] >= (5 if family == "t5" else 8)  # Learning a step runs it again.


def test_a_saved_model_is_the_same(tmp_path):
    model = build("llama", "cpu")
    model.save_pretrained(tmp_path / "before")
    dsl_kernels.fuse(model)
    model.save_pretrained(tmp_path / "after")
    for file in (tmp_path / "before").iterdir():
        assert (tmp_path / "after" / file.name).read_bytes() == file.read_bytes()
    assert "_loss_function" not in vars(copy.deepcopy(model))


@pytest.mark.parametrize("is_fused_first", [False, True])
def test_lora_trains_under_autocast_and_checkpoints(is_fused_first, device, launches, text):
    peft = pytest.importorskip("peft")
    model = build("qwen3", device)
    if is_fused_first:
        dsl_kernels.fuse(model)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, config).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    original = copy.deepcopy(model)
    if not is_fused_first:
        dsl_kernels.fuse(model)
    with torch.autocast(device, torch.bfloat16):
        for ours, theirs in zip(step(model, text), step(original, text), strict=True):
            assert (ours - theirs).norm() <= 0.05 * theirs.norm()
    assert launches() == {"norm": 17, "rotary": 4, "gated": 4, "loss": 1}


def test_the_loss_takes_a_count_of_tokens(device, launches, text):
    model = build("llama", device)
    options = {"labels": text.where(text > 30, -100), "num_items_in_batch": (text > 30).sum()}
    expected = model(text, **options).loss
    dsl_kernels.fuse(model)
    torch.testing.assert_close(model(text, **options).loss, expected, rtol=1e-3, atol=0)
    assert launches()["loss"] == 1


def test_the_loss_takes_any_integer_count(device, launches, text):
    model, logits = build("llama", device), torch.randn(3, 24, 128, device=device).bfloat16()
    original = model.loss_function
    dsl_kernels.fuse(model)
    for count in range(1, 201):
        found, expected = (
            each(logits, text, 128, count) for each in (model.loss_function, original)
        )
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    assert launches() == {"loss": 200}


@pytest.mark.parametrize("way", ["loss_type", "mapping", "property", "helper"])
def test_another_loss_is_the_one_that_runs(way, device, launches, text, monkeypatch):
    from transformers.loss import loss_utils

    model = build("llama", device)
    dsl_kernels.fuse(model)
    before = model(text, labels=text).loss
    if way == "loss_type":
        model.loss_type = "ForMaskedLM"
    elif way == "mapping":
        monkeypatch.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", loss_utils.ForMaskedLMLoss)
    elif way == "property":
        model.loss_function = loss_utils.ForMaskedLMLoss
    else:
        monkeypatch.setattr(loss_utils, "fixed_cross_entropy", lambda x, *args, **kwargs: x.mean())
    found, expected = (each(text, labels=text).loss for each in (model, copy.deepcopy(model)))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=1e-3)
    assert launches()["loss"] == 1 and found != before


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("family", ["qwen3", "t5"])
def test_both_ways_fuse_the_same_layers(family, is_wrapped, device, launches, text, every_model):
    hooks = pytest.importorskip("accelerate.hooks")
    model = build(family, device)
    other = copy.deepcopy(model)
    for module in (*model.modules(), *other.modules()) if is_wrapped else ():
        if list(module.parameters()):
            hooks.add_hook_to_module(module, hooks.ModelHook())
    report = dsl_kernels.fuse(other)
    for each in model, other:
        each(text, labels=text)
        assert launches() == FAMILIES[family][1]
    assert sorted(str(every_model()).splitlines()) == sorted(str(report).splitlines())


def test_a_whole_model_compiles_as_one_graph(fresh_compiler):
    model, text = build("qwen3", "cpu", torch.float32), torch.randint(128, (1, 8))
    expected = model(text, labels=text).loss
    dsl_kernels.fuse(model)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(text, labels=text).loss, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["ddp", "fsdp", "fully_shard"])
def test_a_distributed_wrapper_trains(kind, tmp_path):
    from torch.distributed import fsdp

    model, text = build("qwen3", "cuda", torch.float32), torch.randint(128, (2, 16), device="cuda")
    original = copy.deepcopy(model)
    dsl_kernels.fuse(model)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        if kind == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        elif kind == "fsdp":
            policy = fsdp.wrap.ModuleWrapPolicy([type(model.model.layers[0])])
            model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=0)
        else:
            mesh = torch.distributed.device_mesh.DeviceMesh.from_group(
                torch.distributed.group.WORLD, "cuda"
            )
            for part in *model.model.layers, model:
                fsdp.fully_shard(part, mesh=mesh)
        losses = []
        for each in model, original:
            each(text, labels=text).loss.backward()
            torch.optim.SGD(each.parameters(), lr=0.5).step()
            losses.append(each(text, labels=text).loss)
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    calls = dsl_kernels.cutedsl.stats()["calls"]
    assert [calls[op]["jit"] for op in ("general_rms_norm", "gated_activation")] == [18, 4]
