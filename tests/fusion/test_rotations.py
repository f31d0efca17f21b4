"""Rotary embedding in the spellings that other code bases have."""

import copy

import fusion_cases
import pytest
import torch
import torch.nn.functional as F
import transformers
from fusion_cases import WIDTH, assert_like_original, passes, tokens, variant
from torch import nn
from torch.utils.checkpoint import checkpoint

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.fusion.patterns import rotary
from dsl_kernels.ops.rotary.binding import OP, describe
from dsl_kernels.runtime.dispatch import checkpoints, switches

BF16, PAIRS = torch.bfloat16, WIDTH // 2


def opposite(x, cos, sin):
    a, b = x[..., : x.shape[3] // 2], x[..., x.shape[3] // 2 :]
    return torch.cat([a * cos + b * sin, a * (-sin) + b * cos], 3).to(x.dtype)


def in_a_tuple(x, tables):
    cos, sin = tables
    return fusion_cases.turn(x, cos, sin).to(x.dtype)


def in_pairs(x, table):
    pairs, cos, sin = x.float().unflatten(-1, (-1, 2)), table[..., 0], table[..., 1]
    a, b = pairs[..., 0], pairs[..., 1]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(3).type_as(x)


def as_complex(x):
    return torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))


def by_complex(x, table):
    pairs = as_complex(x)
    assert table.shape == (pairs.shape[1], pairs.shape[-1])
    table = table.view(1, pairs.size(1), 1, pairs.size(-1))
    return torch.view_as_real(pairs * table).flatten(3).to(x.dtype)


def by_matrices(x, table):
    pairs = x.float().reshape(*x.shape[:-1], -1, 1, 2)
    out = table[..., 0] * pairs[..., 0] + table[..., 1] * pairs[..., 1]
    return out.reshape(*x.shape).type_as(x)


