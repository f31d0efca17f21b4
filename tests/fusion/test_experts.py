"""Layers of stacked experts, written by hand and in transformers' models."""

import copy
import functools
import sys
import time

import eager_graphs
import pytest
import tiny_models
import torch
import torch.nn.functional as F
import transformers
from compiled_code import our_ops
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.fusion.experts import site

EXPERTS, WIDTH, INNER, CHOSEN = 12, 64, 40, 3


class Loop(nn.Module):
    """The layer that the others vary."""

    def __init__(self, experts=EXPERTS, width=WIDTH, inner=INNER):
        super().__init__()
        self.count, self.width, self.inner, self.chosen = experts, width, inner, CHOSEN
        self.up = nn.Parameter(torch.randn(experts, 2 * inner, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, width, inner) / inner**0.5)
        self.act = nn.SiLU()

    def forward(self, x, ids, weights):
        out = torch.zeros_like(x)
        for number in range(self.count):
            tokens, choices = self.rows(*torch.where(ids == number))
            if tokens.numel():
                rows = self.expert(x[tokens], number) * weights[tokens, choices, None]
                out.index_add_(0, tokens, rows.to(out.dtype))
        return out

    def rows(self, tokens, choices):
        return tokens, choices

    def expert(self, x, number):
        return F.linear(self.gated(F.linear(x, self.up[number])), self.down[number])

    def gated(self, both):
        return self.act(both[:, : self.inner]) * both[:, self.inner :]


class Masks(Loop):
    def forward(self, x, weights, ids):
        flat, ids = x.reshape(-1, self.width), ids.reshape(-1, self.chosen)
        out, weights = flat.new_zeros(flat.shape), weights.reshape(ids.shape)
        for choice in range(self.chosen):
            for number in range(len(self.up)):
                if (mask := ids[:, choice] == number).any():
                    out[mask] += weights[mask, choice, None] * self.expert(flat[mask], number)
        return out.view_as(x)


