#!/usr/bin/env python3
"""Times the first step and the first `generate` of a fused two-layer Qwen3, with an empty cache.

Each runs in a new process, and then in another that finds the kernels cached. The two must give the
same result. The switch is timed apart, since on PyTorch 2.11 and 2.12 it waits for the native hook.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

JOBS = "step", "generate"


def measure(job: str, fuses_first: bool) -> dict[str, object]:
    import torch
    import transformers

    import dsl_kernels
    from dsl_kernels import cutedsl

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "vocab_size": 151936}
    length = 2048 if job == "step" else 512
    if device.type == "cpu":  # Nothing is routed, so this only shows that the script works.
        sizes, length = dict.fromkeys(sizes, 64), 32
    config = transformers.Qwen3Config(
        num_hidden_layers=2, num_attention_heads=16, num_key_value_heads=8, **sizes
    )
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        text = torch.randint(config.vocab_size, (4, length))
    given = {"input_ids": text, "attention_mask": torch.ones_like(text)}
    given["attention_mask"][0, : length // 4] = 0

    def step() -> object:
        loss = model(**given, labels=text, use_cache=False).loss
        loss.backward()
        return loss.item()

    def generate() -> object:
        options = {"max_new_tokens": 32, "do_sample": False, "pad_token_id": 0}
        return model.eval().generate(**given, **options)[:, length:].tolist()

    stages = {"enable": cutedsl.enable, "fuse": lambda: dsl_kernels.fuse(model)}
    stages = dict(reversed(stages.items())) if fuses_first else stages
    seconds = {}
    for name, stage in (stages | {"first": step if job == "step" else generate}).items():
        start = time.perf_counter()
        result = stage()
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds[name] = time.perf_counter() - start
    stats = cutedsl.stats()
    counts = {name: stats[name] for name in ("compiles", "compile_seconds", "failures")}
    return seconds | counts | {"result": result}


def run_ranks(job: str, cache: str, ranks: int) -> list[dict]:
    command = [sys.executable, *sys.argv, "--measure", job]
    environment = os.environ | {"DSL_KERNELS_CACHE_DIR": cache}
    started = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(ranks)
    ]
    outputs = [each.communicate()[0] for each in started]
    if any(each.returncode for each in started):
        sys.exit(f"The {job} failed.")
    return [json.loads(each.splitlines()[-1]) for each in outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cores", type=int, help="use only this many of the cores")
    parser.add_argument("--ranks", type=int, default=1, help="processes that share the cache")
    parser.add_argument("--fuse-first", action="store_true", help="call fuse before enable")
    parser.add_argument("--measure", choices=JOBS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(json.dumps(measure(options.measure, options.fuse_first)))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.cores])
    print(f"{len(os.sched_getaffinity(0))} cores, {options.ranks} at a time. Times are in seconds.")
    print("job       cache  enable   fuse  first  compiles  their time  failures")
    for job in JOBS:
        results = []
        with tempfile.TemporaryDirectory() as cache:
            for state in "empty", "full":
                ranks = run_ranks(job, cache, options.ranks)
                results += [each["result"] for each in ranks]
                times = [max(x[name] for x in ranks) for name in ("enable", "fuse", "first")]
                names = "compiles", "compile_seconds", "failures"
                sums = [sum(x[name] for x in ranks) for name in names]
                row = "{:9} {:5} {:7.1f} {:6.1f} {:6.1f} {:9} {:11.1f} {:9}"
                print(row.format(job, state, *times, *sums), flush=True)
        if any(each != results[0] for each in results):
            sys.exit(f"The {job} gave different results from run to run.")


if __name__ == "__main__":
    main()
