"""From a spec to what the worker compiles."""

from typing import Any

from cutlass import cute

from dsl_kernels.ops.causal_conv1d.kernels.channels_last import ChannelsLast
from dsl_kernels.ops.causal_conv1d.kernels.length_last import LengthLast
from dsl_kernels.ops.causal_conv1d.kernels.update import Updater
from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import name_kernel, placeholder
from dsl_kernels.ops.device.rows.columns import ColumnSums
from dsl_kernels.policy.causal_conv1d.arguments import BackwardCall, Call, Update
from dsl_kernels.policy.spec import Spec


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    rung: dict[str, Any] = dict(spec.rung)
    rung |= {"dtype": FLOATS[spec.dtype], "weight_dtype": FLOATS[rung.pop("weight")]}
    stream = cute.runtime.make_fake_stream()
    if spec.op.endswith("update"):
        name_kernel(Updater.kernel, spec.op, spec.dtype)
        return Updater(arch=spec.arch, **rung), (placeholder(Update), stream)

    layout = rung.pop("layout")
    kind: Any = ChannelsLast if layout == "channels_last" else LengthLast
    passes = kind(arch=spec.arch, **rung)
    if not spec.op.endswith("backward"):
        name_kernel(kind.forward, spec.op, layout, spec.dtype)
        return passes.launch_forward, (placeholder(Call), stream)
    name_kernel(kind.backward, spec.op, layout, spec.dtype)
    name_kernel(ColumnSums.kernel, spec.op, "columns", spec.dtype)
    return passes.launch_backward, (placeholder(Call), placeholder(BackwardCall), stream)
