"""`dsl_kernels.flex_attention` on the GPU, against float64."""

import pytest
import torch
from attention_cases import LONG, assert_accurate, both_families, operands, positions
from mod_cases import Doubled
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask
from torch.nn.attention.flex_attention import flex_attention as stock
from witness import served

import dsl_kernels
from dsl_kernels import cutedsl
from dsl_kernels.ops.attention.accuracy import masking, modifying

gpu = pytest.mark.gpu
KV_LEN = 700
SHIFT = 0.5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def on_gpu(values, dtype):
    return torch.tensor(values, dtype=dtype, device="cuda")


def causal(score, b, h, q, kv):
    return torch.where(kv <= q, score, -torch.inf)


def soft_cap(score, b, h, q, kv):
    return 5 * torch.tanh(score / 5)


def score_mods():
    slopes = on_gpu([0.5, 0.1, 0.01, 0.001], torch.float32)
    lengths, offset = on_gpu([0, 200], torch.int32), on_gpu(3, torch.int32)
    table, sums = torch.randn(2 * KV_LEN, device="cuda"), torch.randn(2, 8, device="cuda")
    left, right = (torch.randn(n, 64, device="cuda").bfloat16() for n in (LONG, KV_LEN))
    return {
        "dot": lambda s, b, h, q, kv: s + (left[q].float() * right[kv].float()).sum(-1) / 8,
        "waves": lambda s, b, h, q, kv: (
            s + sum(sums[b, i] * torch.sin((q - kv) * (i + 1.5)) for i in range(8))
        ),
        "identity": lambda score, b, h, q, kv: score,
        "causal": causal,
        "relative": lambda score, b, h, q, kv: score + (q - kv),
        "alibi": lambda score, b, h, q, kv: score - slopes[h] * (q - kv).abs(),
        "soft-cap": soft_cap,
        "silu": lambda score, b, h, q, kv: torch.nn.functional.silu(score),
        "wrapped": lambda score, *at: causal(soft_cap(score, *at), *at),
        "padded": lambda s, b, h, q, kv: torch.where(
            kv < lengths[b], causal(s, b, h, q, kv), -torch.inf
        ),
        "scalar-tensor": lambda score, b, h, q, kv: score + offset,
        "table": lambda score, b, h, q, kv: score + table[q - kv + KV_LEN],
        "reduction": lambda score, b, h, q, kv: score + sums[b].sum(dim=-1),
    }


NAMES = "identity causal relative alibi soft-cap silu wrapped padded scalar-tensor table reduction"


def check(q, k, v, score_mod=None, block_mask=None, visible=None):
    gqa = q.shape[1] != k.shape[1]
    with served("flex_attention"):
        result, log_sums = dsl_kernels.flex_attention(
            q, k, v, score_mod, block_mask, None, gqa, True
        )

    def modify(scores):
        return masking(visible)(modifying(score_mod)(scores) if score_mod else scores)

    assert_accurate(result, q, k, v, modify)
    scores = q.double() @ k.double().repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    expected = modify(scores * q.shape[3] ** -0.5).logsumexp(-1).float()
    torch.testing.assert_close(log_sums, expected, atol=5e-3, rtol=1e-5)
    return result


@gpu
def test_a_nan_among_scores_too_small_to_count_still_reaches_its_rows():
    q, k, v = operands(LONG, KV_LEN)
    k[0, 0, 5, 0] = torch.nan
    with served("flex_attention"):
        result = dsl_kernels.flex_attention(q, k, v, lambda s, b, h, q, kv: s + (kv - q))
    assert result[0, 0].isnan().all() and result[0, 1:].isfinite().all()


@gpu
@both_families
@pytest.mark.parametrize("name", [*NAMES.split(), "dot", "waves"])
def test_score_mods(name, q_len):
    dtype = torch.float16 if len(name) % 2 else torch.bfloat16
    result = check(*operands(q_len, KV_LEN, dtype=dtype), score_mods()[name])
    if name == "padded":
        assert not result[0].any()


@gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("size", [80, 256])
def test_varied_sizes(size, dtype):
    def score_mod(score, b, h, q, kv):
        return score + (b + 1) * (h - 2) * (q - kv) / 1024

    for batch, heads, kv_heads, q_len, kv_len in [
        (1, 1, 1, 1, 1),
        (3, 6, 2, 7, 2500),
        (5, 3, 3, 129, 65),
    ]:
        check(*operands(q_len, kv_len, size, dtype, batch, heads, kv_heads), score_mod)


@gpu
@both_families
@pytest.mark.parametrize("block_size", [128, 32, 256, (64, 128), 192, (5, 24)], ids=str)
def test_block_masks(block_size, q_len):
    starts = on_gpu([0, 290], torch.int32)

    def mask_mod(b, h, q, kv):
        return (kv >= starts[b]) & (kv < 3 * q + 100 * h)

    block_mask = create_block_mask(mask_mod, 2, 4, q_len, KV_LEN, "cuda", block_size)
    b, h = (
        torch.arange(2, device="cuda").view(-1, 1, 1, 1),
        torch.arange(4, device="cuda").view(-1, 1, 1),
    )
    visible = mask_mod(b, h, *positions(q_len, KV_LEN))
    check(*operands(q_len, KV_LEN, kv_heads=2), soft_cap, block_mask, visible)


