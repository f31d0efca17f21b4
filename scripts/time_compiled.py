#!/usr/bin/env python3
"""Times unchanged transformers models under `torch.compile`, with routing on and without us.

Each side has a process of its own, and stock's never imports this package. The models have their
real widths, random weights and a few layers.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import transformers
from torch import Tensor

Job = Callable[[], Tensor]

# Qwen3-1.7B, with 4 of its 28 layers.
QWEN = transformers.Qwen3Config(
    num_hidden_layers=4,
    hidden_size=2048,
    intermediate_size=6144,
    num_attention_heads=16,
    num_key_value_heads=8,
    tie_word_embeddings=True,
    use_cache=False,
)


def packed(length: int = 8192) -> dict[str, Tensor]:
    """Documents of 1,000 tokens, which transformers tells apart by their positions."""
    tokens = torch.randint(QWEN.vocab_size, (1, length))
    return {"input_ids": tokens, "position_ids": torch.arange(length)[None] % 1000}


def prefill() -> Job:
    model = torch.compile(transformers.AutoModel.from_config(QWEN, dtype=torch.bfloat16).eval())
    batch = packed()
    return torch.no_grad()(lambda: model(**batch).last_hidden_state)


def encoder() -> Job:
    config = transformers.ModernBertConfig(num_hidden_layers=6)
    model = torch.compile(transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval())
    tokens = torch.randint(50_000, (4, 4096))
    mask = (torch.arange(4096) < torch.linspace(1024, 4096, 4)[:, None]).long()
    return torch.no_grad()(lambda: model(tokens, mask).last_hidden_state[:, :1024])


def fine_tuning() -> Job:
    model = transformers.AutoModelForCausalLM.from_config(QWEN, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    compiled, batch = torch.compile(model), packed()

    def step() -> Tensor:
        loss = compiled(**batch, labels=batch["input_ids"]).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


JOBS = {job.__name__: job for job in (prefill, encoder, fine_tuning)}


def milliseconds(job: Job) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    job()
    torch.cuda.synchronize()
    return 1000 * (time.perf_counter() - start)


def measure(name: str, side: str, before_timing: Callable[[], None] = lambda: None) -> None:
    if side == "routed":
        from dsl_kernels import cutedsl

        cutedsl.enable()
    torch.manual_seed(0)
    with torch.device("cuda"):
        job = JOBS[name]()
    report = {"job": name, "side": side, "first_run_s": round(milliseconds(job) / 1000, 1)}
    report["mean_magnitude"] = job().float().abs().mean().item()
    before_timing()
    report["ms"] = round(statistics.median(milliseconds(job) for _ in range(15)), 2)
    if side == "routed":
        report["calls"] = cutedsl.stats()["calls"]
    print(json.dumps(report))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--side", choices=["stock", "routed"], help="run one, in this process")
    arguments = parser.parse_args()
    for name in arguments.jobs:
        if arguments.side:
            measure(name, arguments.side)
            continue
        for side in "stock", "routed":
            with tempfile.TemporaryDirectory() as cold:  # The first run then includes Inductor's.
                environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cold}
                command = [sys.executable, __file__, name, "--side", side]
                subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    main()
