import random

import pytest
import torch
from layouts import random_shape, random_view

from dsl_kernels.policy import minmax as policy
from dsl_kernels.policy.minmax import MinMaxCall
from dsl_kernels.policy.spec import Decline
from dsl_kernels.policy.workload.fields import from_json, to_json

OP, ARCH = "minimum_backward", "sm_90a"


def test_one_kernel_a_dtype_serves_every_layout():
    specs = set()
    for dtype in policy.ITEM_SIZES:
        calls = [
            MinMaxCall((), dtype),
            MinMaxCall((2**31,), dtype),
            MinMaxCall((5, 7), dtype, grad_strides=(0, 0), b_strides=(1, 5), aligned=False),
        ]
        (spec,) = {policy.decide(OP, call, ARCH) for call in calls}
        specs.add(spec)
    assert specs == set(policy.grid(OP, ARCH)) and len(specs) == 4


@pytest.mark.parametrize(
    "strides", [{}, {"grad_strides": (0, 0)}, {"b_strides": (0, 1)}, {"a_strides": (1, 0)}]
)
def test_broadcast_inputs_keep_the_vector_path(strides):
    assert policy.plan(MinMaxCall((100, 64), "bfloat16", **strides)).by_vectors


def test_only_a_forward_call_can_be_left_to_stock_for_speed():
    assert policy.features(MinMaxCall((10,), "float16")) is None
    assert (
        policy.features(MinMaxCall((10,), "float16", awaited_gradients=2))["gradient_bytes"] == 40
    )


def test_results_have_the_layout_that_stock_gives():
    rng = random.Random(0)
    for _ in range(1500):
        shape = random_shape(rng, 500)
        grad, a, b = (random_view(rng, shape, torch.float32, "cpu", broadcast=True) for _ in "gab")
        stock = torch.where(a == b, grad / 2, grad)
        ours = policy.result_strides(shape, a.stride(), b.stride())
        assert all(n == 1 or x == y for n, x, y in zip(shape, ours, stock.stride(), strict=True))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (MinMaxCall((4,), "int32"), "not int32"),
        (MinMaxCall((4, 0)), "empty"),
        (MinMaxCall((4, 4), a_strides=(1,)), "differ in length"),
        (MinMaxCall((-4,)), "negative"),
        (MinMaxCall((2**31,), aligned=False), "2**31"),
    ],
)
def test_declines_say_why(call, words):
    decline = policy.decide(OP, call, ARCH)
    assert isinstance(decline, Decline) and words in decline.reason


def test_a_call_survives_a_workload_file():
    call = MinMaxCall((5, 7), "float16", (0, 0), b_strides=(1, 5), aligned=False)
    assert from_json(type(call), to_json(call)) == call
