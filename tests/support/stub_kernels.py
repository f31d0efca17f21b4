"""Runs every built-in op on CPU tensors, with kernels that only note their arguments.

It changes the ops for good, so it is for a process of its own.
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
import tvm_ffi

import dsl_kernels
from dsl_kernels import installed
from dsl_kernels.ops.group_norm.channels_last import LAST_RELEASE
from dsl_kernels.policy.cards import Card
from dsl_kernels.runtime import compat, registry
from dsl_kernels.runtime.dispatch import devices
from dsl_kernels.runtime.resolving import layers

launches = []
_kernels = {}


def install():
    for op in installed.load_all_ops():
        keys = tuple(key.replace("CUDA", "CPU") for key in op.dispatch_keys)
        object.__setattr__(op, "device", "cpu")
        object.__setattr__(op, "dispatch_keys", keys)
    for name in "mm", "multi_head_attention", "flex_attention":  # These run torch ops round it.
        del registry.ops[name]
    devices.card = lambda device: Card("sm_90a")
    layers.resolve_all = lambda kernels, *_: SimpleNamespace(
        kernel=_kernel(kernels[0][1]), route="jit"
    )


def _kernel(spec):
    note = lambda *arguments: launches.append([str(spec), _plain(arguments)])  # noqa: E731
    return _kernels.setdefault(spec, tvm_ffi.convert(note))


def _plain(value):
    """An address becomes True, and whether it is aligned."""
    if isinstance(value, (int, float)):
        return [True, value % 16] if value > 1 << 40 else value
    return [_plain(each) for each in value]


def calls(n):
    """By name, a function and its arguments, at a length of `n`."""

    def half(*shape, learned=True):
        return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=learned)

    x, w, rows = torch.zeros(n, 256), torch.zeros(256), torch.zeros(n, dtype=torch.int64)
    q, k = (half(2, n, heads, 64).transpose(1, 2) for heads in (8, 2))
    table, mask = half(n, 64, learned=False), torch.ones(n, n, dtype=torch.bool)
    images = torch.zeros(n, 32, 4, 4)
    if compat.RELEASE <= LAST_RELEASE:
        images = images.contiguous(memory_format=torch.channels_last)
    return {
        "topk": (torch.topk, x, 8),
        "direct topk": (dsl_kernels.topk, x, 8),
        "sort": (torch.sort, x),
        "kthvalue": (torch.kthvalue, x, 3),
        "cumsum": (lambda x: torch.cumsum(x, 1, out=torch.empty(0)), x),
        "index_add_": (torch.Tensor.index_add_, x, 0, rows, x.clone()),
        "layer_norm": (F.layer_norm, x.clone().requires_grad_(), [256], w, w),
        "softmax": (lambda x: x.softmax(-1, torch.float32), half(n, 256)),
        "mean loss": (F.cross_entropy, half(n, 256), rows),
        "summed loss": (
            lambda *args: dsl_kernels.cross_entropy(*args, reduction="sum"),
            half(2, n, 256).mT,
            rows.expand(2, n),
        ),
        "rms_norm": (dsl_kernels.rms_norm, half(n, 256), [256], w.clone().requires_grad_()),
        "group_norm": (F.group_norm, images.requires_grad_(), 8),
        "gated": (dsl_kernels.gated_activation, *half(n, 512).chunk(2, -1)),
        "rotary": (dsl_kernels.rotary_embedding, q, k, table, table),
        "one rotation": (dsl_kernels.rotary_embedding, q.detach(), k, table, table),
        "attention": (F.scaled_dot_product_attention, q, q, q, mask),
        "folded attention": (dsl_kernels.attention, q[0], q[0], q[0], mask),
        "attention in a graph": (
            lambda *args: torch.ops.dsl_kernels.attention_forward(*args, None, 0.0, False, 0.3)[0],
            *(q, q, q, mask),
        ),
    }


def run(function, *args):
    """The launches of both passes, and the layouts of the results and of the gradients."""
    launches.clear()
    results = function(*args)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    if tracked := [each for each in results if each.requires_grad]:
        inputs = [each for each in args if isinstance(each, torch.Tensor) and each.requires_grad]
        results += torch.autograd.grad(tracked, inputs, [*map(torch.zeros_like, tracked)])
    return [*launches], [[x.shape, x.stride(), str(x.dtype), x.requires_grad] for x in results]
