"""What an op tells the runtime about itself."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from dsl_kernels.policy import cards
from dsl_kernels.policy.arch import HOST
from dsl_kernels.policy.cards import Card
from dsl_kernels.policy.spec import Decline, Moot, Spec

if TYPE_CHECKING:
    import torch

    from dsl_kernels.policy.profile import Features
    from dsl_kernels.runtime.compat import Feature
    from dsl_kernels.runtime.launch_record import LaunchRecord

Kernel = Callable[..., Any]
Launch = Callable[..., Any]

_NO_GRADIENT = Decline(Moot("the call needs no gradient, and only its backward has a kernel"))


class CallerError(Exception):
    """Wraps an error from the caller's own code that a launch runs, such as a saved-tensor hook.

    After `raise CallerError from error`, the caller gets `error`, and stock is not tried.
    """

    def raise_cause(self) -> NoReturn:
        """Leaves no cycle, which would keep every tensor in the traceback's frames alive."""
        cause = self.__cause__ or self
        self.__cause__ = self.__context__ = self.__traceback__ = None
        try:
            raise cause from None
        finally:
            del cause


def _if_any_gradients(call: Any) -> Any:
    return call if call.gradients else None


@dataclass(frozen=True, kw_only=True)
class Backward:
    """The op that computes a forward op's gradients. The forward's autograd node calls it."""

    op: Op

    call: Callable[[Any], Any] = _if_any_gradients
    """`call(forward_call)`: the backward's call, or None where no gradient is needed.

    By default it is the forward's own call, if that call's `gradients` field is true or not empty.
    """

    is_random: Callable[..., object] | None = None
    """`is_random(*args, **kwargs)`: whether a forward call draws from its device's generator.

    It is evaluated on every call. When it is true, a checkpoint recomputes the call by the same
    route as in its first pass.
    """


@dataclass(frozen=True, kw_only=True)
class HigherOrder:
    """How to read an op's calls when Dynamo traces each as a higher-order node of that name."""

    schema: str
    """The schema of `Compiled.function`, such as `"(Tensor x, str text) -> Tensor"`."""

    arguments: Callable[[Any], tuple[Any, ...] | Decline]
    """`arguments(node)`: the arguments of `Compiled.function`, with graph nodes for tensors."""

    as_direct: Callable[..., tuple[Any, ...]]
    """Converts the arguments of `Compiled.function` to those that the op's `describe` takes."""


@dataclass(frozen=True, kw_only=True)
class Compiled:
    """What takes the place of an op's first overload in code that `torch.compile` compiles."""

    function: Callable[..., Any]
    """Takes that overload's arguments, and gives its result through custom ops."""

    decline: Callable[[Any, bool], Decline | None] = lambda call, is_dynamic: None
    """`decline(call, is_dynamic)`: why to leave a call that the policy accepts to Inductor.

    `call` has the sizes that were traced, and `is_dynamic` says whether later runs may have others.
    """

    unless: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Maps function names to reasons. A graph that calls one leaves the op's calls to Inductor."""

    higher_order: HigherOrder | None = None
    """For an op that overrides a Python function, and no overload."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Packaged:
    """How `dsl_kernels.package` serves an op's first overload, with no Python."""

    record: Callable[..., LaunchRecord | Decline] | None = None
    """`record(dim_orders, spec, call, device, *args, **kwargs)`, in the place of `launch_record`.

    `dim_orders` gives, for each result, the memory order of its dimensions in the exported program,
    outermost first. A result with any other layout costs a copy.
    """

    stock_forms: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    """Maps each of the op's custom ops, such as `"mine::clip"`, to an equivalent in stock ops.

    One that `custom_op` defined needs no entry.
    """


