"""Group norm from channels-last images to contiguous ones, in three launches.

1. `measure`: batches of an image's pixels go round-robin to several blocks, and the pixels of one
   block are its *chunk*. Each thread works on one vector of channels, and the block writes its
   chunk's moments for each group.
2. `merge`: a warp merges the moments of one group's chunks, and computes the mean, scale and shift
   of each channel in that group.
3. `normalise`: a thread normalises a square of pixels and channels, and writes it transposed. It
   can also write the input transposed, because the backward takes contiguous images.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.device.bits import split_index, tile_count
from dsl_kernels.ops.device.elements import FLOATS
from dsl_kernels.ops.device.launch import (
    await_previous_kernel,
    can_start_early,
    follow_previous_kernel,
    name_kernel,
    placeholder,
)
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector, store_vector
from dsl_kernels.ops.device.rows.statistics import Lanes, Moments
from dsl_kernels.ops.device.rows.vectors import Dtype, Row, Values, read, to_values, width_of, write
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.rows.arguments import IN_FLIGHT, MOST_THREADS, Images
from dsl_kernels.policy.spec import Spec

THREADS = 128
ACROSS = 8
"""In `normalise`, the number of consecutive lanes that are spread along the channels."""


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    for kernel in "measure", "merge", "normalise":
        name_kernel(getattr(ChannelsLast, kernel), spec.op, kernel, spec.dtype)
    arguments = *[Int64(0)] * 9, Float32(0), placeholder(Images), cute.runtime.make_fake_stream()
    return ChannelsLast(FLOATS[spec.dtype], can_start_early(spec.arch)), arguments


class Scratch(NamedTuple):
    moments: Int64
    """The address of each chunk's `Moments`, padded to shape `(images, groups, chunks, 4)`."""
    terms: Int64
    """The address of each channel's mean, scale and shift, with shape `(images, 3, channels)`.

    The result is `(x - mean) * scale + shift`.
    """
    images: Images

    def of_chunk(self, group: Int32, chunk: Int32) -> cute.Pointer:
        place = Int64(group) * self.images.chunks + chunk
        return global_pointer(Float32, self.moments + place * 16)

    def of_channel(self, image: Int32, channel: Int32) -> list[cute.Pointer]:
        places = [(Int64(image) * 3 + i) * self.images.channels + channel for i in range(3)]
        return [global_pointer(Float32, self.terms + place * 4) for place in places]


