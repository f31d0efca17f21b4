"""Which kernel serves a call to `torch.kthvalue`, `torch.median` or `torch.nanmedian`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dsl_kernels.policy import strided, strided_rows
from dsl_kernels.policy.dtypes import KEY_SIZES
from dsl_kernels.policy.spec import Decline, Spec
from dsl_kernels.policy.strided_rows import Layout
from dsl_kernels.policy.wording import Meaning, described


@dataclass(frozen=True)
class SelectCall:
    shape: tuple[int, ...]
    dtype: str = "float32"
    dim: int | None = -1
    """None for the median of the whole tensor, which has no index."""
    keepdim: bool = False
    k: int = 1
    """For `kthvalue`. It counts from 1."""
    strides: tuple[int, ...] | None = None
    """None for a contiguous tensor."""
    deterministic: bool = False

    def layout(self) -> Layout | Decline:
        if self.dim is not None:
            return strided_rows.locate(self.shape, self.strides, self.dim, k=1)
        if problem := strided_rows.outside_contract(self.shape, self.strides, 0):
            return Decline(problem)
        strides = self.strides or strided.dense_strides(self.shape)
        (size, step), *others = strided.merge(self.shape, [strides])
        if others:
            return Decline("the input's dimensions do not merge into one; make it contiguous")
        return strided_rows.locate([size], step, 0, k=1)

    def result_shape(self) -> tuple[int, ...]:
        if self.dim is None:
            return ()
        dim = range(len(self.shape))[self.dim]
        return (*self.shape[:dim], *[1] * self.keepdim, *self.shape[dim + 1 :])


def decide(op: str, call: SelectCall, arch: str) -> Spec | Decline:
    if call.dtype not in KEY_SIZES:
        return Decline(f"{op} serves {', '.join(KEY_SIZES)}, not {call.dtype}")
    if isinstance(layout := call.layout(), Decline):
        return layout
    if not 1 <= call.k <= layout.n:
        return Decline("k is out of range")
    if call.deterministic and call.dim is not None and op != "kthvalue":
        return Decline("in deterministic mode, stock refuses a median with indices")
    return Spec.of(op, call.dtype, arch)


def grid(op: str, arch: str) -> Iterator[Spec]:
    return (Spec.of(op, dtype, arch) for dtype in KEY_SIZES)


@described(whole=Meaning("the statistic", true="of the whole tensor", false="along one dimension"))
def features(call: SelectCall) -> dict[str, int | bool]:
    shared = strided_rows.features(strided_rows.accepted(call.layout()), KEY_SIZES[call.dtype])
    return shared | {"whole": call.dim is None}
