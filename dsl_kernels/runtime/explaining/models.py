"""Says what each layer of a model gets, for `cutedsl.explain(model, ...)`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from dsl_kernels.policy.spec import Moot
from dsl_kernels.runtime.dispatch import tensors
from dsl_kernels.runtime.explaining.explain import Explanation
from dsl_kernels.runtime.explaining.inspection import explain_dispatched
from dsl_kernels.runtime.explaining.rehearsal import rehearse
from dsl_kernels.runtime.op import Op


@dataclass(frozen=True)
class LayerExplanation:
    name: str
    """The module's name, as `named_modules` gives it."""
    kind: str
    calls: tuple[tuple[str, Explanation], ...]
    """Each op that the layer's own code calls and that could gain, and how it would be served."""
    fusion: tuple[str, ...]
    """What `fuse` does, or would do, for the layer's own code."""

    def sentences(self) -> Iterator[str]:
        for op, how in self.calls:
            if how.route == "stock":
                yield f"stock keeps {op}, because {how.reason}"
            else:
                yield f"our kernel serves {op}{', and its backward' if how.backward else ''}"
        yield from self.fusion


@dataclass(frozen=True, repr=False)
class ModelExplanation(Explanation):
    """Its route is stock's only if no layer's call would run our kernel."""

    layers: tuple[LayerExplanation, ...] = ()

    def __repr__(self) -> str:
        groups: dict[tuple[str, str], list[str]] = {}
        for layer in self.layers:
            for sentence in dict.fromkeys(layer.sentences()):
                groups.setdefault((layer.kind, sentence), []).append(layer.name)
        lines = [f"{self.reason[0].upper()}{self.reason[1:]}."]
        for (kind, sentence), (first, *others) in groups.items():
            where = f" ({first}{', ...' if others else ''})" if first else ""
            lines.append(f"{len(others) + 1} x {kind}{where}: {sentence}")
        return "\n".join(lines)

    __str__ = __repr__


def explain_model(
    ops: Iterable[Op],
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    fusion_of: Callable[[nn.Module], dict[str, tuple[str, ...]]],
) -> ModelExplanation:
    """`fusion_of(model)` says what `fuse` does or would do for each module, by its name."""
    hooked: dict[str, list[Op]] = {}
    # A hook at an autograd key runs before one at the backend's.
    for op in sorted(ops, key=lambda op: not op.dispatch_keys):
        for name in {overload.partition(".")[0] for overload in op.overrides}:
            hooked.setdefault(name, []).append(op)
    calls: dict[int, dict[tuple[str, Explanation], None]] = {}
    devices = set[str]()

    def visit(layer: nn.Module | None, overload: Any, args: Any, kwargs: Any) -> bool:
        own = calls.setdefault(id(model if layer is None else layer), {})
        present = {each.device.type for each in tensors.among(args, kwargs)}
        devices.update(present)
        for op in hooked[overload.name().partition(".")[0]]:
            if op.device in present and (how := explain_dispatched(op, overload, args, kwargs)):
                if not isinstance(how.reason, Moot):
                    own[op.public_name, how] = None
                if how.route != "stock":
                    return True
        return False

    rehearse(model, args, kwargs, set(hooked), visit)
    fusion = fusion_of(model)
    layers = tuple(
        LayerExplanation(name, type(x).__name__, (*calls.get(id(x), ()),), fusion.get(name, ()))
        for name, x in model.named_modules()
    )
    served = {x.name: how.route for x in layers for _, how in x.calls if how.route != "stock"}
    if served:
        reason = f"our kernels serve calls in {len(served):,} of {len(layers):,} modules"
        return ModelExplanation(next(iter(served.values())), None, reason, layers=layers)
    why = ", because it does not run on a GPU" if devices and "cuda" not in devices else ""
    return ModelExplanation("stock", None, f"no call of the model is routed{why}", layers=layers)
