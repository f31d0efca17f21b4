"""Each test runs on real graphs and kernels, and on the CPU with each program run op by op."""

import eager_graphs
import pytest
import tiny_models
import torch

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.fusion.decoding.learner import LEARNING


@pytest.fixture(autouse=True)
def replays(device, monkeypatch):
    if device == "cpu":
        eager_graphs.install(monkeypatch.setattr)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, threads make these tiny ops ten times slower.
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def twins(device):
    """Builds a model twice, and gives the fused one and then the stock one."""

    def build(name="Qwen3ForCausalLM", dtype=torch.float32, **changes):
        fused, stock = (tiny_models.build(name, device, dtype, **changes) for _ in range(2))
        dsl_kernels.fuse(fused)
        return fused, stock

    return build


@pytest.fixture
def steps():
    """A function that gives the steps replayed since its last call, and why others were not."""

    def taken():
        stats = cutedsl.stats(reset=True)
        replayed = stats["calls"].get("generate", {}).get("jit", 0)
        return replayed, sorted(stats["reasons"].get("generate", {}).keys() - {LEARNING})

    return taken
