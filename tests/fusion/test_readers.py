"""Whoever may read a function's weights gets them. Only code that is sure to drop them does not."""

import contextlib
import functools

import pytest
import torch
from attention_layers import calling, heads
from torch import nn

import dsl_kernels

SEEN = []


def attend(q, k, v):
    weights = (q @ k.mT / 4).softmax(-1)
    return weights @ v, weights


def unpacks(call):
    out, _ = call()
    return out


def names(call):
    out, weights = call()
    del weights
    return out


def indexes(call):
    return call()[0]


def indexes_later(call):
    both = call()
    return both[0] + both[0] - both[0]


def swaps(call):
    def swapped():
        out, weights = call()
        return weights, abs(-1), out

    _, _, out = swapped()
    return out


def nests(call):
    _, (out, _) = (lambda: (None, call()))()
    return out


def passes_through_blocks(call):
    def within():
        with contextlib.nullcontext():
            try:
                return call()
            finally:
                SEEN.clear()

    return within()[0]


def reads(call):
    out, weights = call()
    SEEN.append(weights)
    return out


def reads_on_one_path(call):
    out, weights = call()
    for _ in range(2):
        if out.ndim:
            SEEN[:] = [weights]
    return out


def reads_by_index(call):
    both = call()
    SEEN.append(both[-1])
    return both[0]


def reads_a_slice(call):
    both = call()
    SEEN.extend(both[1:])
    return both[0]


def reads_after_a_swap(call):
    def swapped():
        out, weights = call()
        return weights, out

    weights, out = swapped()
    SEEN.append(weights)
    return out


def reads_in_a_closure(call):
    out, weights = call()
    (lambda: SEEN.append(weights))()
    return out


def reads_by_name(call):
    out, _ = call()
    SEEN.append(locals()["_"])
    return out


def reads_the_rest(call):
    out, *rest = call()
    SEEN.extend(rest)
    return out


def reads_through_map(call):
    first = tuple(map(lambda _: call(), [0]))[0]  # noqa: C417, RUF015
    SEEN.append(first[1])
    return first[0]


def reads_from_a_generator(call):
    first = next(call() for _ in range(1))
    SEEN.append(first[1])
    return first[0]


def reads_into_an_attribute(call):
    out, reads.kept = call()
    SEEN.append(vars(reads).pop("kept"))
    return out


DROPPING = [
    unpacks,
    names,
    indexes,
    indexes_later,
    swaps,
    nests,
    passes_through_blocks,
]
READING = [each for name, each in [*globals().items()] if name.startswith("reads")]


@pytest.fixture
def model(attended):
    SEEN.clear()
    dsl_kernels.fuse(model := calling(attend))
    return model


@pytest.fixture
def operands(device):
    return heads(device, torch.bfloat16)


@pytest.mark.parametrize("caller", [*DROPPING, *READING])
def test_the_kernel_runs_only_if_the_weights_are_dropped(caller, model, operands, attended):
    out, weights = attend(*operands)
    for each in unpacks, caller, caller:
        attended()
        SEEN.clear()
        found = each(functools.partial(model, *operands))
    assert (found - out).norm() < 0.02 * out.norm()
    assert attended() == ({"attention": 1} if caller in DROPPING else {})
    assert caller in DROPPING or SEEN[0].equal(weights)


def test_a_hook_gets_the_weights_and_their_gradient(model, operands, attended):
    def hook(module, args, result):
        result[1].retain_grad()
        SEEN.append(result[1])

    with model.register_forward_hook(hook):
        model(*operands)[0].sum().backward()
    out, weights = attend(*operands)
    assert SEEN[0].equal(weights) and SEEN[0].grad.equal(*torch.autograd.grad(out.sum(), weights))
    assert not attended()


@pytest.mark.parametrize(
    ("register", "is_served"),
    [
        (nn.Module.register_forward_pre_hook, True),
        (nn.Module.register_full_backward_hook, False),
        (lambda _, hook: nn.modules.module.register_module_forward_hook(hook), False),
    ],
)
def test_only_a_hook_that_sees_no_result_leaves_the_kernel(
    register, is_served, model, operands, attended
):
    with register(model, lambda *args: None):
        model(*operands)[0]
    assert bool(attended()) == is_served


def test_a_device_maps_hook_reads_nothing(model, operands, attended):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(model, hooks.AlignDevicesHook(io_same_device=True))
    model(*operands)[0]
    assert attended() == {"attention": 1}
    hooks.add_hook_to_module(model, hooks.ModelHook())
    model(*operands)[0]
    assert not attended()
