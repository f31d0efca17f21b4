"""What to try next, going by what the comparison found."""

from __future__ import annotations

from collections.abc import Iterator

from dsl_kernels.cli.compare.findings import Findings
from dsl_kernels.cli.compare.messages import Outcome

_WORTH_TRYING = 0.05  # of the GPU's time


def advise(found: Findings, ours: Outcome) -> dict[str, str]:
    """Sentences by a name that programs can test, with the likeliest gain first."""
    return dict(_advice(found, ours))


def _advice(found: Findings, ours: Outcome) -> Iterator[tuple[str, str]]:
    steps, time = found.steps, found.gpu_time
    if steps.include_compiles and ours.stats and ours.stats["compiles"]:
        yield "again", "Compare again, now that our kernels are in the cache."
    if steps.kind == "script":
        yield "steps", "Call the model or the optimizer in a loop, in the script's own process."
    elif steps.include_warm_up or (found.gpu and not time and steps.timed < 2):
        yield "steps", "Have the script take three steps or more, so that some can be profiled."
    if found.agreement and found.agreement.verdict == "other inputs":
        yield "seed", "Seed the script's data and weights, and keep it from resuming a checkpoint."
    if not found.gpu:
        yield "gpu", "Run the script on an NVIDIA GPU. `dsl-kernels doctor` checks this machine."
        return
    if ours.may_fuse:
        gain = "replays the steps of generate" if steps.kind == "generate" else "fuses small ops"
        yield (
            "fuse",
            f"Add --fuse, which {gain}. In your own code, that is dsl_kernels.fuse(model).",
        )
    is_costly = not time or found.waits_for_host or time.optimizer_share >= _WORTH_TRYING
    if ours.has_slow_optimizer and is_costly:
        yield "fused optimizer", "Give the optimizer fused=True, so that it runs as a few kernels."
    reasons = [why for each in ours.stats["reasons"].values() for why in each] if ours.stats else []
    costly = [each.why for each in time.left if each.share >= _WORTH_TRYING] if time else []
    if any("dsl-kernels tune" in why for why in reasons):
        yield (
            "tune",
            "Run `dsl-kernels tune`, which checks our kernels on this card and enables them.",
        )
    elif found.verdict == "slower" or any("by the profile for" in why for why in costly):
        yield (
            "tune",
            "Record the job with `dsl-kernels run --record job.json`, and have `dsl-kernels tune "
            "--workload job.json` time its own calls on this card.",
        )
    if found.waits_for_host:
        yield (
            "host",
            "Give the GPU more to do at a time, with a larger batch, more workers to load data, or "
            'torch.compile(mode="reduce-overhead").',
        )
