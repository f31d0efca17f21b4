"""Every private name of PyTorch's that this package uses, looked up once.

Any release may drop one of them. A name that the public interface can stand in for, more slowly,
is found with `_prefer`. Any other belongs to a `Feature`, and the routing that needs that feature
stays off when the name is gone. What is exported is PyTorch's own object, so a call costs no more.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from dsl_kernels.policy.spec import Decline

found: dict[str, bool] = {}
"""Whether this PyTorch has each of the names."""


class Feature:
    """Names that are needed together. An op lists those that only it needs in `Op.needs`."""

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose
        self.missing: list[str] = []

    def need(self, path: str) -> Any:
        """The object at `path`, or else a function that raises, so that importing still works."""

        def absent(*args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(f"PyTorch {torch.__version__} has no {path}")

        value = _prefer(path, absent)
        if value is absent:
            self.missing.append(path)
        return value


def obstacle(*features: Feature) -> Decline | None:
    """Why this PyTorch cannot run kernels that need these features, if it cannot."""
    for feature in (KERNELS, *features):
        if feature.missing:
            return Decline(
                f"PyTorch {torch.__version__} has no {', '.join(feature.missing)}, "
                f"which dsl-kernels needs {feature.purpose}"
            )
    return None


def _prefer(path: str, substitute: Any) -> Any:
    """`path` is an attribute of `torch`, or reads `module:attribute` if that needs importing."""
    module, _, attributes = path.partition(":" if ":" in path else ".")
    try:
        value = importlib.import_module(module)
        for attribute in attributes.split("."):
            value = getattr(value, attribute)
    except (ImportError, AttributeError):
        found[path] = False
        return substitute
    found[path] = True
    return value


KERNELS = Feature("to tell plain tensors from traced ones")
DispatchKeySet = KERNELS.need("torch._C.DispatchKeySet")
KERNELS.need("torch._C.DispatchKeySet.raw_repr")
dispatch_keys_of = KERNELS.need("torch._C._dispatch_keys")
thread_dispatch_keys = KERNELS.need("torch._C._dispatch_tls_local_include_set")
_are_transforms_active = KERNELS.need("torch._C._are_functorch_transforms_active")
KERNELS.need("torch.autograd.forward_ad._current_level")
DispatchKey = KERNELS.need("torch._C.DispatchKey")


def key_bits(*names: str) -> int:
    """Dispatch keys, as the `raw_repr()` of a set that holds them."""
    bits = 0
    for name in names:
        key = KERNELS.need(f"torch._C.DispatchKey.{name}")
        bits |= 0 if KERNELS.missing else DispatchKeySet(key).raw_repr()
    return bits


def under_transform() -> bool:
    """Whether `torch.func` or forward-mode autograd is active, which only stock ops support."""
    return _are_transforms_active() or forward_ad._current_level >= 0


HOOKS = Feature("to override PyTorch's ops")
has_kernel = HOOKS.need("torch._C._dispatch_has_kernel_for_dispatch_key")
keys_after = HOOKS.need("torch._C._dispatch_keyset_full_after")
schema_of = HOOKS.need("torch._C._get_schema")
destroy_library = HOOKS.need("torch.library.Library._destroy")
HOOKS.need("torch.library.get_kernel")
HOOKS.need("torch._C._SafeKernelFunction.call_boxed")
HOOKS.need("torch._ops.OpOverload.redispatch")
_set_strategy = HOOKS.need("torch._C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = HOOKS.need("torch._C._dynamo.eval_frame._FrameExecStrategy")
_SKIP = HOOKS.need("torch._C._dynamo.eval_frame._FrameAction.SKIP")


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """After a graph break, `torch.compile` would trace any Python that the dispatcher calls."""
    _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))


SDPA_BACKENDS = Feature("to lay out attention's result as stock would")
sdp_priority_order = SDPA_BACKENDS.need("torch._C._get_sdp_priority_order")
fused_sdp_choice = SDPA_BACKENDS.need("torch._fused_sdp_choice")

AUTOGRAD_NODES = Feature("to replace an op's backward")
BelowAutograd = AUTOGRAD_NODES.need("torch._C._AutoDispatchBelowAutograd")

FUNCTION_MODES = Feature("to trace a score_mod or mask_mod")
push_function_mode = FUNCTION_MODES.need("torch._C._push_on_torch_function_stack")
pop_function_mode = FUNCTION_MODES.need("torch._C._pop_torch_function_stack")
DisableTorchFunction = FUNCTION_MODES.need("torch._C.DisableTorchFunction")
is_alias_of = FUNCTION_MODES.need("torch._C._is_alias_of")


def _has_storage(tensor: torch.Tensor) -> bool:
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return False
    return True


has_storage = _prefer("torch._C._has_storage", _has_storage)
is_transformed = _prefer(
    "torch._C._functorch.is_functorch_wrapped_tensor", lambda tensor: not _has_storage(tensor)
)
increment_version = _prefer("torch._C._increment_version", torch.autograd.graph.increment_version)
# Without these two, reading a copy-on-write tensor gives it memory of its own.
is_copy_on_write = _prefer("torch._C._is_cow_tensor", lambda tensor: False)
storage_address = _prefer(
    "torch._C._data_address", lambda tensor: tensor.untyped_storage().data_ptr()
)
# Without these two, a trace holds stock's ops in place of our custom ops.
FakeTensor = _prefer("torch._subclasses.fake_tensor:FakeTensor", torch.Tensor)
FunctionalTensor = _prefer("torch._subclasses.functional_tensor:FunctionalTensor", torch.Tensor)

is_deterministic = _prefer(
    "torch._C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
cudnn_sdp_enabled = _prefer(
    "torch._C._get_cudnn_sdp_enabled", torch.backends.cuda.cudnn_sdp_enabled
)
flash_sdp_enabled = _prefer(
    "torch._C._get_flash_sdp_enabled", torch.backends.cuda.flash_sdp_enabled
)
efficient_sdp_enabled = _prefer(
    "torch._C._get_mem_efficient_sdp_enabled", torch.backends.cuda.mem_efficient_sdp_enabled
)
math_sdp_enabled = _prefer("torch._C._get_math_sdp_enabled", torch.backends.cuda.math_sdp_enabled)

current_device = _prefer("torch._C._cuda_getDevice", torch.cuda.current_device)
current_stream = _prefer(
    "torch._C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
empty_strided_cuda = _prefer(
    "torch._C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
# Only benchmarks hold the GPU back. Without this, a slow host can add gaps to their timings.
cuda_sleep = _prefer("torch.cuda._sleep", lambda cycles: None)
