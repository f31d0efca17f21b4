"""Layers of stacked experts that are written by hand."""

import copy
import functools
import time

import pytest
import torch
import torch.nn.functional as F
from compiled_code import our_ops
from expert_layers import (
    EXPERTS,
    ONE_LAYER,
    WIDTH,
    Biased,
    Gathering,
    Grouped,
    InAMethod,
    Loop,
    Masks,
    Repeating,
    Routed,
    Sorted,
    TopTwo,
    assert_close,
    inputs,
    passes,
    served,
    variant,
)
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.fusion.experts import site


@pytest.fixture
def twins(device):
    def build(kind=Loop, *args):
        stock = kind(*args).to(device, torch.bfloat16 if device == "cuda" else torch.float32)
        fused = copy.deepcopy(stock)
        fused.report = dsl_kernels.fuse(fused)
        return fused, stock

    return build


@pytest.mark.parametrize(
    "kind", [Loop, Masks, Sorted, Grouped, Gathering, Repeating, Biased, InAMethod]
)
def test_any_spelling_is_served(kind, twins, launches):
    fused, stock = twins(kind)
    assert [each.formula for each in fused.report.fused] == ["stacked experts"]
    for tokens in (30,), (45,), (3, 7) if kind is Masks else (4,):
        given = inputs(stock, tokens)
        assert_close(passes(fused, given), passes(stock, given))
        assert served(launches) == 1 or (kind, tokens) == (Gathering, (4,))


def with_its_loss(layer, x):
    out, loss = layer(x)
    return out if loss is None else (out + loss).to(out.dtype)


@pytest.mark.parametrize("kind", [Routed, TopTwo])
def test_a_router_in_the_same_method_runs_as_it_did(kind, twins, launches):
    fused, stock = twins(kind)
    assert [each.formula for each in fused.report.fused] == ["stacked experts"]
    for tokens in (2, 15), (5, 5), (1, 9), (4, 1):
        given = inputs(stock, tokens)[:1]
        assert_close(
            *(passes(x, given, functools.partial(with_its_loss, x)) for x in (fused, stock))
        )
        assert served(launches) == 1


@pytest.mark.parametrize("sizes", [(4, 64, 32), (8, 8, 8), (64, 64, 64), (3, 16, 24), (40, 80, 40)])
def test_sizes_that_coincide_confuse_nothing(sizes, twins, launches):
    fused, stock = twins(Loop, *sizes)
    for tokens in 1, sizes[0]:
        given = inputs(stock, (tokens,))
        assert_close([fused(*given)], [stock(*given)])
        assert served(launches) == 1


def capped(self, tokens, choices):
    return tokens[: self.capacity], choices[: self.capacity]


