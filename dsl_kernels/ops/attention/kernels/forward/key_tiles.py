"""One warp's copies of 16 keys and values, and its products with them by `mma.sync`."""

from dataclasses import dataclass

import cutlass
from cutlass import Float32, Int32, Int64, Uint32, cute

from dsl_kernels.ops.attention.kernels import fragment
from dsl_kernels.ops.attention.kernels.call import ITEM_SIZE, Variant, offset_of
from dsl_kernels.ops.device.bits import choose
from dsl_kernels.policy.attention.arguments import SHORT_KEYS, Call, RowStrides

STAGES = 3


def row_bytes(variant: Variant) -> int:
    """The padding puts the eight rows that `ldmatrix` reads in different banks."""
    return variant.width * ITEM_SIZE + 16


def warp_bytes(variant: Variant) -> int:
    return STAGES * 2 * SHORT_KEYS * row_bytes(variant)


@dataclass(frozen=True)
class KeyTiles:
    variant: Variant
    call: Call
    batch: Int32
    key_head: Int32
    shared: Int32
    """The address of this warp's stages."""
    lane: Int32

    def start_copy(self, key: Int32, stage: Int32) -> None:
        call, problem = self.call, self.call.problem
        self._copy(call.key, problem.key, problem.head_dim, key, self._address(stage, 0))
        self._copy(call.value, problem.value, problem.value_dim, key, self._address(stage, 1))

    def scores(self, queries: list[Uint32], stage: Int32) -> cute.Tensor:
        row, half = (self.lane & 7) + 8 * (self.lane >> 4), (self.lane >> 3) & 1
        start = self._address(stage, 0) + row * row_bytes(self.variant) + 16 * half
        scores = fragment.empty(SHORT_KEYS)
        scores.fill(0.0)
        for step in range(self.variant.width // 16):
            keys = _load_matrices(start + 32 * step, transposed=False)
            self._multiply(scores, 0, queries[4 * step : 4 * step + 4], keys)
        return scores

    def add_values(self, acc_o: cute.Tensor, p: list[Uint32], stage: Int32) -> None:
        row, half = self.lane & 15, self.lane >> 4
        start = self._address(stage, 1) + row * row_bytes(self.variant) + 16 * half
        for step in range(self.variant.width // 16):
            values = _load_matrices(start + 32 * step, transposed=True)
            self._multiply(acc_o, 8 * step, p, values)

    def _address(self, stage: Int32, tensor: int) -> Int32:
        return self.shared + (2 * stage + tensor) * (SHORT_KEYS * row_bytes(self.variant))

    def _copy(
        self, tensor: Int64, strides: RowStrides, size: Int32, key: Int32, into: Int32
    ) -> None:
        """Columns past `size` and keys past the end become zeros, which no P turns into NaN."""
        row, column = self.lane >> 3, 8 * (self.lane & 7)
        into += row * row_bytes(self.variant) + column * ITEM_SIZE
        for down in range(0, SHORT_KEYS, 4):
            own = cutlass.min(key + row + down, self.call.problem.kv_len - 1)
            own_size = choose(key + row + down < self.call.problem.kv_len, size, 0)
            start = tensor + offset_of(strides, self.batch, self.key_head, own) * ITEM_SIZE
            for across in range(0, self.variant.width, 64):
                inside = column + across < own_size
                cute.arch.inline_ptx(
                    "cp.async.cg.shared.global.L2::128B [{$r0}], [{$r1}], 16, {$r2};",
                    read_only_args=[
                        into + (down * row_bytes(self.variant) + across * ITEM_SIZE),
                        start + Int64(Uint32(choose(inside, (column + across) * ITEM_SIZE, 0))),
                        choose(inside, Int32(16), 0),
                    ],
                )

    def _multiply(self, into: cute.Tensor, first: int, a: list[Uint32], b: list[Uint32]) -> None:
        """Adds the product of two 16 x 16 matrices to eight positions of a fragment."""
        kind = "bf16" if self.variant.dtype is cutlass.BFloat16 else "f16"
        for half in range(2):
            positions = range(first + 4 * half, first + 4 * half + 4)
            results = cute.arch.inline_ptx(
                f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 "
                "{ {$w0}, {$w1}, {$w2}, {$w3} }, { {$r0}, {$r1}, {$r2}, {$r3} }, "
                "{ {$r4}, {$r5} }, { {$r6}, {$r7}, {$r8}, {$r9} };",
                write_only_types=[Float32] * 4,
                read_only_args=[*a, *b[2 * half : 2 * half + 2], *(into[i] for i in positions)],
            )
            for position, result in zip(positions, results, strict=True):
                into[position] = result


def _load_matrices(address: Int32, *, transposed: bool) -> list[Uint32]:
    return list(
        cute.arch.inline_ptx(
            f"ldmatrix.sync.aligned.m8n8.x4{'.trans' if transposed else ''}.shared.b16 "
            "{ {$w0}, {$w1}, {$w2}, {$w3} }, [{$r0}];",
            write_only_types=[Uint32] * 4,
            read_only_args=[address],
        )
    )
