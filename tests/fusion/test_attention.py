"""Attention that is written by hand, in small modules and functions."""

import contextlib
import copy
import functools
import math

import jobs
import pytest
import torch
import torch.nn.functional as F
from attention_layers import HEADS, LAYERS, LONGEST, NanoGpt, OneHead, calling, heads, repeated
from fusion_cases import Mixer, assert_like_original, passes, tokens, turn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.fusion.sandbox import Sandbox
from dsl_kernels.ops.attention import general
from dsl_kernels.policy.attention import by_hand

BOTH = {"attention": 1, "attention backward": 1}
CAPPED = {"flex_attention": 1, "flex_attention backward": 1}


@pytest.fixture
def dtype(device):
    """On the CPU, float32 leaves no rounding for a fault to hide behind."""
    return torch.float32 if device == "cpu" else torch.bfloat16


def tolerance(dtype):
    return {torch.float32: 1e-4, torch.bfloat16: 0.03, torch.float16: 0.005}[dtype]


def fused(function):
    model = calling(function)
    report = dsl_kernels.fuse(model)
    assert [each.formula for each in report.fused] == ["attention"], report
    return model


def both_passes(function, *args):
    out = function(*args)
    wanted = [each for each in args if isinstance(each, torch.Tensor) and each.requires_grad]
    pull = torch.arange(out.numel(), device=out.device).view(out.shape).sin().to(out.dtype)
    return out, *torch.autograd.grad(out, wanted, pull)


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - theirs).float().norm() <= tolerance(theirs.dtype) * theirs.float().norm()
    assert found[0].stride() == expected[0].stride()


def reasons():
    return " ".join(cutedsl.stats()["reasons"].get("attention", ()))


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_is_served_at_every_size(kind, device, dtype, attended):
    model = kind().to(device, dtype)
    assert [each.formula for each in dsl_kernels.fuse(model).fused] == ["attention"]
    for batch, length in (2, 9), (3, LONGEST), (1, 16), (HEADS, HEADS):
        assert_like_original(model, tokens(device, dtype, (batch, length, 64)), tolerance(dtype))
        assert attended()["attention"] == 1


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_under_autocast_is_no_less_accurate(kind, device, attended):
    model, x = kind().to(device), tokens(device, shape=(4, 40, 64))
    exact, original = passes(model, x), copy.deepcopy(model)
    dsl_kernels.fuse(model)
    ours, theirs = (under_autocast(each, x, device) for each in (model, original))
    assert attended()["attention"] == 1
    for our, their, right in zip(ours[:3], theirs, exact, strict=False):
        assert our.dtype == their.dtype
        assert (our - right).norm() <= 1.3 * (their - right).norm()


def under_autocast(model, x, device):
    with torch.autocast(device, torch.bfloat16):
        return passes(model, x)


def masked(how):
    def attend(q, k, v, mask):
        return how(q @ k.mT / 4, mask).softmax(-1) @ v

    return attend


def bias_of(shown, value, dtype):
    return torch.zeros_like(shown, dtype=dtype).masked_fill(~shown, value)


def least(scores):
    return torch.finfo(scores.dtype).min


MASKINGS = {
    "fill with the least": lambda s, m: s.masked_fill(~m, least(s)),
    "fill with -10000": lambda s, m: s.masked_fill(m == 0, -1e4),
    "where": lambda s, m: torch.where(m, s, torch.tensor(-5e4, dtype=s.dtype, device=s.device)),
    "add the least": lambda s, m: s + bias_of(m, least(s), s.dtype),
    "add -10000": lambda s, m: s + (1 - m.type_as(s)) * -1e4,
    "subtract": lambda s, m: s - (~m).to(s.dtype) * 3e4,
    "sized by the scores": lambda s, m: s.masked_fill(~m[..., : s.shape[-1]], -3e4),
    "two fills": lambda s, m: s.masked_fill(~m, -3e4).masked_fill(~m.flip(0), -3e4),
    "capped": lambda s, m: (s / 2).tanh() * 2 + bias_of(m, least(s), s.dtype),
    "capped and filled": lambda s, m: (3 * torch.tanh(s / 3)).masked_fill(~m, -3e4),
}


