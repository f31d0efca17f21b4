"""Every private name of PyTorch's that this package uses, looked up once.

Any release may drop one of them. A name that has a slower public substitute is looked up with
`prefer`. Every other name belongs to a `Feature`, and the routing that needs that feature stays
off when the name is missing. This module exports PyTorch's own objects, not wrappers, so it adds no
cost to a call. `lookup.py` does the looking up.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import operator
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from dsl_kernels.policy.spec import Decline
from dsl_kernels.runtime.log import warn_once
from dsl_kernels.runtime.lookup import Feature, look_up, prefer
from dsl_kernels.runtime.lookup import features as features
from dsl_kernels.runtime.lookup import found as found
from dsl_kernels.runtime.lookup import intercept as intercept
from dsl_kernels.runtime.lookup import intercepted as intercepted
from dsl_kernels.runtime.op import Op

OLDEST_TESTED, NEWEST_TESTED = (2, 11), (2, 16)
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))


def obstacle(op: Op, *others: Feature) -> Decline | None:
    """Why this PyTorch cannot run the op's kernels or the `others` features. None if it can."""
    needed = KERNELS, *others, *op.needs, *([CHECKPOINTS] if op.backward else [])
    return next(filter(None, (feature.obstacle() for feature in needed)), None)


def warn_of(obstacle: Decline) -> None:
    warn_once(obstacle, f"Some calls stay with stock PyTorch: {obstacle.reason}.")


KERNELS = Feature("to tell plain tensors from traced ones")
DispatchKeySet = KERNELS.need("torch._C.DispatchKeySet")
KERNELS.need("torch._C.DispatchKeySet.raw_repr")
dispatch_keys_of = KERNELS.need("torch._C._dispatch_keys")
thread_dispatch_keys = KERNELS.need("torch._C._dispatch_tls_local_include_set")
_are_transforms_active = KERNELS.need("torch._C._are_functorch_transforms_active")
KERNELS.need("torch.autograd.forward_ad._current_level")
DispatchKey = KERNELS.need("torch._C.DispatchKey")
is_excluded = KERNELS.need("torch._C._dispatch_tls_is_dispatch_key_excluded")
BelowAutograd = KERNELS.need("torch._C._AutoDispatchBelowAutograd")
has_names: Any = getattr(torch.Tensor, "has_names", None)  # Later releases have no names.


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
dispatch_table = HOOKS.need("torch._C._dispatch_dump")
_get_schema = HOOKS.need("torch._C._get_schema")
destroy_library = HOOKS.need("torch.library.Library._destroy")
HOOKS.need("torch.library.get_kernel")
HOOKS.need("torch._C._SafeKernelFunction.call_boxed")
HOOKS.need("torch._ops.OpOverload.redispatch")
_set_strategy = HOOKS.need("torch._C._dynamo.eval_frame.set_code_exec_strategy")
_Strategy = HOOKS.need("torch._C._dynamo.eval_frame._FrameExecStrategy")
_SKIP = HOOKS.need("torch._C._dynamo.eval_frame._FrameAction.SKIP")


def is_composite(overload: str, backend: str) -> bool:
    """Whether PyTorch implements the overload on that backend by calling other ops."""
    return has_kernel(overload, "CompositeImplicitAutograd") and not has_kernel(overload, backend)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep `torch.compile` from tracing `function`.

    After a graph break, Dynamo would otherwise trace any Python that the dispatcher calls.
    """
    _set_strategy(function.__code__, _Strategy(_SKIP, _SKIP))


# PyTorch's own overrides. `torch_overrides.py` explains them.
BYPASS = Feature("to turn off PyTorch's own kernels under disabled()")
_HAS_SWITCHES = RELEASE > (2, 12) or hasattr(torch, "_native")  # Early builds of 2.12 have none.
_REGISTRY = "torch._native.registry"
NATIVE_UPDATE = f"{_REGISTRY}._filter_state.update"
NATIVE_REBUILD = f"{_REGISTRY}._register_overrides_from_graph"


def _switched_off(name: str) -> set[str]:
    """PyTorch's live set of disabled names, which its switches update in place."""
    if not _HAS_SWITCHES:
        return set()
    names = HOOKS.need(f"{_REGISTRY}._filter_state.{name}")
    return names if isinstance(names, set) else set()


