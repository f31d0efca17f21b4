"""Every job, by group, with the sides that it runs on."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import compiled
import fine_tuning
import host_bound
import hybrid
import masked
import mixtures
import sampling
from job import BY_HAND, ENABLED, FUSED, STOCK, Job

GROUPS: dict[str, list[Callable[[str], Job]]] = {
    "fine-tuning": [
        fine_tuning.packed_qwen3,
        fine_tuning.padded_qwen3,
        fine_tuning.windowed_gemma3,
        fine_tuning.masked_bert,
    ],
    "hybrid": [
        hybrid.qwen35_prompt,
        hybrid.qwen35_fine_tuning,
        hybrid.granite_prompt,
        hybrid.granite_fine_tuning,
    ],
    "mixtures": [
        mixtures.qwen3_moe_fine_tuning,
        mixtures.qwen35_moe_fine_tuning,
        mixtures.gpt_oss_prompt,
        mixtures.gpt_oss_fine_tuning,
    ],
    "compiled": [
        compiled.compiled_fine_tuning,
        compiled.compiled_prefill,
        compiled.compiled_encoder,
    ],
    "masked": [masked.padded_bert, masked.biased_t5, masked.windowed_mistral, masked.biased_beit],
    "changing": [masked.changing_lengths],
    "sampling": [sampling.top_k_sampling, sampling.top_p_sampling, sampling.search],
    "host-bound": [
        host_bound.greedy_qwen3,
        host_bound.whisper,
        host_bound.t5,
        host_bound.vit,
        host_bound.ppo,
    ],
}


class Entry(NamedTuple):
    group: str
    build: Callable[[str], Job]

    @property
    def is_large(self) -> bool:
        """Whether its sides need too much memory to be on the GPU together."""
        return self.group in ("fine-tuning", "hybrid", "mixtures")

    @property
    def sides(self) -> tuple[str, ...]:
        if self.group == "compiled" or self.build is sampling.search:  # There is nothing to fuse.
            return STOCK, ENABLED
        if self.group in ("hybrid", "mixtures"):  # No hook can see what takes their time.
            return STOCK, FUSED
        is_decoder = self.group == "fine-tuning" and self.build is not fine_tuning.masked_bert
        return STOCK, ENABLED, FUSED, *(BY_HAND if is_decoder else ())


JOBS = {build.__name__: Entry(group, build) for group in GROUPS for build in GROUPS[group]}