class Sorted(Loop):
    def forward(self, x, ids, weights):
        order = ids.flatten().argsort()
        counts = torch.bincount(ids.flatten(), minlength=self.count).tolist()
        parts = x[order // ids.shape[1]].split(counts)
        rows = torch.cat([self.expert(part, number) for number, part in enumerate(parts)])
        rows = rows[order.argsort()].view(*ids.shape, -1)
        return (rows.float() * weights[..., None]).sum(1).to(x.dtype)


class Grouped(Loop):
    def forward(self, x, ids, weights):
        numbers, order = ids.flatten().sort()
        ends = torch.bincount(numbers, minlength=self.count).cumsum(0, dtype=torch.int32)
        both = F.grouped_mm(x[order // self.chosen], self.up.mT, offs=ends)
        rows = F.grouped_mm(self.gated(both), self.down.mT, offs=ends)
        rows = rows * weights.flatten()[order, None]
        return torch.zeros_like(x).index_add(0, order // self.chosen, rows)


class Gathering(Loop):
    def forward(self, x, ids, weights):
        gate, up = torch.einsum("tkoh,th->tko", self.up[ids], x).chunk(2, -1)
        rows = torch.einsum("tkhi,tki->tkh", self.down[ids], F.gelu(gate) * up)
        return (rows * weights.unsqueeze(-1)).sum(1)


class Repeating(Loop):
    def forward(self, x, ids, weights):
        rows, flat = x.repeat_interleave(self.chosen, dim=0), ids.view(-1)
        out = torch.empty_like(rows)
        for number in range(self.count):
            out[flat == number] = self.expert(rows[flat == number], number)
        return (out.view(*weights.shape, -1) * weights.unsqueeze(-1)).sum(dim=1)


class Biased(Loop):
    """It has its inputs first, no gate, and a width that is also its inner width."""

    def __init__(self):
        super().__init__()
        shapes = [(EXPERTS, WIDTH, WIDTH)] * 2 + [(EXPERTS, WIDTH)] * 2
        self.down, self.up, self.b, self.a = (nn.Parameter(torch.randn(n) / 8) for n in shapes)

    def expert(self, x, number):
        hidden = F.relu(x @ self.up[number] + self.a[number]) ** 2
        return hidden @ self.down[number] + self.b[number]


class InAMethod(Loop):
    def forward(self, x, ids, weights):
        return x + self.mixture(x, ids, weights)

    mixture = Loop.forward


class Routed(Loop):
    """The router is in the same method, with a shared expert and a loss that balances the load."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.shared = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))

    def forward(self, x):
        batch, length, width = x.shape
        flat = x.view(batch * length, width)
        scores = self.router(flat).float().softmax(-1)
        weights, ids = torch.topk(scores, self.chosen)
        weights /= weights.sum(-1, keepdim=True)
        out = Loop.forward(self, flat, ids, weights.to(x.dtype))
        out += self.shared(flat)
        load = F.one_hot(ids, self.count).float().mean((0, 1))
        return out.reshape(batch, length, width), self.count * (load * scores.mean(0)).sum()


class TopTwo(Biased):
    def __init__(self):
        super().__init__()
        self.router = nn.Parameter(torch.randn(EXPERTS, WIDTH))

    def forward(self, x):
        best, out = (x @ self.router.T).topk(2, dim=-1), torch.zeros_like(x)
        weights = best.values.softmax(-1)
        for number in range(self.count):
            *tokens, choices = torch.where(best.indices == number)
            rows = self.expert(x[tuple(tokens)], number)
            out[tuple(tokens)] += weights[(*tokens, choices)].unsqueeze(-1) * rows
        return x + out, None


def variant(**methods):
    return type("Variant", (Loop,), methods)


def inputs(module, tokens=(30,), seed=0):
    generator, weight = torch.Generator().manual_seed(seed), module.up
    x = torch.randn(*tokens, module.width, generator=generator).to(weight).requires_grad_()
    weights, ids = torch.rand(*tokens, module.count, generator=generator).topk(module.chosen)
    ids, weights = ids.to(weight.device), weights.to(weight).requires_grad_()
    return (x, weights, ids) if isinstance(module, Masks) else (x, ids, weights)


def passes(module, given, call=None):
    out = (call or module)(*given)
    leaves = [x for x in (*given, *module.parameters()) if x.requires_grad]
    return [out, *torch.autograd.grad(out, leaves, torch.ones_like(out))]


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        allowed = 1e-5 if found[0].dtype == torch.float32 and found[0].is_cpu else 0.03
        assert (ours - theirs).float().norm() <= allowed * theirs.float().norm()


@pytest.fixture
def twins(device):
    def build(kind=Loop, *args):
        stock = kind(*args).to(device, torch.bfloat16 if device == "cuda" else torch.float32)
        fused = copy.deepcopy(stock)
        fused.report = dsl_kernels.fuse(fused)
        return fused, stock

    return build


def served(launches):
    return launches().get("experts", 0)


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


MODELS = "Qwen3MoeForCausalLM", "GptOssForCausalLM", "NemotronHForCausalLM", "DeepseekV3ForCausalLM"


@pytest.fixture
def model_twins(device):
    """Every token chooses every expert, so that rounding changes no choice."""

    def build(name, implementation=None):
        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        pair = [tiny_models.build(name, device, dtype, num_experts_per_tok=4) for _ in range(2)]
        for model in pair if implementation else ():
            model.set_experts_implementation(implementation)
        dsl_kernels.fuse(pair[0])
        return pair

    return build


def layers_of(model):
    return [each for each in model.modules() if hasattr(each, "is_transposed")]


def step(model):
    tokens = torch.arange(3, 43, device=model.device).view(2, 20)
    outputs = model(input_ids=tokens, labels=tokens, use_cache=False)
    grads = torch.autograd.grad(outputs.loss, [*layers_of(model)[0].parameters()])
    return [outputs.logits, *grads]


@pytest.mark.parametrize("implementation", [None, "eager", "batched_mm"])
@pytest.mark.parametrize("name", MODELS)
def test_transformers_experts_are_served(name, implementation, model_twins, launches):
    fused, stock = model_twins(name, implementation)
    assert_close(step(fused), step(stock))
    assert served(launches) == len(layers_of(fused)) > 0


def test_a_layer_that_is_made_outside_a_model_is_served(device, launches):
    config = transformers.MixtralConfig(hidden_size=WIDTH, intermediate_size=INNER)
    layer = transformers.models.mixtral.modeling_mixtral.MixtralExperts(config)
    layer.to(device, torch.bfloat16)
    dsl_kernels.fuse(layer)
    layer(*inputs(Loop(8).to(device, torch.bfloat16)))
    assert served(launches) == 1


@pytest.mark.parametrize("change", ["gate", "helper", "implementation"])
def test_a_change_to_transformers_is_followed(change, model_twins, launches, monkeypatch):
    fused, stock = model_twins(MODELS[0], "grouped_mm")
    step(fused), launches()
    moe = sys.modules["transformers.integrations.moe"]
    if change == "gate":
        monkeypatch.setattr(type(layers_of(stock)[0]), "_apply_gate", lambda _, x: x[:, ::2] * 2)
    elif change == "helper":
        linear = moe._grouped_linear
        monkeypatch.setattr(moe, "_grouped_linear", lambda *a, **k: 2 * linear(*a, **k))
    else:
        doubled = {"grouped_mm": lambda *args: 2 * moe.batched_mm_experts_forward(*args)}
        monkeypatch.setattr(moe.ALL_EXPERTS_FUNCTIONS, "_local_mapping", doubled)
    assert_close(step(fused), step(stock))
    assert served(launches) == len(layers_of(fused)) * (change == "implementation")


def test_a_checkpointed_model_runs_each_layer_again(model_twins, launches):
    fused, stock = model_twins(MODELS[0])
    for layer in *fused.train().model.layers, *stock.train().model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    assert_close(step(fused), step(stock))
    assert served(launches) == 2 * len(layers_of(fused))


def test_generate_replays_a_step_that_holds_our_op(device, model_twins, monkeypatch):
    if device == "cpu":
        eager_graphs.install(monkeypatch.setattr)
    fused, stock = model_twins(MODELS[0])
    options = {"max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}
    found = fused.generate(torch.arange(3, 21, device=device).view(2, 9), **options)
    calls = cutedsl.stats()["calls"]
    assert (
        calls["generate"]["jit"] > 10 and calls["experts"]["jit" if device == "cuda" else "stock"]
    )
    assert_close([torch.stack(found.logits, 1)], [stock(found.sequences).logits[:, 8:-1].float()])


def test_run_fuse_serves_the_same_layers(device, every_model, launches):
    model = tiny_models.build(MODELS[1], device, torch.bfloat16)
    step(model)
    assert served(launches) == len(layers_of(model))
    assert "stacked experts (clamped)" in repr(every_model())


@pytest.mark.parametrize("kind", ["fsdp", "fully_shard"])
def test_a_sharded_model_is_served(kind, device, model_twins, launches, tmp_path):
    from torch.distributed import device_mesh, fsdp

    if (kind, device) == ("fsdp", "cpu"):
        pytest.skip("FullyShardedDataParallel needs an accelerator")
    fused, stock = model_twins(MODELS[0])
    tokens, count = torch.arange(3, 43, device=device).view(2, 20), len(layers_of(fused))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        if kind == "fsdp":
            policy = fsdp.wrap.ModuleWrapPolicy([type(fused.model.layers[0])])
            fused = fsdp.FullyShardedDataParallel(fused, auto_wrap_policy=policy, device_id=0)
        else:
            mesh = device_mesh.DeviceMesh.from_group(torch.distributed.group.WORLD, device)
            for part in *fused.model.layers, fused:
                fsdp.fully_shard(part, mesh=mesh)
        logits = []
        for model in fused, stock:
            model(tokens, labels=tokens).loss.backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            logits.append([model(tokens).logits])
    finally:
        torch.distributed.destroy_process_group()
    assert_close(*logits)
    assert served(launches) == 2 * count


ONE_LAYER = ["dsl_kernels.experts.default"]


@pytest.mark.parametrize("name", MODELS[:2])
def test_a_compiled_model_has_our_op_in_one_graph(
    name, device, model_twins, launches, fresh_compiler
):
    fused, stock = model_twins(name)
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    fused.compile(backend=counter, fullgraph=True)
    assert_close(step(fused), step(stock))
    assert our_ops(counter) == ONE_LAYER * len(layers_of(fused))
    assert device == "cpu" or served(launches) == len(layers_of(fused))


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