native_disabled_dsls = _switched_off("_dsl_names")
native_disabled_ops = _switched_off("_op_symbols")
native_disabled_keys = _switched_off("_dispatch_keys")
if _HAS_SWITCHES:
    HOOKS.need(NATIVE_UPDATE)
    HOOKS.need_parameters(NATIVE_REBUILD, "op_symbol, dispatch_key, graph")

native_candidates: dict[tuple[str, ...], list[Any]] = {}
if RELEASE >= (2, 13):  # 2.12 has the switches, but overrides nothing yet.
    native_candidates = BYPASS.need(f"{_REGISTRY}._graphs")
    _filter_state = BYPASS.need(f"{_REGISTRY}._filter_state")
    BYPASS.need("torch._C._dispatch_dump")
    BYPASS.need_parameters(NATIVE_REBUILD, "graph, filter_state")
    BYPASS.need_parameters(
        f"{_REGISTRY}._OverrideNode", "dsl_name, cond_fn, unconditional_override"
    )

native_aot_enabled: Callable[[], bool] = lambda: False  # noqa: E731
if RELEASE >= (2, 15):
    native_aot_enabled = BYPASS.need("torch._C._get_native_aot_enabled")
    set_native_aot_enabled = BYPASS.need("torch._C._set_native_aot_enabled")


def rebuild_native_override(key: tuple[str, ...]) -> None:
    look_up(NATIVE_REBUILD)(*key, native_candidates[key], filter_state=_filter_state)


CHECKPOINTS = Feature("to keep a checkpoint's two passes on one route")
saved_tensor_hooks = CHECKPOINTS.need("torch._C._autograd._top_saved_tensors_default_hooks")
graph_task_id = CHECKPOINTS.need("torch._C._current_graph_task_id")
CHECKPOINTS.need_variables("torch.utils.checkpoint:_checkpoint_hook", "frame")
CHECKPOINTS.need_variables("torch.utils.checkpoint:_recomputation_hook", "target_frame_ref, gid")
CHECKPOINTS.need_variables(
    "torch.utils.checkpoint:_CheckpointFrame", "weak_holders, recomp_counter"
)
count_modes = CHECKPOINTS.need("torch._C._len_torch_dispatch_stack")
mode_at = CHECKPOINTS.need("torch._C._get_dispatch_stack_at")
pop_mode = CHECKPOINTS.need("torch._C._pop_torch_dispatch_stack")
push_mode = CHECKPOINTS.need("torch._C._push_on_torch_dispatch_stack")
SELECTIVE_MODES = tuple(
    prefer(f"torch.utils.checkpoint:{name}", type(None))
    for name in ("_CachingTorchDispatchMode", "_CachedTorchDispatchMode")
)
# Without this, a backward never overwrites what the forward kept.
is_graph_retained = prefer("torch._C._autograd._get_current_graph_task_keep_graph", lambda: True)


def counts_flops(mode: object) -> bool:
    return type(mode).__module__ == "torch.utils.flop_counter"


class CheckpointPosition(NamedTuple):
    frame: Any
    """PyTorch's record of one non-reentrant checkpoint."""
    saved: int
    """How many tensors this pass has saved so far."""
    is_recomputing: bool


def checkpoint_position(pack_hook: Any) -> CheckpointPosition | None:
    """The checkpoint's current position, or None if this saved-tensor hook is no checkpoint's."""
    owner = getattr(pack_hook, "__qualname__", "").partition(".")[0]
    if owner == "_checkpoint_hook":
        frame = _variable(pack_hook, "frame")
        return CheckpointPosition(frame, len(frame.weak_holders), False)
    if owner == "_recomputation_hook":
        pack_hook = inspect.unwrap(pack_hook)
        frame = _variable(pack_hook, "target_frame_ref")()
        return CheckpointPosition(frame, frame.recomp_counter[_variable(pack_hook, "gid")], True)
    return None


def _variable(closure: Any, name: str) -> Any:
    return closure.__closure__[closure.__code__.co_freevars.index(name)].cell_contents


