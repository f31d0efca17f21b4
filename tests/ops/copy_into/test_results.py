"""What the copy kernels write, and that they write nothing else."""

import itertools
import random

import pytest
import torch
from layouts import INTEGERS, assert_same_bits, random_bits, random_shape, random_view, whole
from witness import served

import dsl_kernels
from dsl_kernels import copy_into, cutedsl
from dsl_kernels.ops.copy_into.benchmarks import PERMUTATIONS

pytestmark = pytest.mark.gpu


def check(dst, src):
    expected = whole(dst).clone()
    expected.as_strided(dst.shape, dst.stride(), dst.storage_offset()).copy_(src)
    with served("copy_into"):
        assert copy_into(dst, src) is dst
    assert_same_bits(whole(dst), expected)


def check_permutation(shape, order, dtype):
    src = random_bits(shape, dtype, "cuda").permute(order)
    check(random_bits(src.shape, dtype, "cuda"), src)


def shape_for(spec):
    """A transposition for that very kernel, with a ragged edge and many tiles for each block."""
    rung = dict(spec.rung)
    side, size = rung.get("side", 1), rung["item_size"]
    if rung["family"] == "rows":
        return (301, 299, 129), INTEGERS[size]
    cells = 2400 // side | 1
    return (cells * side, (cells + 2) * side, max(1, size // 8)), INTEGERS[min(size, 8)]


GRID = dsl_kernels.registered_ops()["copy_into"].specs("sm_90a")


@pytest.mark.parametrize("spec", GRID, ids=str)
def test_each_kernel_at_a_size_that_fills_the_device(spec):
    shape, dtype = shape_for(spec)
    src = random_bits(shape, dtype, "cuda").transpose(0, 1)
    dst = random_bits(src.shape, dtype, "cuda")
    assert cutedsl.explain(copy_into, dst, src).kernel.startswith(str(spec).removesuffix("sm_90a]"))
    check(dst, src)


@pytest.mark.parametrize("dtype", [*INTEGERS.values(), torch.complex128])
def test_random_permutations_slices_and_broadcasts(dtype):
    rng = random.Random(str(dtype))
    for _ in range(250):
        shape = random_shape(rng, 300_000, rng.choice((2, 3, 6, 8)))
        dst = random_view(rng, shape, dtype, "cuda")
        check(dst, random_view(rng, shape, dtype, "cuda", broadcast=True))


@pytest.mark.parametrize("shape", [(3, 4, 5, 6, 7, 8), (8, 2, 16, 1, 24, 8)])
def test_every_permutation_of_rank_six(shape):
    source = random_bits(shape, torch.float16, "cuda")
    target = torch.empty_like(source)
    with served("copy_into"):
        for order in itertools.permutations(range(6)):
            src = source.permute(order)
            assert_same_bits(copy_into(target.view(src.shape), src), src)


@pytest.mark.parametrize("name", PERMUTATIONS)
def test_the_benchmarked_copies(name):
    shape, order, dtype = PERMUTATIONS[name]
    check_permutation(shape, order, getattr(torch, dtype))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.complex64])
def test_bits_are_moved_and_not_converted(dtype):
    check_permutation((72, 136), (1, 0), dtype)


@pytest.mark.parametrize("dtype", INTEGERS.values())
def test_matching_strides_at_any_length_and_a_broadcast_source(dtype):
    for n in (*range(1, 35), 4095, 4097, 100_003):
        dst, src = (random_bits((n + 16,), dtype, "cuda")[:n] for _ in range(2))
        check(dst, src)
        check(dst, src[:1].expand(n))


def test_offsets_past_four_gibibytes():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free memory")
    far = torch.empty(80, 1 << 24, dtype=torch.int32, device="cuda")[:, :64]
    for near in (random_bits(s, torch.int32, "cuda") for s in ((80, 64), (64, 80))):
        near = near if near.shape == far.shape else near.t()
        with served("copy_into"):
            assert torch.equal(copy_into(far, near), near)
            assert torch.equal(copy_into(torch.zeros_like(near), far), near)


def test_the_profiler_sees_one_launch_of_ours(kernel_names):
    src = torch.randn(256, 512, device="cuda")
    same, transposed = torch.empty_like(src), torch.empty(512, 256, device="cuda").t()
    (raw,) = kernel_names(lambda: copy_into(same, src))
    (tiled,) = kernel_names(lambda: copy_into(transposed, src))
    assert raw.startswith("dsl_kernels_Copy_rows") and tiled.startswith("dsl_kernels_Copy_tiles")
    with cutedsl.disabled():
        assert not any("dsl_kernels" in n for n in kernel_names(lambda: copy_into(same, src)))
    with cutedsl.enabled():
        assert not any("dsl_kernels" in n for n in kernel_names(lambda: transposed.copy_(src)))


def test_a_chain_of_copies_replays_in_a_cuda_graph():
    """Each launch may start early, and must still wait for the one that writes its source."""
    first = torch.randn(1024, 2048, device="cuda")
    chain = [first, *(first.new_empty(2048, 1024).t() if i % 3 else first * 0 for i in range(8))]

    def run():
        for src, dst in itertools.pairwise(chain):
            copy_into(dst, src)

    run()
    graph = torch.cuda.CUDAGraph()
    with served("copy_into"), torch.cuda.graph(graph):
        run()
    first.normal_()
    graph.replay()
    assert torch.equal(chain[-1], first)
