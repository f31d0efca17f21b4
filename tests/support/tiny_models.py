"""A small random model of each architecture in transformers that can generate."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

MAPPINGS = {
    "CAUSAL_LM": transformers.AutoModelForCausalLM,
    "SEQ_TO_SEQ_CAUSAL_LM": transformers.AutoModelForSeq2SeqLM,
    "SPEECH_SEQ_2_SEQ": transformers.AutoModelForSpeechSeq2Seq,
    "IMAGE_TEXT_TO_TEXT": transformers.AutoModelForImageTextToText,
}
VOCABULARY, WINDOW, MOST_PARAMETERS = 200, 24, 60_000_000
SIZES = {
    64: "hidden_size d_model n_embd dim embed_dim word_embed_proj_dim emb_dim embedding_size "
    "out_hidden_size lru_width attention_hidden_size hidden_dim model_dim",
    96: "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size dff "
    "intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size mlp_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads num_hidden_layers n_layer n_layers num_layers",
    2: "num_key_value_heads num_experts_per_tok encoder_layers decoder_layers num_decoder_layers "
    "num_experts_per_token linear_num_key_heads depth moe_topk moe_k top_k_experts "
    "num_global_key_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    16: "head_dim d_kv kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim kv_lora_rank "
    "q_lora_rank linear_key_head_dim linear_value_head_dim state_size mamba_d_state mamba_d_head "
    "ssm_state_size mamba_head_dim global_head_dim hidden_size_per_layer_input chunk_size "
    "mamba_chunk_size",
    8: "rotary_dim mamba_n_heads mamba_num_heads",
    128: "mamba_d_ssm",
    WINDOW: "sliding_window attention_chunk_size",
    VOCABULARY: "vocab_size decoder_vocab_size vocab_size_per_layer_input",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
UNSET = "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"
LAYOUTS = {"attn_layer_period": 2, "attn_layer_offset": 1, "attn_layer_indices": [1, 3]}
SPECIAL = {
    "mamba2": {"num_heads": 8},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "gpt_neo": {"attention_layers": ["global", "local"] * 2, "window_size": 256},
}


def architectures():
    """Each model class by name, with its model type and the auto class that builds it."""
    found = {}
    for mapping, auto in MAPPINGS.items():
        for kind, name in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES").items():
            found.setdefault(name, (kind, auto))
    return found


def build(name, device="cpu", dtype=torch.float32, **changes):
    kind, auto = architectures()[name]
    default = transformers.AutoConfig.for_model(kind)
    config = type(default).from_dict(shrunk(default.to_dict()) | SPECIAL.get(kind, {}) | changes)
    rope = getattr(config.get_text_config(), "rope_parameters", None)
    if rope and kind.startswith(("qwen2_vl", "qwen2_5_vl", "paddleocr")):
        rope["mrope_section"] = [2, 3, 3]
    if auto is transformers.AutoModelForCausalLM and hasattr(config, "is_decoder"):
        config.is_decoder = True
    with torch.device("meta"):
        if auto.from_config(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it is still large")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=dtype)
    for each in model.parameters():  # Weights as small as the default's would hide most faults.
        if each.ndim > 1:
            each.data.normal_(std=each.shape[-1] ** -0.5)
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, pad_token_id=0)
    if config.is_encoder_decoder:
        model.generation_config.decoder_start_token_id = 2
    return model.to(device).eval()


def shrunk(fields):
    layers, small = fields.get("num_hidden_layers"), {}
    for name, value in fields.items():
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            value = shrunk(value)
        elif type(value) is int and name in SMALL and value > 0:
            value = SMALL[name]
        elif type(value) is int and name.endswith(("token_id", "token_index")):
            value = min(value, 1 if name.startswith("pad") else VOCABULARY - 1)
        elif name == "mrope_section" and value:
            value = [2, 3, 3]
        elif name == "per_layer_config" and value:
            value = {}
        elif value is None and name in UNSET:
            value = SMALL[name]
        elif isinstance(value, list) and len(value) == layers:
            kinds = [each for place, each in enumerate(value) if each not in value[:place]]
            value = ((kinds * 4)[: 4 - 1] + value[-1:]) if len(kinds) < 4 else kinds[:4]
        small[name] = value
    small |= {name: value for name, value in LAYOUTS.items() if name in small}
    if "kv_lora_rank" in small:
        small["num_key_value_heads"] = small.get("num_attention_heads")
        small.pop("qk_head_dim", None)
    return small


def prompt(model, batch=2, length=9):
    """The arguments of `generate`. A text's first row is padded."""
    generator, device = torch.Generator().manual_seed(length), model.device
    if model.main_input_name == "input_features":
        shape = batch, model.config.num_mel_bins, 2 * model.config.max_source_positions
        return {"input_features": torch.randn(shape, generator=generator).to(device, model.dtype)}
    if model.main_input_name == "input_values":
        return {"input_values": torch.randn(batch, 4000, generator=generator).to(device)}
    text = torch.randint(3, VOCABULARY - 1, (batch, length), generator=generator).to(device)
    mask = torch.ones_like(text)
    if batch > 1:
        mask[0, slice(-3, None) if model.config.is_encoder_decoder else slice(3)] = 0
    return {"input_ids": text * mask, "attention_mask": mask}


def generate(model, tokens=12, *, batch=2, length=9, **options):
    defaults = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    given = prompt(model, batch, length) | defaults | options
    return model.generate(**given, max_new_tokens=tokens)


def assert_same(found, expected):
    assert found.sequences.equal(expected.sequences)
    logits = torch.stack(found.logits), torch.stack(expected.logits)
    torch.testing.assert_close(*logits, atol=2e-3, rtol=2e-3)