def capped_by_share(self, x, ids, weights):
    places = F.one_hot(ids, self.count).sum(1).cumsum(0).gather(1, ids)
    return Loop.forward(self, x, ids, weights * (places <= 4 * ids.numel() // self.count))


def without_gradient(self, both):
    with torch.no_grad():
        gate = self.act(both[:, : self.inner])
    return gate * both[:, self.inner :]


def overwriting(self, x, ids, weights):
    out = Loop.forward(self, x, ids, weights)
    weights *= 2
    return out


def capped_by_choice(self, x, ids, weights):
    out = torch.zeros_like(x)
    for choice in range(self.chosen):
        for number in range(self.count):
            tokens = torch.where(ids[:, choice] == number)[0][: self.width]
            out[tokens] += weights[tokens, choice, None] * self.expert(x[tokens], number)
    return out


def plus(extra):
    return variant(forward=lambda m, *args: Loop.forward(m, *args).index_add(0, *extra(m, *args)))


def copying_past_the_last(self, x, ids, weights):
    tokens, _ = torch.where(ids == self.count + 1)
    return tokens, x[tokens]


def keeping_the_unrouted(self, x, ids, weights):
    (tokens,) = torch.where((ids < 0).all(-1))
    return tokens, x[tokens]


OTHERS = {
    "may limit": variant(rows=lambda m, *rows: [each[: 32 * m.count] for each in rows]),
    "every choice of experts alike": variant(forward=capped_by_choice),
    "also uses eq": plus(copying_past_the_last),
    "also uses lt": plus(keeping_the_unrouted),
    "some number of tokens": variant(
        forward=lambda m, x, *rest: Loop.forward(m, x, *rest) if len(x) > m.count else x
    ),
    "change course at a size of 4096": variant(capacity=4096, rows=capped),
    "not those of stacked experts": variant(capacity=WIDTH // 32, rows=capped),
    "limit the tokens": variant(forward=capped_by_share),
    "at a size of 9": variant(expert=lambda m, x, n: Loop.expert(m, x, n) * (n != 9)),
    "at a size of 500": variant(
        expert=lambda m, x, n: Loop.expert(m, x, n) * (2 if len(x) > 500 else 1)
    ),
    "in its own way": variant(
        scales=[1] * 11 + [2], expert=lambda m, x, n: Loop.expert(m, x, n) * m.scales[n]
    ),
    "look up each expert": variant(
        scales=(1,) * 11 + (2,), expert=lambda m, x, n: Loop.expert(m, x, n) * m.scales[n]
    ),
    "not those of stacked": variant(gated=lambda m, x: Loop.gated(m, x).clamp(-65000, 65000)),
    "not those of": variant(gated=lambda m, x: m.act(x[:, m.inner :]) * x[:, : m.inner]),
    "without gradients": variant(gated=without_gradient),
    "are not those": variant(gated=lambda m, x: Loop.gated(m, x).detach()),
    "dropout": variant(gated=lambda m, x: F.dropout(Loop.gated(m, x), 1e-9)),
    "a tensor's values": variant(gated=lambda m, x: Loop.gated(m, x) * (x[:, :1] < 1e38)),
    "overwrites an input": variant(forward=overwriting),
    "it uses time": variant(gated=lambda m, x: Loop.gated(m, x) * (time.time() > 0)),
}


@pytest.mark.parametrize("reason", OTHERS)
def test_a_layer_that_computes_something_else_is_left_with_the_reason(reason):
    report = dsl_kernels.fuse(OTHERS[reason]())
    missed = [each.detail for each in report.near_misses if each.formula == "stacked experts"]
    assert "stacked experts" not in [each.formula for each in report.fused]
    assert len(missed) == 1 and reason in missed[0], missed


def test_layers_that_the_kernels_cannot_take_are_reported():
    three = variant(expert=lambda m, x, n: Loop.expert(m, x, n) + F.linear(x, m.third[n]))()
    three.third = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH))
    assert "not in two stacks" in repr(dsl_kernels.fuse(three))
    sorted_already = variant(forward=lambda m, x, counts: x[counts.nonzero()] @ m.up.mT)()
    assert "not given the tokens alone" in repr(dsl_kernels.fuse(sorted_already))


def written_through_a_view(self, x):
    weights, ids = self.router(x).topk(self.chosen)
    out = Loop.forward(self, x, ids, weights)
    out[:, :2].mul_(2)
    return out


@pytest.mark.parametrize(
    "forward",
    [
        written_through_a_view,
        lambda m, x: Loop.forward(m, x, *(m.router(x) * m.width**-0.5).topk(2)[::-1]),
        lambda m, x: Loop.forward(m, x, *m.router(F.dropout(x)).topk(2)[::-1]),
        lambda m, x: Loop.forward(m, x, *m.router(x).topk(3)[::-1]),
    ],
)
def test_a_router_that_would_not_run_again_as_it_did_is_left(forward):
    report = dsl_kernels.fuse(type("Variant", (Routed,), {"forward": forward})())
    assert [each.formula for each in report.near_misses] == ["stacked experts"] and not report.fused


@pytest.mark.parametrize(("kind", "stray"), [(Loop, -1), (Loop, EXPERTS), (Gathering, -1)])
def test_an_id_out_of_range_means_what_it_did(kind, stray, twins, launches):
    fused, stock = twins(kind)
    x, ids, weights = inputs(stock)
    ids[::2, 0] = stray
    assert_close(passes(fused, (x, ids, weights)), passes(stock, (x, ids, weights)))
    assert served(launches) == 1


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_weights_that_the_code_copies_may_change_before_the_backward(
    is_checkpointed, twins, launches
):
    grads = []
    for module in twins(Gathering):
        x, *rest = inputs(module)
        out = (
            checkpoint(module, x, *rest, use_reentrant=False)
            if is_checkpointed
            else module(x, *rest)
        )
        with torch.no_grad():
            module.down.mul_(2)
        grads.append(torch.autograd.grad(out.sum(), x))
    assert_close(*grads)
    assert served(launches) == 1 + is_checkpointed


def test_a_change_to_the_layer_is_followed(twins, launches):
    models = twins()

    def after(change):
        for each in models:
            change(each)
        given = inputs(models[1])
        assert_close(*(passes(each, given) for each in models))
        return served(launches)

    assert after(lambda m: setattr(m, "up", nn.Parameter(m.up.detach().flip(0)))) == 1
    assert after(lambda m: setattr(m, "act", nn.GELU("tanh"))) == 1
    assert after(lambda m: setattr(m, "count", EXPERTS - 1)) == 0
    assert after(lambda m: setattr(m, "count", EXPERTS)) == 1
    assert after(lambda m: m.act.register_forward_hook(lambda _, __, out: 2 * out)) == 0


def test_under_autocast_few_tokens_do_not_cast_every_expert(device, twins, launches):
    fused, stock = (each.float() for each in twins())
    for tokens, count in (30, 1), (2, 0):
        given = inputs(stock, (tokens,))
        with torch.autocast(device, torch.bfloat16):
            found, expected = passes(fused, given), passes(stock, given)
        assert [x.dtype for x in found] == [x.dtype for x in expected]
        assert_close([x.bfloat16() for x in found], [x.bfloat16() for x in expected])
        assert served(launches) == count


def test_a_layer_may_be_fused_before_it_has_weights(twins, launches):
    _, stock = twins()
    with torch.device("meta"):
        fused = Loop()
    dsl_kernels.fuse(fused)
    fused.load_state_dict(stock.state_dict(), assign=True)
    assert_close(*(passes(each, inputs(stock)) for each in (fused, stock)))
    assert served(launches) == 1


def test_other_stacked_weights_are_no_near_miss():
    heads = variant(forward=lambda m, x: torch.einsum("th,eoh->teo", x, m.up))()
    report = dsl_kernels.fuse(heads)
    assert not (report.fused or report.near_misses)


def test_with_no_kernel_the_layer_runs_its_own_code(twins, launches):
    fused, stock = twins()
    given = inputs(stock)
    with cutedsl.disabled():
        assert_close(passes(fused, given), passes(stock, given))
    assert served(launches) == 0


def test_all_the_layers_of_a_class_share_one_trial(twins, launches, monkeypatch):
    trials = []
    monkeypatch.setattr(
        site, "Trial", lambda *args, real=site.Trial: trials.append(0) or real(*args)
    )
    layers, _ = twins(lambda: nn.ModuleList([Loop() for _ in range(3)]))
    for seed, layer in enumerate(layers):
        layer(*inputs(layer, (20 + seed,), seed))
    assert (len(trials), served(launches)) == (2, 3)


@pytest.mark.parametrize("kind", [Routed, TopTwo])
def test_a_compiled_router_is_in_the_same_graph(kind, twins, launches, fresh_compiler):
    (fused, stock), counter = twins(kind), CompileCounterWithBackend("aot_eager")
    call = torch.compile(
        with_its_loss, backend=counter, fullgraph=True, dynamic=kind is TopTwo or None
    )
    for tokens in (2, 15), (3, 40), (5, 70):
        given = inputs(stock, tokens)[:1]
        found = passes(fused, given, functools.partial(call, fused))
        assert_close(found, passes(stock, given, functools.partial(with_its_loss, stock)))
    assert our_ops(counter) == ONE_LAYER * (1 if kind is TopTwo else 2)


def test_compiled_layers_share_a_graph_while_they_are_alike(twins, launches, fresh_compiler):
    layers, stock = twins(lambda: nn.ModuleList([Loop() for _ in range(3)]))
    for each in layers, stock:
        each[2].act = nn.GELU()
    counter = CompileCounterWithBackend("aot_eager")
    call = torch.compile(lambda layer, *args: layer(*args), backend=counter, fullgraph=True)

    def graphs_after(number, tokens):
        layer, given = layers[number], inputs(stock[number], (tokens,))
        found = passes(layer, given, lambda *args: call(layer, *args))
        assert_close(found, passes(stock[number], given))
        return counter.frame_count

    calls = [(0, 30), (1, 30), (2, 30), (0, 50), (1, 300)]
    assert [graphs_after(*each) for each in calls] == [1, 1, 2, 3, 3]
    assert our_ops(counter) == ONE_LAYER * 3
    for each in layers, stock:
        each[1].act = nn.GELU("tanh")
    assert graphs_after(1, 300) == 4
