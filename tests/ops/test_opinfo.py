"""PyTorch's own samples and error cases, for every function that we override."""

import re
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

import dsl_kernels
from dsl_kernels import cutedsl

pytestmark = pytest.mark.gpu

# By the name of PyTorch's OpInfo, an op that must serve some of its samples.
SERVED_BY = {
    "topk": "topk",
    "minimum": "minimum_backward",
    "maximum": "maximum_backward",
    "nn.functional.scaled_dot_product_attention": None,  # Its samples suit no kernel of ours.
    "nn.functional.cross_entropy": "cross_entropy",
    "softmax": "softmax",
    "log_softmax": "log_softmax",
    "_softmax_backward_data": "softmax_backward",
    "logsumexp": "logsumexp",
    "native_layer_norm": "layer_norm",
    "nn.functional.layer_norm": "layer_norm",
    "nn.functional.rms_norm": "rms_norm",
    "nn.functional.group_norm": "group_norm",
    "sort": "sort",
    "kthvalue": "kthvalue",
    "median": "median",
    "nanmedian": "nanmedian",
    "cumsum": "cumsum",
    "index_add": "index_add",
    "nn.functional.embedding": "embedding_backward",
    "mm": None,  # Their samples are too small to pad.
    "addmm": None,
}
# Where values tie, stock may give other indices, and therefore other gradients.
BY_VALUES_ALONE = {"sort", "kthvalue", "median", "nanmedian"}
each_function = pytest.mark.parametrize("name", SERVED_BY)


@pytest.fixture(scope="module")
def op_db():
    """Importing it takes seconds, and would freeze PyTorch's global flags for all later tests."""
    with mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def routed():
    return cutedsl.enabled(ops=list(dsl_kernels.registered_ops()), strict=True)


def results_and_gradients(info, sample):
    def prepare(value):
        if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
            return value
        leaves.append(value.detach().requires_grad_(value.requires_grad))
        return leaves[-1]

    leaves = []
    args, kwargs = tree_map(prepare, ((sample.input, *sample.args), sample.kwargs))
    results = tree_leaves(info(*args, **kwargs))
    wanted, first = [each for each in leaves if each.requires_grad], results[0]
    if not (wanted and first.requires_grad):
        return results
    upstream = torch.arange(first.numel(), device="cuda").view(first.shape) % 7 - 3
    gradients = torch.autograd.grad(first, wanted, upstream.to(first), allow_unused=True)
    return [*results, *(None if each is None else each.to_dense() for each in gradients)]


@each_function
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_samples_give_stocks_results_and_gradients(op_db, name, dtype):
    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    for info in (each for each in op_db if each.name == name):
        for sample in info.sample_inputs("cuda", dtype, requires_grad=True):
            if sample.kwargs.get("dropout_p") or sample.kwargs.get("max_norm"):  # Runs differ.
                continue
            try:
                with cutedsl.disabled():
                    stock = results_and_gradients(info, sample)
            except RuntimeError as error:  # A few samples are ones that stock is known to fail.
                with routed(), pytest.raises(RuntimeError, match=re.escape(str(error))):
                    results_and_gradients(info, sample)
                continue
            with routed():
                ours = results_and_gradients(info, sample)
            if name == "topk":  # Ties may be broken otherwise.
                ours, stock = ([each[0].flatten().sort().values] for each in (ours, stock))
            if name in BY_VALUES_ALONE:
                ours, stock = ours[:1], stock[:1]
            for one, other in zip(ours, stock, strict=True):
                size = (
                    other.nan_to_num(0, 0, 0).abs().max().item()
                    if other is not None and other.numel()
                    else 0
                )
                atol = tolerance * max(size, 1)
                torch.testing.assert_close(
                    one,
                    other,
                    rtol=0,
                    atol=atol,
                    equal_nan=True,
                    msg=lambda text, sample=sample: f"{sample.summary()}: {text}",
                )
    assert SERVED_BY[name] is None or cutedsl.stats()["calls"][SERVED_BY[name]]["jit"]


@each_function
def test_error_cases_raise_as_in_stock(op_db, name):
    infos = [each for each in op_db if each.name == name]
    assert infos
    for info in (each for each in infos if each.error_inputs_func):
        for case in info.error_inputs("cuda"):
            sample = case.sample_input
            with routed(), pytest.raises(case.error_type, match=case.error_regex):
                info(sample.input, *sample.args, **sample.kwargs)
