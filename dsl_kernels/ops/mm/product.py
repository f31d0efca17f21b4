"""A matrix product that cuBLAS runs on copies that are padded with zeros."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from dsl_kernels.policy import mm as policy
from dsl_kernels.policy.mm import ProductCall
from dsl_kernels.runtime import compat

_MM, _ADDMM = torch.ops.aten.mm.out, torch.ops.aten.addmm.out
_BACKENDS = functools.cache(lambda: compat.keys_after(compat.DispatchKey.BackendSelect))


def multiply(*tensors: Tensor, out: Tensor) -> None:
    """Stock's `mm` or `addmm`, through the `out=` overloads, which are not hooked.

    The profiler has counted the FLOPs of the call that we serve, and does not see a redispatch.
    """
    overload = _MM if len(tensors) == 2 else _ADDMM
    overload.redispatch(compat.dispatch_keys_of(out) & _BACKENDS(), *tensors, out=out)


class PaddedProduct:
    def __init__(self, call: ProductCall, resize: Callable[[Tensor, Tensor], None]) -> None:
        """`resize(source, target)` pads or crops a matrix with contiguous rows into a dense one."""
        self._call, self._resize = call, resize
        self._padded, self._band_rows = policy.padding(call), policy.band_rows(call)

    def __call__(self, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        call, padded = self._call, self._padded
        if padded.copies_b:
            b = self._pad(b, padded.k, padded.n, call.b_transposed)
        if bias is not None and padded.copies_result:
            bias = self._pad(bias[None], 1, padded.n, is_transposed=False)[0]
        result = a.new_empty(call.m, call.n)
        for start in range(0, call.m, self._band_rows):
            band, rows = slice(start, start + self._band_rows), padded.m - start
            self._multiply_band(a[band], b, bias, result[band], min(rows, self._band_rows))
        return result

    def _multiply_band(
        self, a: Tensor, b: Tensor, bias: Tensor | None, result: Tensor, padded_rows: int
    ) -> None:
        if self._padded.copies_a:
            a = self._pad(a, padded_rows, self._padded.k, self._call.a_transposed)
        shape = padded_rows, self._padded.n
        product = result if result.shape == shape else result.new_empty(shape)
        multiply(*((a, b) if bias is None else (bias, a, b)), out=product)
        if product is not result:
            self._resize(product, result)

    def _pad(self, matrix: Tensor, rows: int, columns: int, is_transposed: bool) -> Tensor:
        if is_transposed:
            return self._pad(matrix.t(), columns, rows, is_transposed=False).t()
        padded = matrix.new_empty(rows, columns)
        self._resize(matrix, padded)
        return padded
