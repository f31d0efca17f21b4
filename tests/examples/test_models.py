"""The model examples run, their checks catch wrong results, and our kernels serve them."""

import importlib
from pathlib import Path

import jobs
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.overrides import TorchFunctionMode

from dsl_kernels import cutedsl

pytest.importorskip("transformers", reason="needs transformers, which is in the dev extra")

MODELS = Path(__file__).parents[2] / "examples" / "models"
KERNEL_NAMES = {"attention": "Attention", "topk": "TopK"}
OPS = {
    "generation": ["attention", "topk"],
    "encoder": ["attention"],
    "prefill": ["attention"],
    "search": ["topk"],
}


@pytest.fixture
def example(name, monkeypatch):
    monkeypatch.syspath_prepend(MODELS)
    return importlib.import_module(name).example()


class Fault(TorchFunctionMode):
    """Makes one op subtly wrong: attention sees its masked keys, or top-k misses the best."""

    def __init__(self, op):
        super().__init__()
        self.op = op

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.op == "attention" and function is sdpa:
            kwargs = kwargs | {"attn_mask": None}
        if self.op == "topk" and function in (torch.topk, torch.Tensor.topk):
            return tuple(each[..., 1:] for each in function(args[0], args[1] + 1, **kwargs))
        return function(*args, **kwargs)


def test_all_four_run_together_with_no_gpu():
    process = jobs.start(MODELS, CUDA_VISIBLE_DEVICES="")
    report, errors = process.communicate(timeout=jobs.TIMEOUT)
    assert process.returncode == 0, errors
    assert report.count("speed-up") == len(OPS)


@pytest.mark.parametrize(("name", "op"), [(name, op) for name in OPS for op in OPS[name]])
@torch.inference_mode()
def test_the_check_notices_a_wrong_op(example, op):
    stock = example.run()
    with Fault(op):
        wrong = example.run()
    with pytest.raises(AssertionError):
        example.check(stock, wrong)


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
@torch.inference_mode()
def test_our_kernels_serve_every_call(name, example, kernel_names):
    stock = example.run()
    with cutedsl.enabled(strict=True):
        routed = example.run()
        names = kernel_names(example.run)
    stats = cutedsl.stats()
    for op in OPS[name]:
        assert stats["calls"][op]["jit"] and not stats["calls"][op]["stock"], stats["reasons"]
        assert any("dsl_kernels" in each and KERNEL_NAMES[op] in each for each in names)
    example.check(stock, routed)
