"""One pass over strided tensors: read every input, apply a function, write every output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int64, Uint32, cute

from dsl_kernels.ops.device.launch import (
    await_previous_kernel,
    can_start_early,
    name_kernel,
    unsigned_placeholder,
)
from dsl_kernels.ops.device.walk import Words, load_bytes, locate, store_bytes
from dsl_kernels.policy.strided import VECTOR_BYTES, Dimension, Sweep, Walk

THREADS = 256


def build_elementwise(
    function: Callable[..., Sequence[Words]],
    *,
    name: Sequence[object],
    item_size: int,
    inputs: int,
    outputs: int,
    arch: str,
) -> tuple[Any, tuple[Any, ...]]:
    """Returns an elementwise kernel and its placeholder arguments, as an op's `build` must.

    The kernel takes `(outputs, inputs, sweep, stream)`. `function` takes the words of each input
    and returns the words of each output. An output at address 0 is not written.
    """
    name_kernel(Elementwise.by_vectors, *name, "vectors")
    name_kernel(Elementwise.by_elements, *name, "elements")
    sweep = Sweep(Walk.over([Dimension(1, (0,) * (outputs + inputs))]), 0, 0)
    addresses = (Int64(0),) * outputs, (Int64(0),) * inputs
    kernel = Elementwise(function, item_size, can_start_early(arch), 8 if inputs == 1 else 4)
    return kernel, (*addresses, unsigned_placeholder(sweep), cute.runtime.make_fake_stream())


@dataclass(frozen=True)
class Elementwise:
    function: Callable[..., Sequence[Words]]
    item_size: int
    early: bool
    elements_per_thread: int
    """Used by `by_elements`, whose narrow loads saturate memory only if many are in flight."""

    @cute.jit
    def __call__(
        self, outputs: Sequence[Int64], inputs: Sequence[Int64], sweep: Sweep, stream: CUstream
    ) -> None:
        last = sweep.walk.steps - 1
        if sweep.by_vectors != 0:
            self.by_vectors(outputs, inputs, sweep.walk, sweep.tail).launch(
                grid=last // THREADS + 1,
                block=THREADS,
                stream=stream,
                use_pdl=self.early,
            )
        else:
            self.by_elements(outputs, inputs, sweep.walk).launch(
                grid=last // (THREADS * self.elements_per_thread) + 1,
                block=THREADS,
                stream=stream,
                use_pdl=self.early,
            )

    @cute.kernel
    def by_vectors(
        self, outputs: Sequence[Int64], inputs: Sequence[Int64], walk: Walk, tail: Uint32
    ) -> None:
        (step,) = self.own_steps(1)
        (offsets,) = locate(walk, [step])
        await_previous_kernel(self.early)
        if step < walk.steps:
            self.store(outputs, offsets, VECTOR_BYTES, self.load_vectors(inputs, walk, offsets))
        if step < tail:
            self.finish_tail(outputs, inputs, walk, step)

    @cute.kernel
    def by_elements(self, outputs: Sequence[Int64], inputs: Sequence[Int64], walk: Walk) -> None:
        steps = self.own_steps(self.elements_per_thread)
        offsets = locate(walk, steps)
        await_previous_kernel(self.early)
        loaded = [self.load_elements(inputs, each) for each in offsets]
        for i in cutlass.range_constexpr(len(steps)):
            if steps[i] < walk.steps:
                self.store(outputs, offsets[i], self.item_size, loaded[i])

    def own_steps(self, count: int) -> list[Uint32]:
        block, thread = Uint32(cute.arch.block_idx()[0]), Uint32(cute.arch.thread_idx()[0])
        return [(block * count + i) * THREADS + thread for i in range(count)]

    def load_elements(self, inputs: Sequence[Int64], offsets: list[Uint32]) -> list[Words]:
        places = zip(inputs, offsets[-len(inputs) :], strict=True)
        return [load_bytes(base, offset, self.item_size) for base, offset in places]

    def load_vectors(
        self, inputs: Sequence[Int64], walk: Walk, offsets: list[Uint32]
    ) -> list[Words]:
        count = len(inputs)
        places = zip(inputs, offsets[-count:], walk.axes[0].strides[-count:], strict=True)
        # Every load is issued before the first is waited for.
        loaded = [self.load_vector_or_element(*place) for place in places]
        return [
            [word | other for word, other in zip(vector, self.repeat(element), strict=True)]
            for vector, element in loaded
        ]

    @cute.jit
    def load_vector_or_element(
        self, base: Int64, offset: Uint32, stride: Uint32
    ) -> tuple[Words, Words]:
        """Returns `(vector, element)`, of which one is loaded and the other is all zeros.

        An input that is broadcast along the vector (stride 0) loads the single element.
        """
        vector, element = [Uint32(0)] * 4, [Uint32(0)] * max(1, self.item_size // 4)
        if stride != 0:
            vector = load_bytes(base, offset, VECTOR_BYTES)
        else:
            element = load_bytes(base, offset, self.item_size)
        return vector, element

    def repeat(self, element: Words) -> Words:
        if self.item_size < 4:
            element = [element[0] * Uint32(0x01010101 if self.item_size == 1 else 0x00010001)]
        return element * (4 // len(element))

    @cute.jit
    def store(
        self,
        outputs: Sequence[Int64],
        offsets: list[Uint32],
        size: cutlass.Constexpr,
        loaded: list[Words],
    ) -> None:
        results = self.function(*loaded)
        for i in cutlass.range_constexpr(len(outputs)):
            if outputs[i] != 0:
                store_bytes(outputs[i], offsets[i], size, results[i])

    def finish_tail(
        self, outputs: Sequence[Int64], inputs: Sequence[Int64], walk: Walk, number: Uint32
    ) -> None:
        index = Int64(walk.steps) * (VECTOR_BYTES // self.item_size) + Int64(number)
        offsets = [index * Int64(stride) for stride in walk.axes[0].strides]
        self.store(outputs, offsets, self.item_size, self.load_elements(inputs, offsets))
