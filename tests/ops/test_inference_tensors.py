"""Outside inference mode, nothing may write to an inference tensor."""

import pytest
import torch
from witness import served

import dsl_kernels
from dsl_kernels import CallerError, cutedsl
from dsl_kernels.runtime.records import writing


def attention(x, out):
    mask = torch.ones(x.shape[2], x.shape[2], dtype=torch.bool, device=x.device).tril()
    return dsl_kernels.attention(x, x, x, mask, out=out)


def topk(x, out):
    rows, indices = x.flatten(0, 2), torch.empty(8192, 8, dtype=torch.int64, device=x.device)
    return torch.topk(rows, 8, out=(out.view(-1)[: indices.numel()].view(-1, 8), indices))


WRITERS = {
    "copy_into": lambda x, out: dsl_kernels.copy_into(out, x.mT.contiguous().mT),
    "minimum_backward": lambda x, out: dsl_kernels.minimum_backward(x, x, -x, out=(out, None)),
    "maximum_backward": lambda x, out: dsl_kernels.maximum_backward(x, x, -x, out=(None, out)),
    "attention": attention,
    "topk": topk,
}


@pytest.mark.gpu
@pytest.mark.parametrize("op", WRITERS)
def test_a_kernel_refuses_as_stock_does_and_stays_in_use(op):
    x = torch.randn(1, 8, 1024, 128, dtype=torch.bfloat16, device="cuda")
    with torch.inference_mode():
        out = torch.zeros_like(x)
    for switch in cutedsl.disabled(), cutedsl.enabled(strict=True):
        with switch, pytest.raises(RuntimeError, match="Inplace update to inference tensor"):
            WRITERS[op](x, out)
    with served(op), torch.inference_mode():
        WRITERS[op](x, out.zero_())
    assert out.any()


def test_the_check_that_launches_share():
    ordinary = torch.zeros(3)
    with torch.inference_mode():
        frozen = torch.zeros(3)
        writing.mark_written(frozen)
    with pytest.raises(CallerError) as raised:
        writing.mark_written(frozen)
    with pytest.raises(RuntimeError) as stock:
        dsl_kernels.copy_into(frozen, ordinary)
    assert str(raised.value.__cause__).partition(".")[0] == str(stock.value).partition(".")[0]
    writing.mark_written(ordinary)
    assert ordinary._version == 1
