"""`dsl_kernels.custom_op`: what stands for an op in compiled graphs and exported programs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from dsl_kernels.policy.spec import Decline
from dsl_kernels.policy.strided import dense_strides
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.dispatch import direct, switches, tensors
from dsl_kernels.runtime.dispatch.mirrors import Args, Kwargs, Mirror
from dsl_kernels.runtime.dispatch.own_ops import OwnOp
from dsl_kernels.runtime.dispatch.router import MAX_SIGNATURES, device_of
from dsl_kernels.runtime.launch_record import LaunchRecord
from dsl_kernels.runtime.native import supply
from dsl_kernels.runtime.native.library import Library
from dsl_kernels.runtime.native.table import Mode, Role
from dsl_kernels.runtime.op import Op
from dsl_kernels.runtime.records.launcher import Launcher
from dsl_kernels.runtime.records.node import leaves
from dsl_kernels.runtime.records.traced_calls import TracedTensor, located_call
from dsl_kernels.runtime.records.writing import Layout, has_strides

NAMESPACE = "dsl_kernels"

Function = Callable[..., Any]

defined: dict[str, CustomOp] = {}
"""By qualified name."""

_library = torch.library.Library(NAMESPACE, "FRAGMENT")


def custom_op(
    op: Op,
    schema: str | None = None,
    *,
    arguments: Function | None = None,
    body: Function | None = None,
    fake: Function | None = None,
    autograd: tuple[Function, Function] | None = None,
    use_profile: bool = True,
) -> Any:
    """Defines `torch.ops.dsl_kernels.<name>`, which tracers record in the place of the kernel.

    Args:
        schema: A name and a signature, such as `"clip(Tensor x) -> Tensor"`. By default they are
            the op's own.
        arguments: Converts the arguments to those that the op takes.
        body: Does all the work in Python, where converting the arguments is not enough. Its results
            must be laid out as the fake's, and it has gradients only by `autograd`.
        fake: Allocates results that are laid out as the custom op's. By default they are like those
            of `op.stock`, and contiguous.
        autograd: `(setup_context, backward)`, as `torch.library.register_autograd` takes them. By
            default the launch record's `gradients` serve, or else stock does.
        use_profile: False where the card's profile was consulted when the graph was compiled.
    """
    if schema is None and op.schema is None:
        raise TypeError(f"{op.name} has no schema, so custom_op needs one")
    schema = schema or f"{op.name}{op.schema}"
    name = f"{NAMESPACE}::{schema.partition('(')[0]}"
    if name not in defined or defined[name].router.op is not op:
        defined[name] = CustomOp(op, name, schema, arguments, body, fake, autograd, use_profile)
    return defined[name].overload


class CustomOp(OwnOp):
    def __init__(
        self,
        op: Op,
        name: str,
        schema: str,
        arguments: Function | None,
        body: Function | None,
        fake: Function | None,
        autograd: tuple[Function, Function] | None,
        use_rules: bool,
    ) -> None:
        self.router = router = switches.router_of(op)
        self.name, self.use_rules = name, use_rules
        self.arguments = arguments or (lambda *args: args)
        self._fake = fake
        self._run = direct.in_python(router, None, use_rules, op.stock)
        self._layouts: dict[Hashable, list[Layout]] = {}

        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        self.overload = compat.overload_named(name)
        self._schema = compat.parse_schema(schema)
        if body is None:
            super().__init__(router, self._serve)
        _library.impl(self.overload, body or self.kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, fake or self._like_stock, lib=_library)
        if autograd:
            torch.library.register_autograd(
                self.overload, autograd[1], setup_context=autograd[0], lib=_library
            )
        elif not (body or self._schema.is_mutable):
            _library.impl(self.overload, self._with_gradients, "Autograd")

    def stock(self, *args: Any) -> Any:
        """The same results, in the same layout, from PyTorch's own ops."""
        found = self._returned(self.router.op.stock(*self.arguments(*args)))
        if self._fake is None:
            return _each(Tensor.contiguous, found)
        like = iter(tensors.among([self._fake(*args)], {}))
        return _each(lambda result: _filled(next(like), result), found)

    def go_native(self, library: Library) -> None:
        backend = self.router.op.device.upper()
        self.mirror = _CustomMirror(library, self)
        python = torch.library.get_kernel(self.name, backend)
        formula = torch.library.get_kernel(self.name, f"Autograd{backend}")
        keys = tensors.plain_keys(backend)
        try:
            self.mirror.attach(python, python, backend, keys)
            if not self._schema.is_mutable:
                self.mirror.attach(python, formula, f"Autograd{backend}", keys, Role.NO_FORMULA)
        except Exception as error:  # The Python kernel keeps serving.
            supply.give_up(error)

    def layouts(self, found: Sequence[Any], args: Sequence[Any]) -> list[Layout]:
        """What the fake says of the results. `found` are those that the op gave."""
        if self._fake is None:
            return [(tuple(x.shape), dense_strides(x.shape), x.dtype) for x in found]
        key = tensors.default_signature(*args)
        if (layouts := self._layouts.get(key)) is None:
            if len(self._layouts) >= MAX_SIGNATURES:
                self._layouts.clear()
            like = tensors.among([self._fake(*_each(_on_meta, args))], {})
            layouts = self._layouts[key] = [(tuple(x.shape), x.stride(), x.dtype) for x in like]
        return layouts

    def _serve(self, *args: Any) -> Any:
        if self._schema.is_mutable:  # PyTorch does this only for its own ops.
            pairs = zip(self._schema.arguments, args, strict=True)
            compat.increment_version([value for each, value in pairs if each.is_write])
        found = self._returned(self._run(*self.arguments(*args)))
        layouts = iter(self.layouts(tensors.among([found], {}), args))

        def laid_out(result: Tensor) -> Tensor:
            shape, strides, dtype = layout = next(layouts)
            if _is_laid_out(result, result.stride(), layout):
                return result
            return _filled(result.new_empty_strided(shape, strides, dtype=dtype), result)

        return _each(laid_out, found)

    def _returned(self, found: Any) -> Any:
        if not self._schema.returns:
            return None
        if isinstance(self._schema.returns[0].type, torch.ListType):
            return [each for each in found if each is not None]
        return found if isinstance(found, Tensor) else tuple(found)

    def _like_stock(self, *args: Any) -> Any:
        return _each(lambda result: result.new_empty(result.shape), self.stock(*args))

    def _with_gradients(self, *args: Any) -> Any:
        if tensors.need_gradients(tensors.among(args, {})):
            if compat.under_transform() or (launcher := self._traceable_node(args)) is None:
                return self.stock(*args)
            with torch.no_grad():
                found = self._with_gradients(*args)
            return launcher.finish_with(tensors.among([found], {}), self.arguments(*args), {})
        with compat.BelowAutograd():
            return self.overload(*args)

    def _traceable_node(self, args: Sequence[Any]) -> Launcher | None:
        """The call's launcher, if its node needs nothing but this op's arguments and results."""
        op, given = self.router.op, self.arguments(*args)
        if not (op.transparent and op.launch_record and op.backward and op.backward.op.schema):
            return None
        device, (stand_ins, _) = device_of(op, given, {}), located_call(given, {})[0]
        call = op.describe(*stand_ins)
        if isinstance(device, Decline) or isinstance(call, Decline):
            return None
        kernels = self.router.kernels(call, device, use_rules=self.use_rules)
        if isinstance(kernels, Decline):
            return None
        recorder = functools.partial(op.launch_record, kernels[0][1], call, device)
        launcher = Launcher(op.name, None, recorder, device, given, {}, custom_op(op.backward.op))
        record = launcher.record
        if not record.gradients or launcher.made != list(record.results):
            return None
        # A number that the record worked out holds only for the sizes that were traced.
        is_dynamic = any(type(n) is not int for x in tensors.among(args, {}) for n in x.shape)
        has_sizes = any(type(each) in (int, float) for each in leaves(record.gradients.arguments))
        return None if is_dynamic and has_sizes else launcher


