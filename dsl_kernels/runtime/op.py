"""What an op tells the runtime about itself."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from dsl_kernels.policy.arch import HOST
from dsl_kernels.policy.spec import Decline, Spec

if TYPE_CHECKING:
    import torch

    from dsl_kernels.runtime.compat import Feature

Kernel = Callable[..., Any]
Launch = Callable[..., Any]


class CallerError(Exception):
    """For a launch that runs the caller's own code, such as a saved-tensor hook.

    After `raise CallerError from error`, the caller gets `error`, and stock is not tried.
    """


@dataclass(frozen=True, kw_only=True)
class Op:
    """A policy, a kernel builder and a torch binding. Pass it to `dsl_kernels.register`."""

    name: str

    call: type
    """A frozen dataclass of plain data with a `dtype` field. Workload files hold its fields."""

    decide: Callable[[Any, str], Spec | Decline]
    """`decide(call, arch)`: the kernel that serves a call on a compile target."""

    grid: Callable[[str], Iterable[Spec]] | None = None
    """`grid(arch)`: every spec that `prewarm` builds."""

    common: Callable[[Spec], bool] | None = None
    """`common(spec)`: whether a default bundle holds that spec. Without it, all of the grid."""

    builder: str
    """`"module:function"`, imported only by the compile worker.

    `function(spec)` returns a `cute.jit` callable and a tuple of fake arguments for it.
    """

    describe: Callable[..., Any]
    """`describe(*args, **kwargs)`: a `call`, or a `Decline`. Runs once for each signature."""

    signature: Callable[..., Hashable] | None = None
    """`signature(*args, **kwargs)`: a cheap value that fixes the device and `describe`'s answer."""

    bind: Callable[[Kernel, Spec, Any, torch.device], Launch]
    """`bind(kernel, spec, call, device)`: a function of the call's arguments that serves it."""

    stock: Callable[..., Any]
    """The PyTorch function that gives the same result. Direct calls fall back to it."""

    overrides: tuple[str, ...] = ()
    """Dispatcher overloads to serve under `cutedsl.enabled()`, such as `"aten::add.Tensor"`."""

    aliases: tuple[str, ...] = ()
    """Other PyTorch functions that end in those overloads, by name, so `explain` knows them."""

    dispatch_keys: tuple[str, ...] = ()
    """Where to hook them, if not at the backend key alone. Only inference mode brings a composite
    op that far, so it needs `"AutogradCUDA"` too, and its `describe` must then mind gradients."""

    device: Literal["cuda", "cpu"] = "cuda"
    """Where the tensors live. `"cpu"` is for a `cute.jit` function that launches nothing."""

    benchmarks: str | None = None
    """`"module:function"`, which yields the `dsl_kernels.bench.Case`s for `dsl-kernels bench`."""

    needs: tuple[Feature, ...] = ()
    """The groups of PyTorch's private names that the binding uses. Without one, stock serves."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z_]\w*", self.name, re.ASCII):
            raise ValueError(f"an op's name must be an identifier, not {self.name!r}")
        if not dataclasses.is_dataclass(self.call) or self.call.__hash__ is None:
            raise TypeError(f"{self.name}: call must be a frozen dataclass")
        if "dtype" not in {field.name for field in dataclasses.fields(self.call)}:
            raise TypeError(f"{self.name}: call must have a dtype field")
        if not isinstance(self.builder, str) or not re.fullmatch(r"[\w.]+:\w+", self.builder):
            raise ValueError(
                f"{self.name}: builder must read 'module:function', not {self.builder!r}"
            )
        if self.builder.startswith("__main__:"):
            raise ValueError(
                f"{self.name}: the compile worker cannot import __main__; "
                "move the builder into a module of its own"
            )
        if isinstance(self.overrides, str) or not all("::" in name for name in self.overrides):
            raise ValueError(f"{self.name}: overrides must be a tuple such as ('aten::relu',)")
        if self.device not in ("cuda", "cpu"):
            raise ValueError(f"{self.name}: device must be 'cuda' or 'cpu', not {self.device!r}")

    @property
    def overridden_names(self) -> set[str]:
        """Such as `"add"` for `"aten::add.Tensor"`."""
        return {overload.partition("::")[2].partition(".")[0] for overload in self.overrides}

    def target(self, arch: str) -> str:
        """What this op compiles for when asked to build for `arch`."""
        return HOST if self.device == "cpu" else arch

    def specs(self, arch: str, *, only_common: bool = False) -> list[Spec]:
        """The grid for a compile target, without repeats."""
        specs = dict.fromkeys(self.grid(self.target(arch)) if self.grid else ())
        return list(filter(self.common, specs) if only_common and self.common else specs)
