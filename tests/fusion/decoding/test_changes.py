"""A program is used only while the model is what it was, and only if a graph can repeat it."""

import argparse
import dataclasses
import functools
import gc
import itertools
import queue
import sys
import time
import types
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from tiny_models import assert_same, generate
from torch import nn

import dsl_kernels
from dsl_kernels.fusion.decoding import graphs, layers, survey
from dsl_kernels.runtime import compat

SETTINGS = {"gain": 1.0}


class Layer(nn.Module):
    """Takes the place of a model's last norm."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def in_place(model, monkeypatch):
    model.lm_head.weight.data.neg_()


def new_data(model, monkeypatch):
    weight = model.model.layers[0].mlp.up_proj.weight
    weight.data = weight.data.flip(0)


def new_parameter(model, monkeypatch):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.flip(0))


def attribute(model, monkeypatch):
    model.model.layers[1].self_attn.scaling = 3.0


def config(model, monkeypatch):
    model.config.num_hidden_layers = 2


def child(model, monkeypatch):
    model.model.layers[0].mlp.act_fn = nn.Tanh()


def dtype(model, monkeypatch):
    model.double()


def method(model, monkeypatch):
    monkeypatch.setattr(nn.Embedding, "forward", lambda self, x: -F.embedding(x, self.weight))


def helper(model, monkeypatch):
    monkeypatch.setattr(sys.modules[type(model).__module__], "rotate_half", lambda x: x.flip(-1))


def function(model, monkeypatch):
    monkeypatch.setattr(F, "silu", lambda x, inplace=False: x.sin())


def variable(model, monkeypatch):
    monkeypatch.setitem(SETTINGS, "gain", -1.0)


CHANGES = in_place, new_data, new_parameter, attribute, config, child, dtype
CHANGES += method, helper, function, variable


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_followed_on_the_next_call(change, twins, steps, monkeypatch):
    fused, stock = twins()
    for model in fused, stock:
        model.model.norm = Layer(lambda x: F.normalize(x, dim=-1) * 8 * SETTINGS["gain"])
    before = generate(fused, 32)
    for model in fused, stock:
        change(model, monkeypatch)
    steps()
    assert_same(after := generate(fused, 32), generate(stock, 32))
    assert change is dtype or not after.logits[-1].allclose(before.logits[-1], atol=0.01)
    assert steps() == (31 if change in CHANGES[:3] else 28, [])


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


HOLDERS = {
    "namespace": lambda: argparse.Namespace(gain=1.0),
    "simple": lambda: types.SimpleNamespace(gain=1.0),
    "slots": Slotted,
}


@pytest.mark.parametrize("number", [float, numpy.float32])
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_setting_is_followed_wherever_it_is_kept(holder, number, twins, steps):
    settings = HOLDERS[holder]()

    @torch.no_grad()
    def scaled(x):
        return x * sum(float(settings.gain) * SETTINGS["gain"] for _ in range(1))

    fused, stock = twins()
    fused.model.norm, stock.model.norm = Layer(scaled), Layer(scaled)
    for gain in 1, 2, 3:
        settings.gain = None
        settings.gain = number(gain)
        assert_same(generate(fused, 32), generate(stock, 32))
        assert steps() == (28, [])


def test_a_model_that_has_trained_with_checkpoints_is_served(twins, steps):
    fused, _ = twins()
    fused.gradient_checkpointing_enable()
    fused.enable_input_require_grads()
    generate(fused)
    assert steps() == (8, [])


def test_a_tensor_that_the_step_hands_out_keeps_it_with_stock(twins, steps):
    fused, _ = twins()
    kept = queue.SimpleQueue()
    fused.model.norm = Layer(lambda x: kept.put(x) or x)
    generate(fused)
    assert steps() == (0, ["the step keeps a tensor"])


def test_a_buffer_that_each_step_overwrites_ends_as_in_stock(twins, steps, device):
    outs, last = [], torch.zeros(2, 2, 1, 64, device=device)
    for model, buffer in zip(twins(), last.clone(), strict=True):
        model.model.norm = Layer(lambda x, own=buffer: own.copy_(x[:, -1:]) * 1)
        stop = [lambda text, _: text[:, 0] * 0 + text.shape[1] > 20]
        outs.append((generate(model, 99, stopping_criteria=stop), buffer))
    assert_same(outs[0][0], outs[1][0])
    torch.testing.assert_close(outs[0][1], outs[1][1], atol=1e-3, rtol=1e-3)
    assert steps() == (8, [])


def test_a_model_that_takes_its_capacity_for_its_length_is_found_out(twins, steps):
    fused, stock = twins("GPTNeoForCausalLM")
    for length in 1015, 9:
        assert_same(*(generate(x, 8, batch=1, length=length) for x in (fused, stock)))
    assert steps()[0] == 0


def test_an_interrupt_while_learning_is_not_swallowed(twins, monkeypatch):
    fused, stock = twins()
    pop, calls = compat.pop_mode, itertools.count()

    def interrupted(key):
        pop(key)
        if next(calls) == 20:
            raise KeyboardInterrupt

    monkeypatch.setattr(compat, "pop_mode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        generate(fused)
    assert compat.mode_depths() == (0, 0) and torch.is_autocast_cache_enabled()
    assert_same(generate(fused), generate(stock))


def test_what_a_collection_runs_is_not_taken_for_the_steps(twins, steps):
    fused, _ = twins()
    gc.callbacks.append(lambda *_: time.perf_counter())
    try:
        generate(fused)
    finally:
        gc.callbacks.pop()
    assert steps() == (8, []) and gc.isenabled()


def test_a_hook_runs_at_every_step_until_it_is_removed(twins, steps):
    fused, _ = twins()
    generate(fused, output_hidden_states=True)  # It leaves hooks of transformers' own.
    generate(fused, 32)
    steps()
    calls = []
    with fused.model.layers[0].register_forward_hook(lambda *_: calls.append(1)):
        generate(fused)
    assert len(calls) == 12 and steps() == (0, ["a Qwen3DecoderLayer has a hook"])
    generate(fused)
    assert steps() == (11, [])


def test_a_side_effect_happens_once_for_each_step(twins, steps):
    fused, _ = twins()
    kept = []
    fused.model.norm = Layer(lambda x: kept.append(x) or x)
    for count in range(1, 6):
        generate(fused, 32)
        assert len(kept) == 32 * count
    assert steps() == (0, ["the step changes Python state"])


@functools.cache
def hidden(device):
    return torch.ones(1, device=device)


UNREPEATABLE = {
    "the step waits for a tensor's values": [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * torch.tensor([x.abs().max()], device=x.device),
        lambda x: x * x.flatten().tolist()[0],
        lambda x: x + x[x > 0].mean(),
    ],
    "the step reads a tensor that the model does not hold": [lambda x: x * hidden(x.device)],
    "the step draws random numbers": [lambda x: x + 0 * torch.rand_like(x)],
    "the step calls print": [lambda x: print(end="") or x],
}


@pytest.mark.parametrize(
    ("function", "reason"), [(f, why) for why, each in UNREPEATABLE.items() for f in each]
)
def test_a_step_that_a_graph_cannot_repeat_stays_with_stock(function, reason, twins, steps, device):
    outs = []
    for model in twins():
        model.model.norm = Layer(function)
        torch.manual_seed(0)
        outs.append((generate(model), torch.rand(4, device=device)))
    assert_same(outs[0][0], outs[1][0])
    assert outs[0][1].equal(outs[1][1]) and steps() == (0, [reason])


def test_a_step_that_writes_to_its_model_stays_with_stock_and_writes_once(twins, steps, device):
    fused, _ = twins()
    count = torch.zeros((), device=device)
    fused.model.norm = Layer(lambda x: x + 0 * count.add_(1))
    generate(fused)
    assert count == 12 and steps() == (0, ["the step changes a tensor that is not in its cache"])


def test_a_model_that_ignores_its_mask_is_found_out(twins, steps):
    fused, stock = twins()
    for model in fused, stock:
        attention = model.model.layers[0].self_attn
        attention.forward = lambda *a, own=attention.forward, **k: own(
            *a, **k | {"attention_mask": None}
        )
    assert_same(generate(fused, batch=1), generate(stock, batch=1))
    assert steps() == (0, ["with a cache of fixed size, its step gives other results"])


@pytest.mark.parametrize("owner", [layers.Lease, graphs])
def test_with_no_memory_stock_goes_on_and_a_later_call_is_served(owner, twins, steps, monkeypatch):
    fused, stock = twins()
    generate(fused)
    steps()
    name = "Graph" if owner is graphs else "move_in"
    real, failures = getattr(owner, name), iter([owner is graphs, False, True])

    def scarce(*args):
        if next(failures):
            raise torch.OutOfMemoryError
        return real(*args)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, scarce)
        assert_same(generate(fused), generate(stock))
    assert steps() == (0, ["there is no room for the cache to grow ahead"])
    assert_same(generate(fused), generate(stock))
    assert steps() == (11, [])


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_calls_cache_is_freed_with_no_collection(is_refused, twins):
    fused, _ = twins()
    if is_refused:
        fused.lm_head.register_forward_hook(lambda *_: None)
    with survey.no_collections():
        for batch in 2, 2, 3:
            cache = generate(fused, 32, batch=batch).past_key_values
            kept = [weakref.ref(each) for each in (cache, cache.layers[0].keys)]
            del cache
            assert [each() is None for each in kept] == [True, True]


def test_nothing_keeps_a_model_alive_and_unfuse_ends_the_replays(twins, steps):
    fused, other = twins()
    dsl_kernels.fuse(other)
    generate(fused), generate(other)
    weight = weakref.ref(fused.lm_head.weight)
    del fused
    gc.collect()
    assert weight() is None
    dsl_kernels.unfuse(other)
    steps()
    generate(other)
    assert steps() == (0, [])
