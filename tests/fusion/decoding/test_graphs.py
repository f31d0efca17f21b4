"""What only a real graph can show."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_models import assert_same, generate
from torch import nn

from dsl_kernels.fusion.decoding.graphs import Graph

pytestmark = pytest.mark.gpu


@pytest.fixture
def device():
    return "cuda"


@torch.library.custom_op("tests::waiting", mutates_args=())
def waiting(x: torch.Tensor) -> torch.Tensor:
    return x * (x.abs().sum().item() > 0)


def copied_behind_the_dispatcher(x):
    out, stream = torch.empty_like(x), torch.cuda.current_stream().cuda_stream
    numbers = map(ctypes.c_void_p, (out.data_ptr(), x.data_ptr(), x.nbytes, stream))
    assert not ctypes.CDLL("libcuda.so.1").cuMemcpyDtoDAsync_v2(*numbers)
    return out


def ending_in(function, models):
    class Norm(nn.Module):
        def forward(self, x):
            return function(x)

    for model in models:
        model.model.norm = Norm()
    return models


def test_a_failed_capture_leaves_the_process_healthy(twins, steps):
    fused, stock = ending_in(waiting, twins())
    for _ in range(2):
        assert_same(generate(fused), generate(stock))
    replayed, reasons = steps()
    assert not replayed and len(reasons) == 1
    assert torch.rand(8, device="cuda").isfinite().all()
    torch.cuda.empty_cache()
    fused, stock = twins()
    assert_same(generate(fused), generate(stock))
    assert steps() == (8, [])


def test_a_kernel_that_the_dispatcher_never_sees_is_captured_too(twins, steps):
    fused, stock = ending_in(copied_behind_the_dispatcher, twins())
    assert_same(generate(fused), generate(stock))
    assert steps() == (8, [])


def test_other_threads_draw_numbers_and_wait_for_the_device_during_a_capture():
    x, waits = torch.ones(8, device="cuda"), []
    with ThreadPoolExecutor(1) as pool:

        def run():
            assert pool.submit(lambda: torch.rand(8, device="cuda").sum().item()).result() > 0
            waits.append(pool.submit(torch.cuda.synchronize))
            x.mul_(2)

        graph = Graph(run, x.device, pool)
        waits[0].result()
    graph.launch(), graph.launch(), graph.join()
    assert x.tolist() == [4] * 8


def test_a_step_that_computes_in_much_memory_gives_it_back(twins, steps):
    fused, stock = ending_in(lambda x: x + x.new_zeros(1 << 27).add_(x.sum() * 0)[0], twins())
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(2):
        found = generate(fused)
        assert torch.cuda.memory_reserved() < before + (1 << 28)
    assert_same(found, generate(stock))
    assert steps() == (8 + 11, [])


def test_no_memory_is_kept_between_calls(twins):
    fused, _ = twins()
    used = []
    for length in range(9, 15):
        generate(fused, length=length)
        gc.collect()
        used.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert len(set(used[1:])) == 1
