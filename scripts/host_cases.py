"""What `overheads.py` times. This imports only PyTorch, and for the models, transformers."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention as attention

HALF = {"device": "cuda", "dtype": torch.bfloat16}
LONGEST = 8192  # More sizes than a run has calls, so that none comes twice.


class Case(NamedTuple):
    name: str
    run: Callable[[], object]
    calls: int = 50
    """In one timed burst. More would fill the GPU's queue, and time the GPU."""


def calls() -> Iterator[Case]:
    x, q = torch.randn(64, 256, device="cuda"), torch.randn(1, 12, 197, 64, **HALF)
    yield Case("declined attention", partial(attention, q, q, q))
    yield Case("declined topk", partial(torch.topk, x.double(), 8))
    yield Case("declined minimum", partial(torch.minimum, x, x))
    yield Case(
        "declined minimum, with gradients", partial(torch.minimum, x.clone().requires_grad_(), x)
    )
    yield Case("routed topk, k = 1", partial(torch.topk, x, 1))
    yield Case("routed topk, unsorted", partial(torch.topk, x, 8, sorted=False))
    yield Case("routed topk, 1 x 128256", partial(torch.topk, x.new_empty(1, 128256).normal_(), 50))

    tokens, keys = torch.randn(LONGEST, 256, device="cuda"), torch.randn(1, 8, LONGEST, 128, **HALF)
    logits, wide, step = tokens.view(-1), tokens.double(), keys[:, :, :1].clone()
    mask = torch.ones(1, 1, 1, LONGEST, device="cuda", dtype=torch.bool)

    def decode(n: int) -> torch.Tensor:
        seen = keys[:, :, :n]
        return attention(step, seen, seen, mask[..., :n])

    yield _new_sizes("declined topk, new rows", lambda n: wide[:n].topk(8))
    yield _new_sizes("routed topk, new rows", lambda n: tokens[:n].topk(8))
    yield _new_sizes("routed topk, a new length", lambda n: logits[: 4096 + n].topk(8))
    yield Case("masked decode", partial(decode, 512))
    yield _new_sizes("masked decode, one more key", decode)


def _new_sizes(name: str, function: Callable[[int], object]) -> Case:
    sizes = itertools.cycle(range(64, LONGEST))
    return Case(name, lambda: function(next(sizes)))


def models() -> Iterator[Case]:
    """Small ones with random weights, which wait for the host and not for the GPU."""
    import transformers as hf

    hf.logging.set_verbosity_error()
    tokens = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False}
    whisper = hf.WhisperForConditionalGeneration(hf.WhisperConfig()).to(**HALF).eval()
    sound = torch.randn(1, 80, 3000, **HALF)
    yield Case("Whisper, 16 tokens", partial(whisper.generate, sound, **tokens), 1)
    t5 = hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0)).to(**HALF).eval()
    text = torch.randint(1000, (1, 32), device="cuda")
    yield Case("T5, 16 tokens", partial(t5.generate, text, **tokens), 1)
    vit, image = hf.ViTModel(hf.ViTConfig()).to(**HALF).eval(), torch.randn(1, 3, 224, 224, **HALF)
    yield Case("ViT, batch 1", partial(torch.no_grad()(vit), image), 5)
    yield Case("PPO update", _ppo_update(), 20)


def _ppo_update() -> Callable[[], None]:
    layers = torch.nn.Linear(32, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2)
    network = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(network.parameters())
    states, (advantages, returns) = torch.randn(256, 32).cuda(), torch.randn(2, 256).cuda()

    def update() -> None:
        log_ratios, values = network(states).unbind(1)
        ratios = log_ratios.exp()
        gain = torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
        error = torch.maximum((values - returns) ** 2, (values.clamp(-0.2, 0.2) - returns) ** 2)
        optimizer.zero_grad()
        (error - gain).mean().backward()
        optimizer.step()

    return update