def by_assignment(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin, out = cos[..., 0::2], sin[..., 1::2], torch.empty_like(x)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def real(*features):
    return lambda length, device: torch.randn(1, length, 1, *features, device=device)


def complex_numbers(length, device):
    return torch.randn(length, PAIRS, dtype=torch.complex64, device=device)


def two(make):
    return lambda *args: (make(*args), make(*args))


SPELLINGS = {
    opposite: ("halves, opposite sign", [real(PAIRS)] * 2),
    in_a_tuple: ("halves", [two(real(PAIRS))]),
    in_pairs: ("interleaved", [real(PAIRS, 2)]),
    by_complex: ("interleaved, complex numbers", [complex_numbers]),
    by_matrices: ("interleaved, 2 x 2 matrices", [real(PAIRS, 2, 2)]),
    by_assignment: ("interleaved", [real(WIDTH)] * 2),
}


class Caller(nn.Module):
    """Its tables hold any numbers, and not those of a rotation."""

    def draw(self, spelling, length, device):
        self.tables = [make(length, device) for make in SPELLINGS[spelling][1]]


def caller_of(function, body="rotate(x, *self.tables).cumsum(0)"):
    space = {"rotate": function, "__name__": __name__}
    forward = eval(f"lambda self, x: {body}", space)
    return type("Variant", (Caller,), {"forward": forward})()


def heads(device, length=9, dtype=BF16):
    return tokens(device, dtype, (1, length, 4, WIDTH))


@pytest.fixture
def launches(launches, device, monkeypatch):
    """On the CPU too, only what the policy plans is served, and it is computed in float32."""
    kernel = rotary.kernel

    def planned(*args):
        if not hasattr(getattr(describe(*args), "plan", None), "problem"):
            return None
        return kernel(*(each.float() if torch.is_tensor(each) else each for each in args))

    if device == "cpu":
        monkeypatch.setattr(rotary, "kernel", planned)
    return launches


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_spelling_is_fused_and_is_no_less_accurate(spelling, device, launches):
    model = caller_of(spelling)
    report = dsl_kernels.fuse(model)
    assert [layer.detail for layer in report.fused] == [SPELLINGS[spelling][0]], report
    for length in 9, 1, 2, 4, PAIRS:
        model.draw(spelling, length, device)
        x, original = heads(device, length), copy.deepcopy(model)
        # The code narrows float64, but float32 is as exact beside bfloat16's rounding.
        exact = passes(original, x.detach().float().requires_grad_())
        for ours, theirs, right in zip(passes(model, x), passes(original, x), exact, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert (ours - right).norm() <= 1.02 * (theirs - right).norm()
    assert launches() == {"rotary": 5}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_result_has_the_originals_strides(spelling, device, launches):
    model = caller_of(spelling, "rotate(x, *self.tables)")
    model.draw(spelling, 9, device)
    original = copy.deepcopy(model)
    dsl_kernels.fuse(model)
    x = tokens(device, BF16, (2, 9, 12, WIDTH))
    for each in x, x[:, :, 4:8], x.transpose(1, 2).contiguous().transpose(1, 2):
        ours, theirs = model(each), original(each)
        torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.1, check_stride=device == "cuda")
    assert launches() == {"rotary": 3}


@pytest.mark.parametrize("spelling", [opposite, by_complex, by_matrices, by_assignment])
def test_a_learned_table_gets_its_gradient(spelling, device, launches):
    model, x = caller_of(spelling), heads(device)
    model.draw(spelling, 9, device)
    model.learned = model.tables[-1] = nn.Parameter(model.tables[-1])
    assert dsl_kernels.fuse(model).fused
    assert_like_original(model, x, 0)
    assert "needs a gradient" in str(cutedsl.stats()["reasons"]) and launches() == {}


@pytest.mark.parametrize("spelling", [opposite, by_complex, by_matrices, by_assignment])
def test_a_switch_may_turn_off_between_a_checkpoints_passes(
    spelling, device, launches, monkeypatch
):
    router = switches.router_of(OP)

    def as_a_router_would(*args):
        router.has_pins = True
        return OP.stock(*args) if checkpoints.was_on(router, not router.off) else None

    if device == "cpu":
        monkeypatch.setattr(rotary, "kernel", as_a_router_would)
    model, x = caller_of(spelling), heads(device)
    model.draw(spelling, 9, device)
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    dsl_kernels.fuse(model)
    loss = checkpoint(model, x, use_reentrant=False).square().sum()
    with cutedsl.disabled():
        (found,) = torch.autograd.grad(loss, x)
    assert (found - expected).norm() <= 0.02 * expected.norm()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, tables: (in_a_tuple(x, tables),),
        lambda x, tables: [in_a_tuple(x, tables)],
        lambda x, y, tables: [in_a_tuple(x, tables), in_a_tuple(y, tables)],
    ],
)
def test_results_come_in_the_originals_tuple_or_list(function, device, launches):
    given = "x, " * (function.__code__.co_argcount - 1)
    model, x = caller_of(function, f"[rotate({given}*self.tables), 0]"), heads(device)
    model.draw(in_a_tuple, 9, device)
    expected, _ = model(x)
    dsl_kernels.fuse(model)
    found, _ = model(x)
    assert type(found) is type(expected) and launches() == {"rotary": 1}
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.1)


def test_a_table_of_two_columns_is_not_always_one_of_pairs(device, launches):
    model = caller_of(fusion_cases.turn)
    model.tables = [real(2)(9, device), real(2)(9, device)]
    dsl_kernels.fuse(model)
    assert_like_original(model, tokens(device, shape=(2, 9, 3, 4)))
    assert launches() == {"rotary": 1}