@dataclass(frozen=True, kw_only=True)
class Op:
    """A policy, a kernel builder and a torch binding. Pass it to `dsl_kernels.register`."""

    name: str

    call: type
    """A frozen dataclass of plain data with a `dtype` field. Workload files hold its fields."""

    decide: Callable[[Any, Card], Spec | Decline] | None = None
    """`decide(call, card)`: the kernel that serves a call on a card.

    The card is its compile target's string, and has the GPU's sizes as `card.gpu`.
    """

    features: Callable[[Any], Features | None] | None = None
    """`features(call)`: named integers, bools and strings, which a card's profile tests.

    Decorate it with `policy.wording.described`, so that a rule's reason is a plain sentence.

    It is called only for calls that `decide` accepts. Returning None exempts the call from the
    profile's rules. An op that sets this field is disabled, along with its backward, on any card
    whose profiles do not list it.
    """

    trials: str | None = None
    """`"module:NAME"` of the `dsl_kernels.bench.Trials` that `dsl-kernels tune` measures."""

    grid: Callable[[Card], Iterable[Spec]] | None = None
    """`grid(card)`: every spec that `prewarm` builds. It is asked about each known card."""

    common: Callable[[Spec], bool] | None = None
    """`common(spec)`: whether a default bundle holds that spec. If unset, it holds the grid."""

    builder: str = ""
    """`"module:function"`, imported only by the compile worker.

    `function(spec)` returns a `cute.jit` callable and a tuple of fake arguments for it.
    """

    describe: Callable[..., Any]
    """`describe(*args, **kwargs)`: a `call`, or a `Decline`. Runs once for each signature."""

    describe_function: Callable[..., Any] | None = None
    """Replaces `describe` in `explain`, if the function named like the op has other arguments."""

    signature: Callable[..., Hashable] | None = None
    """`signature(*args, **kwargs)`: a cheap hashable key under which a call's route is cached.

    Calls with equal signatures must have the same device and the same result from `describe`.
    """

    transparent: bool = False
    """Whether a call's route follows from its arguments and PyTorch's own settings alone.

    The native hook then serves new sizes without Python. To learn which sizes share a route, the
    runtime also runs `describe` and `decide` on stand-in tensors whose sizes are traced integers.
    """

    launch_record: Callable[..., LaunchRecord | None] | None = None
    """`launch_record(spec, call, device, *args, **kwargs)`: the launch, as data.

    The tensor arguments are stand-ins. If the op is `transparent`, their sizes may be traced, and
    the native hook then launches with no Python. It may return None while `x.real` is None.
    """

    bind: Callable[[Any, Any, Any, torch.device], Launch] | None = None
    """`bind(kernel, spec, call, device)`: a function of the call's arguments that serves it.

    It is for an op that mixes its kernel with torch calls. Python then runs it, and not the record.
    """

    schema: str | None = None
    """The arguments and results of direct calls, such as `"(Tensor x, float eps) -> Tensor"`.

    With it, the native hook serves direct calls and autograd nodes, and `custom_op` needs no more.
    """

    stock: Callable[..., Any]
    """The PyTorch function that gives the same result. Direct calls fall back to it."""

    backward: Backward | None = None
    """A call that needs gradients is routed only if the backward's kernel is available too.

    An op that is there only to put its backward into the autograd graph has no `decide` and no
    `builder`, and gets None for the kernel and the spec.
    """

    companions: tuple[Op, ...] = ()
    """Ops with hooks of their own that serve this op's gradients, or other forms of this op.

    They are registered, enabled and built with this one, but each call is routed by itself.
    """

    overrides: tuple[str, ...] = ()
    """Dispatcher overloads to serve under `cutedsl.enabled()`, such as `"aten::add.Tensor"`."""

    bypasses: tuple[str, ...] = ()
    """The overloads that stock's composite would call. Stock serves if one is overridden."""

    waits_for_native_hook: bool = False
    """For an op that jobs call constantly, and that a Python hook would therefore slow down.

    Where the native hook is unavailable, the op is hooked only if `ops=` names it.
    """

    on_routing: Callable[[], None] | None = None
    """Runs once, when routing is first turned on, to hook a function outside the dispatcher."""

    compiled: str | None = None
    """`"module:NAME"` of a `Compiled`, imported when a graph with a call to route is compiled.

    An op that Inductor leaves as a call through the dispatcher needs none: its hook serves it.
    """

    packaged: Packaged | None = None
    """How a package serves the op. If unset, a package leaves the op's calls to AOTInductor."""

    aliases: tuple[str, ...] = ()
    """The names of other PyTorch functions that dispatch to `overrides`, for `explain`."""

    dispatch_keys: tuple[str, ...] = ()
    """The dispatch keys to hook `overrides` at. By default, only the backend key.

    A composite op reaches the backend key only in inference mode, so it needs `"AutogradCUDA"` too.
    Its `describe` must then check whether the call needs gradients.
    """

    device: Literal["cuda", "cpu"] = "cuda"
    """Where the tensors live. `"cpu"` is for a `cute.jit` function that launches nothing."""

    benchmarks: str | None = None
    """`"module:function"`, which yields the `dsl_kernels.bench.Case`s for `dsl-kernels bench`."""

    needs: tuple[Feature, ...] = ()
    """The groups of PyTorch's private names that the binding uses. Stock serves if any is gone."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z_]\w*", self.name, re.ASCII):
            raise ValueError(f"an op's name must be an identifier, not {self.name!r}")
        if not dataclasses.is_dataclass(self.call) or self.call.__hash__ is None:
            raise TypeError(f"{self.name}: call must be a frozen dataclass")
        if "dtype" not in {field.name for field in dataclasses.fields(self.call)}:
            raise TypeError(f"{self.name}: call must have a dtype field")
        if self.builder or self.decide or self.backward is None:
            self._check_kernel()
        if isinstance(self.overrides, str) or not all("::" in name for name in self.overrides):
            raise ValueError(f"{self.name}: overrides must be a tuple such as ('aten::relu',)")
        if self.device not in ("cuda", "cpu"):
            raise ValueError(f"{self.name}: device must be 'cuda' or 'cpu', not {self.device!r}")
        self._check_launch()
        if self.backward is not None:
            self._check_backward()
        if self.trials is not None:
            self._check_path("trials", self.trials)
            if not self.features:
                raise TypeError(f"{self.name}: an op with trials needs features")
        if self.compiled is not None:
            self._check_path("compiled", self.compiled)
            if not (self.overrides or self.on_routing):
                raise ValueError(f"{self.name}: compiled is for an op that overrides a function")

    def _check_launch(self) -> None:
        if not (self.launch_record or self.bind):
            raise TypeError(f"{self.name}: an op needs launch_record or bind")
        if self.launch_record and (self.bind or self.packaged) and not self.transparent:
            raise ValueError(f"{self.name}: launch_record needs transparent=True")
        if self.packaged and not (self.launch_record and self.overrides):
            raise ValueError(f"{self.name}: packaged needs launch_record and overrides")
        if self.schema is not None and not re.fullmatch(r"\([^*=]*\) -> .+", self.schema):
            raise ValueError(
                f"{self.name}: schema must read like '(Tensor x, float eps) -> Tensor', "
                "with no name, no defaults and no keyword-only arguments"
            )

    def _check_kernel(self) -> None:
        if not (self.builder and self.decide):
            raise TypeError(f"{self.name}: an op with a kernel needs both decide and builder")
        self._check_path("builder", self.builder)

    def _check_path(self, field: str, path: object) -> None:
        if not isinstance(path, str) or not re.fullmatch(r"[\w.]+:\w+", path):
            form = "module:function" if field == "builder" else "module:NAME"
            raise ValueError(f"{self.name}: {field} must read {form!r}, not {path!r}")
        if path.startswith("__main__:"):
            raise ValueError(
                f"{self.name}: {field} cannot be in __main__, which has no name to import it by; "
                "move it into a module of its own"
            )

    def _check_backward(self) -> None:
        if not (isinstance(self.backward, Backward) and isinstance(self.backward.op, Op)):
            raise TypeError(f"{self.name}: backward must be a Backward(op=..., call=...)")
        if self.backward.op.device != self.device:
            raise ValueError(f"{self.name}: its backward must have the same device")
        if self.backward.op.features:
            raise TypeError(f"{self.name}: features belong to the forward op, not to its backward")
        key = f"Autograd{self.device.upper()}"
        if self.overrides and key not in self.dispatch_keys:
            raise ValueError(f"{self.name}: an op with a backward needs {key!r} in dispatch_keys")

    @property
    def public_name(self) -> str:
        """The name that users see. An op with no kernel of its own goes by its backward's."""
        return self.backward.op.name if self.backward and not self.builder else self.name

    @property
    def overridden_names(self) -> set[str]:
        """The bare names of the overridden ops, such as `"add"` for `"aten::add.Tensor"`."""
        return {overload.partition("::")[2].partition(".")[0] for overload in self.overrides}

    def target(self, arch: str) -> str:
        """What this op compiles for when asked to build for `arch`."""
        return HOST if self.device == "cpu" else arch

    def with_backward(self) -> list[Op]:
        """This op, then its backward if it has one, and then its companions with theirs."""
        later = *([self.backward.op] if self.backward else ()), *self.companions
        return [self, *(op for each in later for op in each.with_backward())]

    @property
    def places(self) -> list[tuple[str, str]]:
        """Each overload to hook, with its dispatch key."""
        keys = self.dispatch_keys or [self.device.upper()]
        return [(each.removesuffix(".default"), key) for key in keys for each in self.overrides]

    def kernels(self, call: Any, card: Card) -> list[tuple[Op, Spec]] | Decline:
        """Every kernel that a call needs, its own first and then its backward's."""
        own = []
        if self.decide:
            if isinstance(spec := self.decide(call, card), Decline):
                return spec
            # The spec could name another op's kernel.
            if spec.op != self.name or spec.arch != card:
                raise ValueError(f"asked for a spec of {self.name} on {card}, decide gave {spec}")
            own.append((self, spec))
        if self.backward is None or (backward_call := self.backward.call(call)) is None:
            return own or _NO_GRADIENT
        later = self.backward.op.kernels(backward_call, card)
        if isinstance(later, Decline):
            return Decline(f"for the backward, {later.reason}") if own else later
        return own + later

    def specs(self, arch: str, *, only_common: bool = False) -> list[Spec]:
        """The grid for a compile target, without repeats."""
        grids = map(self.grid, cards.known(self.target(arch))) if self.grid else ()
        specs = dict.fromkeys(spec for grid in grids for spec in grid)
        return list(filter(self.common, specs) if only_common and self.common else specs)