INDUCTOR = Feature("to route calls inside torch.compile")
InductorBackend = INDUCTOR.need("torch._TorchCompileInductorWrapper")
# Inductor's timers: the `benchmark*` methods of one module's classes, and one function. These are
# names and not objects, since only the job may import them.
BENCHMARKERS = "torch._inductor.runtime.benchmarking"
PROFILING_TIMER = "torch._inductor.utils", "_do_bench_using_profiling"


class _Tracing:
    """Names that take seconds to import, so they are looked up once something is being traced.

    If a name is missing, the constructor raises. The graph is then compiled without routing, with
    one warning.
    """

    def __init__(self) -> None:
        self.FakeTensorMode = look_up("torch._subclasses.fake_tensor:FakeTensorMode")
        self._current_frame = look_up(
            "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx"
        )
        self._attribute = look_up("torch._dynamo.source:AttrSource")
        self._install_guard = look_up("torch._dynamo.guards:install_guard")
        self._is_unchanged = look_up("torch._dynamo.guards:GuardBuilder.CONSTANT_MATCH")
        self._dynamo, self._autograd, self._inductor = (
            look_up(f"torch.{part}:config") for part in ("_dynamo", "_functorch", "_inductor")
        )

    def guard(self, module: str, *attributes: str) -> None:
        """Make the frame that is being compiled depend on a constant in one of our modules."""
        self._guard(self._current_frame().import_source(module), attributes)

    def variable(self, name: str) -> Any:
        """The real object in a variable of the function that Dynamo is in, or None."""
        with suppress(AttributeError, KeyError):
            return self._local(name).value
        return None

    def guard_variable(self, name: str, *attributes: str) -> None:
        """Make the frame depend on a constant in whatever object will be in that variable."""
        self._guard(self._local(name).source, attributes)

    def _local(self, name: str) -> Any:
        return self._current_frame().output.current_tx.symbolic_locals[name].realize()

    def _guard(self, source: Any, attributes: tuple[str, ...]) -> None:
        source = functools.reduce(self._attribute, attributes, source)
        self._install_guard(source.make_guard(self._is_unchanged))

    def is_precompiling(self) -> bool:
        """Whether the compiled code is saved, to be loaded later without running the backend.

        The process that loads it may be a different one.
        """
        return bool(self._dynamo.caching_precompile or self._autograd.bundled_autograd_cache)

    def uses_cuda_graphs(self, options: dict[str, Any]) -> bool:
        return bool(options.get("triton.cudagraphs", self._inductor.triton.cudagraphs))


tracing = functools.cache(_Tracing)


def stock_inductor(module: Any, inputs: Any) -> Any:
    """A backend for `torch.compile` that is Inductor, with none of our routing."""
    return look_up("torch._inductor:compile")(module, inputs)


def compile_package(program: Any, path: str, options: dict[str, Any]) -> None:
    """Compile an exported program with AOTInductor."""
    compile_and_package = look_up("torch._inductor:aoti_compile_and_package")
    compile_and_package(program, package_path=path, inductor_configs=options)


def inductor_setting(name: str) -> Any:
    return look_up(f"torch._inductor.config:{name}")


def compiled_code() -> list[Callable[[], object]]:
    """Weak references to the code objects that Dynamo has generated since its last reset."""
    tracker = getattr(sys.modules.get("torch._dynamo.convert_frame"), "output_codes", None)
    return list(getattr(tracker, "seen", ()))


SDPA_BACKENDS = Feature("to lay out attention's result as stock would")
sdp_priority_order = SDPA_BACKENDS.need("torch._C._get_sdp_priority_order")
fused_sdp_choice = SDPA_BACKENDS.need("torch._fused_sdp_choice")

FUNCTION_MODES = Feature("to trace a score_mod or mask_mod")
push_function_mode = FUNCTION_MODES.need("torch._C._push_on_torch_function_stack")
pop_function_mode = FUNCTION_MODES.need("torch._C._pop_torch_function_stack")
DisableTorchFunction = FUNCTION_MODES.need("torch._C.DisableTorchFunction")
map_only = FUNCTION_MODES.need("torch.utils._pytree:tree_map_only")
FUNCTION_MODES.need("torch.overrides._get_current_function_mode_stack")
is_alias_of = FUNCTION_MODES.need("torch._C._is_alias_of")


