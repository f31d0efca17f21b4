#!/usr/bin/env python3
"""Generates with a tiny model of each architecture, fused and not, and says which are replayed.

The fused model is fed stock's tokens, so the two cannot part ways, and all their logits must agree.
Stock runs on the CPU, so that the jobs do not queue for one GPU, and a model that is built wrongly
cannot spoil a job's context. Only a model that disagrees is judged again by stock on the GPU.
With no GPU, each program runs op by op in place of its graph.
"""

import argparse
import multiprocessing
import sys
import time
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import eager_graphs
import tiny_models
import torch
import transformers

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.fusion.decoding.learner import LEARNING, SHORT

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
TOKENS = 2 * tiny_models.WINDOW
GREEDY = {"do_sample": False, "num_beams": 1, "use_cache": True}
OPTIONS = {"max_new_tokens": TOKENS, "output_logits": True, "return_dict_in_generate": True}


def outcome(name: str) -> tuple[str, str, str, float]:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    if DEVICE == "cpu":
        eager_graphs.install()
    start, (verdict, detail) = time.monotonic(), judge(name, "cpu")
    if verdict == "wrong" and DEVICE != "cpu":
        verdict, detail = judge(name, DEVICE)
    return name, verdict, detail, time.monotonic() - start


def judge(name: str, stock_device: str) -> tuple[str, str]:
    try:
        model = tiny_models.build(name, stock_device)
        stock = model.generate(**tiny_models.prompt(model) | OPTIONS | GREEDY)
        expected = torch.stack(stock.logits).clamp(min=-1e4)
    except Exception as error:
        return "unbuilt", f"{type(error).__name__}: {error}"[:100].replace("\n", " ")

    def follow(text: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        wanted = sequences[:, text.shape[1], None]
        return torch.full_like(scores, -torch.inf).scatter(1, wanted, 0)

    try:
        model, sequences = tiny_models.build(name, DEVICE), stock.sequences.to(DEVICE)
        options = tiny_models.prompt(model) | OPTIONS | GREEDY
        dsl_kernels.fuse(model)
        cutedsl.stats(reset=True)
        found = torch.stack(model.generate(**options, logits_processor=[follow]).logits)
        found = found.to(stock_device)
    except Exception as error:
        return "wrong", repr(error)[:200]
    errors = (found.clamp(min=-1e4) - expected).norm(dim=-1) / expected.norm(dim=-1)
    if (worst := errors.max().item()) > 2e-3 or found.isnan().any():
        return "wrong", f"its logits are {worst:.1%} off"
    stats = cutedsl.stats()
    if stats["calls"].get("generate", {}).get("jit", 0) > 0.8 * TOKENS:
        return "served", ""
    reasons = stats["reasons"].get("generate", {}).keys() - {LEARNING, SHORT}
    return "declined", "; ".join(reasons) or "it has a loop of its own"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(tiny_models.architectures()))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--shard", default="1/1", help="K/N takes every Nth model, from the Kth")
    parser.add_argument("--seconds", type=float, default=3600, help="then lists what is unfinished")
    arguments, counts = parser.parse_args(), Counter[str]()
    shard, shards = map(int, arguments.shard.split("/"))
    left, end = arguments.names[shard - 1 :: shards], time.monotonic() + arguments.seconds
    with multiprocessing.get_context("fork").Pool(arguments.jobs) as pool:
        outcomes = pool.imap_unordered(outcome, list(left))
        with suppress(multiprocessing.TimeoutError):  # A job that has died never answers.
            while left:
                name, verdict, detail, seconds = outcomes.next(max(0, end - time.monotonic()))
                left.remove(name)
                counts[verdict] += 1
                line = f"{verdict:9}{seconds:5.1f} s  {name}: {detail}"
                print(line.removesuffix(": "), flush=True)
    built = counts.total() - counts["unbuilt"]
    print(f"{counts['served']} of {built} are served: {dict(counts)}")
    if left:
        print("unfinished:", *left)
    sys.exit(bool(counts["wrong"] or left))