def padded(device, q_len=9, kv_len=9):
    """Causal, and padded on the left, so that the first rows see no key."""
    shown = torch.ones(2, 1, q_len, kv_len, dtype=torch.bool, device=device).tril(kv_len - q_len)
    shown[0, ..., : kv_len - q_len + 3] = False
    return shown


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MASKINGS)
def test_rows_with_every_key_masked_are_the_originals(name, precision, device, attended):
    function = masked(MASKINGS[name])
    model = fused(function)
    for lengths in (9, 9), (5, 16):
        q, k, v = heads(device, precision, *lengths)
        args = (q * 0.5).detach().requires_grad_(), k, v, padded(device, *lengths)
        found, expected = both_passes(model, *args), both_passes(function, *args)
        assert attended() == (CAPPED if "capped" in name else BOTH), reasons()
        assert_close(found, expected)
        assert_close(*([x[0, :, :3] for x in each[:2]] for each in (found, expected)))


@pytest.mark.parametrize(
    "how",
    [
        lambda s, m: s.masked_fill(~m, -math.inf),
        lambda s, m: s + bias_of(m, -math.inf, s.dtype),
        lambda s, m: torch.where(m, s, torch.tensor(-1e39, dtype=torch.float64)),
        lambda s, m: s.tanh() + bias_of(m, -math.inf, s.dtype),
    ],
)
def test_a_row_of_minus_infinity_is_nan(how, device, dtype, attended):
    function, args = masked(how), (*heads(device, dtype), padded(device))
    found, expected = fused(function)(*args), function(*args)
    assert attended() and found.isnan().equal(expected.isnan()) and found.isnan().any()
    assert_close([found.nan_to_num()], [expected.nan_to_num()])


def biased(q, k, v, bias):
    return (q @ k.mT * 0.25 + bias).softmax(-1) @ v


@pytest.mark.parametrize("shape", [(HEADS, 9, 16), (2, 1, 1, 16), (9, 16), (16,), (2, HEADS, 9, 1)])
def test_a_bias_gets_its_gradient(shape, device, dtype, attended):
    bias = torch.randn(shape, device=device).to(dtype).requires_grad_()
    args = *heads(device, dtype, 9, 16, size=32), bias
    found, expected = both_passes(fused(biased), *args), both_passes(biased, *args)
    assert attended() == BOTH, reasons()
    last = 4 if shape[-1] == 1 else 5  # A bias that all keys share has a gradient of 0.
    assert_close(found[:last], expected[:last])


def test_heads_after_the_length_need_one_trace(device, dtype, attended):
    def attend(q, k, v):
        k, v = (x[:, :, :, None].expand(*x.shape[:3], 2, -1).flatten(2, 3) for x in (k, v))
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        return (q.float() @ k.float().mT).softmax(-1).to(v.dtype) @ v

    model = fused(attend)
    for length in range(2, 140):
        args = [x.transpose(1, 2) for x in heads(device, torch.bfloat16, length, kv_heads=2)]
        with torch.no_grad():
            assert_close([model(*args)], [attend(*args)])
    assert attended() == {"attention": 138}


def test_a_change_of_the_causal_buffer_is_followed(device, dtype, attended):
    model = NanoGpt().to(device, dtype)
    dsl_kernels.fuse(model)
    for _ in range(2):
        assert_like_original(model, tokens(device, dtype), tolerance(dtype))
        model.bias[..., 1:, 0] = 0
    assert attended()["attention"] == 2
    with pytest.raises(RuntimeError, match="size"):
        model(tokens(device, dtype, (1, LONGEST + 1, 64)))