def by_held_pairs(self, x):
    pairs = x.float().unflatten(-1, (-1, 2))
    table = self.table[: x.size(1)].view(-1, pairs.size(1), 1, pairs.size(3), 2)
    (a, b), (cos, sin) = pairs.unbind(-1), table.unbind(-1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(3).type_as(x)


def by_held_complex(self, x):
    return torch.view_as_real(as_complex(x) * self.table[: x.size(1), None]).flatten(3).to(x)


@pytest.mark.parametrize(
    ("forward", "shape", "dtype"),
    [
        (by_held_pairs, (24, 2), torch.float32),
        (by_held_complex, (24,), torch.complex64),
        (lambda self, x: by_matrices(x, self.table[: x.size(1)]), (1, 24, 2, 2), torch.float32),
    ],
)
def test_a_held_table_tells_a_heads_width_and_may_be_conjugated(
    forward, shape, dtype, device, launches
):
    model = variant(nn.Module, forward)
    model.table = torch.randn(40, *shape, dtype=dtype, device=device).conj()
    dsl_kernels.fuse(model)
    for length in 9, 24:
        assert_like_original(model, tokens(device, BF16, (2, length, 4, 48)), 0.004)
    assert launches() == {"rotary": 2}


def test_a_call_that_is_one_kernel_already_is_left_to_it(device, launches):
    model = caller_of(by_complex)
    model.draw(by_complex, 9, device)
    dsl_kernels.fuse(model)
    assert_like_original(model, heads(device, dtype=torch.float32), 0)
    assert launches() == {}


@pytest.mark.parametrize(
    "table",
    [
        lambda device: torch.randn(1, 9, 4, PAIRS, 2, 2, device=device).expand(2, -1, -1, -1, 2, 2),
        lambda device: torch.randn(1, 9, 1, PAIRS, 2, 2, device=device).double(),
    ],
)
def test_a_table_that_the_kernel_cannot_take_is_not_converted(table, device, launches, monkeypatch):
    model = caller_of(by_matrices)
    model.tables = [table(device)]
    dsl_kernels.fuse(model)
    monkeypatch.setattr(rotary, "kernel", None)
    assert_like_original(model, tokens(device, BF16, (2, 9, 4, WIDTH)), 0)


def leaves_a_half_unwritten(x, cos, sin):
    out = torch.empty_like(x)
    out[..., 0::2] = x[..., 0::2] * cos - x[..., 1::2] * sin
    return out


def writes_the_first_tokens(x, cos, sin):
    out = torch.empty_like(x)
    out[:, :4096] = fusion_cases.turn(x, cos, sin)
    return out


def overwrites_its_input(x, cos, sin):
    x[..., :] = fusion_cases.turn(x, cos, sin)
    return x


def writes_elsewhere(x, cos, sin):
    out = torch.empty_like(x, device="cpu")
    out[...] = fusion_cases.turn(x, cos, sin)
    return out


def drops_the_imaginary_part(x, table):
    return torch.view_as_real((as_complex(x) * table).float().to(table.dtype)).flatten(3).type_as(x)


def widens(x, table):
    pairs = torch.view_as_complex(x.double().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * table).flatten(3).type_as(x)


def squares(x, table):
    return torch.view_as_real(as_complex(x) * table * table).flatten(3).type_as(x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (leaves_a_half_unwritten, "values"),
        (writes_the_first_tokens, "part of the batch"),
        (overwrites_its_input, "overwrites"),
        (writes_elsewhere, "options"),
        (drops_the_imaginary_part, "real and complex"),
        (widens, "float64"),
        (squares, "values"),
    ],
)
def test_a_look_alike_is_reported(function, reason):
    report = dsl_kernels.fuse(caller_of(function))
    assert not report.fused and reason in report.near_misses[0].detail, report


def both_by_matrices(q, k, table):
    return by_matrices(q, table), by_matrices(k, table)


def attend(x, table):
    q, k, v = x.unflatten(2, (3, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(*both_by_matrices(q, k, table.transpose(1, 2)), v)


def test_a_rotation_may_be_called_by_a_helper(device, launches):
    model = caller_of(attend)
    model.draw(by_matrices, 9, device)
    (table,), before = model.tables, model.tables[0].clone()
    assert str(dsl_kernels.fuse(model)).startswith("fused 1 x both_by_matrices: rotary embedding")
    assert_like_original(model, tokens(device, BF16, (2, 9, 12, WIDTH)), 0.01)
    assert launches() == {"rotary": 1} and torch.equal(table, before)


SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
FAMILIES = {
    "nanochat": {},
    "llama4_text": {"head_dim": 32, "intermediate_size_mlp": 96, "moe_layers": []},
    "deepseek_v2": {"first_k_dense_replace": 1, "kv_lora_rank": 16, "q_lora_rank": 16},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_of_transformers_is_fused(family, device, launches):
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = transformers.AutoModel.from_config(config, dtype=BF16).to(device)
    original, text = copy.deepcopy(model), torch.randint(2, 128, (3, 24), device=device)
    assert "rotary embedding" in [layer.formula for layer in dsl_kernels.fuse(model).fused]
    ours, theirs = (each(text).last_hidden_state for each in (model, original))
    assert (ours - theirs).norm() <= 0.02 * theirs.norm()
    assert launches()["rotary"] == 1


class Blend(nn.Module):
    def forward(self, x):
        return torch.cat([x, x], -1) * 2 - 1


def test_code_that_was_traced_in_vain_is_named_in_one_line():
    report = dsl_kernels.fuse(nn.Sequential(Blend(), Blend(), caller_of(in_a_tuple), nn.ReLU()))
    assert [layer.name for layer in report.passed_over] == ["0", "1"] and not report.near_misses
    assert str(report).splitlines()[1:] == ["passed over 2 x Blend"]