# Without any of these, stock runs the steps of `generate`.
TorchDispatchMode: Any = prefer("torch.utils._python_dispatch:TorchDispatchMode", object)
begin_pool, end_pool, release_pool = (
    prefer(f"torch._C._cuda_{name}", None)
    for name in ("beginAllocateCurrentThreadToPool", "endAllocateToPool", "releasePool")
)
DEVICE_WAITS = [
    f"torch._C._{name}"
    for name in ("cuda_synchronize", "cuda_emptyCache", "accelerator_synchronizeDevice")
]


def run_composite(overload: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the ops that a composite op is made of."""
    return overload._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def mode_depths() -> tuple[int, int]:
    """How many dispatch modes and function modes this thread has."""
    return count_modes(), len(function_modes())


def drop_modes_above(depths: tuple[int, int]) -> None:
    """Unlike a pop for each push, this is right wherever an interrupt has struck."""
    while mode_depths()[0] > depths[0]:
        pop_mode(None)
    while mode_depths()[1] > depths[1]:
        pop_function_mode()


def is_compiled(module: torch.nn.Module) -> bool:
    is_wrapped = hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable")
    return is_wrapped or vars(module).get(COMPILED_CALL) is not None


def schema_of(overload: str) -> Any:
    """The schema of an overload such as `"aten::add.Tensor"`, with or without `.default`."""
    name, _, variant = overload.partition(".")
    return _get_schema(name, variant.removeprefix("default"))


python_kernels = prefer("torch.library._impls", ())
parse_schema = prefer("torch._C.parse_schema", torch.parse_schema)


def unwrapped(overload: Any) -> Callable[..., Any]:
    """The C++ function of an overload, which saves a Python frame on each call."""
    return getattr(overload, "_op", overload)


def overload_named(overload: str) -> Any:
    name, _, variant = overload.partition(".")
    return operator.attrgetter(f"{name.replace('::', '.')}.{variant or 'default'}")(torch.ops)


def _aten(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: getattr(torch.ops.aten, name)(*args, **kwargs)


def _has_storage(tensor: torch.Tensor) -> bool:
    try:
        tensor.untyped_storage().data_ptr()
    except RuntimeError:
        return False
    return True


# Without this, the native hook cannot reach the kernels beneath it, and the Python hook serves.
cpp_object_of = prefer("torch._C._SafeKernelFunction._pybind11_conduit_v1_", None)
has_storage = prefer("torch._C._has_storage", _has_storage)
is_transformed = prefer(
    "torch._C._functorch.is_functorch_wrapped_tensor", lambda tensor: not _has_storage(tensor)
)
increment_version = prefer("torch._C._increment_version", torch.autograd.graph.increment_version)

# Without these two, reading a copy-on-write tensor's address forces the copy.
is_copy_on_write = prefer("torch._C._is_cow_tensor", lambda tensor: False)
storage_address = prefer(
    "torch._C._data_address", lambda tensor: tensor.untyped_storage().data_ptr()
)
# Without these two, a trace holds stock's ops in place of our custom ops.
FakeTensor = prefer("torch._subclasses.fake_tensor:FakeTensor", torch.Tensor)
FunctionalTensor = prefer("torch._subclasses.functional_tensor:FunctionalTensor", torch.Tensor)

# PyTorch's own functions, even where a user has put a direct function in the public name's place.
topk = prefer("torch._C._VariableFunctions.topk", _aten("topk"))
scaled_dot_product_attention = prefer(
    "torch._C._nn.scaled_dot_product_attention", _aten("scaled_dot_product_attention")
)


def compiling_backward_at_once() -> Any:
    """A context that compiles the backward with the forward, so that its errors surface then."""
    return look_up("torch._functorch.config:patch")(force_non_lazy_backward_lowering=True)


MODULE_STORES = "_parameters", "_buffers", "_modules"
"""Where `module_getattr` looks."""
_FORWARD_HOOKS = "_forward_hooks", "_forward_pre_hooks"
MODULE_HOOKS = *_FORWARD_HOOKS, "_backward_hooks", "_backward_pre_hooks"
global_module_hooks = [
    prefer(f"torch.nn.modules.module._global{name}", True) for name in MODULE_HOOKS
]
MODULE_CALLS = {name: vars(torch.nn.Module)[name] for name in ("__call__", "_call_impl")}
COMPILED_CALL, PLAIN_CALL = "_compiled_call_impl", "_call_impl"
SKIP_ONE_FRAME = "torch._dynamo.eval_frame:skip_code"
IS_PROFILING = "torch.autograd.profiler._is_profiler_enabled"
AUTOCAST_SETTINGS = "device", "fast_dtype", "_enabled"
FORWARD_LEVEL = "_current_level"
module_getattr = torch.nn.Module.__getattr__


def hook_tables(module: torch.nn.Module) -> list[Any]:
    """The module's own and the global ones. A call of it runs a hook if any has an entry."""
    return [*map(vars(module).get, MODULE_HOOKS), *global_module_hooks]


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [hook for name in _FORWARD_HOOKS for hook in getattr(module, name).values()]


THREAD_WATCHERS = (
    prefer("torch._C._len_torch_dispatch_stack", lambda: 0),
    prefer("torch._C._is_tracing", lambda: False),
    _are_transforms_active,
)
has_function_mode = prefer("torch._C._is_torch_function_mode_enabled", lambda: True)
function_modes = prefer("torch.overrides._get_current_function_mode_stack", lambda: [])
is_any_autocast_enabled = prefer("torch._C._is_any_autocast_enabled", lambda: True)
_compile_context = prefer("torch._guards:CompileContext.try_get", lambda: None)
torch_assert = prefer("torch._assert", object())
NATIVE_SPACES = torch, prefer("torch._C._nn", torch)
"""Where the functions of `torch.nn.functional` find their native halves."""
_TORCH_FOLDER = torch.__path__[0]


def is_watched() -> bool:
    """Whether a function mode is active, other than the one that sets the default device."""
    return any(type(mode).__name__ != "DeviceContext" for mode in function_modes())


def is_compiling() -> bool:
    """Whether this is code that Dynamo itself runs while it compiles."""
    return _compile_context() is not None


def before_each_compile(callback: Callable[[], None]) -> bool:
    """Has Dynamo call `callback` before it traces a frame. Returns whether this PyTorch can."""
    try:
        frames = importlib.import_module("torch._dynamo.convert_frame")
        compile_frame = frames.compile_frame
    except (ImportError, AttributeError):
        return False

    @functools.wraps(compile_frame)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        callback()
        return compile_frame(*args, **kwargs)

    vars(frames)["compile_frame"] = wrapper
    return True


def is_torchs(function: Any) -> bool:
    """Whether this is one of PyTorch's own functions or tensor methods, with its own code."""
    if inspect.isfunction(function):
        codes = function.__code__, getattr(inspect.unwrap(function), "__code__", function.__code__)
        is_decorator = function.__globals__.get("__name__") == "torch.utils._contextlib"
        return not is_decorator and all(
            c.co_filename.startswith(_TORCH_FOLDER + "/") for c in codes
        )
    if inspect.isbuiltin(function):
        return function.__module__ == "torch" or str(function.__module__).startswith("torch._C")
    return (
        inspect.ismethoddescriptor(function)
        and getattr(function, "__objclass__", None) is torch.Tensor.__base__
    )


is_deterministic = prefer(
    "torch._C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
cudnn_sdp_enabled = prefer("torch._C._get_cudnn_sdp_enabled", torch.backends.cuda.cudnn_sdp_enabled)
flash_sdp_enabled = prefer("torch._C._get_flash_sdp_enabled", torch.backends.cuda.flash_sdp_enabled)
efficient_sdp_enabled = prefer(
    "torch._C._get_mem_efficient_sdp_enabled", torch.backends.cuda.mem_efficient_sdp_enabled
)
math_sdp_enabled = prefer("torch._C._get_math_sdp_enabled", torch.backends.cuda.math_sdp_enabled)

current_device = prefer("torch._C._cuda_getDevice", torch.cuda.current_device)
current_stream = prefer(
    "torch._C._cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)
empty_strided_cuda = prefer(
    "torch._C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
# Only benchmarks use this, to stall the GPU while launches queue up. Without it, a slow host can
# add gaps to their timings.
cuda_sleep = prefer("torch.cuda._sleep", lambda cycles: None)
