import random

import pytest
import torch
from layouts import divide, random_shape, random_view, sweep_offsets

from dsl_kernels.policy import strided
from dsl_kernels.policy.strided import Dimension, Divisor


def test_a_divisor_is_exact_up_to_the_limit():
    rng, top = random.Random(0), strided.MOST_ACCESSES
    values = [*range(1, 70), top, *(2**bits + d for bits in range(2, 31) for d in (-1, 0, 1))]
    for value in values + [rng.randint(1, top) for _ in range(200)]:
        by, edge = Divisor.of(value), top // value * value
        assert by.multiplier < 2**32
        for number in (0, value - 1, value, edge - 1, edge, top, rng.randint(0, top)):
            assert divide(number, by) == number // value


def test_dimensions_merge_only_where_every_tensor_agrees():
    assert strided.merge((2, 1, 3, 4), [(12, 99, 4, 1), (0, 7, 0, 0)]) == [Dimension(24, (1, 0))]
    assert strided.merge((2, 3, 4), [(12, 4, 1), (1, 8, 2)]) == [
        Dimension(12, (1, 2)),
        Dimension(2, (12, 1)),
    ]
    assert strided.merge((), [(), ()]) == [Dimension(1, (1, 1))]


@pytest.mark.parametrize("item_size", [1, 2, 4, 8])
def test_a_sweep_visits_every_element_once(item_size):
    rng, kinds = random.Random(item_size), set()
    for _ in range(300):
        shape = random_shape(rng, 3000, most_rank=rng.choice((1, 2, 6)))
        views = [random_view(rng, shape, torch.uint8, "cpu", broadcast=i > 0) for i in range(3)]
        layouts = [view.stride() for view in views]
        sweep = strided.sweep(strided.merge(shape, layouts), item_size, 16)
        kinds.add((sweep.by_vectors, sweep.tail > 0))

        numbers = torch.arange(max(view.untyped_storage().nbytes() for view in views))
        expected = torch.stack([numbers.as_strided(shape, each).flatten() for each in layouts])
        visited = torch.stack(sweep_offsets(sweep, item_size))
        assert torch.equal(visited[:, visited[0].argsort()], expected[:, expected[0].argsort()])
    assert kinds == {(0, False), (1, False), (1, True)}


def test_vectors_need_aligned_addresses_and_rows():
    rows = [Dimension(64, (1, 1)), Dimension(5, (64, 72))]
    assert strided.sweep(rows, 2, alignment=16).by_vectors
    assert not strided.sweep(rows, 2, alignment=8).by_vectors
    assert not strided.sweep(rows, 1, alignment=16).by_vectors


def test_reach_counts_accesses_and_not_elements():
    long = [Dimension(2**33, (1, 1))]
    assert strided.sweep(long, 2, alignment=16).walk.steps == 2**30
    assert strided.sweep(long, 2, alignment=2) is None
    assert strided.sweep([Dimension(2, (1, 2**31))], 2, alignment=16) is None
    deep = [Dimension(2, (3**i, 5**i)) for i in range(9)]
    assert strided.sweep(deep[:8], 4, alignment=16).walk.rank == 8
    assert strided.sweep(deep, 4, alignment=16) is None