class _CustomMirror(Mirror):
    """A custom op must give a result, so every call that is not launched goes to Python."""

    def __init__(self, library: Library, owner: CustomOp) -> None:
        self._owner, self.use_rules = owner, owner.use_rules
        super().__init__(library, owner.router, owner.name)

    def is_on(self) -> bool:
        return not self.router.off

    def as_op(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        return self._owner.arguments(*args), kwargs

    def declining(self, tally: object) -> None:
        return None

    def fits(self, record: LaunchRecord, args: Args) -> bool:
        """The fake's layouts cannot be traced, so they are compared for one signature at a time."""
        if any(each.real is None for each in leaves(args) if isinstance(each, TracedTensor)):
            return False
        found: list[Any] = [each for each in record.results if each is not None]
        real = _each(lambda each: each.real, args, TracedTensor)
        layouts = self._owner.layouts(found, real)
        pairs = zip(found, layouts, strict=True)
        return all(_is_laid_out(each, each.strides, layout) for each, layout in pairs)

    def _mode(self) -> Mode:
        return super()._mode() if self.is_on() else Mode.ASK_PYTHON


def _each(function: Function, nest: Any, kind: type = Tensor) -> Any:
    if isinstance(nest, (tuple, list)):
        return type(nest)(_each(function, each, kind) for each in nest)
    return function(nest) if isinstance(nest, kind) else nest


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _is_laid_out(result: Any, strides: Sequence[int], layout: Layout) -> bool:
    shape, wanted, dtype = layout
    is_like = tuple(result.shape) == shape and result.dtype == dtype
    return is_like and has_strides(shape, strides, wanted)


def _filled(target: Tensor, result: Tensor) -> Tensor:
    """A result with more elements than its target is a gradient, and is summed as in autograd."""
    copy = Tensor.copy_ if result.requires_grad else torch.ops.aten.copy
    return copy(target, result.sum_to_size(target.shape))