def plain(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


NOT_ATTENTION = {
    "not over the keys": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "also uses relu": lambda q, k, v: (q @ k.mT).relu().softmax(-1) @ v,
    "also uses mul": lambda q, k, v: ((q @ k.mT).softmax(-1) * 2) @ v,
    "not a positive": lambda q, k, v: (q @ k.mT * -1).softmax(-1) @ v,
    "may not hide": lambda q, k, v: (q @ k.mT).masked_fill(q[..., :1] > 0, -5).softmax(-1) @ v,
    "weights again": lambda q, k, v: (p := (q @ k.mT).softmax(-1)) @ v + p.sum(),
    "also uses tanh": lambda q, k, v: (q @ k.mT + q[..., :1]).tanh().softmax(-1) @ v,
    "size of the batch": lambda q, k, v: (q @ k.mT / k.shape[-2]).softmax(-1) @ v,
    "float64": lambda q, k, v: (q @ k.mT).double().softmax(-1).to(v.dtype) @ v,
}


@pytest.mark.parametrize("reason", NOT_ATTENTION)
def test_a_near_miss_is_left_alone(reason):
    report = dsl_kernels.fuse(calling(NOT_ATTENTION[reason]))
    assert not report.fused and reason in report.near_misses[0].detail, report


def test_keys_that_are_tiled_are_not_taken_for_groups(device, dtype, attended):
    def attend(q, k, v):
        return plain(q, *(each.repeat(1, q.shape[1] // each.shape[1], 1, 1) for each in (k, v)))

    args = heads(device, dtype, kv_heads=2)
    assert_close(both_passes(fused(attend), *args), both_passes(attend, *args))
    assert attended() == BOTH


def test_what_no_kernel_serves_runs_its_own_code(device, attended):
    args = heads(device, torch.bfloat16, size=12)
    assert fused(plain)(*args).equal(plain(*args))
    with cutedsl.disabled():
        args = heads(device, torch.bfloat16)
        assert fused(plain)(*args).equal(plain(*args))
    assert "its own code" in reasons() and not attended()


@pytest.mark.parametrize("name", ["capped", "add the least"])
def test_without_a_backward_kernel_training_runs_its_own_code(name, device, attended, monkeypatch):
    monkeypatch.setattr(general, "finds_both_passes", lambda op, *args: False)
    function, args = masked(MASKINGS[name]), heads(device, torch.bfloat16)
    args = *args, torch.ones(args[0].shape[2], args[1].shape[2], device=device).tril().bool()
    found, expected = (both_passes(each, *args) for each in (fused(function), function))
    assert all(map(torch.equal, found, expected)) and not attended()


def test_a_small_call_runs_its_own_code(device, dtype, attended, profile, monkeypatch):
    profile()
    monkeypatch.setattr(by_hand, "LEAST_ELEMENTS", 2 * HEADS * 20 * 20)
    model = NanoGpt().to(device, dtype)
    dsl_kernels.fuse(model)
    with cutedsl.enabled():
        assert_like_original(model, tokens(device, dtype, (2, 19, 64)), tolerance(dtype))
        assert "too few scores" in reasons() and not attended()
        model(tokens(device, dtype, (2, 20, 64)))
        assert attended() == {"attention": 1}


def test_a_layer_keeps_its_rotation_where_attention_is_not_served(device, launches):
    model = Mixer().to(device)
    report = dsl_kernels.fuse(model)
    assert [each.formula for each in report.fused] == ["attention", "rotary embedding"]
    assert_like_original(model, tokens(device))
    assert launches() == {"rotary": 2}


def turn_both(q, k, cos, sin):
    return turn(q, cos, sin), turn(k, cos, sin)


class TurnsBoth(Mixer):
    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        angles = self.angles[: x.shape[1]]
        q, k = turn_both(q, k, angles.cos(), angles.sin())
        return (q @ k.mT).softmax(-1) @ v


@pytest.mark.parametrize(("kind", "rotations"), [(Mixer, 2), (TurnsBoth, 1)])
def test_a_layer_gets_both_kernels(kind, rotations, device, dtype, launches, attended):
    model = kind().to(device, dtype)
    dsl_kernels.fuse(model)
    for count, expected in (launches, {"rotary": rotations}), (attended, BOTH):
        attended(), launches()
        assert_like_original(model, tokens(device, dtype), tolerance(dtype))
        assert count() == expected


def with_sinks(q, k, v, mask, sinks=None):
    column = q[..., :1] if sinks is None else sinks[:, None, None].expand(*q.shape[:3], 1)
    return torch.cat([q @ k.mT / 4 + mask, column], -1).softmax(-1)[..., :-1] @ v


@pytest.mark.parametrize("function", [biased, with_sinks])
@pytest.mark.parametrize(
    "run", [lambda f, *args: f(*args), functools.partial(checkpoint, use_reentrant=False)]
)
def test_whatever_the_original_lets_the_caller_change_may_be_changed(
    function, run, device, dtype, attended
):
    leaves = [*heads(device, dtype, 70), bias_of(padded(device, 70, 70), -3e4, dtype)]
    leaves += [torch.randn(HEADS, device=device).to(dtype).requires_grad_()] * (
        function is with_sinks
    )

    def step(attend, *leaves):
        inputs = [each.clone() for each in leaves]
        out = attend(*inputs)
        total = out * torch.arange(16, device=device)
        for each in *inputs, out:
            each.detach().fill_(1)
        return total

    found = both_passes(functools.partial(run, step, fused(function)), *leaves)
    assert_close(found[1:], both_passes(functools.partial(step, function), *leaves)[1:])
    assert attended()["attention backward"] == 1


def test_a_mask_may_change_while_a_backward_waits(device, dtype, attended):
    grads, operands = [], heads(device, dtype, 20)
    for attend in fused(biased), biased:
        mask = torch.linspace(-3, 3, 400, device=device).view(20, 20).to(dtype)
        first = attend(*operands, mask)
        mask.data.mul_(-9)
        grads.append(torch.autograd.grad((first * attend(*operands, mask)).sum(), operands))
    assert_close(*grads)
    assert attended() == dict.fromkeys(BOTH, 2)


def test_a_finite_fill_beside_an_added_mask_is_left():
    def attend(q, k, v, mask):
        scores = (q @ k.mT).masked_fill(torch.ones_like(mask).triu(1) > 0, -1e4)
        return (scores + mask).softmax(-1) @ v

    assert "has another kind of mask too" in repr(dsl_kernels.fuse(calling(attend)))


def test_an_expanded_bias_gets_a_gradient_for_each_row(device, dtype, attended):
    row = torch.randn(9, device=device).to(dtype).expand(9, 9)
    for bias in row, row.detach().requires_grad_():
        args = *heads(device, dtype), bias
        assert_close(both_passes(fused(biased), *args), both_passes(biased, *args))
        assert attended() == BOTH


@pytest.mark.parametrize("function", [biased, with_sinks, masked(MASKINGS["capped"])])
def test_a_second_derivative_is_the_originals(function, device, dtype, attended):
    *operands, shown = *heads(device, dtype), torch.rand(9, 9, device=device) < 0.8
    mask = shown if function not in (biased, with_sinks) else shown.to(dtype)

    def slope(attend, *operands):
        total = attend(*operands, mask).square().sum()
        return torch.autograd.grad(total, operands[0], create_graph=True)[0].contiguous()

    found, expected = (
        both_passes(functools.partial(slope, f), *operands) for f in (fused(function), function)
    )
    assert attended()
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() <= 3 * tolerance(dtype) * theirs.norm()


def test_dropout_is_drawn_once_and_its_backward_agrees(device, dtype, attended):
    def attend(q, k, v):
        return F.dropout((q @ k.mT / 4).softmax(-1), 0.25) @ v

    model, (q, k, _) = fused(attend), heads(device, dtype, 64, size=64)
    v = torch.eye(64, device=device, dtype=dtype).expand_as(k).clone().requires_grad_()
    found = both_passes(model, q, k, v)
    assert attended() == BOTH
    is_kept = found[0] != 0  # The values are the identity, so the result is the weights.
    assert abs(is_kept.float().mean() - 0.75) < 0.02 and not model(q, k, v).equal(found[0])
    expected = both_passes(
        lambda q, k, v: ((q @ k.mT / 4).softmax(-1) * is_kept / 0.75) @ v, q, k, v
    )
    assert_close(found, expected)


@pytest.mark.parametrize("watched", ["neither", "first", "second"])
@pytest.mark.parametrize("returns_weights", [False, True])
def test_both_passes_of_a_reentrant_checkpoint_drop_alike(
    watched, returns_weights, device, dtype, attended
):
    def attend(q, k, v):
        weights = (q @ k.mT / 4).softmax(-1)
        return F.dropout(weights, 0.3) @ v, weights if returns_weights else None

    def watching(name):
        return FlopCounterMode(display=False) if name == watched else contextlib.nullcontext()

    model, (q, k, _) = fused(attend), heads(device, dtype, 64, size=64)
    v = torch.eye(64, device=device, dtype=dtype).expand_as(k).clone().requires_grad_()
    with watching("first"):
        out, _ = checkpoint(model, q, k, v, use_reentrant=True)
    with watching("second"):
        out.backward(grad := torch.randn_like(out))
    assert_close([v.grad], [out.mT @ grad])  # The values are the identity.


def test_a_reentrant_checkpoint_gets_all_that_it_returns(device, dtype, attended):
    def attend(q, k, v):
        weights = (q @ k.mT / 4).softmax(-1)
        return weights @ v, weights

    model, (q, k, v) = fused(attend), heads(device, dtype)
    out, _ = checkpoint(model, q, k, v, use_reentrant=True)
    out.sum().backward()
    (expected,) = torch.autograd.grad(attend(q, k, v)[0].sum(), q)
    assert_close([q.grad.contiguous()], [expected.contiguous()])


@pytest.mark.parametrize("is_first_off", [False, True])
def test_a_checkpoint_repeats_its_first_pass(is_first_off, device, dtype, attended):
    model, x = NanoGpt(dropout=0.3).to(device, dtype), tokens(device, dtype)
    dsl_kernels.fuse(model)
    switches = [cutedsl.enabled, cutedsl.disabled][:: -1 if is_first_off else 1]
    found = []
    for run in model, functools.partial(checkpoint, model, use_reentrant=False):
        torch.manual_seed(1)
        with switches[0]():
            out = run(x)
        with switches[1]():
            out.square().sum().backward()
        found.append([out, x.grad])
        x.grad = None
    assert_close(*found)
    assert bool(attended()) != is_first_off


def test_inputs_from_inference_mode_are_kept_as_copies(device, dtype, attended):
    operands = heads(device, dtype)
    with torch.inference_mode():
        mask = torch.randn(9, 9, device=device).to(dtype)
    assert_close(*(both_passes(each, *operands, mask) for each in (fused(biased), biased)))
    assert attended() == BOTH


def test_a_hook_on_the_dropout_sees_the_weights(device, dtype, attended):
    model, seen = NanoGpt().to(device, dtype), []
    dsl_kernels.fuse(model)
    model.attn_dropout.register_forward_hook(lambda *call: seen.append(call[2].shape))
    model(tokens(device, dtype))
    assert (seen, attended()) == ([(2, HEADS, 9, 9)], {})


def test_a_fused_layer_compiles_as_the_original(fresh_compiler):
    model, x = OneHead(), tokens("cpu")
    expected = model(x)
    dsl_kernels.fuse(model)
    assert torch.compile(model, backend="eager", fullgraph=True)(x).equal(expected)


def test_keys_are_not_repeated_for_stocks_function(device, dtype, attended, ungrouping):
    model = calling(repeated)
    assert [each.formula for each in dsl_kernels.fuse(model).fused] == ["grouped attention"]
    args = *heads(device, dtype, 9, 16, kv_heads=2), padded(device, 9, 16)[1:]
    assert_close(both_passes(model, *args), both_passes(repeated, *args))
    assert attended()["attention"] == 1
    with torch.autocast(device, torch.bfloat16):
        args = *heads(device, torch.float32, kv_heads=2), torch.randn(9, 9, device=device)
        assert_close([model(*args)], [repeated(*args)])
    assert attended()["attention"] == 1


def test_a_mask_that_is_longer_than_the_keys_needs_one_trace(device, dtype, attended):
    model = fused(lambda q, k, v, mask: biased(q, k, v, mask[:, :, :, : k.shape[-2]]))
    for length in range(20, 160):
        q, k, v = heads(device, dtype, 1, length)
        mask = torch.randn(2, 1, 1, length + 1, device=device).to(dtype)
        assert_close([model(q, k, v, mask)], [biased(q, k, v, mask[..., :-1])])
    assert attended() == {"attention": 140}


class Caches(OneHead):
    past = None

    def forward(self, x, is_cached=False):
        keys = self.key(x)
        if is_cached:
            self.past = keys = keys if self.past is None else torch.cat([self.past, keys], 1)
        return (self.query(x) @ keys.mT).softmax(-1) @ keys


def test_a_layer_that_updates_a_cache_is_not_traced_at_every_step(
    device, dtype, attended, monkeypatch
):
    model, traces, run = Caches().to(device, dtype), [], Sandbox.run
    dsl_kernels.fuse(model)
    monkeypatch.setattr(Sandbox, "run", lambda *args: traces.append(1) or run(*args))
    for _ in range(30):
        model(tokens(device, dtype, (2, 1, 64)), True)
    assert len(traces) < 10 and model.past.shape[1] == 30 and not attended()
    model(tokens(device, dtype))
    assert attended() == {"attention": 1}


@pytest.mark.python_hook
@pytest.mark.no_profile
def test_the_real_ops_take_what_the_simulation_does():
    """Only the kernels are stubs here. The routers, the policy and the launch records are real."""
    found = jobs.run("""
        import attention_layers as layers, dsl_kernels, stub_kernels
        from dsl_kernels.fusion import patterns, sites
        from dsl_kernels.fusion.patterns import grouped

        stub_kernels.install()
        patterns.register(grouped.PATTERN)
        sites.DEVICE_TYPE, sites.is_served = "cpu", lambda tensor: True
        x, mask = torch.zeros(2, 40, 64).bfloat16(), torch.zeros(1024, 1024).bfloat16()
        heads = layers.heads("cpu", x.dtype, 1024, kv_heads=2)
        calls = [
            (layers.NanoGpt(dropout=0.1), x),
            (layers.Method(), x),
            (layers.calling(layers.capped), *layers.heads("cpu", x.dtype, 1024), mask),
            (layers.calling(layers.repeated), *heads, mask),
        ]
        for model, *args in calls:
            dsl_kernels.fuse(model.bfloat16())
            model(*args).sum().backward()
        report(specs=[spec for spec, _ in stub_kernels.launches])
    """).report
    words = "mask=bool,dropout", "mask=none", "mask=blocks", "mask=bfloat16"
    assert not found["reasons"] and len(found["specs"]) == 2 * len(words), found
    assert all(words[at // 2] in spec for at, spec in enumerate(found["specs"])), found["specs"]
