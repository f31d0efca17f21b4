"""PyTorch's own function, under `cutedsl.enabled()`."""

import inspect
import pickle
import sys

import jobs
import pytest
import torch
from attention_cases import LONG, assert_accurate, operands
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)
from torch.utils.checkpoint import checkpoint
from witness import served

from dsl_kernels import cutedsl
from dsl_kernels.ops.attention.accuracy import attend, masking, modifying

gpu = pytest.mark.gpu
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def soft_cap(score, b, h, q, kv):
    return 5 * torch.tanh(score / 5)


def declined():
    return cutedsl.stats(reset=True)["calls"].get("flex_attention", {}).get("stock", 0)


def test_a_function_imported_before_routing_follows_the_switches():
    q, k, v = torch.randn(3, 1, 2, 16, 16)
    expected = attend(q, k, v, modifying(soft_cap), None)
    for switch, count in [
        (cutedsl.enabled(), 1),
        (cutedsl.enabled(ops="topk"), 0),
        (cutedsl.disabled(), 0),
    ]:
        with switch:
            torch.testing.assert_close(flex_attention(q, k, value=v, score_mod=soft_cap), expected)
        assert declined() == count
    torch.testing.assert_close(flex_attention(q, k, v, soft_cap), expected)
    assert declined() == 0
    assert "not on a cuda device" in cutedsl.explain(flex_attention, q, k, v).reason


def test_the_function_keeps_its_identity_and_its_defaults():
    with cutedsl.enabled():
        assert pickle.loads(pickle.dumps(flex_attention)) is flex_attention
        parameters = inspect.signature(flex_attention).parameters
        assert (
            parameters["enable_gqa"].default is False and parameters["return_aux"].default is None
        )


def test_a_declined_call_honours_the_lists_as_our_kernels_would():
    q, k, v = torch.randn(3, 1, 2, 32, 16)
    indices = torch.tensor([[[[0, 1], [1, 0]]]]).int()
    mask = BlockMask.from_kv_blocks(torch.ones(1, 1, 2).int(), indices, BLOCK_SIZE=16)
    shown = torch.block_diag(*torch.ones(2, 16, 16)).bool()
    with cutedsl.enabled():
        result = flex_attention(q, k, v, block_mask=mask)
    torch.testing.assert_close(result, attend(q, k, v, masking(shown), None))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_what_pytorch_refuses_is_still_refused(device):
    q, k, v = torch.randn(3, 2, 2, 16, 16, dtype=torch.bfloat16, device=device)
    longer = create_block_mask(lambda b, h, i, j: j <= i, None, None, 32, 32, device)
    for words, call in [
        ("larger length", lambda: flex_attention(q, k, v, block_mask=longer)),
        ("same batch size", lambda: flex_attention(q, k[:1], v[:1])),
        ("4D", lambda: flex_attention(q[0], k[0], v[0])),
        ("both", lambda: flex_attention(q, k, v, return_lse=True, return_aux=AuxRequest())),
        ("Invalid BACKEND", lambda: flex_attention(q, k, v, kernel_options={"BACKEND": "OTHER"})),
    ]:
        with cutedsl.enabled(), pytest.raises((ValueError, RuntimeError), match=words):
            call()


@pytest.mark.parametrize("routed_first", [True, False])
def test_a_checkpoint_recomputes_a_declined_call_as_it_first_ran(routed_first, monkeypatch):
    monkeypatch.setattr(sys.modules[flex_attention.__module__], "_validate_device", lambda *_: None)
    x = torch.randn(1, 2, 32, 16, requires_grad=True)
    mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, 32, 32, "cpu", 16)
    with cutedsl.enabled() if routed_first else cutedsl.disabled():
        out = checkpoint(flex_attention, x, x, x, block_mask=mask, use_reentrant=False)
    with cutedsl.disabled() if routed_first else cutedsl.enabled():
        found = torch.autograd.grad(out.sum(), x)
    expected = attend(x, x, x, masking(torch.ones(32, 32).tril().bool()), None)
    torch.testing.assert_close(found, torch.autograd.grad(expected.sum(), x))


def test_it_still_compiles_as_one_graph():
    q, k, v = torch.randn(3, 1, 2, 16, 16)
    with cutedsl.enabled():
        result = torch.compile(flex_attention, backend="aot_eager", fullgraph=True)(
            q, k, v, soft_cap
        )
    torch.testing.assert_close(result, attend(q, k, v, modifying(soft_cap), None))


def test_a_module_imported_after_routing_is_on_is_routed():
    code = """
        cutedsl.enable()
        assert "torch.nn.attention.flex_attention" not in sys.modules
        from torch.nn.attention.flex_attention import flex_attention

        x = torch.ones(1, 1, 16, 16)
        assert torch.equal(flex_attention(x, x, x), x)
        report()
    """
    assert jobs.run(code).report["calls"]["flex_attention"]["stock"] == 1


@pytest.mark.parametrize("first", ["original", "stock"])
def test_a_module_of_ours_may_be_the_first_to_import_pytorchs(first):
    code = f"""
        cutedsl.enable()
        import dsl_kernels.ops.flex_attention.{first}
        from torch.nn.attention.flex_attention import flex_attention

        x = torch.ones(1, 1, 16, 16)
        assert torch.equal(flex_attention(x, x, x), x)
        report()
    """
    assert jobs.run(code).report["calls"]["flex_attention"]["stock"] == 1


def test_the_direct_function_can_take_its_place_before_it_is_imported():
    code = """
        import json, torch, dsl_kernels
        from torch.nn.attention import flex_attention as module

        module.flex_attention = lambda *args: dsl_kernels.flex_attention(*args)
        x = torch.ones(1, 1, 16, 16)
        assert torch.equal(module.flex_attention(x, x, x), x)
        with dsl_kernels.cutedsl.enabled():
            assert torch.equal(module.flex_attention(x, x, x), x)
        print(json.dumps(dsl_kernels.cutedsl.stats()))
    """
    report = jobs.finish(jobs.start("-c", jobs.script(code, preamble=""))).report
    assert report["calls"]["flex_attention"]["stock"] == 2


@gpu
def test_our_kernel_serves_it_and_autocast_applies():
    q, k, v = operands(LONG, 300)
    with served("flex_attention"), torch.autocast("cuda", torch.bfloat16):
        result = flex_attention(q.float(), k.float(), v, soft_cap, kernel_options={"BLOCK_M": 64})
    assert_accurate(result, q, k, v, modifying(soft_cap))
    assert cutedsl.explain(flex_attention, q, k, v, soft_cap).route == "jit"


@gpu
def test_a_function_that_cannot_compile_is_declined_and_no_scores_are_built():
    def mod(score, b, h, q, kv):
        return score.asinh()

    q, k, v = operands(4096, 4096, batch=1)
    with cutedsl.enabled(strict=True):
        assert "cannot compile asinh" in cutedsl.explain(flex_attention, q, k, v, mod).reason
        flex_attention(q, k, v, mod)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result = flex_attention(q, k, v, mod)
    assert torch.cuda.max_memory_allocated() - before < 4096 * 4096
    assert "cannot compile asinh" in str(cutedsl.stats()["reasons"])
    assert_accurate(result, q, k, v, modifying(mod))
