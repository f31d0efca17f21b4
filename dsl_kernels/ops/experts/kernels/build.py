"""The kernels of each pass, in order."""

from dataclasses import dataclass
from typing import Any

from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.gemm.loaders import Gathered, IndexedRows, Matrices, Tiled
from dsl_kernels.ops.device.gemm.mainloop import Gemm
from dsl_kernels.ops.device.launch import name_kernel, placeholder
from dsl_kernels.ops.experts.kernels import epilogues
from dsl_kernels.ops.experts.kernels.activations import Activation
from dsl_kernels.ops.experts.kernels.schedules import OverExperts, OverSlots, Product
from dsl_kernels.ops.experts.kernels.sorting import Sorter
from dsl_kernels.ops.experts.kernels.sums import ExpertSums, RouterGradient, TokenSums
from dsl_kernels.policy.experts import BACKWARD
from dsl_kernels.policy.experts.arguments import Call, Choices, Gradients
from dsl_kernels.policy.gemm import COLUMNS, ROWS
from dsl_kernels.policy.spec import Spec

Rows = Matrices | IndexedRows
"""A row for each slot."""


@dataclass(frozen=True)
class Pass:
    activation: Activation
    transposed: bool

    @property
    def dtype(self) -> Any:
        return self.activation.dtype

    def outer(self, call: Call) -> Int32:
        return call.problem.inner * self.activation.inputs

    def weights(self, call: Call, address: Int64, outputs: Int32, inputs: Int32) -> Matrices:
        sides = (inputs, outputs) if self.transposed else (outputs, inputs)
        return Matrices(address, *sides, call.problem.experts)

    def up(self, call: Call) -> Matrices:
        return self.weights(call, call.parameters.up, self.outer(call), call.problem.width)

    def down(self, call: Call) -> Matrices:
        return self.weights(call, call.parameters.down, call.problem.width, call.problem.inner)

    def multiply(
        self,
        rows: Rows,
        weights: Matrices,
        product: Product,
        epilogue: Any,
        stream: CUstream,
        **how: Any,
    ) -> None:
        """Each slot's row by its expert's weights. `how` has `backward`, `paired` and `columns`."""
        is_transposed = self.transposed != how.get("backward", False)
        right = Tiled(COLUMNS, is_transposed, is_grouped=True, is_paired=how.get("paired", False))
        schedule = OverSlots(how.get("columns", COLUMNS))
        gemm = Gemm(self.dtype, _loader(rows, ROWS, False), right, schedule, epilogue)
        gemm.launch(product, rows, weights, product.call.problem.blocks, stream)


class Forward(Pass):
    @cute.jit
    def __call__(self, call: Call, choices: Choices, stream: CUstream) -> None:
        Sorter().launch(call, choices, stream)
        self._products(call, stream)
        TokenSums(self.dtype, is_weighted=True).launch(call, stream)

    def _products(self, call: Call, stream: CUstream) -> None:
        activation, width, inner = self.activation, call.problem.width, call.problem.inner
        first = Product(call, inner, width, call.hidden, Int64(0))
        how = {"paired": activation.gate == "halves", "columns": COLUMNS // activation.inputs}
        epilogue = epilogues.Activating(activation)
        self.multiply(_of_tokens(call, call.x), self.up(call), first, epilogue, stream, **how)
        second = Product(call, width, inner, call.rows, call.parameters.down_bias)
        hidden = _of_slots(call, call.hidden, inner)
        self.multiply(hidden, self.down(call), second, epilogues.Storing(self.dtype), stream)


class Backward(Pass):
    @cute.jit
    def __call__(self, call: Call, gradients: Gradients, stream: CUstream) -> None:
        problem, wanted, outer = call.problem, gradients.of_parameters, self.outer(call)
        grad, before = (
            _of_tokens(call, gradients.of_out),
            _of_slots(call, gradients.of_before, outer),
        )
        first = Product(call, problem.inner, problem.width, gradients.of_before, gradients.parts)
        epilogue = epilogues.Differentiating(self.activation)
        self.multiply(grad, self.down(call), first, epilogue, stream, backward=True)
        if wanted.down != 0:
            self._learn(
                call, grad, _of_slots(call, call.hidden, problem.inner), wanted.down, stream
            )
        if wanted.up != 0:
            self._learn(call, before, _of_tokens(call, call.x), wanted.up, stream)
        if call.out != 0:
            self._to_tokens(call, before, stream)
        if gradients.of_weights != 0:
            RouterGradient(self.dtype).launch(call, gradients, stream)
        if wanted.up_bias != 0:
            ExpertSums(self.dtype, False).launch(
                call, before.address, outer, wanted.up_bias, stream
            )
        if wanted.down_bias != 0:
            ExpertSums(self.dtype, True).launch(
                call, grad.address, problem.width, wanted.down_bias, stream
            )

    def _learn(self, call: Call, outputs: Rows, inputs: Rows, out: Int64, stream: CUstream) -> None:
        """A weight's gradient, given that of its product's outputs, and that product's inputs."""
        left, right = (inputs, outputs) if self.transposed else (outputs, inputs)
        loaders = _loader(left, ROWS, True), _loader(right, COLUMNS, True)
        gemm = Gemm(self.dtype, *loaders, OverExperts(), epilogues.StoringWeights())
        product = Product(call, right.columns, left.columns, out, Int64(0))
        gemm.launch(product, left, right, call.problem.blocks, stream)

    def _to_tokens(self, call: Call, before: Matrices, stream: CUstream) -> None:
        product = Product(call, call.problem.width, before.columns, call.rows, Int64(0))
        self.multiply(
            before, self.up(call), product, epilogues.Storing(self.dtype), stream, backward=True
        )
        TokenSums(self.dtype, is_weighted=False).launch(call, stream)


def _of_tokens(call: Call, address: Int64) -> IndexedRows:
    return IndexedRows(address, call.problem.width, call.tables.token_of)


def _of_slots(call: Call, address: Int64, width: Int32) -> Matrices:
    return Matrices(address, call.problem.slots, width, Int32(1))


def _loader(rows: Rows, size: int, transposed: bool) -> Tiled | Gathered:
    return (Gathered if isinstance(rows, IndexedRows) else Tiled)(size, transposed)


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    rung: dict[str, Any] = dict(spec.rung)
    kernels = {kind.__name__: kind.kernel for kind in (Gemm, TokenSums, ExpertSums, RouterGradient)}
    kernels |= {name: getattr(Sorter, name) for name in ("count", "lay_out", "place")}
    for name, kernel in kernels.items():
        name_kernel(kernel, spec.op, name, spec.dtype)
    kind, second = (Backward, Gradients) if spec.op == BACKWARD else (Forward, Choices)
    entry = kind(
        Activation(FLOATS[spec.dtype], rung["activation"], rung["gate"]), rung["transposed"]
    )
    return entry, (placeholder(Call), placeholder(second), cute.runtime.make_fake_stream())