@gpu
@both_families
def test_blocks_that_are_not_listed_are_not_even_loaded(q_len):
    rows = -(-q_len // 128)
    indices = on_gpu([4, 1, 0, 0, 0, 0], torch.int32).repeat(1, 1, rows, 1)
    counts = on_gpu([[[2] * rows]], torch.int32)
    block_mask = BlockMask.from_kv_blocks(counts, indices, seq_lengths=(q_len, KV_LEN))
    visible = torch.isin(positions(q_len, KV_LEN)[1] // 128, indices[0, 0, 0, :2])
    q, k, v = operands(q_len, KV_LEN)
    expected = check(q, k, v, None, block_mask, visible)
    k, v = (x.masked_fill(~visible[:, None], torch.nan) for x in (k, v))
    assert torch.equal(dsl_kernels.flex_attention(q, k, v, block_mask=block_mask), expected)


@gpu
@both_families
def test_a_mask_that_searches_a_list_of_blocks(q_len):
    chosen = torch.randint(-300, 11, (4, 78), device="cuda")

    def mask_mod(b, h, q, kv):
        return (chosen[q // 128] == (kv // 64)[..., None]).any(-1) | (kv == q)

    def as_written(b, h, q, kv):
        return (chosen[q // 128] == kv // 64).any() | (kv == q)

    block_mask = create_block_mask(as_written, None, None, q_len, KV_LEN, "cuda")
    visible = mask_mod(0, 0, *positions(q_len, KV_LEN))
    check(*operands(q_len, KV_LEN), None, block_mask, visible)


@gpu
@both_families
def test_shared_keys_a_longer_mask_and_the_greatest_scores(q_len):
    q, k, v = operands(q_len, KV_LEN)
    mask = create_block_mask(lambda b, h, i, j: j < 2 * i, None, None, 1000, 2000, "cuda")
    with served("flex_attention"):
        result, aux = dsl_kernels.flex_attention(
            q, k[:1], v[:1], None, mask, return_aux=AuxRequest(max_scores=True)
        )
    rows, columns = positions(q_len, KV_LEN)
    hide = masking(columns < 2 * rows)
    assert_accurate(result, q, k[:1], v[:1], hide)
    expected = hide(q.float() @ k[:1].float().mT / 8).amax(-1)
    torch.testing.assert_close(aux.max_scores, expected, atol=1e-3, rtol=1e-3)
    assert aux.lse is None and aux.max_scores.is_contiguous()


@gpu
def test_a_changed_flag_global_default_or_tensor_is_never_stale(monkeypatch):
    tensors, adds, bias = operands(5, KV_LEN), True, torch.randn(KV_LEN, device="cuda")

    def score_mod(score, b, h, q, kv, gain=1.5):
        return (score + bias[kv] if adds else score * bias[kv]) * gain + SHIFT * (kv & 1)

    check(*tensors, score_mod)
    adds = False
    check(*tensors, score_mod)
    for step in range(4):
        monkeypatch.setitem(globals(), "SHIFT", 0.7 + step)
        score_mod.__defaults__ = (0.3 * step + 0.2,)
        check(*tensors, score_mod)
        bias = torch.randn(KV_LEN + step, device="cuda")
        check(*tensors, score_mod)
        bias.normal_()
        check(*tensors, score_mod)
        assert cutedsl.stats()["compiles"] == cutedsl.stats()["hits"]["disk"] == 0


@gpu
def test_the_profile_shows_our_kernel_and_equal_functions_share_it(kernel_names):
    tensors = operands(LONG, KV_LEN, dtype=torch.float16)

    def twin(x, b, h, i, j):
        return torch.where(j <= i, x, float("-inf"))

    names = kernel_names(lambda: dsl_kernels.flex_attention(*tensors, causal))
    assert names and all("dsl_kernels_Attention" in name for name in names)
    first, second = (
        cutedsl.explain(dsl_kernels.flex_attention, *tensors, f) for f in (causal, twin)
    )
    assert first.route == "jit" and first.kernel == second.kernel


@gpu
def test_what_cannot_compile_is_named_with_its_line():
    def branches(score, b, h, q, kv):
        return score if score > 0 else -score

    line = branches.__code__.co_firstlineno + 1
    with pytest.raises(dsl_kernels.UnsupportedMod, match=f"test_flex_attention.py.*{line}"):
        dsl_kernels.flex_attention(*operands(5, KV_LEN), branches)


@gpu
def test_explain_says_why_pytorch_serves_a_call():
    q, k, v = operands(5, KV_LEN)
    on_cpu, trained = torch.ones((), requires_grad=True), q.clone().requires_grad_()
    for words, arguments in [
        ("not float32", (q.float(), k.float(), v.float(), causal)),
        ("on the CPU needs a gradient", (q, k, v, lambda score, b, h, i, j: score * on_cpu)),
        ("autograd.Function", (trained, k, v, lambda score, b, h, i, j: Doubled.apply(score))),
        ("cannot compile lgamma", (trained, k, v, lambda score, b, h, i, j: score.lgamma())),
        ("backends", (q, k, v, None, None, None, False, False, {"BACKEND": "TRITON"})),
    ]:
        explanation = cutedsl.explain(dsl_kernels.flex_attention, *arguments)
        assert explanation.route == "stock" and words in explanation.reason


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_pytorch_serves_float32_and_the_cpu(device):
    q, k, v = torch.randn(3, 1, 2, 16, 16, device=device, requires_grad=device == "cuda")
    result = dsl_kernels.flex_attention(q, k, v, causal)
    assert torch.equal(result, stock(q, k, v, causal)) and result.requires_grad == q.requires_grad
    assert cutedsl.explain(dsl_kernels.flex_attention, q, k, v, causal).route == "stock"
