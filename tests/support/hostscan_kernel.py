"""The kernel of `hostscan`."""

from cutlass import Float32, Int32, Int64, cute


def build(spec):
    @cute.jit
    def scan(source: Int64, targets, scratch: Int64, walk):
        (length, steps), (count, pitches) = walk
        read, written = (
            cute.make_layout((length, count), stride=(steps[i], pitches[i])) for i in (0, 1)
        )
        x = cute.make_tensor(cute.make_ptr(Float32, source), read)
        values = cute.make_tensor(cute.make_ptr(Float32, targets[0]), written)
        indices = cute.make_tensor(cute.make_ptr(Int64, targets[1]), written)
        best = cute.make_tensor(cute.make_ptr(Int64, scratch), cute.make_layout(count))
        for j in range(count):
            best[j] = Int64(0)
            for i in range(length):
                if x[i, j] >= x[Int32(best[j]), j]:
                    best[j] = Int64(i)
                values[i, j] = x[Int32(best[j]), j]
                indices[i, j] = best[j]

    axis = Int32(0), (Int32(0), Int32(0))
    return scan, (Int64(0), (Int64(0), Int64(0)), Int64(0), (axis, axis))
