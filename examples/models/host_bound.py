"""Jobs whose GPU waits for the host. They show what routing costs where it has little to gain."""

from __future__ import annotations

from functools import partial

import configs
import torch
import transformers
from job import TOY, Job, prepared

_TOKENS = 2 if TOY else 16
_GREEDY = {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS, "do_sample": False}


def greedy_qwen3(side: str) -> Job:
    model = prepared(configs.build(transformers.AutoModelForCausalLM, configs.qwen3(28)), side)
    run = partial(model.eval().generate, torch.randint(500, (1, 128)), **_GREEDY)
    return Job("The whole Qwen3-1.7B generates 16 tokens", run)


def whisper(side: str) -> Job:
    toy = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 24, "encoder_ffn_dim": 24}
    config = transformers.WhisperConfig(**toy if TOY else {})
    model = prepared(transformers.WhisperForConditionalGeneration(config).bfloat16().eval(), side)
    sound = torch.randn(1, 80, 3000, dtype=torch.bfloat16)
    return Job("Whisper decodes 16 tokens", partial(model.generate, sound, **_GREEDY))


def t5(side: str) -> Job:
    toy = {"num_layers": 1, "d_model": 32}
    config = transformers.T5Config(decoder_start_token_id=0, **toy if TOY else {})
    model = prepared(transformers.T5ForConditionalGeneration(config).bfloat16().eval(), side)
    text = torch.randint(1000, (1, 32))
    return Job("T5 decodes 16 tokens", partial(model.generate, text, **_GREEDY))


def vit(side: str) -> Job:
    config = configs.sized(transformers.ViTConfig, {"hidden_size": 24})
    model = prepared(transformers.ViTModel(config).bfloat16().eval(), side)
    image = torch.randn(1, 3, 224, 224, dtype=torch.bfloat16)
    return Job("ViT classifies one image", partial(torch.no_grad()(model), image))


def ppo(side: str) -> Job:
    network = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2))
    optimizer = torch.optim.Adam(prepared(network, side).parameters())
    states, (advantages, returns) = torch.randn(256, 32), torch.randn(2, 256)

    def update() -> None:
        log_ratios, values = network(states).unbind(1)
        ratios = log_ratios.exp()
        gain = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
        error = torch.maximum((values - returns) ** 2, (values.clamp(-0.2, 0.2) - returns) ** 2)
        optimizer.zero_grad()
        (error - gain).mean().backward()
        optimizer.step()

    return Job("A PPO update", update)
