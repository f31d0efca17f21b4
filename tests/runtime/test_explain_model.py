"""`explain(model, x)` says what each layer gets, and leaves all as it was."""

import contextlib
import copy
import functools

import hostop  # noqa: F401
import hostpair
import pytest
import torch
import torch.nn.functional as F
from fusion_cases import Block, tokens
from torch import nn
from torch._subclasses import FakeTensorMode

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.policy.cards import Card
from dsl_kernels.runtime.dispatch import devices

dsl_kernels.register(hostpair.FORWARD)


class Clipped(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return F.relu6(self.linear(x) * 2)


class Halved(nn.Hardshrink):
    def forward(self, x):
        return super().forward(x.half())


def test_each_kind_of_layer_gets_a_line_that_the_real_calls_bear_out(cold):
    model, x = nn.Sequential(Clipped(), nn.Hardshrink(), Clipped(), Halved()), torch.ones(3, 4)
    with cutedsl.enabled():
        explanation = cutedsl.explain(model, x)
        assert cutedsl.stats()["calls"] == {} and not cold.exists()
        model(x)
    assert str(explanation).splitlines() == [
        "Our kernels serve calls in 3 of 7 modules.",
        "2 x Clipped (0, ...): our kernel serves clip, and its backward",
        "1 x Hardshrink (1): our kernel serves shrink",
        "1 x Halved (3): stock keeps shrink, because dtype must be one of float32, float64",
    ]
    calls = cutedsl.stats()["calls"]
    assert (calls["clip"]["jit"], calls["shrink"]) == (2, {"aot": 0, "jit": 1, "stock": 1})
    [(op, how)] = explanation.layers[1].calls
    assert (explanation.route, op, how.kernel) == ("jit", "clip", "clip[float32,host]")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_no_backward_is_named(mode):
    model = Clipped()
    with mode():
        assert str(cutedsl.explain(model, x=torch.ones(3, 4))).endswith("our kernel serves clip")


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout())
        self.calls, self.history = 0, []

    def forward(self, x, cache, fails):
        self.calls, self.last = self.calls + 1, self.layers(x)
        self.history.append(x)
        cache.append(x)
        return 1 / 0 if fails else x


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_its_inputs_and_the_generator_are_left_as_they_were(fails):
    model, x, cache = Stateful(), -torch.ones(3, 8)[:, :4] + torch.eye(3, 4) * 3, []
    before, buffer = copy.deepcopy((model.state_dict(), x)), model.layers[1].running_mean
    generator = torch.get_rng_state()
    if fails:
        with pytest.raises(ZeroDivisionError):
            cutedsl.explain(model, x, cache, fails)
    else:
        assert cutedsl.explain(model, x, cache, fails).route == "stock"
    torch.testing.assert_close((model.state_dict(), x), before, rtol=0, atol=0)
    assert (model.calls, model.history, cache, hasattr(model, "last")) == (0, [], [], False)
    assert model.layers[1].running_mean is buffer and torch.get_rng_state().equal(generator)


def test_it_says_what_fuse_would_do_and_what_it_has_done():
    model, x = Block(), tokens("cpu")
    assert str(cutedsl.explain(model, x)).splitlines()[:2] == [
        "No call of the model is routed, because it does not run on a GPU.",
        "2 x Norm (first, ...): fuse(model) would fuse its RMS norm",
    ]
    dsl_kernels.fuse(model)
    assert "1 x Mlp (mlp): its gated activation is fused" in str(cutedsl.explain(model, x))


@pytest.mark.no_profile
def test_on_a_fake_gpu_composite_ops_and_other_overloads_are_followed(monkeypatch):
    class Ranker(nn.Linear):
        def forward(self, x):
            scores = super().forward(F.scaled_dot_product_attention(x, x, x, is_causal=True))
            return scores.sort(), scores.kthvalue(3), scores.softmax(-1)

    monkeypatch.setattr(devices, "card", lambda device: Card("sm_90a"))
    monkeypatch.setattr(torch.random, "fork_rng", contextlib.nullcontext)
    with FakeTensorMode():
        like = {"device": "cuda", "dtype": torch.bfloat16}
        [layer] = cutedsl.explain(Ranker(64, 512, **like), torch.ones(2, 4, 512, 64, **like)).layers
    served = [op for op, how in layer.calls if how.route == "jit"]
    assert served == ["attention", "sort", "kthvalue", "softmax"] and "mm" not in dict(layer.calls)


def test_a_lazy_model_is_refused_and_stays_lazy():
    model = nn.LazyLinear(4)
    with pytest.raises(ValueError, match="call it once"):
        cutedsl.explain(model, torch.ones(3, 4))
    assert model.has_uninitialized_params()


def test_a_sharded_model_is_refused(tmp_path):
    from torch.distributed.fsdp import fully_shard

    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = fully_shard(Clipped(), mesh=torch.distributed.init_device_mesh("cpu", (1,)))
        with pytest.raises(ValueError, match="before FSDP wraps it"):
            cutedsl.explain(model, torch.ones(3, 4))
    finally:
        torch.distributed.destroy_process_group()


def test_no_callable_s_repr_is_a_reason():
    reason = cutedsl.explain(functools.partial(Block()), tokens("cpu")).reason
    assert reason == "no registered op serves partial"


@pytest.mark.gpu
def test_an_encoder_s_layers_get_what_its_real_calls_get():
    model = nn.TransformerEncoderLayer(256, 4, dropout=0.0, batch_first=True).cuda().bfloat16()
    x = torch.randn(4, 512, 256, device="cuda", dtype=torch.bfloat16)
    with cutedsl.enabled():
        layers = {each.name: dict(each.calls) for each in cutedsl.explain(model, x).layers}
        assert cutedsl.stats()["calls"] == {}
        model(x)
    assert layers["self_attn"]["attention"].backward and layers["linear1"] == {}
    assert layers["norm1"]["layer_norm"].route == "jit"
    calls = cutedsl.stats()["calls"]
    assert (calls["attention"]["jit"], calls["layer_norm"]["jit"]) == (1, 2)
