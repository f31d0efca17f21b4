"""The PyTorch functions that a trace may run. None has an effect beyond its result."""

from __future__ import annotations

from typing import Any

from dsl_kernels.fusion.tape import Kind

SPLITS = {"chunk", "split", "tensor_split", "unbind"}
CUTS = SPLITS | {"getitem", "narrow", "select"}
JOINS = {"cat", "concat", "concatenate", "stack"}
PRODUCTS = {"mul", "rmul", "multiply", "addcmul"}
REDUCTIONS = {"mean", "sum", "norm", "linalg_norm", "linalg_vector_norm", "var"}
ACTIVATIONS = {"silu", "gelu", "sigmoid", "tanh", "erf", "exp"}
DROPOUTS = {"dropout"}
FIXED_FACTS = {"dim", "ndim", "device", "is_cuda", "is_cpu", "is_floating_point", "layout"}
"""What a function may ask of a tensor, besides its dtype and its shape."""

_WORDS = {
    Kind.CAST: "to type type_as float half bfloat16 double",
    Kind.MOVE: """view view_as reshape reshape_as flatten unflatten squeeze unsqueeze expand
        expand_as transpose permute t T contiguous clone repeat repeat_interleave roll flip""",
    Kind.ANALYTIC: """add radd sub rsub subtract neg negative div rdiv truediv rtruediv divide
        true_divide reciprocal pow square sqrt rsqrt""",
    Kind.OTHER: """abs clamp clamp_min clamp_max clip relu leaky_relu elu mish hardswish softplus
        maximum minimum nan_to_num normalize detach round sign cos sin log pad std view_as_complex
        view_as_real""",
    Kind.PROJECTION: "linear matmul",
    Kind.LOSS: "cross_entropy",
}
KINDS = (
    {word: kind for kind, words in _WORDS.items() for word in words.split()}
    | dict.fromkeys(CUTS | JOINS, Kind.MOVE)
    | dict.fromkeys(PRODUCTS | REDUCTIONS | ACTIVATIONS, Kind.ANALYTIC)
    | dict.fromkeys(DROPOUTS, Kind.OTHER)
)


def name_of(function: Any) -> str:
    """`"mul"` for `torch.mul`, `Tensor.mul_` and `Tensor.__mul__`, and a property's own name."""
    name: str = getattr(function, "__name__", repr(function))
    if name in ("__get__", "__set__"):
        return str(function.__self__.__name__)
    if str(getattr(function, "__module__", "")).startswith("torch._ops"):
        return f"torch.ops: {name}"  # Anyone may give an op any name.
    return name.strip("_")


def is_in_place(function: Any, kwargs: dict[str, Any]) -> bool:
    name = function.__name__
    return bool(kwargs.get("inplace")) or (name.endswith("_") and not name.endswith("__"))
