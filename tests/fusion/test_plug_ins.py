"""A pattern from outside the package can span a module's children, or take a whole function."""

import copy

import fusion_plug_ins as plug_ins
import pytest
import torch
import torch.nn.functional as F
from fusion_cases import HEADS, WIDTH, Norm, assert_like_original, passes, tokens
from torch import nn

import dsl_kernels
from dsl_kernels.fusion import patterns

PATTERNS = [each for each in vars(plug_ins).values() if isinstance(each, patterns.Pattern)]


@pytest.fixture
def counts(launches):
    """A function that counts the plug-ins' launches since it was last called."""

    def taken():
        found = dict(plug_ins.LAUNCHES)
        plug_ins.LAUNCHES.clear()
        return found

    for pattern in PATTERNS:
        patterns.register(pattern)
    yield taken
    for pattern in PATTERNS:
        patterns.unregister(pattern)
    taken()


def test_only_a_new_pattern_can_be_registered(counts):
    with pytest.raises(TypeError, match="must be a Pattern, not str"):
        patterns.register("LoRA")
    with pytest.raises(ValueError, match="'LoRA' is registered already"):
        patterns.register(plug_ins.LORA)


@pytest.fixture
def lora(device, counts):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=4, lora_alpha=8, lora_dropout=0.25, target_modules=["0"], init_lora_weights=False
    )
    model = peft.inject_adapter_in_model(config, nn.Sequential(nn.Linear(WIDTH, 96))).to(device)
    report = dsl_kernels.fuse(model)
    assert [(each.formula, each.detail) for each in report.fused] == [("LoRA", "scale 2")], report
    return model


def assert_draws_like_original(model, x):
    found = []
    for each in model, copy.deepcopy(model):
        torch.manual_seed(1)
        found.append([*passes(each, x), torch.rand(4, device=x.device)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_pefts_lora_is_fused_and_its_state_is_followed(lora, device, counts):
    layer, x = lora[0], tokens(device)
    for change, count in (
        (lambda: None, 1),
        (lambda: layer.set_scale("default", 3), 1),
        (lora.eval, 1),
        (lambda: layer.enable_adapters(False), 0),
        (lambda: layer.enable_adapters(True), 1),
        (layer.merge, 0),
        (layer.unmerge, 1),
        (lambda: layer.lora_B["default"].register_forward_hook(lambda *call: -call[2]), 0),
    ):
        change()
        assert_draws_like_original(lora, x)
        assert counts().get("lora", 0) == count


def test_a_declined_launch_runs_no_child_and_no_dropout_twice(lora, device, counts, monkeypatch):
    monkeypatch.setattr(plug_ins, "DECLINING", {"lora"})
    calls = []
    lora[0].base_layer.register_forward_hook(lambda *_: calls.append(1))
    assert_draws_like_original(lora, tokens(device))
    assert (len(calls), counts()) == (2, {})


def test_a_base_layer_that_surprises_is_not_run_twice(lora, device, counts):
    calls = []
    lora[0].base_layer.register_forward_hook(lambda *call: calls.append(1) or call[2].double())
    assert_draws_like_original(lora, tokens(device))
    assert (len(calls), counts()) == (2, {})


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Norm()
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x):
        normed = self.norm(x)
        q, k, v = (each(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in self.qkv)
        return x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(
            2
        )


def test_a_norm_and_its_projections_are_one_launch(device, launches, counts):
    model = Attention().to(device)
    dsl_kernels.fuse(model)
    for length in 9, 20:
        assert_like_original(model, tokens(device, shape=(2, length, WIDTH)))
    assert (counts(), launches()) == ({"projections": 2}, {})
    model.qkv[2] = nn.Linear(WIDTH, WIDTH).to(device)  # It has a bias.
    assert_like_original(model, tokens(device))
    assert (counts(), launches()) == ({}, {"norm": 1})


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up = nn.Parameter(torch.randn(4, 48, WIDTH) / 8)
        self.down = nn.Parameter(torch.randn(4, WIDTH, 24) / 8)

    def forward(self, x):
        both = torch.matmul(x, self.gate_up.transpose(1, 2))
        return torch.matmul(both[..., 24:] * F.silu(both[..., :24]), self.down.transpose(1, 2))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = Stack()

    def forward(self, x):
        return self.experts(x)


def test_stacked_experts_are_one_launch(device, launches, counts):
    model = Mixture().to(device)
    dsl_kernels.fuse(model)
    assert_like_original(model, tokens(device, shape=(2, 1, 9, WIDTH)))
    assert (counts(), launches()) == ({"experts": 1}, {})