@dataclass(frozen=True)
class ChannelsLast:
    dtype: Dtype
    early: bool

    @property
    def width(self) -> int:
        return width_of(self.dtype)

    @cute.jit
    def __call__(
        self,
        x: Int64,
        weight: Int64,
        bias: Int64,
        y: Int64,
        contiguous: Int64,
        means: Int64,
        rstds: Int64,
        moments: Int64,
        terms: Int64,
        eps: Float32,
        images: Images,
        stream: CUstream,
    ) -> None:
        scratch, groups = Scratch(moments, terms, images), images.size * images.groups
        self.measure(x, scratch).launch(
            grid=images.size * images.chunks,
            block=images.threads,
            max_number_threads=(MOST_THREADS // 2, 1, 1),
            min_blocks_per_mp=1,
            smem=images.threads * (2 * self.width + 1) * 4,
            stream=stream,
            use_pdl=self.early,
        )
        self.merge(weight, bias, means, rstds, eps, scratch).launch(
            grid=groups, block=WARP, stream=stream, use_pdl=self.early
        )
        across, along = self.tiles(images)
        self.normalise(x, y, contiguous, scratch).launch(
            grid=images.size * across * along, block=THREADS, stream=stream, use_pdl=self.early
        )

    @cute.kernel
    def measure(self, x: Int64, scratch: Scratch) -> None:
        images, thread = scratch.images, cute.arch.thread_idx()[0]
        chunk, image = split_index(cute.arch.block_idx()[0], images.chunks)
        vectors = images.channels // self.width
        vector, turn = split_index(thread, vectors)
        turns = images.threads // vectors
        batch = IN_FLIGHT * turns
        start, step = chunk * batch + turn, images.chunks * batch
        follow_previous_kernel(self.early)

        size, means, squares = Float32(0), [Float32(0)] * self.width, [Float32(0)] * self.width
        if turn < turns:
            for first in cutlass.range(start, images.pixels, step, unroll=1):
                pixels = [first + i * turns for i in range(IN_FLIGHT)]
                loaded = [self.load(x, images, image, each, vector * self.width) for each in pixels]
                for i in cutlass.range_constexpr(IN_FLIGHT):
                    if pixels[i] < images.pixels:
                        size += 1
                        means, squares = _welford(
                            size, means, squares, to_values(loaded[i], self.dtype)
                        )

        shared, plane = as_array(cute.arch.get_dyn_smem(Float32)), images.threads * self.width
        shared[2 * plane + thread] = size
        for j in cutlass.range_constexpr(self.width):
            shared[thread * self.width + j] = means[j]
            shared[plane + thread * self.width + j] = squares[j]
        cute.arch.sync_threads()

        lane, per_group = cute.arch.lane_idx(), images.channels // images.groups
        for group in cutlass.range(thread >> 5, images.groups, images.threads >> 5, unroll=1):
            found = Moments.none()
            for index in cutlass.range(lane, turns * per_group, WARP, unroll=1):
                channel, its_turn = split_index(index, per_group)
                at = its_turn * images.channels + group * per_group + channel
                its_size = shared[2 * plane + at // self.width]
                found = found.joined(Moments(its_size, shared[at], shared[plane + at]))
            found = found.merged(Lanes(Int32(WARP)))
            if lane == 0:
                entry = scratch.of_chunk(image * images.groups + group, chunk)
                store_vector(entry, [*found, Float32(0)])

    @cute.kernel
    def merge(
        self, weight: Int64, bias: Int64, means: Int64, rstds: Int64, eps: Float32, scratch: Scratch
    ) -> None:
        images, group, lane = scratch.images, cute.arch.block_idx()[0], cute.arch.lane_idx()
        follow_previous_kernel(self.early)
        found = Moments.none()
        for chunk in cutlass.range(lane, images.chunks, WARP, unroll=4):
            found = found.joined(Moments(*load_vector(scratch.of_chunk(group, chunk), 4)[:3]))
        found = found.merged(Lanes(Int32(WARP)))
        rstd = found.rstd(eps)
        if (lane == 0) & (means != 0):
            write(means, group, found.mean, self.dtype)
            write(rstds, group, rstd, self.dtype)

        own, image = split_index(group, images.groups)
        per_group = images.channels // images.groups
        for channel in cutlass.range(own * per_group + lane, (own + 1) * per_group, WARP, unroll=1):
            scale, shift = rstd, Float32(0)
            if weight != 0:
                scale *= read(weight, channel, self.dtype)
            if bias != 0:
                shift = read(bias, channel, self.dtype)
            _store_each(scratch.of_channel(image, channel), [found.mean, scale, shift])

    @cute.kernel
    def normalise(self, x: Int64, y: Int64, contiguous: Int64, scratch: Scratch) -> None:
        images = scratch.images
        # Start from the end of each image, because `measure` read that last and left it in L2.
        block = cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0]
        across, image, along = split_index(block, self.tiles(images)[0], images.size)
        own_across, own_along = split_index(cute.arch.thread_idx()[0], ACROSS)
        channel = (across * ACROSS + own_across) * self.width
        pixel = (along * (THREADS // ACROSS) + own_along) * self.width
        if (channel < images.channels) & (pixel < images.pixels):
            # These loads can precede the PDL wait. This launch cannot start until `measure` has
            # finished reading x, so x is already complete.
            loaded = [self.load(x, images, image, pixel + i, channel) for i in range(self.width)]
            await_previous_kernel(self.early)
            means, scales, shifts = self.terms(scratch, image, channel)
            for j in cutlass.range_constexpr(self.width):
                values = [to_values(each, self.dtype)[j] for each in loaded]
                offset = (Int64(image) * images.channels + channel + j) * images.pixels
                out = Row.at(self.dtype, self.width, y, offset, images.pixels)
                out.store(pixel, [(each - means[j]) * scales[j] + shifts[j] for each in values])
                if contiguous != 0:
                    out.beside(self.dtype, contiguous, offset).store(pixel, values)

    def terms(self, scratch: Scratch, image: Int32, channel: Int32) -> list[Values]:
        return [
            [value for j in range(0, self.width, 4) for value in load_vector(first + j, 4)]
            for first in scratch.of_channel(image, channel)
        ]

    def tiles(self, images: Images) -> tuple[Int32, Int32]:
        """How many blocks of the last launch cover an image's channels, and its pixels."""
        across = tile_count(images.channels, ACROSS * self.width)
        return across, tile_count(images.pixels, THREADS // ACROSS * self.width)

    def load(
        self, x: Int64, images: Images, image: Int32, pixel: Int32, channel: Int32
    ) -> list[Uint32]:
        """A pixel past the image's last reads as the last."""
        number = Int64(image) * images.pixels + cutlass.min(pixel, images.pixels - 1)
        address = x + (number * images.channels + channel) * (self.dtype.width // 8)
        return load_vector(global_pointer(Uint32, address), 4)


def _store_each(pointers: list[cute.Pointer], values: Values) -> None:
    for pointer, value in zip(pointers, values, strict=True):
        as_array(pointer)[0] = value


def _welford(size: Float32, means: Values, squares: Values, x: Values) -> tuple[Values, Values]:
    """Welford's update with one new value per channel. `size` already includes that value."""
    share = cute.arch.rcp_approx(size)
    moved = [mean + (each - mean) * share for each, mean in zip(x, means, strict=True)]
    terms = zip(squares, x, means, moved, strict=True)
    return moved, [total + (each - old) * (each - new) for total, each, old, new in terms]
