"""Layers whose `forward` the `kernels` package has replaced, by local stand-ins for the Hub's."""

import sys
from collections import Counter
from dataclasses import dataclass
from types import MethodType

import pytest
import torch
import transformers
from torch import nn

import dsl_kernels
from dsl_kernels.fusion.matching import PatternSite

kernels = pytest.importorskip("kernels")
if (
    not hasattr(transformers.Qwen3Model, "set_use_kernels")
    or not transformers.utils.is_kernels_available()
):
    pytest.skip("transformers does not accept this `kernels`", allow_module_level=True)

CALLS = Counter()
ALL = {"norm": 5, "rotary": 1, "gated": 1}


class RMSNorm(nn.Module):
    def forward(self, hidden_states):
        CALLS["norm"] += 1
        return torch.rms_norm(hidden_states, self.weight.shape, self.weight, self.variance_epsilon)


class WithoutEps(nn.Module):
    def forward(self, hidden_states):
        return torch.rms_norm(hidden_states, self.weight.shape, self.weight, 0.0)


class SiLU(nn.Module):
    def forward(self, input):
        CALLS["gated"] += 1
        return torch.ops.aten.silu(input)


class Rotary(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        CALLS["rotary"] += 1
        cos, sin = (each.unsqueeze(unsqueeze_dim).chunk(2, -1)[0] for each in (cos, sin))
        halves = q.chunk(2, -1), k.chunk(2, -1)
        return tuple(torch.cat([a * cos - b * sin, b * cos + a * sin], -1) for a, b in halves)


@dataclass(frozen=True)
class Local:
    layer: type

    def load(self):
        return self.layer


@pytest.fixture
def hub(device, monkeypatch):
    """The layers that stand in for the Hub's, by name."""
    layers = {"RMSNorm": RMSNorm, "SiLU": SiLU, "rotary_pos_emb": Rotary}

    def kernelize(model, mode=None, **options):
        mapping = {name: {device: Local(layer)} for name, layer in layers.items()}
        with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
            real(model, mode or kernels.Mode.INFERENCE)

    real = transformers.modeling_utils.kernelize
    monkeypatch.setattr(transformers.modeling_utils, "kernelize", kernelize)
    yield layers
    function = sys.modules[transformers.Qwen3Model.__module__].apply_rotary_pos_emb
    vars(function).pop("forward", None)  # Older releases replace it for every model.


def build(device, layers=1):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
    sizes["num_hidden_layers"] = layers
    config = transformers.Qwen3Config(
        vocab_size=128, num_attention_heads=2, num_key_value_heads=1, **sizes
    )
    model = transformers.Qwen3Model(config).to(device).eval()
    model.set_use_kernels(True)
    return model, torch.randint(128, (2, 9), device=device)


def run(model, text):
    CALLS.clear()
    return model(text).last_hidden_state


@pytest.mark.parametrize("is_automatic", [False, True])
def test_a_hub_layer_is_served(is_automatic, device, launches, hub, request):
    torch.manual_seed(0)
    expected = run(*build(device))
    assert CALLS == ALL
    report = request.getfixturevalue("every_model") if is_automatic else None
    torch.manual_seed(0)
    model, text = build(device)
    if not is_automatic:
        report = lambda found=dsl_kernels.fuse(model): found  # noqa: E731, B008
    for mode in model.eval, model.train:  # A new mode binds the Hub's kernels again.
        mode()(text)
        launches()
        torch.testing.assert_close(run(model, text), expected, rtol=1e-4, atol=1e-4)
        assert (launches(), CALLS) == (ALL, {})
    assert (len(report().fused), report().near_misses) == (7, ())
    with dsl_kernels.cutedsl.disabled():
        run(model, text)
    assert (launches(), CALLS) == ({}, ALL)
    dsl_kernels.unfuse(model)
    run(model.eval(), text)
    assert (launches(), CALLS) == ({}, ALL)


@pytest.mark.parametrize("uses_hub", [False, True])
def test_the_layers_of_a_model_share_a_trace(uses_hub, device, launches, hub, monkeypatch):
    model, text = build(device, 4)
    model.set_use_kernels(uses_hub)
    dsl_kernels.fuse(model)
    traced, real = [], PatternSite._traced
    monkeypatch.setattr(
        PatternSite, "_traced", lambda site, *call: traced.append(site.pattern) or real(site, *call)
    )
    model(text)
    assert launches()["rotary"] == 4
    assert sum("rotary" in each.title for each in traced) == 1


def test_a_hub_layer_that_computes_something_else_keeps_running(device, launches, hub):
    hub["RMSNorm"] = WithoutEps
    model, text = build(device)
    dsl_kernels.fuse(model)
    run(model, text)
    reasons = dsl_kernels.cutedsl.stats()["reasons"]["general_rms_norm"]
    assert [count for why, count in reasons.items() if "computes something else" in why] == [5]
    assert launches() == {"rotary": 1, "gated": 1}


def test_a_forward_that_is_not_the_hubs_is_left_alone(device, hub):
    model, _ = build(device)
    model.norm.forward = MethodType(lambda self, x: RMSNorm.forward(self, x), model.norm)
    (miss,) = dsl_kernels.fuse(model).near_misses
    assert (miss.name, miss.detail) == ("norm", "other code has replaced its forward")
