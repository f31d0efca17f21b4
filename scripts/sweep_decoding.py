#!/usr/bin/env python3
"""Generates with a tiny model of each architecture, fused and not, and says which are replayed.

The fused model is fed stock's tokens, so the two cannot part ways, and all their logits must agree.
With no GPU, each program runs op by op in place of its graph.
"""

import argparse
import multiprocessing
import sys
import warnings
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import eager_graphs
import tiny_models
import torch
import transformers

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.fusion.decoding.learner import LEARNING

DEVICE = "cuda" if torch.cuda.device_count() else "cpu"
TOKENS = 2 * tiny_models.WINDOW
GREEDY = {"do_sample": False, "num_beams": 1, "use_cache": True}
OPTIONS = {"max_new_tokens": TOKENS, "output_logits": True, "return_dict_in_generate": True}


def outcome(name: str) -> tuple[str, str, str]:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    if DEVICE == "cpu":
        eager_graphs.install()
    try:
        model = tiny_models.build(name, DEVICE)
        options = tiny_models.prompt(model) | OPTIONS | GREEDY
        stock = model.generate(**options)
        expected = torch.stack(stock.logits).clamp(min=-1e4)
    except Exception as error:
        return name, "unbuilt", f"{type(error).__name__}: {error}"[:100].replace("\n", " ")

    def follow(text: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        wanted = stock.sequences[:, text.shape[1], None]
        return torch.full_like(scores, -torch.inf).scatter(1, wanted, 0)

    try:
        dsl_kernels.fuse(model)
        cutedsl.stats(reset=True)
        found = torch.stack(model.generate(**options, logits_processor=[follow]).logits)
    except Exception as error:
        return name, "wrong", repr(error)[:200]
    errors = (found.clamp(min=-1e4) - expected).norm(dim=-1) / expected.norm(dim=-1)
    if (worst := errors.max().item()) > 2e-3 or found.isnan().any():
        return name, "wrong", f"its logits are {worst:.1%} off"
    stats = cutedsl.stats()
    if stats["calls"].get("generate", {}).get("jit", 0) > 0.8 * TOKENS:
        return name, "served", ""
    reasons = stats["reasons"].get("generate", {}).keys() - {LEARNING}
    return name, "declined", "; ".join(reasons) or "it has a loop of its own"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(tiny_models.architectures()))
    parser.add_argument("--jobs", type=int, default=1)
    arguments, counts = parser.parse_args(), Counter[str]()
    with multiprocessing.get_context("fork").Pool(arguments.jobs) as pool:
        for name, verdict, detail in pool.imap_unordered(outcome, arguments.names):
            counts[verdict] += 1
            print(f"{verdict:9}{name}: {detail}".removesuffix(": "), flush=True)
    built = counts.total() - counts["unbuilt"]
    print(f"{counts['served']} of {built} are served: {dict(counts)}")
    sys.exit(bool(counts["wrong"]))
