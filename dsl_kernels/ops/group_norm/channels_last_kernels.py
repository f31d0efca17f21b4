"""Group norm from channels-last images to contiguous ones, in three launches.

1. A block takes a chunk of one image's pixels. Each thread keeps to one vector of channels, and
   the block then leaves the chunk's moments for each group.
2. A warp merges a group's chunks.
3. A thread normalises a square of pixels and channels, and writes it transposed. It can write the
   input so too, for a backward that takes contiguous images.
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
    name_kernel,
    placeholder,
    release_next_kernel,
)
from dsl_kernels.ops.device.memory import as_array, global_pointer, load_vector, store_vector
from dsl_kernels.ops.device.rows.statistics import Lanes, Moments
from dsl_kernels.ops.device.rows.vectors import Dtype, Row, Values, to_values, width_of, write
from dsl_kernels.ops.device.warp import WARP
from dsl_kernels.policy.rows.arguments import MOST_THREADS, Images
from dsl_kernels.policy.spec import Spec

THREADS = 128
ACROSS = 8
"""In the last launch, the lanes that lie side by side along the channels."""
IN_FLIGHT = 8
"""In the first, the pixels that a thread loads at once."""


def build(spec: Spec) -> tuple[Any, tuple[Any, ...]]:
    for kernel in "measure", "merge", "normalise":
        name_kernel(getattr(ChannelsLast, kernel), spec.op, kernel, spec.dtype)
    arguments = *[Int64(0)] * 8, Float32(0), placeholder(Images), cute.runtime.make_fake_stream()
    return ChannelsLast(FLOATS[spec.dtype], can_start_early(spec.arch)), arguments


class Scratch(NamedTuple):
    """For each group of each image: its mean and rstd, and then the moments of each chunk."""

    address: Int64
    images: Images

    def entry(self, group: Int32, number: Int32 | int) -> cute.Pointer:
        place = Int64(group) * (self.images.chunks + 1) + number
        return global_pointer(Float32, self.address + place * 16)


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
        memory: Int64,
        eps: Float32,
        images: Images,
        stream: CUstream,
    ) -> None:
        scratch, groups = Scratch(memory, images), images.size * images.groups
        self.measure(x, scratch).launch(
            grid=images.size * images.chunks,
            block=images.threads,
            max_number_threads=(MOST_THREADS // 2, 1, 1),
            min_blocks_per_mp=1,
            smem=images.threads * (2 * self.width + 1) * 4,
            stream=stream,
            use_pdl=self.early,
        )
        self.merge(means, rstds, eps, scratch).launch(
            grid=groups, block=WARP, stream=stream, use_pdl=self.early
        )
        across, along = self.tiles(images)
        self.normalise(x, weight, bias, y, contiguous, scratch).launch(
            grid=images.size * across * along, block=THREADS, stream=stream, use_pdl=self.early
        )

    @cute.kernel
    def measure(self, x: Int64, scratch: Scratch) -> None:
        images, thread = scratch.images, cute.arch.thread_idx()[0]
        chunk, image = split_index(cute.arch.block_idx()[0], images.chunks)
        vectors = images.channels // self.width
        vector, turn = split_index(thread, vectors)
        turns = images.threads // vectors
        start = chunk * images.chunk_pixels
        end = cutlass.min(start + images.chunk_pixels, images.pixels)
        await_previous_kernel(self.early)
        release_next_kernel(self.early)

        size, means, squares = Float32(0), [Float32(0)] * self.width, [Float32(0)] * self.width
        if turn < turns:
            for first in cutlass.range(start + turn, end, IN_FLIGHT * turns, unroll=1):
                pixels = [first + i * turns for i in range(IN_FLIGHT)]
                loaded = [self.load(x, images, image, each, vector * self.width) for each in pixels]
                for i in cutlass.range_constexpr(IN_FLIGHT):
                    if pixels[i] < end:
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
                entry = scratch.entry(image * images.groups + group, 1 + chunk)
                store_vector(entry, [*found, Float32(0)])

    @cute.kernel
    def merge(self, means: Int64, rstds: Int64, eps: Float32, scratch: Scratch) -> None:
        group, lane = cute.arch.block_idx()[0], cute.arch.lane_idx()
        await_previous_kernel(self.early)
        release_next_kernel(self.early)
        found = Moments.none()
        for chunk in cutlass.range(lane, scratch.images.chunks, WARP, unroll=4):
            found = found.joined(Moments(*load_vector(scratch.entry(group, 1 + chunk), 4)[:3]))
        found = found.merged(Lanes(Int32(WARP)))
        if lane == 0:
            store_vector(scratch.entry(group, 0), [found.mean, found.rstd(eps)])
            if means != 0:
                write(means, group, found.mean, self.dtype)
                write(rstds, group, found.rstd(eps), self.dtype)

    @cute.kernel
    def normalise(
        self, x: Int64, weight: Int64, bias: Int64, y: Int64, contiguous: Int64, scratch: Scratch
    ) -> None:
        images = scratch.images
        # From the end, since that is what the first launch left in L2.
        block = cute.arch.grid_dim()[0] - 1 - cute.arch.block_idx()[0]
        across, along, image = split_index(block, *self.tiles(images))
        own_across, own_along = split_index(cute.arch.thread_idx()[0], ACROSS)
        channel = (across * ACROSS + own_across) * self.width
        pixel = (along * (THREADS // ACROSS) + own_along) * self.width
        await_previous_kernel(self.early)
        if (channel < images.channels) & (pixel < images.pixels):
            loaded = [self.load(x, images, image, pixel + i, channel) for i in range(self.width)]
            weights = self.parameter(weight, 1.0, images, channel)
            biases = self.parameter(bias, 0.0, images, channel)
            per_group = Uint32(images.channels // images.groups)
            groups = [Int32(Uint32(channel + j) // per_group) for j in range(self.width)]
            found = [
                load_vector(scratch.entry(image * images.groups + each, 0), 2) for each in groups
            ]
            for j in cutlass.range_constexpr(self.width):
                values = [to_values(each, self.dtype)[j] for each in loaded]
                offset = (Int64(image) * images.channels + channel + j) * images.pixels
                out = Row.at(self.dtype, self.width, y, offset, images.pixels)
                mean, scale = found[j][0], found[j][1] * weights[j]
                out.store(pixel, [(each - mean) * scale + biases[j] for each in values])
                if contiguous != 0:
                    out.beside(self.dtype, contiguous, offset).store(pixel, values)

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

    @cute.jit
    def parameter(
        self, address: Int64, default: cutlass.Constexpr, images: Images, channel: Int32
    ) -> Values:
        values = [Float32(default)] * self.width
        if address != 0:
            values = Row.at(self.dtype, self.width, address, 0, images.channels).load(channel)
        return values


def _welford(size: Float32, means: Values, squares: Values, x: Values) -> tuple[Values, Values]:
    """One more value for each channel. `size` counts it already."""
    share = cute.arch.rcp_approx(size)
    moved = [mean + (each - mean) * share for each, mean in zip(x, means, strict=True)]
    terms = zip(squares, x, means, moved, strict=True)
    return moved, [total + (each - old) * (each - new) for total, each, old, new in terms]
